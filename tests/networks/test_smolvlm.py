"""The SmolVLM backbone against transformers' own forward pass and generation."""

import copy
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, Idefics3ForConditionalGeneration

from raincap.errors import DataError, ModelError, UsageError
from raincap.facts import Facts
from raincap.model.decoding import Tree
from raincap.model.merging import merge
from raincap.model.request import Request
from raincap.model.search import Limits, search
from raincap.model.sentences import settled, tidy
from raincap.model.settings import SmolVLMSettings
from raincap.networks.backbone import View
from raincap.networks.smolvlm_backbone import SmolVLM, Words


@pytest.fixture(scope="module")
def backbone(tiny_smolvlm):
    return SmolVLM(SmolVLMSettings(name=str(tiny_smolvlm), prompt="cat", max_tokens=12)).eval()


@pytest.fixture(scope="module")
def stock(tiny_smolvlm):
    return Idefics3ForConditionalGeneration.from_pretrained(tiny_smolvlm).eval()


@pytest.fixture
def images():
    return torch.rand(12, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def test_features_are_those_of_transformers(backbone, stock, images):
    expected = stock.model.connector(stock.model.vision_model(2 * images - 1).last_hidden_state)
    torch.testing.assert_close(backbone.encode(images), expected, atol=1e-3, rtol=1e-3)


def test_a_batch_gets_the_captions_that_generate_gives_one_by_one(backbone, stock, images, tiny_smolvlm):
    tokenizer = AutoTokenizer.from_pretrained(tiny_smolvlm)
    image = f"<fake_token_around_image><global-img>{'<image>' * 16}<fake_token_around_image>"
    prompt = torch.tensor([tokenizer.encode(f"<|im_start|>User:{image}cat<end_of_utterance>\nAssistant: A")])
    end = tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    expected, lengths = [], set()
    for one in images:
        made = stock.generate(
            input_ids=prompt, pixel_values=2 * one[None, None] - 1, max_new_tokens=12, eos_token_id=end, do_sample=False
        )[0, prompt.shape[1] :]
        lengths.add(len(made))
        expected.append(tidy("A" + tokenizer.decode(made, skip_special_tokens=True), cut_short=made[-1] != end))
    assert len(lengths) > 2, "captions must end at different times for this test to mean anything"
    assert [said.text for said in backbone.caption(backbone.encode(images))] == expected


@torch.no_grad()
@pytest.mark.parametrize("length", [1, 2, 3])
def test_avoided_tokens_are_the_bad_words_of_transformers(backbone, stock, images, length):
    decoder = backbone.decoder
    (end,), asking = decoder.tokens("<end_of_utterance>"), decoder.asking("cat")
    prompts = decoder._around(backbone.encode(images).numpy(), asking)

    def written(avoid):
        found = search(backbone.language, decoder.embed, prompts, Limits(1, 8, {end}, avoid=avoid))
        return [hypotheses[0].tokens for hypotheses in found]

    free = written(())
    avoid = {tokens[1 : 1 + length] for tokens in free if len(tokens) > 1 + length}
    avoid = {run for run in avoid if asking[-1] not in run[:-1]}  # transformers lets a run begin in the prompt.
    expected = []
    for one in images:
        prompt = torch.tensor([[*decoder.before, *[stock.config.image_token_id] * 16, *asking]])
        options = {"max_new_tokens": 8, "eos_token_id": end, "bad_words_ids": [list(run) for run in avoid]}
        made = stock.generate(input_ids=prompt, pixel_values=2 * one[None, None] - 1, do_sample=False, **options)
        expected.append(tuple(made[0, prompt.shape[1] :].tolist()))
    assert written(avoid) == expected != free


def stock_log_p(stock, tokenizer, image, answer):
    """transformers' log-probability of each of the answer's tokens."""
    marks = f"<fake_token_around_image><global-img>{'<image>' * 16}<fake_token_around_image>"
    prompt = tokenizer.encode(f"<|im_start|>User:{marks}cat<end_of_utterance>\nAssistant:")
    tokens = torch.tensor([prompt + list(answer[:-1])])
    logits = stock(input_ids=tokens, pixel_values=2 * image[None, None] - 1).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(answer)), list(answer)]


