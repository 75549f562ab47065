"""A result as a row, for photos, video, cameras and the server alike, and what the writer of every format does."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from raincap.errors import report
from raincap.model.result import Caption

LOW_CONFIDENCE = 0.37  # Below this, an output with no place for the number warns instead.

Row = dict[str, Any]
SidecarName = Literal["stem", "full"]  # a.xmp, or a.jpg.xmp
Span = tuple[float, float]  # the seconds of a video at which a caption starts and ends


def row_of(result: Caption | Exception, **about: object) -> Row:
    """The fields that say what the result is `about`, such as its path, and then its own."""
    if isinstance(result, Exception):
        return {**about, "error": str(result)}
    fields = asdict(rounded(result))
    return {**about, "caption": fields.pop("text"), **fields}


def rounded(caption: Caption) -> Caption:
    """With the numbers that its row shows, so that whatever is decided from them agrees with the row."""
    shares = {name: getattr(caption, name) for name in ("visibility", "confidence", "probability")}
    changes: Row = {name: round(float(share), 3) for name, share in shares.items() if share is not None}
    changes["objects"] = [
        {**each, "score": round(float(each["score"]), 3), "box": [round(float(side), 3) for side in each["box"]]}
        for each in caption.objects
    ]
    return replace(caption, **changes, tags={tag: round(float(chance), 3) for tag, chance in caption.tags.items()})


def doubt_about(caption: Caption) -> str | None:
    """Why a reader should not rely on the text, if there is a reason. With its guess withheld, the text is sure."""
    if caption.blank:
        return "blank frame, with nothing to describe"
    if caption.guess is None and caption.confidence is not None and caption.confidence < LOW_CONFIDENCE:
        return f"low confidence ({caption.confidence:.2f}), so the caption may be wrong"
    return None


@dataclass(frozen=True)
class Options:
    """What the user asked of an output."""

    file: Path | None = None
    overwrite: bool = False
    resume: bool = False
    sidecar_name: SidecarName | None = None
    video: bool = False  # The inputs are videos.
    prompt: str | None = None


class Writer:
    """Gives the text for each result. An output is `header`, those texts, and `ending`.

    A format defines `photo`, `timed` or both. `photo` may raise ImageError, which then becomes that photo's result.
    """

    header = ending = ""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        self.paths, self.options = paths, options
        self.captions = self.errors = 0  # so far

    @classmethod
    def choose_file(cls, named: Sequence[Path], photos: Sequence[Path], output: Path | None) -> Path | None:
        """The file to write, given the command's PATHs, the photos in them, and its --output."""
        return output

    def pending(self) -> list[Path]:
        """The inputs that need a caption, whatever the output holds."""
        return list(self.paths)

    def follow(self, first_line: str) -> None:
        """Keep to the columns of the file that begins with this line, to which the rows will be added."""

    def photo(self, path: Path, caption: Caption) -> str:
        raise NotImplementedError

    def timed(self, path: Path, caption: Caption, start: float, end: float) -> str:
        raise NotImplementedError

    def error(self, path: Path, error: Exception) -> str:
        """A format with no place for it reports it."""
        report(error)
        return ""
