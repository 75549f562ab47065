"""`raincap score`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raincap.errors import DataError, one_line, report
from raincap.research.evaluation.columns import Table, TableFormat, document, without_empty_columns

if TYPE_CHECKING:
    from raincap.datasets.captions import CaptionedImage
    from raincap.research.evaluation.metrics import Scores
    from raincap.research.evaluation.predictions import Matching
    from raincap.research.evaluation.results import Fact

_PROBLEMS = {
    "missing": "missing (no result, so left out)",
    "unknown": "unknown (no reference, so left out)",
    "failed": "failed to caption (left out)",
    "empty": "empty captions (scored as zero)",
}
_LEGEND = "Brackets are 95% bootstrap intervals. p is from a paired test against the first row."


class Meteor(StrEnum):
    NLTK = "nltk"
    BOTH = "both"
    COCO = "coco"
    NONE = "none"


@dataclass(frozen=True)
class _System:
    """One file of results."""

    name: str
    matching: Matching
    scores: Scores
    facts: dict[str, Fact]
    p_values: dict[str, float]  # against the first


def score(
    results: Annotated[
        Path,
        typer.Argument(metavar="RESULTS", help="Captions to score: JSON Lines, CSV or a COCO results list."),
    ],
    references: Annotated[Path, typer.Option(metavar="FILE", help="A caption file, or a folder that holds one.")],
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Use only this split, such as test.")] = None,
    against: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Other results, to compare by a paired test. Repeat it for several."),
    ] = None,
    meteor: Annotated[
        Meteor, typer.Option(help="nltk is the paper's METEOR; coco is the COCO scorer's and runs Java.")
    ] = Meteor.NLTK,
    format: Annotated[TableFormat, typer.Option(help="json has the COCO scorer's keys.")] = TableFormat.TEXT,
) -> None:
    """Score captions against references: BLEU, METEOR, ROUGE-L and CIDEr-D."""
    from raincap.datasets.labels import read_labels
    from raincap.research.evaluation.facts import all_facts
    from raincap.research.evaluation.metrics import Scorer, compare
    from raincap.research.evaluation.predictions import match_predictions, results_in

    items = _read_references(references, split)
    files = [results, *([against] if isinstance(against, Path) else against or [])]
    matchings = [match_predictions(file, items) for file in files]
    for file, matching in zip(files, matchings, strict=True):
        _report_problems(file, matching)
    if any(matching.missing for matching in matchings) and len({item.split for item in items}) > 1:
        report("the references have several splits; choose one with --split")
    items = [item for item in items if all(item.id in matching.captions for matching in matchings)]
    if not items:
        raise DataError(f"No image has both references and a caption in {' and '.join(map(str, files))}.")

    scorer, labels = Scorer([item.captions for item in items]), read_labels(items)
    systems: list[_System] = []
    for file, matching in zip(files, matchings, strict=True):
        said = results_in(matching, name := one_line(file))
        scores = scorer.score(
            [said[item.id].text for item in items],
            meteor=meteor in (Meteor.NLTK, Meteor.BOTH),
            coco_meteor=meteor in (Meteor.COCO, Meteor.BOTH),
        )
        facts = all_facts(labels, [said[item.id] for item in items])
        systems.append(_System(name, matching, scores, facts, compare(systems[0].scores, scores) if systems else {}))
    print(_as_json(systems) if format == TableFormat.JSON else _as_tables(systems, format), end="")
    if any(_problems(matching) for matching in matchings):
        raise typer.Exit(1)


def _read_references(source: Path, split: str | None) -> list[CaptionedImage]:
    from raincap.datasets.captions import read_captions

    try:
        return read_captions(source, split=split)
    except DataError:
        # The images' folder helps to match paths, but is not needed, and a rainy copy beside it makes it ambiguous.
        # So go on with none. Any other error comes again.
        return read_captions(source, images=Path(os.devnull), split=split)


def _problems(matching: Matching) -> dict[str, list[str]]:
    return {kind: names for kind in _PROBLEMS if (names := getattr(matching, kind))}


def _report_problems(file: Path, matching: Matching) -> None:
    from raincap.datasets.records import name_some

    for kind, names in _problems(matching).items():
        report(f"{file}: {len(names):,} {_PROBLEMS[kind]}: {name_some(names)}")


def _as_json(systems: list[_System]) -> str:
    first, *others = systems
    fields = _fields(first)
    if others:
        fields |= {"against": _fields(others[-1]), "p_values": others[-1].p_values}
        fields["comparisons"] = [{"file": each.name, **_fields(each), "p_values": each.p_values} for each in others]
    return json.dumps(fields, indent=2) + "\n"


def _fields(system: _System) -> dict[str, Any]:
    scores = system.scores
    return {
        **scores.values,
        "images": len(scores.bleu_statistics),
        "intervals": scores.intervals,
        "variants": scores.variants,
        "notes": scores.notes,
        "facts": {name: fact.model_dump() for name, fact in system.facts.items()},
        "problems": _problems(system.matching),
        "signature": scores.signature,
    }


def _as_tables(systems: list[_System], format: TableFormat) -> str:
    from raincap.research.evaluation.tables import facts_table

    scores = _by_metric(systems) if format == TableFormat.TEXT else _by_system(systems)
    facts, first = facts_table([(each.name, each.facts) for each in systems]), systems[0].scores
    notes = [_LEGEND] * (format != TableFormat.TEXT) + [*first.notes.values()]
    return document(format, [table for table in (scores, facts) if table], notes, first.signature)


def _by_metric(systems: list[_System]) -> Table:
    """On the COCO scorer's scale, with every interval and p-value."""
    first = systems[0].scores
    keys = [key for key, value in first.values.items() if value is not None or key in first.notes]
    columns = [["", *(f"{key} ({first.variants[key]})" if key in first.variants else key for key in keys)]]
    for each in systems:
        columns.append([f"{each.name} [95% interval]", *(_cell(each.scores, key) for key in keys)])
        if each.p_values:
            columns.append(["p", *(_p_value(each, key) for key in keys)])
    return [list(row) for row in zip(*columns, strict=True)]


def _by_system(systems: list[_System]) -> Table:
    """As papers lay it out."""
    from raincap.research.evaluation.tables import metric_table

    header, *rows = metric_table([(s.scores.values, s.scores.intervals) for s in systems], systems[0].scores.variants)
    rows = [[each.name, *row, _p_value(each, "CIDEr")] for each, row in zip(systems, rows, strict=True)]
    return without_empty_columns([["Results", *header, "p (CIDEr)"], *rows])


def _p_value(system: _System, key: str) -> str:
    return f"{system.p_values[key]:.4f}" if key in system.p_values else ""


def _cell(scores: Scores, key: str) -> str:
    value = scores.values[key]
    if value is None:
        return "n/a"
    if key not in scores.intervals:
        return f"{value:.4f}"
    low, high = scores.intervals[key]
    return f"{value:.4f} [{low:.4f}, {high:.4f}]"
