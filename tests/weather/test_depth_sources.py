"""Depth from the prior, from folders of maps, and from tiny random depth models."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from raincap.errors import ImageError, ModelError, UsageError
from raincap.weather.depth_sources import open_depth

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 70, 3), dtype=np.uint8))
DEEP = np.arange(1000, 1012, dtype=np.uint16).reshape(3, 4)  # All one level in 8 bits.


def depth_of(folder, name="a.jpg", **options):
    return open_depth(str(folder), **options)(PHOTO, Path("photos", name))


def test_the_prior_leaves_depth_to_the_weather():
    assert open_depth("prior")(PHOTO, Path("a.jpg")) is None


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", (DEEP - 1000).astype(np.uint8)),
        ("a.PNG", DEEP),
        ("a.png", np.dstack([DEEP] * 3)),
        ("a.pgm", DEEP),
        ("a.tiff", DEEP),
        ("a.tiff", DEEP / np.float32(77)),
        ("a.tiff", DEEP * np.float32(1000)),
        ("a.tiff", DEEP.astype(np.int32) * 1000),
        ("a.tiff", DEEP / 64),
        ("a.pfm", DEEP / np.float32(77)),
        ("a.jpg.png", DEEP),
        ("a_depth.png", DEEP),
        ("a.npy", np.dstack([DEEP] * 3)),
        ("a.npy", DEEP / 64),
        ("a.npy", DEEP[None].astype(">i4")),
        ("a.npy", np.asfortranarray(DEEP[..., None])),
    ],
)
def test_maps_keep_their_precision(tmp_path, name, values):
    (np.save if name.endswith(".npy") else cv2.imwrite)(str(tmp_path / name), values)
    depth = depth_of(tmp_path)
    assert depth.dtype == np.float32
    np.testing.assert_array_equal(depth, values[..., 0] if values.shape[-1] == 3 else values.squeeze())


def test_an_archive_wins_over_its_preview_and_inverse_depth_may_be_negative(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", depth=DEEP, focal_length=1)
    PHOTO.save(tmp_path / "a.png")
    np.testing.assert_array_equal(depth_of(tmp_path), DEEP)
    cv2.imwrite(str(tmp_path / "b.tiff"), np.float32([[-30, -3]]))
    np.testing.assert_allclose(depth_of(tmp_path, "b.jpg", bright_is_near=True), [[1, 0.1]])


def test_a_map_is_turned_upright_like_its_photo(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(DEEP).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(depth_of(tmp_path), np.rot90(DEEP, -1))


def test_bright_is_near_takes_the_reciprocal(tmp_path):
    true = np.array([[1.0, 2, 5, 10]])
    np.save(tmp_path / "a.npy", 300 / true - 40)
    np.testing.assert_allclose(depth_of(tmp_path, bright_is_near=True), true / 10, rtol=1e-5)


def test_maps_are_matched_by_the_longest_end_of_the_path(tmp_path):
    for value, name in enumerate(["a", "day/a", "night/a", "night/b", "v1.2 é"], 1):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / f"{name}.npy", [[value]])
    PHOTO.save(tmp_path / "a.png")  # A preview beside the array.
    names = ["dusk/a.jpg", "day/a.jpg", "2020/night/a.webp", "night/b", "v1.2 e\u0301.jpg"]
    assert [depth_of(tmp_path, name).item() for name in names] == [1, 2, 3, 4, 5]
    with pytest.raises(ImageError, match=r"b\.jpg: no depth map"):
        depth_of(tmp_path, "day/b.jpg")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda at: np.save(at / "a.npy", [[1, np.nan]]), "NaN"),
        (lambda at: np.save(at / "a.npy", [[1e300]]), "infinite"),
        (lambda at: np.save(at / "a.npy", [[1, -1]]), "negative"),
        (lambda at: np.save(at / "a.npy", [[0, 0]]), "zero everywhere"),
        (lambda at: np.save(at / "a.npy", np.ones((2, 2, 5))), "shape"),
        (lambda at: np.save(at / "a.npy", np.asarray(PHOTO) / 255), "in colour"),
        (lambda at: np.savez(at / "a.npz", DEEP, DEEP), "none is called 'depth'"),
        (lambda at: np.savez(at / "a.npz", np.array([[{}]])), "not a readable array"),
        (lambda at: (at / "a.tif").write_bytes(b"II*\0"), "damaged"),
        (lambda at: np.save(at / "a.npy", np.array([[{}]])), "not a readable array"),
        (lambda at: (at / "a.npy").write_bytes(b""), "not a readable array"),
        (lambda at: (at / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n"), "damaged"),
        (lambda at: PHOTO.save(at / "a.png"), "in colour"),
        (lambda at: [PHOTO.save(at / name) for name in ("a.png", "a.bmp")], "several"),
    ],
)
def test_a_bad_map_is_the_error_of_its_photo_alone(tmp_path, write, cause):
    write(tmp_path)
    np.save(tmp_path / "b.npy", DEEP)
    source = open_depth(str(tmp_path))
    with pytest.raises(ImageError, match=rf"^a\.jpg: .*{cause}"):
        source(PHOTO, Path("a.jpg"))
    np.testing.assert_array_equal(source(PHOTO, Path("b.jpg")), DEEP)


def test_wrong_specs_are_usage_errors(tmp_path):
    for spec in ("", "priors", "./maps", str(tmp_path / "absent"), str(tmp_path)):
        with pytest.raises(UsageError):
            open_depth(spec)
    with pytest.raises(UsageError, match="folder of depth maps"):
        open_depth("prior", bright_is_near=True)


@pytest.fixture(scope="module", params=["relative", "metric"])
def tiny(request, tmp_path_factory):
    """A random Depth Anything: its folder, its kind, and its raw output for PHOTO."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    backbone = hf.Dinov2Config(
        hidden_size=8,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=70,
        patch_size=14,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    config = hf.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=8,
        neck_hidden_sizes=[4] * 4,
        fusion_hidden_size=8,
        head_hidden_size=4,
        initializer_range=0.15,
        depth_estimation_type=request.param,
        max_depth=20 if request.param == "metric" else 1,
    )
    model = hf.DepthAnythingForDepthEstimation(config).eval()
    model.head.conv3.weight.data.abs_()  # Else the last ReLU may leave only zeros.
    folder = tmp_path_factory.mktemp("depth")
    model.save_pretrained(folder)
    hf.DPTImageProcessorPil(
        size={"height": 70, "width": 70}, keep_aspect_ratio=True, ensure_multiple_of=14
    ).save_pretrained(folder)
    with torch.no_grad():
        pixels = torch.tensor(np.array(PHOTO)).permute(2, 0, 1)[None] / 127.5 - 1
        return folder, request.param, model(pixels).predicted_depth[0].numpy()


