"""Every stage of a recipe in turn, then the test. Each part resumes where it stopped."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from PIL import Image

from raincap.captioner import load
from raincap.datasets.pairs import RainedOn
from raincap.datasets.splits import Splits
from raincap.evaluation import tables
from raincap.evaluation.comparison import Comparison, compare_methods
from raincap.evaluation.trial import REFERENCE, Arm, run_trial
from raincap.reproduction.report import write_report
from raincap.storage import write_atomically
from raincap.training import runs
from raincap.training.loop import RunOptions
from raincap.training.recipe import Recipe
from raincap.weather.api import add_rain
from raincap.weather.presets import find_preset

MODEL = "model"
RESULTS = ("table.txt", "table.md", "table.json", "report.html")


def train_all(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Train the stages that the recipe has. False if the time ran out first."""
    model = output / MODEL
    pairs = RainedOn([item.path for item in splits.train], find_preset(recipe.weather))
    stages: dict[str, Callable[[RunOptions], bool]] = {
        "target": partial(runs.train_target, recipe, splits.train, splits.validation, model),
        "restorer": partial(runs.train_restorer, recipe, pairs, model),
        "match": partial(runs.train_match, recipe, pairs, model),
        "source": partial(runs.train_match, recipe, pairs, model, restore=False),
    }
    started = monotonic()
    for name, train in stages.items():
        minutes = None if options.minutes is None else options.minutes - (monotonic() - started) / 60
        if getattr(recipe.train, name) and not train(replace(options, minutes=minutes)):
            return False
    return True


def measure(
    recipe: Recipe, splits: Splits, output: Path, cache: bool, advance: Callable[[], None] = lambda: None
) -> Comparison:
    """Caption the test photos with each method, and write Table I and the report."""
    captioner, weather = load(output / MODEL), recipe.evaluate.weather

    def rain(photo: Image.Image, path: Path) -> Image.Image:
        return add_rain(photo, weather=weather, seed=recipe.seed)

    arms = [REFERENCE, *(Arm(method, rain=True) for method in tables.PAPER_NAMES if method in captioner.methods)]
    trial = run_trial(captioner, splits.test, arms, rain, output / "cache" if cache else None, advance)
    settings = {"backbone": recipe.backbone.name, "weather": weather, "seed": recipe.seed}
    comparison = compare_methods(trial, settings, meteor=True)
    text, markdown, document, page = (output / name for name in RESULTS)
    write_atomically(text, tables.as_text(comparison))
    paper = f"\nThe paper's Table I, on MSCOCO:\n\n{tables.markdown_table(tables.PAPER_TABLE)}\n"
    write_atomically(markdown, tables.as_markdown(comparison) + paper)
    write_atomically(document, comparison.model_dump_json(indent=2) + "\n")
    write_report(page, captioner, trial, comparison)
    return comparison
