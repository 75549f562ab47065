"""The table of output formats. A new one is a subclass of `rows.Writer`, and a line here."""

import pkgutil
from pathlib import Path
from typing import NamedTuple

from raincap.errors import UsageError
from raincap.outputs.rows import Writer


class OutputFormat(NamedTuple):
    name: str
    writer: str  # Named, not imported: some writers need NumPy, which `--help` need not wait for.
    suffixes: tuple[str, ...] = ()  # of an --output that implies it; the first is the usual one
    video: bool = False  # It takes video too.
    subtitles: bool = False  # It takes one video, and nothing else.
    sidecar: bool = False  # It writes beside each photo.
    note: str = ""  # for `--help`

    def writer_class(self) -> type[Writer]:
        return pkgutil.resolve_name(f"raincap.outputs.{self.writer}")


FORMATS = (
    OutputFormat("text", "writers:TextWriter", (".txt",), video=True),
    OutputFormat("jsonl", "writers:JsonLinesWriter", (".jsonl",), video=True),
    OutputFormat("csv", "writers:CsvWriter", (".csv",)),
    OutputFormat("coco", "writers:CocoWriter", (".json",)),
    OutputFormat("html", "gallery:GalleryWriter", (".html", ".htm")),
    OutputFormat("imagefolder", "writers:ImageFolderWriter"),
    OutputFormat("txt-sidecar", "sidecars:SidecarWriter", sidecar=True),
    OutputFormat("xmp-sidecar", "sidecars:AltTextWriter", sidecar=True, note="alt text"),
    OutputFormat("xmp-description", "sidecars:DescriptionWriter", sidecar=True, note="for photo managers"),
    OutputFormat("vtt", "writers:VttWriter", (".vtt",), video=True, subtitles=True),
    OutputFormat("srt", "writers:SrtWriter", (".srt",), video=True, subtitles=True),
)


def formats_for(*, video: bool) -> dict[str, OutputFormat]:
    return {each.name: each for each in FORMATS if (each.video if video else not each.subtitles)}


def choose_format(name: str | None, output: Path | None = None, *, video: bool = False) -> OutputFormat:
    """With no name, the one that the output's suffix implies, or else the default."""
    fitting, suffix = formats_for(video=video), output.suffix.lower() if output else ""
    implied = (each.name for each in (fitting.values() if video else FORMATS) if suffix in each.suffixes)
    name = name or next(implied, "jsonl" if video else "text")
    if name not in fitting:
        theirs, ours = ("photos", "video") if video else ("video", "photos")
        raise UsageError(f"the {name} format is for {theirs}; for {ours} choose from: {', '.join(fitting)}")
    return fitting[name]
