"""The paper's figures, drawn for print, and the loss curves."""

import math
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from raincap.captioner import Captioner
from raincap.derainer import Derainer
from raincap.engines.methods import Method
from raincap.errors import one_line
from raincap.media.images import from_float, to_float
from raincap.research.training.checkpoint import checkpoint_file, read_state
from raincap.research.training.recipe import Stages

Panel = tuple[str, Image.Image | np.ndarray]  # a title, and a photo or a map in 0..1

_WIDTH = 7.0  # inches, of a page with two columns
_CHANNELS_SHOWN = 8


def panels(rows: Sequence[Sequence[Panel]]) -> Figure:
    columns = max(map(len, rows))
    figure = Figure((_WIDTH, len(rows) * (_WIDTH / columns + 0.25)), layout="constrained")
    for places, row in zip(figure.subplots(len(rows), columns, squeeze=False), rows, strict=True):
        for axes in places:
            axes.set_axis_off()
        for axes, (title, picture) in zip(places, row, strict=False):
            axes.imshow(picture, cmap="gray", vmin=0, vmax=1)
            axes.set_title(title)
    return figure


def synthesis_steps(
    captioner: Captioner, clean: Image.Image, streaks: np.ndarray, depth: np.ndarray, rainy: Image.Image
) -> list[Panel]:
    """Fig. 6."""
    streaked = from_float(to_float(clean) + streaks)
    steps: list[Panel] = [("(a) original", clean), ("(b) streaks", streaked), ("(c) depth", depth), ("(d) rain", rainy)]
    if captioner.folder.has("restorer"):
        steps.append(("(e) restored", Derainer(captioner.engine).derain(rainy).image))
    return steps


def feature_maps(captioner: Captioner, photo: Image.Image, rainy: Image.Image) -> list[list[Panel]]:
    """Fig. 7: the channels that vary most over the clean photo, each on one scale in all rows."""
    rows = {"clear, plain": (photo, "plain"), "rain, plain": (rainy, "plain")}
    if "matched" in captioner.methods:
        rows["rain, matched"] = (rainy, "matched")
    features = np.concatenate([Method(captioner.engine, method).features(image) for image, method in rows.values()])
    features = features[:, -(math.isqrt(features.shape[1]) ** 2) :]  # A class token has no place in the picture.
    channels = features[0].var(0).argsort()[::-1][:_CHANNELS_SHOWN]
    maps = features[..., channels]
    scaled = (maps - maps.min((0, 1))) / np.ptp(maps, axis=(0, 1)).clip(1e-9)
    squares = scaled.transpose(0, 2, 1).reshape(len(rows), len(channels), math.isqrt(scaled.shape[1]), -1)
    return [
        [(label, image), *((f"channel {number}", square) for number, square in zip(channels, row, strict=True))]
        for (label, (image, _)), row in zip(rows.items(), squares, strict=True)
    ]


def captioned(rows: Sequence[tuple[Sequence[Image.Image], dict[str, str]]]) -> Figure:
    """Figs. 8 and 9: in each row, some photos and the caption that each method gives."""
    photos = len(rows[0][0])
    figure = Figure((_WIDTH, 1.4 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), photos + 1, squeeze=False, width_ratios=[*[1] * photos, 5 - photos])
    for places, (pictures, captions) in zip(grid, rows, strict=True):
        for axes in places:
            axes.set_axis_off()
        for axes, picture in zip(places, pictures, strict=False):
            axes.imshow(picture)
        lines = [fill(one_line(f"{name}: {text}"), 80, subsequent_indent="    ") for name, text in captions.items()]
        places[-1].text(0, 0.5, "\n".join(lines), verticalalignment="center", linespacing=1.5, in_layout=False)
    return figure


def loss_curves(model: Path) -> Figure | None:
    """A point for each validation. The training loss is the mean since the point before."""
    names = ("target", "target-tune", *(name for name in Stages.model_fields if name != "target"))
    files = [file for name in names if (file := checkpoint_file(model, name)).exists()]
    if not files:
        return None
    figure = Figure((_WIDTH, 1.7), layout="constrained")
    for axes, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        history = read_state(file).history
        for kind in ("training", "validation"):
            losses = [getattr(record, kind)["loss"] for record in history]
            axes.plot([record.step for record in history], losses, marker=".", label=kind)
        axes.set(title=file.stem, xlabel="step")
    figure.axes[0].legend(frameon=False)
    return figure
