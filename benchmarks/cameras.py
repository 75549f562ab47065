"""`raincap watch` on eight cameras on loopback, with real walkers, hang-ups and a `kill -9`.

    python benchmarks/cameras.py vtest.avi [--minutes 20] [--mediamtx PATH] [--clips DIR] [--keep DIR]

Four cameras send H.264 through MediaMTX, a real RTSP server that conda-forge has, at 640×480 and ten frames a second.
Two give snapshots, and two upload a photo when someone comes. They show the clips of walkers.py: dry, in rain, or made
infrared. For the first fifth of the run their scenes are empty, and the processor's load is measured. Then each plays
a stretch with visitors and passers-by about once in 75 s, and the live ones hang up now and then. After three fifths,
the process is killed just after an alert, while the receiver is failing and uploads wait. Then it is started again.

The exit status is 1 if a check fails. A run of under ten minutes says little about memory.
"""

import argparse
import io
import json
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, cycle
from pathlib import Path

import av
import numpy as np
import psutil
from walkers import DOUBTFUL, EMPTY, RATE, VISITS, ZONES, Span, make_clip, match

CAMERAS = [
    ("rtsp", "dry", "path"),
    ("rtsp", "downpour", "path"),
    ("rtsp", "infrared", "road"),
    ("rtsp", "downpour", "lawn"),
    ("snapshot", "infrared", "path"),
    ("snapshot", "downpour", "road"),
    ("photos", "dry", "path"),
    ("photos", "downpour", "path"),
]
# Seconds of the clip that begin and end with nobody in the zone, and those at which one walker is on the path.
STRETCHES = {"path": [range(15, 34), range(50, 77)], "road": [range(9, 30), range(70, 79)], "lawn": [range(49, 75)]}
ALONE = [19, 53, 23, 69, 55, 31, 72, 57, 22, 54, 70, 56]
HANG_UP = 2  # seconds
MOST_MEMORY, MOST_GROWTH, MOST_LOAD, MOST_DELAY = 1.2e9, 1.1, 0.25, 1.5


@cache
def jpegs(clip: Path) -> list[bytes]:
    def encoded(frame: av.VideoFrame) -> bytes:
        frame.to_image().save(file := io.BytesIO(), "JPEG", quality=80)
        return file.getvalue()

    with av.open(clip) as container:
        return [encoded(frame) for frame in container.decode(video=0)]


