"""How near each restorer brings rainy photos to their clean originals."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from raincap.captioner import Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.derainer import Derainer
from raincap.errors import ImageError
from raincap.media.images import load_image
from raincap.networks.restorer import Estimate, Restorer, Window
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
    derainer, restorer = Derainer(captioner.folder, captioner.device), captioner.encoder("derained").restorer
    assert restorer is not None
    derainer.restorer = reusing = _Reusing(restorer)
    with restorer.register_forward_hook(reusing.remember):
        yield Meter(derainer, rivals)


class _Reusing(Restorer):
    def __init__(self, restorer: Restorer) -> None:
        super().__init__()
        self.restorer = restorer
        self.latest: tuple[Tensor, Estimate] | None = None

    def remember(self, restorer: nn.Module, inputs: tuple[Tensor, ...], estimate: Estimate) -> None:
        self.latest = inputs[0], estimate

    def forward(self, rainy: Tensor, window: Window | None = None) -> Estimate:
        """A photo larger than the encoder's input was shrunk for it, so that estimate does not serve."""
        return self.latest[1] if self.latest and torch.equal(self.latest[0], rainy) else self.restorer(rainy)


def _fitting(photo: Image.Image, path: Path, clean: Image.Image, clean_path: Path) -> Image.Image:
    size = f"{photo.width}×{photo.height}"
    if photo.size != clean.size:
        raise ImageError(f"{path}: is {size}, but its twin {clean_path} is {clean.width}×{clean.height}")
    if min(photo.size) < fidelity.SSIM_WINDOW:
        raise ImageError(f"{path}: is {size}, and SSIM needs {fidelity.SSIM_WINDOW} pixels each way")
    return photo
