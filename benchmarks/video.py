"""What combining frames gains on a still camera, and how often a scene change is false or missed.

    python benchmarks/video.py FOLDER [--photos 10] [--weather paper storm downpour] [--features]

Each of the folder's last photos becomes an H.264 clip: the same veil and depth throughout, with fresh streaks (and
any noise) in every frame. A clip has seven shots, each beginning with a key frame:

    still, still, still   a change between any two of these is false
    brighter              the exposure is raised by a fifth, which is no change either
    object                a piece of another photo covers a ninth of the frame
    cut                   another photo, behind the very same veil and depth
    pan                   the camera turns by two pixels a frame, so combining should stand back

PSNR and SSIM are against the clean photo, after the packaged restorer. `--features` loads the default model and adds
the L1 distance between the matched encoder's features and the target encoder's for the clean photo.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import raincap
from raincap.engines.methods import Method
from raincap.media.images import load_image, to_float
from raincap.media.paths import find_images
from raincap.video import recordings
from raincap.video.recordings import BURST_FRAMES, VideoFile
from raincap.video.scenes import ChangeDetector, Scene
from raincap.video.selection import combine_burst
from raincap.weather.depth import prior_depth
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import render

SIZE, RATE = (480, 320), 25


def shots(photo: Image.Image, other: Image.Image, preset: str, seed: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    clean, elsewhere = to_float(photo), to_float(other)
    drawn, depth = find_preset(preset)(rng), prior_depth(clean, rng)
    # Uneven light and drops on the lens would be drawn anew in each frame. H.264 takes the place of JPEG.
    weather = replace(drawn, uneven=0.0, camera=replace(drawn.camera, jpeg=None, lens_drops=0))
    height, width = depth.shape
    top, left = rng.integers(0, 2 * height // 3), rng.integers(0, 2 * width // 3)
    place, entered = np.s_[top : top + height // 3, left : left + width // 3], clean.copy()
    entered[place] = elsewhere[height // 3 : 2 * (height // 3), width // 3 : 2 * (width // 3)]
    still = (clean, 1, 0)
    for scene, exposure, pan in (
        still,
        still,
        still,
        (clean, 1.2, 0),
        (entered, 1, 0),
        (elsewhere, 1, 0),
        (clean, 1, 2),
    ):
        for step in range(BURST_FRAMES):
            rainy = render(np.roll(scene, pan * step, 1), weather, rng, np.roll(depth, pan * step, 1)).rainy
            yield np.rint((rainy * exposure).clip(0, 1) * 255).astype(np.uint8)


def write_clip(path: Path, frames: Iterator[np.ndarray]) -> None:
    with av.open(path, "w") as clip:
        keys = f"keyint={BURST_FRAMES}:scenecut=0:threads=1"
        stream = clip.add_stream("libx264", RATE, options={"crf": "23", "preset": "veryfast", "x264-params": keys})
        stream.width, stream.height = SIZE
        for frame in frames:
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        clip.mux(stream.encode())


def read_bursts(path: Path) -> list[list[np.ndarray]]:
    with VideoFile(path) as clip:
        return [burst for _, _, burst in recordings.bursts(clip.frames(), BURST_FRAMES / RATE)]


def count_changes(bursts: list[list[np.ndarray]]) -> dict[str, list[bool]]:
    *still, brighter, entered, cut, pan = map(Scene, bursts)
    return {
        "false changes, rain": [ChangeDetector().changed(later, earlier) for earlier, later in combinations(still, 2)],
        "false changes, rain, lone frames": [
            ChangeDetector().changed(Scene(later[:1]), Scene(earlier[:1]))
            for earlier, later in combinations(bursts[:3], 2)
        ],
        "false changes, exposure": [ChangeDetector().changed(brighter, still[0])],
        "missed objects": [not ChangeDetector().changed(entered, still[0])],
        "missed objects, lone frames": [not ChangeDetector().changed(Scene(bursts[4][:1]), Scene(bursts[0][:1]))],
        "missed cuts": [not ChangeDetector().changed(cut, still[0])],
        "still bursts not combined": [combine_burst(b, s) is b[0] for b, s in zip(bursts, still, strict=False)],
        "pans combined": [combine_burst(bursts[-1], pan) is not bursts[-1][0]],
    }


def feature_distance() -> Callable[[Image.Image, np.ndarray], float]:
    captioner = raincap.load(speed="accurate")

    def features(photo: Image.Image, method: str):
        return Method(captioner.engine, method).features(photo)

    return lambda clean, seen: float(
        np.abs(features(Image.fromarray(seen), "matched") - features(clean, "plain")).mean()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=10)
    parser.add_argument("--weather", nargs="+", default=["paper", "storm", "downpour"])
    parser.add_argument("--features", action="store_true", help="also measure feature distance, with the real model")
    parser.add_argument("--clips", type=Path, help="keep the clips in this folder, and use those that are there")
    arguments = parser.parse_args()
    paths = find_images([arguments.folder])[-arguments.photos :]
    if len(paths) < 2:
        parser.error("a cut needs at least two photos")
    photos = [ImageOps.fit(load_image(path), SIZE) for path in paths]
    derainer, distance = raincap.load_restorer(), feature_distance() if arguments.features else None

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.clips or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for preset in arguments.weather:
            scores, counts = defaultdict(list), defaultdict(list)
            for seed, (path, photo) in enumerate(zip(paths, photos, strict=True)):
                clip = folder / f"{path.stem}-{preset}-{seed}.mp4"
                if not clip.exists():
                    write_clip(clip, shots(photo, photos[seed - 1], preset, seed))
                bursts = read_bursts(clip)
                for name, outcomes in count_changes(bursts).items():
                    counts[name] += outcomes
                clean, pair = np.asarray(photo), (bursts[1][0], combine_burst(bursts[1], Scene(bursts[1])))
                restored = [np.asarray(derainer.derain(seen).image) for seen in pair]
                scores["PSNR"].append([peak_signal_noise_ratio(clean, each) for each in restored])
                scores["SSIM"].append([structural_similarity(clean, each, channel_axis=2) for each in restored])
                if distance:
                    scores["feature distance"].append([distance(photo, seen) for seen in pair])
            print(f"{preset}, {len(photos)} photos")
            for name, pairs in scores.items():
                single, combined = np.array(pairs).T
                rose = f"higher in {(combined > single).sum()}, lower in {(combined < single).sum()}"
                print(f"  {name:34} single {single.mean():.3f}  combined {combined.mean():.3f}  {rose}")
            for name, outcomes in counts.items():
                print(f"  {name:34} {sum(outcomes)} of {len(outcomes)}", flush=True)


if __name__ == "__main__":
    main()
