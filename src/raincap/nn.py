"""The method on any PyTorch network: rain as a transform and a Dataset, the trained restorer, and matching.

Images are float tensors [3, H, W] or [B, 3, H, W], from 0 to 1.
"""

import copy
import logging
import math
import random
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError
from torch import Tensor, nn
from torch.utils.data import Dataset

from raincap.datasets.pairs import RainedOn, pair_of
from raincap.errors import UsageError
from raincap.media.images import load_image, read_error
from raincap.media.paths import find_images
from raincap.model.folder import ModelFolder
from raincap.model.settings import explain
from raincap.networks.backbone import Backbone, MatchedEncoder, View
from raincap.networks.restorer import Estimate, build_restorer
from raincap.networks.stored_weights import load_stage
from raincap.networks.tensors import to_tensor, to_tensors
from raincap.research.training.checkpoint import RunState
from raincap.research.training.driver import Driver, RunOptions
from raincap.research.training.pair_stages import MatchStage
from raincap.research.training.recipe import MatchSchedule
from raincap.weather.presets import find_preset

__all__ = ["Rain", "RainyPhotos", "Restorer", "match"]

_PROBE = 64  # pixels


class Rain:
    """A transform that puts new weather on an image at each call. `torch.manual_seed` makes it repeat."""

    def __init__(self, weather: str = "paper") -> None:
        self.preset = find_preset(weather)

    def __call__(self, images: Tensor | Image.Image) -> Tensor:
        return self.layers(images)["rainy"]

    def layers(self, images: Tensor | Image.Image) -> dict[str, Tensor]:
        """The `rainy` and `clean` images, and Eq. 4's `light` (A), `transmission` (T) and `streaks` (S)."""
        if isinstance(images, Image.Image):
            images = to_tensor(load_image(images))[0]
        if images.ndim == 4:
            return torch.utils.data.default_collate([self.layers(image) for image in images])
        _require_images(images[None])
        clean = np.ascontiguousarray(images.float().permute(1, 2, 0).numpy(force=True))
        return {name: each.to(images) for name, each in to_tensors(pair_of(clean, self.preset, _rng())).items()}


class RainyPhotos(Dataset[dict[str, Tensor]]):
    """A folder of clean photos. Each draw is a new square crop in new weather, with the keys of `Rain.layers`."""

    def __init__(self, images: str | Path, size: int = 224, weather: str = "paper") -> None:
        self.size, self.pairs = size, RainedOn(find_images([Path(images)]), find_preset(weather), size)

    def __len__(self) -> int:
        return len(self.pairs.photos)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return to_tensors(self.pairs.example(index, self.size, _rng()))


class Restorer(nn.Module):
    """The trained restorer of a packaged model, or of a model folder. Gradients pass through it."""

    def __init__(self, model: str | Path = "default") -> None:
        super().__init__()
        folder = ModelFolder.find(model)
        with torch.random.fork_rng([]):
            self.network = build_restorer(folder.manifest.restorer)
        load_stage(folder, "restorer", self.network)

    def forward(self, rainy: Tensor) -> Tensor:
        return self(rainy[None])[0] if rainy.ndim == 3 else self.layers(rainy).restored.clamp(0, 1)

    def layers(self, rainy: Tensor) -> Estimate:
        """Eq. 9: its `light`, `transmission` and `streaks`, and `restored`, which is not clipped."""
        _require_images(rainy)
        return self.network(rainy)


def match(
    encoder: nn.Module,
    images: str | Path,
    steps: int = 1000,
    *,
    size: int = 224,
    weather: str = "mixed",
    restorer: str | Path = "default",
    seed: int = 0,
    on_validation: Callable[[int, dict[str, float]], None] | None = None,
    **settings: Any,
) -> nn.Module:
    """A module that gives for a rainy photo what `encoder` gives for the clean one. `encoder` is left as it was.

    `encoder` takes [B, 3, size, size] and gives one tensor. `images` is a folder of clean photos. `settings` are
    keys of a recipe's [train.match], such as `batch` and `learning_rate`. Raises TrainingError if matching collapses.
    """
    defaults = {"batch": 4, "learning_rate": 2e-5, "warmup": steps // 10, "decay": 0.7, "clip": 1.0, "squared": True}
    defaults |= {"validation_photos": 16, "validate_every": max(50, steps // 10)}
    try:
        schedule = MatchSchedule.model_validate(defaults | settings | {"steps": steps, "size": size})
    except ValidationError as error:
        raise UsageError(explain(error)) from error

    def on_step(_: str, state: RunState, __: int) -> None:
        if on_validation and not state.pending:
            on_validation(state.step, state.history[-1].validation)

    photos = [photo for photo in find_images([Path(images)]) if _is_readable(photo)]
    random.Random(seed).shuffle(photos)  # The last ones are held out.
    pairs, front = RainedOn(photos, find_preset(weather), size), Restorer(restorer)
    target = _AnyEncoder(copy.deepcopy(encoder).requires_grad_(False), size)
    trained = MatchedEncoder(front.network, target.new_source())
    with torch.random.fork_rng(), torch.enable_grad(), tempfile.TemporaryDirectory() as scratch:
        driver = Driver(Path(scratch), seed, weather, RunOptions(checkpoint_seconds=math.inf, on_step=on_step))
        driver.resume("match", MatchStage(trained, target, pairs, schedule), {})
        driver.train()
    home = next(chain(encoder.parameters(), encoder.buffers()), torch.empty(0)).device
    matched = nn.Sequential(OrderedDict(restorer=front, encoder=trained.source))
    return matched.requires_grad_(False).eval().to(home)


class _AnyEncoder(Backbone):
    """Both copies stay in eval mode, so batch norm keeps its statistics and nothing drops out."""

    def __init__(self, target: nn.Module, side: int) -> None:
        super().__init__()
        self.target, self.input_size = target, side

    def new_source(self) -> nn.Module:
        return copy.deepcopy(self.target).requires_grad_(True)

    def check_view(self, side: int, depth: int) -> None:
        if depth:
            raise UsageError("depths: to match an earlier layer, give an encoder that stops there.")

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        features = (self.target if source is None else source).eval()(images)
        if not (isinstance(features, Tensor) and features.is_floating_point()):
            kind = features.dtype if isinstance(features, Tensor) else type(features).__name__
            raise UsageError(f"The encoder must give one tensor of floats, not {kind}. Wrap it in a module that does.")
        return features.reshape(len(images), -1)


def _is_readable(photo: Path) -> bool:
    if error := read_error(photo, at_least=_PROBE):
        logging.getLogger(__name__).warning("left out %s", error)
    return not error


def _require_images(images: Tensor) -> None:
    if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
        raise UsageError(f"Expected float images [B, 3, H, W] from 0 to 1, not {images.dtype} {list(images.shape)}.")


def _rng() -> np.random.Generator:
    """Seeded by torch, which gives each worker of a DataLoader a stream of its own."""
    return np.random.default_rng(int(torch.randint(2**62, ())))
