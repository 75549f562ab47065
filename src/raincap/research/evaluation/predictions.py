"""A file of generated captions, and which reference image each of its rows is about."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import BaseModel, Field

from raincap.datasets import records
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.labels import Weather
from raincap.datasets.tokenizer import tokenize
from raincap.errors import DataError
from raincap.facts import TAGS
from raincap.media.paths import composed
from raincap.model.result import Caption

# How many folders of two paths agree, counted from the file upward, and whether their suffixes do.
_Strength = tuple[float, bool]
_ALL = float("inf")
_Chance = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Prediction:
    names: tuple[str, ...]  # The row's id, then its file name; either may be absent.
    caption: str | None  # None: captioning failed.
    row: records.Row = field(default_factory=dict, compare=False)


@dataclass
class Matching:
    """Captions by reference id, and the names of all that did not fit."""

    captions: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    rows: dict[str, records.Row] = field(default_factory=dict)  # that `captions` came from


class _Details(BaseModel):
    """What a row from `raincap caption` has beside its caption."""

    confidence: _Chance | None = None
    blank: bool = False
    scene: str = ""
    guess: str | None = None
    weather: Weather | None = None
    tags: dict[str, _Chance] = {}


def match_predictions(path: Path, references: Sequence[CaptionedImage]) -> Matching:
    """Pair JSON Lines, CSV or a COCO results list with its references. Two results for one image are a `DataError`."""
    text = records.read_text(path)
    rows = records.json_rows(path, text) if records.is_json(path, text) else records.table_rows(path, text)
    if not rows:
        raise DataError(f"{path} holds no results.")
    return match(path, [_prediction(where, row) for where, row in rows], references)


def _prediction(where: str, row: records.Row) -> Prediction:
    if "images" in row:
        raise DataError(f"{where}: this is a file of references. Give it as --references.")
    values = [row.get(key) for key in dict.fromkeys(("image_id", *records.FILE_FIELDS))]
    names = tuple(records.file_name(records.id_text(value)) for value in values if value not in (None, ""))
    if not names:
        raise DataError(f"{where} has no 'path' or 'image_id'.")
    if "/" in names[0]:  # The bare file name after it says less, and could fit another photo.
        names = names[:1]
    fields = records.caption_fields(row)
    if row.get("error") and not any(row[key] for key in fields):
        return Prediction(names, None)
    if len(fields) != 1 or not isinstance(row[fields[0]], str | None):
        raise DataError(f"{where}: {names[0]} must have exactly one 'caption', as text.")
    return Prediction(names, row[fields[0]] or "", row)


def results_in(matching: Matching, method: str) -> dict[str, Caption]:
    """Each matched caption, with whatever else its row says of the photo."""
    rows = [  # A CSV file has a column for each tag.
        (id, {"tags": {tag: row[tag] for tag in TAGS if row.get(tag) not in (None, "")}} | row)
        for id, row in matching.rows.items()
    ]
    details = records.read_fitting(_Details, rows, f"{method}'s")
    captions = matching.captions.items()
    return {id: Caption(text, method, **dict(more)) for (id, text), more in zip(captions, details, strict=True)}


def scored_text(result: Caption, *, scenes: bool) -> str:
    """The decoder's own sentence, which has no word of the weather; or else the caption as a user reads it."""
    return (result.guess or result.scene) if scenes else result.text


def match(path: Path, predictions: Sequence[Prediction], references: Sequence[CaptionedImage]) -> Matching:
    """`path` is where the predictions came from."""
    index = _Index(references)
    matching = Matching()
    claims: dict[str, list[tuple[_Strength, Prediction]]] = defaultdict(list)
    for prediction in predictions:
        if found := index.find(prediction):
            claims[found[0]].append((found[1], prediction))
        else:
            matching.unknown.append(prediction.names[0])
    repeated = []
    for reference in references:
        if reference.id not in claims:
            matching.missing.append(reference.id)
            continue
        ranked = sorted(claims[reference.id], key=lambda claim: claim[0], reverse=True)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            repeated.append(reference.id)
        # A weaker claim is another photo of the same name, such as snow/1.jpg beside rain/1.jpg.
        matching.unknown += [prediction.names[0] for _, prediction in ranked[1:]]
        caption = ranked[0][1].caption
        if caption is None:
            matching.failed.append(reference.id)
        else:
            matching.captions[reference.id], matching.rows[reference.id] = caption, ranked[0][1].row
            if not tokenize(caption):
                matching.empty.append(reference.id)
    if repeated:
        raise DataError(f"{path} has repeated results for: {records.name_some(repeated)}. Keep one of each.")
    return matching


class _Index:
    def __init__(self, references: Sequence[CaptionedImage]) -> None:
        # Results for Karpathy's Flickr sets, which have no COCO id, go by `imgid`.
        self._ids = {
            str(item.extra["imgid"]): item.id for item in references if "imgid" in item.extra and not item.id.isdigit()
        }
        self._ids.update({item.id: item.id for item in references})
        self._ids = {composed(name): id for name, id in self._ids.items()} | self._ids
        self._folders = {composed(item.path.parent.name) for item in references}
        self._by_stem: dict[str, list[CaptionedImage]] = defaultdict(list)
        for item in references:
            self._by_stem[composed(item.path.stem)].append(item)

    def find(self, prediction: Prediction) -> tuple[str, _Strength] | None:
        for name in prediction.names:
            if known := self._ids.get(name) or self._ids.get(composed(name)):
                return known, (_ALL, True)
            if found := self._find_path(PurePosixPath(composed(name))):
                return found
        return None

    def _find_path(self, path: PurePosixPath) -> tuple[str, _Strength] | None:
        """The reference whose path ends most like this one. A rainy copy may have another suffix."""
        namesakes = self._by_stem.get(path.stem, [])
        if path.parent.name and path.parent.name in self._folders:
            namesakes = [item for item in namesakes if composed(item.path.parent.name) == path.parent.name]
        ranked = sorted(((_strength(path, item.path), item.id) for item in namesakes), reverse=True)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            if ranked[0][0][0] == 0:  # Its folder is neither of theirs.
                return None
            raise DataError(f"The result '{path}' could be {ranked[1][1]} or {ranked[0][1]}. Give its folder too.")
        return (ranked[0][1], ranked[0][0]) if ranked else None


def _strength(result: PurePosixPath, reference: Path) -> _Strength:
    same_suffix = result.suffix == reference.suffix
    folders = zip(reversed(result.parts[:-1]), reversed(reference.absolute().parts[:-1]), strict=False)
    for agreeing, (ours, theirs) in enumerate(folders):
        if ours != composed(theirs):
            return agreeing, same_suffix
    return _ALL, same_suffix
