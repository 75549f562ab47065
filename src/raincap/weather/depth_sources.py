"""Where a photo's depth comes from: the built-in prior, a folder of maps, or a depth model."""

import os
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from raincap.errors import ImageError, UsageError, is_out_of_memory
from raincap.media.file_types import HEADER_BYTES, SUFFIXES, identify
from raincap.media.images import MAX_PIXELS, count_pixels, load_image
from raincap.media.paths import composed, is_hidden
from raincap.weather.depth import RECOMMENDED_MODEL, from_inverse
from raincap.weather.equation import Pixels

# Gives a 2-D map of any size that is larger where the scene is farther, or None for the built-in prior.
DepthSource = Callable[[Image.Image, Path], Pixels | None]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ARRAYS = (".npy", ".npz", ".pfm")  # In order of preference, and all before an image, which may be a preview.
_GREY_SLACK = 8  # 8-bit levels by which lossy compression may part the channels of a grey map.


def open_depth(spec: str, *, bright_is_near: bool = False, device: str = "cpu") -> DepthSource:
    """Open "prior", a folder of depth maps, or a Hugging Face depth model by name or folder.

    `bright_is_near` says that the maps hold inverse depth. `device` is where a model runs.
    """
    folder = Path(spec)
    is_folder = spec not in ("", "prior") and folder.is_dir()
    if is_folder and not (any(folder.glob("*.safetensors")) or any(folder.glob("preprocessor_config.json"))):
        return DepthMaps(folder, bright_is_near)
    if bright_is_near:
        raise UsageError(f"Only a folder of depth maps can be read as bright-is-near, and '{spec}' is not one.")
    if spec == "prior":
        return _prior
    if not is_folder and (not _HUB_NAME.fullmatch(spec) or folder.exists()):
        raise UsageError(f"The depth '{spec}' is not 'prior', a folder, or a model's name such as {RECOMMENDED_MODEL}.")
    from raincap.weather.depth_model import DepthModel  # Imports torch.

    return DepthModel(spec, device)


def _prior(photo: Image.Image, path: Path) -> None:
    """The prior is random, so it is drawn with the rest of the weather."""
    return None


class DepthMaps:
    """Maps named after their photos, in one folder or in subfolders named like the photos' own."""

    def __init__(self, folder: Path, bright_is_near: bool = False) -> None:
        self.folder, self.bright_is_near = folder, bright_is_near
        self.files = sorted(
            Path(parent, name)
            for parent, _, names in os.walk(folder)
            for name in names
            if Path(name).suffix.lower() in SUFFIXES.union(_ARRAYS)
            and not any(map(is_hidden, Path(parent, name).relative_to(folder).parts))
        )
        if not self.files:
            raise UsageError(
                f"{folder} holds neither depth maps (images, or .npy, .npz or .pfm files) nor a depth model."
            )
        self._by_place: dict[tuple[str, ...], list[Path]] = {}
        for file in self.files:
            self._by_place.setdefault(_place(file.relative_to(folder)), []).append(file)

    def __call__(self, photo: Image.Image, path: Path) -> Pixels:
        file = self._find(path)
        try:
            values = _read_array(file) if file.suffix.lower() in (".npy", ".npz") else _read_picture(file)
            if not np.isfinite(values).all():
                raise ImageError(f"{file}: holds NaN or infinite values")
            if self.bright_is_near:
                return from_inverse(values)
            if values.min() < 0 or not values.any():
                raise ImageError(f"{file}: {'holds negative values' if values.any() else 'is zero everywhere'}")
        except ImageError as error:
            raise ImageError(f"{path}: bad depth map {error}") from error
        return values

    def _find(self, path: Path) -> Path:
        """The map that shares the longest end of the photo's path. An array wins over its preview."""
        *folders, stem = _place(Path(os.path.abspath(path)))  # noqa: PTH100  A link keeps its own name.
        for name, start in product((stem, composed(path.name), f"{stem}_depth"), range(len(folders) + 1)):
            files = self._by_place.get((*folders[start:], name), [])
            for suffix in _ARRAYS:
                files = [file for file in files if file.suffix.lower() == suffix] or files
            if len(files) > 1:
                raise ImageError(f"{path}: has several depth maps, {' and '.join(map(str, files))}")
            if files:
                return files[0]
        raise ImageError(f"{path}: no depth map such as {self.folder / path.stem}.png or .npy")


def _place(path: Path) -> tuple[str, ...]:
    return tuple(map(composed, (*path.parent.parts, path.stem)))


def _read_array(file: Path) -> Pixels:
    try:  # Neither way unpickles, and a memory map reads only the header yet.
        array = _unzip(file) if file.suffix.lower() == ".npz" else np.lib.format.open_memmap(file, mode="r")
    except Exception as error:  # A damaged header raises whatever its parser does.
        if isinstance(error, ImageError) or is_out_of_memory(error):
            raise
        raise ImageError(f"{file}: not a readable array of numbers ({error})") from error
    return _one_channel(array, file)


def _unzip(file: Path) -> np.ndarray:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if len(names) != 1 and "depth.npy" not in names:
            raise ImageError(f"{file}: holds {len(names)} arrays, and none is called 'depth'")
        member = archive.getinfo(names[0] if len(names) == 1 else "depth.npy")
        if member.file_size > 8 * MAX_PIXELS:
            raise ImageError(f"{file}: unpacks to more than the limit of {8 * MAX_PIXELS // 1_000_000} MB")
        with archive.open(member) as content:
            return np.lib.format.read_array(content, allow_pickle=False)


def _read_picture(file: Path) -> Pixels:
    """OpenCV keeps every bit, and reads numbers of any range. `load_image` does neither, but knows what is wrong."""
    values = None
    with suppress(OSError, cv2.error):
        if file.is_file():
            data = np.fromfile(file, np.uint8)
            numbers = file.suffix.lower() == ".pfm" or identify(data[:HEADER_BYTES].tobytes()) == "TIFF"
            if not numbers or (count_pixels(file) or 0) > MAX_PIXELS:
                load_image(file)
            values = cv2.imdecode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    return _one_channel(np.asarray(load_image(file)) if values is None else values, file)


def _one_channel(array: np.ndarray, file: Path) -> Pixels:
    shape = array.shape
    if array.ndim == 4 and shape[0] == 1:  # A batch of one, as a depth model gives it.
        array = array[0]
    if array.ndim == 3 and array.shape[2] != 1 and (array.shape[0] == 1 or array.shape[0] == 3 != array.shape[2]):
        array = array.transpose(1, 2, 0)
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[2] not in (1, 3) or array.dtype.kind not in "uif" or not array.size:
        raise ImageError(f"{file}: expected H×W numbers, not {array.dtype} of shape {shape}")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise ImageError(f"{file}: is larger than the limit of {MAX_PIXELS // 1_000_000} megapixels")
    if array.shape[2] == 3:
        white = np.iinfo(array.dtype).max if array.dtype in (np.uint8, np.uint16) else np.abs(array).max()
        if np.ptp(array, axis=2).max() > _GREY_SLACK * (white / 255):
            raise ImageError(f"{file}: is in colour; save the depth itself, as grey or as .npy")
    with np.errstate(over="ignore"):  # What overflows is refused as infinite.
        return np.array(array[..., array.shape[2] // 2], dtype=np.float32, order="C")
