"""A frozen benchmark: test photos, their rain, and each baseline's captions.

    python benchmarks/frozen.py rain benchmarks/flickr8k-rain-1 PHOTOS OUTPUT
    python benchmarks/frozen.py freeze runs/RECIPE/table.json PHOTOS OUTPUT

`rain` writes a benchmark's rainy photos, from a folder that holds its clear ones. `synth` draws a photo's rain from its
pixels, so a copy that was saved again gets other rain. Here each photo's seed is stored, so any copy gets the same.
`freeze` makes a benchmark of the table that `raincap reproduce` wrote.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ValidationError

from raincap.errors import RaincapError, one_line
from raincap.media.images import from_float, load_image, to_float
from raincap.system.storage import atomic_path, write_atomically
from raincap.weather.api import seed_of
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import render

MANIFEST = "benchmark.json"


class Benchmark(BaseModel):
    format_version: Literal[1] = 1
    name: str
    weather: str
    seed: int
    size: tuple[int, int]  # Each photo is resized to this before the rain.
    baselines: dict  # what made their captions
    photos: dict[str, str]  # each one's own seed, in hexadecimal


def rain(source: Path, photos: Path, output: Path) -> None:
    benchmark = Benchmark.model_validate_json((source / MANIFEST).read_bytes())
    for name, own in benchmark.photos.items():
        clean = to_float(load_image(photos / name).resize(benchmark.size, Image.Resampling.BICUBIC))
        rng = np.random.default_rng([benchmark.seed, int(own, 16)])
        with atomic_path(output / f"{Path(name).stem}.png") as partial:
            from_float(render(clean, find_preset(benchmark.weather)(rng), rng).rainy).save(partial, "PNG")


def freeze(source: Path, photos: Path, output: Path) -> None:
    table = json.loads(source.read_bytes())
    settings, names = table["settings"], table["photos"]
    sizes, seeds = set(), {}
    for name in names:
        photo = load_image(photos / name)
        sizes.add(photo.size)
        seeds[name] = f"{seed_of(photo):x}"
    if len(sizes) > 1 or settings["depth"] != "prior":
        raise RaincapError(f"{source}: only photos of one size, with guessed depth, can be frozen.")
    rained = {key: settings[key] for key in ("weather", "seed")}
    benchmark = Benchmark(name=output.name, size=sizes.pop(), baselines=settings, photos=seeds, **rained)
    write_atomically(output / MANIFEST, benchmark.model_dump_json(indent=1) + "\n")
    for row in table["rows"]:
        lines = (json.dumps({"image_id": n, "caption": c}) + "\n" for n, c in zip(names, row["captions"], strict=True))
        write_atomically(output / f"{row['method'] if row['rain'] else 'clear'}.jsonl", "".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["rain", "freeze"])
    for name in ("source", "photos", "output"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    if any(given.output.glob("*")):
        parser.error(f"{given.output} is not empty")
    try:
        (rain if given.job == "rain" else freeze)(given.source, given.photos, given.output)
    except ValidationError as error:
        sys.exit(f"{given.source}: {one_line(error)}")
    except (RaincapError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
