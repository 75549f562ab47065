"""The report: one HTML file that needs no other."""

from pathlib import Path

import jinja2

from raincap.captioner import Captioner
from raincap.derainer import Derainer
from raincap.media.images import from_float, load_image
from raincap.research.evaluation import tables
from raincap.research.evaluation.comparison import Comparison
from raincap.research.evaluation.trial import Trial
from raincap.research.reproduction import figures
from raincap.storage import write_atomically
from raincap.weather.api import rain_on

_GALLERY, _IN_DETAIL = 10, 2  # The first photos of the test set, so that none is picked for its result.


def write_report(path: Path, captioner: Captioner, trial: Trial, comparison: Comparison) -> None:
    folder = captioner.folder
    derainer = Derainer(folder, captioner.device) if folder.has("restorer") else None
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
