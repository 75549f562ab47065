"""`evaluate` and `reproduce`, on tiny models."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from conftest import run_in_process
from PIL import Image
from pycocoevalcap.cider.cider import Cider
from safetensors.torch import load_file

import raincap
from raincap.datasets.captions import read_captions
from raincap.datasets.tokenizer import tokenize
from raincap.engines.methods import Method
from raincap.model.folder import ModelFolder
from raincap.research.attention import attention_per_word
from raincap.research.reproduction.figures import loss_curves

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def reproduce(tiny_resnet):
    def run(recipe, data, output, *more):
        return run_in_process(
            "reproduce", recipe, "--data", data, "--output", output, "--set", f"backbone.name={tiny_resnet}", *more
        )

    return run


@pytest.fixture(scope="module")
def finished(reproduce, scenes, tmp_path_factory):
    """A run long enough for the tiny captioner to learn the scenes' colours."""
    output = tmp_path_factory.mktemp("run")
    assert (
        reproduce(
            "smoke", scenes, output, "--set", "train.target.steps=250", "--set", "train.target.learning_rate=0.01"
        )
        == 0
    )
    return output


def evaluate(capsys, *arguments):
    status = run_in_process("evaluate", *arguments, "--format", "json")
    document = json.loads(capsys.readouterr().out)
    return status, document, {(row["method"], row["rain"]): row for row in document["rows"]}


def test_the_target_stage_learns_to_caption_photos_it_has_not_seen(finished, scenes):
    items = read_captions(scenes, split="test")
    captions = raincap.load(finished / "model").caption([item.path for item in items], method="plain")
    right = [
        caption.text.split()[1] == item.captions[0].split()[1] for caption, item in zip(captions, items, strict=True)
    ]
    assert sum(right) >= 12, captions  # of 16, with four colours to choose from


def test_the_figures_follow_from_the_apis_captions_and_the_coco_scorer(finished, scenes, capsys):
    status, _, rows = evaluate(capsys, scenes, "--model", finished / "model", "--seed", 3)
    assert status == 0
    items, captioner = read_captions(scenes, split="test"), raincap.load(finished / "model")
    references = {n: [" ".join(tokenize(caption)) for caption in item.captions] for n, item in enumerate(items)}
    cider = {}
    for (method, rain), row in rows.items():
        photos = [raincap.add_rain(item.path, seed=3) if rain else item.path for item in items]
        assert row["captions"] == [caption.text for caption in captioner.caption(photos, method=method)]
        candidates = {n: [" ".join(tokenize(caption))] for n, caption in enumerate(row["captions"])}
        cider[method, rain] = Cider().compute_score(references, candidates)[0]
        assert row["scores"]["CIDEr"] == pytest.approx(cider[method, rain])
    lost = cider["plain", False] - cider["plain", True]
    assert rows["matched", True]["won_back"]["value"] == pytest.approx(
        (cider["matched", True] - cider["plain", True]) / lost
    )
    assert rows["matched", False]["share_of_plain"]["value"] == pytest.approx(
        cider["matched", False] / cider["plain", False]
    )
    assert rows["plain", False]["feature_distance"]["value"] == 0 < rows["plain", True]["feature_distance"]["value"]


def test_the_cache_saves_the_work_and_never_serves_other_rain(tiny_model, scenes, tmp_path, capsys, monkeypatch):
    arguments = [scenes, "--model", tiny_model, "--limit", 3]
    fresh = [evaluate(capsys, *arguments, "--seed", seed)[1] for seed in (0, 1)]
    assert [evaluate(capsys, *arguments, "--seed", seed, "--cache", tmp_path)[1] for seed in (0, 1)] == fresh
    monkeypatch.delattr(Method, "encode")
    assert evaluate(capsys, *arguments, "--cache", tmp_path)[1] == fresh[0] != fresh[1]


def test_a_bad_photo_costs_only_itself_and_cider_on_a_handful_is_not_given(tiny_model, scenes, tmp_path, capsys):
    data = shutil.copytree(scenes, tmp_path / "set")
    (data / "images" / "33.png").write_bytes(b"")
    status, document, rows = evaluate(capsys, data, "--model", tiny_model, "--limit", 4, "--weather", "none")
    assert (status, len(document["photos"])) == (1, 3)
    assert "33.png" in document["errors"][0]
    assert set(rows) == {("plain", False), ("derained", False), ("matched", False)}
    assert rows["matched", False]["scores"]["CIDEr"] is None
    assert "meaningless" in document["notes"][0]


