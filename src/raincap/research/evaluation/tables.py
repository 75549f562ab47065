"""A comparison laid out as the paper's Table I, in text or Markdown."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from raincap.errors import one_line
from raincap.research.evaluation.columns import Table, TableFormat, document, without_empty_columns
from raincap.research.evaluation.results import Comparison, Fact, Fidelity, Figures
from raincap.research.evaluation.statistics import Estimate

_Row = TypeVar("_Row", bound=Figures)
_Scored = tuple[Mapping[str, float | None], Mapping[str, tuple[float, float]]]  # values and intervals, by metric

PAPER_NAMES = {"plain": "NIC_T", "source": "NIC_S", "derained": "NIC_T(D)", "matched": "Proposed"}
# The paper prints these times 100, and CIDEr as it is.
_PERCENT = {"Bleu_1": "BLEU-1", "Bleu_2": "BLEU-2", "Bleu_3": "BLEU-3", "Bleu_4": "BLEU-4"}
_PERCENT |= {"METEOR": "METEOR", "METEOR_COCO": "METEOR", "ROUGE_L": "ROUGE-L"}

# Table I of Son and Ye (2021): 5,000 MSCOCO photos, ResNet-101, NLTK's METEOR.
PAPER_TABLE: Table = [
    ["Method", "Photos", "BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR (nltk)", "ROUGE-L", "CIDEr"],
    ["NIC_T", "clear", "73.25", "56.64", "43.68", "33.28", "49.94", "54.50", "1.0418"],
    ["NIC_T", "rain", "52.84", "32.40", "19.97", "12.87", "29.39", "37.81", "0.2715"],
    ["NIC_S", "rain", "54.99", "36.10", "24.34", "16.67", "32.24", "43.65", "0.5407"],
    ["NIC_T(D)", "rain", "61.63", "43.22", "30.81", "21.98", "38.59", "45.93", "0.6049"],
    ["Proposed", "rain", "68.31", "50.87", "37.98", "28.13", "44.72", "50.47", "0.8425"],
]


def score_table(comparison: Comparison) -> Table:
    rows = shown(comparison.rows, comparison)
    scores = metric_table([(row.scores, row.intervals) for row in rows], comparison.variants, _cider_name(comparison))
    settings = comparison.settings  # The header names the model, as a table is pasted without its notes.
    model = f"{Path(settings.get('model', '')).name} {settings.get('weights', '')}".strip()
    names = [[one_line(f"Method ({model})"), "Photos"], *(labels(row, comparison) for row in rows)]
    return [left + right for left, right in zip(names, scores, strict=True)]


def metric_table(systems: Sequence[_Scored], variants: Mapping[str, str], cider_name: str = "CIDEr") -> Table:
    """The columns of Table I, and a row for each system."""
    keys = [key for key in _PERCENT if systems[0][0].get(key) is not None]
    table = [[*(_PERCENT[key] + (f" ({variants[key]})" if key in variants else "") for key in keys), cider_name]]
    for values, intervals in systems:
        value = values["CIDEr"]
        cider = None if value is None else Estimate(value, *intervals.get("CIDEr", (value, value)))
        table.append([*(f"{100 * (values[key] or 0):.1f}" for key in keys), _with_interval(cider, ".3f") or "n/a"])
    return table


def gain_table(comparison: Comparison) -> Table:
    table = [["Method", "Photos", *_gain_names(comparison)]]
    table += [[*labels(row, comparison), *_gains(row)] for row in comparison.rows[1:]]
    return without_empty_columns(table)


def group_tables(comparison: Comparison) -> list[Table]:
    """One for each field."""
    tables: dict[str, Table] = {}
    for group in comparison.groups:
        header = [one_line(group.field), "Count", "Method", "Photos", "CIDEr", *_gain_names(comparison)]
        for row in group.rows:
            cells = [*labels(row, comparison), _with_interval(row.mean_cider, ".3f") or "n/a", *_gains(row)]
            tables.setdefault(group.field, [header]).append([one_line(group.value), f"{len(group.photos):,}", *cells])
    return [without_empty_columns(table) for table in tables.values()]


def tracking_table(comparison: Comparison) -> Table:
    name = _cider_name(comparison)
    table = [["Method", "Photos", f"Confidence vs {name} (Spearman)", "Least confident third", "Most confident third"]]
    for row in shown(comparison.rows, comparison):
        if found := row.tracking:
            thirds = [_with_interval(third, ".3f") for third in (found.least_confident, found.most_confident)]
            table.append([*labels(row, comparison), _with_interval(found.spearman, ".2f"), *thirds])
    return without_empty_columns(table)


def facts_table(systems: Sequence[tuple[str, Mapping[str, Fact]]], title: str = "Fact") -> Table:
    """A column for each named system. Counts differ where a system gives no weather or tags for some photos."""
    table = [[title, "Count", *(name for name, _ in systems)]]
    for check in dict.fromkeys(check for _, facts in systems for check in facts):
        counts = sorted({facts[check].count for _, facts in systems if check in facts})
        count = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
        shares = [facts[check].share if check in facts else None for _, facts in systems]
        table.append([check, count, *(_with_interval(share, ".0%") for share in shares)])
    return without_empty_columns(table)


def fidelity_table(comparison: Comparison) -> Table:
    table = [["Photos", "PSNR (dB)", "SSIM", "PSNR of luma (dB)", "SSIM of luma"]]
    for name, each in comparison.fidelity.items():
        values = [getattr(each, key) for key in Fidelity.MEASURES]
        table.append([name, *map(_with_interval, values, (".2f", ".3f") * 2)])
    for name, each in comparison.fidelity.items():
        if gaps := each.minus_restored.values():
            table.append([f"{name} − restored", *map(_with_interval, gaps, ("+.2f", "+.3f") * 2)])
    return without_empty_columns(table)


def all_tables(comparison: Comparison) -> list[Table]:
    """Those that have something to show."""
    facts = [(labels(row, comparison)[0], row.facts) for row in comparison.rows]
    title = "Fact, on the clear photos" if any(row.rain for row in comparison.rows) else "Fact"
    first = [score_table(comparison), gain_table(comparison), facts_table(facts, title), fidelity_table(comparison)]
    return [table for table in (*first, *group_tables(comparison), tracking_table(comparison)) if table]


def footnotes(comparison: Comparison) -> list[str]:
    settings = ", ".join(
        f"{key} {' / '.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in comparison.settings.items()
    )
    twins = comparison.references == "twins"
    return [
        f"{len(comparison.photos):,} {'pairs' if twins else 'photos'}; {one_line(settings)}.",
        "Brackets are 95% bootstrap intervals. p is from a paired test against `matched`.",
        *["Agreement is CIDEr, and every score is against `plain`'s caption of the clean twin."] * twins,
        *[f"Left out of every row, as unreadable or missing: {len(comparison.errors):,}."] * bool(comparison.errors),
        *comparison.notes,
        comparison.signature,
    ]


def as_document(comparison: Comparison, format: TableFormat) -> str:
    if format == "json":
        return comparison.model_dump_json(indent=2) + "\n"
    *notes, signature = footnotes(comparison)
    return document(format, all_tables(comparison), notes, signature)


def shown(rows: Sequence[_Row], comparison: Comparison) -> list[_Row]:
    """On pairs the clean twins' captions are the references, so their own scores say nothing."""
    return [row for row in rows if row.rain or comparison.references != "twins"]


