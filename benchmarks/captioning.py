"""Time and memory of captioning a folder: raincap against stock transformers with one tile.

    python benchmarks/captioning.py FOLDER [--photos 16] [--many 64]

Each runs in a process of its own, on the same photos, with the same prompt, in float32. Loading the model
is not timed. raincap then goes on to `--many` photos, to show whether its memory grows.
"""

import argparse
import itertools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from raincap.media.files import find_images

Reading = tuple[int, float, float]  # photos so far, seconds so far, peak memory in GB


def peak_gigabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def run_raincap(photos: list[Path], many: int) -> list[Reading]:
    import raincap

    captioner = raincap.load(device="cpu")
    started, readings = time.perf_counter(), []
    for done in range(len(photos), max(many, len(photos)) + 1, len(photos)):
        captioner.caption(photos)
        readings.append((done, time.perf_counter() - started, peak_gigabytes()))
    return readings


def run_stock(photos: list[Path], many: int) -> list[Reading]:
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from raincap.models.folder import ModelFolder

    settings = ModelFolder.find("default").manifest.backbone
    assert settings.kind == "smolvlm"
    processor = AutoProcessor.from_pretrained(settings.name, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(settings.name, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": settings.prompt}]}]
    prompt = f"{processor.apply_chat_template(chat, add_generation_prompt=True)} {settings.opening}"
    started = time.perf_counter()
    for photo in photos:
        inputs = processor(text=prompt, images=[Image.open(photo).convert("RGB")], return_tensors="pt")
        assert inputs["pixel_values"].shape[1] == 1, "expected one tile"
        processor.batch_decode(model.generate(**inputs, max_new_tokens=settings.max_tokens, do_sample=False))
    return [(len(photos), time.perf_counter() - started, peak_gigabytes())]


def apart(run: Callable[[list[Path], int], list[Reading]], photos: list[Path], many: int) -> list[Reading]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, photos, many).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=16)
    parser.add_argument("--many", type=int, default=64)
    arguments = parser.parse_args()
    photos = list(itertools.islice(find_images([arguments.folder]), arguments.photos))
    stock, ours = (apart(run, photos, arguments.many) for run in (run_stock, run_raincap))
    for name, readings in (("stock, one tile", stock), ("raincap", ours)):
        for count, seconds, memory in readings:
            print(f"{name:16} {count:4} photos  {seconds / count:5.2f} s a photo  peak {memory:.2f} GB")
    print(f"raincap takes {ours[0][1] / stock[0][1]:.2f}× the time of stock on the same {len(photos)} photos")


if __name__ == "__main__":
    main()
