"""From a photo's features and facts to what a person reads: its caption, or the answer to a prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from raincap.engines.interface import Engine
from raincap.facts import Facts
from raincap.model.confidence import confidence, confidence_in_facts
from raincap.model.decoding import OnText
from raincap.model.grounding import unfit_for_scene
from raincap.model.prompts import asks_openly, words_of
from raincap.model.request import NOT_UNDERSTOOD, Request
from raincap.model.result import NOTHING_TO_SEE, Caption
from raincap.model.sentences import CANNOT_TELL, Sentence
from raincap.model.wording import NOT_A_PHOTO, compose, what_is_sure

_SURE_TAG = 0.65  # A caption that is in doubt also leaves out weather, night and floods that are less likely.
_LEAST_KNOWN = 0.7  # of the words of an open prompt. All those of a closed question must be English.


def respond(
    engine: Engine,
    features: np.ndarray,
    facts: Facts,
    requests: Sequence[Request],
    method: str,
    on_text: Callable[[str], None] | None = None,
) -> list[Caption]:
    """To each request about one photo. The closed questions share a pass. `on_text` is given pieces of a long text."""
    asked = [each for request in requests if request.question for each in request.question.for_decoder(facts)]
    asked = list(dict.fromkeys(asked))
    chances = dict(zip(asked, engine.decoder.chances(features, asked), strict=True)) if asked else {}
    results = []
    for request in requests:
        if request.prompt is None:
            result = caption_from(engine, engine.caption(features[None], [facts])[0], facts, method)
        elif not _is_understood(engine, request, facts):
            results.append(_result(Sentence(NOT_UNDERSTOOD, 0.0), facts, method))
            continue
        elif request.question:
            result = _result(request.question.answer(facts, chances.__getitem__), facts, method)
        else:
            said = engine.decoder.go_on(features, facts, request, "", _in_pieces(on_text))
            results.append(_result(said if said.text else Sentence(CANNOT_TELL, 0.0), facts, method))
            continue
        if request.detail and not result.guess and result.text != CANNOT_TELL:
            # Begun with the short text, the long one agrees with it, and does not dwell on what restoring left behind.
            longer = engine.decoder.go_on(features, facts, request, result.text, _in_pieces(on_text))
            result = replace(result, text=longer.text, scene=longer.text if request.prompt else result.scene)
        results.append(result)
    return results


def respond_to_batch(
    engine: Engine, features: np.ndarray, facts: Sequence[Facts], request: Request, method: str
) -> list[Caption]:
    """To one request about several photos. Their short captions share their passes."""
    if request == Request():
        said = zip(engine.caption(features, facts), facts, strict=True)
        return [caption_from(engine, sentence, known, method) for sentence, known in said]
    return [respond(engine, *each, [request], method)[0] for each in zip(features, facts, strict=True)]


def caption_from(engine: Engine, said: Sentence, facts: Facts, method: str) -> Caption:
    """The decoder's sentence with the weather added; or, if that is in doubt, only what is sure."""
    result, fit = _result(said, facts, method), engine.folder.manifest.confidence
    if not facts.tags:
        return result
    if facts.graphic:
        return replace(result, text=NOT_A_PHOTO, scene=NOT_A_PHOTO, confidence=None, guess=said.text or None)
    sureness = confidence(said, facts, fit)
    if not said.text or unfit_for_scene(said.text, facts) or (fit and sureness is not None and sureness < fit.least):
        sure = replace(facts, tags={tag: chance * (chance >= _SURE_TAG) for tag, chance in facts.tags.items()})
        scene, text = compose(what_is_sure(facts), sure)
        return replace(result, text=text, scene=scene, confidence=confidence_in_facts(facts), guess=said.text or None)
    scene, text = compose(said.text, facts)
    return replace(result, text=text, scene=scene, confidence=sureness)


def blank(method: str) -> Caption:
    return Caption(NOTHING_TO_SEE, method, confidence=0.0, blank=True)


def _result(said: Sentence, facts: Facts, method: str) -> Caption:
    return Caption(
        said.text,
        method,
        facts.visibility,
        said.certainty,
        weather=facts.weather if "rain" in facts.tags else None,
        tags=dict(facts.tags),
        probability=said.probability,
        objects=facts.findings.objects if facts.findings else [],
        count=said.count,
    )


def _is_understood(engine: Engine, request: Request, facts: Facts) -> bool:
    if request.question:
        words = words_of(" ".join(request.question.for_decoder(facts)))
        return all(engine.decoder.knows(word) for word in words)
    known = [engine.decoder.knows(word) for word in words_of(request.prompt or "")]
    return asks_openly(request.prompt or "") and sum(known) >= _LEAST_KNOWN * len(known)


def _in_pieces(on_text: Callable[[str], None] | None) -> OnText | None:
    """Turns the decoder's text so far into what is new in it."""
    sent = 0

    def relay(so_far: str) -> None:
        nonlocal sent
        if on_text and len(so_far) > sent:
            on_text(so_far[sent:])
            sent = len(so_far)

    return relay if on_text else None