def labels(row: Figures, comparison: Comparison) -> list[str]:
    named = comparison.papers_model and row.method in PAPER_NAMES
    return [f"{row.method} ({PAPER_NAMES[row.method]})" if named else row.method, photos_label(row, comparison)]


def photos_label(row: Figures, comparison: Comparison, *, named: bool = False) -> str:
    """A comparison's only weather is just "rain", unless it must be `named`."""
    if comparison.references == "twins":
        return "input" if row.rain else "target"
    conditions = {(each.weather, each.severity) for each in comparison.rows if each.rain}
    if not row.rain:
        return "clear" if conditions else "as given"
    if row.weather is None or (len(conditions) == 1 and not named):
        return "rain"
    name = "clear preset" if row.weather == "clear" else row.weather  # The preset, not the photos as given.
    return name if all(severity == 1 for _, severity in conditions) else f"{name} ×{row.severity:g}"


def _cider_name(comparison: Comparison) -> str:
    return "Agreement" if comparison.references == "twins" else "CIDEr"


def _gain_names(comparison: Comparison) -> list[str]:
    name = _cider_name(comparison)
    return ["Won back", f"{name} / plain's", f"{name} − matched's", "Feature distance", "p (CIDEr)", "p (distance)"]


def _gains(row: Figures) -> list[str]:
    p_values = [row.p_against_matched.get(key) for key in ("CIDEr", "feature_distance")]
    return [
        _with_interval(None if row.method == "plain" else row.won_back, ".0%"),
        _with_interval(row.share_of_plain, ".1%"),
        _with_interval(row.minus_matched, "+.3f"),
        _with_interval(row.feature_distance if row.rain or row.method != "plain" else None, "#.3g"),
        *("" if p is None else f"{p:.4f}" for p in p_values),
    ]


def _with_interval(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return ""
    return f"{estimate.value:{style}} [{estimate.low:{style}}, {estimate.high:{style}}]"
