"""`raincap watch` on eight simulated cameras on loopback, with hang-ups and a `kill -9`.

    python benchmarks/cameras.py [--minutes 30] [--model default] [--photos QUIET EVENT --when person] [--keep DIR]

Three cameras send H.264 at about 1.6 Mbit/s and one MJPEG, at 640×360 and ten frames a second. Two give snapshots, one
uploads photos and one clips. All show the quiet photo under falling rain. For the first fifth of the run nothing else
happens, and the processor's load is measured. Then each shows the event photo for ten seconds in about every seventy,
which must fire the rule once, and the live ones hang up now and then. After three fifths, the process is killed while a
rule is true and uploads wait. More are uploaded, and it is started again.

Before all that, `raincap caption` checks that the model tells the two photos apart. That also fills the model's caches.
`--model stand-in` tries the service without a model: it knows the two photos, and sleeps two seconds for each caption.
The exit status is 1 if a check fails. A run of under ten minutes says little about memory.
"""

import argparse
import io
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, pairwise
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image, ImageOps

import raincap
from raincap.facts import TAGS
from raincap.media.images import load_image, to_float
from raincap.model.result import Caption
from raincap.weather.depth import prior_depth
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import render

KINDS = ["h264", "h264", "h264", "mjpeg", "snapshot", "snapshot", "photos", "clips"]
SIZE, RATE = (640, 360), 10
RAINCAP = [sys.executable, "-m", "raincap"]
EVENT, HANG_UP = 10, 2  # seconds
ON, OFF = 0.5, 0.3  # the probabilities at which a rule turns true, and false again
MOST_MEMORY, MOST_GROWTH, MOST_LOAD, AIMED_DELAY = 1.2e9, 1.1, 0.25, 5.0


class Footage:
    """A second of one photo in falling rain, encoded beforehand so that the cameras cost little."""

    def __init__(self, photo: Image.Image, preset: str) -> None:
        rng, clean = np.random.default_rng(0), to_float(ImageOps.pad(photo, SIZE, color="grey"))
        drawn, depth = find_preset(preset)(rng), prior_depth(clean, rng)
        weather = replace(drawn, uneven=0.0, camera=replace(drawn.camera, jpeg=None, lens_drops=0))
        frames = [np.uint8(render(clean, weather, rng, depth).rainy.clip(0, 1) * 255) for _ in range(RATE)]
        codec = av.CodecContext.create("libx264", "w")
        codec.width, codec.height, codec.pix_fmt, codec.time_base = *SIZE, "yuv420p", Fraction(1, RATE)
        codec.options = {"preset": "veryfast", "tune": "zerolatency", "b": "1000000", "threads": "1"}
        self.jpegs, self.packets = [], []
        for number, pixels in enumerate(frames):
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=80)
            self.jpegs.append(file.getvalue())
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = number
            self.packets.append(b"".join(map(bytes, codec.encode(frame))))


class Transport:
    """Writes encoded frames as MPEG-TS."""

    def __init__(self, file: object) -> None:
        self.container = av.open(file, "w", format="mpegts", options={"flush_packets": "1"})
        self.stream, self.numbers = self.container.add_mux_stream("h264", RATE, width=SIZE[0], height=SIZE[1]), count()

    def write(self, content: bytes) -> None:
        packet = av.Packet(content)
        packet.stream, packet.time_base = self.stream, Fraction(1, RATE)
        packet.pts = packet.dts = next(self.numbers)
        self.container.mux(packet)


