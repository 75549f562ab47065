"""cameras.toml, the flags over it, and the files that run it as a service."""

import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from clips import BLUE
from conftest import run_in_process
from fake_model import Lookout
from watchers import read_rows, upload

import raincap
from raincap.cameras.config import gather, slug
from raincap.model.request import Request

ROOT = Path(__file__).parents[2]
CONFIG = """every = 5
cooldown = 10
when = "flood"
output = "rows.jsonl"
speed = "fast"

[cameras."Tür"]
source = "uploads"
when = [{ if = "Is it blue?", name = "blue", above = 0.7, cooldown = 600 }]

[cameras.road]
source = "not mounted yet"
every = 2
when = { if = "Flood", above = 0.95 }
"""


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_camera_s_own_settings_come_first_then_the_flags_then_the_file(saved, tmp_path):
    (config := tmp_path / "cameras.toml").write_bytes(saved(CONFIG))
    door, road = gather([], {"every": 3, "when": ["night"]}, config).cameras.values()
    assert (door.source, door.every, road.every) == (str(tmp_path / "uploads"), 3, 2)
    rules = [(rule.name, rule.above, rule.cooldown) for rule in door.rules + road.rules]
    assert rules[:3] == [("flood", 0.5, 10), ("night", 0.5, 10), ("blue", 0.7, 600)]
    assert rules[3:] == [("flood", 0.95, 10), ("night", 0.5, 10)]


@pytest.mark.parametrize("flags, speed", [([], "fast"), (["--speed", "balanced"], "balanced")])
def test_the_command_runs_a_file(flags, speed, tmp_path, monkeypatch):
    loaded = {}
    monkeypatch.setitem(vars(raincap), "load", lambda model, **options: loaded.update(options) or Lookout())
    (config := tmp_path / "cameras.toml").write_text(CONFIG, encoding="utf-8")
    upload(tmp_path / "uploads", "a.jpg", BLUE)
    assert run_in_process("watch", "--config", config, "--count", 1, *flags) == 0
    rows = {row["camera"]: row for row in read_rows(tmp_path / "rows.jsonl")}
    assert (rows["road"]["event"], rows["Tür"]["alerts"], loaded["speed"]) == ("offline", ["flood", "blue"], speed)
    assert rows["Tür"]["answers"] == {"Is it blue?": {"answer": "Yes.", "probability": 0.8}}


@pytest.mark.parametrize(
    "line, flags, engine",
    [("", [], "auto"), ("engine = 'torch'", [], "torch"), ("engine = 'torch'", ["--engine", "onnx"], "onnx")],
)
def test_the_engine_and_the_prompts_reach_the_model(line, flags, engine, tmp_path, monkeypatch):
    loaded, model = {}, Lookout()
    monkeypatch.setitem(vars(raincap), "load", lambda _, **options: loaded.update(options) or model)
    (config := tmp_path / "cameras.toml").write_text(
        f"{line}\ndetail = true\nquestions = 'Who?'\ncameras.gate.source = 'gate'"
    )
    upload(tmp_path / "gate", "a.jpg", BLUE)
    assert run_in_process("watch", "--config", config, "--count", 1, *flags) == 0
    assert (loaded["engine"], model.prompts) == (engine, [Request(None, detail=True), "Who?"])


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "no cameras"),
        ("[cameras.a]\nevery = 1", "cameras.a.source: Field required"),
        ('[cameras.a]\nsource = "a"\nevry = 1', "cameras.a.evry: no such setting"),
        ('[cameras.a]\nsource = "a"\nevery = nan', "cameras.a.every: .*finite"),
        ('[cameras.a]\nsource = "a"\nzones = [[0, 0, 640, 480]]', "cameras.a.zones: a zone is"),
        ('[cameras.a]\nsource = "a"\nwhen = "flod"', "cameras.a.when: 'flod' is neither"),
        ('when = "What is at the gate?"', "yes-or-no question"),
        ('when = { if = "flood", above = 0.5, below = 0.6 }', "must not be over"),
        ('[[cameras]]\nsource = "rtsp://me:s3cret@127.0.0.1/"', "cameras: .*dictionary"),
        ('[cameras.a]\nsource = ["rtsp://me:s3cret@127.0.0.1/"]', "cameras.a.source: .*string"),
        ('[cameras.a]\nsource = "me:s3cret@127.0.0.1/"', "cameras.a.source: no such folder"),
        ('[cameras.a]\nsource = "rtps://me:s3cret@127.0.0.1/"', "cameras.a.source: .*must begin with"),
        ("[cameras.a]\nsource = rtsp://me:s3cret@127.0.0.1/", "not valid TOML.*line 2"),
        ('webhook = "127.0.0.1/s3cret"', "webhook: .*must begin with"),
        ('webhook = "http://me:1/s3cret@127.0.0.1/"', "%2F"),
        ('mqtt = "mqtt://me:s3cret#@127.0.0.1/"', "mqtt: bad host or port"),
        pytest.param("#" * 1_000_001, "over 1,000,000 bytes", id="long"),
        ("\udcff", "not UTF-8"),
        (r'cameras.a.source = "D:\ftp\road"', "cameras.a.source: .*single quotes"),
        (r'cameras.a.source = "C:\Users\sam"', "line 1.*single quotes"),
        (r'save = "D:\data"', "line 1.*single quotes"),
        (r'output = "D:\rows.jsonl"', "output: .*single quotes"),
        ('cameras.a.source = "192.0.2.10:554/stream"', "must begin with rtsp://"),
        ('cameras.a.source = "gate.local/live"', "must begin with rtsp://"),
        ('cameras.a.source = "rtsp:/192.0.2.10/live"', "must begin with rtsp://"),
        ('cameras.a = { source = "a", when = { if = "person", in = "drive" } }', "when: .*no zone 'drive'"),
        ('cameras.a = { source = "a", when = { if = "person", zone = "drive" } }', "did you mean `in`"),
        ('cameras.a = { source = "a", when = "gate is open" }', "when: .*states.gate"),
        ('cameras.a = { source = "a", zones.drive = [[0, 0], [1, 1], [0.5, 0.5]] }', "zones: a zone is"),
        ('cameras.a = { source = "a", ignore = [[0, 0, 1, 1]] }', "cameras.a: the ignored zones"),
        ('when = { if = "fog", in = "drive" }', "`in` is for"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_no_password(text, cause, tmp_path):
    (config := tmp_path / "cameras.toml").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(raincap.UsageError, match=f"cameras.toml: .*{cause}") as raised:
        gather([], {}, config)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "form",
    ["me:{password}@cam/{token}", "cam/live?pwd={password}&id={token}", "cam/user=me_password={password}_id={token}"],
)
def test_cameras_that_differ_only_in_a_secret_keep_their_names_in_any_order_and_with_a_new_password(form):
    def names(tokens, password):
        return list(gather(["rtsp://" + form.format(token=each, password=password) for each in tokens], {}).cameras)

    tokens = ["5nPr7RCmueGTKMP7", "7PMKTGeumCR7rPn5"]
    first = names(tokens, "s3cret")
    assert len(first) == 2 and first == names(tokens[::-1], "an_other")[::-1]
    assert not any(secret[:4] in name for secret in (*tokens, "s3cret") for name in first)


