"""How near each restorer brings rainy photos to their clean originals."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from raincap.captioner import Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.derainer import Derainer
from raincap.engines.interface import Layers, RestorerName
from raincap.errors import ImageError
from raincap.media.images import load_image
from raincap.research.evaluation import fidelity
from raincap.research.evaluation.results import Fidelity
from raincap.research.evaluation.rivals import Rivals
from raincap.research.evaluation.statistics import mean_interval


class Meter:
    """Measures the rainy "input", the model's "restored" photo, and each rival's."""

    def __init__(self, derainer: Derainer | None, rivals: Rivals) -> None:
        self.derainer, self.rivals = derainer, rivals
        self.measured: dict[str, list[tuple[float, float, float, float]]] = {}

    def add(self, item: CaptionedImage, clean: Image.Image, rainy: Image.Image, source: Path | None = None) -> None:
        """`source` is the rainy photo's file, if it has one. If any photo is unfit, none is counted."""
        photos = {"input": _fitting(rainy, source or item.path, clean, item.path)}
        if self.derainer:
            photos["restored"] = self.derainer.derain(rainy).image
        for name, files in self.rivals.restored.items():
            photos[name] = _fitting(load_image(files[item.id]), files[item.id], clean, item.path)
        for name, photo in photos.items():
            self.measured.setdefault(name, []).append(fidelity.measure(photo, clean))

    def figures(self) -> dict[str, Fidelity]:
        figures = {}
        for name, values in self.measured.items():
            psnr, ssim, psnr_y, ssim_y = map(mean_interval, zip(*values, strict=True))
            figures[name] = Fidelity(psnr=psnr, ssim=ssim, psnr_y=psnr_y, ssim_y=ssim_y)
            if name in self.rivals.restored and self.derainer:
                gaps = np.subtract(values, self.measured["restored"]).T
                figures[name].minus_restored = dict(zip(Fidelity.MEASURES, map(mean_interval, gaps), strict=True))
        return figures


@contextmanager
def open_meter(captioner: Captioner, rivals: Rivals) -> Iterator[Meter]:
    """`derain` and the method `derained` have the same restorer, so the meter reuses that method's latest estimate."""
    if not captioner.folder.has("restorer"):
        yield Meter(None, rivals)
        return
    engine, restore = captioner.engine, captioner.engine.restore
    latest: dict[RestorerName, tuple[np.ndarray, Layers]] = {}

    def remembering(restorer: RestorerName, rainy: np.ndarray) -> Layers:
        """A photo larger than the encoder's input was shrunk for it, so that estimate does not serve."""
        if restorer not in latest or not np.array_equal(latest[restorer][0], rainy):
            latest[restorer] = rainy, restore(restorer, rainy)
        return latest[restorer][1]

    vars(engine)["restore"] = remembering
    try:
        yield Meter(Derainer(engine), rivals)
    finally:
        del vars(engine)["restore"]


def _fitting(photo: Image.Image, path: Path, clean: Image.Image, clean_path: Path) -> Image.Image:
    size = f"{photo.width}×{photo.height}"
    if photo.size != clean.size:
        raise ImageError(f"{path}: is {size}, but its twin {clean_path} is {clean.width}×{clean.height}")
    if min(photo.size) < fidelity.SSIM_WINDOW:
        raise ImageError(f"{path}: is {size}, and SSIM needs {fidelity.SSIM_WINDOW} pixels each way")
    return photo