@dataclass
class Camera:
    name: str
    kind: str
    folder: Path
    footage: tuple[Footage, Footage]
    showing: int = 0
    away_until: float = 0.0
    hang_ups: int = 0
    events: list[float] = field(default_factory=list)
    uploads: list[str] = field(default_factory=list)
    uploading: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_live(self) -> bool:
        return self.kind not in ("photos", "clips")

    def act(self, rng: random.Random, end: float, pauses: tuple[float, float]) -> None:
        time.sleep(rng.uniform(0, min(pauses[1], max(0, end - time.time() - EVENT))))
        while time.time() + EVENT < end:
            self.events.append(time.time())
            for scene, seconds in ((1, EVENT), (0, 0)):
                self.showing = scene
                self.upload()
                time.sleep(seconds)
            pause = min(rng.uniform(*pauses), max(0, end - time.time()))
            time.sleep(pause / 3)
            if self.is_live and pause > 5 * HANG_UP and rng.random() < 0.5:
                self.away_until, self.hang_ups = time.time() + HANG_UP, self.hang_ups + 1
            time.sleep(2 * pause / 3)

    def upload(self) -> None:
        """What it shows now, if it is a camera that uploads."""
        if self.is_live:
            return
        with self.uploading:
            footage = self.footage[self.showing]
            content, suffix = footage.jpegs[0], "jpg"
            if self.kind == "clips":
                transport = Transport(file := io.BytesIO())
                for packet in footage.packets * 5:
                    transport.write(packet)
                transport.container.close()
                content, suffix = file.getvalue(), "ts"
            self.uploads.append(str(path := self.folder / f"{len(self.uploads):05}.{suffix}"))
            with path.open("wb", buffering=0) as upload:  # in two parts, as over a network
                upload.write(content[: len(content) // 2])
                time.sleep(0.3)
                upload.write(content[len(content) // 2 :])


class Handler(BaseHTTPRequestHandler):
    """The live cameras, and the webhook's receiver."""

    def do_POST(self) -> None:
        self.server.alerts.append((time.time(), json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.answer("text/plain")

    def do_GET(self) -> None:
        camera = self.server.cameras[Path(self.path).stem]
        if time.time() < camera.away_until:
            return
        with suppress(OSError, av.FFmpegError):
            if camera.kind == "snapshot":
                photo = random.choice(camera.footage[camera.showing].jpegs)
                self.answer("image/jpeg", len(photo))
                self.wfile.write(photo)
            else:
                self.stream(camera)

    def stream(self, camera: Camera) -> None:
        self.answer("video/mp2t" if camera.kind == "h264" else "multipart/x-mixed-replace; boundary=next")
        transport, started = Transport(self.wfile) if camera.kind == "h264" else None, time.time()
        footage, first = None, 0
        for number in count():
            if time.time() < camera.away_until:
                return
            if footage is not (shown := camera.footage[camera.showing]):  # A scene begins with a key frame.
                footage, first = shown, number
            if transport:
                transport.write(footage.packets[(number - first) % RATE])
            else:
                photo = footage.jpegs[number % RATE]
                self.wfile.write(b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(photo))
                self.wfile.write(photo + b"\r\n")
            time.sleep(max(0.0, started + (number + 1) / RATE - time.time()))

    def answer(self, kind: str, length: int | None = None) -> None:
        self.send_response(200)
        self.send_header("Content-Type", kind)
        if length:
            self.send_header("Content-Length", str(length))
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class StandIn:
    def __init__(self, folder: str, **_: object) -> None:
        self.known = [self.sketch(load_image(Path(folder, f"{scene}.jpg"))) for scene in (0, 1)]

    def sketch(self, photo: Image.Image) -> np.ndarray:
        return to_float(photo.resize((16, 9), Image.Resampling.BOX))

    def ask(self, photo: Image.Image, _: object, *, method: str) -> list[Caption]:
        time.sleep(2)
        quiet, event = (np.std(self.sketch(photo) - known) for known in self.known)
        return [
            Caption("An event." if event < quiet else "Quiet.", method, tags=dict.fromkeys(TAGS, float(event < quiet)))
        ]


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def check_photos(photos: list[Path], options: argparse.Namespace) -> None:
    """Stop at once if the model, and not the service, would be what misses events."""
    command = [*RAINCAP, "caption", *map(str, photos), "--format", "jsonl", "--model", options.model]
    rows = map(json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines())
    quiet, event = (row["tags"][options.when] for row in rows)
    print(f"the probability of {options.when}: {quiet:.2f} in the quiet photo, {event:.2f} in the event", flush=True)
    if not (quiet < OFF and event >= ON):
        sys.exit(f"they must be under {OFF} and at least {ON}; choose other --photos, --when or --weather")


class Watcher:
    """One process of `raincap watch`, and its resident bytes every half second."""

    def __init__(self, command: list[str], output: Path, live: set[str]) -> None:
        """Returns once every live camera has a caption."""
        before, self.process, self.memory = len(read_rows(output)), psutil.Popen(command), []
        with suppress(AttributeError):  # macOS cannot say which cores.
            self.process.cpu_affinity(self.process.cpu_affinity()[:2])
        self.wait(time.time() + 300, lambda: live <= captioned(read_rows(output)[before:], "camera").keys())

    def wait(self, end: float, done: Callable[[], bool] = lambda: False) -> None:
        while time.time() < end and not done():
            if self.process.poll() is not None:
                sys.exit("raincap watch stopped")
            self.memory.append(self.process.memory_info().rss)
            time.sleep(0.5)

    def worked(self) -> float:
        return sum(self.process.cpu_times()[:2])


def captioned(rows: list[dict], key: str) -> Counter:
    """Of a clip, only its beginning is counted."""
    return Counter(row[key] for row in rows if "caption" in row and not row.get("start"))


def judge_alerts(cameras: list[Camera], alerts: list[tuple[float, dict]], down: tuple[float, float]) -> dict[str, bool]:
    delays, held_up, missed, unseen, extra = [], [], 0, 0, len(alerts)
    for camera in cameras:
        own = [
            (at, datetime.fromisoformat(row["time"]).timestamp()) for at, row in alerts if row["camera"] == camera.name
        ]
        for began, following in pairwise([*camera.events, math.inf]):
            arrivals = [at for at, seen in own if began - 0.1 <= seen < following - 0.1]
            at_restart = down[0] - EVENT < began < down[1]
            if arrivals:
                (held_up if at_restart and arrivals[0] > down[0] else delays).append(arrivals[0] - began)
                extra -= 1
            elif at_restart and camera.is_live:
                unseen += 1
            else:
                missed += 1
                print(f"missed: {camera.name} at {datetime.fromtimestamp(began):%T}")
    median = statistics.median(delays + held_up or [math.inf])
    print(f"events: {sum(len(camera.events) for camera in cameras)}; alerts: {len(alerts)}")
    print(f"delay from event to alert: median {median:.1f} s, worst {max(delays + held_up, default=math.inf):.1f} s")
    print(f"the worst apart from the restart: {max(delays, default=math.inf):.1f} s")
    print(f"the restart took {down[1] - down[0]:.0f} s; {len(held_up)} alerts waited for it, ", end="")
    print(f"and {unseen} events on live cameras went unseen")
    return {
        f"no event is missed while it runs ({missed} were)": bool(delays) and not missed,
        f"no alert is sent twice, or for no event ({extra} were)": not extra,
        f"the median delay is at most {AIMED_DELAY:g} s ({median:.1f})": median <= AIMED_DELAY,
    }


def judge_memory(watchers: list[Watcher]) -> dict[str, bool]:
    peak = max(size for each in watchers for size in each.memory)
    quarters = [[np.median(part) for part in np.array_split(each.memory, 4)] for each in watchers]
    for when, sizes in zip(("before", "after"), quarters, strict=True):
        print(f"memory in each quarter {when} the kill:", ", ".join(f"{size / 1e6:.0f}" for size in sizes), "MB")
    growth = max(sizes[3] / sizes[1] for sizes in quarters)
    return {
        f"memory stays under {MOST_MEMORY / 1e9:g} GB (at most {peak / 1e9:.2f})": peak < MOST_MEMORY,
        f"memory is flat from the second quarter to the last ({growth - 1:+.1%})": growth < MOST_GROWTH,
    }


def set_up(options: argparse.Namespace, folder: Path, server: ThreadingHTTPServer) -> tuple[list[Camera], list[str]]:
    """The cameras, and the command that watches them."""
    if options.photos:
        photos = [load_image(path) for path in options.photos]
    else:
        from skimage import data

        photos = [Image.fromarray(data.coffee()), Image.fromarray(data.astronaut())]
    footage = tuple(Footage(photo, options.weather) for photo in photos)
    stills = [folder / f"{scene}.jpg" for scene in (0, 1)]
    for still, each in zip(stills, footage, strict=True):
        still.write_bytes(each.jpegs[0])
    cameras = [Camera(f"{kind}-{number}", kind, folder / kind, footage) for number, kind in enumerate(KINDS)]
    server.cameras, server.alerts = {camera.name: camera for camera in cameras}, []
    address, config = f"http://127.0.0.1:{server.server_port}", folder / "cameras.toml"
    lines = [f"when = '{options.when}'", "cooldown = 5", f"webhook = '{address}'", "output = 'rows.jsonl'"]
    for camera in cameras:
        camera.folder.mkdir(exist_ok=True)
        url = f"{address}/{camera.name}{'.jpg' if camera.kind == 'snapshot' else ''}"
        lines += [f"[cameras.{camera.name}]", f"source = '{url if camera.is_live else camera.folder}'"]
    config.write_text("\n".join(lines))
    if options.model == "stand-in":
        return cameras, [sys.executable, __file__, "watch", "--config", str(config), "--model", str(folder)]
    check_photos(stills, options)
    return cameras, [*RAINCAP, "watch", "--config", str(config), "--model", options.model]


def run(options: argparse.Namespace, folder: Path, server: ThreadingHTTPServer) -> dict[str, bool]:
    cameras, command = set_up(options, folder, server)
    live, output = {camera.name for camera in cameras if camera.is_live}, folder / "rows.jsonl"
    first = Watcher(command, output, live)
    began, length, worked = time.time(), 60 * options.minutes, first.worked()
    first.wait(began + length / 5)
    load = (first.worked() - worked) / (time.time() - began)

    actors = [
        threading.Thread(target=camera.act, args=(random.Random(number), began + length, options.pause), daemon=True)
        for number, camera in enumerate(cameras)
    ]
    for actor in actors:
        actor.start()
    first.wait(began + length * 3 / 5)
    alerted = len(server.alerts)
    first.wait(began + length * 4 / 5, lambda: any(row["camera"] in live for _, row in server.alerts[alerted:]))
    for camera in cameras:
        camera.upload()
    first.process.kill()
    first.process.wait()
    killed = time.time()
    for camera in cameras:
        camera.upload()
    second = Watcher(command, output, live)
    down = killed, time.time()
    second.wait(math.inf, lambda: time.time() >= began + length and not any(each.is_alive() for each in actors))
    uploads = {name for camera in cameras for name in camera.uploads}
    second.wait(time.time() + 300, lambda: uploads <= captioned(read_rows(output), "source").keys())
    second.wait(time.time() + 2 * AIMED_DELAY)
    second.process.terminate()
    status, rows = second.process.wait(60), read_rows(output)

    counts = captioned(rows, "source")
    lost, repeated = sum(counts[name] == 0 for name in uploads), sum(counts[name] > 1 for name in uploads)
    drops = sum(row.get("event") == "offline" for row in rows)
    print(f"{len(cameras)} cameras, {options.minutes:g} minutes, model {options.model}: {len(rows)} rows")
    print(f"hang-ups: {sum(camera.hang_ups for camera in cameras)}; offline rows: {drops}")
    print(f"the machine's load average: {psutil.getloadavg()[2]:.1f}; over 2, other programs have spoilt the figures")
    return {
        f"each of {len(uploads)} uploads has one row ({lost} lost, {repeated} repeated)": not lost and not repeated,
        **judge_alerts(cameras, server.alerts, down),
        **judge_memory([first, second]),
        f"still scenes take under {MOST_LOAD:.0%} of a core ({load:.1%})": load < MOST_LOAD,
        f"SIGTERM stops it with status 0 ({status})": status == 0,
    }


def main() -> None:
    if sys.argv[1:2] == ["watch"]:  # The watched process of `--model stand-in`.
        from raincap import cli

        raincap.load = StandIn
        return cli.main()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--model", default="default", help="a model's name or folder, or stand-in")
    parser.add_argument("--photos", type=Path, nargs=2, metavar=("QUIET", "EVENT"), help="default: scikit-image's")
    parser.add_argument("--when", default="person", choices=TAGS, help="a tag of the event photo alone")
    parser.add_argument("--pause", type=float, nargs=2, default=(20, 100), help="least and most seconds between events")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the rows and uploads")
    parser.add_argument("--weather", default="downpour", help="a preset")
    options = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    if options.keep:
        options.keep.mkdir(parents=True)
    scratch = nullcontext(options.keep.resolve()) if options.keep else tempfile.TemporaryDirectory()
    with scratch as folder, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            checks = run(options, Path(folder), server)
        finally:
            for child in psutil.Process().children():
                child.kill()
            server.shutdown()
    for check, passed in checks.items():
        print("pass" if passed else "FAIL", check)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
