"""`raincap serve` under load on loopback, against `raincap caption` on the same photos.

    python benchmarks/server.py FOLDER [--photos 64] [--requests 500] [--bad-share 0.1]

The command runs first, then the server. Neither is timed until its model is warm. Good requests go in turn to
/caption and to /v1/chat/completions, whole and streamed. The exit status is 1 if a check fails.
"""

import argparse
import base64
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import httpx
import psutil

from raincap.media.paths import find_images
from raincap.model.choices import SPEEDS

RAINCAP = [sys.executable, "-m", "raincap"]
BATCH = 16
LEAST_RATIO, MOST_GROWTH = 0.8, 1.1
GOOD = ("upload", "chat", "stream")
BAD = {"not an image": 400, "cut off": 400, "empty": 400, "bad base64": 400, "bad JSON": 400, "too large": 413}


@dataclass(frozen=True)
class Outcome:
    kind: str
    photo: int
    status: int | None  # None if there was no answer
    caption: str | None
    visibility: float | None
    seconds: float
    ended: float
    memory: int  # the server's resident bytes


def run_command(photos: list[Path], options: list[str]) -> tuple[list[dict], float]:
    """A row for each photo, and photos a second. One more batch goes first, and its last row starts the clock."""
    with tempfile.TemporaryDirectory() as folder:
        for number, photo in enumerate([*islice(cycle(photos), BATCH), *photos]):
            shutil.copyfile(photo, Path(folder) / f"{number:06}{photo.suffix}")
        command = [*RAINCAP, "caption", folder, "--format", "jsonl", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            rows = [(time.perf_counter(), json.loads(line)) for line in process.stdout]
    if process.returncode:
        sys.exit("the command failed; every photo must be readable")
    return [row for _, row in rows[BATCH:]], len(photos) / (rows[-1][0] - rows[BATCH - 1][0])


@contextmanager
def serving(options: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    command = [*RAINCAP, "serve", "--port", "0", *options]
    environment = {name: value for name, value in os.environ.items() if name != "RAINCAP_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        relay = threading.Thread(target=sys.stderr.writelines, args=[process.stderr])
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if ready := re.search(r"ready at (\S+)", line):
                    break
            else:
                sys.exit("the server did not start")
            relay.start()
            yield ready[1], psutil.Process(process.pid)
        finally:
            process.terminate()
            if relay.is_alive():
                relay.join()


def send(http: httpx.Client, kind: str, photo: bytes, limit: int) -> httpx.Response:
    uploads = {"upload": photo, "not an image": b"rain" * 999, "cut off": photo[: len(photo) // 2], "empty": b""}
    if kind in uploads:
        return http.post("/caption", files={"file": uploads[kind]})
    if kind == "too large":
        return http.post("/caption", content=bytes(limit + 1))
    if kind == "bad JSON":
        return http.post("/v1/chat/completions", content=b'{"messages', headers={"Content-Type": "application/json"})
    url = "data:image/jpeg;base64," + ("@" if kind == "bad base64" else base64.b64encode(photo).decode())
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return http.post("/v1/chat/completions", json={"messages": [message], "stream": kind == "stream"})


def read(kind: str, response: httpx.Response) -> tuple[str | None, float | None]:
    """The caption, and the visibility where the route gives it."""
    if kind in BAD or not response.is_success:
        return None, None
    if kind == "upload":
        return response.json()["caption"], response.json()["visibility"]
    if kind == "chat":
        return response.json()["choices"][0]["message"]["content"], None
    chunks = map(json.loads, re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE))
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks), None


def run_server(
    photos: list[Path], options: list[str], plan: list[tuple[str, int]], clients: int
) -> tuple[list[Outcome], float]:
    """The outcomes in the order that they ended, and the seconds for all."""
    contents = [photo.read_bytes() for photo in photos]
    megabytes = 2 * max(map(len, contents)) // 10**6 + 1
    with (
        serving([*options, "--max-body", str(megabytes)]) as (url, process),
        httpx.Client(base_url=url, trust_env=False, timeout=600) as http,
        ThreadPoolExecutor(clients) as pool,
    ):

        def ask(step: tuple[str, int]) -> Outcome:
            (kind, number), asked = step, time.perf_counter()
            try:
                response = send(http, kind, contents[number], megabytes * 10**6)
                answer = response.status_code, *read(kind, response)
            except httpx.TransportError:
                answer = None, None, None
            now = time.perf_counter()
            return Outcome(kind, number, *answer, now - asked, now, process.memory_info().rss)

        started = time.perf_counter()
        outcomes = sorted(pool.map(ask, plan), key=lambda outcome: outcome.ended)
    return outcomes, outcomes[-1].ended - started


def judge(outcomes: list[Outcome], seconds: float, rows: list[dict], command_rate: float) -> dict[str, bool]:
    good = [each for each in outcomes if each.caption is not None]
    answered = sum(each.status == BAD.get(each.kind, 200) for each in outcomes)
    captions = {row["caption"] for row in rows}
    differing = [each for each in good if each.caption != rows[each.photo]["caption"]]
    # Rounding in another batch may tip a near tie between words, but visibility is estimated a photo at a time.
    strays = sum(
        (each in differing and each.caption in captions)
        or (each.kind == "upload" and each.visibility != rows[each.photo]["visibility"])
        for each in good
    )
    count, rate = len(outcomes), len(good) / seconds
    peaks = [max(each.memory for each in outcomes[count * n // 4 : count * (n + 1) // 4]) / 1e6 for n in range(4)]
    waits = sorted(each.seconds for each in good) or [0]
    print(f"{count} requests, {sum(each.kind in BAD for each in outcomes)} of them bad, over {len(rows)} photos")
    print(f"a caption took {waits[len(waits) // 2]:.2f} s at the median and {waits[-1]:.2f} s at most")
    print(f"{len(good) - len(differing)} of {len(good)} captions are the command's, word for word")
    memory = ", ".join(f"{peak:.0f}" for peak in peaks)
    speed = f"{rate:.2f} photos a second against the command's {command_rate:.2f}: {rate / command_rate:.0%}"
    return {
        f"{answered} of {count} answered with the right status": answered == count,
        f"{strays} answers belong to another photo ({len(captions)} different captions)": strays == 0,
        f"most memory in each quarter of the run: {memory} MB": peaks[3] <= MOST_GROWTH * max(peaks[:2]),
        speed: rate >= LEAST_RATIO * command_rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=64, help="how many of the folder's photos to use")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--bad-share", type=float, default=0.1, help="the share of requests that are bad")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--model", default="default")
    parser.add_argument("--speed", default="balanced", choices=SPEEDS)
    arguments = parser.parse_args()
    if arguments.requests < 4 or min(arguments.photos, arguments.clients) < 1 or not 0 <= arguments.bad_share < 1:
        parser.error("it takes 4 requests, a photo, a client, and a --bad-share from 0 to below 1")
    photos = list(islice(find_images([arguments.folder]), arguments.photos))
    options = ["--model", arguments.model, "--speed", arguments.speed, "--batch-size", str(BATCH)]

    bad = round(arguments.bad_share * arguments.requests)
    plan = [(kind, 0) for kind in islice(cycle(BAD), bad)]
    plan += islice(zip(cycle(GOOD), cycle(range(len(photos)))), arguments.requests - bad)
    random.Random(0).shuffle(plan)

    rows, command_rate = run_command(photos, options)
    checks = judge(*run_server(photos, options, plan, arguments.clients), rows, command_rate)
    for line, passed in checks.items():
        print("ok    " if passed else "FAILED", line)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
