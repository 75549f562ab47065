"""`evaluate` across weathers, on pairs and by a field, with a made-up backbone that names a photo's colours."""

import json
import re
import sys
from dataclasses import astuple
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from conftest import draw_scene, run_in_process
from PIL import Image
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from scipy.stats import bootstrap, permutation_test, spearmanr
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import raincap
from raincap.captioner import Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.tokenizer import tokenize
from raincap.engines.methods import METHODS
from raincap.facts import TAGS, Facts
from raincap.model.folder import ModelFolder
from raincap.model.sentences import Sentence
from raincap.networks.backbone import Backbone
from raincap.research.evaluation import fidelity, plot, tables
from raincap.research.evaluation.results import Comparison, Fidelity
from raincap.research.evaluation.rivals import read_rivals
from raincap.research.evaluation.statistics import spearman_interval

COUNT = 12
METHOD = ["--method", "derained"]


class ColourNamer(Backbone):
    input_size, encoder_id, decoder_id = 32, "colours", "names"

    def __init__(self, speed):
        super().__init__()
        self.ending = "floor" if speed == "fast" else "ground"

    def encode(self, images, source=None, view=None):
        return torch.nn.functional.adaptive_avg_pool2d(images, 4).flatten(2).transpose(1, 2)

    def caption(self, features):
        sentences = []
        for red, green, blue in features[:, 5].tolist():
            strength = max(red, green, blue) - min(red, green, blue)
            colour = "blue" if blue > red + green - blue else "yellow" if abs(red - green) < 0.15 else "red"
            colour = "grey" if strength < 0.2 else "green" if green > red + 0.15 and green > blue else colour
            sentences.append(Sentence(f"A {colour} ball lies on the {self.ending}.", strength))
        return sentences


@pytest.fixture(autouse=True)
def colour_namer(monkeypatch):
    """The packaged restorer is real, and small."""
    monkeypatch.setattr("raincap.engines.torch.load_backbone", lambda folder, speed: ColourNamer(speed))
    monkeypatch.setattr("raincap.engines.why_not", lambda manifest, captions: captions and "cannot name colours")
    monkeypatch.setattr(ModelFolder, "has", lambda self, stage: stage == "restorer")


@pytest.fixture
def captioned(tmp_path):
    rows = []
    for number in range(COUNT):
        photo, captions = draw_scene(number)
        photo.save(tmp_path / f"{number}.png")
        kind = {"kind": "b|<i>$^$" if number < 4 else "a"} if number else {}
        rows.append({"file_name": f"{number}.png", "text": captions, "level": [10, 9][number % 2], **kind})
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


@pytest.fixture
def pairs(tmp_path):
    for folder in ("input", "target"):
        (tmp_path / folder).mkdir()
    for number in range(COUNT):
        photo, _ = draw_scene(number)
        photo.save(tmp_path / "target" / f"{number:02}.png")
        raincap.add_rain(photo, severity=0.6).save(tmp_path / "input" / f"{number:02}.jpg")
    return tmp_path


@pytest.fixture
def evaluate(capsys):
    def run(*arguments, status=0):
        assert run_in_process("evaluate", *arguments, "--format", "json") == status
        return Comparison.model_validate_json(capsys.readouterr().out)

    return run


def coco(scorer, references, candidates):
    truth = {n: [" ".join(tokenize(text)) for text in group] for n, group in enumerate(references)}
    return scorer.compute_score(truth, {n: [" ".join(tokenize(text))] for n, text in enumerate(candidates)})


