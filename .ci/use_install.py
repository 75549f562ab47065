"""Uses each command of raincap[video,serve] once, or only the steps named. Run it with that install's Python."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from PIL import Image

PHOTO = Path(__file__).parents[1] / "examples/rain.png"
RAINCAP = Path(sys.executable).with_name("raincap")
MOST_MEGABYTES = 500


def raincap(*arguments: object, status: int = 0) -> str:
    """What the command prints: its results, or if it is to fail, its message."""
    done = subprocess.run([RAINCAP, *map(str, arguments)], capture_output=True, text=True, timeout=900)
    assert done.returncode == status and "Traceback" not in done.stderr, f"{arguments}\n{done.stderr}"
    return done.stderr if status else done.stdout


def check_caption(origin: str, caption: str) -> None:
    print(f"{origin}: {caption}")
    assert re.search(r"\bcup\b|\bcoffee\b", caption)


def check_install() -> None:
    assert not [name for name in ("torch", "transformers", "cv2") if find_spec(name)]
    megabytes = sum(path.lstat().st_blocks for path in Path(sys.prefix).rglob("*")) * 512 / 1e6
    print(f"{raincap('--version').strip()} on Python {sys.version.split()[0]} takes {megabytes:.0f} MB")
    assert megabytes <= MOST_MEGABYTES


def caption_and_score() -> None:
    shutil.copy(PHOTO, "rain.png")
    raincap("caption", "rain.png", "--format", "jsonl", "--output", "rows.jsonl")
    row = json.loads(Path("rows.jsonl").read_text())
    check_caption("photo", row["caption"])
    Path("references.csv").write_text(f'path,caption\nrain.png,"{row["caption"]}"\n')
    scores = json.loads(raincap("score", "rows.jsonl", "--references", "references.csv", "--format", "json"))
    assert scores["ROUGE_L"] == 1


def caption_a_clip() -> None:
    import av

    frame = av.VideoFrame.from_image(Image.open(PHOTO).resize((480, 320)))
    with av.open("rain.mp4", "w") as clip:
        stream = clip.add_stream("libx264", 10, width=480, height=320)
        for frame.pts in range(10):
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())
    check_caption("clip", json.loads(raincap("caption", "rain.mp4", "--format", "jsonl"))["caption"])


def derain() -> None:
    size = (1200, 800)  # Large enough to be restored at a smaller size, and enlarged.
    Image.open(PHOTO).resize(size).save("large.png")
    raincap("derain", "large.png", "--output", "restored")
    before, after = (np.asarray(Image.open(name)) for name in ("large.png", "restored/large.png"))
    print(f"derain: the contrast goes from {before.std():.0f} to {after.std():.0f} grey levels")
    assert after.shape == before.shape and after.std() > 1.5 * before.std()


def watch() -> None:
    Path("camera").mkdir()
    shutil.copy(PHOTO, "camera")
    check_caption("watch", json.loads(raincap("watch", "camera", "--count", 1, "--format", "jsonl"))["caption"])


def serve() -> None:
    with subprocess.Popen([RAINCAP, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if ready := re.search(r"ready at (http://127\.0\.0\.1:\d+)", line):
                    break
            assert ready, line
            with urlopen(f"{ready[1]}/caption", PHOTO.read_bytes(), timeout=300) as answer:
                check_caption("serve", json.load(answer)["caption"])
        finally:
            server.terminate()
            server.communicate()
    assert server.returncode == 0


def ask_for_more() -> None:
    for command, extra in {
        "train restorer smoke --images camera --output more": "train",
        "reproduce smoke --data camera --output more": "train",
        "adapt default --images camera --output more": "train",
        "evaluate references.csv": "torch",
        "export --output more": "export",
        "synth camera --output more": "rain",
        "caption rain.png --engine torch": "torch",
    }.items():
        assert f'"raincap[{extra}]"' in raincap(*command.split(), status=1), command
    assert not Path("more").exists()


def follow_the_advice() -> None:
    """It must add the extra, and leave this raincap where it is."""
    (origin,) = Path(sys.prefix).glob("lib/*/site-packages/raincap-*.dist-info/direct_url.json")
    before = origin.read_text()
    advice = raincap("watch", ".", "--mqtt", "mqtt://127.0.0.1:1", status=1).partition("Run: ")[2]
    subprocess.run([*shlex.split(advice), "--quiet"], check=True, timeout=300)
    subprocess.run([sys.executable, "-c", "import paho.mqtt.client"], check=True)
    assert origin.read_text() == before
    print(f"followed: {advice.strip()}")


STEPS = (check_install, caption_and_score, caption_a_clip, derain, watch, serve, ask_for_more, follow_the_advice)
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for step in STEPS:
        if step.__name__ in sys.argv[1:] or not sys.argv[1:]:
            step()
