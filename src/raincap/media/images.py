"""The one door for photos: whatever comes in leaves as upright 8-bit sRGB."""

import io
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from raincap.errors import ImageError, RaincapError, import_extra, is_out_of_memory
from raincap.media import hdr, jpeg
from raincap.media.file_types import HEADER_BYTES, PILLOW_FORMATS, RAW_SUFFIXES, identify
from raincap.media.paths import on_disk
from raincap.system.storage import atomic_path
from raincap.system.urls import without_secrets


class SupportsArray(Protocol):
    def __array__(self) -> NDArray[Any]: ...


ImageSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | SupportsArray
)

MAX_PIXELS = 120_000_000

_FLOAT_SLACK = 0.01  # Rounding and resampling leave floats a little outside 0..1.
_CHANNELS = (1, 3, 4)
_LONGEST_SIDES: dict[str | None, int] = {"JPEG": jpeg.LONGEST_SIDE, "AVIF": 32_768}  # that their decoders take


def load_image(source: ImageSource, *, at_least: int | None = None) -> Image.Image:
    """Return a new, fully decoded, upright 8-bit RGB image with no metadata.

    An array is H×W, H×W×C or C×H×W with 1, 3 or 4 channels. Its type gives its range: 0..1 for
    floats and bool, 0..65535 for uint16, and 0..255 for every other integer type.
    With `at_least`, a large JPEG is decoded at the least scale that leaves both sides that long.
    """
    with open_image(source, at_least=at_least) as image:
        return normalise(image, colours_of(image))


@contextmanager
def open_image(source: ImageSource, *, at_least: int | None = None) -> Iterator[Image.Image]:
    """Yield the image as it is stored, with its metadata. Whatever goes wrong in the block is its ImageError."""
    try:
        with _pillow_settings(), ExitStack() as files:
            yield _open(source, at_least, files)
    except Exception as error:  # Decoders meet damaged data with almost every exception type.
        raise ImageError(f"{describe(source)}: {_cause(error, describe(source))}") from error


def read_error(path: Path, *, at_least: int | None = None) -> ImageError | None:
    """Why the photo cannot be read, if it cannot."""
    try:
        load_image(path, at_least=at_least)
    except ImageError as error:
        return error
    return None


def count_pixels(path: Path) -> int | None:
    """From the header alone. None if that takes more than a look."""
    try:
        with _pillow_settings(), _open_path(path) as file:
            width, height = Image.open(file, formats=PILLOW_FORMATS).size
    except Image.DecompressionBombError:
        return MAX_PIXELS + 1
    except Exception:
        return None
    return width * height


def to_float(image: Image.Image) -> NDArray[np.float32]:
    """Return H×W×3 values in 0..1."""
    array = np.array(image if image.mode == "RGB" else load_image(image), dtype=np.float32)
    array /= 255
    return array


def from_float(array: NDArray[Any]) -> Image.Image:
    """Clip to 0..1 and round to 8 bits. H×W and H×W×1 give grey, H×W×3 gives RGB."""
    return Image.fromarray(_to_bytes(array[..., 0] if array.shape[2:] == (1,) else array, 1))


def save_png(image: Image.Image, path: Path) -> None:
    with atomic_path(path) as partial:
        image.save(partial, format="PNG", compress_level=1)


def describe(source: object) -> str:
    """What to call a photo in a message."""
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        return without_secrets(name) if re.match(r"\w\w+:[/\\]", name) else name
    stated = getattr(source, "filename", None) or getattr(source, "name", None)
    return stated if isinstance(stated, str) else f"<{type(source).__name__}>"


def _cause(error: Exception, name: str) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return _too_large(min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)))
    if "security limit" in str(error).lower():  # libheif's
        return f"larger than a limit of the HEIC decoder ({str(error).strip()})"
    if "MAX_TEXT_" in str(error):  # Pillow's, for a PNG
        return f"its metadata is larger than the limit of {PngImagePlugin.MAX_TEXT_MEMORY >> 20} MB"
    if is_out_of_memory(error):
        return "not enough memory to decode it"
    if system := getattr(error, "strerror", None):
        return str(system)
    if Path(name).suffix.lower() in RAW_SUFFIXES and os.path.lexists(name):
        return "camera raw files are not supported; export it as JPEG or TIFF"
    return str(error) if isinstance(error, RaincapError) else f"damaged or cut off ({str(error).strip()})"


