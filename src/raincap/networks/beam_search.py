"""Beam search over many photos at once."""

import math

import torch
from torch import Tensor

from raincap.networks.attention_decoder import AttentionDecoder, Scene, State
from raincap.networks.vocabulary import END, PAD, START, UNKNOWN


@torch.no_grad()
def beam_search(
    decoder: AttentionDecoder, features: Tensor, beam: int, max_words: int, length_penalty: float = 0.0
) -> list[list[int]]:
    """The words of each photo's best caption, or of its best unfinished one if none ends.

    A caption that ends gives up its place in the beam, and a photo leaves the batch with its last place.
    """
    device, count = features.device, len(features)
    scene, state = decoder.begin(features, beam)
    photos = torch.arange(count, device=device)
    places = torch.full((count, 1), beam, device=device)
    ranks = torch.arange(beam, device=device)
    scores = torch.where(ranks == 0, 0.0, -math.inf).expand(count, -1)  # [B, K]; a dead beam has −∞
    captions = torch.full((count, beam, 1), START, device=device)
    best: list[tuple[float, list[int]]] = [(-math.inf, [])] * count

    for length in range(1, max_words + 1):
        state, _ = decoder.step(scene, state, captions[..., -1].masked_fill(scores.isinf(), PAD))
        log_p = decoder.head(state.hidden).log_softmax(-1)
        log_p[..., [PAD, START, UNKNOWN, *([END] if length == 1 else [])]] = -math.inf
        scores, chosen = (scores[..., None] + log_p).flatten(1).topk(beam)
        scores = scores.masked_fill(ranks >= places, -math.inf)
        parents = (torch.arange(len(photos), device=device)[:, None], chosen // log_p.shape[-1])
        captions = torch.cat([captions[parents], (chosen % log_p.shape[-1])[..., None]], 2)

        ended = (captions[..., -1] == END) & scores.isfinite()
        for row, rank in ended.nonzero().tolist():
            score, photo = scores[row, rank].item() / length**length_penalty, int(photos[row])
            if score > best[photo][0]:
                best[photo] = (score, captions[row, rank, 1:-1].tolist())
        scores, places = scores.masked_fill(ended, -math.inf), places - ended.sum(1, keepdim=True)
        going = scores.isfinite().any(1)
        photos, places, scores, captions = photos[going], places[going], scores[going], captions[going]
        state = State(*(part[parents][going] for part in state))
        if not going.all():
            scene = Scene(*(part[going] for part in scene))
        if not len(photos):
            break

    for row, photo in enumerate(photos.tolist()):
        if not best[photo][1]:
            best[photo] = (0.0, captions[row, scores[row].argmax(), 1:].tolist())
    return [words for _, words in best]
