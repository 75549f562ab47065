"""`raincap export`, against onnxruntime and transformers as its users would run them."""

import json
import os
import re
import shutil
import sys

from raincap.engines.methods import Method
from raincap.networks.stored_weights import arrays_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import draw_scene, run_in_process
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import raincap
from raincap.errors import ModelError
from raincap.model.folder import Manifest, ModelFolder, StageRecord
from raincap.model.sentences import tidy
from raincap.networks.backbone import MatchedEncoder, load_backbone
from raincap.networks.gate import Gate, clues_of
from raincap.networks.restorer import build_restorer
from raincap.networks.tensors import to_square, to_tensor, within
from raincap.research.exporting import equivalents, graphs, hf_folder

onnxruntime.disable_telemetry_events()
RESTORER = {"light": [4, 4], "transmission": [4, 4], "streaks": [4, 4]}
RECORD = StageRecord(steps=0, photos=0, recipe={}, validation={})


def shaken(module, spread):
    """Far from where it starts, so that a weight left out of the export shows."""
    for parameter in module.parameters():
        parameter.data += spread * torch.randn_like(parameter)
    return module


def with_match(folder):
    restorer, source = build_restorer(folder.manifest.restorer), load_backbone(folder).new_source()
    return folder.save(arrays_of(MatchedEncoder(shaken(restorer, 0.05), shaken(source, 0.1))), "match", RECORD)


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_smolvlm):
    torch.manual_seed(0)
    backbone = {"kind": "smolvlm", "name": str(tiny_smolvlm), "prompt": "cat", "max_tokens": 8, "strength": 0.4}
    manifest = Manifest(backbone=backbone | {"rank": 2, "blocks": 1, "style_blocks": 1}, restorer=RESTORER)
    folder = with_match(ModelFolder(tmp_path_factory.mktemp("model"), manifest))
    return folder.save(arrays_of(shaken(load_backbone(folder).new_style(), 0.15)), "style", RECORD).path


