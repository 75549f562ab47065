"""The model that adapting starts from, and the folder that it ends in."""

from pathlib import Path

import torch

from raincap.errors import ModelError, UsageError
from raincap.model.folder import MANIFEST, PACKAGED, Manifest, ModelFolder, StageRecord
from raincap.networks.adapters import LowRank
from raincap.networks.backbone import Backbone, MatchedEncoder
from raincap.networks.identify import identify
from raincap.networks.restorer import build_restorer


def open_model(model: str, revision: str | None) -> ModelFolder:
    """A raincap model; or a Hugging Face one, as a raincap model with no stages."""
    if (PACKAGED / model / MANIFEST).exists() or (Path(model) / MANIFEST).exists():
        if revision:
            raise UsageError(f"--revision is for a Hugging Face name, and {model} is a raincap model.")
        return ModelFolder.find(model)
    if Path(model).is_dir():
        if revision:
            raise UsageError(f"--revision is for a Hugging Face name, and {model} is a folder.")
    elif Path(model).exists() or model.count("/") != 1 or model.startswith((".", "/", "~")):
        raise ModelError(f"{model}: no such model. Give a Hugging Face name (owner/name), a model folder, or default.")
    backbone = identify(model, revision or "main")
    return ModelFolder(
        Path(model), Manifest(backbone=backbone, clear_below=ModelFolder.find("default").manifest.clear_below)
    )


def write_start(model: ModelFolder, backbone: Backbone, path: Path) -> ModelFolder:
    """A copy of `model` that has `matched`: if need be, from the packaged restorer and adapters that do nothing."""
    start = ModelFolder(path, model.manifest)
    for stage in model.manifest.stages:
        start = start.with_stage_of(model, stage)
    if start.has("match"):
        return start
    if not start.has("restorer"):
        packaged = ModelFolder.find("default")
        start = ModelFolder(path, start.manifest.model_copy(update={"restorer": packaged.manifest.restorer}))
        start = start.with_stage_of(packaged, "restorer")
    restorer = build_restorer(start.manifest.restorer)
    start.load_into(restorer, "restorer")
    untrained = StageRecord(steps=0, photos=0, recipe={}, validation={})
    return start.save(MatchedEncoder(restorer, backbone.new_source()), "match", untrained, torch.float32)


def with_match(start: ModelFolder, trained: MatchedEncoder, record: StageRecord, strength: float | None) -> ModelFolder:
    """Replace the match stage. `strength` is None for a backbone that has no such setting."""
    manifest, earlier = start.manifest, getattr(start.manifest.backbone, "strength", None)
    if strength is not None and earlier and start.has("source"):
        # That stage shares the setting and must stay as it is, so the new strength goes into the weights.
        for adapter in trained.source.modules():
            if isinstance(adapter, LowRank):
                for parameter in adapter.up.parameters():
                    parameter.detach().mul_(strength / earlier)
    elif strength is not None:
        manifest = manifest.model_copy(update={"backbone": manifest.backbone.model_copy(update={"strength": strength})})
    return ModelFolder(start.path, manifest).save(trained, "match", record, torch.float32)


def publish(model: ModelFolder, output: Path) -> None:
    """The manifest goes last, so that it never names weights that are not there."""
    (output / MANIFEST).unlink(missing_ok=True)
    for stage in model.manifest.stages:
        ModelFolder(output, model.manifest).with_stage_of(model, stage)
    ModelFolder(output, model.manifest).write_manifest()
