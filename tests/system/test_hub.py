"""Finding pretrained models: downloads, against a stand-in for the hub, and folders that move or change."""

import hashlib
import json
import re
import shutil
import socket
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import draw_scene, run_in_process
from huggingface_hub import constants

import raincap
from raincap.errors import ModelError
from raincap.model.settings import SmolVLMSettings
from raincap.networks.smolvlm_backbone import SmolVLM
from raincap.system import hub

PINNED, LATEST = "a" * 40, "b" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
FILES = {"config.json": "{}", INDEX: json.dumps({"weight_map": dict(enumerate(SHARDS))})} | dict.fromkeys(SHARDS, "")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "models--owner--model"


@pytest.fixture
def remote(cache, monkeypatch):
    """The revisions that can be downloaded, each with its commit and files, in the layout of the real cache."""
    revisions = {"main": (LATEST, FILES), PINNED: (PINNED, FILES)}

    def download(name, revision, allow_patterns):
        commit, files = revisions[revision]
        for folder in ("blobs", "refs", f"snapshots/{commit}"):
            (cache / folder).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (blob := cache / "blobs" / sha256(content)).write_text(content)
            (cache / "snapshots" / commit / file).unlink(missing_ok=True)
            (cache / "snapshots" / commit / file).symlink_to(blob)
        if revision != commit:
            (cache / "refs" / revision).write_text(commit)
        return cache / "snapshots" / commit

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(hub, "_knock", lambda: None)
    return revisions


@pytest.fixture
def mirror(remote, monkeypatch):
    """It has only the main branch. We know the hash of the pinned revision's weights."""
    monkeypatch.setitem(hub.KNOWN_WEIGHTS, ("owner/model", PINNED), sha256("ours"))
    remote.clear()
    remote["main"] = LATEST, {"config.json": "{}", "model.safetensors": "ours"}
    return remote


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def test_the_pinned_revision_is_downloaded_though_another_main_is_cached(remote):
    assert [hub.fetch("owner/model", revision).name for revision in ("main", PINNED)] == [LATEST, PINNED]
    remote.clear()
    assert [hub.fetch("owner/model", revision).name for revision in ("main", PINNED)] == [LATEST, PINNED]


def test_main_does_not_stand_in_for_a_revision_whose_weights_we_do_not_know(remote):
    del remote[PINNED]
    hub.fetch("owner/model")
    with pytest.raises(ModelError, match=f"Cannot download owner/model at revision {PINNED}"):
        hub.fetch("owner/model", PINNED)


def test_main_stands_in_if_it_has_the_same_weights_and_then_needs_no_network(mirror):
    assert hub.fetch("owner/model", PINNED).name == LATEST
    mirror.clear()
    assert hub.fetch("owner/model", PINNED).name == LATEST


def test_other_weights_are_refused_until_the_pinned_ones_can_be_had(mirror):
    mirror["main"][1]["model.safetensors"] = "retrained"
    for _ in range(2):  # The second time, they are in the cache.
        with pytest.raises(ModelError, match="main branch has other weights"):
            hub.fetch("owner/model", PINNED)
    mirror[PINNED] = PINNED, {"config.json": "{}", "model.safetensors": "ours"}
    assert hub.fetch("owner/model", PINNED).name == PINNED


def test_weights_that_were_damaged_in_the_cache_are_refused(remote):
    (hub.fetch("owner/model") / SHARDS[1]).write_text("zeros")
    with pytest.raises(ModelError, match=r"damaged. Delete .*models--owner--model"):
        hub.fetch("owner/model")


def test_known_weights_that_were_damaged_on_their_way_to_an_offline_machine_are_refused(mirror, cache):
    (copy := cache / "snapshots" / PINNED).mkdir(parents=True)
    (copy / "config.json").write_text("{}")
    (copy / "model.safetensors").write_text("ourz")
    with pytest.raises(ModelError, match="damaged"):
        hub.fetch("owner/model", PINNED)


@pytest.mark.parametrize("model", ["default", "large"])
def test_we_know_the_weights_of_every_revision_that_a_packaged_model_names(model):
    manifest = json.loads((Path(raincap.__file__).parent / "weights" / model / "raincap.json").read_bytes())
    pinned = {
        (part["name"], part["revision"]) for part in manifest.values() if isinstance(part, dict) and "revision" in part
    }
    assert pinned and pinned <= hub.KNOWN_WEIGHTS.keys()


@pytest.mark.parametrize("silent", [False, True])
def test_a_hub_that_does_not_answer_is_not_tried_again(monkeypatch, silent):
    downloads = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: downloads.append(1))
    monkeypatch.setattr(hub, "_PATIENCE", 0.1)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if silent:
            port.listen()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port.getsockname()[1]}")
        with pytest.raises(ModelError, match=r"Cannot download.*(refused|timed out)"):
            hub.fetch("owner/model", PINNED)
    assert not downloads


