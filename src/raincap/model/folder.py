"""A model is a folder: `raincap.json`, and one safetensors file for each stage that has been trained."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import Field, ValidationError
from safetensors import SafetensorError

from raincap.errors import ModelError
from raincap.model import MANIFEST, PACKAGED, local, models_in, names_packaged
from raincap.model.settings import ModelSettings, Settings, explain
from raincap.system.storage import write_atomically

FORMAT_VERSION = 1

StageName = Literal["target", "restorer", "source", "match", "detr", "gate", "detector", "style", "reader"]

# The sections of the manifest that name the pretrained models on which a stage's weights rest.
_RESTS_ON: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("target", "source", "match", "style"), ("backbone",)),
    "reader": ("backbone", "reader"),
    **dict.fromkeys(("detr", "detector"), ("detector",)),
}


class StageRecord(Settings):
    """How one weights file was made."""

    steps: int
    photos: int
    recipe: dict[str, Any]
    validation: dict[str, float]
    # The digest of each pretrained model that is a folder, and so has no commit.
    rests_on: dict[Literal["backbone", "reader", "detector"], str] = Field(default_factory=dict)


class Manifest(ModelSettings):
    format_version: int = FORMAT_VERSION
    stages: dict[StageName, StageRecord] = Field(default_factory=dict)
    vocabulary: tuple[str, ...] = ()  # of a decoder that was trained here


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    manifest: Manifest

    @classmethod
    def find(cls, model: str | Path) -> "ModelFolder":
        """Open the packaged model of that name, or else the folder at that path."""
        if names_packaged(model, PACKAGED):
            return cls.open(PACKAGED / model)
        if not Path(model).is_dir():
            raise ModelError(
                f"{model}: no such model. Give a model folder, or one of: {', '.join(models_in(PACKAGED))}."
            )
        return cls.open(Path(model))

    @classmethod
    def open(cls, path: Path) -> "ModelFolder":
        file = path / MANIFEST
        try:
            fields = json.loads(file.read_bytes())
            version = fields["format_version"]
            if version > FORMAT_VERSION:
                raise ModelError(f"{file}: format version {version} is newer than this raincap. Upgrade raincap.")
            return cls(path, _following_moves(Manifest.model_validate(fields), path))
        except FileNotFoundError:
            raise ModelError(f"{path}: not a model folder, as it has no {MANIFEST}. {_remedy(path)}") from None
        except ValidationError as error:
            raise _damaged(file, explain(error)) from error
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(file, f"not a raincap manifest: {error}") from error

    def has(self, stage: StageName) -> bool:
        return stage in self.manifest.stages

    def weights_file(self, stage: StageName) -> Path:
        return self.path / f"{stage}.safetensors"

    def digest(self, stage: StageName) -> str:
        """Of a stage's weights. Empty if it is not trained."""
        return hashlib.sha256(self.weights_file(stage).read_bytes()).hexdigest() if self.has(stage) else ""

    @property
    def fingerprint(self) -> str:
        """A short hash of all its weights, and of the names of the pretrained ones that they rest on."""
        backbone = self.manifest.backbone
        pretrained = local.digest(backbone.name) or f"{backbone.name}@{backbone.revision}"
        stages = [(stage, self.digest(stage)) for stage in sorted(self.manifest.stages)]
        return hashlib.sha256(json.dumps([pretrained, stages]).encode()).hexdigest()[:12]

    def weights(self, stage: StageName) -> dict[str, np.ndarray]:
        """A stage's weights, in float32."""
        if not self.has(stage):
            raise ModelError(f"{self.path}: the {stage} stage is not trained. Run `raincap train {stage}` first.")
        file = self.weights_file(stage)
        for part, digest in self.manifest.stages[stage].rests_on.items():
            if local.digest(name := getattr(self.manifest, part).name) not in ("", digest):
                raise ModelError(
                    f"{name} has changed since {file} was trained on it. Put it back, or train that stage again."
                )
        try:
            weights = safetensors.numpy.load(file.read_bytes())
        except (OSError, SafetensorError) as error:
            raise _damaged(file, str(error)) from error
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise _damaged(file, "some weights are not numbers")
        return {name: array.astype(np.float32) for name, array in weights.items()}

    def fitting(self, stage: StageName, shapes: Mapping[str, Sequence[int]], prefix: str = "") -> dict[str, np.ndarray]:
        """The stage's weights whose names start with `prefix`, without it. They must be those of `shapes`."""
        found = {name[len(prefix) :]: each for name, each in self.weights(stage).items() if name.startswith(prefix)}
        if {name: each.shape for name, each in found.items()} != {name: tuple(each) for name, each in shapes.items()}:
            raise _damaged(self.weights_file(stage), f"its weights do not fit the networks that {MANIFEST} describes")
        return found

    def save(self, weights: dict[str, np.ndarray], stage: StageName, record: StageRecord) -> "ModelFolder":
        """Write a stage's weights, then the manifest that names them."""
        digests = {part: local.digest(getattr(self.manifest, part).name) for part in _RESTS_ON.get(stage, ())}
        record = record.model_copy(update={"rests_on": {part: digest for part, digest in digests.items() if digest}})
        manifest = self.manifest.model_copy(update={"stages": {**self.manifest.stages, stage: record}})
        write_atomically(self.weights_file(stage), safetensors.numpy.save(weights))
        return ModelFolder(self.path, manifest).write_manifest()

    def write_manifest(self) -> "ModelFolder":
        write_atomically(self.path / MANIFEST, self.manifest.model_dump_json(indent=2) + "\n")
        return self

    def with_stage_of(self, other: "ModelFolder", stage: StageName) -> "ModelFolder":
        """Copy a stage's weights here. The manifest on disk names them from the next `save` on."""
        write_atomically(self.weights_file(stage), other.weights_file(stage).read_bytes())
        stages = {**self.manifest.stages, stage: other.manifest.stages[stage]}
        return ModelFolder(self.path, self.manifest.model_copy(update={"stages": stages}))


def _following_moves(manifest: Manifest, path: Path) -> Manifest:
    """With the new path of each pretrained model that has been moved along with the folder `path`."""
    for part, digest in {each for record in manifest.stages.values() for each in record.rests_on.items()}:
        settings = getattr(manifest, part)
        if moved := local.find_moved(settings.name, path, digest):
            manifest = manifest.model_copy(update={part: settings.model_copy(update={"name": str(moved)})})
    return manifest


def _remedy(folder: Path) -> str:
    return "Reinstall raincap." if PACKAGED in folder.parents else "Copy the model again, or train it again."


def _damaged(file: Path, cause: str) -> ModelError:
    return ModelError(f"{file}: damaged or missing ({cause}). {_remedy(file.parent)}")
