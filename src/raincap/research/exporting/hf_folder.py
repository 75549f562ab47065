"""An adapted SmolVLM as a standard Hugging Face folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from torch import nn

from raincap.model.decoding import END
from raincap.networks.smolvlm_backbone import SmolVLM
from raincap.networks.stored_weights import arrays_of
from raincap.system import hub

_COPIED = ("tokenizer.json", "tokenizer_config.json", "chat_template.json", "chat_template.jinja")


def write_folder(backbone: SmolVLM, source: nn.Module, folder: Path) -> None:
    folder.mkdir()
    with hub.checking(backbone.settings.name):
        weights, documents = folded_weights(backbone, source), _documents(backbone)
    for name, fields in documents.items():
        (folder / name).write_text(json.dumps(fields, indent=2) + "\n")
    for name in _COPIED:
        if (backbone.folder / name).is_file():
            shutil.copyfile(backbone.folder / name, folder / name)
    try:
        safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write model.safetensors: {error}") from error
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors writes for its owner only.


def folded_weights(backbone: SmolVLM, source: nn.Module) -> dict[str, np.ndarray]:
    """In float32: bfloat16 would round much of an adapter's change away."""
    model = backbone.model
    weights = {name: model.checkpoint[name] for name in model.checkpoint.shapes}
    for sites, adapters, strength in (
        (model.source_ranks(), arrays_of(source), backbone.settings.strength),
        (model.style_ranks(), arrays_of(backbone.style) if backbone.style else {}, 1.0),
    ):
        for site in sites:  # Its adapter's outputs are those of its layers, one after another.
            ends = np.cumsum([len(weights[f"{layer}.weight"]) for layer in site.layers])[:-1]
            for kind, joined in zip(("weight", "bias"), model.adapted(site, adapters, strength), strict=True):
                for layer, part in zip(site.layers, () if joined is None else np.split(joined, ends), strict=False):
                    weights[f"{layer}.{kind}"] = part.reshape(weights[f"{layer}.{kind}"].shape)
    return weights


def _documents(backbone: SmolVLM) -> dict[str, dict[str, Any]]:
    config = json.loads((backbone.folder / "config.json").read_bytes())
    for part in (config, config["vision_config"], config["text_config"]):
        part.update(dtype="float32", torch_dtype="float32")
    side, tokenizer = backbone.input_size, backbone.decoder.tokenizer
    stops = [tokenizer.token_to_id(token) for token in ([END, "."] if backbone.style else [END])]
    costs = backbone.decoder.fragments.tolist() if backbone.style else []
    processor = {"processor_class": "Idefics3Processor"}
    return {
        "config.json": config,
        "generation_config.json": {
            "do_sample": False,
            "max_new_tokens": backbone.settings.max_tokens,
            "eos_token_id": stops,
            "pad_token_id": stops[0],
            **({"sequence_bias": [[[token], cost] for token, cost in enumerate(costs) if cost]} if costs else {}),
            **({"bad_words_ids": avoided} if (avoided := backbone.decoder.avoided) else {}),
        },
        "processor_config.json": {
            **processor,
            "image_seq_len": (side // backbone.model.vision.patch_size // backbone.model.scale) ** 2,
        },
        "preprocessor_config.json": {
            **processor,
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": False,
            "do_resize": False,  # The photo is still stretched to the tile, but once and not twice.
            "size": {"longest_edge": side},
            "max_image_size": {"longest_edge": side},
            "resample": 1,  # Lanczos
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
    }
