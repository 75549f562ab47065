"""Finding pretrained models: downloads, against a stand-in for the hub, and folders that move or change."""

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from conftest import draw_scene, run_in_process
from huggingface_hub import constants, snapshot_download

import raincap
from raincap.errors import ModelError
from raincap.model.settings import SmolVLMSettings
from raincap.networks.smolvlm_backbone import SmolVLM
from raincap.system import hub

PINNED, LATEST = "a" * 40, "b" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
FILES = {"config.json": "{}", INDEX: json.dumps({"weight_map": dict(enumerate(SHARDS))})} | dict.fromkeys(SHARDS, "")


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """The revisions that can be downloaded, with their commits. The real client reads the cache."""
    revisions = {"main": LATEST, PINNED: PINNED}

    def download(name, revision, allow_patterns, local_files_only):
        if not local_files_only:
            snapshot = tmp_path / "models--owner--model" / "snapshots" / revisions[revision]
            snapshot.mkdir(parents=True, exist_ok=True)
            for file, content in FILES.items():
                (snapshot / file).unlink(missing_ok=True)
                (snapshot / file).write_text(content)
            if revision == "main":
                (snapshot.parents[1] / "refs").mkdir(exist_ok=True)
                (snapshot.parents[1] / "refs" / "main").write_text(LATEST)
        return snapshot_download(name, revision=revision, allow_patterns=allow_patterns, local_files_only=True)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return revisions


def test_the_pinned_revision_is_downloaded_though_another_main_is_cached(remote):
    assert [hub.fetch("owner/model", revision).name for revision in ("main", PINNED)] == [LATEST, PINNED]
    remote.clear()
    assert hub.fetch("owner/model", PINNED).name == PINNED


def test_main_stands_in_only_for_a_revision_that_cannot_be_had(remote, caplog):
    del remote[PINNED]
    assert hub.fetch("owner/model", PINNED).name == LATEST
    assert f"was trained on {PINNED}" in caplog.text
    with pytest.raises(ModelError, match="Cannot download"):
        hub.fetch("owner/model", PINNED, exact=True)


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
