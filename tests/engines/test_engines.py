"""The ONNX engine against the PyTorch networks, on a model with every stage and random weights."""

import itertools
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from conftest import draw_scene, run_in_process
from transformers import Dinov2Model

import raincap
from raincap.engines.methods import METHODS, Method, embed_for_reader
from raincap.engines.onnx import GRAPHS, OnnxEngine
from raincap.engines.torch import TorchEngine
from raincap.facts import WEATHERS
from raincap.model.choices import SPEEDS
from raincap.model.folder import Manifest, ModelFolder, StageRecord
from raincap.model.pixels import normalise, shrink, to_square
from raincap.model.reader import FLAGS, WeatherReader
from raincap.model.request import Request
from raincap.model.weight_files import Checkpoint
from raincap.networks.backbone import MatchedEncoder, load_backbone
from raincap.networks.reader_head import Reader
from raincap.networks.stored_weights import arrays_of, load_stage

CPU, RECORD = torch.device("cpu"), StageRecord(steps=0, photos=0, recipe={}, validation={})
PHOTOS = [raincap.add_rain(draw_scene(number, (90, 70))[0], seed=number) for number in range(5)]


def shaken(module, spread):
    """Far from where it starts, so that a weight left out shows."""
    for tensor in module.state_dict().values():
        tensor += spread * torch.randn_like(tensor)
    return module


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_smolvlm, tiny_dino):
    torch.manual_seed(0)
    backbone = {"kind": "smolvlm", "name": str(tiny_smolvlm), "prompt": "cat", "max_tokens": 8, "strength": 0.4}
    backbone |= {"rank": 2, "style_blocks": 1, "beam": 3, "keep": 0.5, "answers": True}
    reader = {"name": str(tiny_dino), "side": 28, "blocks": [1, 2], "feature_size": 32}
    folder = ModelFolder(tmp_path_factory.mktemp("model"), Manifest(backbone=backbone, reader=reader))
    packaged, networks = TorchEngine(ModelFolder.find("default"), CPU), load_backbone(folder)
    stages = {
        "restorer": packaged.restorer("restorer"),
        "gate": packaged.gate_network,
        "source": MatchedEncoder(None, shaken(networks.new_source(), 0.1)),
        "match": MatchedEncoder(
            shaken(TorchEngine(packaged.folder, CPU).restorer("restorer"), 1e-3), shaken(networks.new_source(), 0.1)
        ),
        "style": shaken(networks.new_style(), 0.15),
        "reader": shaken(Reader(96, 32), 0.1),
    }
    for stage, module in stages.items():
        folder = folder.save(arrays_of(module), stage, RECORD)
    return folder


@pytest.fixture(scope="module")
def engines(folder):
    return OnnxEngine(folder, "accurate"), TorchEngine(folder, CPU, "accurate")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_stored_weights_read_as_pytorch_reads_them(tmp_path, dtype):
    stored = {"a": torch.randn(3).to(dtype), "count": torch.tensor(7), "b": (1e3 * torch.randn(5, 2, 3)).to(dtype)}
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    checkpoint = Checkpoint(tmp_path)
    assert all(np.array_equal(checkpoint[name], stored[name].float()) for name in "ab")
    assert np.array_equal(checkpoint.rows("b", [4, 0, 4]), stored["b"][[4, 0, 4]].float())


def test_the_packaged_graphs_hold_no_weights():
    graphs = [onnx.load(file, load_external_data=False).graph for file in GRAPHS.glob("*.onnx")]
    assert len(graphs) == 4
    assert max(len(tensor.raw_data) for graph in graphs for tensor in graph.initializer) <= 4 * 64 * 64  # a filter


@pytest.mark.parametrize("size", [(64, 64), (40, 9), (131, 78), (70, 300), (512, 341)])
def test_the_packaged_graphs_are_the_networks(engines, size):
    """If this fails after a change to a network, run scripts/make_graphs.py."""
    ours, theirs = engines
    rainy = shrink(raincap.add_rain(draw_scene(1, size)[0]), *size)
    for stage in ("restorer", "match"):
        layers = theirs.restore(stage, rainy)
        for found, expected in zip(ours.restore(stage, rainy), layers, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3)
    log_odds = ours._packaged("gate", "gate")(rainy, *layers[1:])[1]
    expected = theirs.gate_network.judge(*map(torch.from_numpy, (rainy, *layers[1:])))[1]
    assert log_odds.item() == pytest.approx(expected.item(), abs=0.01)
    np.testing.assert_allclose(ours.restore_gently(rainy, layers), theirs.restore_gently(rainy, layers), atol=1e-4)
    np.testing.assert_allclose(ours.normalise_contrast(rainy), theirs.normalise_contrast(rainy), atol=1e-3)
    np.testing.assert_allclose(ours.enlarge(rainy, 512), theirs.enlarge(rainy, 512), atol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (5000, 3), (2, 900), (40, 30)])
