"""The decoder of section 3.2: soft attention, a gate and an LSTM (Xu et al., 2015).

Shapes: B photos, each with K captions or beams; L features of size D.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.model.settings import AttendTellSettings
from raincap.networks.vocabulary import PAD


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
