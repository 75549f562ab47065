"""The Python API and the model folder, on a tiny model."""

import io
import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import draw_scene, run_in_process, run_process
from PIL import Image

import raincap
from raincap.engines.methods import Method
from raincap.model.folder import PACKAGED, ModelFolder
from raincap.outputs.caption_job import CaptionJob

METHODS = ["plain", "normalised", "source", "derained", "matched"]


@pytest.fixture(scope="module")
def captioner(tiny_model):
    return raincap.load(tiny_model)


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_manifest(folder, change):
    fields = json.loads((folder / "raincap.json").read_text())
    change(fields)
    (folder / "raincap.json").write_text(json.dumps(fields))


def test_every_form_of_a_photo_gets_the_same_result(captioner, scenes):
    path = scenes / "images" / "00.png"
    array = np.asarray(Image.open(path))
    forms = [str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), Image.open(path), array, array / 255]
    forms.append(torch.tensor(array).permute(2, 0, 1))
    assert {captioner.caption(form) for form in forms} == {captioner.caption(path)}


@pytest.mark.parametrize("method", METHODS)
def test_many_photos_get_what_each_gets_alone(captioner, method):
    photos = [draw_scene(number)[0] for number in range(7)]
    alone = [captioner.caption(photo, method=method) for photo in photos]
    assert len({caption.text for caption in alone}) > 1
    assert captioner.caption(iter(photos), method=method, batch_size=3) == alone
    assert captioner.caption(np.stack(photos), method=method) == alone
    assert {caption.visibility is None for caption in alone} == {method not in ("derained", "matched")}


def test_each_method_makes_its_own_features(captioner):
    photo = raincap.add_rain(draw_scene(0)[0])
    assert len({Method(captioner.engine, name).features(photo).sum().item() for name in METHODS}) == len(METHODS)


def test_a_photo_that_needs_no_restoring_is_left_to_the_target_encoder(copy):
    edit_manifest(copy, lambda fields: fields.update(clear_below=1.0))
    captioner, photo = raincap.load(copy, speed="accurate"), draw_scene(0)[0]
    plain, matched = (Method(captioner.engine, name).features(photo) for name in ("plain", "matched"))
    assert np.array_equal(plain, matched)


def test_a_stream_goes_on_past_a_bad_photo_and_reads_one_batch_at_a_time(captioner):
    taken = []

    def photos():
        for number in range(100):
            taken.append(number)
            yield b"" if number < 3 else draw_scene(number)[0]

    results = captioner.stream(photos(), batch_size=2)
    assert [type(next(results)) for _ in range(4)] == [raincap.ImageError] * 3 + [raincap.Caption]
    assert len(taken) == 4
    with pytest.raises(raincap.ImageError, match="gone"):
        captioner.caption([draw_scene(0)[0], "gone.jpg"])
    assert captioner.caption([]) == []


@pytest.mark.parametrize("size", [(1, 1), (5000, 3), (2, 900), (1300, 900)])
def test_odd_sizes_are_captioned_and_restored_at_their_own_size(captioner, tiny_model, size):
    photo = draw_scene(0)[0].resize(size)
    caption = captioner.caption(photo)
    assert caption.blank if size == (1, 1) else caption.text.startswith("A")
    result = raincap.load_restorer(tiny_model).derain(photo, layers=True)
    assert {each.size for each in (result.image, result.light, result.transmission, result.streaks)} == {size}


def test_a_users_model_folder_comes_before_the_packaged_large_model(tiny_model, tmp_path, monkeypatch):
    def found(name):
        job = CaptionJob(name, "cpu", "balanced", "matched", None, detail=False, batch_size=None)
        return ModelFolder.find(name).path, job.is_packaged

    monkeypatch.chdir(tmp_path)
    (tmp_path / "large").mkdir()  # such as a folder of photos
    assert found("large") == (PACKAGED / "large", True)
    for name in ("large", "default"):
        shutil.copytree(tiny_model, name, dirs_exist_ok=True)
    assert (found("large"), found("default")) == ((Path("large"), False), (PACKAGED / "default", True))


