"""Scoring a trial: each method beside the others, with intervals and paired tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from raincap.captioner import Captioner
from raincap.engines.methods import METHODS
from raincap.errors import DataError
from raincap.model.folder import Manifest, StageName
from raincap.research.evaluation.factuality import all_facts
from raincap.research.evaluation.fidelity import Meter
from raincap.research.evaluation.metrics import Scorer, Scores
from raincap.research.evaluation.plan import Plan, group_by
from raincap.research.evaluation.results import Comparison, Figures, Group, Row, Tracking
from raincap.research.evaluation.rivals import Rivals
from raincap.research.evaluation.statistics import (
    mean_interval,
    paired_test,
    ratio_interval,
    spearman_interval,
    won_back,
)
from raincap.research.evaluation.trial import REFERENCE, Arm, Trial, run_trial

_AS_DERAIN = "Every restorer is captioned from the photos that it writes: `derained` from those of `raincap derain`."


def compare_methods(
    captioner: Captioner,
    plan: Plan,
    arms: Sequence[Arm],
    *,
    rivals: Rivals | None = None,
    scenes: bool | None = None,
    meteor: bool = False,
    by: Sequence[str] = (),
    cache_folder: Path | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Comparison:
    """`by` names metadata fields to give figures for. `scenes` says which text of a result is scored.

    By default that is the decoder's own sentence in rain, which the references do not mention. But a file of results
    is scored as it is written, as `raincap score` scores it, and then so is every other row.
    """
    rivals, twins, folder = rivals or Rivals(), plan.twins, captioner.folder
    scenes = bool(plan.rains and not rivals.results) if scenes is None else scenes
    meter = Meter() if plan.rains and (twins or rivals.restored) else None
    trial = run_trial(captioner, plan, arms, rivals, meter, scenes=scenes, cache_folder=cache_folder, advance=advance)
    if not trial.items:
        raise DataError(f"No photo could be scored. The first: {trial.errors[0]}")
    truth = [(text,) for text in trial.captions[REFERENCE]] if twins else trial.references
    # A model that adds no words to its decoder's, on a set with one kind of reference, has only one score.
    as_written = [[result.text for result in results] for results in trial.results.values()]
    same = as_written == list(trial.captions.values()) and trial.references == [item.captions for item in trial.items]
    scorer = Scorer(truth, text="caption" if same else "scene")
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
        settings={
            "model": folder.path.absolute().name,
            "weights": folder.fingerprint,
            **plan.settings,
            "speed": captioner.engine.speed,
            "engine": captioner.engine.name,
        },
        papers_model=is_the_papers(folder.manifest),
        signature=first.signature,
        variants=first.variants,
        notes=[*first.notes.values(), *_notes(rows, twins), *[_AS_DERAIN] * bool(rivals.restored)],
        photos=[item.id for item in trial.items],
        errors=[*map(str, trial.errors), *plan.unpaired],
        rows=rows,
        groups=groups,
        references="twins" if twins else "captions",
        fidelity=meter.figures() if meter else {},
    )


def is_the_papers(model: Manifest) -> bool:
    """Whether it has the paper's networks, trained with the paper's losses and no others, at whatever size."""

    def losses(stage: StageName) -> set[str]:
        recipe = model.stages[stage].recipe if stage in model.stages else {}
        others = {key: recipe.get(key) for key in ("direction", "squared")} | {"depths": any(recipe.get("depths", ()))}
        return {name for name, weight in (recipe.get("losses", {}) | others).items() if weight}

    networks = (model.backbone.kind, model.restorer.design) == ("attend-tell", "pix2pix")
    ours = model.clear_below or model.stages.keys() - {"target", "restorer", "source", "match"}
    return networks and not ours and losses("restorer") <= {"layers"} and not losses("match") | losses("source")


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