@pytest.fixture(scope="module")
def exported(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("exported") / "new"
    assert run_in_process("export", "--model", model, "--output", folder) == 0
    return folder


@pytest.fixture(scope="module")
def captioner(model):
    return raincap.load(model, device="cpu", speed="accurate")


@pytest.fixture(scope="module")
def photos():
    return [raincap.add_rain(draw_scene(number, (90, 70))[0], seed=number) for number in range(8)]


@pytest.fixture
def no_onnx(monkeypatch):
    """Skips the slow part, for tests of what happens around it."""
    monkeypatch.setattr(graphs, "write", lambda graph, path, weightless: path.write_text("graph") and 0.0)


def run_onnx(path, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, {name: x.numpy() for name, x in inputs.items()})


def test_the_folder_holds_the_export_and_nothing_else(exported):
    names = {path.name for path in exported.iterdir()}
    assert names == {"README.md", "export.json", "restorer.onnx", "encoder.onnx", "captioner"}
    facts = json.loads((exported / "export.json").read_text())
    assert facts["format_version"] == 1 and set(facts["differences"]) == {"restorer.onnx", "encoder.onnx"}
    for name in facts["differences"]:
        assert (
            b"restorer.py" not in (exported / name).read_bytes() and b"vision.py" not in (exported / name).read_bytes()
        )


@torch.no_grad()
def test_the_restorer_takes_any_size_and_batch(exported, captioner, photos):
    for width, height in [(64, 200), (128, 96), *np.random.default_rng(0).integers(64, 300, (6, 2)).tolist()]:
        rainy = torch.cat([to_tensor(photo.resize((width, height))) for photo in photos[: 1 + width % 3]])
        estimate = captioner.engine.restorer("match")(rainy)
        expected = estimate.restored.clamp(0, 1), estimate.light, estimate.transmission, estimate.streaks
        for found, wanted in zip(run_onnx(exported / "restorer.onnx", rainy=rainy), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-3)


@torch.no_grad()
def test_onnx_and_transformers_give_the_source_features(exported, captioner, photos):
    pixels = torch.cat([to_square(photo, 64) for photo in photos[:3]])
    expected = captioner.engine.backbone.encode(pixels, captioner.engine.source("match"))
    assert (expected - captioner.engine.backbone.encode(pixels)).abs().mean() > 0.1, "the adapters must matter"
    np.testing.assert_allclose(run_onnx(exported / "encoder.onnx", pixels=pixels)[0], expected, atol=2e-3)

    stock, notes = AutoModelForImageTextToText.from_pretrained(exported / "captioner", output_loading_info=True)
    assert not any(notes.values()) and stock.dtype == torch.float32
    processor = AutoProcessor.from_pretrained(exported / "captioner")
    tiles = processor(text=["<image>"] * 3, images=[[photo] for photo in photos[:3]], return_tensors="pt").pixel_values
    assert tiles.shape == (3, 1, 3, 64, 64)
    found = stock.model.connector(stock.model.vision_model(tiles[:, 0]).last_hidden_state)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.fixture(scope="module")
@torch.no_grad()
def gated(tmp_path_factory, model, exported, captioner, photos):
    """The export and the captioner of the same model with a gate, which restores half of the photos."""
    torch.manual_seed(0)
    gate, restorer, folder = shaken(Gate(), 0.2), captioner.engine.restorer("match"), tmp_path_factory.mktemp("gate")
    clues = torch.stack([clues_of(rainy, restorer(rainy)) for rainy in (within(photo, 64) for photo in photos)])
    gate.standardise.fit(clues)
    gate.layers[-1].bias -= gate(clues).quantile(0.5)
    ModelFolder.open(shutil.copytree(model, folder / "model")).save(arrays_of(gate), "gate", RECORD)

    def write_only_the_gate(graph, path, weightless, write=graphs.write):
        return (
            write(graph, path, weightless)
            if path.name == "gate.onnx"
            else shutil.copy(exported / path.name, path) and 0.0
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "write", write_only_the_gate)
        assert run_in_process("export", "--model", folder / "model", "--output", folder / "out") == 0
    return folder / "out", raincap.load(folder / "model", device="cpu", speed="accurate")


@torch.no_grad()
def test_the_gate_takes_the_restorers_outputs_at_any_size(gated, exported, photos):
    folder, encoder = gated[0], Method(gated[1].engine, "matched")
    assert {encoder.prepare(photo).restored for photo in photos} == {True, False}
    for photo, size in zip(photos, np.random.default_rng(0).integers(64, 200, (4, 2)).tolist(), strict=False):
        rainy = to_tensor(photo.resize(size))
        _, *layers = map(torch.from_numpy, run_onnx(folder / "restorer.onnx", rainy=rainy))
        named = dict(zip(("light", "transmission", "streaks"), layers, strict=True))
        chance, log_odds = run_onnx(folder / "gate.onnx", rainy=rainy, **named)
        expected = gated[1].engine.gate_network(clues_of(rainy, gated[1].engine.restorer("match")(rainy))[None])
        np.testing.assert_allclose([chance, log_odds], [expected.sigmoid(), expected], atol=5e-3)
    with_gate, without = (json.loads((each / "export.json").read_text()) for each in (folder, exported))
    assert (with_gate["gate"], without["gate"]) == ("gate.onnx", None) and with_gate.keys() == without.keys()


@pytest.mark.parametrize("with_gate", [False, True])
def test_the_readmes_program_gives_raincaps_captions(exported, captioner, photos, tmp_path, request, with_gate):
    exported, captioner = request.getfixturevalue("gated") if with_gate else (exported, captioner)
    request.getfixturevalue("monkeypatch").chdir(exported)
    program = {}
    exec(re.search(r"```python\n(.*)```", (exported / "README.md").read_text("utf-8"), re.DOTALL)[1], program)
    for number, photo in enumerate(photos):
        photo.save(tmp_path / f"{number}.png")
    paths = sorted(tmp_path.glob("*.png"))
    encoder = Method(captioner.engine, "matched")
    features = encoder.encode([encoder.prepare(Image.open(path)) for path in paths])
    expected = [said.text for said in captioner.engine.caption(features)]
    assert len(set(expected)) > 2, "the captions must depend on the photo"
    found = [program["caption"](path) for path in paths]
    assert [tidy(text, cut_short=True) for text in found] == [tidy(text, cut_short=True) for text in expected]


@pytest.mark.parametrize("styled", [True, False])
@torch.no_grad()
def test_the_language_model_has_the_style_if_there_is_one(model, tiny_smolvlm, tmp_path, styled):
    backbone = load_backbone(ModelFolder.open(model))
    backbone.style = backbone.style if styled else None
    backbone.decoder.avoided = [(7, 8)]
    hf_folder.write_folder(backbone, backbone.new_source(), tmp_path / "hf")
    tokens = torch.arange(6, 16)
    inputs, sees = backbone.decoder.embed(tokens.tolist())[None], np.tri(10, dtype=bool)[None]
    expected = torch.tensor(backbone.styled(inputs, np.arange(10), sees, range(10))[0])
    folded, original = (AutoModelForImageTextToText.from_pretrained(path) for path in (tmp_path / "hf", tiny_smolvlm))
    torch.testing.assert_close(folded(tokens[None]).logits, expected, atol=1e-3, rtol=1e-3)
    assert torch.allclose(original(tokens[None]).logits, expected, atol=1e-2) != styled
    assert len(folded.generation_config.eos_token_id) == 1 + styled
    assert folded.generation_config.bad_words_ids == [[7, 8]]


def test_pooling_by_products_is_adaptive_pooling():
    for height, width, rows, columns in np.random.default_rng(0).integers(1, 40, (50, 4)).tolist():
        maps = torch.rand(2, 3, height, width)
        expected = torch.nn.functional.adaptive_avg_pool2d(maps, (rows, columns))
        torch.testing.assert_close(equivalents.adaptive_mean(maps, (rows, columns)), expected)


def test_resizing_by_products_is_bilinear_interpolation():
    for height, width, *size in np.random.default_rng(0).integers(2, 40, (50, 4)).tolist():
        maps = torch.rand(2, 3, height, width)
        expected = torch.nn.functional.interpolate(maps, size, mode="bilinear", antialias=True)
        torch.testing.assert_close(equivalents.bilinear(maps, size), expected, atol=1e-5, rtol=1e-5)


def test_the_gates_equivalents_are_pytorchs_operators():
    shares = torch.tensor([0, 0.05, 0.5, 0.95, 1])
    for height, width, side in np.random.default_rng(0).integers(1, (40, 40, 5), (50, 3)).tolist():
        maps = torch.rand(1, 2, height + side, width + side)
        expected = torch.nn.functional.avg_pool2d(maps, side, ceil_mode=True)
        torch.testing.assert_close(equivalents.block_mean(maps, side), expected)
        torch.testing.assert_close(equivalents.quantiles(maps, shares), maps.quantile(shares))


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_a_graph_that_differs_from_pytorch_is_refused(exported, error):
    pixels = torch.rand(1, 3, 64, 64)
    features = torch.from_numpy(run_onnx(exported / "encoder.onnx", pixels=pixels)[0])
    assert graphs.check(exported / "encoder.onnx", [[pixels]], [[features]]) < 1e-5
    features[0, 0, 0] += error
    with pytest.raises(ModelError, match=r"encoder\.onnx: 'features' differs"):
        graphs.check(exported / "encoder.onnx", [[pixels]], [[features]])


def test_files_are_replaced_only_on_request_and_only_by_a_whole_export(model, tmp_path, monkeypatch, capsys, no_onnx):
    for name in ("restorer.onnx", "notes.txt"):
        (tmp_path / name).write_text("mine")
    command = ("export", "--model", model, "--output", tmp_path)
    assert run_in_process(*command) == 2
    assert "--overwrite" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", lambda *_: os.close(-1))
        assert run_in_process(*command, "--overwrite") == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "restorer.onnx": "mine",
        "notes.txt": "mine",
    }
    assert run_in_process(*command, "--overwrite") == 0
    assert [(tmp_path / name).read_text() for name in ("restorer.onnx", "notes.txt")] == ["graph", "mine"]
    assert str(tmp_path / "captioner") in capsys.readouterr().out.splitlines()


