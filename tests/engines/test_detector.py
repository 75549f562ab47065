"""DETR on both engines against transformers' own, and a detector trained by the command."""

import re

import numpy as np
import pytest
import torch
from conftest import draw_scene
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_detector import save_detr, train_detector

import raincap
from raincap.engines.onnx import OnnxEngine
from raincap.engines.torch import TorchEngine
from raincap.facts import THINGS, Findings
from raincap.model.detector import matches, overlaps, pretrained_heads, with_second_opinion
from raincap.model.detr import to_input


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The folder of a DETR, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("detr")
    return folder, save_detr(folder)


@pytest.fixture(scope="module")
def trained(reference, tiny_model, tiny_smolvlm, tmp_path_factory):
    """Red shapes are people, and no others. A random DETR cannot tell red, so it can only learn these by heart."""
    top = tmp_path_factory.mktemp("detector")
    rows = []
    for number in range(10):
        draw_scene(number)[0].save(top / f"{number}.png")
        row = {"file_name": f"{number}.png", "text": "A.", "split": "train" if number < 8 else "validation"}
        boxes = {"objects": []} if number % 4 else {}
        rows.append(row | boxes | {"person": number % 4 == 0, "vehicle": False, "animal": False})
    sections = """
        [train.detector]
        steps = 300
        learning_rate = 0.5
        decay = 1
        penalty = 0
        mix = [{}, { photos = 1, shown_as = "infrared" }, { photos = 1, shown_as = "camera" }]
        """
    return train_detector(top, rows, sections, reference[0], tiny_model, tiny_smolvlm)


@pytest.mark.parametrize("size", [(64, 48), (40, 130)])
def test_both_engines_give_the_classes_and_boxes_that_transformers_gives(reference, trained, size):
    engines = OnnxEngine(trained, "accurate"), TorchEngine(trained, torch.device("cpu"))
    pixels = to_input(draw_scene(1, size)[0], 96)
    with torch.no_grad():
        expected = reference[1](torch.from_numpy(pixels))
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


@pytest.mark.parametrize(
    ("height", "score", "evident", "stays"),
    [(0.5, 0.7, 0.02, False), (0.5, 0.7, 0.5, True), (0.5, 0.95, 0.0, True), (0.05, 0.55, 0.0, True)],
)
def test_the_reader_rules_out_only_a_doubtful_object_that_it_would_have_seen(height, score, evident, stays):
    found = Findings([{"name": "person", "score": score, "box": [0.1, 0.1, 0.2, 0.1 + height]}], {})
    assert bool(with_second_opinion(found, {"person": evident, "animal": 0.0}).objects) == stays


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 2, *[st.integers(1, 5)] * 2), min_size=1, max_size=5))
def test_the_overlap_is_the_share_of_cells_that_two_boxes_have_in_common(corners):
    boxes = np.array([(x, y, x + width, y + height) for x, y, width, height in corners], float)
    cells = [{(x + i, y + j) for i in range(width) for j in range(height)} for x, y, width, height in corners]
    np.testing.assert_allclose(overlaps(boxes, boxes), [[len(a & b) / len(a | b) for b in cells] for a in cells])
    assert sorted(matches(boxes, boxes).values()) == list(range(len(boxes)))