def test_every_mistake_is_told_at_once_and_only_once(tmp_path):
    (config := tmp_path / "cameras.toml").write_text(r"""
        cooldown = -1
        [cameras.road]
        source = "D:\ftp\road"
        zone = [0, 0, 1, 1]
        every = 0
        [cameras.gate]
        source = "192.0.2.10/stream2"
        when = ["flod", { if = "person", in = "drive" }]
        mqtt = "mqtt://me:s3cret@127.0.0.1"
        """)
    with pytest.raises(raincap.UsageError) as raised:
        gather([], {}, config)
    told = sorted(line.removeprefix(f"{config}: ") for line in str(raised.value).splitlines())
    wanted = [
        "cameras.gate.mqtt: .*top of the file",
        "cameras.gate.source: .*rtsp://",
        "cameras.gate.when: 'flod'",
        "cameras.gate.when: .*no zone 'drive'",
        "cameras.road.every: ",
        "cameras.road.source: .*single quotes",
        "cameras.road.zone: .*did you mean `zones`",
        "cooldown: ",
    ]
    assert all(re.match(*pair) for pair in zip(wanted, told, strict=True)), told


def test_slugs_suit_a_topic_and_tell_names_apart():
    rng = random.Random(0)
    names = {"".join(rng.choices("aA_- /+#é門.", k=rng.randrange(1, 5))) for _ in range(2000)}
    assert len({slug(name) for name in names}) == len(names) and slug("gate_2") == "gate_2"
    assert all(re.fullmatch(r"[a-z0-9_-]+", slug(name)) for name in names)


def test_the_example_and_the_manual_s_files_are_valid(tmp_path):
    manual = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/cameras.md").read_text(encoding="utf-8"), re.DOTALL)
    assert manual
    for text in [(ROOT / "deploy/cameras.toml").read_text(), *manual]:
        (config := tmp_path / "cameras.toml").write_text(text)
        assert any(camera.rules for camera in gather([], {}, config).cameras.values())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    unit = (ROOT / "deploy/raincap.service").read_text().replace("/opt/raincap/bin/raincap", sys.executable)
    (tmp_path / "raincap.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / "raincap.service"], capture_output=True, text=True)
    assert done.returncode == 0 and "raincap.service" not in done.stdout + done.stderr


def test_the_commands_of_the_unit_and_the_image_run(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(raincap), "load", lambda *_, **__: Lookout())
    unit, image = ((ROOT / "deploy" / name).read_text() for name in ("raincap.service", "Dockerfile"))
    volumes = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["raincap"]["volumes"]
    in_image = json.loads(re.search(r"^CMD (.*)", image, re.MULTILINE)[1])
    assert in_image[in_image.index("--config") + 1] in [volume.split(":")[1] for volume in volumes]
    upload(tmp_path / "gate", "a.jpg", BLUE)
    for command in (shlex.split(re.search(r"ExecStart=\S+ (.*)", unit)[1]), in_image):
        moved = [tmp_path / word[1:] if word.startswith("/") else word for word in command]
        config, output = (moved[moved.index(flag) + 1] for flag in ("--config", "--output"))
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(f"when = 'flood'\n[cameras.gate]\nsource = '{tmp_path / 'gate'}'")
        assert run_in_process(*moved, "--count", 1) == 0
        assert Path(read_rows(output)[0]["frame"]).is_file()