def test_a_sweep_is_its_single_runs_with_the_clear_photos_encoded_once(captioned, evaluate, monkeypatch):
    calls, encode = [], ColourNamer.encode
    monkeypatch.setattr(ColourNamer, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    options = ["--weather=storm", "--weather=paper", "--weather=storm", "--severity=1", "--severity=0.5"]
    sweep = evaluate(captioned, "--method=normalised", *options)
    assert len(calls) == COUNT * len(sweep.rows) == COUNT * (1 + 4 * 2)
    assert (sweep.settings["weather"], sweep.settings["severity"]) == (["storm", "paper"], [0.5, 1])
    for weather, more, place in (("storm", ["--severity=0.5"], 1), ("paper", [], 7)):
        single = evaluate(captioned, "--method=normalised", "--weather", weather, *more)
        assert single.rows == [sweep.rows[0], *sweep.rows[place : place + 2]]
        assert single.settings["weather"] == weather
    assert "storm ×0.5" in tables.as_document(sweep, "text") and "×" not in tables.as_document(single, "text")

    panels = plot.draw(sweep).axes
    assert [axes.get_title() for axes in panels[:2]] == ["storm", "paper"]
    drawn = {line.get_label(): list(line.get_ydata()) for line in panels[1].lines}
    assert drawn["normalised"] == [sweep.rows[n].scores["CIDEr"] for n in (6, 8)]
    assert drawn["plain, clear"][0] == sweep.rows[0].scores["CIDEr"]


@pytest.mark.parametrize("speed", ["balanced", "fast"])
def test_each_row_is_what_the_captioner_gives_whatever_the_cache_holds(captioned, evaluate, speed):
    Image.new("RGB", (64, 48), "grey").save(captioned / "1.png")
    draw_scene(2)[0].resize((400, 300)).save(captioned / "2.png", "JPEG")  # Decoded at a smaller scale.
    arguments = [captioned, *METHOD, "--limit=4", "--severity=0.5", "--cache", captioned / "cache"]
    evaluate(*arguments)
    found, captioner = evaluate(*arguments, "--speed", speed), raincap.load(speed=speed)
    paths = [captioned / name for name in found.photos]
    for row in found.rows:
        photos = [raincap.add_rain(path, severity=0.5) for path in paths] if row.rain else paths
        expected = [(c.text, c.confidence, c.visibility, c.blank) for c in captioner.caption(photos, method=row.method)]
        assert list(zip(row.captions, row.confidence, row.visibility, row.blank, strict=True)) == expected
    assert found.rows[0].blank == [False, True, False, False]
    assert "blank" in found.notes[-1]


def test_the_cache_keeps_certainty_and_mends_damaged_files(captioned, evaluate, monkeypatch):
    arguments = [captioned, "--method=plain", "--limit=2", "--cache", captioned / "cache"]
    first = evaluate(*arguments)
    for suffix in ("json", "safetensors"):
        next((captioned / "cache").rglob(f"*.{suffix}")).write_bytes(b"{")
    assert evaluate(*arguments) == first
    monkeypatch.delattr(ColourNamer, "caption")
    monkeypatch.delattr(ColourNamer, "encode")
    assert evaluate(*arguments) == first


def test_groups_take_their_document_frequencies_from_the_whole_set(captioned, evaluate):
    found = evaluate(captioned, *METHOD, "--by=kind", "--by=level", "--plot", captioned / "plot.svg")
    sizes = [(group.value, len(group.photos)) for group in found.groups]
    assert sizes == [("a", 8), ("b|<i>$^$", 3), ("(none)", 1), ("9", 6), ("10", 6)]
    references = [draw_scene(number)[1] for number in range(COUNT)]
    cider = [coco(Cider(), references, row.captions)[1] for row in found.rows]
    for group in found.groups:
        places = [found.photos.index(name) for name in group.photos]
        clear, plain, derained = (values[places].mean() for values in cider)
        assert [row.scores["CIDEr"] for row in group.rows] == pytest.approx([clear, plain, derained])
        if group.value == "a":
            assert group.rows[2].won_back.value == pytest.approx((derained - plain) / (clear - plain))
            bleu = coco(Bleu(), references[4:], found.rows[2].captions[4:])[0]
            assert group.rows[2].scores["Bleu_2"] == pytest.approx(bleu[1])
    assert r"| b\|\<i>$^$ | 3 |" in tables.as_document(found, "markdown")
    assert "kind: b|<i>$^$" in "".join(ElementTree.parse(captioned / "plot.svg").getroot().itertext())


def test_confidence_is_held_against_each_photos_cider(captioned, evaluate):
    found = evaluate(captioned, "--method=plain", "--severity=0.5")
    row = found.rows[1]
    cider = coco(Cider(), [draw_scene(number)[1] for number in range(COUNT)], row.captions)[1]
    assert row.cider == pytest.approx(cider)
    assert row.tracking.spearman.value == pytest.approx(spearmanr(row.confidence, row.cider).statistic)
    ranked = [value for _, value in sorted(zip(row.confidence, cider, strict=True))]
    assert row.tracking.least_confident.value == pytest.approx(np.mean(ranked[:4]))
    assert row.tracking.most_confident.value == pytest.approx(np.mean(ranked[-4:]))
    assert f"{row.tracking.spearman.value:.2f} [" in tables.as_document(found, "text")


def test_spearman_with_ties_and_its_interval_are_scipys():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 8, 150)
    y = np.round(x + rng.normal(0, 3, 150))
    ours = spearman_interval(x, y)
    theirs = bootstrap(
        (x, y), lambda a, b: spearmanr(a, b).statistic, paired=True, method="percentile", n_resamples=500, rng=rng
    )
    assert ours.value == pytest.approx(spearmanr(x, y).statistic)
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval), abs=0.03)
    assert spearman_interval(x, np.ones(150)) is None


