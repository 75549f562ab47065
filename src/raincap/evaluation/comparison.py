"""Scoring a trial: each method beside the others, with intervals and paired tests."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from raincap.errors import DataError
from raincap.evaluation.metrics import Scorer, Scores
from raincap.evaluation.statistics import Estimate, mean_interval, paired_test, ratio_interval, won_back
from raincap.evaluation.trial import REFERENCE, Arm, Trial


class Row(BaseModel):
    method: str
    rain: bool
    scores: dict[str, float | None]  # in the COCO scorer's keys and scale
    intervals: dict[str, tuple[float, float]]
    feature_distance: Estimate  # Eq. 11, to the target encoder's features for the photo as given
    won_back: Estimate | None = None  # in rain: the share of the CIDEr that `plain` lost
    share_of_plain: Estimate | None = None  # with no rain added: CIDEr over `plain`'s
    p_against_matched: dict[str, float] = {}  # two-sided, paired, on the same photos and rain
    captions: list[str]


class Comparison(BaseModel):
    format_version: int = 1
    settings: dict[str, Any]
    signature: str
    variants: dict[str, str]
    notes: list[str]
    photos: list[str]  # ids, in the order of each row's captions
    errors: list[str]
    rows: list[Row]


def compare_methods(trial: Trial, settings: Mapping[str, Any], *, meteor: bool) -> Comparison:
    if not trial.items:
        raise DataError(f"No photo could be read. The first: {trial.errors[0]}")
    scorer = Scorer([item.captions for item in trial.items])
    scores = {arm: scorer.score(captions, meteor=meteor) for arm, captions in trial.captions.items()}
    rows = [_row(arm, trial, scores) for arm in scores]
    first = scores[REFERENCE]
    notes = list(first.notes.values())
    if first.values["CIDEr"] is not None and any(row.rain and row.won_back is None for row in rows):
        notes.append("This weather cost `plain` no CIDEr, so there is nothing to win back.")
    return Comparison(
        settings=dict(settings),
        signature=first.signature,
        variants=first.variants,
        notes=notes,
        photos=[item.id for item in trial.items],
        errors=[str(error) for error in trial.errors],
        rows=rows,
    )


def _row(arm: Arm, trial: Trial, scores: Mapping[Arm, Scores]) -> Row:
    row = Row(
        method=arm.method,
        rain=arm.rain,
        scores=scores[arm].values,
        intervals=scores[arm].intervals,
        feature_distance=mean_interval(trial.distances[arm]),
        captions=trial.captions[arm],
    )
    cider = {each: score.per_image["CIDEr"] for each, score in scores.items() if score.values["CIDEr"] is not None}
    if cider and arm.rain:
        row.won_back = won_back(cider[arm], cider[Arm("plain", rain=True)], cider[REFERENCE])
    elif cider and arm != REFERENCE and cider[REFERENCE].any():
        row.share_of_plain = ratio_interval(cider[arm], cider[REFERENCE])
    matched = Arm("matched", arm.rain)
    if matched in scores and arm != matched:
        row.p_against_matched["feature_distance"] = paired_test(trial.distances[arm], trial.distances[matched])
        if cider:
            row.p_against_matched["CIDEr"] = paired_test(cider[arm], cider[matched])
    return row
