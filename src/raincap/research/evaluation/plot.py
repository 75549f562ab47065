"""A comparison as a picture: CIDEr above, and feature distance below."""

from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from raincap.errors import UsageError, import_extra, one_line
from raincap.research.evaluation.results import Comparison, Figures
from raincap.research.evaluation.statistics import Estimate
from raincap.research.evaluation.tables import photos_label, shown
from raincap.system.storage import atomic_path

FORMATS = (".png", ".svg", ".pdf")

Measure = Callable[[Figures], Estimate | None]

# Okabe and Ito's colours, and a marker each, so that the methods differ without colour too.
_STYLES = {
    "plain": {"color": "#555555", "marker": "o"},
    "normalised": {"color": "#CC79A7", "marker": "v"},
    "source": {"color": "#009E73", "marker": "^"},
    "derained": {"color": "#E69F00", "marker": "s"},
    "matched": {"color": "#0072B2", "marker": "D"},
}
_RIVAL_STYLES = [  # for other people's methods, in turn
    {"color": "#D55E00", "marker": "P"},
    {"color": "#56B4E9", "marker": "X"},
    {"color": "#000000", "marker": "*"},
    {"color": "#8C6D31", "marker": "<"},
    {"color": "#7B3294", "marker": ">"},
]
_SETTINGS = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def check_plot(path: Path) -> None:
    """Refuse now what would otherwise fail after the whole evaluation."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"cannot plot to {path}: its name must end in {', '.join(FORMATS)}")
    import_extra("matplotlib", "plot", "--plot")


def write_plot(path: Path, comparison: Comparison) -> None:
    check_plot(path)
    import matplotlib

    with matplotlib.rc_context(_SETTINGS), atomic_path(path) as partial:  # type: ignore[arg-type]
        draw(comparison).savefig(partial, format=path.suffix[1:].lower(), dpi=130)


def draw(comparison: Comparison) -> Any:
    """Curves over severity, with a panel for each weather. At one severity, the methods side by side."""
    from matplotlib.figure import Figure

    measures: dict[str, Measure] = {"Feature distance": lambda row: row.feature_distance}
    if comparison.rows[0].mean_cider:
        name = "Agreement (CIDEr)" if comparison.references == "twins" else "CIDEr"
        measures = {name: lambda row: row.mean_cider, **measures}
    rainy = [row for row in comparison.rows if row.rain]
    curves = len({row.severity for row in rainy}) > 1
    weathers, places = list(dict.fromkeys(row.weather for row in rainy)), _places(comparison)
    width = 1 + (3 * len(weathers) if curves else 1.3 * len(places))
    figure = Figure(figsize=(max(6.5, width), 1 + 2.7 * len(measures)), layout="constrained")
    grid = figure.subplots(len(measures), len(weathers) if curves else 1, sharex=True, sharey="row", squeeze=False)
    for panels, (name, measure) in zip(grid, measures.items(), strict=True):
        if curves:
            for axes, weather in zip(panels, weathers, strict=True):
                _curves(axes, [row for row in rainy if row.weather == weather], comparison.rows[0], measure)
        else:
            _side_by_side(panels[0], places, measure)
        panels[0].set_ylabel(name)
        panels[0].set_ylim(bottom=0)
    for top, bottom, weather in zip(grid[0], grid[-1], weathers if curves else (), strict=False):
        top.set_title(weather)
        bottom.set_xlabel("Severity")
    for axes in grid.flat:
        axes.grid(axis="y", color="#e5e5e5")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(f"{len(comparison.photos):,} photos, with 95% bootstrap intervals", fontsize="medium")
    return figure


def _curves(axes: Any, rows: Sequence[Figures], clear: Figures, measure: Measure) -> None:
    for method in dict.fromkeys(row.method for row in rows):
        points = [(row.severity, value) for row in rows if row.method == method and (value := measure(row))]
        x, values = zip(*points, strict=True)
        axes.plot(x, [each.value for each in values], label=method, **_STYLES[method])
        lows, highs = [each.low for each in values], [each.high for each in values]
        axes.fill_between(x, lows, highs, color=_STYLES[method]["color"], alpha=0.15, linewidth=0)
        axes.set_xticks(x, [f"{severity:g}" for severity in x])
    if (level := measure(clear)) and level.value:
        axes.axhline(level.value, color="black", linestyle="--", linewidth=1, label="plain, clear")


def _places(comparison: Comparison) -> list[tuple[str, list[Figures]]]:
    """The label of each place along the axis, and the figures drawn there."""
    parts: list[tuple[str, Sequence[Figures]]] = [("", comparison.rows)]
    parts += [(f"\n{one_line(f'{group.field}: {group.value}')}", group.rows) for group in comparison.groups]
    places: dict[str, list[Figures]] = {}
    for suffix, rows in parts:
        for row in shown(rows, comparison):
            places.setdefault(photos_label(row, comparison, named=True) + suffix, []).append(row)
    return list(places.items())


def _side_by_side(axes: Any, places: Sequence[tuple[str, list[Figures]]], measure: Measure) -> None:
    present = dict.fromkeys(row.method for _, rows in places for row in rows)
    styles = {method: style for method, style in _STYLES.items() if method in present}
    styles |= zip((method for method in present if method not in _STYLES), cycle(_RIVAL_STYLES))
    for number, (method, style) in enumerate(styles.items()):
        shift = min(0.16, 0.8 / len(styles)) * (number - (len(styles) - 1) / 2)
        points = [
            (place + shift, value)
            for place, (_, rows) in enumerate(places)
            for row in rows
            if row.method == method and (value := measure(row))
        ]
        x, values = [place for place, _ in points], [value for _, value in points]
        axes.vlines(x, [each.low for each in values], [each.high for each in values], style["color"])
        axes.plot(x, [each.value for each in values], linestyle="", label=method, clip_on=False, **style)
    axes.set_xticks(range(len(places)), [label for label, _ in places])
    axes.set_xlim(-0.6, len(places) - 0.4)
