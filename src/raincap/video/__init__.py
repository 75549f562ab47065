"""Captions for video files and live cameras. Reading either needs the `video` extra.

for each in caption_video(raincap.load(), "clip.mp4"):
    print(each.start, each.end, each.text)
"""

from raincap.video.frames import VideoError
from raincap.video.timeline import TimedCaption, caption_video
from raincap.video.watching import LiveCaption, watch

__all__ = ["LiveCaption", "TimedCaption", "VideoError", "caption_video", "watch"]
