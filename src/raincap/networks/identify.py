"""Which backbone runs a Hugging Face model."""

from pathlib import Path

from pydantic import ValidationError

from raincap.model.settings import SmolVLMSettings, TransformersSettings, explain
from raincap.model.smolvlm import MODEL_TYPES, Sizes
from raincap.networks.hf_families import describe, read_config, refusal
from raincap.system import hub


def identify(name: str, revision: str = "main") -> SmolVLMSettings | TransformersSettings:
    """The settings for a name or folder, pinned to its commit. Weights are fetched only once all else is in order."""
    local = Path(name).is_dir()
    if local:
        name = str(Path(name).resolve())  # The adapted model must open from any working folder.
    folder = hub.fetch(name, revision, weights=False)
    fields = read_config(folder, name)
    smolvlm = fields.get("model_type") in MODEL_TYPES
    if smolvlm:
        try:
            Sizes.model_validate(fields)
        except ValidationError as error:
            raise refusal(name, f"it is not built as SmolVLM is ({explain(error)})") from error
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
