"""Beam search for a batch of photos. With one beam it is greedy decoding."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from raincap.networks.smolvlm.language import Language, Memory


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
    bias: Tensor | None = None  # added to the logits


def search(language: Language, memory: Memory, hidden: Tensor, limits: Limits) -> list[list[Hypothesis]]:
    """Each photo's ended hypotheses, or else those that ran out of tokens. A finished photo leaves the batch.

    `memory` holds the prompts, and `hidden` [B, 1, D] their last states. Every step adds a token for each
    beam to the one sequence, and the mask lets it see only its own forebears: so no keys are ever copied.
    """
    device, start, beam = hidden.device, memory.length, limits.beam
    results: list[list[Hypothesis]] = [[] for _ in hidden]
    beams = {photo: [Hypothesis()] for photo in range(len(hidden))}
    sees = torch.ones(len(hidden), 1, start, dtype=torch.bool, device=device)
    for step in range(limits.max_tokens):
        logits = language.logits(hidden)
        log_p = (logits if limits.bias is None else logits + limits.bias).log_softmax(-1)
        if step < limits.min_tokens:
            log_p[..., list(limits.ends)] = -torch.inf
        best = log_p.topk(min(beam + len(limits.ends), log_p.shape[-1]))
        rows, parents = [], []
        for row, (photo, scores, tokens) in enumerate(zip(list(beams), *(part.tolist() for part in best), strict=True)):
            going = _grow(beams[photo], scores, tokens, results[photo], limits)
            if len(results[photo]) >= beam or not going:
                del beams[photo]
            else:
                beams[photo] = [hypothesis for hypothesis, _ in going]
                rows.append(row)
                parents.append([parent for _, parent in going])
        if not beams or step + 1 == limits.max_tokens:
            break
        kept = torch.tensor(rows, device=device)
        if len(rows) < len(hidden):
            memory.keep(kept)
        own = torch.eye(len(parents[0]), dtype=torch.bool, device=device).expand(len(rows), -1, -1)
        sees = torch.cat([sees[kept[:, None], torch.tensor(parents, device=device)], own], 2)
        last = torch.tensor([[each.tokens[-1] for each in going] for going in beams.values()], device=device)
        hidden = language(language.embed(last), torch.tensor([start + step], device=device), sees, memory)
    return [ended or beams[photo] for photo, ended in enumerate(results)]


def _grow(
    beams: list[Hypothesis], scores: list[list[float]], tokens: list[list[int]], ended: list[Hypothesis], limits: Limits
) -> list[tuple[Hypothesis, int]]:
    """The best continuations, each with its parent's place. One that ends, and is among the best, joins `ended`."""
    candidates = [
        (Hypothesis((*parent.tokens, token), parent.log_p + score, token in limits.ends), place)
        for place, parent in enumerate(beams)
        for score, token in zip(scores[place], tokens[place], strict=True)
    ]
    candidates.sort(key=lambda candidate: -candidate[0].log_p)
    ended += [hypothesis for hypothesis, _ in candidates[: limits.beam] if hypothesis.ended]
    return [candidate for candidate in candidates if not candidate[0].ended][: limits.beam]
