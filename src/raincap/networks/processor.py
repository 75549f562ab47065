"""What this CPU's instructions make quickest."""

import torch


def has_bfloat16() -> bool:
    """Whether it multiplies bfloat16 itself. Elsewhere PyTorch emulates that, slower than float32."""
    return _has("avx512_bf16")


def has_only_avx2() -> bool:
    return _has("avx2") and not (_has("avx512_f") or _has("avx_vnni"))


def _has(instructions: str) -> bool:
    """An older PyTorch does not say, and gets the code that suits any CPU."""
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get(instructions))
