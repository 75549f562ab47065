"""Draws the figures of docs/paper.md with models/paper, as `raincap reproduce` draws them, on photos that are free.

The photos are scikit-image's, which are CC0 or in the public domain, and fog.jpg.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image
from skimage import data

from raincap.datasets.captions import CaptionedImage
from raincap.research.evaluation.plan import Condition, added_rain
from raincap.research.reproduction import report

ROOT = Path(__file__).parents[1]
REFERENCES = {
    "camera": "A man looks through a camera on a tripod.",
    "astronaut": "A woman in an orange space suit smiles.",
    "chelsea": "A cat looks at the camera.",
}
SIDE = 224  # as Flickr8k's were


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work, items = Path(name), []
        (work / report.MODEL).symlink_to(ROOT / "models" / "paper")
        for photo, reference in REFERENCES.items():
            items.append(CaptionedImage(photo, work / f"{photo}.png", (reference,)))
            Image.fromarray(getattr(data, photo)()).convert("RGB").resize((SIDE, SIDE)).save(items[-1].path)
        plan = added_rain(items, [Condition("paper")], 0, "prior")
        plan = replace(plan, settings={"recipe": "paper-small", "data": "scikit-image"} | plan.settings)
        report.write_results(plan, [ROOT / "examples" / "fog.jpg"], work, cache=False)
        for figure in sorted((work / report.FIGURES).glob("fig*.png")):
            picture = Image.open(figure).convert("RGB")
            picture.thumbnail((1200, 1200))
            picture.save(ROOT / "docs" / f"{figure.stem}.jpg", quality=85)


if __name__ == "__main__":
    main()
