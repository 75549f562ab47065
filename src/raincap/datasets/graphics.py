"""Made-up pictures that are not photos, from which the reader learns to tell one: pages, charts, screens, drawings."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_WHITE, _BLACK, _DARK = (255, 255, 255), (0, 0, 0), (32, 36, 40)
_LETTERS = list("eeeettaaooiinnsshhrrdlcumwfgypbvkAST0123.,         ")


def draw_graphic(rng: np.random.Generator) -> Image.Image:
    size = rng.integers(300, 900, 2)

    def colour() -> tuple[int, ...]:
        return tuple(rng.integers(0, 256, 3).tolist())

    def box(largest: float) -> list[float]:
        corner = rng.uniform(-0.05, 0.85, 2) * size
        return [*corner, *(corner + rng.uniform(0.03, largest, 2) * size)]

    def write(left: float, top: float, letters: int, height: int) -> None:
        pen.text((left, top), "".join(rng.choice(_LETTERS, letters)), ink, ImageFont.load_default(height))

    paper, ink = [(_WHITE, _BLACK), (_WHITE, _BLACK), (_DARK, _WHITE), (colour(), colour())][rng.integers(4)]
    pen = ImageDraw.Draw(picture := Image.new("RGB", tuple(size.tolist()), paper))
    kinds = rng.choice(["text", "panels", "bars", "plot", "shapes", "squares", "table"], rng.integers(1, 3))
    if "squares" in kinds:
        cells = Image.fromarray(rng.random((rng.integers(6, 40),) * 2) < 0.5)
        picture.paste(cells.resize(tuple((size * 0.8).astype(int).tolist())), tuple((size // 10).tolist()))
    for _ in range(rng.integers(3, 12) * ("panels" in kinds)):
        pen.rounded_rectangle(panel := box(0.6), int(rng.integers(8)), colour(), "grey")
        write(panel[0] + 8, panel[1] + 4, 12, 15)
    for _ in range(rng.integers(1, 12) * ("shapes" in kinds)):
        (pen.ellipse, pen.rectangle)[rng.integers(2)](box(0.7), colour(), ink, int(rng.integers(5)))
        pen.polygon((rng.random((3, 2)) * size).ravel().tolist(), colour())
    steps = np.linspace(0.1, 0.9, rng.integers(4, 14))
    for across, down in steps[:, None] * size:
        if "bars" in kinds:
            pen.rectangle((across, rng.uniform(0.1, 0.8) * size[1], across + size[0] / 20, 0.9 * size[1]), colour())
        if "table" in kinds:
            pen.line((across, 0, across, size[1], 0, size[1], 0, down, size[0], down), "grey")
        if {"bars", "plot", "table"} & {*kinds}:
            write(4, down, 60 if "table" in kinds else 4, 13)
    for _ in range(rng.integers(1, 4) * ("plot" in kinds)):
        pen.line((np.stack([steps, rng.uniform(0.1, 0.9, len(steps))], 1) * size).ravel().tolist(), colour(), 3)
        pen.rectangle([*(0.1 * size), *(0.9 * size)], None, ink)
    height = int(rng.choice([12, 15, 20, 30, 60]))
    for top in range(height, size[1] * ("text" in kinds), 3 * height // 2):
        write(2 * height, top, int(rng.integers(2 * size[0] / height)), height)
    return picture
