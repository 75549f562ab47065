"""`raincap.nn`, on networks that are no captioners."""

import copy
import shutil

import numpy as np
import pytest
import torch
from conftest import draw_scene
from torch import nn
from torch.utils.data import DataLoader

import raincap
from raincap.engines import open_engine
from raincap.model.folder import ModelFolder
from raincap.networks.tensors import to_tensor
from raincap.nn import Rain, RainyPhotos, Restorer, match

CLEAN = torch.cat([to_tensor(draw_scene(number)[0].resize((32, 32))) for number in range(100, 116)])


def assert_follows_eq_4(parts):
    rainy = parts["transmission"] * (parts["clean"] + parts["streaks"]) + (1 - parts["transmission"]) * parts["light"]
    torch.testing.assert_close(parts["rainy"], rainy, atol=1 / 255, rtol=0)


def sparse_encoder():
    """Most of its features are zero, as a ResNet's last ones are."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 5, 4), nn.BatchNorm2d(16, momentum=1), nn.ReLU(), nn.Dropout()]
    encoder = nn.Sequential(*layers)
    encoder(CLEAN)
    nn.init.constant_(encoder[1].bias, -1.2)
    return encoder


def test_rain_is_new_on_each_call_repeats_with_torchs_seed_and_follows_eq_4():
    rain = Rain()
    torch.manual_seed(1)
    first, second = rain(CLEAN[0]), rain(CLEAN[0])
    torch.manual_seed(1)
    assert torch.equal(rain(CLEAN[0]), first) and not torch.equal(first, second)
    assert_follows_eq_4(parts := rain.layers(CLEAN))
    assert torch.equal(parts["clean"], CLEAN) and rain(draw_scene(0)[0]).shape == (3, 48, 64)


@pytest.mark.parametrize("images", [CLEAN.byte(), CLEAN.permute(0, 2, 3, 1), CLEAN[0, 0]])
def test_what_is_no_float_image_is_refused(images):
    for module in (Rain(), Restorer()):
        with pytest.raises(raincap.UsageError, match="Expected float images"):
            module(images)


def test_each_draw_and_each_worker_has_rain_of_its_own(scenes):
    photos = RainyPhotos(scenes / "images", size=32)
    loader = DataLoader(photos, sampler=[0] * 4, batch_size=2, num_workers=2, multiprocessing_context="fork")
    batches = [*loader, *loader]
    assert len(photos) == 48 and len({each.item() for batch in batches for each in batch["light"][:, 0, 0, 0]}) == 8
    assert_follows_eq_4(batches[0])


def test_the_restorer_is_the_packaged_one_and_passes_gradients():
    rainy = to_tensor(raincap.add_rain(draw_scene(0)[0])).contiguous().requires_grad_()
    restored = Restorer()(rainy)
    onnx = open_engine(ModelFolder.find("default"), "onnx", "cpu", "accurate", captions=False)
    np.testing.assert_allclose(restored.detach(), onnx.restore("restorer", rainy.detach().numpy())[0], atol=1 / 255)
    restored.sum().backward()
    assert rainy.grad.isfinite().all() and rainy.grad.any()
    assert Restorer()(rainy[0]).shape == (3, 48, 64)


def test_matching_nears_the_clear_features_and_leaves_the_encoder_alone(scenes, tmp_path, caplog):
    photos = shutil.copytree(scenes / "images", tmp_path / "photos")
    (photos / "empty.png").touch()
    encoder, seen = sparse_encoder(), []
    before, state = copy.deepcopy(encoder.state_dict()), torch.get_rng_state()
    options = {"size": 32, "weather": "paper", "learning_rate": 3e-4, "batch": 2}
    matched = match(encoder, photos, 40, on_validation=lambda step, losses: seen.append(step), **options)
    torch.testing.assert_close(encoder.state_dict(), before, atol=0, rtol=0)
    assert encoder.training and encoder[0].weight.requires_grad and torch.equal(state, torch.get_rng_state())
    assert seen == [40] and "empty.png" in caplog.text

    rainy, clear = Rain()(CLEAN), encoder.eval()(CLEAN).detach()
    assert (clear == 0).float().mean() > 0.8
    ours, restored, plain, zero = (
        (each - clear).square().mean() for each in (matched(rainy), encoder(Restorer()(rainy)), encoder(rainy), 0)
    )
    assert ours < min(restored, plain, zero)


def test_eq_11_on_sparse_features_at_a_high_rate_is_stopped_as_collapsed(scenes):
    with pytest.raises(raincap.TrainingError, match=r"collapsed.*answering zero"):
        match(
            sparse_encoder(),
            scenes / "images",
            25,
            size=32,
            batch=2,
            squared=False,
            learning_rate=0.03,
            restorer_rate=0,
        )


def test_wrong_usage_is_named(scenes):
    with pytest.raises(raincap.UsageError, match="one tensor of floats, not tuple"):
        match(nn.AdaptiveMaxPool2d(2, return_indices=True), scenes / "images", 1, size=32)
    with pytest.raises(raincap.UsageError, match="rate: unknown key"):
        match(sparse_encoder(), scenes / "images", rate=1)