def test_wrong_arguments_say_what_to_choose(captioner, copy):
    with pytest.raises(raincap.UsageError, match="matched"):
        captioner.stream([], method="best")
    with pytest.raises(raincap.UsageError, match="cpu"):
        raincap.load(copy, device="tpu")
    with pytest.raises(raincap.ModelError, match="no such model"):
        raincap.load("nowhere")
    edit_manifest(copy, lambda fields: fields["stages"].pop("source"))
    with pytest.raises(raincap.UsageError, match="source stage is not trained"):
        raincap.load(copy).caption(draw_scene(0)[0], method="source")


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "named", "advice"),
    [
        (lambda folder: cut_short(folder / "match.safetensors"), "match.safetensors", "again"),
        (lambda folder: (folder / "match.safetensors").unlink(), "match.safetensors", "again"),
        (
            lambda folder: shutil.copy(folder / "source.safetensors", folder / "match.safetensors"),
            "do not fit",
            "again",
        ),
        (lambda folder: cut_short(folder / "raincap.json"), "raincap.json", "again"),
        (lambda folder: (folder / "raincap.json").unlink(), "raincap.json", "again"),
        (lambda folder: (folder / "raincap.json").write_text("[]"), "raincap.json", "again"),
        (lambda folder: edit_manifest(folder, lambda fields: fields.update(format_version=2)), "version 2", "Upgrade"),
    ],
)
def test_a_damaged_model_folder_says_what_to_do(copy, scenes, capsys, damage, named, advice):
    damage(copy)
    assert run_in_process("caption", scenes / "images" / "00.png", "--model", copy) == 1
    message = capsys.readouterr().err
    assert named in message
    assert advice in message


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_backbone_says_what_to_do(copy, tiny_smolvlm, tmp_path, file):
    backbone = shutil.copytree(tiny_smolvlm, tmp_path / "backbone")
    cut_short(backbone / file)
    edit_manifest(copy, lambda fields: fields["backbone"].update(name=str(backbone)))
    with pytest.raises(raincap.ModelError, match="Copy it again"):
        raincap.load(copy).caption(draw_scene(0)[0])


def test_no_network_on_first_use_says_what_to_do(scenes, tmp_path):
    with socket.socket() as closed:  # Bound but not listening, so every connection is refused.
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        done = run_process("caption", scenes / "images" / "00.png", env={**os.environ, **hub})
    assert (done.returncode, done.stdout) == (1, "")
    assert "Cannot download HuggingFaceTB/SmolVLM-256M-Instruct" in done.stderr
    assert "network" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_command_captions_a_folder_with_a_bad_file_in_it(captioner, tiny_model, scenes, tmp_path, capsys):
    shutil.copy(scenes / "images" / "01.png", tmp_path / "雨 a.JPG")
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.txt").write_text("not a photo")
    assert run_in_process("caption", tmp_path, "--model", tiny_model, "--format", "jsonl") == 1
    bad, good = map(json.loads, capsys.readouterr().out.splitlines())
    assert set(bad) == {"path", "error"}
    assert good["caption"] == captioner.caption(scenes / "images" / "01.png").text


def test_running_out_of_memory_costs_only_the_photos_that_never_fit(captioner, scenes, monkeypatch):
    photos = [scenes / "images" / f"0{number}.png" for number in range(3)]
    expected = captioner.caption(photos)
    encode, prepare, room = Method.encode, Method.prepare, 1

    def allocate(fits):
        torch.empty(1 if fits else 1 << 60, dtype=torch.uint8)

    monkeypatch.setattr(Method, "prepare", lambda self, photo: allocate(photo.width != 99) or prepare(self, photo))
    monkeypatch.setattr(Method, "encode", lambda self, batch: allocate(len(batch) <= room) or encode(self, batch))
    first, *rest = captioner.stream([draw_scene(0, (99, 48))[0], *photos])
    assert str(first) == "<Image>: not enough memory to caption it"
    assert [each.text for each in rest] == [each.text for each in expected]
    room = 0
    assert list(map(str, captioner.stream(photos))) == [f"{path}: not enough memory to caption it" for path in photos]
