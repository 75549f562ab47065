"""The metrics of shared words: BLEU and CIDEr-D, for all images at once on integer arrays, and ROUGE-L."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

ORDERS = 4
BLEU_COLUMNS = 2 * ORDERS + 2
CIDER_SIGMA = 6.0  # words
ROUGE_BETA = 1.2
_SHIFT = 32  # Two ids are packed into one int64 key.
_LOW = (1 << _SHIFT) - 1

Tokens = Sequence[str]


@dataclass(frozen=True)
class _Counts:
    """How often each n-gram of one order occurs in each sentence: a sparse matrix, sorted by row."""

    sentence: np.ndarray
    gram: np.ndarray
    count: np.ndarray


@dataclass(frozen=True)
class _Order:
    """What the references hold of one n-gram order."""

    counts: _Counts
    image_gram: np.ndarray  # The key (image, n-gram) of each entry in `counts`.
    idf: np.ndarray  # By n-gram id, then one more value for n-grams that no reference has.
    norm: np.ndarray  # The length of each reference's tf-idf vector.


class NgramReferences:
    """Reference captions, counted once and then compared with any number of systems."""

    def __init__(self, references: Sequence[Sequence[Tokens]]) -> None:
        sentences = [sentence for group in references for sentence in group]
        self._sizes = np.array([len(group) for group in references])
        self._image = np.repeat(np.arange(len(references)), self._sizes)
        self._lengths = np.array([len(sentence) for sentence in sentences])
        self._words: dict[str, int] = {}
        self._grams: list[np.ndarray] = []
        self._orders = [self._weigh(counts) for counts in _count(sentences, self._words, self._grams)]

    def _weigh(self, counts: _Counts) -> _Order:
        image_gram = self._image[counts.sentence] << _SHIFT | counts.gram
        distinct, _ = np.unique(image_gram, return_counts=True)
        images_with_gram = np.append(np.bincount(distinct & _LOW), 1)
        idf = np.log(len(self._sizes) / images_with_gram)
        return _Order(counts, image_gram, idf, _norms(counts, idf[counts.gram], len(self._lengths)))

    def compare(self, candidates: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray]:
        """Each image's BLEU statistics (images, 10), for `bleu`, and its CIDEr-D (images,)."""
        images = len(candidates)
        lengths = np.array([len(candidate) for candidate in candidates])
        matched = []
        cosines = np.zeros(len(self._lengths))
        all_counts = _count(candidates, dict(self._words), list(self._grams))
        for order, ours in zip(self._orders, all_counts, strict=True):
            theirs = order.counts
            position, shared = _find(ours.sentence << _SHIFT | ours.gram, order.image_gram)
            position, their_count = position[shared], theirs.count[shared]
            clipped = np.minimum(ours.count[position], their_count)

            best = np.zeros(len(ours.count), dtype=np.int64)
            np.maximum.at(best, position, clipped)
            matched.append(np.bincount(ours.sentence, best, images))

            products = clipped * their_count * order.idf[theirs.gram[shared]] ** 2
            dot = np.bincount(theirs.sentence[shared], products, len(cosines))
            our_norm = _norms(ours, order.idf.take(ours.gram, mode="clip"), images)
            scale = our_norm[self._image] * order.norm
            cosines += dot / np.where(scale > 0, scale, 1)

        # The COCO scorer takes a sentence's length to be its number of bigrams.
        gap = np.maximum(lengths - 1, 0)[self._image] - np.maximum(self._lengths - 1, 0)
        similarity = cosines / ORDERS * np.exp(-(gap**2) / (2 * CIDER_SIGMA**2))
        cider = 10 * np.bincount(self._image, similarity) / self._sizes
        offered = [np.maximum(lengths - order, 0) for order in range(ORDERS)]
        return np.column_stack([*matched, *offered, lengths, self._closest_lengths(lengths)]), cider

    def _closest_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """For each image, the reference length nearest the candidate's; the shorter on a tie."""
        keys = np.abs(self._lengths - lengths[self._image]) << _SHIFT | self._lengths
        return np.minimum.reduceat(keys, np.cumsum(self._sizes) - self._sizes) & _LOW


def bleu(totals: np.ndarray) -> np.ndarray:
    """Corpus BLEU-1 to 4 (..., 4) from statistics summed over images (..., 10).

    The columns are n-grams matched (4), n-grams offered (4), the length and the reference length.
    The two small constants are the COCO scorer's: they decide the score when an order has no match.
    """
    precisions = (totals[..., :ORDERS] + 1e-15) / (totals[..., ORDERS : 2 * ORDERS] + 1e-9)
    shortfall = (totals[..., -1:] + 1e-9) / (totals[..., -2:-1] + 1e-15)
    brevity = np.exp(np.minimum(0, 1 - shortfall))
    return brevity * np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, ORDERS + 1))


def _count(sentences: Sequence[Tokens], words: dict[str, int], grams: list[np.ndarray]) -> Iterator[_Counts]:
    """Count each order in turn. Ids come from `words` and `grams`, and what is new gets the next ones.

    An n-gram's key is the id of its first n − 1 words with the id of its last. `grams` holds each
    order's sorted keys, and is filled here if it is empty.
    """
    word = np.array([words.setdefault(token, len(words)) for tokens in sentences for token in tokens], np.int64)
    lengths = np.array([len(tokens) for tokens in sentences])
    sentence = np.repeat(np.arange(len(sentences)), lengths)
    end = np.cumsum(lengths)[sentence]
    start = np.arange(len(word))
    gram = np.zeros_like(word)
    for order in range(ORDERS):
        fits = start + order < end[start]
        start = start[fits]
        keys, inverse = np.unique(gram[fits] << _SHIFT | word[start + order], return_inverse=True)
        if len(grams) == order:
            grams.append(keys)
        position, known = _find(grams[order], keys)
        gram = np.where(known, position, len(grams[order]) + np.arange(len(keys)))[inverse]
        pairs, count = np.unique(sentence[start] << _SHIFT | gram, return_counts=True)
        yield _Counts(pairs >> _SHIFT, pairs & _LOW, count)


def _find(sorted_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key is in `sorted_keys`, and whether it is there at all."""
    position = np.searchsorted(sorted_keys, keys)
    return position, np.append(sorted_keys, -1)[position] == keys


def _norms(counts: _Counts, idf: np.ndarray, sentences: int) -> np.ndarray:
    return np.sqrt(np.bincount(counts.sentence, (counts.count * idf) ** 2, sentences))


def rouge_l(candidate: Tokens, references: Sequence[Tokens]) -> float:
    """As in the COCO scorer, the F-measure of the best precision and the best recall, each from any reference."""
    positions: dict[str, int] = {}
    for index, word in enumerate(candidate):
        positions[word] = positions.get(word, 0) | 1 << index
    longest, recall = 0, 0.0
    for reference in references:
        if common := _common_length(positions, len(candidate), reference):
            longest = max(longest, common)
            recall = max(recall, common / len(reference))
    if not longest:
        return 0.0
    precision = longest / len(candidate)
    return (1 + ROUGE_BETA**2) * precision * recall / (recall + ROUGE_BETA**2 * precision)


def _common_length(positions: dict[str, int], length: int, reference: Tokens) -> int:
    """The longest common subsequence, bit-parallel: a zero bit marks a step up in the usual table's row."""
    row = full = (1 << length) - 1
    for word in reference:
        if word in positions:
            hits = row & positions[word]
            row = (row + hits) | (row - hits)
    return length - (row & full).bit_count()
