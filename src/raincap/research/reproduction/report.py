"""The test that ends a reproduction, and what it writes: Table I, and a report in one HTML file."""

from collections.abc import Callable
from pathlib import Path

import jinja2
from PIL import Image

from raincap.captioner import Captioner, load
from raincap.datasets.captions import Splits
from raincap.derainer import Derainer
from raincap.media.images import from_float, load_image
from raincap.research.evaluation import tables
from raincap.research.evaluation.columns import TableFormat, markdown_table
from raincap.research.evaluation.comparison import Comparison, compare_methods
from raincap.research.evaluation.trial import REFERENCE, Arm, Trial, run_trial
from raincap.research.reproduction import figures
from raincap.research.training.recipe import Recipe
from raincap.system.storage import write_atomically
from raincap.weather.api import add_rain, rain_on

MODEL = "model"
RESULTS = ("table.txt", "table.md", "table.json", "report.html")
_GALLERY, _IN_DETAIL = 10, 2  # The first photos of the test set, so that none is picked for its result.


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
    write_atomically(document, tables.as_document(comparison, TableFormat.JSON))
    write_report(page, captioner, trial, comparison)
    return comparison


def write_report(path: Path, captioner: Captioner, trial: Trial, comparison: Comparison) -> None:
    folder = captioner.folder
    derainer = Derainer(captioner.engine) if folder.has("restorer") else None
    best = "matched" if folder.has("match") else "plain"
    gallery, synthesis, features, attention = [], [], [], []
    references = trial.references
    for number, item in enumerate(trial.items[:_GALLERY]):
        photo = load_image(item.path)
        _, made = rain_on(photo, comparison.settings["weather"], comparison.settings["seed"])
        rainy = from_float(made.rainy)
        captions = [(", ".join(tables.labels(row, comparison)), row.captions[number]) for row in comparison.rows]
        pictures = [figures.picture("clean", photo), figures.picture("heavy rain", rainy)]
        gallery.append((pictures, [("a reference", references[number][0]), *captions]))
        if number < _IN_DETAIL:
            synthesis.append(figures.synthesis_steps(photo, made, derainer))
            features.append(figures.feature_maps(captioner, photo, rainy))
            attention.append(figures.attention_per_word(captioner, rainy, photo, best))
    pages = jinja2.Environment(loader=jinja2.PackageLoader("raincap.research.reproduction", "."), autoescape=True)
    page = pages.get_template("report.html").render(
        ours=tables.all_tables(comparison),
        footnotes=tables.footnotes(comparison),
        paper=tables.PAPER_TABLE,
        curves=figures.loss_curves(folder.path),
        chart=figures.CHART,
        synthesis=synthesis,
        features=features,
        gallery=gallery,
        attention=[words for words in attention if words],
        attention_method=best,
    )
    write_atomically(path, page)
