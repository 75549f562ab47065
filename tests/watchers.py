"""For the tests of `raincap watch`: a running service, and a webhook's receiver."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from clips import jpeg
from conftest import COLOURS
from fake_model import Lookout

from raincap.cameras.config import gather
from raincap.cameras.delivery import Delivery
from raincap.cameras.loop import Watcher
from raincap.cameras.reports import Report
from raincap.cameras.sources.samples import Sample
from raincap.cameras.visits import Visit


def upload(folder, name, colour, second=None):
    """Whole at once, and with the time of change `second`. Under another name it is another file, byte for byte."""
    folder.mkdir(exist_ok=True)
    (folder / ".part").write_bytes(jpeg(colour) + os.fsencode(name))
    if second is not None:
        os.utime(folder / ".part", (second, second))
    (folder / ".part").replace(folder / name)


def report(second, camera="gate", *, visit=None, zone=None, began=None, ended=False, colour="red", upload=False, **row):
    """One of the loop's reports, made up. `visit` is its kind, and `row` has more fields of the row."""
    time, began = (datetime.fromtimestamp(each).astimezone() for each in (second, began or second))
    frame, stamp = np.full((360, 640, 3), COLOURS[colour], np.uint8), time.isoformat()
    sample = None if "event" in row else Sample("", [frame], time, upload=upload)
    times = began.isoformat(), stamp if ended else None
    seen = visit and Visit(f"{camera} {began}", visit, visit, zone, [0, 0, 1, 1], *times)
    return Report({"time": stamp, "camera": camera, **row}, True, {}, None, sample, visit=seen)


def read_rows(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def captions(rows, camera=None):
    return [row["caption"] for row in list(rows) if "caption" in row and camera in (None, row["camera"])]


@contextmanager
def watching(*sources, model=None, config=None, **flags):
    """Yields the list that the rows arrive in, unless they go to a file."""
    rows, errors = [], []
    settings = gather([str(source) for source in sources], {"every": 0.01, **flags}, config)

    def run():
        try:
            for report in watcher.reports(model or Lookout()):
                delivery.publish(report)
        except Exception as error:
            errors.append(error)

    with (
        closing(Delivery(settings, lambda line: rows.append(json.loads(line)))) as delivery,
        closing(Watcher(settings.cameras, delivery.recall)) as watcher,
    ):
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield rows
        finally:
            watcher.stop()
            thread.join()
            assert not errors


@contextmanager
def process(*arguments, model="Lookout"):
    """The real command in a process of its own, with that class of `fake_model` for its model."""
    program = f"import raincap.cli, fake_model; raincap.load = fake_model.{model}().load; raincap.cli.main()"
    command = [sys.executable, "-c", program, "watch", *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.PIPE, text=True) as running:
        try:
            yield running
        finally:
            running.kill()


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        row = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append(row)
        self.server.last = self.path, self.headers
        if (status := self.server.answer(row)) is not None:
            self.send_response(status)
            self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiver(answer=lambda row: 200, *, listening=True):
    """One that is not listening refuses connections until its `start()`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Receiver, bind_and_activate=False) as server:
        server.server_bind()
        server.posts, server.answer, server.host = [], answer, f"127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        server.start = lambda: (server.server_activate(), thread.start())
        if listening:
            server.start()
        try:
            yield server
        finally:
            if thread.is_alive():
                server.shutdown()
