"""From DETR's states to objects: its own heads, and the trained one that corrects its classes for bad pictures."""

import math
from collections.abc import Mapping

import numpy as np

from raincap.facts import OBJECTS, Findings, Object
from raincap.model.detr import DetrFiles
from raincap.model.folder import ModelFolder
from raincap.model.weight_files import Layer

CLASSES = (*OBJECTS, "nothing")
ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")  # DETR's own
KINDS = list(dict.fromkeys(OBJECTS.values()))
# Which classes make up each kind. A vehicle is believed by their sum, as a pickup is half car and half truck.
OF_KIND = np.array([[OBJECTS.get(name) == kind for kind in KINDS] for name in CLASSES], np.float32)
_LEAST_SCORE = 0.02
_MOST_DOUBT = 0.12  # So an object whose score is 0.9 or more always stays.
_SEEN_BY_READER = 0.15  # of the height. At its 224 px, the reader misses what is smaller.
_SAME_OBJECT = 0.6  # overlap


class Detector:
    def __init__(self, folder: ModelFolder, model: DetrFiles) -> None:
        self.model, width = model, model.sizes.d_model
        shapes = {"correction.weight": (len(CLASSES), width), "correction.bias": (len(CLASSES),), "trust": (1,)}
        self.weights = folder.fitting("detector", shapes | {"ranges": (model.count_maps(),)})

    def find(self, states: np.ndarray) -> Findings:
        """From the decoder's states [queries, D]."""
        own, logits, boxes = pretrained_heads(self.model, states)
        correction = self.weights["correction.weight"], self.weights["correction.bias"]
        chances = _softmax(self.weights["trust"] * logits + _linear(states, correction))
        kinds = chances @ OF_KIND
        kept: list[int] = []
        overlap, best, scores = overlaps(boxes, boxes), kinds.argmax(1), kinds.max(1)
        for query in np.argsort(-scores)[: (scores >= _LEAST_SCORE).sum()]:
            if not any(overlap[query, other] > _SAME_OBJECT and best[query] == best[other] for other in kept):
                kept.append(query)
        candidates = [
            Object(
                name=CLASSES[(chances[query] * OF_KIND[:, best[query]]).argmax()],
                score=round(float(scores[query]), 3),
                box=[round(float(edge), 3) for edge in boxes[query]],
            )
            for query in kept
        ]
        return Findings(candidates, {name: float(own[:, at].max()) for at, name in self.model.sizes.id2label.items()})


def with_second_opinion(findings: Findings, evident: Mapping[str, float]) -> Findings:
    """DETR takes posts and deer for people. So a large object's odds fall if the reader sees none of its kind."""

    def doubted(found: Object) -> Object:
        if found["box"][3] - found["box"][1] < _SEEN_BY_READER:
            return found
        chance, score = evident.get(OBJECTS[found["name"]], 1), found["score"]
        factor = min(max(math.e * chance / max(1 - chance, 1e-6), _MOST_DOUBT), 1)
        return {**found, "score": round(factor * score / (factor * score + 1 - score), 3)}

    return Findings(sorted(map(doubted, findings.candidates), key=lambda each: -each["score"]), findings.classes)


def pretrained_heads(model: DetrFiles, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each query: the chances of DETR's own classes, the log-chances of CLASSES, and the box."""
    own = _softmax(_linear(states, model.checkpoint.linear("class_labels_classifier")))
    names = [model.sizes.id2label.get(number, "") for number in range(own.shape[1])]
    ours = [CLASSES.index("animal" if name in ANIMALS else name if name in OBJECTS else "nothing") for name in names]
    for layer in range(3):
        states = _linear(states.clip(0) if layer else states, model.checkpoint.linear(f"bbox_predictor.layers.{layer}"))
    centres, sizes = np.split(0.5 + np.tanh(states / 2) / 2, 2, 1)
    logits = np.log(own @ np.eye(len(CLASSES), dtype=np.float32)[ours] + 1e-4)
    return own, logits, np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[N, M]: the intersection over the union of boxes [N, 4] and [M, 4]."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    shared = (high - low).clip(0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second)]
    return shared / (areas[0][:, None] + areas[1] - shared).clip(1e-9)


def matches(found: np.ndarray, true: np.ndarray) -> dict[int, int]:
    """The true box of each found one that has one. They overlap by half or more, and earlier boxes choose first."""
    overlap, pairs = overlaps(found, true), {}
    for number, row in enumerate(overlap):
        if len(row) and row.max() >= 0.5:
            pairs[number] = int(row.argmax())
            overlap[:, pairs[number]] = 0
    return pairs


def _linear(rows: np.ndarray, layer: Layer) -> np.ndarray:
    return np.einsum("ni,oi->no", rows, layer[0]) + layer[1]


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
