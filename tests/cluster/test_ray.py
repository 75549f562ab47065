"""`--ray` on one local Ray with two workers. The truth is what one process writes."""

import ipaddress
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from conftest import run_in_process

from raincap.cluster.session import connected

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")

ON_RAY = ("--ray", "local", "--workers", 2)


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.cpu_count", lambda: 2)  # Ray starts a process for each core.
        with connected("local", 2) as ray:
            patch.undo()
            yield ray


@pytest.mark.parametrize("allowed, workers, cores", [(3, None, 3), (2, 5, 5)])
def test_a_local_ray_keeps_to_the_cores_that_it_may_use(allowed, workers, cores, monkeypatch):
    asked = {}
    monkeypatch.setattr("raincap.cluster.session.count_cores", lambda: allowed)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda _, **options: asked.update(options))
    monkeypatch.setattr("ray.shutdown", lambda: None)
    with connected("local", workers):
        assert asked["num_cpus"] == cores


@pytest.fixture
def photos(ray, scenes, tmp_path, monkeypatch):
    """Seven photos and an empty file, in a folder that is not the workers' own."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for number in range(7):
        shutil.copy(scenes / "images" / f"{number:02}.png", "in")
    Path("in/03b.png").write_bytes(b"")


def test_captions_equal_those_of_one_process(photos, tiny_model, capfd):
    Path("model").symlink_to(tiny_model)
    command = ("caption", "in", "--model", "model", "--batch-size", 2, "--format", "jsonl")
    capfd.readouterr()
    assert run_in_process(*command) == 1
    alone = capfd.readouterr().out
    assert run_in_process(*command, *ON_RAY) == 1
    assert capfd.readouterr().out == alone
    rows = [json.loads(line) for line in alone.splitlines()]
    assert rows.pop(4) == {"path": "in/03b.png", "error": "in/03b.png: the file is empty"}
    assert len({(row["caption"], row["confidence"]) for row in rows}) > 1


def test_a_data_set_equals_that_of_one_process(photos):
    assert run_in_process("synth", "in", "--layers", "--output", "alone") == 1
    assert run_in_process("synth", "in", "--layers", "--output", "shared", *ON_RAY) == 1
    alone, shared = (
        {path.relative_to(top): path.read_bytes() for path in Path(top).rglob("*") if path.is_file()}
        for top in ("alone", "shared")
    )
    assert len(alone) > 7 * 6
    assert shared == alone


@pytest.mark.parametrize("command", ["caption", "synth"])
def test_workers_that_cannot_fit_are_refused(photos, capsys, command):
    assert run_in_process(command, "in", "--ray", "local", "--workers", 99, "--output", "out") == 2
    assert "for 2 workers, not 99" in capsys.readouterr().err
    assert not Path("out").exists()


def test_ray_stays_on_loopback_with_no_dashboard_and_no_reports(ray):
    addresses, commands, reporting = set(), [], set()
    for process in psutil.Process().children(recursive=True):
        try:
            commands += process.cmdline()
            if process.name() in ("raylet", "gcs_server"):
                reporting.add(process.environ().get("RAY_USAGE_STATS_ENABLED"))
            addresses |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
        except (psutil.NoSuchProcess, psutil.AccessDenied):  # It ended meanwhile.
            continue
    assert {ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses} == {True}
    assert reporting == {"0"}
    assert not [word for word in commands if word.endswith("dashboard.py")]
