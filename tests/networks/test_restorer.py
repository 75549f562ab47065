import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter
from skimage.metrics import structural_similarity

from raincap.model.settings import RestorerSettings
from raincap.networks.restorer import Estimate, Window, build_restorer
from raincap.networks.tensor_filters import guided_filter, normalise_contrast, split_layers
from raincap.networks.unets import Pix2PixUNet
from raincap.research.training.losses import feature_loss, layer_loss, structure_loss


def noise(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(params=["cascade", "pix2pix"])
def restorer(request):
    torch.manual_seed(0)
    made = build_restorer(RestorerSettings(design=request.param, light=(4, 8), transmission=(4, 8), streaks=(4, 8, 8)))
    for parameter in made.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return made.eval()


def test_guided_filter_follows_he_et_al():
    image = noise(1, 1, 40, 40)
    guide = image[0, 0].double().numpy()
    mean = uniform_filter(guide, 5)
    variance = uniform_filter(guide**2, 5) - mean**2
    slope = variance / (variance + 0.01)
    expected = uniform_filter(slope, 5) * guide + uniform_filter(mean - slope * mean, 5)
    found = guided_filter(image, radius=2, epsilon=0.01, subsample=1)[0, 0].numpy()
    np.testing.assert_allclose(found[4:-4, 4:-4], expected[4:-4, 4:-4], atol=1e-5)


def test_an_edge_stays_in_the_base_and_a_faint_streak_goes_to_the_detail():
    image = torch.zeros(1, 3, 64, 128)
    image[..., 64:] = 0.8
    image[..., 20] = 0.1
    base, detail = split_layers(image)
    assert (base[..., 64] - base[..., 63]).min() > 0.5  # A box filter of this radius leaves 0.05.
    assert detail[..., 20].min() > 0.08


def test_contrast_normalisation_undoes_an_even_veil():
    scene = noise(1, 3, 64, 64)
    assert (normalise_contrast(0.3 * scene + 0.5) - normalise_contrast(scene)).abs().max() < 0.02


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (37, 50), (130, 2), (64, 64)])
def test_the_estimates_satisfy_eq_4_at_any_size(restorer, size):
    rainy = noise(2, 3, *size)
    before = rainy.clone()
    found = restorer(rainy)
    again = found.transmission * (found.restored + found.streaks) + (1 - found.transmission) * found.light
    torch.testing.assert_close(again, before, atol=1e-5, rtol=0)
    assert torch.equal(rainy, before)
    assert 0 < found.transmission.min() <= found.transmission.max() <= 1


@pytest.mark.parametrize("level", [0.0, 0.5, 1.0])
def test_a_flat_photo_gives_numbers(restorer, level):
    assert restorer(torch.full((1, 3, 20, 20), level)).restored.isfinite().all()


def test_a_result_does_not_depend_on_the_rest_of_the_batch(restorer):
    rainy = noise(3, 3, 32, 32)
    torch.testing.assert_close(restorer.train()(rainy).restored[:1], restorer(rainy[:1]).restored, atol=1e-4, rtol=0)


def test_a_window_of_the_cascade_has_the_whole_photos_veil():
    restorer, rainy, window = build_restorer(RestorerSettings()), noise(1, 3, 96, 96), Window(8, 24, 32)
    whole, part = restorer(rainy), restorer(rainy, window)
    torch.testing.assert_close(part.light, whole.light[..., 8:40, 24:56])
    torch.testing.assert_close(part.restored, whole.restored[..., 8:40, 24:56])


def test_eq_7_and_eq_11():
    zero = torch.zeros(2, 3, 4, 4)
    estimate = Estimate(light=zero + 0.1, transmission=zero[:, :1] + 0.2, streaks=zero - 0.3, restored=zero)
    assert layer_loss(estimate, zero, zero[:, :1], zero).item() == pytest.approx(0.01 + 0.04 + 0.09)
    assert feature_loss(torch.tensor([1.0, -3.0]), torch.zeros(2)).item() == 2


def test_structure_loss_ignores_levels_and_ranks_damage_as_ssim_does():
    clean = torch.nn.functional.interpolate(noise(1, 1, 12, 12), (48, 48), mode="bicubic")
    assert structure_loss(clean + 0.2, clean).item() == pytest.approx(0, abs=1e-3)
    damaged = [clean + strength * (noise(1, 1, 48, 48, seed=1) - 0.5) for strength in (0.4, 0.1, 0.8, 0.2)]
    ssim = [structural_similarity(each[0, 0].numpy(), clean[0, 0].numpy(), data_range=1) for each in damaged]
    assert np.argsort([-structure_loss(each, clean).item() for each in damaged]).tolist() == np.argsort(ssim).tolist()


@torch.no_grad()
def test_mixed_precision_leaves_the_papers_restoration_as_it_is_behind_a_thick_veil():
    torch.manual_seed(0)
    widths = dict.fromkeys(("light", "transmission", "streaks"), (8, 8, 8))
    restorer, rainy = build_restorer(RestorerSettings(design="pix2pix", **widths)), 0.5 + torch.rand(1, 3, 32, 32) / 50
    torch.nn.init.constant_(restorer.transmission.up[0][1].bias, -4)
    exact = restorer(rainy)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = restorer(rainy)
    assert exact.transmission.median() < 0.03
    torch.testing.assert_close(mixed.restored, exact.restored, atol=1e-5, rtol=0)


@pytest.mark.parametrize("instance_norm", [False, True])
def test_only_without_instance_norm_does_a_u_net_see_a_crop_as_it_sees_the_whole(instance_norm):
    torch.manual_seed(0)
    network, photo = Pix2PixUNet(3, 1, (8, 8, 8), instance_norm=instance_norm), noise(1, 3, 128, 128)
    photo[..., 96:] *= 4
    whole, cropped = (network(each)[..., 32:64, 32:64] for each in (photo, photo[..., :96, :96]))
    assert torch.allclose(whole, cropped, atol=1e-5) != instance_norm