def test_a_model_gives_depth_whichever_it_predicts(tiny):
    folder, kind, raw = tiny
    depth = depth_of(folder)
    assert np.ptp(raw) > 1e-3
    if kind == "metric":
        np.testing.assert_allclose(depth, raw, atol=1e-4)
    else:
        assert np.corrcoef(1 / depth.ravel(), raw.ravel())[0, 1] > 0.9999
        assert (depth.min(), depth.max()) == pytest.approx((0.1, 1))


def test_a_model_takes_any_shape(tiny):
    source = open_depth(str(tiny[0]))
    for size in [(1, 1), (3, 2), (9000, 2), (1, 5000)]:
        depth = source(PHOTO.resize(size), Path("a.jpg"))
        assert depth.ndim == 2 and depth.dtype == np.float32 and 0 < depth.size <= 3 * 70 * 70
        assert np.isfinite(depth).all() and depth.min() >= 0


def test_a_damaged_or_unsuitable_model_says_so(tiny, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder = shutil.copytree(tiny[0], tmp_path / "model")
    weights = folder / "model.safetensors"
    save_file({key: value for key, value in load_file(weights).items() if "head." not in key}, weights)
    with pytest.raises(ModelError, match=r"lacks \d+ weights"):
        open_depth(str(folder))
    weights.write_bytes(b"cut off")
    with pytest.raises(ModelError, match="Copy it again"):
        open_depth(str(folder))
    (folder / "config.json").write_text('{"model_type": "dinov2"}')
    with pytest.raises(ModelError, match="'dinov2' model"):
        open_depth(str(folder))


@pytest.mark.parametrize("shape", [(1, 1, 2, 3), (1, 2, 3, 1)])
def test_an_array_may_be_a_models_batch_of_one(tmp_path, shape):
    np.save(tmp_path / "a.npy", np.arange(6.0).reshape(shape))
    assert open_depth(str(tmp_path))(Image.new("RGB", (3, 2)), tmp_path / "a.jpg").tolist() == [[0, 1, 2], [3, 4, 5]]
