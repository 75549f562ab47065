"""`raincap watch` on eight simulated cameras on loopback, with hang-ups and a `kill -9`.

    python benchmarks/cameras.py [--minutes 30] [--model default] [--photos QUIET EVENT --when person]

Three cameras send H.264 and one MJPEG, at 640×360 and ten frames a second. Two give snapshots, one uploads photos and
one clips. All show the quiet photo under falling rain. For the first fifth of the run nothing else happens, and the
processor's load is measured. Then each shows the event photo for ten seconds now and then, which must fire the rule
once, and the live ones hang up now and then. At three fifths, the process is killed and started again.

`--model stand-in` tries the harness without a model: it knows the two photos, and sleeps a second for each caption.
The exit status is 1 if a check fails. A run of under ten minutes says little about memory.
"""

import argparse
import io
import json
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image, ImageOps

import raincap
from raincap.media.images import load_image, to_float
from raincap.media.results import Result
from raincap.weather.depth import prior_depth
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import render

KINDS = ["h264", "h264", "h264", "mjpeg", "snapshot", "snapshot", "photos", "clips"]
SIZE, RATE = (640, 360), 10
EVENT, PAUSE = 10, (20, 100)  # seconds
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

    @property
    def is_live(self) -> bool:
        return self.kind not in ("photos", "clips")

    def act(self, rng: random.Random, end: float, scale: float) -> None:
        time.sleep(rng.uniform(0, PAUSE[1] * scale))
        while time.time() + EVENT < end:
            self.events.append(time.time())
            self.show(1)
            time.sleep(EVENT)
            self.show(0)
            pause = rng.uniform(*PAUSE) * scale
            if self.is_live and rng.random() < 0.5:
                time.sleep(pause / 2)
                self.away_until, self.hang_ups, pause = time.time() + 2, self.hang_ups + 1, pause / 2 + 4
            time.sleep(max(0.0, min(pause, end - time.time())))

    def show(self, scene: int) -> None:
        self.showing = scene
        if self.is_live:
            return
        content, suffix = self.footage[scene].jpegs[0], "jpg"
        if self.kind == "clips":
            transport = Transport(file := io.BytesIO())
            for packet in self.footage[scene].packets * 5:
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
        for number in count():
            if time.time() < camera.away_until:
                return
            if number % RATE == 0:  # A scene begins with a key frame.
                footage = camera.footage[camera.showing]
            if transport:
                transport.write(footage.packets[number % RATE])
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

    def caption(self, photo: Image.Image, *, method: str, **_: object) -> Result:
        time.sleep(1)
        quiet, event = (np.std(self.sketch(photo) - known) for known in self.known)
        return Result("A person." if event < quiet else "Nobody.", method, tags={"person": float(event < quiet)})


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def start(command: list[str], output: Path, live: set[str]) -> psutil.Popen:
    """Returns once every live camera has a caption."""
    before, process = len(read_rows(output)), psutil.Popen(command)
    with suppress(AttributeError):  # macOS cannot say which cores.
        process.cpu_affinity(process.cpu_affinity()[:2])
    while not live <= {row["camera"] for row in read_rows(output)[before:] if "caption" in row}:
        if process.poll() is not None:
            sys.exit("raincap watch stopped")
        time.sleep(0.5)
    return process


def sample_memory(process: psutil.Popen, end: float) -> list[int]:
    samples = [process.memory_info().rss]
    while time.time() < end:
        time.sleep(0.5)
        samples.append(process.memory_info().rss)
    return samples


def judge_alerts(cameras: list[Camera], alerts: list[tuple[float, dict]], down: tuple[float, float]) -> dict[str, bool]:
    delays, held_up, missed, unseen, extra = [], [], 0, 0, len(alerts)
    for camera in cameras:
        own = [
            (at, datetime.fromisoformat(row["time"]).timestamp()) for at, row in alerts if row["camera"] == camera.name
        ]
        for began, following in zip(camera.events, [*camera.events[1:], float("inf")], strict=False):
            arrivals = [at for at, seen in own if began - 0.1 <= seen < following - 0.1]
            at_restart = down[0] - EVENT < began < down[1]
            if arrivals:
                (held_up if at_restart else delays).append(arrivals[0] - began)
                extra -= 1
            elif at_restart and camera.is_live:
                unseen += 1
            else:
                missed += 1
    print(f"events: {sum(len(camera.events) for camera in cameras)}, of which {missed} were missed")
    print(f"around the restart, which took {down[1] - down[0]:.0f} s: {unseen} live events unseen, ", end="")
    print(f"{len(held_up)} alerted after at most {max(held_up, default=0):.1f} s")
    median = statistics.median(delays + held_up or [float("inf")])
    print(
        f"delay from event to alert: median {median:.1f} s; worst apart from the restart {max(delays, default=0):.1f} s"
    )
    return {
        "no event is missed while it runs": bool(delays) and not missed,
        f"no alert is sent twice, or for no event ({extra})": not extra,
        f"the median delay is at most {AIMED_DELAY:g} s": median <= AIMED_DELAY,
    }


