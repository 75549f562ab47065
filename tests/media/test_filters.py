"""The truth is OpenCV."""

import cv2
import numpy as np
import pytest

from raincap.media.filters import bicubic, blur, dilate, enlarge, shrink


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def draw(rng, *shape):
    return rng.uniform(-100, 255, (*shape, 3) if rng.random() < 0.5 else shape).astype(np.float32)


def test_shrinking_takes_the_mean_of_each_area(rng):
    width, height = rng.integers(2, 30, 2).tolist()
    rows, columns = (side * rng.integers(1, 9) + rng.choice([0, rng.integers(side)]) for side in (height, width))
    for image in (draw(rng, rows, columns), rng.integers(0, 256, (rows, columns, 3), np.uint8)):
        truth = cv2.resize(image.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
        np.testing.assert_allclose(shrink(image, (width, height)), truth, atol=1e-3, strict=True)


@pytest.mark.parametrize("rows", [3, 257, 258])
def test_white_stays_white_however_many_rows_are_joined(rows):
    np.testing.assert_allclose(shrink(np.full((2 * rows, 8, 3), 255, np.uint8), (2, 2)), 255, rtol=1e-6)


def test_an_image_smaller_than_the_size_asked_for_grows(rng):
    image = draw(rng, *rng.integers(2, 30, 2))
    fine = image.repeat(30, 0).repeat(40, 1)  # Not OpenCV: it may take the wrong pixel where two edges meet exactly.
    truth = cv2.resize(fine, (40, 30), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(shrink(image, (40, 30)), truth, atol=1e-2, strict=True)


def test_enlarging_is_bilinear(rng):
    plane, size = rng.random(rng.integers(1, 40, 2), np.float32), tuple(rng.integers(40, 200, 2).tolist())
    np.testing.assert_allclose(enlarge(plane, size), cv2.resize(plane, size), atol=1e-5, strict=True)


def test_bicubic_resizing_up_or_down(rng):
    plane, size = rng.random(rng.integers(1, 60, 2), np.float32), tuple(rng.integers(1, 90, 2).tolist())
    truth = cv2.resize(plane, size, interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(bicubic(plane, size), truth, atol=1e-5, strict=True)


def test_the_blur_is_gaussian_even_where_it_is_wider_than_the_image(rng):
    image, (across, down) = draw(rng, *rng.integers(4, 50, 2)), rng.uniform(0.5, 6, 2).tolist()
    truth = cv2.GaussianBlur(image, (0, 0), sigmaX=across, sigmaY=down)
    np.testing.assert_allclose(blur(image, across, down), truth, atol=1e-3, strict=True)
    np.testing.assert_allclose(blur(image, across), cv2.GaussianBlur(image, (0, 0), across), atol=1e-3)


def test_dilation_looks_at_nothing_past_the_edge(rng):
    image, side = draw(rng, *rng.integers(2, 20, 2)), int(rng.choice([1, 3, 7]))
    before = image.copy()
    np.testing.assert_array_equal(dilate(image, side), cv2.dilate(image, np.ones((side, side), np.uint8)), strict=True)
    np.testing.assert_array_equal(image, before)
