"""HDR and wide-gamut pixels as sRGB. Files name such colours by two numbers from ITU-T H.273, known as CICP."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from raincap.media.file_types import HEADER_BYTES, identify

Light = NDArray[np.float32]  # [..., 3], linear. White paper is 1.

_PQ, _HLG, _BT2020, _P3 = 16, 18, 9, 12
_WHITE = 203  # nits, by ITU-R BT.2408
_KNEE = 0.75  # Light above this is compressed, to make room for highlights.
_OVERSHOOT = 1.1  # Rounding and lossy coding push white up this far, which is no highlight.
_TO_SRGB = {
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_STRIP = 1 << 18  # pixels converted at a time
_LONGEST_HEADER = 1 << 24  # bytes


class Cicp(NamedTuple):
    primaries: int = 1
    transfer: int = 13
    full_range: int = 1

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def needs_converting(self) -> bool:
        return self.is_hdr or self.primaries in _TO_SRGB


def as_srgb(pixels: NDArray[Any], coding: Cicp) -> NDArray[np.uint8]:
    """From 8 or 16 bits, [H, W, 3]. A picture with no light above white comes out as its ordinary twin."""
    signal = np.linspace(0, 1, np.iinfo(pixels.dtype).max + 1)
    if not coding.full_range:
        signal = ((signal * 255 - 16) / 219).clip(0, 1)
    levels = _linear(signal, coding.transfer).astype(np.float32)

    def light(part: NDArray[Any]) -> Light:
        rgb = levels[part]
        if coding.transfer == _HLG:  # BT.2100's display of 1,000 nits
            rgb *= (rgb @ np.array([[0.2627], [0.6780], [0.0593]], np.float32)) ** 0.2 * (1000 / _WHITE)
        return (rgb @ np.array(_TO_SRGB.get(coding.primaries, np.eye(3)), np.float32).T).clip(0)

    flat = pixels.reshape(-1, 3)
    sample = light(flat[:: len(flat) // 20_000 | 1])
    peak = float(np.percentile(sample.max(1), 99)) / _OVERSHOOT if coding.is_hdr else 1
    strips = (_encoded(_rolled_off(light(flat[at : at + _STRIP]), peak)) for at in range(0, len(flat), _STRIP))
    return np.concatenate(list(strips)).reshape(pixels.shape)


def _linear(signal: NDArray[Any], transfer: int) -> NDArray[Any]:
    """BT.2100's PQ and HLG. Any other curve is taken for sRGB's."""
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        return ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125) * 10_000 / _WHITE
    if transfer == _HLG:
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _rolled_off(light: Light, peak: float) -> Light:
    """Reinhard's extended curve above the knee, which brings `peak` to white. Hues stay."""
    if peak <= 1:
        return light
    brightest = np.maximum(np.maximum(light[:, :1], light[:, 1:2]), light[:, 2:]).clip(_KNEE)
    over, most = (brightest - _KNEE) / (1 - _KNEE), (peak - _KNEE) / (1 - _KNEE)
    return light * (_KNEE + (1 - _KNEE) * over * (1 + over / most**2) / (1 + over)) / brightest


def _encoded(light: Light) -> NDArray[np.uint8]:
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal.clip(0, 1)).astype(np.uint8)


def coding_of(image: Image.Image) -> Cicp | None:
    """The photo's CICP, unless it is sRGB or its profile can convert it. Call this before the pixels are loaded."""
    with suppress(struct.error, LookupError, ValueError):  # Damaged metadata must not cost the photo.
        stated, profile = _stated(image), image.info.get("icc_profile")
        if stated.is_hdr or not profile:
            return stated if stated.needs_converting else None
        return coding if (coding := _of_profile(profile)).is_hdr else None
    return None


def _stated(image: Image.Image) -> Cicp:
    if nclx := image.info.get("nclx_profile"):  # HEIC
        return Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format in ("PNG", "AVIF") and (file := getattr(image, "fp", None)):  # Pillow passes theirs over.
        file.seek(0)
        if kind := identify(file.read(HEADER_BYTES)):
            return _of_png(file) if kind == "PNG" else _of_avif(file)
    return Cicp()


def _of_png(file: IO[bytes]) -> Cicp:
    at, kind = 8, b""
    while kind != b"IDAT":
        file.seek(at)
        length, kind, primaries, transfer, full_range = struct.unpack(">I4sBBxB", file.read(12))
        if kind == b"cICP":
            return Cicp(primaries, transfer, full_range)
        at += length + 12
    return Cicp()


def _of_avif(file: IO[bytes]) -> Cicp:
    """Of the primary picture. An ordinary one with a gain map comes with a second CICP, which is HDR."""
    file.seek(0)
    meta = dict(_boxes(dict(_boxes(file.read(_LONGEST_HEADER)))[b"meta"][4:]))
    properties = dict(_boxes(meta[b"iprp"]))
    listed, links = list(_boxes(properties[b"ipco"])), properties[b"ipma"]
    id_size, link_size, at = 4 if links[0] else 2, 1 + links[3] % 2, 8
    while int.from_bytes(links[at : at + id_size]) != int.from_bytes(meta[b"pitm"][4:]):
        at += id_size + 1 + link_size * links[at + id_size]
    for number in struct.unpack_from(f">{links[at + id_size]}{'BH'[link_size - 1]}", links, at + id_size + 1):
        kind, body = listed[number % (1 << 8 * link_size - 1) - 1]  # The top bit is a flag.
        if kind + body[:4] == b"colrnclx":
            return Cicp(*struct.unpack_from(">HH", body, 4))
    return Cicp()


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while (size := int.from_bytes(data[at : at + 4])) >= 8:
        yield data[at + 4 : at + 8], data[at + 8 : at + size]
        at += size


def _of_profile(profile: bytes) -> Cicp:
    """Little CMS would show an HDR profile's 10,000 nits as white. Before ICC 4.4, only its name says what it is."""
    table = struct.iter_unpack(">4sII", profile[132 : 132 + 12 * int.from_bytes(profile[128:132])])
    tags = {name: slice(at, at + size) for name, at, size in table}
    if b"cicp" in tags:
        return Cicp(*profile[tags[b"cicp"]][8:10])
    name = profile[tags[b"desc"]].replace(b"\0", b"")
    transfer = _HLG if b"HLG" in name else _PQ if re.search(rb"PQ|ST.?2084", name) else 0
    return Cicp(_P3 if b"P3" in name else 1 if b"709" in name else _BT2020, transfer)
