"""A second run on an output is refused while the first is at work, unless they write different things."""

import shutil

import pytest
from conftest import run_in_process
from fake_model import listing

WORK = {  # The first thing that each command does with its output.
    "train": "raincap.research.training.trainers.train_stage",
    "reproduce": "raincap.research.training.trainers.train_all",
    "adapt": "raincap.research.adaptation.adapting.adapt",
    "export": "raincap.research.exporting.bundle.export_model",
}


@pytest.fixture
def command(tmp_path, scenes, tiny_recipe, tiny_model):
    model = tmp_path / "run" / "model"
    return lambda name: {
        "reproduce": ["reproduce", tiny_recipe, "--data", scenes, "--output", model.parent],
        "adapt": ["adapt", tiny_model, "--images", scenes / "images", "--output", model, "--limit", 2],
        "export": ["export", "--model", tiny_model, "--output", model, "--overwrite"],
    }.get(name, ["train", name, tiny_recipe, "--captions", scenes, "--output", model])


@pytest.mark.parametrize(
    ("first", "second", "refused"),
    [
        ("match", "match", True),
        ("match", "source", False),
        ("style", "joint", True),
        ("all", "gate", True),
        ("reproduce", "reproduce", True),
        ("reproduce", "restorer", True),
        ("adapt", "adapt", True),
        ("source", "adapt", True),
        ("export", "export", True),
    ],
)
def test_a_second_run(command, first, second, refused, tmp_path, monkeypatch, capsys):
    began, statuses = [], []

    def work(*_):
        began.append(True)
        if len(began) == 1:
            statuses.append(run_in_process(*command(second)))
        raise KeyboardInterrupt

    for target in WORK.values():
        monkeypatch.setattr(target, work)
    assert run_in_process(*command(first)) == 130
    assert (statuses, len(began)) == (([2], 1) if refused else ([130], 2))
    assert ("another run is writing" in capsys.readouterr().err) == refused
    assert listing(tmp_path) == []


def test_two_stages_that_overlap_both_end_in_the_model(command, tiny_model, tmp_path, monkeypatch):
    from raincap.cli.training_run import _Display
    from raincap.model.folder import ModelFolder

    model = shutil.copytree(tiny_model, tmp_path / "run" / "model")

    def train_the_other(_, name, *__):
        if name == "match":
            assert run_in_process(*command("source"), "--steps", 2, "--restart") == 0

    monkeypatch.setattr(_Display, "on_step", train_the_other)
    assert run_in_process(*command("match"), "--steps", 1, "--restart") == 0
    stages = ModelFolder.open(model).manifest.stages
    assert (stages["match"].steps, stages["source"].steps) == (1, 2)
