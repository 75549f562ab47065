"""DETR on both engines against transformers' own, and a detector trained by the command."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import draw_scene, run_in_process
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import raincap
from raincap.engines.onnx import OnnxEngine
from raincap.engines.torch import TorchEngine
from raincap.facts import THINGS
from raincap.model.detector import matches, overlaps, pretrained_heads
from raincap.model.detr import to_input
from raincap.model.folder import ModelFolder

# From the names of transformers' ResNet to those of timm's, which the published weights have.
RENAMED = {
    r"backbone\.(conv_encoder\.)?model": "backbone.conv_encoder.model",
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
    r"encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    resnet = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 48, 64], depths=[2, 1, 1, 1], out_features=["stage4"])
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    names = dict(enumerate(["kite", "person", "car", "dog"]))
    config = DetrConfig(backbone_config=resnet, d_model=16, num_queries=6, id2label=names, init_std=0.3, **sizes)
    model = DetrForObjectDetection(config).eval()
    for name, tensor in model.state_dict().items():
        if "normalization" in name and tensor.is_floating_point():
            tensor += 0.2 * torch.rand_like(tensor)
    return model


@pytest.fixture(scope="module")
def trained(reference, tiny_model, tiny_smolvlm, tmp_path_factory):
    """Red shapes are people, and no others. A random DETR cannot tell red, so it can only learn these by heart."""
    top = tmp_path_factory.mktemp("detector")
    reference.save_pretrained(top / "detr")
    weights = safetensors.torch.load_file(top / "detr/model.safetensors")
    for old, new in RENAMED.items():
        weights = {re.sub(old, new, name): tensor.clone() for name, tensor in weights.items()}
    safetensors.torch.save_file(weights, top / "detr/model.safetensors")
    rows = []
    for number in range(10):
        draw_scene(number)[0].save(top / f"{number}.png")
        row = {"file_name": f"{number}.png", "text": "A.", "split": "train" if number < 8 else "validation"}
        boxes = {"objects": []} if number % 4 else {}
        rows.append(json.dumps(row | boxes | {"person": number % 4 == 0, "vehicle": False, "animal": False}) + "\n")
    (top / "metadata.jsonl").write_text("".join(rows))
    (top / "recipe.toml").write_text(f"""
        backbone = {{ kind = "smolvlm", name = '{tiny_smolvlm}', rank = 2, max_tokens = 8 }}
        restorer = {{ light = [4, 4], transmission = [4, 4], streaks = [4, 4] }}
        detector = {{ name = '{top / "detr"}', side = 64 }}
        [train.detector]
        steps = 300
        learning_rate = 0.5
        decay = 1
        penalty = 0
        mix = [{{}}, {{ photos = 1, shown_as = "infrared" }}, {{ photos = 1, shown_as = "camera" }}]
        """)
    shutil.copytree(tiny_model, top / "model")
    assert run_in_process("train", "detector", top / "recipe.toml", "--captions", top, "--output", top / "model") == 0
    return ModelFolder.open(top / "model")


@pytest.mark.parametrize("size", [(64, 48), (40, 130)])
def test_both_engines_give_the_classes_and_boxes_that_transformers_gives(reference, trained, size):
    engines = OnnxEngine(trained, "accurate"), TorchEngine(trained, torch.device("cpu"))
    pixels = to_input(draw_scene(1, size)[0], 96)
    with torch.no_grad():
        expected = reference(torch.from_numpy(pixels))
    centres, sides = expected.pred_boxes[0].split(2, 1)
    for engine in engines:
        classes, _, boxes = pretrained_heads(engine.detr, engine.detr_states(pixels))
        np.testing.assert_allclose(classes, expected.logits[0].softmax(1), atol=1e-3)
        np.testing.assert_allclose(
            boxes, torch.cat([centres - sides / 2, centres + sides / 2], 1).clip(0, 1), atol=1e-3
        )


def test_int8_stays_near_float32(trained):
    pixels = to_input(draw_scene(1)[0], 96)
    rounded, exact = (OnnxEngine(trained, speed).detr_states(pixels) for speed in ("balanced", "accurate"))
    assert 0 < np.linalg.norm(rounded - exact) < 0.2 * np.linalg.norm(exact)


def test_a_trained_detector_gives_the_objects_the_tags_and_the_count(trained):
    captioner = raincap.load(trained.path)
    for number in range(8):
        photo = draw_scene(number)[0]
        caption, count = captioner.ask(photo, [None, "How many people?"], method="plain")
        assert caption.objects == captioner.find(photo, method="plain")
        assert {each["name"] for each in caption.objects} == {tag for tag in THINGS if caption.tags[tag] >= 0.5}
        assert count.count == len(caption.objects) and not re.search(r"\b(dog|cat)\b", caption.text)
        assert bool(caption.objects) == (number % 4 == 0)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 2, *[st.integers(1, 5)] * 2), min_size=1, max_size=5))
def test_the_overlap_is_the_share_of_cells_that_two_boxes_have_in_common(corners):
    boxes = np.array([(x, y, x + width, y + height) for x, y, width, height in corners], float)
    cells = [{(x + i, y + j) for i in range(width) for j in range(height)} for x, y, width, height in corners]
    np.testing.assert_allclose(overlaps(boxes, boxes), [[len(a & b) / len(a | b) for b in cells] for a in cells])
    assert sorted(matches(boxes, boxes).values()) == list(range(len(boxes)))