@dataclass
class Camera:
    """It plays its clip from memory, so that it costs little."""

    name: str
    kind: str
    zone: str
    clip: Path
    source: str
    acting: Span = (math.inf, math.inf)
    showing: int | None = EMPTY[0] * RATE  # the frame's number; None while it has hung up
    hang_ups: int = 0
    visits: list[Span] = field(default_factory=list)  # by the wall's clock
    doubtful: list[Span] = field(default_factory=list)
    uploads: list[str] = field(default_factory=list)

    def seconds(self, pauses: Span) -> Iterator[int | None]:
        """The second of the clip that comes next, for ever."""
        rng, empty, stretches = random.Random(self.name), cycle(EMPTY), cycle(STRETCHES[self.zone])
        while time.time() < self.acting[0]:
            yield next(empty)
        pause = rng.uniform(0, pauses[1])
        while time.time() + pause + len(stretch := next(stretches)) < self.acting[1]:
            hangs_up = pause > 10 * HANG_UP and self.kind != "photos" and rng.random() < 0.5
            self.hang_ups += hangs_up
            for second in range(round(pause)):
                yield None if hangs_up and 0 <= second - pause // 3 < HANG_UP else next(empty)
            if self.kind == "photos":
                self.upload()
            else:
                for noted, spans in ((self.visits, VISITS[self.zone]), (self.doubtful, DOUBTFUL[self.zone])):
                    shift = time.time() - stretch[0]
                    noted += [(enters + shift, leaves + shift) for enters, leaves in spans if int(enters) in stretch]
            yield from stretch
            pause = rng.uniform(*pauses)
        yield from empty

    def play(self, pauses: Span) -> None:
        with av.open(self.clip) as clip:
            packets, numbers = [bytes(packet) for packet in clip.demux(video=0) if packet.size], count()
            output, started = None, time.time()
            for second in self.seconds(pauses):
                if output and second is None:
                    output = output.close()
                elif not output and second is not None and self.kind == "rtsp":
                    output = av.open(self.source, "w", format="rtsp", options={"rtsp_transport": "tcp"})
                    stream = output.add_stream_from_template(clip.streams.video[0])
                for step in range(RATE):
                    self.showing, number = second and second * RATE + step, next(numbers)
                    if output:
                        packet = av.Packet(packets[self.showing])
                        packet.stream, packet.time_base = stream, Fraction(1, RATE)
                        packet.pts = packet.dts = number
                        output.mux(packet)
                    time.sleep(max(0.0, started + (number + 1) / RATE - time.time()))

    def upload(self) -> None:
        """In two parts, as over a network. The bytes after its end keep it from being an earlier file's twin."""
        content = jpegs(self.clip)[RATE * ALONE[len(self.uploads) % len(ALONE)]] + bytes(len(self.uploads))
        self.uploads.append(path := f"{self.source}{os.sep}{len(self.uploads):05}.jpg")
        self.visits.append((time.time(), time.time() + 1))
        with Path(path).open("wb", buffering=0) as upload:
            upload.write(content[: len(content) // 2])
            time.sleep(0.1)
            upload.write(content[len(content) // 2 :])


class Handler(BaseHTTPRequestHandler):
    """The snapshot cameras, and the webhook's receiver."""

    def do_POST(self) -> None:
        row = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.failing:
            self.server.refused.append(row)
        else:
            self.server.alerts.setdefault(row["id"], (time.time(), row))
        self.answer(503 if self.server.failing else 200, b"")

    def do_GET(self) -> None:
        camera = self.server.cameras[Path(self.path).stem]
        if (showing := camera.showing) is not None:
            self.answer(200, jpegs(camera.clip)[showing])

    def answer(self, status: int, content: bytes) -> None:
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "image/jpeg")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_: object) -> None:
        pass


def start_rtsp_server(program: str, folder: Path) -> str:
    """On loopback, with every other protocol off."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    settings = {"logLevel": "error", "rtspAddress": "{}:{}".format(*address), "rtspTransports": ["tcp"]}
    settings |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"], False)
    (config := folder / "mediamtx.yml").write_text(json.dumps(settings | {"paths": {"all_others": {}}}))
    server = subprocess.Popen([program, config], cwd=folder)
    while server.poll() is None:
        with suppress(OSError), socket.create_connection(address):
            return "rtsp://{}:{}".format(*address)
        time.sleep(0.1)
    sys.exit("MediaMTX stopped")


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def captioned(rows: list[dict], key: str) -> Counter:
    return Counter(row[key] for row in rows if "caption" in row)


class Service:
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


def judge_alerts(cameras: list[Camera], alerts: list[tuple[float, dict]], down: Span) -> dict[str, bool]:
    """A live camera's visits while the service was down are neither owed nor false. No delay that spans it counts."""
    total, delays = Counter(), []
    for camera in cameras:
        told = [(at, visit) for at, row in alerts if row["camera"] == camera.name for visit in row["visits"]]
        people = [(at, datetime.fromisoformat(v["began"]).timestamp()) for at, v in told if v["kind"] == "person"]
        unseen = [each for each in camera.visits if camera.kind != "photos" and each[1] > down[0] and each[0] < down[1]]
        visits = [each for each in camera.visits if each not in unseen]
        found, false = match([began for _, began in people], visits, camera.doubtful + unseen)
        spans = [(visits[number][0], people[place][0]) for number, place in found.items()]
        delays += (own := [at - entered for entered, at in spans if at < down[0] or entered > down[1]])
        counts = Counter(visits=len(visits), found=len(found), false=len(false) + len(told) - len(people))
        total.update(counts)
        print(f"{camera.name}: {len(found)} of {len(visits)} visits, {counts['false']} false; median delay", end=" ")
        print(f"{statistics.median(own or [math.nan]):.1f} s")
    median = statistics.median(delays or [math.inf])
    print(f"the worst delay: {max(delays, default=math.inf):.1f} s; the restart took {down[1] - down[0]:.0f} s")
    return {
        "90% of visits are alerted ({found} of {visits})".format(**total): total["found"] >= 0.9 * total["visits"] > 0,
        f"at most 1 alert is false to 20 visits ({total['false']})": 20 * total["false"] <= total["visits"],
        f"the median delay from entry to alert is at most {MOST_DELAY:g} s ({median:.2f})": median <= MOST_DELAY,
    }


def judge_memory(services: list[Service]) -> dict[str, bool]:
    peak = max(size for each in services for size in each.memory)
    quarters = [[np.median(part) for part in np.array_split(each.memory, 4)] for each in services]
    for when, sizes in zip(("before", "after"), quarters, strict=True):
        print(f"memory in each quarter {when} the kill:", ", ".join(f"{size / 1e6:.0f}" for size in sizes), "MB")
    growth = max(sizes[3] / sizes[1] for sizes in quarters)
    return {
        f"memory stays under {MOST_MEMORY / 1e9:g} GB (at most {peak / 1e9:.2f})": peak < MOST_MEMORY,
        f"memory is flat from the second quarter to the last ({growth - 1:+.1%})": growth < MOST_GROWTH,
    }


def set_up(options: argparse.Namespace, folder: Path, server: ThreadingHTTPServer) -> list[Camera]:
    """Start the cameras, and write cameras.toml."""
    web, rtsp, cameras = f"http://127.0.0.1:{server.server_port}", start_rtsp_server(options.mediamtx, folder), []
    lines = ["when = ['person', 'vehicle', 'animal']", "cooldown = 0", f"webhook = '{web}'", "output = 'rows.jsonl'"]
    for kind, weather, zone in CAMERAS:
        name, clip = f"{kind}-{weather}-{zone}", make_clip(options.video, weather, options.clips or folder)
        source = {"rtsp": f"{rtsp}/{name}", "snapshot": f"{web}/{name}.jpg", "photos": str(folder / name)}[kind]
        if kind != "rtsp":
            jpegs(clip)
        if kind == "photos":
            Path(source).mkdir()
        cameras.append(Camera(name, kind, zone, clip, source))
        lines += [f"[cameras.{name}]", f"source = '{source}'", f"zones.{zone} = {ZONES[zone]}"]
    (folder / "cameras.toml").write_text("\n".join(lines))
    server.cameras, server.alerts, server.refused, server.failing = {each.name: each for each in cameras}, {}, [], False
    for camera in cameras:
        threading.Thread(target=camera.play, args=[options.pause], daemon=True).start()
    return cameras


def run(options: argparse.Namespace, folder: Path, server: ThreadingHTTPServer) -> dict[str, bool]:
    cameras, output = set_up(options, folder, server), folder / "rows.jsonl"
    command = [sys.executable, "-m", "raincap", "watch", "--config", folder / "cameras.toml", "--model", options.model]
    live = {camera.name for camera in cameras if camera.kind != "photos"}
    first = Service(command, output, live)
    began, length, worked = time.time(), 60 * options.minutes, first.worked()
    first.wait(began + length / 5)
    load = (first.worked() - worked) / (time.time() - began)

    for camera in cameras:
        camera.acting = time.time(), began + length
    first.wait(began + length * 3 / 5)
    server.failing, failed = True, time.time()
    first.wait(began + length * 4 / 5, lambda: bool(server.refused))
    first.process.kill()
    first.process.wait()
    server.failing = False
    for camera in (
        each for each in cameras if each.kind == "photos" and time.time() > max(each.visits or [[0]])[0] + 15
    ):
        camera.upload()
    second = Service(command, output, live)
    down = failed, time.time()
    second.wait(began + length + 10)
    uploads = {name for camera in cameras for name in camera.uploads}
    second.wait(time.time() + 300, lambda: uploads <= captioned(read_rows(output), "source").keys())
    second.process.terminate()
    status, rows = second.process.wait(60), read_rows(output)

    counts = captioned(rows, "source")
    lost, repeated = sum(counts[name] == 0 for name in uploads), sum(counts[name] > 1 for name in uploads)
    raised = {row["id"] for row in rows + server.refused if "alerts" in row}
    drops = sum(row.get("event") == "offline" for row in rows)
    print(f"{len(cameras)} cameras, {options.minutes:g} minutes, model {options.model}: {len(rows)} rows")
    print(f"hang-ups: {sum(camera.hang_ups for camera in cameras)}; offline rows: {drops}")
    print(f"the machine's load average: {psutil.getloadavg()[2]:.1f}; over 2, other programs have spoilt the figures")
    return {
        f"each of {len(uploads)} uploads has one row ({lost} lost, {repeated} repeated)": not lost and not repeated,
        f"each of {len(raised)} alerts arrives ({len(raised - {*server.alerts})} lost)": raised <= {*server.alerts},
        **judge_alerts(cameras, [*server.alerts.values()], down),
        **judge_memory([first, second]),
        f"still scenes take under {MOST_LOAD:.0%} of a core ({load:.1%})": load < MOST_LOAD,
        f"SIGTERM stops it with status 0 ({status})": status == 0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--mediamtx", default="mediamtx", metavar="PATH", help="the program")
    parser.add_argument("--model", default="default")
    parser.add_argument(
        "--pause", type=float, nargs=2, default=(20, 90), help="least and most seconds between stretches"
    )
    parser.add_argument("--clips", type=Path, help="keep the clips in this folder, and use those that are there")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the rows and uploads")
    options = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    if options.keep:
        options.keep.mkdir(parents=True)
    scratch = nullcontext(options.keep.resolve()) if options.keep else tempfile.TemporaryDirectory()
    with scratch as folder, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            checks = run(options, Path(folder), server)
            for check, passed in checks.items():
                print("pass" if passed else "FAIL", check)
        finally:
            threading.excepthook = lambda _: None  # The cameras lose their server.
            for child in psutil.Process().children():
                child.kill()
            server.shutdown()
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
