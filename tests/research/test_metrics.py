"""The metrics against pycocoevalcap, NLTK and values worked out from their definitions."""

import math
import random
import shutil
import sys

import pytest

from raincap.errors import UsageError
from raincap.research.evaluation import meteor
from raincap.research.evaluation.metrics import BLEU_KEYS, Scorer, compare


def random_set(seed, images=30):
    """Few words, so that n-grams repeat within and between sentences."""
    rng = random.Random(seed)
    words = ["a", "wet", "dog", "runs", "in", "the", "rain"][: rng.randint(2, 7)]

    def sentence(shortest, vocabulary):
        return " ".join(rng.choices(vocabulary, k=rng.randint(shortest, rng.choice([3, 12, 70]))))

    references = [[sentence(1, words) for _ in range(rng.randint(1, 5))] for _ in range(images)]
    return references, [sentence(0, [*words, "new", "unseen"]) for _ in range(images)]


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_pycocoevalcap(seed):
    pytest.importorskip("pycocoevalcap")
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    references, candidates = random_set(seed)
    scores = Scorer(references).score(candidates)
    arguments = dict(enumerate(references)), {index: [text] for index, text in enumerate(candidates)}
    assert [scores.values[key] for key in BLEU_KEYS] == pytest.approx(Bleu(4).compute_score(*arguments)[0])
    for key, oracle in (("ROUGE_L", Rouge()), ("CIDEr", Cider())):
        value, per_image = oracle.compute_score(*arguments)
        assert scores.values[key] == pytest.approx(value)
        assert scores.per_image[key] == pytest.approx(per_image)


def test_values_from_the_definitions():
    scores = Scorer([["The dog runs in the rain."]]).score(["the dog in the rain"])
    brevity = math.exp(1 - 6 / 5)
    assert scores.values["Bleu_1"] == pytest.approx(brevity)
    assert scores.values["Bleu_3"] == pytest.approx(brevity * (3 / 4 * 1 / 3) ** (1 / 3))
    assert scores.values["ROUGE_L"] == pytest.approx(2.44 * (5 / 6) / (5 / 6 + 1.44))


def test_perfect_and_empty_captions():
    captions = [f"w{n} x{n} y{n} z{n}" for n in range(10)]
    scorer = Scorer([[caption] for caption in captions])
    perfect = dict.fromkeys([*BLEU_KEYS, "ROUGE_L"], 1) | {"METEOR": None, "CIDEr": 10}
    assert scorer.score(captions).values == pytest.approx(perfect)
    assert set(scorer.score([""] * 10).values.values()) == {0, None}


def test_cider_on_a_handful_of_images_is_explained_not_printed():
    references, candidates = random_set(0, images=3)
    scores = Scorer(references).score(candidates)
    assert scores.values["CIDEr"] is None
    assert "meaningless" in scores.notes["CIDEr"]
    assert "CIDEr" not in scores.intervals
    assert "CIDEr" not in compare(scores, scores)


def test_a_scorer_is_unchanged_by_use_and_by_order():
    references, candidates = random_set(1)
    scorer = Scorer(references)
    scorer.score([f"other words {n}" for n in range(30)])
    scores, backward = scorer.score(candidates), Scorer(references[::-1]).score(candidates[::-1])
    assert scores.values == pytest.approx(backward.values)
    assert scores.signature == backward.signature != Scorer(random_set(2)[0]).score(candidates).signature


def test_bleu_interval_is_that_of_rescoring_resampled_sets():
    references, candidates = random_set(5, images=60)
    scores = Scorer(references).score(candidates)
    rng = random.Random(0)
    draws = [rng.choices(range(60), k=60) for _ in range(80)]
    rescored = [
        Scorer([references[n] for n in draw]).score([candidates[n] for n in draw]).values["Bleu_1"] for draw in draws
    ]
    low, high = scores.intervals["Bleu_1"]
    assert sum(low <= value <= high for value in rescored) >= 70
    assert high - low < 1.2 * (max(rescored) - min(rescored))


