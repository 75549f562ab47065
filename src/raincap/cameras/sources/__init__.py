"""The kinds of live source, and which of them an address names."""

import os
from collections.abc import Sequence

from raincap.cameras.sources.folders import Folder
from raincap.cameras.sources.samples import Listener, Source, SourceOptions
from raincap.cameras.sources.streams import Stream
from raincap.cameras.sources.web import HttpStream
from raincap.errors import UsageError
from raincap.system.urls import check_url, fingerprint, public_name
from raincap.video.frames import VideoError


def kind_of(address: str) -> type[Source]:
    """Whatever is nothing else is a folder, which need not be there yet: a share may be mounted later."""
    if "://" in address:
        url = check_url(address, ("rtsp", "rtsps", "http", "https"), public_name(address))
        return HttpStream if url.startswith("http") else Stream
    is_webcam = address.isdecimal() or address.startswith(("webcam:", "/dev/video", "/dev/v4l/"))
    return Stream if is_webcam and not os.path.isdir(address) else Folder  # noqa: PTH112


def name_among(address: str, addresses: Sequence[str]) -> str:
    """What to call a camera that was given no name. Its state is kept under it, so their order must not matter."""
    name = kind_of(address).name_of(address)
    has_twin = "://" in address and any(other != address and public_name(other) == name for other in addresses)
    return f"{name} ({fingerprint(address)})" if has_twin else name


def check_source(address: str, *, may_be_missing: bool = False) -> None:
    """Unlike pathlib, os.path never raises an error that quotes the address."""
    if kind_of(address) is not Folder or os.path.isdir(address):  # noqa: PTH112
        return
    if os.path.isfile(address):  # noqa: PTH113
        raise UsageError(f"{address} is a file; caption it with `raincap caption`, or watch its folder")
    if not may_be_missing:
        raise VideoError(f"{public_name(address)}: no such folder; nor is it a URL or a webcam's number")


def open_source(address: str, options: SourceOptions, listener: Listener) -> Source:
    """Nothing is read until its samples are asked for."""
    return kind_of(address)(address, options, listener)
