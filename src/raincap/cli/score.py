"""`raincap score`."""

from __future__ import annotations

import json
import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raincap.errors import DataError
from raincap.evaluation.columns import text_table
from raincap.media.results import one_line, report

if TYPE_CHECKING:
    from raincap.datasets.captions import CaptionedImage
    from raincap.evaluation.metrics import Scores
    from raincap.evaluation.predictions import Matching

_PROBLEMS = {
    "missing": "missing (no result, so left out)",
    "unknown": "unknown (no reference, so left out)",
    "failed": "failed to caption (left out)",
    "empty": "empty captions (scored as zero)",
}


class ScoreFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class Meteor(StrEnum):
    NLTK = "nltk"
    BOTH = "both"
    COCO = "coco"
    NONE = "none"


def score(
    results: Annotated[
        Path,
        typer.Argument(metavar="RESULTS", help="Captions to score: JSON Lines, CSV or a COCO results list."),
    ],
    references: Annotated[Path, typer.Option(metavar="FILE", help="A caption file, or a folder that holds one.")],
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Use only this split, such as test.")] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Other results, to compare by a paired test.")
    ] = None,
    meteor: Annotated[
        Meteor, typer.Option(help="nltk is the paper's METEOR; coco is the COCO scorer's and runs Java.")
    ] = Meteor.NLTK,
    format: Annotated[ScoreFormat, typer.Option(help="json has the COCO scorer's keys.")] = ScoreFormat.TEXT,
) -> None:
    """Score captions against references: BLEU, METEOR, ROUGE-L and CIDEr-D."""
    from raincap.evaluation.metrics import Scorer, compare
    from raincap.evaluation.predictions import match_predictions

    items = _read_references(references, split)
    files = [results] if against is None else [results, against]
    matchings = [match_predictions(file, items) for file in files]
    for file, matching in zip(files, matchings, strict=True):
        _report_problems(file, matching)
    if any(matching.missing for matching in matchings) and len({item.split for item in items}) > 1:
        report("the references have several splits; choose one with --split")
    items = [item for item in items if all(item.id in matching.captions for matching in matchings)]
    if not items:
        raise DataError(f"No image has both references and a caption in {' and '.join(map(str, files))}.")

    scorer = Scorer([item.captions for item in items])
    scores = [
        scorer.score(
            [matching.captions[item.id] for item in items],
            meteor=meteor in (Meteor.NLTK, Meteor.BOTH),
            coco_meteor=meteor in (Meteor.COCO, Meteor.BOTH),
        )
        for matching in matchings
    ]
    p_values = {} if against is None else compare(scores[0], scores[1])
    if format is ScoreFormat.JSON:
        document = _document(scores[0], matchings[0])
        if against is not None:
            document |= {"against": _document(scores[1], matchings[1]), "p_values": p_values}
        print(json.dumps(document, indent=2))
    else:
        print(_table(files, scores, p_values))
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


def _document(scores: Scores, matching: Matching) -> dict[str, Any]:
    return {
        **scores.values,
        "images": len(scores.bleu_statistics),
        "intervals": scores.intervals,
        "variants": scores.variants,
        "notes": scores.notes,
        "problems": _problems(matching),
        "signature": scores.signature,
    }


def _table(files: list[Path], scores: list[Scores], p_values: dict[str, float]) -> str:
    first = scores[0]
    rows = [["", *(f"{one_line(file)} [95% interval]" for file in files), "p" if p_values else ""]]
    for key, value in first.values.items():
        if value is not None or key in first.notes:
            label = f"{key} ({first.variants[key]})" if key in first.variants else key
            p_value = f"{p_values[key]:.4f}" if key in p_values else ""
            rows.append([label, *(_cell(system, key) for system in scores), p_value])
    return "\n".join([text_table(rows), "", *first.notes.values(), first.signature])


def _cell(scores: Scores, key: str) -> str:
    value = scores.values[key]
    if value is None:
        return "n/a"
    if key not in scores.intervals:
        return f"{value:.4f}"
    low, high = scores.intervals[key]
    return f"{value:.4f} [{low:.4f}, {high:.4f}]"
