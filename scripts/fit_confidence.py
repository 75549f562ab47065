"""Fits a recipe's [confidence] to judged captions, and says which of them would be withheld.

    python scripts/fit_confidence.py data/judged.jsonl data/judged-default.jsonl

Each row has a `split`, a `verdict` (good, edit or wrong) and the caption's `signs`, from `raincap.model.confidence`.
Only the validation rows are fitted. The wrong captions weigh as much as the rest together. The bias is then moved,
so that one in ten of the good captions is withheld. A second file, of a model with too few verdicts for weights of its
own, sets the bias alone.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from raincap.outputs.rows import LOW_CONFIDENCE

PENALTY = 0.002  # on the squared weights
FALSE_ALARMS = 0.1


def fit(signs: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """The weights. None is negative, as each sign is better the higher it is."""

    def cost(values: np.ndarray) -> float:
        logits = values[0] + signs @ values[1:]
        return (
            PENALTY * values[1:] @ values[1:]
            - (log_expit(-logits[wrong]).mean() + log_expit(logits[~wrong]).mean()) / 2
        )

    return minimize(cost, np.zeros(1 + signs.shape[1]), bounds=[(None, None)] + [(0, None)] * signs.shape[1]).x[1:]


def columns(rows: list[dict], names: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's signs, split and verdict."""
    signs = np.array([[row["signs"][name] for name in names] for row in rows])
    return signs, np.array([row["split"] for row in rows]), np.array([row["verdict"] for row in rows])


def main() -> None:
    files = [[*map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())] for path in sys.argv[1:]]
    names = list(files[0][0]["signs"])
    signs, splits, verdicts = columns(files[0], names)
    weights = fit(signs[splits == "validation"], verdicts[splits == "validation"] == "wrong").round(2)
    signs, splits, verdicts = columns(files[-1], names)
    fitted = splits == "validation"
    bias = round(logit(LOW_CONFIDENCE) - np.quantile(signs[fitted & (verdicts == "good")] @ weights, FALSE_ALARMS), 2)
    print(f"[confidence]\nleast = {LOW_CONFIDENCE}\nbias = {bias}")
    print(f"weights = {{ {', '.join(map('{} = {}'.format, names, weights))} }}")
    warned = expit(bias + signs @ weights) < LOW_CONFIDENCE
    for split in np.unique(splits):
        for verdict in ("wrong", "edit", "good"):
            chosen = (splits == split) & (verdicts == verdict)
            print(f"# {split}, {verdict}: withholds {warned[chosen].sum()} of {chosen.sum()}")


if __name__ == "__main__":
    main()
