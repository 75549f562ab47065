"""SmolVLM's language model (Llama). Beams, and captions in training, share one sequence through its mask."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from raincap.networks.adapters import LowRank
from raincap.networks.attention import attend_in_groups
from raincap.networks.smolvlm.checkpoint import Checkpoint

# The name of each adapter, and the layers of a block whose outputs it changes.
LAYERS = {
    "attend": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "widen": ("mlp.gate_proj", "mlp.up_proj"),
    "narrow": ("mlp.down_proj",),
}
EMBEDDINGS = "model.text_model.embed_tokens"

Style = Mapping[str, LowRank]


def layer_names(block: int, adapter: str) -> list[str]:
    return [f"model.text_model.layers.{block}.{name}" for name in LAYERS[adapter]]


class Memory:
    """The keys and values of the tokens so far, with room for `capacity` of them."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.blocks: dict[int, Tensor] = {}  # each [B, 2 × heads, capacity, head size]

    def extend(self, block: int, new: Tensor) -> Tensor:
        if block not in self.blocks:
            self.blocks[block] = new.new_empty(*new.shape[:2], self.capacity, new.shape[3])
        end = self.length + new.shape[2]
        self.blocks[block][:, :, self.length : end] = new
        return self.blocks[block][:, :, :end]

    def repeated(self, rows: int, room: int) -> "Memory":
        """So many copies of this one row, each with room for so many more tokens."""
        copies = Memory(self.length + room)
        for block, held in self.blocks.items():
            copies.extend(block, held[:, :, : self.length].expand(rows, -1, -1, -1))
        copies.length = self.length
        return copies

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, which may repeat."""
        for block, held in self.blocks.items():
            self.blocks[block] = held.new_empty(len(rows), *held.shape[1:])
            self.blocks[block][:, :, : self.length] = held[rows, :, : self.length]


class Language:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, style: Style) -> None:
        """`style` is folded into the weights, so that it costs nothing in use."""
        sizes = checkpoint.sizes.text_config
        self.embeddings = checkpoint.stored(f"{EMBEDDINGS}.weight")
        self.blocks = [_Block(checkpoint, number, dtype, style) for number in range(sizes.num_hidden_layers)]
        self.gain, self.epsilon = checkpoint["model.text_model.norm.weight"], sizes.rms_norm_eps
        self.head = checkpoint.linear(["lm_head" if "lm_head.weight" in checkpoint.files else EMBEDDINGS], dtype)
        size = self.blocks[0].head_size
        self.frequencies = sizes.rope_theta ** -(torch.arange(0, size, 2, device=checkpoint.device) / size)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embeddings[tokens].float()

    def __call__(
        self, inputs: Tensor, positions: Tensor, sees: Tensor, memory: Memory | None = None, style: Style | None = None
    ) -> Tensor:
        """The last hidden states [B, T, D]. `sees` [B or 1, T, all tokens] says what each input attends to."""
        angles = (positions[..., None] * self.frequencies).unsqueeze(-3)
        rotation = torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)
        mask = torch.zeros_like(sees, dtype=torch.float32).masked_fill_(~sees, -torch.inf)[:, None]
        for block in self.blocks:
            inputs = block(inputs, rotation, mask, memory, style or {})
        if memory:
            memory.length += inputs.shape[1]
        return inputs

    def read(self, inputs: Tensor, memory: Memory) -> Tensor:
        """Go on through `inputs` in order, each seeing all before it."""
        positions = memory.length + torch.arange(inputs.shape[1], device=inputs.device)
        sees = positions[:, None] >= torch.arange(memory.length + inputs.shape[1], device=inputs.device)
        return self(inputs, positions, sees[None], memory)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(F.rms_norm(hidden, self.gain.shape, self.gain, self.epsilon))


class _Block:
    def __init__(self, checkpoint: Checkpoint, number: int, dtype: torch.dtype, style: Style) -> None:
        sizes = checkpoint.sizes.text_config
        self.number, self.heads, self.epsilon = number, sizes.num_attention_heads, sizes.rms_norm_eps
        self.gains = [
            checkpoint[f"model.text_model.layers.{number}.{name}_layernorm.weight"]
            for name in ("input", "post_attention")
        ]
        self.layers = {
            name: checkpoint.linear(layer_names(number, name), dtype, partial(_styled, style.get(f"{name}{number}")))
            for name in LAYERS
        }
        self.head_size = self.layers["out"].inputs // self.heads

    def __call__(
        self, hidden: Tensor, rotation: tuple[Tensor, Tensor], mask: Tensor, memory: Memory | None, style: Style
    ) -> Tensor:
        def linear(name: str, inputs: Tensor) -> Tensor:
            adapter = style.get(f"{name}{self.number}")
            return self.layers[name](inputs) if adapter is None else self.layers[name](inputs) + adapter(inputs)

        def norm(which: int) -> Tensor:
            return F.rms_norm(hidden, hidden.shape[-1:], self.gains[which], self.epsilon)

        heads = linear("attend", norm(0)).unflatten(-1, (-1, self.head_size)).transpose(1, 2)  # [B, heads, T, size]
        shared = (heads.shape[1] - self.heads) // 2  # heads of keys, and of values
        turned = heads[:, :-shared]
        turned = turned * rotation[0] + turned.roll(self.head_size // 2, -1) * rotation[1]
        known = torch.cat([turned[:, self.heads :], heads[:, -shared:]], 1)
        key, value = (memory.extend(self.number, known) if memory else known).chunk(2, 1)
        attended = attend_in_groups(turned[:, : self.heads], key, value, mask)
        hidden = hidden + linear("out", attended.transpose(1, 2).flatten(2))
        gate, up = linear("widen", norm(1)).chunk(2, -1)
        return hidden + linear("narrow", F.silu(gate) * up)


def _styled(adapter: LowRank | None, weight: Tensor) -> Tensor:
    return weight if adapter is None else weight + adapter.matrix().to(weight.device)
