"""Which backbone runs a Hugging Face model, and with what input, or why none can. Its small files tell."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, ValidationError

from raincap.errors import ModelError
from raincap.model.settings import SmolVLMSettings, TransformersSettings, explain
from raincap.model.smolvlm import MODEL_TYPES, Sizes
from raincap.system import hub

SUPPORTED = "raincap supports the SmolVLM, BLIP, GIT and VisionEncoderDecoder families of captioners."


@dataclass(frozen=True)
class Family:
    model_class: str  # in transformers
    encoder: str  # the path of the vision encoder in the model
    encoder_config: str  # the key of its settings in config.json


FAMILIES = {
    "blip": Family("BlipForConditionalGeneration", "vision_model", "vision_config"),
    "git": Family("GitForCausalLM", "git.image_encoder", "vision_config"),
    "vision-encoder-decoder": Family("VisionEncoderDecoderModel", "encoder", "encoder"),
}
ENCODERS = ("vit", "deit", "beit", "swin")  # of a VisionEncoderDecoder

_REFUSED_KEYS = {
    "auto_map": "it comes with code of its own, which raincap never runs",
    "quantization_config": "its weights are quantised",
    "transformers_weights": "it names a weights file of its own",
    "num_image_with_embedding": "it takes video",
}


class Normalisation(BaseModel):
    """The part of an image processor's settings that follows the resizing."""

    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] | float
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat


@dataclass(frozen=True)
class Description:
    family: Family
    config: Any
    input_size: int
    normalisation: Normalisation


def identify(name: str, revision: str = "main") -> SmolVLMSettings | TransformersSettings:
    """The settings for a name or folder, pinned to its commit. Weights are fetched only once all else is in order."""
    local = Path(name).is_dir()
    if local:
        name = str(Path(name).resolve())  # The adapted model must open from any working folder.
    folder = hub.fetch(name, revision, weights=False)
    fields = _read_config(folder, name)
    smolvlm = fields.get("model_type") in MODEL_TYPES
    if smolvlm:
        try:
            Sizes.model_validate(fields)
        except ValidationError as error:
            raise _refusal(name, f"it is not built as SmolVLM is ({explain(error)})") from error
    else:
        describe(folder, name)
    needs = ["tokenizer.json", "tokenizer_config.json"] if smolvlm else []
    for weights in (False, True):
        folder = hub.fetch(name, revision, needs, weights=weights, tokenizer=not smolvlm)
    hub.require_files(folder, name, needs, tokenizer=not smolvlm)
    commit = "main" if local else folder.name
    if smolvlm:
        return SmolVLMSettings(name=name, revision=commit)
    return TransformersSettings(kind="transformers", name=name, revision=commit)


def _refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"{name} is not supported: {reason}. {SUPPORTED}")


def _read_config(folder: Path, name: str) -> dict[str, Any]:
    """config.json, unless it shows what no backbone takes."""
    hub.require_files(folder, name, weights=False)
    with hub.checking(name):
        fields = json.loads((folder / "config.json").read_bytes())
        for key, reason in _REFUSED_KEYS.items():
            if fields.get(key):
                raise _refusal(name, reason)
    return fields


def describe(folder: Path, name: str) -> Description:
    """Needs no weights."""
    fields = _read_config(folder, name)
    family = FAMILIES.get(str(fields.get("model_type")))
    if family is None:
        raise _refusal(name, f"its type is '{fields.get('model_type')}'")
    with hub.reading(name):
        import transformers

        if family.model_class not in (classes := fields.get("architectures") or [family.model_class]):
            raise _refusal(name, f"it is a {classes[0]}, not a {family.model_class}")
        if family.encoder == "encoder" and (kind := fields["encoder"]["model_type"]) not in ENCODERS:
            raise _refusal(name, f"its encoder is of type '{kind}', not one of {', '.join(ENCODERS)}")
        config = getattr(transformers, family.model_class).config_class.from_pretrained(folder)
        size = getattr(config, family.encoder_config).image_size
        height, width = (size, size) if isinstance(size, int) else size
        if height != width:
            raise _refusal(name, f"its input is {width}×{height}, not a square")
        return Description(family, config, width, _normalisation(folder, name))


def _normalisation(folder: Path, name: str) -> Normalisation:
    """A whole processor saves it within its own file, and an image processor in a file apart."""
    whole = folder / "processor_config.json"
    if whole.exists() and (fields := json.loads(whole.read_bytes()).get("image_processor")):
        return Normalisation.model_validate(fields)
    hub.require_files(folder, name, ["preprocessor_config.json"], weights=False)
    return Normalisation.model_validate_json((folder / "preprocessor_config.json").read_bytes())
