"""Tiny random models of the real classes, and small sets of made-up photos."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

# On Intel, MKL's float32 products otherwise depend on the count of threads. See docs/install.md.
if (_CPU := Path("/proc/cpuinfo")).exists() and "GenuineIntel" in _CPU.read_text():
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")

os.environ["HF_ASSETS_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "assets")  # for prepared graphs

COLOURS = {"red": (220, 30, 30), "green": (30, 180, 40), "blue": (30, 50, 220), "yellow": (240, 220, 20)}

# These files take longest, and start in this order, so that neither worker is left alone with one at the end.
SLOWEST = ("real_models", "export", "training", "evaluate", "ray", "adapt", "quality", "server_page", "captioner")


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(autouse=True)
def own_outbox(tmp_path, monkeypatch):
    """Where `watch` keeps waiting alerts when it has no output."""
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}.state")


def draw_scene(number, size=(64, 48)):
    """A coloured shape on a textured ground, and five captions that say so."""
    rng = np.random.default_rng(number)
    colour, shape = list(COLOURS)[number % 4], ("ball", "box")[number // 4 % 2]
    photo = Image.fromarray(rng.integers(70, 150, (6, 8, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    left, top = rng.integers(0, 12, 2).tolist()
    pen = ImageDraw.Draw(photo)
    (pen.ellipse if shape == "ball" else pen.rectangle)((left, top, left + 44, top + 34), COLOURS[colour])
    endings = ("lies on the ground", "is on the ground", "lies on the floor", "sits on the ground", "lies there")
    return photo, [f"A {colour} {shape} {ending}." for ending in endings]


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """48 captioned photos in Karpathy's format: 24 to train on, 8 to validate on and 16 to test on."""
    folder = tmp_path_factory.mktemp("scenes")
    (folder / "images").mkdir()
    entries = []
    for number in range(48):
        photo, captions = draw_scene(number)
        photo.save(folder / "images" / f"{number:02}.png")
        split = "train" if number < 24 else "val" if number < 32 else "test"
        entries.append({"filename": f"{number:02}.png", "split": split, "sentences": [{"raw": c} for c in captions]})
    (folder / "dataset_scenes.json").write_text(json.dumps({"images": entries}))
    return folder


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    return save_smolvlm(tmp_path_factory.mktemp("smolvlm"))


def save_smolvlm(folder, **text):
    import torch
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration, PreTrainedTokenizerFast

    marks = ["<unk>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"]
    words = [*marks, "User", "Assistant", ":", "A", "dog", "cat", "runs", "sits", "here", "."]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace("Yes", "runs"), normalizers.Replace("No", "A")])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(marks)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.3  # Large enough for the words to depend on the photo.
    config = Idefics3Config(
        vision_config={**sizes, "image_size": 64, "patch_size": 8},
        text_config={**sizes, "model_type": "llama", "vocab_size": len(words), "num_key_value_heads": 1, **text},
        scale_factor=2,
        image_token_id=words.index("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config)
    for weight in (model.lm_head.weight, model.model.connector.modality_projection.proj.weight):
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_dino(tmp_path_factory):
    import torch
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dino")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 7, "image_size": 42}
    Dinov2Model(Dinov2Config(**sizes, initializer_range=0.2, layerscale_value=0.5)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    import torch
    from transformers import ResNetConfig, ResNetModel

    folder = tmp_path_factory.mktemp("resnet")
    torch.manual_seed(0)
    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1] * 4)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory, tiny_smolvlm):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    matching = """steps = 6\nbatch = 2\nsize = 64\nwindow = 32\nmagnify = [1, 2]\ndepths = [1, 0]
        optimizer = "muon"\nvalidate_every = 3\nvalidation_photos = 2"""
    path.write_text(f"""
        weather = "mixed"
        backbone = {{ kind = "smolvlm", name = '{tiny_smolvlm}', rank = 2, max_tokens = 8 }}
        restorer = {{ light = [4, 4], transmission = [4, 4], streaks = [4, 4] }}
        [train.restorer]
        steps = 12
        batch = 2
        size = 32
        optimizer = "muon"
        learning_rate = 5e-3
        warmup = 2
        decay = 0.5
        validate_every = 4
        validation_photos = 4
        losses = {{ pixels = 1, structure = 0.5, layers = 0.02, log_transmission = 0.05 }}
        [train.match]
        {matching}
        [train.source]
        {matching}
        """)
    return path


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, tiny_recipe, scenes):
    """A model folder with every stage trained by the command. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("tiny") / "model"
    for stage in ("restorer", "match", "source"):
        assert run_in_process("train", stage, tiny_recipe, "--images", scenes / "images", "--output", folder) == 0
    return folder


@pytest.fixture
def model(monkeypatch):
    from fake_model import FakeCaptioner

    return FakeCaptioner.installed(monkeypatch)


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    from fake_model import runner

    return runner(tmp_path, monkeypatch, capsys)


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def run_in_process(*arguments):
    """The command's exit status, without the seconds that a new process takes to import torch."""
    from raincap.cli import main

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(sys, "argv", ["raincap", *map(str, arguments)])
        main()
    return stopped.value.code


def run_process(*arguments, **options):
    command = [sys.executable, "-m", "raincap", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
