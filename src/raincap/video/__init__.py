"""Captions for video files and live cameras. Reading either needs the `video` extra.

for each in caption_video(raincap.load(), "clip.mp4"):
    print(each.start, each.end, each.text)
"""

import importlib
from typing import TYPE_CHECKING, Any

from raincap.video.frames import VideoError
from raincap.video.timeline import TimedCaption, caption_video

if TYPE_CHECKING:
    from raincap.cameras.loop import LiveCaption, watch

__all__ = ["LiveCaption", "TimedCaption", "VideoError", "caption_video", "watch"]


def __getattr__(name: str) -> Any:
    """The live names are in `cameras`, which builds on this package."""
    if name not in ("LiveCaption", "watch"):
        raise AttributeError(f"module 'raincap.video' has no attribute '{name}'")
    return getattr(importlib.import_module("raincap.cameras.loop"), name)
