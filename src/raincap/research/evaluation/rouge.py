"""ROUGE-L, as the COCO caption scorer defines it for several references."""

from collections.abc import Sequence

BETA = 1.2


def rouge_l(candidate: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The F-measure of the best precision and the best recall, which may come from different references."""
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
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)


def _common_length(positions: dict[str, int], length: int, reference: Sequence[str]) -> int:
    """The longest common subsequence, bit-parallel: a zero bit marks a step up in the usual table's row."""
    row = full = (1 << length) - 1
    for word in reference:
        if word in positions:
            hits = row & positions[word]
            row = (row + hits) | (row - hits)
    return length - (row & full).bit_count()