def skimage_measures(photo, clean):
    ours, truth = np.asarray(photo), np.asarray(clean)
    wang = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255, "channel_axis": 2}
    return [
        value
        for a, b in ((ours, truth), (rgb2ycbcr(ours)[..., :1], rgb2ycbcr(truth)[..., :1]))
        for value in (peak_signal_noise_ratio(b, a, data_range=255), structural_similarity(a, b, **wang))
    ]


@pytest.mark.parametrize("seed", range(8))
def test_psnr_and_ssim_are_scikit_images(seed):
    rng = np.random.default_rng(seed)
    clean = rng.integers(0, 256, (11 + 5 * seed, rng.integers(11, 60), 3), np.uint8)
    noisy = (clean + rng.normal(5, 1 + 10 * seed, clean.shape)).clip(0, 255).astype(np.uint8)
    photos = Image.fromarray(noisy), Image.fromarray(clean)
    assert fidelity.measure(*photos) == pytest.approx(skimage_measures(*photos), abs=1e-6)
    assert fidelity.measure(photos[1], photos[1]) == pytest.approx((100, 1, 100, 1))


def test_pairs_give_fidelity_and_agreement_with_the_clean_twins_caption(pairs, evaluate):
    found = evaluate(pairs, "--plot", pairs / "plot.png")
    inputs, targets = (sorted((pairs / name).iterdir()) for name in ("input", "target"))
    captioner, restorer = raincap.load(), raincap.load_restorer(engine="torch")
    references = [[caption.text] for caption in captioner.caption(targets, method="plain")]
    plain, derained = (
        coco(Cider(), references, [caption.text for caption in captioner.caption(inputs, method=method)])[0]
        for method in ("plain", "derained")
    )
    assert [row.scores["CIDEr"] for row in found.rows[1:]] == pytest.approx([plain, derained])
    assert found.rows[2].share_of_plain.value == pytest.approx(derained / plain)
    for name, read in (("input", Image.open), ("restored", lambda path: restorer.derain(path).image)):
        expected = np.mean([skimage_measures(read(a), Image.open(b)) for a, b in zip(inputs, targets, strict=True)], 0)
        assert [getattr(found.fidelity[name], key).value for key in Fidelity.MEASURES] == pytest.approx(expected)
    text = tables.as_document(found, "text")
    assert "Agreement / plain's" in text and "Won back" not in text
    assert Image.open(pairs / "plot.png").format == "PNG"