@pytest.mark.parametrize("dangling", [False, True])
@pytest.mark.parametrize("lost", [*SHARDS, INDEX])
def test_a_partial_download_is_completed_or_else_refused(remote, lost, dangling):
    folder = hub.fetch("owner/model")

    def lose():
        (folder / lost).unlink()
        if dangling:
            (folder / lost).symlink_to("../../../blobs/gone")

    lose()
    assert (hub.fetch("owner/model") / lost).is_file()
    lose()
    remote.clear()
    with pytest.raises(ModelError, match=r"Cannot download.*cp -RL"):
        hub.fetch("owner/model")


def test_a_folder_that_lacks_a_shard_or_is_gone_is_named(remote, tmp_path):
    folder = hub.fetch("owner/model")
    (folder / SHARDS[1]).unlink()
    with pytest.raises(ModelError, match=f"has no {SHARDS[1]}"):
        hub.fetch(str(folder))
    with pytest.raises(ModelError, match="gone: no such folder"):
        hub.fetch(str(tmp_path / "gone"))


@pytest.fixture
def project(tmp_path, tiny_model, tiny_smolvlm):
    """A trained model in project/models/mine, and its backbone in project/base."""
    model = shutil.copytree(tiny_model, tmp_path / "project/models/mine", ignore=shutil.ignore_patterns("runs"))
    manifest = json.loads((model / "raincap.json").read_text())
    manifest["backbone"]["name"] = str(shutil.copytree(tiny_smolvlm, tmp_path / "project/base"))
    (model / "raincap.json").write_text(json.dumps(manifest))
    return tmp_path / "project"


def change(backbone):
    weights = safetensors.torch.load((backbone / "model.safetensors").read_bytes())
    weights["model.vision_model.post_layernorm.bias"] += torch.eye(32)[0]
    safetensors.torch.save_file(weights, backbone / "model.safetensors", {"format": "pt"})


def test_a_model_and_its_backbone_can_be_moved_together(project, tiny_model):
    moved, photo = project.rename(project.with_name("moved")), draw_scene(0)[0]
    assert raincap.load(moved / "models/mine").caption(photo) == raincap.load(tiny_model).caption(photo)
    change(moved / "base")
    with pytest.raises(ModelError, match=re.escape(f"{project / 'base'}: no such folder")):
        raincap.load(moved / "models/mine")


def test_a_backbone_is_known_by_its_contents(project, tiny_smolvlm):
    def id_of(folder):
        return SmolVLM(SmolVLMSettings(name=str(folder))).encoder_id

    assert id_of(project / "base") == id_of(tiny_smolvlm)
    change(project / "base")
    assert id_of(project / "base") != id_of(tiny_smolvlm)
    with pytest.raises(ModelError, match=r"base has changed since .*match\.safetensors was trained"):
        raincap.load(project / "models/mine").caption(draw_scene(0)[0])


def test_a_paused_run_refuses_a_changed_backbone_until_it_is_restarted(project, tiny_recipe, scenes, capsys):
    options = ["--images", scenes / "images", "--output", project / "models/mine", "--minutes", 0]
    command = ["train", "source", tiny_recipe, "--set", f"backbone.name='{Path(project, 'base')}'", *options]
    assert run_in_process(*command, "--restart") == 0
    change(project / "base")
    assert run_in_process(*command) == 1
    assert "differs in: what it builds on" in capsys.readouterr().err
    assert run_in_process(*command, "--restart") == 0
    assert raincap.load(project / "models/mine").caption(draw_scene(0)[0], method="source").method == "source"


def test_training_saves_the_commit_of_main_and_keeps_to_it_when_main_moves(
    cache, tiny_smolvlm, tiny_recipe, scenes, tmp_path, monkeypatch
):
    def main_is(commit):
        (cache / "refs").mkdir(parents=True, exist_ok=True)
        (cache / "refs/main").write_text(commit)
        return shutil.copytree(tiny_smolvlm, cache / "snapshots" / commit)

    def train(stage, output, *more):
        options = ["--images", scenes / "images", "--output", tmp_path / output, "--steps", 2, *more]
        assert run_in_process("train", stage, tiny_recipe, "--set", "backbone.name=owner/model", *options) == 0
        return json.loads((tmp_path / output / "raincap.json").read_text())["backbone"]["revision"]

    monkeypatch.setattr(hub, "_download", lambda *_, **__: pytest.fail("all is in the cache"))
    main_is(PINNED)
    assert train("source", "model", "--minutes", 0) == PINNED
    with monkeypatch.context() as as_released:
        as_released.setattr(hub, "commit_of_main", lambda *_, **__: "main")
        assert train("source", "unpinned", "--minutes", 0) == "main"
    assert train("source", "unpinned") == "main"

    change(main_is(LATEST))
    assert [train(stage, "model") for stage in ("source", "restorer", "match")] == [PINNED] * 3
    start = ["--set", f"start_from='{tmp_path / 'model'}'", "--set", "train={source = {batch = 1, size = 64}}"]
    assert train("source", "next", *start) == PINNED
    assert train("source", "fresh") == LATEST
