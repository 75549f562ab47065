"""Where the paper's decoder looked as it wrote each word (Fig. 4)."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from raincap.captioner import Captioner
from raincap.engines.methods import Method
from raincap.engines.torch import TorchEngine
from raincap.errors import ImageError, UsageError
from raincap.media.images import from_float, save_png, to_float
from raincap.model.pixels import is_blank
from raincap.networks.attend_tell import AttendTell

_TILE, _LABEL, _COLUMNS = 224, 28, 5  # pixels, pixels and tiles
_ORANGE = np.array([1.0, 0.35, 0.0])


def attention_per_word(captioner: Captioner, photo: Image.Image, method: str) -> list[tuple[str, Image.Image]]:
    """Each word of the caption, with the photo in grey, and orange where the attention was."""
    engine = captioner.engine
    if not (isinstance(engine, TorchEngine) and isinstance(engine.backbone, AttendTell)):
        raise UsageError(f"{captioner.folder.path} has no attention to draw. Only an attend-tell model has.")
    features = torch.as_tensor(Method(engine, method).features(photo), device=engine.device)
    # Pale, so that the colour shows on a dark photo.
    grey = 0.3 + 0.7 * to_float(ImageOps.contain(photo, (_TILE, _TILE))).mean(2, keepdims=True)
    tiles = []
    for word, weights in engine.backbone.attend(features):
        square = (weights / weights.max()).reshape(math.isqrt(len(weights)), -1).numpy(force=True)
        heat = np.asarray(Image.fromarray(square).resize(grey.shape[1::-1], Image.Resampling.BICUBIC))
        tiles.append((word, from_float(grey + 0.6 * heat[..., None] * (_ORANGE - grey))))
    return tiles


def write_attention(captioner: Captioner, files: Mapping[Path, Path], method: str) -> None:
    """Draw each photo's attention into its file. One that is unreadable or blank gets none, as it has no words."""
    for path, file in files.items():
        with suppress(ImageError):
            if not is_blank(photo := captioner.read(path)):
                save_png(_contact_sheet(attention_per_word(captioner, photo, method)), file)


def _contact_sheet(tiles: list[tuple[str, Image.Image]]) -> Image.Image:
    """Each tile under its word, in reading order."""
    width, height = _TILE + 4, tiles[0][1].height + _LABEL
    size = width * min(len(tiles), _COLUMNS), height * math.ceil(len(tiles) / _COLUMNS)
    pen = ImageDraw.Draw(sheet := Image.new("RGB", size, "white"))
    for number, (word, tile) in enumerate(tiles):
        left, top = number % _COLUMNS * width, number // _COLUMNS * height
        pen.text((left + 2, top + 4), word, "black", ImageFont.load_default(18))
        sheet.paste(tile, (left, top + _LABEL))
    return sheet
