"""SmolVLM's language model (Llama). Beams, and captions in training, share one sequence through its mask."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raincap.model import smolvlm
from raincap.model.smolvlm import SmolVLMFiles
from raincap.networks.adapters import Adapters, Frozen


class Llama:
    def __init__(
        self, model: SmolVLMFiles, device: torch.device, dtype: torch.dtype, style: Mapping[str, np.ndarray]
    ) -> None:
        """`style` is folded into the weights."""
        self.model, self.device = model, device
        self.blocks = [_Block(model, number, device, dtype, style) for number in range(model.text.num_hidden_layers)]
        self.gain = torch.as_tensor(model.checkpoint[f"{smolvlm.TEXT}.norm.weight"], device=device)
        self.head = Frozen(model.checkpoint.linear(model.head), device, dtype)

    @torch.inference_mode()
    def __call__(
        self,
        inputs: np.ndarray,
        positions: np.ndarray,
        sees: np.ndarray,
        wanted: Sequence[int],
        past: Sequence[Tensor] = (),
    ) -> tuple[np.ndarray, list[Tensor]]:
        """As a `search.Language`."""
        states, known = self.forward(torch.as_tensor(inputs, device=self.device), positions, sees, past, {})
        return self.logits(states[:, list(wanted)]).cpu().numpy(), known

    def forward(
        self, hidden: Tensor, positions: np.ndarray, sees: np.ndarray, past: Sequence[Tensor], learning: Adapters
    ) -> tuple[Tensor, list[Tensor]]:
        """The last states, with the adapters that are being trained. `positions` is [T], or [B, 1, T]."""
        cosines, sines = (torch.as_tensor(each, device=self.device) for each in self.model.rotation(positions))
        mask = torch.as_tensor(np.where(sees, np.float32(0), np.float32(-np.inf))[:, None], device=self.device)
        known = []
        for number, block in enumerate(self.blocks):
            hidden, held = block(hidden, cosines, sines, mask, past[number] if past else None, learning)
            known.append(held)
        return hidden, known

    def logits(self, states: Tensor) -> Tensor:
        return self.head(F.rms_norm(states, self.gain.shape, self.gain, self.model.text.rms_norm_eps))


class _Block:
    def __init__(
        self,
        model: SmolVLMFiles,
        number: int,
        device: torch.device,
        dtype: torch.dtype,
        style: Mapping[str, np.ndarray],
    ) -> None:
        self.heads, self.head_size = model.text.num_attention_heads, model.head_size
        self.epsilon = model.text.rms_norm_eps
        self.gains = [torch.as_tensor(gain, device=device) for gain in model.text_gains(number)]
        sites = {part: smolvlm.text_site(number, part) for part in smolvlm.TEXT_PARTS}
        self.layers = {part: Frozen(model.adapted(at, style), device, dtype, at.adapter) for part, at in sites.items()}

    def __call__(
        self, hidden: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor, past: Tensor | None, learning: Adapters
    ) -> tuple[Tensor, Tensor]:
        def linear(part: str, inputs: Tensor) -> Tensor:
            return self.layers[part].adapted(inputs, learning)

        def norm(which: int) -> Tensor:
            return F.rms_norm(hidden, hidden.shape[-1:], self.gains[which], self.epsilon)

        heads = linear("qkv", norm(0)).unflatten(-1, (-1, self.head_size)).transpose(1, 2)  # [B, heads, T, size]
        shared = (heads.shape[1] - self.heads) // 2  # heads of keys, and of values
        turned = heads[:, :-shared] * cosines + heads[:, :-shared].roll(self.head_size // 2, -1) * sines
        known = torch.cat([turned[:, self.heads :], heads[:, -shared:]], 1)  # [B, keys and values, T, size]
        known = known if past is None else torch.cat([past, known], 2)
        key, value = known.chunk(2, 1)
        attended = attend_in_groups(turned[:, : self.heads], key, value, mask)
        hidden = hidden + linear("out", attended.transpose(1, 2).flatten(2))
        gate, up = linear("mlp_up", norm(1)).chunk(2, -1)
        return hidden + linear("mlp_down", F.silu(gate) * up), known


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """As `scaled_dot_product_attention` on [B, heads, T, size], where several heads share their keys and values."""
    if query.is_mps:  # There PyTorch 2.6 ignores `enable_gqa`, and Metal ends the process.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