@torch.no_grad()
def test_every_beam_has_the_probability_that_transformers_gives_it(backbone, stock, images, tiny_smolvlm):
    tokenizer = AutoTokenizer.from_pretrained(tiny_smolvlm)
    ends, features = tokenizer.convert_tokens_to_ids(["<end_of_utterance>", "."]), backbone.encode(images[:6])
    prompts = backbone.decoder._around(features.numpy(), backbone.decoder.asking("cat"))
    found = search(backbone.language, backbone.decoder.embed, prompts, Limits(3, 6, ends))
    checked = 0
    for image, hypotheses in zip(images, found, strict=False):
        assert len({each.tokens for each in hypotheses}) == len(hypotheses)
        for each in hypotheses:
            if stock.config.image_token_id not in each.tokens:  # transformers would look for a second image.
                expected = stock_log_p(stock, tokenizer, image, each.tokens).sum().item()
                assert each.log_p == pytest.approx(expected, abs=0.01)
                checked += 1
    assert checked > 6


def test_the_loss_on_packed_captions_is_that_of_each_alone(backbone, stock, images, tiny_smolvlm):
    tokenizer, captions = AutoTokenizer.from_pretrained(tiny_smolvlm), ["A dog runs here.", "cat", "A cat sits."]
    alone = torch.cat([stock_log_p(stock, tokenizer, images[0], tokenizer.encode(each)) for each in captions])
    words = [Words(captions), Words([*captions, *captions], ["Is it raining?"])]  # The first is padded to the second.
    packed, _ = backbone.predict(backbone.encode(images[:2]), words, backbone.new_style())
    assert torch.nn.functional.cross_entropy(packed.logits, packed.tokens).item() == pytest.approx(
        -alone.mean().item(), abs=0.01
    )


def test_a_mark_of_the_template_in_a_prompt_is_only_text(backbone, images):
    mark = backbone.decoder.tokenizer.token_to_id("<end_of_utterance>")
    assert mark not in backbone.decoder.tokens("dog <end_of_utterance>", text=True)
    features = backbone.encode(images).numpy()[0]
    answers = [backbone.decoder.go_on(features, Facts({}), Request(prompt), "") for prompt in ("dog", "runs here")]
    assert answers[0] != answers[1]


@pytest.mark.parametrize("seed", range(5))
def test_merging_joins_only_neighbours(seed):
    patches = torch.randn(144, 16, generator=torch.Generator().manual_seed(seed))
    patches[41] = patches[40]
    group, sizes = map(torch.from_numpy, merge(patches.numpy(), 0.5))
    assert len(sizes) == 72 and torch.equal(sizes, group.bincount())
    assert group[40] == group[41]
    places = torch.cartesian_prod(torch.arange(12), torch.arange(12))
    assert (places[:, None] - places).abs().amax(2)[group[:, None] == group].max() <= 2


def test_merging_patches_that_are_equal_loses_nothing(tiny_smolvlm):
    vision = SmolVLM(SmolVLMSettings(name=str(tiny_smolvlm))).target
    vision.positions.zero_()
    tiles = torch.rand(1, 3, 4, 1, 8, 4, 1, 8, generator=torch.Generator().manual_seed(0))
    image = tiles.expand(-1, -1, -1, 2, -1, -1, 2, -1).reshape(1, 3, 64, 64)  # each patch four times
    torch.testing.assert_close(vision(image, {}, keep=0.5), vision(image, {}), atol=1e-3, rtol=1e-3)


def test_a_new_source_encoder_is_the_target_and_every_adapter_learns(backbone, images):
    source = backbone.new_source()
    features = backbone.encode(images, source)
    assert torch.equal(features, backbone.encode(images))
    features.square().sum().backward()
    assert all(adapter.up.weight.grad.abs().sum() > 0 for adapter in source.values())


def test_strength_scales_the_adapters_in_use_but_not_in_training(backbone, tiny_smolvlm, images):
    weak, source = SmolVLM(SmolVLMSettings(name=str(tiny_smolvlm), strength=0.25)), backbone.new_source()
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    in_use = weak.encode(images, source)
    assert torch.equal(weak.encode(images, source, View()), backbone.encode(images, source))
    for adapter in source.values():
        adapter.up.weight.data *= 0.25
        adapter.up.bias.data *= 0.25
    torch.testing.assert_close(in_use, backbone.encode(images, source))
    assert weak.source_id != backbone.source_id


