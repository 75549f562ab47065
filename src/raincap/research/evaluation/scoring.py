"""`raincap score`: files of captions against their references, and the tables of their scores. It needs no torch."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raincap.datasets.captions import CaptionedImage, read_captions
from raincap.datasets.labels import read_labels
from raincap.datasets.records import name_some
from raincap.errors import DataError, one_line, report
from raincap.research.evaluation.columns import Table, TableFormat, document, without_empty_columns
from raincap.research.evaluation.factuality import all_facts
from raincap.research.evaluation.metrics import Scorer, Scores, compare
from raincap.research.evaluation.predictions import Matching, match_predictions, results_in, scored_text
from raincap.research.evaluation.results import Fact
from raincap.research.evaluation.tables import facts_table, metric_table

_PROBLEMS = {
    "missing": "missing (no result, so left out)",
    "unknown": "unknown (no reference, so left out)",
    "failed": "failed to caption (left out)",
    "empty": "empty captions (scored as zero)",
}
_LEGEND = "Brackets are 95% bootstrap intervals. p is from a paired test against the first row."


@dataclass(frozen=True)
class System:
    """One file of results."""

    name: str
    problems: dict[str, list[str]]  # the names of what did not fit, by kind
    scores: Scores
    facts: dict[str, Fact]
    p_values: dict[str, float]  # against the first


def score_files(
    files: Sequence[Path], references: Path, split: str | None, *, scenes: bool, **meteors: bool
) -> list[System]:
    """Score each file on the images that all have, and report the rest. `meteors` are as for `Scorer.score`."""
    items = _read_references(references, split)
    matchings = [match_predictions(file, items) for file in files]
    for file, matching in zip(files, matchings, strict=True):
        for kind, names in _problems(matching).items():
            report(f"{file}: {len(names):,} {_PROBLEMS[kind]}: {name_some(names)}")
    if any(matching.missing for matching in matchings) and len({item.split for item in items}) > 1:
        report("the references have several splits; choose one with --split")
    items = [item for item in items if all(item.id in matching.captions for matching in matchings)]
    if not items:
        raise DataError(f"No image has both references and a caption in {' and '.join(map(str, files))}.")

    labels = read_labels(items)
    truth = [each.scene if scenes and each.scene else item.captions for item, each in zip(items, labels, strict=True)]
    scorer = Scorer(truth, text="scene" if scenes else "caption")
    systems: list[System] = []
    for file, matching in zip(files, matchings, strict=True):
        said = results_in(matching, name := one_line(file))
        results = [said[item.id] for item in items]
        scores = scorer.score([scored_text(result, scenes=scenes) for result in results], **meteors)
        p_values = compare(systems[0].scores, scores) if systems else {}
        systems.append(System(name, _problems(matching), scores, all_facts(labels, results), p_values))
    return systems


def _problems(matching: Matching) -> dict[str, list[str]]:
    return {kind: names for kind in _PROBLEMS if (names := getattr(matching, kind))}


def _read_references(path: Path, split: str | None) -> list[CaptionedImage]:
    try:
        return read_captions(path, split=split)
    except DataError:
        # The images' folder helps to match paths, but is not needed, and a rainy copy beside it makes it ambiguous.
        # So go on with none. Any other error comes again.
        return read_captions(path, images=Path(os.devnull), split=split)


def _as_json(systems: list[System]) -> str:
    first, *others = systems
    fields = _fields(first)
    if others:
        fields |= {"against": _fields(others[-1]), "p_values": others[-1].p_values}
        fields["comparisons"] = [{"file": each.name, **_fields(each), "p_values": each.p_values} for each in others]
    return json.dumps(fields, indent=2) + "\n"


def _fields(system: System) -> dict[str, Any]:
    scores = system.scores
    return {
        **scores.values,
        "images": len(scores.bleu_statistics),
        "intervals": scores.intervals,
        "variants": scores.variants,
        "notes": scores.notes,
        "facts": {name: fact.model_dump() for name, fact in system.facts.items()},
        "problems": system.problems,
        "signature": scores.signature,
    }


def as_document(systems: list[System], format: TableFormat) -> str:
    if format == "json":
        return _as_json(systems)
    scores = _by_metric(systems) if format == "text" else _by_system(systems)
    facts, first = facts_table([(each.name, each.facts) for each in systems]), systems[0].scores
    notes = [_LEGEND] * (format != "text") + [*first.notes.values()]
    return document(format, [table for table in (scores, facts) if table], notes, first.signature)


def _by_metric(systems: list[System]) -> Table:
    """On the COCO scorer's scale, with every interval and p-value."""
    first = systems[0].scores
    keys = [key for key, value in first.values.items() if value is not None or key in first.notes]
    columns = [["", *(f"{key} ({first.variants[key]})" if key in first.variants else key for key in keys)]]
    for each in systems:
        columns.append([f"{each.name} [95% interval]", *(_cell(each.scores, key) for key in keys)])
        if each.p_values:
            columns.append(["p", *(_p_value(each, key) for key in keys)])
    return [list(row) for row in zip(*columns, strict=True)]


def _by_system(systems: list[System]) -> Table:
    """As papers lay it out."""
    header, *rows = metric_table([(s.scores.values, s.scores.intervals) for s in systems], systems[0].scores.variants)
    rows = [[each.name, *row, _p_value(each, "CIDEr")] for each, row in zip(systems, rows, strict=True)]
    return without_empty_columns([["Results", *header, "p (CIDEr)"], *rows])


def _p_value(system: System, key: str) -> str:
    return f"{system.p_values[key]:.4f}" if key in system.p_values else ""


def _cell(scores: Scores, key: str) -> str:
    value = scores.values[key]
    if value is None:
        return "n/a"
    if key not in scores.intervals:
        return f"{value:.4f}"
    low, high = scores.intervals[key]
    return f"{value:.4f} [{low:.4f}, {high:.4f}]"
