"""Fits a recipe's [confidence] to judged captions, and says which of them would be withheld.

    python scripts/fit_confidence.py data/judged.jsonl

Each row has a `split`, a `verdict` (good, edit or wrong) and the caption's `signs`, from `raincap.model.confidence`.
Only the validation rows are fitted. The wrong captions weigh as much as the rest together. The bias is then moved,
so that one in ten of the good captions is withheld.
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


def main() -> None:
    rows = [json.loads(line) for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()]
    names = list(rows[0]["signs"])
    signs = np.array([[row["signs"][name] for name in names] for row in rows])
    splits, verdicts = (np.array([row[key] for row in rows]) for key in ("split", "verdict"))
    fitted = splits == "validation"
    weights = fit(signs[fitted], verdicts[fitted] == "wrong").round(2)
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
