"""The names of the speeds. This imports nothing heavy, so the command's `--help` can list them."""

from typing import Literal, get_args

Speed = Literal["accurate", "balanced", "fast", "fastest"]  # A backbone with only one way to run ignores it.

SPEEDS: tuple[Speed, ...] = get_args(Speed)