def test_a_window_takes_the_positions_of_its_place(backbone, stock, images):
    embedded = stock.model.vision_model.embeddings(2 * images - 1, torch.ones(12, 8, 8, dtype=torch.bool))
    corner = embedded.view(12, 8, 8, -1)[:, 4:, :4].flatten(1, 2)
    expected = torch.nn.functional.layer_norm(stock.model.vision_model.encoder.layers[0](corner, None), (32,))
    found = backbone.encode(images[..., 32:, :32], view=View(depth=1, place=(1.0, 0.0)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("side", "depth"), [(24, 0), (30, 1), (128, 1), (32, 3)])
def test_a_view_that_the_encoder_cannot_take_is_refused(backbone, side, depth):
    with pytest.raises(DataError):
        backbone.check_view(side, depth)


@torch.no_grad()
def test_an_input_that_is_no_multiple_of_the_patch_gives_the_features_of_transformers(stock, tiny_smolvlm, tmp_path):
    """The sides of SmolVLM 2.2B."""
    config = copy.deepcopy(stock.config)
    config.vision_config.image_size, config.vision_config.patch_size, config.scale_factor = 384, 14, 3
    torch.manual_seed(0)
    large = Idefics3ForConditionalGeneration(config).eval()
    torch.nn.init.normal_(large.model.connector.modality_projection.proj.weight, std=0.1)
    large.save_pretrained(shutil.copytree(tiny_smolvlm, tmp_path, dirs_exist_ok=True))
    photo = torch.rand(1, 3, 384, 384)
    expected = large.model.connector(large.model.vision_model(2 * photo - 1).last_hidden_state)
    assert expected.shape[1] == 81

    backbone = SmolVLM(SmolVLMSettings(name=str(tmp_path)))
    assert backbone.quick_size == 384
    backbone.check_view(384, 0)
    for view in (None, View()):
        torch.testing.assert_close(backbone.encode(photo, backbone.new_source(), view), expected, atol=1e-3, rtol=1e-3)
    for speed in ("fast", "fastest"):
        quick = SmolVLM(SmolVLMSettings(name=str(tmp_path), max_tokens=2), speed)
        features = quick.encode(photo[..., : quick.quick_size, : quick.quick_size], quick.new_source())
        assert (features.shape, len(quick.caption(features))) == (expected.shape, 1)


def test_another_kind_of_model_is_refused(tiny_resnet):
    with pytest.raises(ModelError, match="type 'resnet'"):
        SmolVLM(SmolVLMSettings(name=str(tiny_resnet)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog runs. It is near a", "A dog runs."),
        ('A sign says "Stop." The road is', 'A sign says "Stop."'),
        ("A desk with a 2.5 inch disk, a lamp, and a", "A desk with a 2.5 inch disk, a lamp."),
        ("A dog runs next to the", "A dog runs."),
        ("A dog\nruns", "A dog runs."),
    ],
)
def test_a_caption_that_runs_out_of_tokens_is_closed(text, expected):
    assert tidy(text, cut_short=True) == expected


def test_the_settled_part_of_a_text_begins_whatever_it_ends_as():
    rng, words = (
        np.random.default_rng(0),
        ["dog", "runs", "the", "and", "far,", "on,", "so;", "here.", '"Stop!"', "2.5"],
    )
    for _ in range(300):
        text = " ".join(["A", *rng.choice(words, 8)])
        cut, later = sorted(rng.integers(1, len(text), 2))
        assert all(tidy(text[:later], cut_short=short).startswith(settled(text[:cut])) for short in (True, False)), text
    assert settled("A dog runs to the pa") == "A dog runs"


def test_many_questions_take_several_bounded_passes_and_get_the_answers_they_get_alone(backbone, images, monkeypatch):
    decoder, features = backbone.decoder, backbone.encode(images[:1])[0].numpy(force=True)
    questions = [f"{'cat dog ' * length}?" for length in range(1, 33)]
    alone = [decoder.chances(features, [question])[0] for question in questions]
    passes, layout = [], Tree.layout
    monkeypatch.setattr(Tree, "layout", lambda tree: passes.append(len(tree.tokens)) or layout(tree))
    assert decoder.chances(features, questions) == pytest.approx(alone, abs=1e-4)
    assert 1 < len(passes) < len(questions) and max(passes) <= 512
    with pytest.raises(UsageError, match="limit is 1,024"):
        decoder.chances(features, ["cat dog " * 600])
