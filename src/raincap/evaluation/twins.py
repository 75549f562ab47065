"""Evaluation with no captions, on rainy photos that each have a clean twin."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from raincap.captioner import Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.stored_pairs import Twin
from raincap.derainer import Derainer
from raincap.errors import ImageError
from raincap.evaluation import fidelity
from raincap.evaluation.comparison import compare_methods
from raincap.evaluation.results import Comparison, Fidelity
from raincap.evaluation.statistics import mean_interval
from raincap.evaluation.trial import REFERENCE, Arm, run_trial
from raincap.media.images import load_image


def compare_on_twins(
    captioner: Captioner,
    twins: Sequence[Twin],
    methods: Sequence[str],
    settings: Mapping[str, Any],
    *,
    meteor: bool = False,
    cache_folder: Path | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Comparison:
    """Each method's agreement with `plain`'s caption of the clean twin, and the restorer's PSNR and SSIM."""
    derainer = Derainer(captioner.folder, captioner.device) if captioner.folder.has("restorer") else None
    inputs = {twin.clean: twin.rainy for twin in twins}
    measured: dict[str, list[tuple[float, float, float, float]]] = {}

    def rainy_twin(clean: Image.Image, path: Path) -> Image.Image:
        rainy = load_image(inputs[path])
        _check_sizes(rainy, inputs[path], clean, path)
        photos = {"input": rainy} | ({"restored": derainer.derain(rainy).image} if derainer else {})
        for name, photo in photos.items():
            measured.setdefault(name, []).append(fidelity.measure(photo, clean))
        return load_image(inputs[path], at_least=captioner.backbone.input_size)  # as a Captioner reads it

    items = [CaptionedImage(twin.name, twin.clean, ()) for twin in twins]
    arms = [REFERENCE, *(Arm(method, rain=True) for method in dict.fromkeys(["plain", *methods]))]
    trial = run_trial(captioner, items, arms, rainy_twin, cache_folder, advance)
    comparison = compare_methods(trial, settings, meteor=meteor, twins=True)
    for name, values in measured.items():
        psnr, ssim, psnr_y, ssim_y = map(mean_interval, zip(*values, strict=True))
        comparison.fidelity[name] = Fidelity(psnr=psnr, ssim=ssim, psnr_y=psnr_y, ssim_y=ssim_y)
    return comparison


def _check_sizes(rainy: Image.Image, rainy_path: Path, clean: Image.Image, clean_path: Path) -> None:
    size = f"{rainy.width}×{rainy.height}"
    if rainy.size != clean.size:
        raise ImageError(f"{rainy_path}: is {size}, but its twin {clean_path} is {clean.width}×{clean.height}")
    if min(rainy.size) < fidelity.SSIM_WINDOW:
        raise ImageError(f"{rainy_path}: is {size}, and SSIM needs {fidelity.SSIM_WINDOW} pixels each way")
