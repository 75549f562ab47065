"""Evaluation with no captions, on rainy photos that each have a clean twin."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from raincap.captioner import Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.pairs import Twin
from raincap.media.images import load_image
from raincap.research.evaluation.comparison import compare_methods
from raincap.research.evaluation.restorations import open_meter
from raincap.research.evaluation.results import Comparison
from raincap.research.evaluation.rivals import Rivals
from raincap.research.evaluation.trial import REFERENCE, Arm, run_trial


def compare_on_twins(
    captioner: Captioner,
    twins: Sequence[Twin],
    methods: Sequence[str],
    settings: Mapping[str, Any],
    *,
    meteor: bool = False,
    cache_folder: Path | None = None,
    advance: Callable[[], None] = lambda: None,
    rivals: Rivals | None = None,
) -> Comparison:
    """Each method's agreement with `plain`'s caption of the clean twin, and each restorer's PSNR and SSIM."""
    inputs = {twin.clean: twin.rainy for twin in twins}

    def rainy_twin(clean: Image.Image, path: Path) -> Image.Image:
        return captioner.read(inputs[path])

    def measure(item: CaptionedImage, clean: Image.Image, _: Image.Image) -> None:
        meter.add(item, clean, load_image(inputs[item.path]), inputs[item.path])  # at its full size

    items = [CaptionedImage(twin.name, twin.clean, ()) for twin in twins]
    arms = [REFERENCE, *(Arm(method, rain=True) for method in dict.fromkeys(["plain", *methods]))]
    with open_meter(captioner, rivals or Rivals()) as meter:
        trial = run_trial(captioner, items, arms, rainy_twin, cache_folder, advance, rivals=rivals, measure=measure)
    comparison = compare_methods(trial, settings, meteor=meteor, twins=True)
    comparison.fidelity = meter.figures()
    return comparison
