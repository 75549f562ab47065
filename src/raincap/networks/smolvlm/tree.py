"""Texts that share their beginnings, packed into one sequence in which each token sees only what leads to it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Branch:
    places: range  # of its own tokens in the sequence
    path: list[int]  # the places of the tokens that lead to it, and then its own


class Tree:
    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.branches: list[Branch] = []

    def add(self, inputs: Tensor, parent: Branch | None = None) -> Branch:
        """Embeddings [T, D] that follow `parent`."""
        start = sum(map(len, self.inputs))
        places = range(start, start + len(inputs))
        self.inputs.append(inputs)
        self.branches.append(Branch(places, [*(parent.path if parent else ()), *places]))
        return self.branches[-1]

    def packed(self) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs [1, T, D], their positions [T], and what each sees [1, T, T]."""
        inputs = torch.cat(self.inputs)
        sees = torch.zeros(len(inputs), len(inputs), dtype=torch.bool, device=inputs.device)
        for branch in self.branches:
            sees[branch.places.start : branch.places.stop, branch.path] = True
        sees = sees.tril()
        return inputs[None], sees.sum(1) - 1, sees[None]
