"""Beam search for a batch of photos. With one beam it is greedy decoding."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

_SPARE = 24  # more tokens for each beam, in place of those that may be refused


class Language(Protocol):
    """One pass of a language model, which is all that an engine knows of writing."""

    def __call__(
        self,
        inputs: np.ndarray,
        positions: np.ndarray,
        sees: np.ndarray,
        wanted: Sequence[int],
        past: Sequence[Any] = (),
    ) -> tuple[np.ndarray, list[Any]]:
        """The logits [B, wanted, V] at some places of `inputs` [B, T, D], and the `past` for the next pass.

        `positions` is [T]. `sees` [B or 1, T, all tokens] says what each input attends to. `past` holds the keys
        and values of the earlier tokens, in the engine's own arrays, each with a row for each photo.
        """


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...] = ()
    log_p: float = 0.0
    ended: bool = False


@dataclass(frozen=True)
class Limits:
    beam: int
    max_tokens: int
    ends: Collection[int]  # Any of these tokens ends a hypothesis.
    min_tokens: int = 0
    bias: np.ndarray | None = None  # added to the logits
    avoid: Collection[tuple[int, ...]] = ()  # No hypothesis holds any of these runs of tokens.
    refuses: Callable[[int, tuple[int, ...]], bool] | None = None  # given a prompt's number and a hypothesis's tokens


def search(
    language: Language,
    embed: Callable[[Sequence[int]], np.ndarray],
    prompts: np.ndarray,
    limits: Limits,
    on_step: Callable[[Hypothesis], None] | None = None,
) -> list[list[Hypothesis]]:
    """For each prompt [B, T, D], the ended hypotheses, or else those that ran out of tokens: none if all were refused.

    Every step adds a token for each beam to the one sequence, and the mask lets it see only its own forebears: so
    beams share their keys and values. A finished photo leaves the batch. `on_step` is shown the best one so far.
    """
    count, start = prompts.shape[:2]
    logits, past = language(prompts, np.arange(start), np.tri(start, dtype=bool)[None], [start - 1])
    results: list[list[Hypothesis]] = [[] for _ in range(count)]
    beams = {photo: [Hypothesis()] for photo in range(count)}
    sees = np.ones((count, 1, start), bool)
    for step in range(limits.max_tokens):
        rows, parents = [], []
        for row, photo in enumerate(list(beams)):
            going = _grow(photo, beams[photo], *_likeliest(logits[row], beams[photo], limits), results[photo], limits)
            if len(results[photo]) >= limits.beam or not going:
                del beams[photo]
            else:
                beams[photo] = [hypothesis for hypothesis, _ in going]
                rows.append(row)
                parents.append([parent for _, parent in going])
        if not beams or step + 1 == limits.max_tokens:
            break
        if on_step:
            on_step(next(iter(beams.values()))[0])
        if len(rows) < len(logits):
            for number, held in enumerate(past):  # One at a time, so that they are never all in memory twice.
                past[number] = held[rows]
        width = limits.beam
        own = np.broadcast_to(np.eye(width, dtype=bool), (len(rows), width, width))
        sees = np.concatenate([sees[np.array(rows)[:, None], parents], own], 2)
        last = embed([each.tokens[-1] for going in beams.values() for each in going]).reshape(len(rows), width, -1)
        logits, past = language(last, np.full(width, start + step), sees, range(width), past)
    return [ended or beams.get(photo, []) for photo, ended in enumerate(results)]


def _likeliest(
    logits: np.ndarray, beams: list[Hypothesis], limits: Limits
) -> tuple[list[list[float]], list[list[int]]]:
    """For each beam's logits [beams, V], the log-probabilities of enough tokens to fill the beam, and those tokens."""
    logits = logits if limits.bias is None else logits + limits.bias
    log_p = logits - logits.max(1, keepdims=True)
    log_p -= np.log(np.exp(log_p).sum(1, keepdims=True))
    if len(beams[0].tokens) < limits.min_tokens:
        log_p[:, list(limits.ends)] = -np.inf
    for row, beam in zip(log_p, beams, strict=True):
        row[[run[-1] for run in limits.avoid if (*beam.tokens, run[-1])[-len(run) :] == run]] = -np.inf
    count = min(limits.beam + len(limits.ends) + _SPARE * bool(limits.refuses), log_p.shape[1])
    tokens = np.sort(log_p.argpartition(-count)[:, -count:])
    return np.take_along_axis(log_p, tokens, 1).tolist(), tokens.tolist()


def _grow(
    photo: int,
    beams: list[Hypothesis],
    scores: list[list[float]],
    tokens: list[list[int]],
    ended: list[Hypothesis],
    limits: Limits,
) -> list[tuple[Hypothesis, int]]:
    """The best continuations, each with its parent's place. One that ends, and is among the best, joins `ended`."""
    candidates = [
        (Hypothesis((*parent.tokens, token), parent.log_p + score, token in limits.ends), place)
        for place, parent in enumerate(beams)
        for score, token in zip(scores[place], tokens[place], strict=True)
        if parent.log_p > -np.inf
    ]
    candidates.sort(key=lambda candidate: -candidate[0].log_p)
    allowed = (each for each in candidates if not (limits.refuses and limits.refuses(photo, each[0].tokens)))
    going: list[tuple[Hypothesis, int]] = []
    for rank, (hypothesis, place) in enumerate(allowed):
        if not hypothesis.ended:
            going.append((hypothesis, place))
        elif rank < limits.beam:
            ended.append(hypothesis)
        if len(going) == limits.beam:
            break
    return going + [(replace(each, log_p=-np.inf), place) for each, place in going[:1]] * (limits.beam - len(going))