def run(options: argparse.Namespace, folder: Path, server: ThreadingHTTPServer) -> dict[str, bool]:
    if options.photos:
        photos = [load_image(path) for path in options.photos]
    else:
        from skimage import data

        photos = [Image.fromarray(data.coffee()), Image.fromarray(data.astronaut())]
    footage = tuple(Footage(photo, options.weather) for photo in photos)
    cameras = [Camera(f"{kind}-{number}", kind, folder / kind, footage) for number, kind in enumerate(KINDS)]
    server.cameras, server.alerts = {camera.name: camera for camera in cameras}, []
    address, output, config = f"http://127.0.0.1:{server.server_port}", folder / "rows.jsonl", folder / "cameras.toml"
    lines = [f"when = {json.dumps(options.when)}", "cooldown = 5", f"webhook = '{address}'", "output = 'rows.jsonl'"]
    for camera in cameras:
        camera.folder.mkdir(exist_ok=True)
        url = f"{address}/{camera.name}{'.jpg' if camera.kind == 'snapshot' else ''}"
        lines += [f"[cameras.{camera.name}]", f"source = '{url if camera.is_live else camera.folder}'"]
    config.write_text("\n".join(lines))
    command = [sys.executable, "-m", "raincap", "watch", "--config", str(config), "--model", options.model]
    if options.model == "stand-in":
        for scene in (0, 1):
            (folder / f"{scene}.jpg").write_bytes(footage[scene].jpegs[0])
        command = [sys.executable, __file__, *command[3:-1], str(folder)]

    live, length = {camera.name for camera in cameras if camera.is_live}, 60 * options.minutes
    process = start(command, output, live)
    began, worked = time.time(), sum(process.cpu_times()[:2])
    memory = sample_memory(process, began + length / 5)
    load = (sum(process.cpu_times()[:2]) - worked) / (time.time() - began)
    scale = min(1.0, max(0.3, options.minutes / 10))  # A short run has its events closer together.
    actors = [
        threading.Thread(target=camera.act, args=(random.Random(number), began + length, scale), daemon=True)
        for number, camera in enumerate(cameras)
    ]
    for actor in actors:
        actor.start()
    runs = [sample_memory(process, began + length * 3 / 5)]
    process.kill()
    process.wait()
    killed, process = time.time(), start(command, output, live)
    down = killed, time.time()
    runs.append(sample_memory(process, began + length))
    for actor in actors:
        actor.join()
    uploads, deadline = {name for camera in cameras for name in camera.uploads}, time.time() + 60
    while not uploads <= {row["source"] for row in read_rows(output)} and time.time() < deadline:
        time.sleep(0.5)
    time.sleep(AIMED_DELAY)
    process.terminate()
    status, rows = process.wait(60), read_rows(output)

    captioned = Counter((row["source"], row.get("start", 0)) for row in rows if "caption" in row)
    wrong = sum(captioned[name, 0] != 1 for name in uploads)
    drops = sum(row.get("event") == "offline" for row in rows)
    print(f"{options.minutes:g} minutes, model {options.model}: {len(rows)} rows")
    print(f"hang-ups: {sum(camera.hang_ups for camera in cameras)}; offline rows: {drops}")
    print(f"the machine's load average: {psutil.getloadavg()[1]:.1f}; over 2, other programs have spoilt the figures")
    checks = judge_alerts(cameras, server.alerts, down)
    peak = max(memory + runs[0] + runs[1])
    # Of each process, from the second quarter of its busy time to the last.
    quarters = [[np.median(part) for part in np.array_split(each, 4)] for each in runs if len(each) >= 4]
    growth = max(each[3] / each[1] for each in quarters)
    return checks | {
        f"each of {len(uploads)} uploads has one row ({wrong} have not)": bool(uploads) and not wrong,
        f"memory stays under {MOST_MEMORY / 1e9:g} GB (at most {peak / 1e9:.2f})": peak < MOST_MEMORY,
        f"memory is flat ({growth - 1:+.1%})": growth < MOST_GROWTH,
        f"still scenes take under {MOST_LOAD:.0%} of a core ({load:.0%})": load < MOST_LOAD,
        "SIGTERM stops it with status 0": status == 0,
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
    parser.add_argument("--when", default="person", help="a rule that is true of the event photo alone")
    parser.add_argument("--weather", default="downpour", help="a preset")
    options = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as folder, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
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