def test_a_tiny_or_thin_photo_is_restored_and_captioned(folder, size):
    photo = PHOTOS[0].resize(size)
    ours, theirs = (raincap.load_restorer(folder.path, engine=name).derain(photo).image for name in ("onnx", "torch"))
    assert np.abs(np.asarray(ours, float) - np.asarray(theirs)).mean() < 3
    captioner = raincap.load(folder.path, engine="onnx")
    assert all(captioner.caption(photo, method=method).text for method in ("matched", "normalised"))


@pytest.mark.parametrize("speed", SPEEDS)
@pytest.mark.parametrize("encoder", ["target", "clear", "source", "match"])
def test_in_float32_the_encoders_agree_at_every_speed(folder, speed, encoder):
    ours, theirs = OnnxEngine(folder, speed), TorchEngine(folder, CPU, speed)
    ours.int8, side = False, ours.sides[encoder != "target"]
    pixels = np.concatenate([to_square(photo, side) for photo in PHOTOS[:2]])
    assert ours.sides == theirs.sides
    np.testing.assert_allclose(ours.encode(encoder, pixels), theirs.encode(encoder, pixels), atol=5e-3)


@pytest.mark.parametrize("side", [42, 28])
def test_dino_gives_the_tokens_that_transformers_gives(folder, tiny_dino, side):
    reader = folder.manifest.reader.model_copy(update={"side": side})
    other = ModelFolder(folder.path, folder.manifest.model_copy(update={"reader": reader}))
    pixels = to_square(PHOTOS[0], side)
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    states = Dinov2Model.from_pretrained(tiny_dino)((torch.tensor(pixels) - mean) / spread, output_hidden_states=True)
    for engine in (OnnxEngine(other, "accurate"), TorchEngine(other, CPU)):
        found = engine.dino_states(normalise(pixels))
        np.testing.assert_allclose(found, torch.cat(states.hidden_states[1:]).detach(), atol=1e-3)


def test_the_reader_gives_what_it_was_trained_to_give(folder, engines):
    load_stage(folder, "reader", trained := Reader(96, 32))
    for photo in PHOTOS:
        embedding, features = embed_for_reader(engines[0], photo), engines[0].encode("match", to_square(photo, 64))
        reading = WeatherReader(folder, 96).read(embedding, features[0])
        weather, flags, strength = (
            each[0] for each in trained(torch.from_numpy(embedding), torch.from_numpy(features))
        )
        expected = [*weather.softmax(0)[1:].tolist(), *flags.sigmoid().tolist(), strength[weather[1:].argmax()].item()]
        assert [*map(reading.tags.get, (*WEATHERS, *FLAGS)), reading.strength] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_the_engines_give_the_same_results(folder, method):
    ours, theirs = (raincap.load(folder.path, speed="accurate", engine=name) for name in ("onnx", "torch"))
    for asked in ({}, {"prompt": "Which dog runs"}, {"prompt": "Is it a dog?"}, {"detail": True}):
        for one, other in zip(*(each.caption(PHOTOS, method=method, **asked) for each in (ours, theirs)), strict=True):
            assert (one.text, one.weather) == (other.text, other.weather)
            numbers = [
                (each.confidence, each.visibility, each.probability, *each.tags.values()) for each in (one, other)
            ]
            assert numbers[0] == pytest.approx(numbers[1], abs=0.01)


def test_in_int8_a_batch_gets_what_each_photo_gets_alone(folder):
    captioner = raincap.load(folder.path)
    alone = [captioner.caption(photo) for photo in PHOTOS]
    assert captioner.engine.name == "onnx" and len({each.text for each in alone}) > 1
    assert captioner.caption(PHOTOS) == alone


@pytest.mark.parametrize("asked", [Request("Which dog runs"), Request(detail=True)])
def test_the_pieces_of_a_long_answer_come_before_it_ends_and_begin_it(folder, asked):
    captioner, counts = raincap.load(folder.path), []
    for photo in PHOTOS:
        pieces = []
        (result,) = captioner.ask(photo, [asked], on_text=pieces.append)
        assert result.text.startswith("".join(pieces)) and result == captioner.ask(photo, [asked])[0]
        counts.append(len(pieces))
    assert max(counts) > 1