def _open(source: Any, at_least: int | None, files: ExitStack) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str | os.PathLike):
        return _decode(files.enter_context(_open_path(source)), at_least)
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(source), at_least)
    if isinstance(source, io.TextIOBase):
        raise ImageError("the file is open as text; open it with mode 'rb'")
    if hasattr(source, "read"):
        return _decode(io.BytesIO(source.read()), at_least)
    if hasattr(source, "__array__"):
        return _from_array(source)
    raise ImageError("expected a path, bytes, a binary file, a PIL image or an array")


def _open_path(source: str | os.PathLike[str]) -> IO[bytes]:
    path = on_disk(Path(os.fsdecode(source)))
    if path.is_dir():
        readable = os.access(path, os.R_OK | os.X_OK)
        raise ImageError("is a folder, not an image" if readable else "no permission to read this folder")
    if not path.exists():
        is_url = str(path).startswith(("http:", "https:"))
        raise ImageError("URLs are not fetched; download the photo first" if is_url else "no such file")
    if not path.is_file():  # Opening a pipe would wait for a writer forever.
        raise ImageError("is not a regular file")
    return path.open("rb")


def _decode(file: IO[bytes], at_least: int | None) -> Image.Image:
    header = file.read(HEADER_BYTES)
    if not header:
        raise ImageError("the file is empty")
    file.seek(0)
    kind = identify(header)
    if kind in ("AVIF", "HEIC"):
        _check_stated_sizes(file, kind)
    if kind == "HEIC":
        # Not through register_heif_opener(), which would change Pillow for the whole program.
        heic: Image.Image = import_extra("pillow_heif", "heic", "Reading HEIC").HeifImageFile(file)
        return heic
    try:
        image = Image.open(file, formats=PILLOW_FORMATS)
    except UnidentifiedImageError as error:
        if kind:
            raise ImageError(f"damaged, cut off or an unsupported kind of {kind}") from error
        raise ImageError(f"not an image in a supported format ({', '.join(PILLOW_FORMATS)}, HEIC)") from error
    _check_size(*image.size, kind)
    return _open_jpeg(file, image.width * image.height, at_least) if kind == "JPEG" else image


def _open_jpeg(file: IO[bytes], pixels: int, at_least: int | None) -> Image.Image:
    file.seek(0)
    image, *others = (Image.open(io.BytesIO(data), formats=["JPEG"]) for data in jpeg.endings(file.read(), pixels))
    if any(other.tobytes() != image.tobytes() for other in others):
        raise EOFError("its last scan is incomplete")
    if at_least and not others:
        image.draft(None, (at_least, at_least))
    return image


def _check_stated_sizes(file: IO[bytes], kind: str) -> None:
    """The AVIF and HEIC decoders call a file that is over their limits damaged."""
    for width, height in re.findall(rb"\0\0\0\x14ispe\0{4}(....)(....)", file.read(1 << 16), re.DOTALL):
        _check_size(int.from_bytes(width) or 1, int.from_bytes(height) or 1, kind)
    file.seek(0)


def _too_large(limit: int) -> str:
    return f"larger than the limit of {limit / 1e6:g} megapixels; scale it down first"


def _check_size(width: int, height: int, kind: str | None = None) -> None:
    if width * height == 0:
        raise ImageError("has no pixels")
    if width * height > MAX_PIXELS:
        raise ImageError(f"{width}×{height} is {_too_large(MAX_PIXELS)}")
    if kind in _LONGEST_SIDES and max(width, height) > _LONGEST_SIDES[kind]:
        raise ImageError(f"{width}×{height} is longer than the limit of {_LONGEST_SIDES[kind]:,} pixels for {kind}")


def colours_of(image: Image.Image) -> hdr.Cicp | bytes | None:
    """What the stored values mean: CICP, or an ICC profile. Call it before the pixels are loaded."""
    return hdr.coding_of(image) or image.info.get("icc_profile")


def normalise(image: Image.Image, profile: hdr.Cicp | bytes | None) -> Image.Image:
    """Upright 8-bit RGB, converted from `profile` to sRGB. With no profile, the colours stay as they are stored."""
    _check_size(*image.size)
    image.load()
    orientation = _orientation(image)  # After load(), which has already turned a TIFF.
    colour, alpha = _split_alpha(image)
    rgb = _to_srgb(colour, profile)
    if alpha is not None:
        rgb = Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)
    rgb.info = {}  # So that loading the result again neither turns nor converts it again.
    if orientation in range(2, 9):  # Only this tag is passed on, as Pillow fails on writing damaged ones back.
        rgb.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(rgb, in_place=True)
    return rgb


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Damaged metadata must not cost the photo.
        return None


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Return 8-bit colour in the image's own colour space, and its opacity if it has one."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        levels = _to_bytes(values, _white_level(image, values))
        if _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0:
            levels = 255 - levels  # Zero is white, which Pillow handles only up to 8 bits.
        key = image.info.get("transparency")
        return Image.fromarray(levels), None if key is None else Image.fromarray(values != key)
    if not image.has_transparency_data:
        return image, None
    if image.mode in ("1", "L", "LA", "La"):
        grey = image.convert("LA")
        return grey.getchannel("L"), grey.getchannel("A")
    rgba = image.convert("RGBA")
    return rgba.convert("RGB"), rgba.getchannel("A")


