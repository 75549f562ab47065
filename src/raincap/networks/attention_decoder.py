"""The decoder of section 3.2: soft attention, a gate and an LSTM (Xu et al., 2015); and its beam search.

Shapes: B photos, each with K captions or beams; L features of size D.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.model.settings import AttendTellSettings
from raincap.networks.vocabulary import END, PAD, START, UNKNOWN


class Scene(NamedTuple):
    """What the decoder needs of the features at every word, computed once."""

    keys: Tensor  # [B, L, attention]
    values: Tensor  # [B, L, context]


class State(NamedTuple):
    hidden: Tensor  # [B, K, hidden]
    cell: Tensor


def context_vector(values: Tensor, attention: Tensor) -> Tensor:
    """Eq. 2: ẑ = Σ αᵢ·aᵢ."""
    return attention @ values


def coverage_penalty(attention: Tensor) -> Tensor:
    """The doubly stochastic penalty on attention [..., words, L]: each feature should get 1 in all."""
    return (1 - attention.sum(-2)).square().mean()


class AttentionDecoder(nn.Module):
    def __init__(self, settings: AttendTellSettings, feature_size: int, words: int) -> None:
        super().__init__()
        context, hidden = settings.context or feature_size, settings.hidden
        self.project: nn.Module = nn.Identity()
        if settings.context:
            self.project = nn.Sequential(nn.Linear(feature_size, context), nn.ReLU())
        self.key, self.query = nn.Linear(context, settings.attention), nn.Linear(hidden, settings.attention)
        self.energy = nn.Linear(settings.attention, 1, bias=False)
        self.gate = nn.Linear(hidden, context)
        self.first_state = nn.Linear(context, 2 * hidden)
        self.embed = nn.Embedding(words, settings.embedding)
        self.lstm = nn.LSTMCell(settings.embedding + context, hidden)
        self.head = nn.Linear(hidden, words)
        nn.init.normal_(self.embed.weight, std=0.3)

    def begin(self, features: Tensor, copies: int) -> tuple[Scene, State]:
        values = self.project(features)
        first = self.first_state(values.mean(1)).float()[:, None].expand(-1, copies, -1)
        return Scene(self.key(values), values), State(*first.chunk(2, -1))

    def step(self, scene: Scene, state: State, words: Tensor) -> tuple[State, Tensor]:
        """Eq. 3, up to the output layer: read `words` [B, K]. Also returns the attention [B, K, L] (Fig. 4)."""
        energies = self.energy(F.relu(scene.keys[:, None] + self.query(state.hidden)[:, :, None], inplace=True))
        attention = energies[..., 0].softmax(-1)
        live = words != PAD  # Most of the work is in the LSTM, so captions that have ended skip it.
        hidden = state.hidden[live]
        context = self.gate(hidden).sigmoid() * context_vector(scene.values, attention)[live]
        updated = self.lstm(torch.cat([self.embed(words[live]), context], 1), (hidden, state.cell[live]))
        kept = (old.index_put((live,), new.float()) for old, new in zip(state, updated, strict=True))
        return State(*kept), attention * live[..., None]

    def forward(self, features: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Read `words` [B, K, T]. Returns the hidden state [B, K, T, hidden] and attention [B, K, T, L] at each."""
        scene, state = self.begin(features, words.shape[1])
        hiddens, attentions = [], []
        for column in words.unbind(2):
            state, attention = self.step(scene, state, column)
            hiddens.append(state.hidden)
            attentions.append(attention)
        return torch.stack(hiddens, 2), torch.stack(attentions, 2)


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