def test_compare_tells_a_better_system_from_an_equal_one():
    references, candidates = random_set(3)
    scorer = Scorer(references)
    guessed, copied = scorer.score(candidates), scorer.score([max(group, key=len) for group in references])
    assert compare(guessed, guessed) == dict.fromkeys([*BLEU_KEYS, "ROUGE_L", "CIDEr"], 1)
    assert max(compare(copied, guessed).values()) < 0.01


@pytest.mark.parametrize(
    ("references", "candidates"), [([], []), ([[]], ["a"]), (["a dog"], ["a"]), ([["a"]], []), ([["a"]], "a")]
)
def test_wrong_shapes_are_refused(references, candidates):
    with pytest.raises(UsageError):
        Scorer(references).score(candidates)


def test_nltk_meteor_counts_stems_and_synonyms():
    scorer = Scorer([["a cat runs", "no match"], ["the car is red"], ["the bus is red"]])
    scores = scorer.score(["a cats running", "the auto is red", "the auto is red"], meteor=True)
    if "needs" in scores.notes.get("METEOR", ""):
        pytest.skip(scores.notes["METEOR"])
    # F × (1 − 0.5 × (chunks / matches)³)
    expected = [1 - 0.5 / 3**3, 1 - 0.5 / 4**3, 0.75 * (1 - 0.5 * (2 / 3) ** 3)]
    assert scores.per_image["METEOR"] == pytest.approx(expected)
    assert scores.values["METEOR"] == pytest.approx(sum(expected) / 3)
    assert "|meteor:nltk-" in scores.signature


def test_meteor_without_wordnet_says_how_to_get_it(monkeypatch, tmp_path):
    nltk = pytest.importorskip("nltk")
    monkeypatch.delenv("WNSEARCHDIR", raising=False)
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk.corpus, "wordnet", nltk.corpus.LazyCorpusLoader("wordnet", nltk.corpus.CorpusReader))
    monkeypatch.setattr(meteor, "_SYSTEM_WORDNET", tmp_path)
    monkeypatch.setattr(meteor, "_wordnet", meteor._wordnet.__wrapped__)
    scores = Scorer([["a dog"]]).score(["a dog"], meteor=True)
    assert scores.values["METEOR"] is None
    assert "nltk.downloader wordnet" in scores.notes["METEOR"]
    assert "meteor" not in scores.signature


def test_meteor_without_its_extra_or_java_says_so(monkeypatch, tmp_path):
    pytest.importorskip("pycocoevalcap")
    monkeypatch.setitem(sys.modules, "nltk", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    scores = Scorer([["a dog"]]).score(["a dog"], meteor=True, coco_meteor=True)
    assert "'meteor' extra" in scores.notes["METEOR"]
    assert "needs Java" in scores.notes["METEOR_COCO"]
    assert scores.values["ROUGE_L"] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
def test_coco_meteor_survives_a_java_that_stops(monkeypatch, tmp_path):
    pytest.importorskip("pycocoevalcap")
    (tmp_path / "java").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    scores = Scorer([["a dog"]] * 50).score(["a dog"] * 50, coco_meteor=True)
    assert "stopped early" in scores.notes["METEOR_COCO"]


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_coco_meteor():
    pytest.importorskip("pycocoevalcap")
    scorer = Scorer([["a dog runs through the rain", "a wet dog"], ["a red car is parked by a café"]])
    scores = scorer.score(["a puppy running in the rain", "an auto by a café"], coco_meteor=True)
    # What pycocoevalcap 1.2's Meteor().compute_score gives. Starting it takes too long to do twice.
    assert scores.values["METEOR_COCO"] == pytest.approx(0.1667258855226267)
    assert scores.variants == {"METEOR_COCO": "coco-1.5"}