def test_table_i_is_the_same_in_every_format(finished):
    document = json.loads((finished / "table.json").read_text())
    rainy = [row["method"] for row in document["rows"] if row["rain"]]
    assert rainy == ["plain", "source", "derained", "matched"]
    for name in ("table.txt", "table.md", "table.tex", "report.html"):
        text = (finished / name).read_text(encoding="utf-8")
        for row in document["rows"]:
            assert f"{row['scores']['CIDEr']:.3f} [" in text
            assert f"{100 * row['scores']['Bleu_4']:.1f}" in text


def test_the_report_has_every_figure_and_needs_no_other_file(finished):
    page = (finished / "report.html").read_text(encoding="utf-8")
    assert all(heading in page for heading in ("Fig. 6", "Fig. 7", "Fig. 8", "Attention for each word"))
    for name in ("losses", "fig6", "fig7", "fig8", "attention"):
        assert (finished / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Image.open(finished / "figures" / f"{name}.png").width == 2100  # 7 inches at 300 dpi
    assert all(words in page for words in ("smoke-altered", "target 252 steps on 24 photos", "not the paper's model"))
    assert "Proposed" not in (finished / "table.tex").read_text()
    assert set(re.findall(r'(?:src|href)="(.{11})', page)) == {"data:image/"}


def test_a_reproduction_paused_in_every_stage_ends_as_an_unbroken_one(reproduce, scenes, tmp_path):
    assert reproduce("smoke", scenes, tmp_path / "whole", "--steps", 2) == 0
    calls = 0
    while not (tmp_path / "paused" / "report.html").exists():
        assert reproduce("smoke", scenes, tmp_path / "paused", "--steps", 2, "--minutes", 0) == 0
        assert (calls := calls + 1) < 20
    assert calls > 4
    assert (tmp_path / "paused" / "table.json").read_text() == (tmp_path / "whole" / "table.json").read_text()


def test_the_paper_recipe_runs_on_mscocos_layout_and_captions_stay_text(reproduce, scenes, tmp_path):
    (tmp_path / "annotations").mkdir()
    items = read_captions(scenes)
    for split, part in (("train2014", items[:8]), ("val2014", items[8:14])):
        (tmp_path / split).mkdir()
        images = [{"id": int(item.path.stem), "file_name": item.path.name} for item in part]
        notes = [{"image_id": image["id"], "caption": "A $^$ ball lies there."} for image in images]
        (tmp_path / "annotations" / f"captions_{split}.json").write_text(
            json.dumps({"images": images, "annotations": notes})
        )
        for item in part:
            shutil.copy(item.path, tmp_path / split)
    narrow = [f"--set=restorer.{net}=[4, 4, 4, 4, 4, 4, 4]" for net in ("light", "transmission", "streaks")]
    narrow += ["--set=backbone.max_words=6", "--set=backbone.hidden=16", "--set=backbone.attention=16"]
    narrow.append("--set=seed=0 #<script>")
    assert reproduce("paper", tmp_path, tmp_path / "run", "--steps", 1, *narrow) == 0
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page
    assert "matched (Proposed) & rain" in (tmp_path / "run" / "table.tex").read_text()


def test_a_stored_set_is_trained_and_tested_as_pairs(reproduce, scenes, tmp_path, monkeypatch):
    assert run_in_process("synth", scenes / "dataset_scenes.json", "--output", tmp_path / "set", "--weather=fog") == 0
    monkeypatch.delattr("raincap.weather.synthesis.Sky.over")  # No more rain can be made.
    assert reproduce("smoke", tmp_path / "set", tmp_path / "run", "--steps", 2, "--real", scenes / "images") == 0
    table, captioner = json.loads((tmp_path / "run" / "table.json").read_text()), raincap.load(tmp_path / "run/model")
    assert (table["settings"]["weather"], table["settings"]["data"]) == ("fog", "set")
    plain = Method(captioner.engine, "plain")
    clean, rainy = (
        np.array([plain.features(Image.open(tmp_path / "set/test" / part / name)) for name in table["photos"]])
        for part in ("clean", "rainy")
    )
    assert table["rows"][1]["feature_distance"]["value"] == pytest.approx(np.abs(clean - rainy).mean(), rel=1e-4)
    assert (tmp_path / "run" / "figures" / "fig9.pdf").exists()


def test_given_depth_shapes_the_rain_and_a_changed_run_can_be_restarted(reproduce, scenes, tmp_path, capsys):
    (maps := tmp_path / "maps").mkdir()
    for photo in (scenes / "images").iterdir():
        np.save(maps / photo.stem, np.linspace(0.1, 1, 12).reshape(3, 4))
    run = ("smoke", scenes, tmp_path / "run", "--steps", 2)
    assert reproduce(*run) == 0
    before = json.loads((tmp_path / "run" / "table.json").read_text())
    assert reproduce(*run, "--depth", maps) == 1
    assert re.search("differs in: depth.*--restart", capsys.readouterr().err)
    assert reproduce(*run, "--depth", maps, "--restart", "--minutes", 0) == 0
    assert reproduce(*run, "--depth", maps) == 0
    after = json.loads((tmp_path / "run" / "table.json").read_text())
    assert after["settings"]["depth"] == str(maps) and after["settings"]["weights"] != before["settings"]["weights"]
    assert after["rows"][1]["feature_distance"] != before["rows"][1]["feature_distance"]


def test_a_model_stores_only_what_differs_from_its_resnet(reproduce, scenes, tiny_resnet, tmp_path, capsys):
    assert reproduce("smoke", scenes, tmp_path, "--steps", 2, "--set", "train.match.first_stages=2") == 0
    shown = capsys.readouterr().err
    assert re.search(r"match: step 2/2, validation: .*zero [\d.]+, size [\d.]+\n(  .+ \(clear: .+\)\n){2}", shown)
    target, match = (load_file(tmp_path / "model" / f"{stage}.safetensors") for stage in ("target", "match"))
    assert {key.split(".")[2] for key in target if key.startswith("encoder.")} == {"3"}  # Only it was tuned.
    assert {key.split(".")[2] for key in match if key.startswith("source.")} == {"embedder", "0", "1"}
    assert not any("running" in key for key in [*target, *match])

    trained = load_file(tmp_path / "model" / "runs" / "match.safetensors")
    assert all(key.startswith("model/") for key in trained)  # A finished stage keeps no optimizer state.
    loaded = raincap.load(tmp_path / "model").engine.source("match").state_dict()
    torch.testing.assert_close(loaded, {key: trained[f"model/source.{key}"] for key in loaded}, atol=0, rtol=0)


def test_attention_is_drawn_for_each_word_and_only_for_the_papers_captioner(finished, tiny_model, scenes, tmp_path):
    photo, bad = scenes / "images" / "40.png", tmp_path / "bad.png"
    bad.touch()
    command = ("caption", photo, bad, "--attention", tmp_path / "maps", "--model")
    assert run_in_process(*command, tiny_model) == 2
    assert run_in_process(*command, finished / "model") == 1
    assert [file.name for file in (tmp_path / "maps").iterdir()] == ["40.png"]
    assert run_in_process(*command, finished / "model") == 2  # It would overwrite that.

    captioner = raincap.load(finished / "model")
    tiles = attention_per_word(captioner, Image.open(photo), "matched")
    assert [word for word, _ in tiles] == tokenize(captioner.caption(photo).text)
    sheet = Image.open(tmp_path / "maps" / "40.png")
    assert np.array_equal(sheet.crop((228, 28, 228 + 224, 28 + 168)), tiles[1][1])


def test_missing_photos_are_listed_before_training(reproduce, scenes, tmp_path, capsys):
    data = shutil.copytree(scenes, tmp_path / "set")
    for name in ("03.png", "40.png"):
        (data / "images" / name).unlink()
    assert reproduce("smoke", data, tmp_path / "run") == 1
    assert re.search(r"2 of 44 images are missing.*03\.png.*40\.png", capsys.readouterr().err)
    assert not (tmp_path / "run").exists()


def test_a_recipes_joint_and_style_stages_are_trained_and_tested(tiny_model, tiny_smolvlm, scenes, tmp_path, capsys):
    (recipe := tmp_path / "recipe.toml").write_text(f"""
        backbone = {{ kind = "smolvlm", name = '{tiny_smolvlm}', rank = 2, max_tokens = 4 }}
        restorer = {{ light = [4, 4], transmission = [4, 4], streaks = [4, 4] }}
        evaluate = {{ test_photos = 1 }}
        [train]
        joint = {{ steps = 1, batch = 1, photos = 2, validation_photos = 1, sizes = [32], start_from = '{tiny_model}' }}
        style = {{ steps = 2, batch = 1, photos = 2, validation_photos = 1 }}
        """)
    command = ("reproduce", recipe, "--data", scenes, "--output", tmp_path / "run")
    assert run_in_process(*command, "--set=train.restorer.steps=1", "--set=train.match.steps=1") == 2
    assert "[train.match] and [train.joint]" in capsys.readouterr().err and not (tmp_path / "run").exists()

    assert run_in_process(*command) == 0
    stages = ModelFolder.open(tmp_path / "run" / "model").manifest.stages
    assert (stages["match"].steps, stages["style"].steps) == (1, 2)
    assert [axes.get_title() for axes in loss_curves(tmp_path / "run" / "model").axes] == ["joint", "style"]