def _tiff_tag(image: Image.Image, tag: int) -> object:
    return getattr(image, "tag_v2", {}).get(tag)


def _white_level(image: Image.Image, values: NDArray[Any]) -> int:
    """The value that means white in a grey image of more than 8 bits."""
    if _tiff_tag(image, ExifTags.Base.BitsPerSample) == (12,):
        return 4095
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return 65535
    # Modes I and F state no range, so take the smallest usual one that holds the values.
    low, high = _extremes(values)
    for white in (1, 255, 65535) if image.mode == "F" else (255, 65535):
        if low >= -0.25 * white and high <= 1.25 * white:
            return white
    raise ImageError(f"grey values run from {low:g} to {high:g}; save it with 8 or 16 bits")


def _to_srgb(image: Image.Image, profile: hdr.Cicp | bytes | None) -> Image.Image:
    if isinstance(profile, hdr.Cicp):
        return Image.fromarray(hdr.as_srgb(np.asarray(image.convert("RGB")), profile))
    if profile:
        # A profile that is damaged, or made for another colour space, is ignored.
        with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
            colour = image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
            embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            transform = ImageCms.buildTransform(embedded, ImageCms.createProfile("sRGB"), colour.mode, "RGB")
            if colour.mode != "RGB" or changes_colours(transform):
                return transform.apply(colour)
    return image.convert("RGB")


def changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    """Most embedded profiles are sRGB under some name. Converting those only adds time and rounding."""
    cube = np.mgrid[0:256:51, 0:256:51, 0:256:51].reshape(3, 1, -1).T
    converted = transform.apply(Image.fromarray(cube.astype(np.uint8)))
    return bool(np.abs(np.asarray(converted) - cube).max() > 2)


def _from_array(source: SupportsArray) -> Image.Image:
    try:
        array = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ImageError(f"cannot be read as an array ({error})") from error
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in _CHANNELS):
        raise ImageError(f"shape {array.shape} is not H×W, H×W×C or C×H×W with 1, 3 or 4 channels")
    _check_size(array.shape[1], array.shape[0])
    if array.shape[2:] == (1,):
        array = array[..., 0]
    return Image.fromarray(array if array.dtype == np.uint8 else _to_bytes(array, _array_white(array)))


def _array_white(array: NDArray[Any]) -> int:
    """The value that means white for the array's type. Values outside the range are an error."""
    kind = array.dtype.kind
    if kind not in "buif":
        raise ImageError(f"values of type {array.dtype} are not pixels")
    white = 1 if kind in "bf" else 65535 if (kind, array.itemsize) == ("u", 2) else 255
    low, high = _extremes(array)
    if low < -_FLOAT_SLACK or high > white + _FLOAT_SLACK:
        fix = "divide by 255, or clip" if kind == "f" else "use uint16 for 16-bit values"
        raise ImageError(f"{array.dtype} values must lie in 0..{white}, not {low:g}..{high:g}; {fix}")
    return white


def _extremes(array: NDArray[Any]) -> tuple[float, float]:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise ImageError("holds NaN or infinite values")
    return low, high


def _to_bytes(array: NDArray[Any], white: int) -> NDArray[np.uint8]:
    scaled = np.array(array, dtype=np.float32)
    scaled *= 255 / white
    np.clip(scaled, 0, 255, out=scaled)
    return np.rint(scaled, out=scaled).astype(np.uint8)


_scope_lock = threading.Lock()
_scope = ExitStack()
_readers = 0


@contextmanager
def _pillow_settings() -> Iterator[None]:
    """Hide Pillow's warnings on size and metadata, and let one text of a PNG be as long as all of them may be.

    Both settings belong to the process, so threads share one scope and the last one out ends it.
    """
    global _readers
    with _scope_lock:
        if _readers == 0:
            _scope.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"PIL\.")
            _scope.callback(setattr, PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_CHUNK)
            PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # An editor's history can pass 1 MB.
        _readers += 1
    try:
        yield
    finally:
        with _scope_lock:
            _readers -= 1
            if _readers == 0:
                _scope.close()