def test_a_bad_pair_costs_only_itself(pairs, evaluate):
    (pairs / "target" / "00.png").unlink()
    (pairs / "input" / "01.jpg").write_bytes(b"")
    Image.new("RGB", (30, 30)).save(pairs / "input" / "02.jpg")
    for name in ("input/03.jpg", "target/03.png"):
        Image.new("RGB", (30, 10)).save(pairs / name)
    found = evaluate(pairs, "--limit=4", status=1)
    assert found.photos == ["04.jpg"]
    for error, cause in zip(found.errors, ("01.jpg", "64×48", "SSIM needs", "00.jpg: no twin"), strict=True):
        assert cause in error
    alone = skimage_measures(Image.open(pairs / "input/04.jpg"), Image.open(pairs / "target/04.png"))
    assert found.fidelity["input"].psnr.value == pytest.approx(alone[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--weather=paper", "--weather=hail"], "no weather named 'hail'"),
        (["--weather=paper", "--weather=none"], "no other weather"),
        (["--weather=none", "--severity=2"], "no --severity"),
        (["--severity=nan"], "from 0 to 10"),
        (["--by=colour"], "They have: kind, level"),
        (["--plot=plot.gif"], ".png, .svg, .pdf"),
        (["--plot=0.png", "--overwrite"], "one of the inputs"),
        (["--plot=a.png", "--output=./a.png"], "both"),
        (["--restored=."], "expected NAME=DIR"),
        (["--results=matched=a.csv"], "another row is called 'matched'"),
        (["--restored=A=.", "--results=A=a.csv"], "another row is called 'A'"),
        (["--restored=A=.", "--severity=1", "--severity=2"], "one weather and one severity"),
    ],
)
def test_wrong_usage_is_refused_before_a_model_is_loaded(captioned, arguments, cause, capsys, monkeypatch):
    monkeypatch.delattr("raincap.captioner.Captioner")
    monkeypatch.chdir(captioned)
    assert run_in_process("evaluate", captioned, *arguments) == 2
    assert cause in capsys.readouterr().err


def test_pairs_take_no_weather_and_a_plot_names_its_extra(pairs, capsys, monkeypatch):
    assert run_in_process("evaluate", pairs, "--weather=storm") == 2
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run_in_process("evaluate", pairs, "--plot", pairs / "plot.png") == 1
    assert "[plot]" in capsys.readouterr().err


@pytest.fixture
def glances(monkeypatch):
    """Gives the model a weather reader that calls a red photo foggy. Yields the photos that it looked at."""
    seen = []

    def glance(engine, photo):
        seen.append(photo)
        red, green, _ = np.asarray(photo).mean((0, 1))
        return np.array(float(red > green + 50))

    reader = SimpleNamespace(read=lambda look, features: Facts(dict.fromkeys(TAGS, 0.0) | {"fog": look.item()}))
    monkeypatch.setattr("raincap.captioner.embed_for_reader", glance)
    monkeypatch.setattr(Captioner, "reader", property(lambda self: reader, lambda self, other: None), raising=False)
    return seen


def test_the_weather_is_read_once_for_each_photo_and_counted_on_an_unlabelled_set(captioned, evaluate, glances):
    found = evaluate(captioned, "--method=normalised", "--weather=none", "--limit=4")
    assert len(glances) == 4
    for row in found.rows:
        assert ["fog" in caption for caption in row.captions] == [True, False, False, False]
        assert [(fact.share.value, fact.count) for fact in row.facts.values()] == [(1 / 4, 4)]
    found = evaluate(captioned, "--method=normalised", "--limit=4")
    assert len(glances) == 4 + 2 * 4
    assert [len(row.facts) for row in found.rows] == [1, 0, 0]
    assert re.search(
        r"on the clear photos.*\nThe weather field is rain, fog or dust +4 +25%", tables.as_document(found, "text")
    )