@pytest.mark.parametrize("engine", [OnnxEngine, lambda folder, speed: TorchEngine(folder, CPU, speed)])
def test_photos_share_a_cache_key_only_if_they_share_their_features(folder, engine):
    changes, found = [{}, {"strength": 0.7}, {"keep": 1.0}, {"keep": 0.25}], {}
    stages = {name: record for name, record in folder.manifest.stages.items() if name != "gate"}
    for speed, change, clear_below in itertools.product(SPEEDS, changes, (0, 1)):
        settings = {"backbone": folder.manifest.backbone.model_copy(update=change), "clear_below": clear_below}
        running = engine(
            ModelFolder(folder.path, folder.manifest.model_copy(update=settings | {"stages": stages})), speed
        )
        for name in ["matched"] if change or clear_below else METHODS:
            method = Method(running, name)
            for photo in PHOTOS[: 1 if change else 3]:
                prepared = method.prepare(photo)
                features = method.encode([prepared]).tobytes()
                assert found.setdefault(method.key(prepared), features) == features, (speed, change, name)
    assert len(set(found.values())) > 30, "the settings must matter"


def test_new_weights_get_a_graph_of_their_own(folder, tmp_path):
    copy, pixels = ModelFolder.open(shutil.copytree(folder.path, tmp_path / "model")), to_square(PHOTOS[0], 64)
    before = OnnxEngine(copy, "accurate").encode("source", pixels)
    weights = MatchedEncoder(None, shaken(load_backbone(copy).new_source(), 0.1))
    copy = copy.save(arrays_of(weights), "source", RECORD)
    after = OnnxEngine(copy, "accurate").encode("source", pixels)
    np.testing.assert_allclose(after, TorchEngine(copy, CPU, "accurate").encode("source", pixels), atol=5e-3)
    assert np.abs(after - before).mean() > 0.1


@pytest.mark.parametrize(("stage", "other"), [("match", "source"), ("style", "source"), ("reader", "gate")])
def test_weights_that_do_not_fit_are_named(folder, tmp_path, stage, other):
    copy = shutil.copytree(folder.path, tmp_path / "model")
    shutil.copy(copy / f"{other}.safetensors", copy / f"{stage}.safetensors")
    with pytest.raises(raincap.ModelError, match=rf"{stage}\.safetensors.*do not fit"):
        raincap.load(copy, engine="onnx").caption(PHOTOS[0])


def test_an_engine_that_cannot_run_the_model_says_why(folder, tiny_model, scenes, capsys):
    assert raincap.load(tiny_model, device="cpu").engine.name == "torch"
    assert run_in_process("caption", scenes / "images" / "00.png", "--model", tiny_model, "--engine", "onnx") == 2
    assert "other [restorer] settings" in capsys.readouterr().err
    for options, cause in [({"engine": "onnx", "device": "cuda"}, "only on the CPU"), ({"engine": "jax"}, "torch")]:
        with pytest.raises(raincap.UsageError, match=cause):
            raincap.load(folder.path, **options)


def test_captioning_and_restoring_import_no_torch(folder, scenes):
    photo, model = repr(str(scenes / "images" / "00.png")), f"{str(folder.path)!r}, device='cpu'"
    program = f"raincap.load({model}).caption({photo}); raincap.load_restorer({model}).derain({photo})"
    done = subprocess.run(
        [sys.executable, "-c", f"import sys, raincap; {program}; print(*sys.modules)"], capture_output=True, text=True
    )
    assert {"onnxruntime", "torch", "transformers"} & set(done.stdout.split()) == {"onnxruntime"}, done.stderr


def test_two_threads_load_each_network_once_and_never_at_the_same_time(folder, monkeypatch):
    loading, loads = [], []

    def slowly(load):
        def noting(*arguments, **options):
            loading.append(load)
            loads.append(len(loading))
            time.sleep(0.1)
            loading.pop()
            return load(*arguments, **options)

        return noting

    monkeypatch.setattr("raincap.engines.torch.load_backbone", slowly(load_backbone))
    monkeypatch.setattr(Dinov2Model, "from_pretrained", slowly(Dinov2Model.from_pretrained))
    engine, pixels = TorchEngine(folder, CPU), np.zeros((1, 3, 28, 28), np.float32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda use: use(), [lambda: engine.restorer("match"), lambda: engine.dino_states(pixels)] * 2))
    assert loads == [1, 1]
