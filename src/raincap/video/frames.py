"""Decoding with PyAV, for files and streams alike: packets in, upright RGB out."""

from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from raincap.errors import RaincapError, import_extra
from raincap.media.hdr import Cicp, as_srgb
from raincap.system.cores import count_threads

Picture = NDArray[np.uint8]  # [H, W, 3]
Plane = NDArray[np.float32]

MAX_PIXELS = 40_000_000  # 8K video has 33 million.
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS), "threads": str(count_threads())}

# FFmpeg has many more, and some of those open whatever files and addresses their input names.
SELF_CONTAINED = (
    "mov,matroska,avi,flv,asf,ogg,mpegts,mpeg,mpegvideo,m4v,mxf,dhav,yuv4mpegpipe,h264,hevc,mjpeg,jpeg_pipe"
)

_WIDEST_PIXEL = 8  # times its height, or the other way round. A file that states more is wrong.
_SHORT_SIDE, _LONG_SIDE = 720, 1920  # More than any encoder here looks at.
_UNSPECIFIED, _RESERVED, _YCGCO, _BT2020_CL = 2, 3, 8, 10  # H.273's numbers for the matrix
_FULL_RANGE = 2


class VideoError(RaincapError):
    """A video or a camera cannot be read, or not to its end."""


def import_av() -> Any:
    return import_extra("av", "video", "Reading video")


def open_container(address: str | BinaryIO, options: dict[str, str], **settings: Any) -> Any:
    """`av.open`, for a file or a stream whose title may be in any encoding."""
    av = import_av()
    if av.__version__.startswith("18."):  # The last for Python 3.11. Later ones need no such argument, and refuse it.
        settings["metadata_errors"] = "replace"
    return av.open(address, options=DECODER_OPTIONS | options, **settings)


def check_size(codec: Any, name: str) -> None:
    if codec.width * codec.height > MAX_PIXELS:
        limit = f"the limit of {MAX_PIXELS / 1e6:g} megapixels a frame"
        raise VideoError(f"{name}: {codec.width}×{codec.height} is over {limit}")


def working_size(width: float, height: int) -> tuple[int, int]:
    scale = min(1, _SHORT_SIDE / min(width, height), _LONG_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


@dataclass(frozen=True)
class Frame:
    """A decoded frame. Most are never looked at, so it becomes RGB only on request."""

    raw: Any
    matrix: tuple[int, int, int, int]  # A pixel at (x, y) is shown at (a·x + c·y, b·x + d·y).
    pixel_width: float = 1.0  # over its height. Recorders and DV store fewer or more columns than are shown.
    source: str = "the video"

    def picture(self) -> Picture:
        try:
            pixels = to_rgb(self.raw, *working_size(self.raw.width * self.pixel_width, self.raw.height))
        except import_av().FFmpegError as error:
            coding = f"{self.raw.format.name}, colour matrix {self.raw.colorspace}"
            raise VideoError(
                f"{self.source}: its colours ({coding}) cannot be turned into RGB ({error.strerror})"
            ) from error
        a, b, c, d = self.matrix
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


class Decoder:
    """Decodes the video stream that a player would show, and goes on past damaged packets."""

    def __init__(self, container: Any, name: str) -> None:
        self._av = import_av()
        cover_art = self._av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
        if not streams:
            raise VideoError(f"{name}: holds no video")
        self.name, self.stream = name, max(streams, key=self._preference)
        codec = self.stream.codec_context
        if codec is None:
            raise VideoError(f"{name}: its video codec is not supported")
        check_size(codec, name)
        codec.options = dict(DECODER_OPTIONS)
        self.damaged = 0
        self._matrix: tuple[int, int, int, int] | None = None
        # Where the container contradicts the codec, it is right. Otherwise the shape may change along the way.
        stated = self.stream.sample_aspect_ratio
        self._pixel_width = stated if stated != codec.sample_aspect_ratio else None

    def _preference(self, stream: Any) -> tuple[bool, bool, bool, int]:
        """One that can be decoded, that moves, that is marked as the default, and then the largest."""
        codec = stream.codec_context
        default = bool(stream.disposition & self._av.stream.Disposition.default)
        return codec is not None, stream.frames != 1, default, codec.width * codec.height if codec else 0

    def decode(self, packet: Any) -> list[Frame]:
        """The frames that `packet` completes. None asks for those that the codec still holds."""
        try:
            decoded = self.stream.codec_context.decode(packet)
        except self._av.FFmpegError:
            self.damaged += 1
            return []
        if decoded and self._matrix is None:
            self._matrix = _display_matrix(decoded[0])
        width = float(self._pixel_width or self.stream.codec_context.sample_aspect_ratio or 1)
        width = width if 1 / _WIDEST_PIXEL <= width <= _WIDEST_PIXEL else 1.0
        return [Frame(raw, self._matrix, width, self.name) for raw in decoded if self._matrix]


def _display_matrix(raw: Any) -> tuple[int, int, int, int]:
    """Phones store the sensor's frames, and beside them how to turn and mirror them."""
    stored = raw.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(stored), np.int32)[:5].tolist()
    return a, b, c, d