def test_answers_are_cached_for_their_questions_and_settings(tmp_path, evaluate, glances, monkeypatch):
    asked = []

    def chances(features, questions):
        asked.append(questions)
        return [0.9 if "ball" in question else 0.1 for question in questions]

    def right(*questions):
        rows = [{"question": question, "answer": "yes"} for question in questions]
        (tmp_path / "metadata.jsonl").write_text(json.dumps({"file_name": "0.png", "text": "A.", "questions": rows}))
        found = evaluate(tmp_path, "--method=plain", "--weather=none", "--cache", tmp_path / "cache")
        return found.rows[0].facts["Right when the answer is yes"].share.value

    draw_scene(0)[0].save(tmp_path / "0.png")
    monkeypatch.setattr("raincap.engines.torch.TorchEngine.decoder", SimpleNamespace(chances=chances))
    questions = ("Is it a ball?", "Is it a box?", "Is it foggy?")  # The weather reader answers the last.
    assert (right(*questions), right(*questions), asked) == (2 / 3, 2 / 3, [list(questions[:2])])
    assert (right(*questions[1:]), len(asked)) == (1 / 2, 2)
    monkeypatch.setattr(ColourNamer, "decoder_id", "other names")
    assert (right(*questions), len(asked)) == (2 / 3, 3)
    for file in (tmp_path / "cache").rglob("*.answers.json"):
        file.write_text("{")
    assert (right(*questions), len(asked)) == (2 / 3, 4)


def test_another_restorer_gets_a_row_and_paired_intervals_on_pairs(pairs, evaluate):
    (pairs / "half").mkdir()
    rainy = [Image.open(path) for path in sorted((pairs / "input").iterdir())]
    clean = [draw_scene(number)[0] for number in range(COUNT)]
    half = [Image.blend(*each, 0.5) for each in zip(rainy, clean, strict=True)]
    for number, photo in enumerate(half):
        photo.save(pairs / "half" / f"{number:02}.png")
    found = evaluate(pairs, "--method=plain", f"--restored=Half={pairs}/half", f"--restored=Oracle={pairs}/target")
    _, plain, halved, oracle = found.rows
    assert (halved.method, halved.captions) == ("Half", [c.text for c in raincap.load().caption(half, method="plain")])
    assert (oracle.captions, oracle.feature_distance.value) == (found.rows[0].captions, 0)
    assert oracle.share_of_plain.value == pytest.approx(oracle.scores["CIDEr"] / plain.scores["CIDEr"])
    expected = np.mean([skimage_measures(*each) for each in zip(half, clean, strict=True)], 0)
    theirs, ours = found.fidelity["Half"], found.fidelity["restored"]
    for key, value in zip(Fidelity.MEASURES, expected, strict=True):
        assert getattr(theirs, key).value == pytest.approx(value)
        assert theirs.minus_restored[key].value == pytest.approx(value - getattr(ours, key).value)
    assert "Half $-$ restored & " in tables.as_document(found, "latex")


def test_results_for_synths_photos_score_as_the_same_method_does_here(captioned, evaluate, glances, capsys):
    rainy, results = captioned / "rainy", captioned / "results.csv"
    assert run_in_process("synth", *captioned.glob("*.png"), "--output", rainy, "--weather=storm") == 0
    assert run_in_process("caption", rainy, "--method=plain", "--output", results) == 0
    capsys.readouterr()
    rivals = [f"--restored=Idle={rainy}", f"--results=Again={results}"]
    found = evaluate(captioned, "--method=plain", "--weather=storm", *rivals, "--by=level", "--plot", rainy / "a.svg")
    _, plain, idle, again = found.rows
    assert plain.captions == idle.captions == again.captions
    assert (idle.weather, idle.feature_distance, again.feature_distance) == ("storm", plain.feature_distance, None)
    assert again.won_back.value == 0 and found.fidelity["Idle"].psnr == found.fidelity["input"].psnr
    assert "Again" in "".join(ElementTree.parse(rainy / "a.svg").getroot().itertext())


