"""Time raincap's scorer against pycocoevalcap on the same captions, and compare their scores.

    python benchmarks/scoring.py CAPTION_FILE [--images 5000] [--repeats 3]

Each image's first caption is the candidate and the others are its references. Both sides go from raw
text to BLEU-1 to 4, ROUGE-L and CIDEr-D; raincap's time also covers its intervals. Needs Java.
"""

import argparse
import contextlib
import io
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from raincap.datasets import tokenizer
from raincap.datasets.captions import read_captions
from raincap.research.evaluation.metrics import BLEU_KEYS, Scorer

SPEED_GOAL = 3
TOLERANCE = 0.001

Captions = list[tuple[str, ...]]
Values = dict[str, float]


def with_raincap(captions: Captions) -> Values:
    tokenizer._split.cache_clear()  # Every run starts as a new process would.
    scores = Scorer([group[1:] for group in captions]).score([group[0] for group in captions])
    return {key: value for key, value in scores.values.items() if value is not None}


def with_pycocoevalcap(captions: Captions) -> Values:
    def tokenized(part: slice) -> dict[int, list[str]]:
        groups = {index: [{"caption": text} for text in group[part]] for index, group in enumerate(captions)}
        return PTBTokenizer().tokenize(groups)

    references, candidates = tokenized(slice(1, None)), tokenized(slice(1))
    with contextlib.redirect_stdout(io.StringIO()):
        values = dict(zip(BLEU_KEYS, Bleu(4).compute_score(references, candidates)[0], strict=True))
    values["ROUGE_L"] = Rouge().compute_score(references, candidates)[0]
    values["CIDEr"] = Cider().compute_score(references, candidates)[0]
    return values


def timed(scorer: Callable[[Captions], Values], captions: Captions) -> tuple[float, Values]:
    start = time.perf_counter()
    values = scorer(captions)
    return time.perf_counter() - start, values


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("caption_file", type=Path)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    items = read_captions(options.caption_file)
    captions = [item.captions for item in items if len(item.captions) > 1][: options.images]

    ratios = []
    for _ in range(options.repeats):
        our_time, ours = timed(with_raincap, captions)
        their_time, theirs = timed(with_pycocoevalcap, captions)
        ratios.append(their_time / our_time)
        print(f"raincap {our_time:.2f} s, pycocoevalcap {their_time:.2f} s: {ratios[-1]:.1f}×")
    for key, value in ours.items():
        print(f"{key:8} {value:.6f} {theirs[key]:.6f}")
    ratio = statistics.median(ratios)
    gap = max(abs(value - theirs[key]) for key, value in ours.items())
    print(f"{len(captions)} images: {ratio:.1f}× as fast (goal {SPEED_GOAL}×), largest difference {gap:.1e}")
    return 0 if ratio >= SPEED_GOAL and gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
