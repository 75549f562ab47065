"""The joint stage, its losses, and carrying adapters over to another rank."""

import numpy as np
import pytest
import torch
from conftest import draw_scene, run_in_process
from safetensors.numpy import load_file
from scipy import special, stats
from scipy.spatial import distance

import raincap
from raincap.datasets.captions import CaptionedImage, Splits
from raincap.datasets.labels import Labels
from raincap.engines.methods import Method
from raincap.model.folder import ModelFolder
from raincap.networks.adapters import Frozen, LowRank
from raincap.networks.backbone import MatchedEncoder, load_backbone
from raincap.networks.tensors import to_square
from raincap.research.adaptation.adapting import choose_schedule
from raincap.research.training.joint import JointStage
from raincap.research.training.losses import agreement_loss, direction_loss
from raincap.research.training.mixture import Mixture, Sample
from raincap.research.training.recipe import JointSchedule, MixSchedule
from raincap.research.training.stage import Progress

JOINT = "{steps = 30, batch = 2, learning_rate = 0.02, sizes = [32, 64], keep = [0.5, 1], validation_photos = 2}"


def random_adapter(inputs, outputs, rank):
    adapter = LowRank(inputs, outputs, rank)
    for parameter in adapter.up.parameters():
        torch.nn.init.normal_(parameter)
    return adapter


@pytest.mark.parametrize("rank", [1, 3, 5, 9])
def test_a_refitted_adapter_is_the_truncated_svd_of_the_scaled_one(rank):
    torch.manual_seed(rank)
    old, new = random_adapter(12, 7, 5), random_adapter(12, 7, rank)
    new.refit(old, 0.5)
    left, values, right = np.linalg.svd(0.5 * (old.up.weight @ old.down.weight).detach().numpy(), full_matrices=False)
    np.testing.assert_allclose(
        (new.up.weight @ new.down.weight).detach(), left[:, :rank] * values[:rank] @ right[:rank], atol=1e-5
    )
    torch.testing.assert_close(new.up.bias, 0.5 * old.up.bias)


def test_a_frozen_layer_in_mixed_precision_is_pytorchs_and_stays_exact_outside_it():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(6, 7).requires_grad_(False), torch.randn(2, 5, 6, requires_grad=True)
    frozen = Frozen((layer.weight.numpy(), layer.bias.numpy()), torch.device("cpu"))
    for mixed in (True, False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            found, expected = frozen(inputs), layer(inputs)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))


def test_the_losses_are_the_cosine_distance_and_the_kl_divergence():
    first, second = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
    cosines = [distance.cosine(*pair) for pair in zip(first - second.mean(0), second - second.mean(0), strict=True)]
    divergence = stats.entropy(special.softmax(second, 1), special.softmax(first, 1), axis=1).mean()
    first, second = torch.from_numpy(first), torch.from_numpy(second)
    assert direction_loss(first[None], second[None]).item() == pytest.approx(np.mean(cosines), rel=1e-4)
    assert agreement_loss(first, second).item() == pytest.approx(divergence, rel=1e-4)


@pytest.fixture(scope="module")
def train(tmp_path_factory, tiny_model, tiny_recipe):
    photos = tmp_path_factory.mktemp("joint")
    for number in range(10):
        draw_scene(number)[0].save(photos / f"{number}.png")
    rows = [f'{{"file_name": "{number}.png", "text": "cat sits here."}}\n' for number in range(10)]
    (photos / "metadata.jsonl").write_text("".join(rows))

    def train(output, *more):
        changes = [f"train.joint={JOINT}", f"train.joint.start_from='{tiny_model}'", "backbone.opening=''"]
        options = [part for change in [*changes, "backbone.rank=3", "backbone.keep=0.5"] for part in ("--set", change)]
        return run_in_process("train", "joint", tiny_recipe, "--captions", photos, "--output", output, *options, *more)

    return train


