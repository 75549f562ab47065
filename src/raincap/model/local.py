"""A pretrained model in a folder has no commit to be known by, so it is known by its contents."""

import hashlib
import os
from functools import cache
from pathlib import Path, PureWindowsPath


def digest(name: str | Path) -> str:
    """Of the folder's configuration and weights. Empty if `name` is no folder."""
    if not _is_folder(name):
        return ""
    files = filter(Path.is_file, [Path(name, "config.json"), *sorted(Path(name).glob("model*.safetensors"))])
    digests = [_file_digest(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(b"".join(digests)).hexdigest()


def model_id(name: str, folder: Path) -> str:
    """Equal for two pretrained models only if they are the same. A download's folder is named for its commit."""
    return digest(name) or f"{name}@{folder.name}"


def renewed_id(stored: str) -> str:
    """Release 0.1 gave a folder the id `path@name`. Any other string comes back as it is."""
    path, at, name = stored.rpartition("@")
    return (digest(path) if at and Path(path).name == name else "") or stored


def find_moved(name: str, near: Path, wanted: str) -> Path | None:
    """A folder that was moved along with `near`: the end of its old path, under `near` or a folder above."""
    if _is_folder(name):
        return None
    parts, near = PureWindowsPath(name).parts, near.resolve()  # That class splits either system's paths.
    places = (top.joinpath(*parts[start:]) for top in (near, *near.parents) for start in range(len(parts)))
    return next((place for place in places if digest(place) == wanted), None)


def _is_folder(name: str | Path) -> bool:
    return os.path.isdir(name)  # noqa: PTH112  Path.is_dir raises at a place that may not be looked at.


@cache
def _file_digest(path: Path, _size: int, _changed: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
