"""A decoded frame as RGB, in the two ways of coding colour that FFmpeg's scaler refuses too (ITU-T H.273)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Plane = NDArray[np.float32]

_UNSPECIFIED, _RESERVED, _YCGCO, _BT2020_CL = 2, 3, 8, 10  # H.273's numbers for the matrix
_FULL_RANGE = 2


def to_rgb(raw: Any, width: int, height: int) -> NDArray[np.uint8]:
    size = {"width": width, "height": height, "interpolation": "AREA", "threads": 1}  # More cost more to start.
    if raw.colorspace == _RESERVED:  # Careless encoders write it, and players take it for no statement.
        raw.colorspace = _UNSPECIFIED
    if raw.colorspace not in (_YCGCO, _BT2020_CL):
        return raw.to_ndarray(format="rgb24", **size)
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
