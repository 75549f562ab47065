"""Scoring a trial: each method beside the others, with intervals and paired tests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raincap.engines.methods import METHODS
from raincap.errors import DataError
from raincap.research.evaluation.factuality import all_facts
from raincap.research.evaluation.metrics import Scorer, Scores
from raincap.research.evaluation.plan import group_by
from raincap.research.evaluation.results import Comparison, Figures, Group, Row, Tracking
from raincap.research.evaluation.statistics import (
    mean_interval,
    paired_test,
    ratio_interval,
    spearman_interval,
    won_back,
)
from raincap.research.evaluation.trial import REFERENCE, Arm, Trial


def compare_methods(
    trial: Trial, settings: Mapping[str, Any], *, meteor: bool, by: Sequence[str] = (), twins: bool = False
) -> Comparison:
    """`by` names metadata fields to give figures for. With `twins`, the reference arm's captions are the truth."""
    if not trial.items:
        raise DataError(f"No photo could be scored. The first: {trial.errors[0]}")
    truth = [(text,) for text in trial.captions[REFERENCE]] if twins else trial.references
    scorer = Scorer(truth)
    scores = {arm: scorer.score(captions, meteor=meteor) for arm, captions in trial.captions.items()}
    distances = {arm: np.array(values) for arm, values in trial.distances.items()}
    rows = [_row(_figures(arm, scores, distances, twins), arm, trial, scores[arm]) for arm in scores]
    groups = []
    for name in dict.fromkeys(by):
        for value, places in group_by(trial.items, name).items():
            part = {arm: whole.part(places) for arm, whole in scores.items()}
            near = {arm: whole[places] for arm, whole in distances.items()}
            figures = [_figures(arm, part, near, twins) for arm in scores]
            groups.append(Group(field=name, value=value, photos=[trial.items[n].id for n in places], rows=figures))
    first = scores[REFERENCE]
    return Comparison(
        settings=dict(settings),
        signature=first.signature,
        variants=first.variants,
        notes=[*first.notes.values(), *_notes(rows, twins)],
        photos=[item.id for item in trial.items],
        errors=[str(error) for error in trial.errors],
        rows=rows,
        groups=groups,
        references="twins" if twins else "captions",
    )


def _figures(arm: Arm, scores: Mapping[Arm, Scores], distances: Mapping[Arm, np.ndarray], twins: bool) -> Figures:
    figures = Figures(
        method=arm.method,
        rain=arm.rain,
        weather=arm.condition.weather if arm.condition else None,
        severity=arm.condition.severity if arm.condition else None,
        scores=scores[arm].values,
        intervals=scores[arm].intervals,
        feature_distance=mean_interval(distances[arm]) if arm in distances else None,
    )
    cider = {each: score.per_image["CIDEr"] for each, score in scores.items() if score.values["CIDEr"] is not None}
    plain, matched = replace(arm, method="plain"), replace(arm, method="matched")
    if cider and arm.rain and not twins:
        figures.won_back = won_back(cider[arm], cider[plain], cider[REFERENCE])
    elif cider and arm != plain and cider[plain].any():
        figures.share_of_plain = ratio_interval(cider[arm], cider[plain])
    if matched in scores and arm != matched:
        if arm in distances:
            figures.p_against_matched["feature_distance"] = paired_test(distances[arm], distances[matched])
        if cider and arm.method not in METHODS:
            figures.minus_matched = mean_interval(cider[arm] - cider[matched])
        if cider:
            figures.p_against_matched["CIDEr"] = paired_test(cider[arm], cider[matched])
    return figures


def _row(figures: Figures, arm: Arm, trial: Trial, scores: Scores) -> Row:
    results = trial.results.get(arm, [])
    row = Row(
        **dict(figures),
        captions=trial.captions[arm],
        cider=[] if scores.values["CIDEr"] is None else scores.per_image["CIDEr"].tolist(),
        confidence=[result.confidence for result in results],
        visibility=[result.visibility for result in results],
        blank=[result.blank for result in results],
    )
    if results and not arm.rain:
        row.facts = all_facts(trial.labels, results, trial.answers.get(arm, ()))
    if row.cider and results and None not in row.confidence:
        row.tracking = track(np.array(row.confidence), np.array(row.cider))
    return row


def track(confidence: np.ndarray, cider: np.ndarray) -> Tracking | None:
    """None if either is the same for every photo."""
    if (spearman := spearman_interval(confidence, cider)) is None:
        return None
    ranked, third = cider[np.argsort(confidence, kind="stable")], max(1, len(cider) // 3)
    return Tracking(
        spearman=spearman, least_confident=mean_interval(ranked[:third]), most_confident=mean_interval(ranked[-third:])
    )


def _notes(rows: Sequence[Row], twins: bool) -> list[str]:
    notes = []
    rainy = [row for row in rows if row.rain and row.method == "plain" and row.cider and not twins]
    for row in rainy:
        if row.won_back is None:
            name = f"`{row.weather}` at severity {row.severity:g}" if len(rainy) > 1 else "This weather"
            notes.append(f"{name} cost `plain` no CIDEr, so there is nothing to win back.")
    if blank := sum(map(any, zip(*(row.blank for row in rows), strict=False))):
        notes.append(f"Photos flagged as blank in some row: {blank:,}. The notice is scored as their caption.")
    return notes
