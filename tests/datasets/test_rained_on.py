"""Rain that is made as each example is drawn."""

import numpy as np
import pytest
from PIL import Image

from raincap.datasets.pairs import RainedOn
from raincap.media.images import from_float, to_float
from raincap.model.pixels import within
from raincap.weather.streaks import NoiseStreaks
from raincap.weather.synthesis import Weather, render


@pytest.mark.parametrize("size", [(256, 256), (640, 480), (480, 640), (1600, 1200)])
def test_streaks_are_as_strong_in_training_as_on_a_test_photo(tmp_path, size):
    photo, weather = Image.new("RGB", size, (70, 70, 70)), Weather(streaks=(NoiseStreaks(),))
    photo.save(tmp_path / "flat.png")
    rng = np.random.default_rng(0)
    trained = RainedOn([tmp_path / "flat.png"], lambda rng: weather, 256).example(0, 256, rng)["rainy"]
    tested = within(from_float(render(to_float(photo), weather, rng).rainy), 256)
    assert trained.std() == pytest.approx(tested.std(), rel=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_depth_is_cropped_and_mirrored_with_its_photo_and_the_layers_still_make_the_rain(tmp_path, seed):
    ramp = np.tile(np.linspace(0.2, 1, 90, dtype=np.float32), (60, 1))
    from_float(ramp).save(tmp_path / "ramp.png")
    weather = Weather(beta=2, streaks=(NoiseStreaks(),))
    pairs = RainedOn([tmp_path / "ramp.png"], lambda rng: weather, 32, lambda photo, path: ramp)
    made = pairs.example(0, 32, np.random.default_rng(seed))
    grey = made["clean"][..., :1]
    np.testing.assert_allclose(made["transmission"], np.exp(-2 * grey / grey.max()), atol=0.02)
    veil = (1 - made["transmission"]) * made["light"]
    np.testing.assert_allclose(
        made["transmission"] * (made["clean"] + made["streaks"]) + veil, made["rainy"], atol=0.01
    )
