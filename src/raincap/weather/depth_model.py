"""Depth from a Hugging Face depth model."""

import threading
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForDepthEstimation

from raincap.errors import ImageError, ModelError
from raincap.system import hub
from raincap.system.devices import find_device
from raincap.weather.depth import RECOMMENDED_MODEL, from_inverse
from raincap.weather.equation import Pixels

# What each family predicts, unless its config says. Relative depth is inverse: larger is nearer.
_KINDS = {"depth_anything": "relative", "dpt": "relative", "glpn": "metric", "zoedepth": "metric"}
_UNUSED_WEIGHTS = "fusion_stage.layers.0.residual_layer1."  # Never run, so checkpoints may lack them.
_SIDES = (64, 1024)  # pixels
_WIDEST = 3  # Processors that keep the aspect ratio make a panorama huge, or leave it no rows.


class DepthModel:
    """Gives a map at the model's own resolution. Threads may share it."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        self.name, self.device = name, find_device(device)
        folder = hub.fetch(name, needs=["preprocessor_config.json"])
        with hub.reading(name):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if config.model_type not in _KINDS:
                raise ModelError(
                    f"{name} is a '{config.model_type}' model, and depth needs one of: {', '.join(_KINDS)}. "
                    f"Try {RECOMMENDED_MODEL}."
                )
            self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
            model, loading = AutoModelForDepthEstimation.from_pretrained(
                folder, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
            if missing := sorted(key for key in loading["missing_keys"] if _UNUSED_WEIGHTS not in key):
                raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}.")
        self.processor.do_pad = False  # A border would shift the map against the photo.
        self.model = model.to(self.device).eval()
        self.metric = getattr(config, "depth_estimation_type", _KINDS[config.model_type]) == "metric"
        self._lock = threading.Lock()

    def __call__(self, photo: Image.Image, path: Path) -> Pixels:
        small = photo.resize(_working_size(*photo.size), Image.Resampling.BICUBIC)
        with self._lock, torch.inference_mode():
            pixels = self.processor(images=small, return_tensors="pt")["pixel_values"]
            predicted = self.model(pixel_values=pixels.to(self.device)).predicted_depth[0].cpu().numpy()
        if not np.isfinite(predicted).all():
            raise ImageError(f"{path}: {self.name} gave NaN or infinite depth")
        return predicted.clip(0, None) if self.metric else from_inverse(predicted)


def _working_size(width: int, height: int) -> tuple[int, int]:
    width, height = min(width, _WIDEST * height), min(height, _WIDEST * width)
    scale = max(_SIDES[0] / min(width, height), min(1.0, _SIDES[1] / max(width, height)))
    return round(width * scale), round(height * scale)
