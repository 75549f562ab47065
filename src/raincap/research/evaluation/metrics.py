"""Caption scores in the COCO scorer's keys and scale, with intervals and a signature."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raincap import __version__
from raincap.datasets.tokenizer import tokenize
from raincap.errors import RaincapError, UsageError
from raincap.research.evaluation import meteor as meteors
from raincap.research.evaluation import statistics
from raincap.research.evaluation.overlap import BLEU_COLUMNS, NgramReferences, bleu, rouge_l

BLEU_KEYS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4")
CIDER_MIN_IMAGES = 10


@dataclass(frozen=True, eq=False)
class Scores:
    values: dict[str, float | None]  # None: not asked for, or see `notes`.
    per_image: dict[str, np.ndarray]  # The metrics that are means over images. Always has CIDEr and ROUGE_L.
    intervals: dict[str, tuple[float, float]]  # 95%
    notes: dict[str, str]  # Why a metric that was asked for has no value.
    variants: dict[str, str]  # Which METEOR each METEOR key holds.
    signature: str
    bleu_statistics: np.ndarray  # (images, 10)

    def part(self, places: list[int]) -> "Scores":
        """The scores of some of the images. CIDEr keeps the whole set's document frequencies."""
        counts = self.bleu_statistics[places]
        per_image = {key: column[places] for key, column in self.per_image.items()}
        values, intervals = _summary(counts, per_image, self.notes)
        values = dict.fromkeys(self.values) | values
        return replace(self, values=values, per_image=per_image, intervals=intervals, bleu_statistics=counts)


class Scorer:
    """Scores one caption for each image against that image's references."""

    def __init__(self, references: Sequence[Sequence[str]], *, text: str = "caption") -> None:
        """`text` says, for the signature, which text of each result will be scored."""
        if not len(references) or any(isinstance(group, str) or not len(group) for group in references):
            raise UsageError("Scoring needs at least one image, and a list of reference captions for each.")
        self._references = [[tokenize(caption) for caption in group] for group in references]
        self._ngrams = NgramReferences(self._references)
        self._description = f"{_describe(self._references)}|text:{text}"

    def score(self, candidates: Sequence[str], *, meteor: bool = False, coco_meteor: bool = False) -> Scores:
        """Score captions given in the references' order.

        `meteor` fills METEOR with NLTK's variant; `coco_meteor` adds METEOR_COCO, which runs Java.
        """
        images = len(self._references)
        if isinstance(candidates, str) or len(candidates) != images:
            raise UsageError(f"Expected a list of {images} captions, one for each image.")
        tokens = [tokenize(caption) for caption in candidates]
        counts, cider = self._ngrams.compare(tokens)
        per_image = {"ROUGE_L": np.array(list(map(rouge_l, tokens, self._references))), "CIDEr": cider}
        values: dict[str, float | None] = dict.fromkeys([*BLEU_KEYS, "METEOR", *per_image])
        notes, variants = {}, {}
        if images < CIDER_MIN_IMAGES:
            notes["CIDEr"] = (
                f"CIDEr weighs words by their rarity among the references, which is meaningless "
                f"with fewer than {CIDER_MIN_IMAGES} images (this set has {images})."
            )
        for key, wanted, compute in (
            ("METEOR", meteor, meteors.nltk_meteor),
            ("METEOR_COCO", coco_meteor, meteors.coco_meteor),
        ):
            if not wanted:
                continue
            try:
                result = compute(tokens, self._references)
            except RaincapError as error:
                values[key], notes[key] = None, str(error)
                continue
            values[key], variants[key] = result.value, result.variant
            if result.per_image is not None:
                per_image[key] = result.per_image
        signature = "|".join(
            [
                f"raincap:{__version__}|{self._description}|tok:ptb|case:lower|cider:d",
                *(f"{key.lower()}:{variant}" for key, variant in variants.items()),
                f"bootstrap:{statistics.RESAMPLES}|seed:{statistics.SEED}",
            ]
        )
        found, intervals = _summary(counts, per_image, notes)
        return Scores(values | found, per_image, intervals, notes, variants, signature, counts)


def compare(a: Scores, b: Scores) -> dict[str, float]:
    """Two-sided p-values for the difference between two systems scored by the same `Scorer`."""
    images = len(a.bleu_statistics)
    if len(b.bleu_statistics) != images:
        raise UsageError("A paired test needs both systems scored on the same images.")
    keys = [key for key in a.per_image if a.values[key] is not None and b.values.get(key) is not None]
    first, second = (np.column_stack([side.bleu_statistics, *map(side.per_image.__getitem__, keys)]) for side in (a, b))
    p_values = statistics.permutation_test(first, second, lambda means: _figures(means, images))
    return dict(zip([*BLEU_KEYS, *keys], p_values.tolist(), strict=True))


def _summary(
    counts: np.ndarray, per_image: dict[str, np.ndarray], unfit: Container[str]
) -> tuple[dict[str, float | None], dict[str, tuple[float, float]]]:
    """The value and the interval of BLEU, and of each metric that is a mean over images and not `unfit`."""
    means = {key: column for key, column in per_image.items() if key not in unfit}
    figures = [*bleu(counts.sum(axis=0)).tolist(), *(float(column.mean()) for column in means.values())]
    values = dict(zip([*BLEU_KEYS, *means], figures, strict=True))
    if len(counts) < 2:  # Every resample of one image is that image.
        return values, {}
    samples = _figures(statistics.resampled_means(np.column_stack([counts, *means.values()])), len(counts))
    return values, dict(zip(values, map(statistics.percentile_interval, samples.T), strict=True))


def _figures(means: np.ndarray, images: int) -> np.ndarray:
    """BLEU-1 to 4 and then the other metrics, from the column means of the BLEU statistics and those metrics."""
    totals = np.rint(means[..., :BLEU_COLUMNS] * images)
    return np.concatenate([bleu(totals), means[..., BLEU_COLUMNS:]], axis=-1)


def _describe(references: list[list[list[str]]]) -> str:
    """The size of a reference set, and a digest that does not depend on its order."""
    sizes = sorted({len(group) for group in references})
    text = "\n".join(sorted("\t".join(sorted(map(" ".join, group))) for group in references))
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    per_image = f"{sizes[0]}-{sizes[-1]}" if len(sizes) > 1 else str(sizes[0])
    return f"images:{len(references)}|refs:{per_image}|set:{digest}"
