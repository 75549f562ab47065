"""What the plain install says when it lacks an extra. `.ci/wheel` makes a real one, and follows the advice."""

import subprocess
import sys

import pytest
from conftest import draw_scene, run_in_process

import raincap
from raincap.errors import import_extra

WITHOUT_THE_LARGE_MODULES = """
import sys

class Plain:
    def find_spec(name, *_):
        if name in ("torch", "transformers", "cv2", "accelerate", "onnxscript"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Plain)
from raincap.cli import main
main()
"""


@pytest.mark.parametrize(
    "command, extra",
    [
        ("synth photos --output more", "rain"),
        ("caption photos --engine torch --device cpu", "torch"),
        ("train restorer smoke --images photos --output more", "train"),
        ("export --output more", "export"),
    ],
)
def test_a_command_names_the_one_extra_that_it_needs(tmp_path, command, extra):
    (tmp_path / "photos").mkdir()
    draw_scene(0)[0].save(tmp_path / "photos/a.png")
    arguments = [sys.executable, "-c", WITHOUT_THE_LARGE_MODULES, *command.split()]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.endswith(f' "raincap[{extra}]"\n')
    assert not (tmp_path / "more").exists()


@pytest.mark.parametrize(
    "python, has_pip, advice",
    [
        ("/opt/raincap/bin/python", True, '/opt/raincap/bin/python -m pip install "raincap[video]"'),
        ("/my tools/python", False, 'uv pip install --python "/my tools/python" "raincap[video]"'),
    ],
)
def test_the_advice_is_for_the_environment_that_is_running(monkeypatch, python, has_pip, advice):
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr("raincap.errors.find_spec", lambda _: has_pip)
    with pytest.raises(raincap.RaincapError) as refused:
        import_extra("no_such_module", "video", "This")
    assert str(refused.value).endswith(advice)


def test_python_is_told_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(raincap.RaincapError, match=r"raincap\[rain\]"):
        raincap.add_rain(draw_scene(0)[0])


def test_a_module_that_no_extra_has_is_our_own_fault(monkeypatch):
    monkeypatch.setattr("raincap.cli.app", lambda **_: __import__("no_such_module"))
    with pytest.raises(ModuleNotFoundError):
        run_in_process()
