"""The BLIP, GIT and VisionEncoderDecoder backbone, against the same models run by transformers alone."""

import copy
import fnmatch
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from conftest import draw_scene
from tiny_captioners import SIDES, save_captioner

from raincap.captioner import Captioner
from raincap.errors import ModelError, UsageError
from raincap.model.folder import Manifest, ModelFolder
from raincap.networks.backbone import View
from raincap.networks.hf_backbone import Pretrained
from raincap.networks.identify import identify
from raincap.networks.tensors import to_tensor


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captioners")
    return {family: (folder / family, *save_captioner(family, folder / family)) for family in SIDES}


def open_backbone(folder, **changes):
    return Pretrained(identify(str(folder)).model_copy(update=changes)).requires_grad_(False).eval()


def photos_for(family):
    return [draw_scene(number)[0].resize((SIDES[family],) * 2) for number in range(8)]


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("family", SIDES)
def test_captions_and_certainty_are_the_models_own(saved, family, beam):
    folder, model, processor = saved[family]
    backbone, photos = open_backbone(folder, beam=beam, max_tokens=6), photos_for(family)
    assert backbone.input_size == SIDES[family]
    ours = backbone.caption(backbone.encode(torch.cat([to_tensor(photo) for photo in photos])))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for photo, sentence in zip(photos, ours, strict=True):
        pixels = processor(photo, return_tensors="pt").pixel_values
        tokens = model.generate(pixel_values=pixels, max_new_tokens=6, num_beams=beam)
        theirs = tokenizer.decode(tokens[0], skip_special_tokens=True).strip()
        ended = tokens[0, -1] == (3 if family in ("blip", "git") else 0)
        assert sentence.text == theirs if ended else theirs.startswith(sentence.text.removesuffix("."))
        given = {"input_ids" if family in ("blip", "git") else "decoder_input_ids": tokens[:, :-1]}
        logits = model(pixel_values=pixels, **given).logits[0, 1 - tokens.shape[1] :]
        expected = (-torch.nn.functional.cross_entropy(logits, tokens[0, 1:])).exp().item()
        assert sentence.certainty == pytest.approx(expected, rel=2e-3)
    assert len({round(sentence.certainty, 5) for sentence in ours}) > 1


@pytest.mark.parametrize("family", SIDES)
def test_adapters_equal_a_change_of_the_weights_and_leave_the_target_alone(saved, family):
    backbone = open_backbone(saved[family][0], strength=0.5)
    images, source = to_tensor(photos_for(family)[0]), backbone.new_source()
    target = backbone.encode(images)
    assert torch.equal(backbone.encode(images, source), target)

    torch.manual_seed(0)
    merged = copy.deepcopy(backbone)
    for name, layer in merged._adapted_layers().items():
        torch.nn.init.normal_(source[name].up.weight, std=0.3)
        layer.weight += 0.5 * (source[name].up.weight @ source[name].down.weight).detach()
    adapted = backbone.encode(images, source)
    torch.testing.assert_close(adapted, merged.encode(images), atol=1e-3, rtol=1e-3)
    assert not torch.allclose(adapted, target, atol=1e-2)
    assert torch.equal(backbone.encode(images), target)

    backbone.encode(images, source, View())[..., 0].sum().backward()
    assert len(source) >= 8 and all(adapter.down.weight.grad.any() for adapter in source.values())


def test_a_prompt_is_refused(saved, tmp_path):
    folder = ModelFolder(tmp_path, Manifest(backbone=identify(str(saved["blip"][0]))))
    with pytest.raises(UsageError, match="only short captions"):
        Captioner(folder, "cpu").caption(draw_scene(0)[0], method="plain", prompt="Which colour is it?")


def test_missing_weights_are_not_made_up(saved, tmp_path):
    folder = shutil.copytree(saved["git"][0], tmp_path / "git")
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    kept = {name: tensor for name, tensor in weights.items() if "visual_projection" not in name}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    with pytest.raises(ModelError, match="lacks 4 of a captioner's weights"):
        open_backbone(folder)


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """What is put in the first folder can be downloaded, under any name, into the second."""
    remote, cache = tmp_path / "remote", tmp_path / "c0ffee"

    def download(name, revision, allow_patterns):
        cache.mkdir(exist_ok=True)
        for file in remote.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("raincap.system.hub._knock", lambda: None)
    return remote, cache


@pytest.mark.parametrize("family", ["blip", "vit"])
def test_a_download_has_the_tokenizer_and_no_code_or_pickle(saved, fake_hub, family):
    remote, cache = fake_hub
    shutil.copytree(saved[family][0], remote)
    wanted = {file.name for file in remote.iterdir()}
    for name in ("pytorch_model.bin", "modeling.py"):
        (remote / name).touch()
    settings = identify("someone/captioner")
    assert {file.name for file in cache.iterdir()} == wanted
    assert settings.revision == "c0ffee"
    assert Pretrained(settings).tokenizer.decode([6]).strip() in ("dog", "here")


@pytest.mark.parametrize(
    ("family", "change", "removed", "message"),
    [
        ("blip", {"model_type": "llava"}, None, "its type is 'llava'.*SmolVLM, BLIP, GIT"),
        ("blip", {"architectures": ["BlipForQuestionAnswering"]}, None, "it is a BlipForQuestionAnswering"),
        ("blip", {"auto_map": {"AutoModel": "modeling.Model"}}, None, "code of its own"),
        ("blip", {"model_type": "idefics3"}, None, "not built as SmolVLM is"),
        ("git", {"num_image_with_embedding": 6}, None, "takes video"),
        ("vit", {"encoder": {"model_type": "donut-swin"}}, None, "its encoder is of type 'donut-swin'"),
        ("vit", {"encoder": {"model_type": "vit", "image_size": [32, 64]}}, None, "64×32, not a square"),
        ("vit", {}, "merges.txt", "has no tokenizer"),
        ("git", {}, "preprocessor_config.json", "has no preprocessor_config.json"),
        ("git", {}, "model.safetensors", "has no safetensors weights. Pickled"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(
    saved, fake_hub, family, change, removed, message
):
    remote, cache = fake_hub
    shutil.copytree(saved[family][0], remote)
    (remote / "config.json").write_text(json.dumps(json.loads((remote / "config.json").read_text()) | change))
    if removed:
        (remote / removed).unlink()
    for name in ("someone/captioner", str(remote)):
        with pytest.raises(ModelError, match=message):
            identify(name)
    assert not (cache / "model.safetensors").exists()
