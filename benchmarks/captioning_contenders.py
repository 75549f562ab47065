"""What captioning.py runs in each process. Imports are inside the functions, as they count toward start-up."""

import itertools
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

OPENING = "A"
STAGES = {
    "restore": "restorer",
    "gate": "gate",
    "dino_states": "reader",
    "detr_states": "detector",
    "encode": "encoder",
    "caption": "decoder",
}


@dataclass(frozen=True)
class Job:
    model: str
    backbone: Path
    prompt: str
    max_tokens: int
    photos: list[Path]
    single: int
    threads: int

    def first(self, count: int | None) -> "Job":
        return replace(self, photos=self.photos[:count])


@dataclass
class Result:
    captions: list[str]
    folder: float  # seconds a photo
    delay: float  # seconds for one photo, with the model loaded
    startup: float  # seconds from starting the process to its first caption
    memory: float  # GB at the peak
    stages: dict[str, float] = field(default_factory=dict)  # seconds a photo


def peak_gigabytes() -> float:
    """Linux's ru_maxrss would count the parent's memory too."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def timed(caption: Callable[[Path], object], photo: Path) -> tuple[float, str]:
    started = time.perf_counter()
    text = str(caption(photo))
    return time.perf_counter() - started, text


def one_by_one(caption: Callable[[Path], str], job: Job, started: float, *, warm_up: bool = True) -> Result:
    """For a contender with no batches, the folder's timings give the delay too."""
    first = timed(caption, job.photos[0])
    startup = time.time() - started
    runs = [timed(caption, job.photos[0]) if warm_up else first, *(timed(caption, each) for each in job.photos[1:])]
    seconds, captions = zip(*runs, strict=True)
    delay = statistics.median(seconds[: job.single])
    return Result(list(captions), statistics.mean(seconds), delay, startup, peak_gigabytes())


def run_stock(job: Job, tiled: bool, started: float) -> Result:
    caption = load_stock(job.backbone, job.prompt, job.max_tokens, tiled=tiled)
    return one_by_one(caption, job, started, warm_up=not tiled)  # Beside 13 tiles, warming up is nothing.


def load_stock(folder: Path, prompt: str, max_tokens: int, *, tiled: bool) -> Callable[[Path], str]:
    """A SmolVLM as it was published, decoding greedily. Its answer is begun for it, or it opens with "The image"."""
    import torch
    from PIL import Image, ImageOps
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from transformers.utils import logging

    from raincap.model.sentences import tidy

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    processor = AutoProcessor.from_pretrained(folder, **({} if tiled else {"do_image_splitting": False}))
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
    chat = f"<|im_start|>User:<image>{prompt}<end_of_utterance>\nAssistant: {OPENING}"

    def caption(photo: Path) -> str:
        upright = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
        inputs = processor(text=chat, images=[upright], return_tensors="pt")
        assert tiled or inputs["pixel_values"].shape[1] == 1, "expected one tile"
        tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        tokens = tokens[0, inputs["input_ids"].shape[1] :]
        text = OPENING + processor.decode(tokens, skip_special_tokens=True)
        return tidy(text, cut_short=len(tokens) == max_tokens)

    return caption


def run_once(job: Job, speed: str) -> None:
    import raincap

    raincap.load(job.model, device="cpu", speed=speed).caption(job.photos[0])


def run_raincap(job: Job, options: dict[str, str], started: float) -> Result:
    import raincap

    captioner = raincap.load(job.model, device="cpu", **options)
    captioner.caption(job.photos[0])
    startup = time.time() - started
    delay = statistics.median(timed(captioner.caption, photo)[0] for photo in job.photos[: job.single])

    stages: Counter[str] = Counter()

    def timing(stage: str, work: Callable[..., object], *arguments: object) -> object:
        begun, result = time.perf_counter(), work(*arguments)
        stages[stage] += (time.perf_counter() - begun) / len(job.photos)
        return result

    for name, stage in STAGES.items():
        setattr(captioner.engine, name, partial(timing, stage, getattr(captioner.engine, name)))
    begun = time.perf_counter()
    captions = [caption.text for caption in captioner.caption(job.photos)]
    seconds = (time.perf_counter() - begun) / len(job.photos)
    return Result(captions, seconds, delay, startup, peak_gigabytes(), dict(stages))


def small_and_large(photo: Path, folder: Path) -> list[Path]:
    """One scene as two JPEGs. The large one gets a sensor's noise, or it would be far too easy to decode."""
    import numpy as np
    from PIL import Image

    scene, paths = Image.open(photo).convert("RGB"), [folder / "640×427.jpg", folder / "6000×4000.jpg"]
    scene.resize((640, 427)).save(paths[0], quality=92)
    noise = np.random.default_rng(0).integers(-7, 8, (4000, 6000, 1), np.int16)
    large = (np.asarray(scene.resize((6000, 4000))) + noise).clip(0, 255).astype(np.uint8)
    Image.fromarray(large).save(paths[1], quality=92)
    return paths


def run_sizes(job: Job, speed: str, photos: list[Path], repeats: int) -> list[tuple[float, float]]:
    """Each photo's median seconds, and the peak memory after it."""
    import raincap

    captioner = raincap.load(job.model, device="cpu", speed=speed)
    captioner.caption(photos[0])
    return [
        (statistics.median(timed(captioner.caption, photo)[0] for _ in range(repeats)), peak_gigabytes())
        for photo in photos
    ]


def run_many(job: Job, speed: str, counts: list[int]) -> list[tuple[int, float, float]]:
    """Photos so far, seconds so far and peak memory, going round and round the folder."""
    import raincap

    captioner = raincap.load(job.model, device="cpu", speed=speed)
    captioner.caption(job.photos[0])
    photos, readings, started = itertools.cycle(job.photos), [], time.perf_counter()
    for done, count in itertools.pairwise([0, *counts]):
        for result in captioner.stream(itertools.islice(photos, count - done)):
            if isinstance(result, Exception):
                raise result
        readings.append((count, time.perf_counter() - started, peak_gigabytes()))
    return readings