def to_rgb(raw: Any, width: int, height: int) -> Picture:
    """In sRGB. FFmpeg's scaler undoes only the matrix, and leaves HDR and wide colours as they are."""
    coding = Cicp(raw.color_primaries, raw.color_trc)
    pixels = _unmixed(raw, width, height, "rgb48le" if coding.is_hdr else "rgb24")
    if pixels.dtype == np.uint16:  # The scaler's white is 255 × 256, which PQ would make 4% too dim.
        pixels = pixels.clip(max=0xFF00) + (pixels >> 8)
    return as_srgb(pixels, coding) if coding.needs_converting else pixels


def _unmixed(raw: Any, width: int, height: int, format: str) -> NDArray[Any]:
    """Also for the two matrices that FFmpeg's scaler refuses (ITU-T H.273)."""
    size = {"width": width, "height": height, "interpolation": "AREA", "threads": 1}  # More cost more to start.
    if raw.colorspace == _RESERVED:  # Careless encoders write it, and players take it for no statement.
        raw.colorspace = _UNSPECIFIED
    if raw.colorspace not in (_YCGCO, _BT2020_CL):
        return raw.to_ndarray(format=format, **size)
    # Told that both sides have one matrix and range, the scaler only resizes the planes.
    full = raw.color_range == _FULL_RANGE
    same = dict.fromkeys(["src_colorspace", "dst_colorspace"], "ITU709")
    same |= dict.fromkeys(["src_color_range", "dst_color_range"], "JPEG" if full else "MPEG")
    luma, first, second = raw.to_ndarray(format="yuv444p", **same, **size).astype(np.float32)
    black, luma_span, chroma_span = (0, 255, 255) if full else (16, 219, 224)
    if raw.colorspace == _YCGCO:
        planes = _from_ycgco((luma - black) / luma_span, (first - 128) / luma_span, (second - 128) / luma_span)
    else:
        planes = _from_constant_luminance(
            (luma - black) / luma_span, (first - 128) / chroma_span, (second - 128) / chroma_span
        )
    return np.rint(255 * np.dstack(planes).clip(0, 1)).astype(np.uint8)


def _from_ycgco(luma: Plane, green: Plane, orange: Plane) -> tuple[Plane, Plane, Plane]:
    return luma - green + orange, luma + green, luma - green - orange


def _from_constant_luminance(luma: Plane, cb: Plane, cr: Plane) -> tuple[Plane, Plane, Plane]:
    """BT.2020, table 4. Its luma is mixed in linear light, so that is where green is worked out."""
    red, blue = luma + cr * np.where(cr > 0, 0.9936, 1.7184), luma + cb * np.where(cb > 0, 1.5816, 1.9404)
    green = ((_linear(luma) - 0.2627 * _linear(red) - 0.0593 * _linear(blue)) / 0.6780).clip(0)
    return red, np.where(green < 0.018, 4.5 * green, 1.099 * green**0.45 - 0.099), blue


def _linear(signal: Plane) -> Plane:
    return np.where(signal < 0.081, signal / 4.5, ((signal.clip(0) + 0.099) / 1.099) ** (1 / 0.45))
