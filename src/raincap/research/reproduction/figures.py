"""The pictures of the report, as data URIs and chart coordinates."""

import base64
import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raincap.captioner import Captioner
from raincap.derainer import Derainer
from raincap.engines.methods import Method
from raincap.engines.torch import TorchEngine
from raincap.media.images import from_float, to_float
from raincap.networks.attend_tell import AttendTell
from raincap.research.training.checkpoint import checkpoint_file, read_state
from raincap.research.training.recipe import Stages
from raincap.weather.synthesis import Rendering

_THUMBNAIL = 256
_CHANNELS_SHOWN = 8
_ORANGE = np.array([1.0, 0.35, 0.0])
CHART = (260, 120)  # width and height of a loss curve's plot area


@dataclass(frozen=True)
class Picture:
    label: str
    uri: str


@dataclass(frozen=True)
class Curve:
    name: str
    steps: int
    low: float
    high: float
    lines: dict[str, list[tuple[float, float]]]  # training and validation, in the chart's coordinates


def picture(label: str, image: Image.Image) -> Picture:
    small, encoded = image.copy(), io.BytesIO()
    small.thumbnail((_THUMBNAIL, _THUMBNAIL))
    kind = "png" if max(small.size) < 64 else "jpeg"  # The small ones are feature maps, which JPEG would smear.
    small.save(encoded, kind, quality=90)
    return Picture(label, f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}")


def loss_curves(model: Path) -> list[Curve]:
    curves = []
    for name in ("target", "target-tune", *(name for name in Stages.model_fields if name != "target")):
        file = checkpoint_file(model, name)
        if not file.exists() or not (history := read_state(file).history):
            continue
        losses = {kind: [getattr(record, kind)["loss"] for record in history] for kind in ("training", "validation")}
        low, high = min(map(min, losses.values())), max(map(max, losses.values()))
        across = [CHART[0] * record.step / history[-1].step for record in history]
        lines = {
            kind: [(x, CHART[1] * (high - loss) / (high - low or 1)) for x, loss in zip(across, values, strict=True)]
            for kind, values in losses.items()
        }
        curves.append(Curve(name, history[-1].step, low, high, lines))
    return curves


def synthesis_steps(photo: Image.Image, made: Rendering, derainer: Derainer | None) -> list[Picture]:
    """Fig. 6."""
    rainy = from_float(made.rainy)
    steps = [
        picture("(a) original", photo),
        picture("(b) with streaks", from_float(to_float(photo) + made.streaks)),
        picture("(c) depth", from_float(made.depth)),
        picture("(d) heavy rain", rainy),
    ]
    return steps + ([picture("(e) restored", derainer.derain(rainy).image)] if derainer else [])


def feature_maps(captioner: Captioner, photo: Image.Image, rainy: Image.Image) -> dict[str, list[Picture]]:
    """Fig. 7: the channels that vary most over the clean photo, each on one scale in all rows."""
    rows = {"Clean photo, target encoder": (photo, "plain"), "Rain, target encoder": (rainy, "plain")}
    if "matched" in captioner.methods:
        rows["Rain, proposed encoder"] = (rainy, "matched")
    features = torch.cat([_features(captioner, *row) for row in rows.values()]).cpu()  # [rows, L, D]
    channels = features[0].var(0, correction=0).topk(min(_CHANNELS_SHOWN, features.shape[2])).indices
    maps = features[..., channels]
    low, high = maps.amin((0, 1)), maps.amax((0, 1))
    scaled = (maps - low) / (high - low).clamp(min=1e-9)
    return {
        label: [picture("input", image)]
        + [
            picture(f"channel {int(number)}", from_float(_square(row[:, place])))
            for place, number in enumerate(channels)
        ]
        for (label, (image, _)), row in zip(rows.items(), scaled, strict=True)
    }


def attention_per_word(captioner: Captioner, rainy: Image.Image, shown: Image.Image, method: str) -> list[Picture]:
    """`shown`, in grey, and orange where the decoder looked in `rainy` as it wrote each word."""
    engine = captioner.engine
    if not (isinstance(engine, TorchEngine) and isinstance(engine.backbone, AttendTell)):
        return []
    shown = shown.copy()
    shown.thumbnail((160, 160))
    grey = 0.3 + 0.7 * to_float(shown).mean(2, keepdims=True)  # Pale, so that the colour shows on a dark photo.
    pictures = []
    for word, weights in engine.backbone.attend(_features(captioner, rainy, method).to(engine.device)):
        light = Image.fromarray(_square(weights / weights.max())).resize(shown.size, Image.Resampling.BICUBIC)
        pictures.append(picture(word, from_float(grey + 0.6 * np.asarray(light)[..., None] * (_ORANGE - grey))))
    return pictures


def _features(captioner: Captioner, photo: Image.Image, method: str) -> Tensor:
    return torch.from_numpy(Method(captioner.engine, method).features(photo))


def _square(values: Tensor) -> np.ndarray:
    return values.reshape(math.isqrt(len(values)), -1).cpu().numpy()