@pytest.fixture(scope="module")
def joint(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("joint-model")
    assert train(folder) == 0
    return folder


@pytest.mark.parametrize("speed", ["accurate", "balanced", "fast"])
def test_it_learns_the_captions_in_rain_and_out_of_it(joint, speed):
    photo = draw_scene(20)[0]
    captions = raincap.load(joint, speed=speed).caption([photo, raincap.add_rain(photo)])
    assert [caption.text for caption in captions] == ["cat sits here ."] * 2


@pytest.mark.parametrize("method", ["source", "derained"])
def test_the_stages_that_it_does_not_train_give_the_features_that_they_gave(joint, tiny_model, method):
    rainy = raincap.add_rain(draw_scene(0)[0])
    encoders = [Method(raincap.load(model, speed="accurate").engine, method) for model in (joint, tiny_model)]
    torch.testing.assert_close(*(each.features(rainy) for each in encoders), atol=1e-3, rtol=1e-3)


def test_a_part_at_the_fastest_speed_is_trained_on_the_features_that_this_speed_gives(joint):
    engine, photo = raincap.load(joint, speed="fastest", engine="torch").engine, draw_scene(3)[0]
    backbone = load_backbone(engine.folder, "balanced")
    side, view = backbone.seen_at("fastest", keep=0.5)
    in_training = backbone.encode(to_square(photo, side), engine.source("match"), view)
    in_use = engine.encode("match", to_square(photo, engine.sides.quick).numpy())
    assert side < backbone.input_size
    np.testing.assert_allclose(in_training.detach(), in_use, atol=1e-5)


def test_a_batch_of_unlike_photos_has_the_mean_of_their_losses(joint, tmp_path):
    engine, samples = raincap.load(joint, engine="torch").engine, []
    kinds = [{}, {"weather": "paper"}, {"speed": "fastest"}, {"shown_as": "infrared"}]
    for number, kind in enumerate([*kinds, {"weather": "storm", "speed": "fastest"}, {"weather": "paper"}, {}]):
        draw_scene(number)[0].save(photo := tmp_path / f"{number}.png")
        samples.append(Sample(CaptionedImage(str(number), photo, ("cat sits" + " here" * number,)), Labels(), **kind))
    schedule = JointSchedule(sizes=[32, 64], keep=[0.25, 0.5], losses={"pixels": 1})
    encoder, backbone = MatchedEncoder(engine.restorer("match"), engine.source("match")), engine.backbone
    stage = JointStage(encoder, backbone.style, backbone, Mixture(samples, 1), schedule)
    examples = [stage.example(number, False, np.random.default_rng(number)) for number in range(6)]
    alone = [stage(stage.collate([each]), Progress(0, 0)) for each in examples]
    for name, loss in stage(stage.collate(examples), Progress(0, 0)).items():
        assert loss.item() == pytest.approx(np.mean([each[name].item() for each in alone]), rel=1e-3), name


def test_frozen_blocks_keep_their_adapters_and_the_others_learn(train, tmp_path):
    for name, rate in {"start": 1e-30, "trained": 0.02}.items():
        changes = ["--set", "train.joint.frozen_blocks=1", "--set", f"train.joint.learning_rate={rate}"]
        assert train(tmp_path / name, "--steps", 3, *changes) == 0
    start, trained = (load_file(tmp_path / name / "match.safetensors") for name in ("start", "trained"))
    sites = {key: key.split(".")[1] for key in start if key.startswith("source.")}
    changed = {site for key, site in sites.items() if not np.allclose(start[key], trained[key])}
    assert changed and changed == {site for site in sites.values() if site != "patches" and not site.endswith("0")}


@pytest.mark.parametrize(
    ("caption", "question", "mirrors"),
    [
        ("A bright car is ready to leave.", "Is there a bus?", True),
        ("A car turns left.", "Is there a bus?", False),
        ("A car turns.", "Is the bus on the Right?", False),
        ("A sign reads STOP.", "Is there a bus?", False),
    ],
)
def test_a_photo_is_mirrored_only_if_its_words_stay_true(caption, question, mirrors, tmp_path):
    item = CaptionedImage("0", tmp_path / "0.jpg", (caption,), "train", {})
    assert Sample(item, Labels(questions=[{"question": question, "answer": True}])).mirrors is mirrors


@pytest.mark.parametrize(
    ("words", "drawn"), [("man", {0}), ("Woman", {1, 2}), ("a dog", {2}), ("no. 5", {4}), ("", {0, 1, 2, 3, 4, 5})]
)
def test_a_part_of_a_mix_takes_the_photos_whose_captions_say_its_words(words, drawn, tmp_path):
    captions = [["Man at work."], ["A cat.", "A woman."], ["A woman's hat and a dog."], ["Many a dogma."]]
    captions += [["Bus no. 5"], ["Bus not 5"]]
    items = [CaptionedImage(str(n), tmp_path / f"{n}.jpg", tuple(each), None, {}) for n, each in enumerate(captions)]
    mixture = Mixture.mixed(Splits(items, items, []), MixSchedule(steps=1, mix=[{"says": words}]), seed=0)
    assert {int(each.item.id) for each in mixture.samples[: -mixture.held_out]} == drawn


def test_a_plain_part_learns_only_whole_sentences_with_no_guessed_detail(tmp_path):
    captions = [("a dog runs .", "A brown dog runs .", "Dog on grass"), ("A red car.", "A parked car.")]
    items = [CaptionedImage(str(at), tmp_path, each) for at, each in enumerate(captions)]
    mixture = Mixture.mixed(Splits(items, items, []), MixSchedule(steps=1, mix=[{"plain": True}]), seed=0)
    assert {tuple(each.captions) for each in mixture.samples} == {("A dog runs.", "Dog on grass.")}


def test_a_paused_run_ends_with_the_same_weights(train, joint, tmp_path):
    assert train(tmp_path, "--minutes", "0") == 0
    assert ModelFolder.open(tmp_path).manifest.stages["style"].steps == 1
    assert train(tmp_path) == 0
    for name in ("match.safetensors", "style.safetensors"):
        assert (tmp_path / name).read_bytes() == (joint / name).read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"), [("backbone.strength=0.5", "strength to 1"), ("restorer.light=[4, 8]", "another backbone or")]
)
def test_settings_that_the_start_does_not_fit_are_refused(train, tmp_path, capsys, change, cause):
    assert train(tmp_path, "--set", change) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "raincap.json").exists()


def test_the_model_that_it_starts_from_is_never_its_output(train, tiny_model, capsys):
    assert train(tiny_model, "--restart") == 1
    assert "another --output" in capsys.readouterr().err


def test_a_model_that_merges_tokens_is_adapted_on_whole_photos(joint, scenes, tmp_path):
    schedule = choose_schedule(
        raincap.load(joint, engine="torch").engine.backbone, torch.device("cpu"), trained_before=True
    )
    assert (schedule.window, schedule.depths, schedule.keep) == (None, (0,), 0.5)
    options = ("--images", scenes / "images", "--output", tmp_path / "new", "--steps", 2, "--held-out", 2)
    assert run_in_process("adapt", joint, *options) == 0
    assert raincap.load(tmp_path / "new").caption(draw_scene(1)[0]).text == "cat sits here ."
