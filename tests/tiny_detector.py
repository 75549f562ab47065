"""A tiny random DETR of transformers' own class, saved as the published one is."""

import json
import re
import shutil

import safetensors.torch
import torch
from conftest import run_in_process
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

from raincap.model.folder import ModelFolder

# From the names of transformers' ResNet to those of timm's, which the published weights have.
RENAMED = {
    r"backbone\.(conv_encoder\.)?model": "backbone.conv_encoder.model",
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
    r"encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


def train_detector(top, rows, sections, detr, tiny_model, tiny_smolvlm):
    """Train the recipe's `sections` into a copy of the tiny model, on the photos in `top` that `rows` label."""
    (top / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (top / "recipe.toml").write_text(f"""
        backbone = {{ kind = "smolvlm", name = '{tiny_smolvlm}', rank = 2, max_tokens = 8 }}
        restorer = {{ light = [4, 4], transmission = [4, 4], streaks = [4, 4] }}
        detector = {{ name = '{detr}', side = 64 }}
        {sections}""")
    shutil.copytree(tiny_model, top / "model")
    assert run_in_process("train", "all", top / "recipe.toml", "--captions", top, "--output", top / "model") == 0
    return ModelFolder.open(top / "model")


def save_detr(folder):
    torch.manual_seed(0)
    resnet = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 48, 64], depths=[2, 1, 1, 1], out_features=["stage4"])
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    names = dict(enumerate(["kite", "person", "car", "dog"]))
    config = DetrConfig(backbone_config=resnet, d_model=16, num_queries=6, id2label=names, init_std=0.3, **sizes)
    model = DetrForObjectDetection(config).eval()
    for name, tensor in model.state_dict().items():
        if "normalization" in name and tensor.is_floating_point():
            tensor += 0.2 * torch.rand_like(tensor)
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for old, new in RENAMED.items():
        weights = {re.sub(old, new, name): tensor.clone() for name, tensor in weights.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return model