def test_one_file_gets_one_score_as_a_method_through_results_and_through_score(captioned, evaluate, glances, capsys):
    rainy, whole, bare = captioned / "rainy", captioned / "whole.jsonl", captioned / "bare.jsonl"
    assert run_in_process("synth", *captioned.glob("*.png"), "--output", rainy, "--weather=drizzle") == 0
    assert run_in_process("caption", rainy, "--method=plain", "--output", whole) == 0
    rows = [json.loads(line) for line in whole.read_text().splitlines()]
    bare.write_text("\n".join(json.dumps({"path": row["path"], "caption": row["caption"]}) for row in rows))

    def score(file, *more):
        capsys.readouterr()
        options = ["--references", captioned / "metadata.jsonl", "--meteor=none", "--format=json", *more]
        assert run_in_process("score", file, *options) == 0
        document = json.loads(capsys.readouterr().out)
        return pytest.approx(document["Bleu_4"]), document["signature"]

    written, scenes = score(whole), score(whole, "--text=scene")
    assert score(bare)[1] == written[1] != scenes[1]
    found = evaluate(captioned, "--method=plain", "--weather=drizzle", f"--results=A={whole}", f"--results=B={bare}")
    assert [(row.scores["Bleu_4"], found.signature) for row in found.rows[1:]] == [written] * 3
    alone = evaluate(captioned, "--method=plain", "--weather=drizzle")
    assert (alone.rows[1].scores["Bleu_4"], alone.signature) == scenes
    assert alone.rows[1].scores["Bleu_4"] > found.rows[1].scores["Bleu_4"], "some caption must name the weather"


@pytest.mark.parametrize("weather", ["paper", "none"])
def test_our_restorer_gets_one_row_built_in_or_through_restored(captioned, evaluate, capsys, weather):
    photos = [path for path in captioned.glob("*.png")]
    if weather != "none":
        assert run_in_process("synth", *photos, "--output", captioned / "rainy") == 0
        photos = [captioned / "rainy"]
    assert run_in_process("derain", *photos, "--output", captioned / "restored", "--engine=torch") == 0
    capsys.readouterr()
    found = evaluate(captioned, *METHOD, "--weather", weather, "--engine=torch", f"--restored=A={captioned}/restored")
    assert found.rows[-2].method == "derained"
    assert found.rows[-1].model_copy(update={"method": "derained"}) == found.rows[-2]


def test_a_table_names_its_model_and_only_the_papers_has_the_papers_rows(captioned, evaluate):
    found = evaluate(captioned, *METHOD, "--limit=1")
    assert re.fullmatch("[0-9a-f]{12}", weights := found.settings["weights"])
    for format in ("text", "markdown", "latex"):
        table = tables.as_document(found, format)
        assert f"Method (default {weights})" in table and "NIC" not in table


@pytest.mark.parametrize("part", ["", "train", "train/metadata.jsonl"])
def test_a_set_from_synth_is_used_as_pairs_and_gives_the_table_of_added_rain(captioned, evaluate, part):
    rain = ["--weather=storm", "--seed=2"]
    assert run_in_process("synth", captioned / "metadata.jsonl", "--output", captioned / "set", *rain) == 0
    stored, added = evaluate(captioned / "set" / part, *METHOD, "--by=level"), evaluate(captioned, *METHOD, *rain)
    assert (stored.settings, stored.signature, len(stored.groups)) == (added.settings, added.signature, 2)
    for ours, theirs in zip(stored.rows, added.rows, strict=True):
        assert dict(zip(stored.photos, ours.captions)) == dict(zip(added.photos, theirs.captions))  # noqa: B905
        assert ours.feature_distance.value == pytest.approx(theirs.feature_distance.value)
    as_given = evaluate(captioned / "set" / part, "--method=plain", "--weather=none")
    assert sorted(as_given.rows[0].captions) == sorted(stored.rows[1].captions)


