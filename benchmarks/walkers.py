"""How many visits by real walkers are alerted, and how many alerts are false: dry, in rain, and made infrared.

    python benchmarks/walkers.py vtest.avi [--zones path road lawn] [--weather dry downpour infrared] [--clips DIR]

vtest.avi is OpenCV's sample of people crossing a campus, which Debian's opencv-doc has. It becomes an H.264 clip of
640×480 for each weather, and goes through the loop of `raincap watch` once for each zone, as an uploaded clip. So it
is looked at once a second by its own clock, however fast the machine is. Captions are left out, to save time.

The rules are person, vehicle and animal. There are passers-by outside each zone, two tripods and two parked vehicles,
and no vehicle or animal ever comes. The exit status is 1 if under 90% are alerted, or over 1 in 20 is false.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageFilter

import raincap
from raincap.cameras.config import CameraSettings
from raincap.cameras.loop import Watcher
from raincap.media.images import to_float
from raincap.model.result import Caption
from raincap.weather.depth import prior_depth
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import draw_sky

SIZE, RATE = (640, 480), 10
EMPTY = range(79, 89)  # These seconds are added to the clip, and show the scene with nobody in it.
SLACK = 0.7  # seconds
# Walkers are 9% to 13% of the frame's height on the path and the road, and up to 29% on the lawn.
# The tracker's settings were chosen on the corner, so that is left out. benchmarks/README.md says what else it saw.
ZONES = {
    "path": [[0, 0.33], [0.3, 0.37], [0.3, 0.5], [0, 0.44]],
    "road": [[0.76, 0.3], [0.88, 0.16], [0.97, 0.16], [0.9, 0.36], [0.78, 0.36]],
    "lawn": [[0, 0.5], [0.3, 0.56], [0.8, 0.86], [0.8, 1], [0, 1]],
    "corner": [[0.76, 0.6], [1, 0.6], [1, 0.88], [0.76, 0.74]],
}
# The seconds at which each walker's feet enter and leave. Model-labelled from a frame of each second, with the tenths
# from the difference to the median frame. No detector had a part in it.
VISITS = {
    "path": [
        (17.9, 21.9),
        (20.1, 28.8),
        (24.5, 30.7),
        (30.8, 32.3),
        (52.3, 58),
        (59.3, 66.9),
        (67.5, 70.6),
        (71, 74.6),
    ],
    "road": [(11.7, 18.3), (12, 28), (12.4, 28), (72.5, 78.5)],
    "lawn": [(51.6, 59.9), (51.6, 73.6)],
    "corner": [
        *[(0.9, 3.5), (3.9, 6), (19.3, 22.2), (22.6, 25.6), (38, 40.4), (42, 44.8), (46, 49.2), (48.9, 62.9)],
        *[(49, 52.3), (65.5, 67)],
    ],
}
# These stay for under 1.5 s, or come back within 3 s. An alert for one is neither owed nor false.
DOUBTFUL = {
    "path": [(60.5, 65), (74.3, 75.7)],
    "road": [(39.7, 40.4)],
    "lawn": [],
    "corner": [(1.5, 2.9), (13.1, 13.6), (19.8, 21.2), (36.2, 37.3), (56.9, 57.3), (61.5, 62.2), (78, 79)],
}

Span = tuple[float, float]


def _filter(weather: str, empty: Image.Image) -> Callable[[Image.Image], np.ndarray]:
    rng = np.random.default_rng(0)
    if weather == "dry":
        return to_float
    if weather == "infrared":  # Grey, soft and noisy, with pale plants, and lit from the camera.
        down, across = np.mgrid[1 : 0 : SIZE[1] * 1j, -1 : 1 : SIZE[0] * 1j]
        lamp = 1 / (1 + 1.5 * down**2 + across**2)

        def infrared(photo: Image.Image) -> np.ndarray:
            grey = (to_float(photo.filter(ImageFilter.GaussianBlur(0.8))) @ [0.2, 0.9, -0.1]).clip(0) ** 0.6
            return (grey * lamp + rng.normal(0, 0.02, lamp.shape))[..., None].repeat(3, 2)

        return infrared
    drawn, depth = find_preset(weather)(rng), prior_depth(to_float(empty), rng)
    steady = replace(drawn, uneven=0.0)
    skies = [draw_sky(to_float(empty), steady, rng, depth) for _ in range(40)]  # One veil, and other streaks in each.
    return lambda photo: rng.choice(skies).over(to_float(photo), slice(None)).rainy


def make_clip(video: Path, weather: str, folder: Path) -> Path:
    """In a folder of its own, with a key frame each second. One that is there is kept."""
    if (path := folder / weather / "walkers.ts").exists():
        return path
    with av.open(video) as source:
        photos = [frame.reformat(*SIZE).to_image() for frame in source.decode(video=0)][: EMPTY[0] * RATE]
    empty = Image.fromarray(np.median(photos[::20], 0).astype(np.uint8))
    in_weather = _filter(weather, empty)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(partial := folder / f"{weather}.ts", "w") as clip:
        options = {"crf": "25", "preset": "veryfast", "tune": "zerolatency", "maxrate": "1500k", "bufsize": "1500k"}
        options["x264-params"] = f"keyint={RATE}:scenecut=0:threads=1"
        stream = clip.add_stream("libx264", RATE, options, width=SIZE[0], height=SIZE[1])
        for photo in photos + [empty] * len(EMPTY) * RATE:
            pixels = np.uint8(in_weather(photo).clip(0, 1) * 255)
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        clip.mux(stream.encode())
    return partial.rename(path)


def match(
    told: Sequence[float], visits: Sequence[Span], doubtful: Sequence[Span]
) -> tuple[dict[int, int], list[float]]:
    """For each visit that was told, the place of its second in `told`; and the seconds that tell of no visit.

    A second alert for one visit is false too.
    """
    left, found = sorted(range(len(told)), key=told.__getitem__), {}
    for spans in (visits, doubtful):
        for number, (enters, leaves) in sorted(enumerate(spans), key=lambda each: each[1][1]):
            within = [place for place in left if enters - SLACK <= told[place] <= leaves + SLACK]
            left = [place for place in left if place not in within[:1]]
            found |= {number: within[0]} if within and spans is visits else {}
    return found, [told[place] for place in left]


def alerted(captioner: raincap.Captioner, clip: Path, zone: str) -> Iterator[tuple[str, float]]:
    """The kind of each visit that an alert tells of, and the second of the clip at which it began."""
    rules = {"when": ["person", "vehicle", "animal"], "cooldown": 0, "zones": {zone: ZONES[zone]}}
    with closing(Watcher({zone: CameraSettings(source=str(clip.parent), backlog=True, **rules)})) as watcher:
        for report in watcher.reports(captioner):
            for visit in report.row["visits"] if "alerts" in report.row else ():
                yield visit["kind"], datetime.fromisoformat(visit["began"]).timestamp() - clip.stat().st_mtime
            if any(mark and mark.size > 0 for mark in (report.marks or {}).values()):  # The whole clip is done.
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("--zones", nargs="+", default=["path", "road", "lawn"], choices=ZONES)
    parser.add_argument("--weather", nargs="+", default=["dry", "downpour", "infrared"], help="these, or other presets")
    parser.add_argument("--clips", type=Path, help="keep the clips in this folder, and use those that are there")
    parser.add_argument("--model", default="default")
    options, total = parser.parse_args(), Counter()
    captioner = raincap.load(options.model)
    captioner.ask = lambda photo, prompts, method: [Caption("", method) for _ in prompts]
    with tempfile.TemporaryDirectory() as scratch:
        for weather in options.weather:
            clip = make_clip(options.video, weather, options.clips or Path(scratch))
            for zone in options.zones:
                told, visits = list(alerted(captioner, clip, zone)), VISITS[zone]
                found, false = match([at for kind, at in told if kind == "person"], visits, DOUBTFUL[zone])
                false = [f"{at:.0f}" for at in false] + [f"{at:.0f} ({kind})" for kind, at in told if kind != "person"]
                missed = [f"{enters:.0f}" for number, (enters, _) in enumerate(visits) if number not in found]
                print(
                    f"{weather}, {zone}: {len(found)} of {len(visits)}; missed at {missed}; false at {false}",
                    flush=True,
                )
                total.update(visits=len(visits), found=len(found), false=len(false))
    print("{found} of {visits} visits alerted, with {false} false".format(**total))
    sys.exit(total["found"] < 0.9 * total["visits"] or 20 * total["false"] > total["visits"])


if __name__ == "__main__":
    main()
