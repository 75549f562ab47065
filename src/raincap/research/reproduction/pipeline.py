"""The test that ends a reproduction, and the files that it writes."""

from collections.abc import Callable
from pathlib import Path

from PIL import Image

from raincap.captioner import load
from raincap.datasets.captions import Splits
from raincap.research.evaluation import tables
from raincap.research.evaluation.columns import markdown_table
from raincap.research.evaluation.comparison import Comparison, compare_methods
from raincap.research.evaluation.trial import REFERENCE, Arm, run_trial
from raincap.research.reproduction.report import write_report
from raincap.research.training.recipe import Recipe
from raincap.storage import write_atomically
from raincap.weather.api import add_rain

MODEL = "model"
RESULTS = ("table.txt", "table.md", "table.json", "report.html")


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
    paper = f"\nThe paper's Table I, on MSCOCO:\n\n{markdown_table(tables.PAPER_TABLE)}\n"
    write_atomically(markdown, tables.as_markdown(comparison) + paper)
    write_atomically(document, comparison.model_dump_json(indent=2) + "\n")
    write_report(page, captioner, trial, comparison)
    return comparison
