"""Other people's methods: the photos that a restorer made, or the captions that a captioner wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raincap.datasets.captions import CaptionedImage
from raincap.datasets.records import name_some
from raincap.errors import DataError, ImageError, UsageError, report
from raincap.media.paths import composed, find_images, output_names
from raincap.model.result import Caption
from raincap.research.evaluation.predictions import Prediction, match, match_predictions, results_in
from raincap.research.evaluation.tables import PAPER_NAMES

_OUR_NAMES = {*PAPER_NAMES, "normalised", "input", "restored"}


@dataclass
class Rivals:
    """Each by its name, and then by a photo's id."""

    restored: dict[str, dict[str, Path]] = field(default_factory=dict)
    results: dict[str, dict[str, Caption]] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)  # each one's folder or file

    @property
    def files(self) -> list[Path]:
        return [*self.paths.values(), *(path for photos in self.restored.values() for path in photos.values())]

    def lacking(self, item: CaptionedImage) -> list[str]:
        """The names of those that have nothing for this photo."""
        return [name for kind in (self.restored, self.results) for name in kind if item.id not in kind[name]]

    def require(self, item: CaptionedImage) -> None:
        """Every method is scored on the same photos, so a photo that one lacks is left out for all."""
        if names := self.lacking(item):
            where = " or ".join(f"{self.paths[name]} ({name})" for name in names)
            raise ImageError(f"{item.id}: nothing for it in {where}")

    def check(self, items: Sequence[CaptionedImage]) -> None:
        """Say now what is missing, and not only after the whole evaluation."""
        for name, path in self.paths.items():
            missing = [item.id for item in items if name in self.lacking(item)]
            if len(missing) == len(items):
                raise DataError(f"{path} has nothing for these photos, by their names: {name_some(missing, 5)}")
            if missing:
                report(f"{path} lacks {len(missing):,} of the photos, so no row will have them: {name_some(missing)}")


def read_rivals(restored: Sequence[str], results: Sequence[str], photos: Sequence[CaptionedImage]) -> Rivals:
    """Each is given as NAME=PATH. `photos` are those that they were run on."""
    rivals = Rivals()
    for given in restored:
        name, folder = _named(given, "--restored", "DIR", rivals.paths)
        rivals.paths[name], rivals.restored[name] = folder, _restored_photos(folder, photos)
    for given in results:
        name, file = _named(given, "--results", "FILE", rivals.paths)
        rivals.paths[name], rivals.results[name] = file, results_in(match_predictions(file, photos), name)
    return rivals


def _named(given: str, option: str, kind: str, taken: Mapping[str, Path]) -> tuple[str, Path]:
    name, _, path = given.partition("=")
    if not (name := name.strip()) or not name.isprintable() or not path:
        raise UsageError(f"{option} {given}: expected NAME={kind}, where NAME is for the tables.")
    if name in _OUR_NAMES or name in taken:
        raise UsageError(f"{option} {given}: another row is called '{name}'. Choose another name.")
    return name, Path(path).expanduser()  # A shell leaves the ~ after an = as it is.


def _restored_photos(folder: Path, photos: Sequence[CaptionedImage]) -> dict[str, Path]:
    """A file is named as its photo is, or as `synth` and `derain` name their copies of it."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder.")
    stems = output_names([item.path for item in photos], tags=())
    copies = {composed(stems[item.path]): item.id for item in photos}
    files = []
    for file in find_images([folder]):
        inside = Path(*file.parts[len(folder.parts) :])
        name = copies.get(composed(inside.with_suffix("")), inside.as_posix())
        files.append(Prediction((name,), str(file)))
    return {id: Path(file) for id, file in match(folder, files, photos).captions.items()}
