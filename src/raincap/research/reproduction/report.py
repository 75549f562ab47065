"""The test that ends a reproduction, and what it writes: Table I, the figures, and a report that holds them all."""

import base64
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from raincap.captioner import Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.pairs import StoredPair
from raincap.datasets.rainy_format import WHITE, read_layer
from raincap.media.images import load_image
from raincap.model.folder import ModelFolder
from raincap.research.attention import attention_per_word
from raincap.research.evaluation import tables
from raincap.research.evaluation.columns import TableFormat, markdown_table
from raincap.research.evaluation.comparison import compare_methods
from raincap.research.evaluation.plan import Plan
from raincap.research.evaluation.results import Comparison
from raincap.research.evaluation.trial import plan_arms
from raincap.research.reproduction import figures
from raincap.system.storage import atomic_path, write_atomically
from raincap.weather.api import Shower
from raincap.weather.depth_sources import open_depth

MODEL, FIGURES = "model", "figures"
_TABLES: dict[str, TableFormat] = {
    "table.txt": "text",
    "table.md": "markdown",
    "table.json": "json",
    "table.tex": "latex",
}
RESULTS = (*_TABLES, FIGURES, "report.html")
_SHOWN, _IN_DETAIL, _WORDS_A_ROW = 5, 2, 6  # The first photos of the test set, so that none is picked for its result.
_PRINT = {"font.size": 7, "axes.titlesize": 7, "text.parse_math": False, "pdf.fonttype": 42}


def write_results(
    plan: Plan, real: Sequence[Path], output: Path, cache: bool, advance: Callable[[], None] = lambda: None
) -> Comparison:
    """Caption the test photos with each method. `real` are photos of real rain, for Fig. 9."""
    captioner = Captioner(ModelFolder.open(output / MODEL), "auto")
    methods = [method for method in tables.PAPER_NAMES if method in captioner.methods]
    arms, cache_folder = plan_arms(methods, plan.rains, clear_matched=False), output / "cache" if cache else None
    comparison = compare_methods(captioner, plan, arms, meteor=True, cache_folder=cache_folder, advance=advance)
    comparison.settings["model"] = plan.settings["recipe"]
    comparison.notes.append(_training_note(captioner.folder))
    paper = f"\nThe paper's Table I, on MSCOCO:\n\n{markdown_table(tables.PAPER_TABLE)}\n"
    for name, format in _TABLES.items():
        write_atomically(output / name, tables.as_document(comparison, format) + paper * (format == "markdown"))

    pictures = {}
    with matplotlib.rc_context(_PRINT):  # type: ignore[arg-type]
        for name, title, figure in _figures(captioner, plan, comparison, methods, real):
            for kind in ("pdf", "png"):
                with atomic_path(file := output / FIGURES / f"{name}.{kind}") as partial:
                    figure.savefig(partial, format=kind, dpi=300)
            pictures[title] = base64.b64encode(file.read_bytes()).decode()
    pages = jinja2.Environment(loader=jinja2.PackageLoader("raincap.research.reproduction", "."), autoescape=True)
    page = pages.get_template("report.html").render(
        comparison=comparison,
        ours=tables.all_tables(comparison),
        footnotes=tables.footnotes(comparison),
        paper=tables.PAPER_TABLE,
        pictures=pictures,
    )
    write_atomically(output / RESULTS[-1], page)
    return comparison


def _training_note(model: ModelFolder) -> str:
    stages = (f"{name} {each.steps:,} steps on {each.photos:,} photos" for name, each in model.manifest.stages.items())
    return f"Trained from {model.manifest.backbone.name}: {'; '.join(stages)}."


def _figures(
    captioner: Captioner, plan: Plan, comparison: Comparison, methods: Sequence[str], real: Sequence[Path]
) -> Iterator[tuple[str, str, Figure]]:
    """Each one's file name, and its title in the report."""
    (rain,), by_id = plan.rains.values(), {item.id: item for item in plan.items}
    items = [by_id[each] for each in comparison.photos[:_SHOWN]]
    photos = [(load_image(item.path), load_image(rain(item))) for item in items]
    if curves := figures.loss_curves(captioner.folder.path):
        yield "losses", "Loss curves", curves

    steps = []
    for item, (clean, rainy) in zip(items[:_IN_DETAIL], photos, strict=False):
        streaks, depth = _streaks_and_depth(item, clean, plan)
        steps.append(figures.synthesis_steps(captioner, clean, streaks, depth, rainy))
    yield "fig6", "Making and undoing the rain (Fig. 6)", figures.panels(steps)
    yield "fig7", "Feature maps (Fig. 7)", figures.panels(figures.feature_maps(captioner, *photos[0]))

    names = [", ".join(tables.labels(row, comparison)) for row in comparison.rows]
    said = zip(*(row.captions for row in comparison.rows), strict=True)
    captions = [{"a reference": item.captions[0], **dict(zip(names, next(said), strict=True))} for item in items]
    yield "fig8", "Captions in synthetic rain (Fig. 8)", figures.captioned(list(zip(photos, captions, strict=True)))
    if real:
        labels = {row.method: tables.labels(row, comparison)[0] for row in comparison.rows}
        rows = [
            ([load_image(path)], {labels[method]: captioner.caption(path, method=method).text for method in methods})
            for path in real[:_SHOWN]
        ]
        yield "fig9", "Captions in real rain (Fig. 9)", figures.captioned(rows)
    if captioner.folder.manifest.backbone.kind == "attend-tell":
        words = attention_per_word(captioner, photos[0][1], methods[-1])
        lines = [words[start : start + _WORDS_A_ROW] for start in range(0, len(words), _WORDS_A_ROW)]
        yield "attention", f"Attention for each word, with {methods[-1]}", figures.panels(lines)


def _streaks_and_depth(item: CaptionedImage, clean: Image.Image, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(item, StoredPair):
        streaks, depth = (
            read_layer(item.path.parents[1] / part / item.path.name) / WHITE for part in ("streaks", "depth")
        )
        return streaks * item.streak_scale, depth[..., 0]
    weather, seed, depth_name = (plan.settings[key] for key in ("weather", "seed", "depth"))
    made = Shower(clean, weather, seed, open_depth(depth_name)(clean, item.path)).parts(slice(0, clean.height))
    return made.streaks, made.depth
