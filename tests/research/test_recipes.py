import pytest

from raincap.datasets.captions import CaptionedImage, split_set
from raincap.errors import DataError, UsageError
from raincap.model.folder import ModelFolder
from raincap.model.settings import ModelSettings
from raincap.research.training.recipe import PACKAGED, RestorationWeights, read_recipe


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("train.restorer.stepz=3", "train.restorer.stepz: unknown key"),
        ("backbone.nmae=x", "backbone.nmae: unknown key"),
        ("sede=1", "sede: unknown key"),
        ("train.match.losses.pixles=1", "train.match.losses.pixles: unknown key"),
        ("train.restorer.steps=0", "train.restorer.steps"),
        ("train.restorer.learning_rate=nan", "train.restorer.learning_rate"),
        ("weather=hail", "no weather named 'hail'"),
        ("train.restorer.window=512", "window is larger than size"),
        ("format_version=2", "format_version"),
    ],
)
def test_a_fault_in_a_recipe_is_named(change, named):
    with pytest.raises(DataError, match=named):
        read_recipe("scratch", [change])


@pytest.mark.parametrize("change", ["seed", "weather.kind=1"])
def test_a_malformed_change_is_wrong_usage(change):
    with pytest.raises(UsageError, match="--set"):
        read_recipe("packaged", [change])


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ("round.first.seed=1", "a recipe and an --output of its own"),
        ("only.set=['coco']", "as `where`"),
        ("stages=['gate']", "Delete the"),
        ("average_with=other", "keep the better"),
        ("train.style.blend=0.5", "lower `steps`"),
        ("train.joint.blend.match=0.5", "lower `steps`"),
    ],
)
def test_a_key_that_is_gone_says_what_to_change(change, advice):
    with pytest.raises(DataError, match=f"is gone.*{advice}"):
        read_recipe("packaged", [change])


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    text = (PACKAGED / "paper.toml").read_text(encoding="utf-8")
    (tmp_path / "mine.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_recipe(tmp_path / "mine.toml") == read_recipe("paper")


def test_the_paper_recipe_has_the_papers_sizes_and_losses():
    recipe = read_recipe("paper")
    restorer, match = recipe.train.restorer, recipe.train.match
    assert (restorer.photos, restorer.window, restorer.batch) == (8000, 128, 4)
    assert restorer.steps * restorer.batch / restorer.photos == 300
    assert restorer.losses == RestorationWeights(layers=1)
    assert (match.photos, match.losses, match.depths, match.window) == (80_000, RestorationWeights(), (0,), None)
    assert (recipe.backbone.name, recipe.backbone.grid, recipe.restorer.design) == (
        "timm/resnet50.tv_in1k",
        14,
        "pix2pix",
    )


def test_steps_caps_every_stage():
    stages = read_recipe("paper", steps=3).train
    assert {each.steps for each in (stages.target, stages.target.tune, stages.restorer, stages.match)} == {3}


def test_scratch_makes_the_stages_that_the_packaged_recipe_takes():
    manifest, scratch, packaged = ModelFolder.find("default").manifest, *map(read_recipe, ("scratch", "packaged"))
    assert all(scratch.shape(part) == manifest.shape(part) for part in ("backbone", "restorer"))
    assert all(getattr(scratch.train, stage) or getattr(packaged.train, stage) for stage in manifest.stages)


@pytest.mark.parametrize(
    ("model", "name", "taken"),
    [
        ("default", "packaged", {"restorer", "match", "source", "gate"}),
        ("large", "large", {"restorer", "detr", "gate", "detector"}),
    ],
)
def test_a_packaged_model_is_what_its_recipe_gave(model, name, taken):
    folder, recipe = ModelFolder.find(model), read_recipe(name)
    assert all(getattr(recipe, part) == getattr(folder.manifest, part) for part in ModelSettings.model_fields)
    schedules = {stage: schedule for stage, schedule in recipe.train if schedule}
    assert folder.manifest.stages.keys() - schedules.keys() == taken
    for stage, schedule in schedules.items():
        record = folder.manifest.stages[stage]
        assert record.steps == schedule.steps
        assert record.recipe == {"seed": recipe.seed, "weather": recipe.weather, **schedule.model_dump(mode="json")}


def test_the_stages_that_a_packaged_model_takes_are_those_of_its_start():
    default, large = map(ModelFolder.find, ("default", "large"))
    released = {"restorer": "74da4030", "match": "652e0619", "source": "7d638be8", "gate": "2d9945f9"}  # 0.1.0's
    assert {stage: default.digest(stage)[:8] for stage in released} == released
    assert all(large.digest(stage) == default.digest(stage) for stage in ("restorer", "detr", "gate", "detector"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"train": 60, "val": 10, "test": 10}, (60, 10, 5)),
        ({"train": 80, "val": 40}, (110, 5, 5)),
        ({"train": 20, "test": 4}, (18, 2, 4)),
        ({"val": 30}, (24, 3, 3)),
        ({None: 40}, (32, 4, 4)),
        ({None: 3}, (1, 1, 1)),
    ],
)
def test_splits_never_share_a_photo(given, expected, tmp_path):
    names = [split for split, count in given.items() for _ in range(count)]
    items = [CaptionedImage(str(n), tmp_path / f"{n}.jpg", ("a dog",), split, {}) for n, split in enumerate(names)]
    splits = split_set(items, test_photos=5)
    parts = (splits.train, splits.validation, splits.test)
    assert tuple(map(len, parts)) == expected
    assert len({item.id for part in parts for item in part}) == sum(expected)
