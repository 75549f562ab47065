"""Makes rain.png and the README's picture of it, and prints the README's captions, from what the commands really give.

The photo is "coffee" from scikit-image: CC0, by Rachel Michetti, courtesy of Pikolo Espresso Bar.
"""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from skimage import data

import raincap

HERE = Path(__file__).parent
SEED = 0
MARGIN, TEXT_HEIGHT = 12, 104


def command(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "raincap", *map(str, arguments)], text=True).strip()


def main() -> None:
    rain = HERE / "rain.png"
    rainy = raincap.add_rain(data.coffee(), weather="paper", seed=SEED)
    rainy.save(rain, optimize=True)
    with tempfile.TemporaryDirectory() as folder:
        command("derain", rain, "--output", folder)
        restored = Image.open(Path(folder) / rain.name).copy()
    panels = [
        (rainy, "raincap --method plain", command("caption", rain, "--method", "plain")),
        (restored, "raincap", command("caption", rain)),
    ]
    sheet = Image.new("RGB", (2 * rainy.width + 3 * MARGIN, rainy.height + TEXT_HEIGHT + MARGIN), "white")
    pen = ImageDraw.Draw(sheet)
    for column, (photo, title, caption) in enumerate(panels):
        left, top = MARGIN + column * (rainy.width + MARGIN), rainy.height + 2 * MARGIN
        sheet.paste(photo, (left, MARGIN))
        pen.text((left, top), title, "#5a6472", ImageFont.load_default(18))
        pen.text((left, top + 26), textwrap.fill(caption, 50), "black", ImageFont.load_default(24))
        print(f"{title}: {caption}")
    sheet.save(HERE / "example.jpg", quality=90)
    print("Is there a spoon?", command("caption", rain, "--prompt", "Is there a spoon?"))
    print("fog.jpg:", command("caption", HERE / "fog.jpg"))


if __name__ == "__main__":
    main()
