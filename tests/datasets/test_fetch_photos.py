"""scripts/fetch_photos.py, against a server of the test's own."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from conftest import draw_scene
from PIL import Image

from raincap.datasets.captions import read_captions

ROOT = Path(__file__).parents[2]


def test_photos_are_checked_shrunk_and_laid_out_and_a_bad_one_costs_only_itself(tmp_path):
    (site := tmp_path / "site").mkdir()
    draw_scene(0, (128, 96))[0].save(site / "a b.png")
    (site / "page.html").write_text("Moved.")
    digest = hashlib.sha256((site / "a b.png").read_bytes()).hexdigest()
    photos = {
        "weather/train/good.jpg": ("a%20b.png", digest),
        "coco/train/unlisted.jpg": ("a%20b.png", None),
        "changed.jpg": ("a%20b.png", "0" * 64),
        "gone.jpg": ("gone.png", digest),
        "text.jpg": ("page.html", None),
        "../outside.jpg": ("a%20b.png", digest),
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [
            {"file_name": name, "url": f"http://127.0.0.1:{server.server_port}/{path}", "sha256": sha256}
            for name, (path, sha256) in photos.items()
        ]
        lines = [json.dumps(row | {"size": [64, 48], "format_version": 1}) for row in rows]
        (tmp_path / "list").write_text("\n".join(lines))

        def fetch():
            command = [sys.executable, ROOT / "scripts/fetch_photos.py", tmp_path / "data", "--list", tmp_path / "list"]
            return subprocess.run(command, capture_output=True, text=True, env={**os.environ, "no_proxy": "*"})

        first = fetch()
        (site / "a b.png").rename(site / "gone.png")
        second = fetch()
        server.shutdown()
    assert first.returncode == 1 and "2 of 6 photos" in first.stderr
    assert [line.split(":")[0] for line in first.stderr.splitlines()[:-1]] == list(photos)[2:]
    assert "3 of 6 photos" in second.stderr  # The first two are kept, though the server has them no more.
    files = {file.relative_to(tmp_path / "data").as_posix() for file in tmp_path.rglob("*.jpg")}
    assert files == {"weather/train/good.jpg", "coco/train/unlisted.jpg", "gone.jpg"}
    expected = np.asarray(Image.open(site / "gone.png").reduce(2), float)
    assert np.abs(np.asarray(Image.open(tmp_path / "data/weather/train/good.jpg")) - expected).mean() < 5


def test_the_list_has_every_photo_that_the_packaged_recipe_trains_on():
    listed = {
        Path(json.loads(line)["file_name"]).name for line in (ROOT / "data/photos.jsonl").read_text().splitlines()
    }
    for file in ("labels.jsonl", "style-captions.json"):
        assert {item.path.name for item in read_captions(ROOT / "data" / file) if item.split != "test"} <= listed
