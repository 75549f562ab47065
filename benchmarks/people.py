"""How small a person the change detector reports in rain, and how often it takes the rain for a change.

    python benchmarks/people.py vtest.avi [--scenes 15] [--weather drizzle paper storm downpour] [--seed 0]

vtest.avi is OpenCV's sample of people crossing a campus, which Debian's opencv-doc has. Its frames are never empty, so
the people are painted out with the median frame; the camera's noise and a fluttering tape stay. Each scene becomes an
H.264 clip under one veil with fresh streaks in every frame: four empty bursts, between any two of which a change is
false, and then one real walker alone, at each of three heights. Half the scenes are cut to 16:9.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice
from pathlib import Path

import av
import cv2
import numpy as np

from raincap.video import recordings
from raincap.video.recordings import BURST_FRAMES, VideoFile
from raincap.video.scenes import ChangeDetector, Scene
from raincap.weather.depth import prior_depth
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import render

WIDTH, RATE, EMPTY = 480, 10, 4
HEIGHTS = {"28%": 0.28, "1/5": 1 / 5, "1/7": 1 / 7}  # of the frame's


class Footage:
    def __init__(self, path: Path) -> None:
        with VideoFile(path) as video:
            self.frames = [frame for _, _, frame in video.frames()]
        self.background = np.median([frame.picture() for frame in self.frames[::40]], 0).astype(np.uint8)

    def people(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A frame, a label for each pixel of what is not background, and each label's left, top, width and height."""
        picture = self.frames[number].picture()
        differs = (cv2.cvtColor(cv2.absdiff(picture, self.background), cv2.COLOR_RGB2GRAY) > 22).astype(np.uint8)
        differs = cv2.morphologyEx(cv2.morphologyEx(differs, cv2.MORPH_OPEN, None), cv2.MORPH_CLOSE, np.ones((7, 7)))
        _, labels, boxes, _ = cv2.connectedComponentsWithStats(differs)
        return picture, labels, boxes[:, :4]

    def empty(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        for number in rng.integers(len(self.frames) - BURST_FRAMES) + np.arange(BURST_FRAMES):
            picture, _, boxes = self.people(number)
            for left, top, width, height in boxes[1:][boxes[1:, 3] > 15]:
                place = np.s_[max(0, top - 20) : top + height + 20, max(0, left - 20) : left + width + 20]
                picture[place] = self.background[place]
            yield picture

    def walker(self, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
        """One whole person who touches no other for a burst: RGBA frames, and their box in the first."""
        while True:
            start = rng.integers(len(self.frames) - BURST_FRAMES)
            cut_outs, first, last = [], None, None
            for number in range(start, start + BURST_FRAMES):
                picture, labels, boxes = self.people(number)
                label = rng.integers(len(boxes)) if last is None else np.abs(boxes - last).sum(1).argmin()
                left, _, width, height = last = boxes[label]
                first = last if first is None else first
                whole = 60 < left < 680 and height > 65 and 1.7 < height / width < 4
                if not whole or np.abs(last - first).max() > 50 or abs(height / first[3] - 1) > 0.12:
                    break
                cut_outs.append(np.dstack([picture, (labels == label) * np.uint8(255)]))
            else:
                return cut_outs, first


def shots(footage: Footage, preset: str, seed: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng([seed, *preset.encode()])
    rows = 432 if seed % 2 else 576
    empty = [list(footage.empty(rng)) for _ in range(EMPTY)]
    pictures = [picture for burst in empty for picture in burst]
    cut_outs, (left, top, width, height) = footage.walker(rng)
    for share, burst in zip(HEIGHTS.values(), empty[1:], strict=True):
        scale, feet = share * rows / height, np.array([left + width / 2, top + height])
        place = np.array([feet[0], np.clip(feet[1], share * rows + 20, rows - 20)])
        for picture, cut_out in zip(burst, cut_outs, strict=True):
            moved = cv2.warpAffine(cut_out, np.c_[scale * np.eye(2), place - scale * feet], picture.shape[1::-1])
            pictures.append(np.where(moved[..., 3:] > 127, moved[..., :3], picture))

    size = WIDTH, rows * WIDTH // 768
    clean = [cv2.resize(each[:rows], size, interpolation=cv2.INTER_AREA) / np.float32(255) for each in pictures]
    drawn, depth = find_preset(preset)(rng), prior_depth(clean[0], rng)
    # Uneven light and drops on the lens would be drawn anew in each frame. H.264 takes the place of JPEG.
    weather = replace(drawn, uneven=0.0, camera=replace(drawn.camera, jpeg=None, lens_drops=0))
    for each in clean:
        yield np.rint(render(each, weather, rng, depth).rainy.clip(0, 1) * 255).astype(np.uint8)


def write_clip(path: Path, frames: list[np.ndarray]) -> None:
    with av.open(path, "w") as clip:
        options = {"crf": "23", "preset": "veryfast", "x264-params": f"keyint={BURST_FRAMES}:scenecut=0:threads=1"}
        stream = clip.add_stream("libx264", RATE, options, width=WIDTH, height=len(frames[0]))
        for frame in frames:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        clip.mux(stream.encode())


def outcomes(clip: Path, sensitivities: list[float]) -> Iterator[tuple[str, bool]]:
    with VideoFile(clip) as video:
        bursts = [burst for _, _, burst in recordings.bursts(video.frames(), BURST_FRAMES / RATE)]
    for kind, length in (("video", BURST_FRAMES), ("lone frames", 1)):
        scenes = [Scene(burst[:length]) for burst in bursts]
        for sensitivity in sensitivities:
            detector, setting = ChangeDetector(sensitivity=sensitivity), f"{kind}, sensitivity {sensitivity:g}"
            for earlier, later in combinations(scenes[:EMPTY], 2):
                yield f"{setting}: false changes", detector.changed(later, earlier)
            for name, scene in zip(HEIGHTS, islice(scenes, EMPTY, None), strict=True):
                yield f"{setting}: reported at {name}", detector.changed(scene, scenes[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("--scenes", type=int, default=15)
    parser.add_argument("--weather", nargs="+", default=["drizzle", "paper", "storm", "downpour"])
    parser.add_argument("--sensitivity", nargs="+", type=float, default=[0.25, 0.5, 0.75])
    parser.add_argument("--seed", type=int, default=0, help="of the first scene")
    parser.add_argument("--clips", type=Path, help="keep the clips in this folder, and use those that are there")
    arguments = parser.parse_args()
    footage, table = Footage(arguments.video), defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.clips or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for preset in arguments.weather:
            for seed in range(arguments.seed, arguments.seed + arguments.scenes):
                if not (clip := folder / f"{preset}-{seed}.mp4").exists():
                    write_clip(clip, list(shots(footage, preset, seed)))
                for name, outcome in outcomes(clip, arguments.sensitivity):
                    table[name][preset].append(outcome)
    print("", *arguments.weather, sep=" | ")
    for name, row in table.items():
        print(name, *(f"{sum(each)} of {len(each)}" for each in row.values()), sep=" | ")


if __name__ == "__main__":
    main()