def test_attend_and_tell_gets_only_the_onnx_files(tiny_resnet, tmp_path, capsys, no_onnx):
    from raincap.networks.attend_tell import AttendTell
    from raincap.networks.vocabulary import Vocabulary

    backbone = {"kind": "attend-tell", "name": str(tiny_resnet), "embedding": 4, "attention": 4, "hidden": 4}
    folder = ModelFolder(tmp_path / "model", Manifest(backbone=backbone, restorer=RESTORER))
    with_match(folder.save(arrays_of(AttendTell(folder.manifest.backbone, Vocabulary.of([], 1))), "target", RECORD))
    assert run_in_process("export", "--model", folder.path, "--output", tmp_path / "out") == 0
    assert "only the ONNX files" in capsys.readouterr().err
    assert not (tmp_path / "out" / "captioner").exists()
    assert "Only the two ONNX files" in (tmp_path / "out" / "README.md").read_text("utf-8")


def test_what_cannot_be_exported_is_refused_before_any_work(model, tiny_smolvlm, tmp_path, monkeypatch, capsys):
    manifest = json.loads((model / "raincap.json").read_text())
    (tmp_path / "raincap.json").write_text(json.dumps(manifest | {"stages": {}}))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    for arguments, status, cause in [
        (("--model", tmp_path, "--output", tmp_path / "out"), 2, "match stage is not trained"),
        (("--model", model, "--output", tmp_path / "raincap.json"), 2, "not a folder"),
        (("--model", model, "--output", tiny_smolvlm, "--overwrite"), 2, "own backbone"),
        (("--model", model, "--output", tmp_path / "out"), 1, "'export' extra"),
    ]:
        assert run_in_process("export", *arguments) == status
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
