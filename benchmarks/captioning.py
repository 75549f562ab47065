"""Speed, memory and CIDEr of raincap and stock transformers on the same photos, on the CPU.

    python benchmarks/captioning.py captions_val.json --photos 16
    python benchmarks/captioning.py FOLDER --weather none --speeds balanced --against none

Each contender runs in a process of its own, and its start is a second one: ONNX Runtime's graphs are prepared first.
The photos get rain first, and are read from files. Stock transformers (float32) runs the pretrained backbone greedily,
one photo at a time, with raincap's prompt and the answer begun as "A". Prints Markdown.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import captioning_contenders as contenders
import captioning_report as report
from captioning_contenders import Job, Result

from raincap.errors import RaincapError, UsageError
from raincap.model.choices import SPEEDS
from raincap.system.cores import count_cores

RIVALS = ("one-tile", "default", "torch")


def parse() -> argparse.Namespace:
    def some_of(*choices: str) -> Callable[[str], list[str]]:
        def names(text: str) -> list[str]:
            if text != "none" and not set(text.split(",")) <= set(choices):
                raise argparse.ArgumentTypeError(f"give some of {','.join(choices)}, or none")
            return [] if text == "none" else text.split(",")

        return names

    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    def counts(text: str) -> list[int]:
        return sorted(set(map(count, text.split(","))))

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("source", type=Path, help="a caption file, which adds CIDEr, or a folder of photos")
    add("--images", type=Path, help="the caption file's photos, if they are not beside it")
    add("--split", help="the caption file's split")
    add("--weather", default="paper", help="the rain to add, or none (paper)")
    add("--model", default="default", help="a raincap model with a SmolVLM backbone (default)")
    add("--threads", type=count, default=count_cores(), help="for every contender (all cores)")
    add("--photos", type=count, default=16, help="photos in the folder; CIDEr needs 10 (16)")
    add("--single", type=count, default=3, help="photos for the median delay of one (3)")
    add("--speeds", type=some_of(*SPEEDS), default=SPEEDS, help=f"{','.join(SPEEDS)} or none (all)")
    add("--against", type=some_of(*RIVALS), default=RIVALS, help=f"{','.join(RIVALS)} or none (all)")
    add("--default-photos", type=count, default=1, help="photos for the stock default, which is slow (1)")
    add("--large", type=int, default=3, help="timings of a 24-megapixel JPEG and a small one; 0 skips them (3)")
    add("--large-speed", choices=SPEEDS, default="balanced", help="(balanced)")
    add("--many", type=counts, default=[], help="counts at which to read time and memory, such as 100,1000")
    add("--many-speed", choices=SPEEDS, default="balanced", help="(balanced)")
    add("--keep", type=Path, help="a folder that keeps the rainy photos and the captions")
    return parser.parse_args()


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepare(options: argparse.Namespace, work: Path) -> tuple[Job, list[tuple[str, ...]]]:
    """The job, and each photo's reference captions if there are any."""
    import raincap
    from raincap.datasets.captions import read_captions
    from raincap.media.paths import find_images
    from raincap.model.folder import ModelFolder
    from raincap.system import hub

    settings = ModelFolder.find(options.model).manifest.backbone
    if settings.kind != "smolvlm":
        raise UsageError(f"{options.model} has the {settings.kind} backbone, and this benchmark needs SmolVLM.")
    references = []
    if options.source.is_dir():
        photos = find_images([options.source])[: options.photos]
    else:
        items = read_captions(options.source, images=options.images, split=options.split)[: options.photos]
        photos, references = [item.path for item in items], [item.captions for item in items]
    if options.weather != "none":
        clean, photos = photos, [work / f"rainy-{number:04}.png" for number in range(len(photos))]
        for source, target in zip(clean, photos, strict=True):
            raincap.add_rain(source, weather=options.weather).save(target)
    backbone = hub.fetch(settings.name, settings.revision, needs=["tokenizer.json", "preprocessor_config.json"])
    for file in backbone.glob("*.safetensors"):  # Into the page cache, so that every start is a second start.
        with file.open("rb") as weights, Path(os.devnull).open("wb") as nowhere:
            shutil.copyfileobj(weights, nowhere)
    job = Job(options.model, backbone, settings.prompt, settings.max_tokens, photos, options.single, options.threads)
    return job, references


def race(options: argparse.Namespace, job: Job) -> dict[str, Result]:
    """Each contender's result. The others are given as ratios to the first."""
    entries: dict[str, tuple[Any, ...]] = {}
    if "one-tile" in options.against:
        entries["stock, one tile"] = contenders.run_stock, job, False
    if "default" in options.against:
        entries["stock, default"] = contenders.run_stock, job.first(options.default_photos), True
    if "torch" in options.against:
        entries["raincap balanced, torch"] = contenders.run_raincap, job, {"engine": "torch"}
    for speed in options.speeds:
        apart(contenders.run_once, job, speed)
        entries[f"raincap {speed}"] = contenders.run_raincap, job, {"speed": speed}
    results = {}
    for name, entry in entries.items():
        print(f"running {name}", file=sys.stderr)
        results[name] = apart(*entry, time.time())
    return results


def run(options: argparse.Namespace, work: Path) -> None:
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(options.threads)))
    job, references = prepare(options, work)
    report.heading(job, options.weather)
    results = race(options, job)
    (work / "captions.json").write_text(json.dumps({name: each.captions for name, each in results.items()}, indent=1))
    report.comparison(results, references)
    report.stages(results)
    if options.large > 0:
        pair = contenders.small_and_large(job.photos[0], work)
        report.sizes(
            options.large_speed, pair, apart(contenders.run_sizes, job, options.large_speed, pair, options.large)
        )
    if options.many:
        report.growth(options.many_speed, apart(contenders.run_many, job, options.many_speed, options.many))


def main() -> None:
    options = parse()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.keep or Path(scratch)
        try:
            work.mkdir(parents=True, exist_ok=True)
            run(options, work)
        except (RaincapError, OSError) as error:
            print(error, file=sys.stderr)
            sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":
    main()