def test_photos_from_synth_are_never_rained_on_again(captioned, evaluate, capsys):
    photos = list(captioned.glob("*.png"))
    assert run_in_process("synth", *photos, "--output", captioned / "copies") == 0
    assert run_in_process("synth", *photos, "--output", captioned / "set", "--layers") == 0
    assert evaluate(captioned / "set", "--method=plain", "--limit=2").references == "twins"
    assert run_in_process("evaluate", captioned / "set", "--weather=fog") == 2
    for folder in (captioned / "copies", captioned / "set" / "train" / "rainy"):
        assert run_in_process("evaluate", captioned / "metadata.jsonl", "--images", folder) == 1
        assert run_in_process("train", "restorer", "--images", folder, "--output", captioned / "model") == 1
        assert capsys.readouterr().err.count("has rain from `raincap synth` on it already") == 2


def test_a_photo_that_another_method_lacks_is_named_and_left_out_of_every_row(captioned, evaluate, monkeypatch):
    monkeypatch.setitem(METHODS, "matched", METHODS["plain"])
    rows = [{"path": f"{n}.png", "caption": draw_scene(n)[1][0], "weather": "rain"} for n in range(2, COUNT)]
    (captioned / "theirs.json").write_text(json.dumps([*rows, {"path": "1.png", "error": "cut off"}]))
    found = evaluate(captioned, "--method=matched", "--weather=none", f"--results=T={captioned}/theirs.json", status=1)
    assert [error.split(":")[0] for error in found.errors] == ["0.png", "1.png"]
    assert found.photos == [row["path"] for row in rows] and "missing: 2." in tables.as_document(found, "markdown")
    _, matched, theirs = found.rows
    references = [draw_scene(number)[1] for number in range(2, COUNT)]
    gaps = np.subtract(*(coco(Cider(), references, row.captions)[1] for row in (theirs, matched)))
    interval = bootstrap((gaps,), np.mean, method="percentile", rng=0).confidence_interval
    assert astuple(theirs.minus_matched) == pytest.approx((gaps.mean(), *interval), abs=0.1 * gaps.std())
    exact = permutation_test((gaps,), np.mean, permutation_type="samples").pvalue
    assert theirs.p_against_matched == {"CIDEr": pytest.approx(exact, abs=0.01)}
    assert [(fact.share.value, fact.count) for fact in theirs.facts.values()] == [(1, 10)]


def test_restored_photos_of_one_name_are_told_apart_by_folder_or_as_derain_names_them(tmp_path):
    items = [CaptionedImage(name, tmp_path / "set" / name, ()) for name in ("rain/1.jpg", "fog/1.jpg", "fog/é.jpg")]
    layouts = {"tree": ["rain/1.png", "fog/1.png", "fog/e\u0301.png"], "flat": ["rain_1.png", "fog_1.png", "é.png"]}
    for folder, names in layouts.items():
        files = [tmp_path / folder / name for name in names]
        for file in [*files, tmp_path / folder / "other.png"]:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        found = read_rivals([f"A={tmp_path / folder}"], [], items).restored["A"]
        assert found == {item.id: file for item, file in zip(items, files, strict=True)}


def test_a_method_with_nothing_for_the_set_is_refused_before_a_model_is_loaded(captioned, capsys, monkeypatch):
    monkeypatch.delattr("raincap.captioner.Captioner")
    (captioned / "theirs.csv").write_text("path,caption\nother.png,A ball.")
    assert run_in_process("evaluate", captioned, f"--results=T={captioned}/theirs.csv") == 1
    assert "theirs.csv has nothing for these photos, by their names: 0.png" in capsys.readouterr().err
