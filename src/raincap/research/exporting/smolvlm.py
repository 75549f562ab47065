"""An adapted SmolVLM as a standard Hugging Face folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from raincap import hub
from raincap.networks.adapters import LowRank
from raincap.networks.smolvlm import SmolVLM, language, vision

END = "<end_of_utterance>"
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
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write model.safetensors: {error}") from error
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors writes for its owner only.


@torch.no_grad()
def folded_weights(backbone: SmolVLM, source: nn.Module) -> dict[str, Tensor]:
    """In float32: bfloat16 would round much of an adapter's change away."""
    checkpoint, sizes = backbone.checkpoint, backbone.sizes
    weights = {name: checkpoint[name] for name in checkpoint.files}
    encoder = {"patches": [vision.PATCHES]} | {
        f"{name}{block}": [vision.layer_name(block, name)]
        for block in range(sizes.vision_config.num_hidden_layers)
        for name in vision.LAYERS
    }
    decoder = {
        f"{name}{block}": language.layer_names(block, name)
        for block in range(sizes.text_config.num_hidden_layers)
        for name in language.LAYERS
    }
    for adapters, layers, scale in ((source, encoder, backbone.settings.strength), (backbone.style, decoder, 1.0)):
        for name, adapter in adapters.named_children() if adapters else ():
            assert isinstance(adapter, LowRank)
            _fold(weights, layers[name], adapter, scale)
    return weights


def _fold(weights: dict[str, Tensor], layers: list[str], adapter: LowRank, scale: float) -> None:
    """The adapter's outputs are those of `layers`, one after another."""
    heights = [len(weights[f"{layer}.weight"]) for layer in layers]
    for kind, change in (("weight", adapter.matrix()), ("bias", adapter.up.bias)):
        if change is not None:
            for layer, part in zip(layers, change.split(heights), strict=True):
                weights[f"{layer}.{kind}"] += scale * part.view_as(weights[f"{layer}.{kind}"])


def _documents(backbone: SmolVLM) -> dict[str, dict[str, Any]]:
    config = json.loads((backbone.folder / "config.json").read_bytes())
    for part in (config, config["vision_config"], config["text_config"]):
        part.update(dtype="float32", torch_dtype="float32")
    side, tokenizer = backbone.input_size, backbone.tokenizer
    stops = [tokenizer.token_to_id(token) for token in ([END, "."] if backbone.style else [END])]
    costs = backbone.fragments.tolist() if backbone.style else []
    processor = {"processor_class": "Idefics3Processor"}
    return {
        "config.json": config,
        "generation_config.json": {
            "do_sample": False,
            "max_new_tokens": backbone.settings.max_tokens,
            "eos_token_id": stops,
            "pad_token_id": stops[0],
            **({"sequence_bias": [[[token], cost] for token, cost in enumerate(costs) if cost]} if costs else {}),
        },
        "processor_config.json": {
            **processor,
            "image_seq_len": (side // backbone.patch // backbone.sizes.scale_factor) ** 2,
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
