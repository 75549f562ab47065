"""The stage that adapts DETR: what it is shown, what it learns, and that both engines then use it."""

import shutil

import numpy as np
import pytest
import torch
from conftest import run_in_process
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from tiny_detector import save_detr, train_detector

import raincap
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.labels import Labels
from raincap.engines.onnx import OnnxEngine
from raincap.engines.torch import TorchEngine
from raincap.errors import ModelError
from raincap.model.detector import CLASSES, overlaps, pretrained_heads
from raincap.model.detr import DetrFiles, to_input
from raincap.model.folder import ModelFolder
from raincap.model.settings import DetectorSettings
from raincap.networks.detr_modules import Detr, new_adapters
from raincap.networks.stored_weights import load_stage
from raincap.research.training.detr_stage import DetrStage
from raincap.research.training.losses import box_overlap
from raincap.research.training.mixture import Mixture, Sample
from raincap.research.training.recipe import DetrSchedule

CPU = torch.device("cpu")
BOX = (0.15, 0.3, 0.55, 0.7)


def photo_of(box):
    photo = Image.new("RGB", (120, 80))
    left, top, right, bottom = np.multiply(box, photo.size * 2)
    ImageDraw.Draw(photo).rectangle((left, top, right - 1, bottom - 1), "white")
    return photo


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    save_detr(folder := tmp_path_factory.mktemp("detr"))
    return folder


@pytest.fixture(scope="module")
def trained(detr, tiny_model, tiny_smolvlm, tmp_path_factory):
    """Every photo is of one car in one place, which a random DETR knows nothing of."""
    top, rows = tmp_path_factory.mktemp("adapted"), []
    for number in range(5):
        photo_of((0.3, 0.3, 0.7, 0.7)).save(top / f"{number}.png")
        row = {"file_name": f"{number}.png", "text": "A.", "split": "train" if number < 4 else "validation"}
        labels = {"person": False, "animal": False, "objects": [{"name": "car", "box": (0.3, 0.3, 0.7, 0.7)}]}
        rows.append(row | labels)
    sections = """
        train.detector = { steps = 1, learning_rate = 1e-9 }
        [train.detr]
        steps = 80
        batch = 4
        rank = 3
        learning_rate = 0.01
        decay = 0.5
        clip = 1
        mix = [{}, { photos = 1, weather = "paper" }, { photos = 1, shown_as = "camera" }]
        """
    return train_detector(top, rows, sections, detr, tiny_model, tiny_smolvlm)


def test_it_learns_a_drawn_box(trained):
    pixels, fits = to_input(photo_of((0.3, 0.3, 0.7, 0.7)), 64), []
    for model in DetrFiles(trained.manifest.detector), DetrFiles.of(trained):
        states = Detr(model, CPU)(*map(torch.from_numpy, (pixels, model.positions(pixels))))[0]
        _, logits, boxes = pretrained_heads(model, states.numpy())
        cars = logits[:, CLASSES.index("car")]
        fits.append(overlaps(boxes, np.array([[0.3, 0.3, 0.7, 0.7]]))[cars.argmax(), 0])
    assert fits[0] < 0.5 and fits[1] > 0.8


def test_both_engines_run_the_network_that_was_trained(trained):
    model, pixels = DetrFiles(trained.manifest.detector), to_input(photo_of(BOX), 96)
    load_stage(trained, "detr", adapters := new_adapters(model, 3))
    frozen, inputs = Detr(model, CPU), [torch.from_numpy(each) for each in (pixels, model.positions(pixels))]
    expected = frozen.adapted(adapters)(*inputs)[0].detach()
    assert (expected - frozen(*inputs)[0]).abs().max() > 0.1
    for engine in OnnxEngine(trained, "accurate"), TorchEngine(trained, CPU):
        np.testing.assert_allclose(engine.detr_states(pixels), expected, atol=2e-3)


def test_adapters_that_do_not_fit_are_named(trained, tmp_path):
    shutil.copytree(trained.path, tmp_path / "model")
    shutil.copy(trained.weights_file("detector"), tmp_path / "model" / "detr.safetensors")
    with pytest.raises(ModelError, match=r"detr\.safetensors: damaged"):
        raincap.load(tmp_path / "model")


def test_a_drawn_box_stays_on_its_object_in_any_crop_and_mirror(detr, tmp_path):
    photo_of(BOX).save(tmp_path / "0.png")
    sample = Sample(CaptionedImage("0", tmp_path / "0.png", ("A.",)), Labels(objects=[{"name": "car", "box": BOX}]))
    model = DetrFiles(DetectorSettings(name=str(detr), side=160))
    stage, lefts = DetrStage(model, torch.nn.Identity(), Mixture([sample] * 2, 1), DetrSchedule(), CPU), []
    for seed in range(30):
        example = stage.example(0, False, np.random.default_rng(seed))
        lit = Image.fromarray(example["shown"].numpy()[..., 0] > 127)
        np.testing.assert_allclose(example["drawn"][0, :4], np.divide(lit.getbbox(), lit.size * 2), atol=0.02)
        lefts.append(example["drawn"][0, 0])
    assert min(lefts) < 0.1 and max(lefts) > 0.4


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 2, *[st.integers(1, 5)] * 2), min_size=2, max_size=2))
def test_the_generalised_overlap_is_the_overlap_less_the_empty_share_of_the_hull(corners):
    boxes = torch.tensor([(x, y, x + width, y + height) for x, y, width, height in corners], dtype=torch.float)
    first, second = ({(x + i, y + j) for i in range(width) for j in range(height)} for x, y, width, height in corners)
    hull = (np.ptp(list(first | second), axis=0) + 1).prod()
    expected = len(first & second) / len(first | second) - (hull - len(first | second)) / hull
    assert box_overlap(*boxes).item() == pytest.approx(expected, abs=1e-6)


def test_the_joint_stage_keeps_the_detector_of_its_start(trained, tiny_recipe, tmp_path):
    joint = f"train.joint={{start_from='{trained.path}', steps=1, batch=1, sizes=[32]}}"
    options = ["--captions", trained.path.parent, "--output", tmp_path, "--set", joint]
    assert run_in_process("train", "joint", tiny_recipe, *options) == 0
    made = ModelFolder.open(tmp_path)
    assert made.manifest.detector == trained.manifest.detector
    assert all(made.digest(stage) == trained.digest(stage) for stage in ("detr", "detector"))
