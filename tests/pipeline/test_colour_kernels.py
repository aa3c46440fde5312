"""The 16-bit colour kernels against Pillow, on every part of the colour cube and at factors that could overflow."""

import platform

import numba
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from support.augmenting import unfused_blend

from stoker.pipeline.imaging.colours import mean_luma, saturate, sharpen, turn_hue
from stoker.pipeline.simd.span import span_of

SATURATE, TURN, SHARPEN, MEAN = range(4)
# Every third level of each channel, 0 and 255 included.
CUBE = np.stack(np.meshgrid(*[np.arange(0, 256, 3, dtype=np.uint8)] * 3), axis=-1).reshape(86, -1, 3)
NOISE = np.random.default_rng(0).integers(-60, 316, (301, 211, 3)).clip(0, 255).astype(np.uint8)
FACTORS = [0.1, 0.37, 0.5, 0.9999, 1.2, 1.83, 7.3, 126.5, 200.0, 1e4]


@numba.njit
def run(kind, image, amount, spare):
    if kind == SATURATE:
        saturate(span_of(image), amount)
    elif kind == TURN:
        turn_hue(span_of(image), amount)
    elif kind == SHARPEN:
        sharpen(span_of(image), image.shape[1], image.shape[2], amount, span_of(spare))
    return mean_luma(span_of(image), image.shape[2])


def changed(kind, image, amount):
    image = image.copy()
    run(kind, image, float(amount), np.zeros(image.size + 64, np.uint8))
    return image


def assert_nearly_exact(found, expected):
    difference = np.abs(found.astype(int) - np.asarray(expected))
    assert difference.max() <= 1 and difference.mean() < 0.02


@pytest.mark.parametrize("image", [CUBE, NOISE])
def test_gray_levels_are_pillows(image):
    assert (changed(SATURATE, image, 0) == np.asarray(Image.fromarray(image).convert("L"))[..., None]).all()
    assert np.array_equal(changed(SATURATE, image, 1), image)


@pytest.mark.parametrize("image", [NOISE, NOISE[..., :1].copy(), np.full((300, 301, 1), 255, np.uint8), NOISE | 255])
def test_the_mean_gray_is_pillows(image):
    expected = np.asarray(Image.fromarray(image.squeeze()).convert("L")).mean()
    assert run(MEAN, image, 0.0, np.zeros(1, np.uint8)) == int(expected + 0.5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere, `unfused_blend` may stand in for Pillow's")
@pytest.mark.parametrize("factor", FACTORS)
def test_the_blend_that_tests_use_on_arm_is_pillows_on_x86(factor):
    first, second = (Image.fromarray(levels.astype(np.uint8)) for levels in np.indices((256, 256)))
    assert unfused_blend(first, second, factor) == Image.blend(first, second, factor)


@pytest.mark.parametrize("factor", FACTORS)
def test_saturation_and_sharpness_are_within_a_level_of_pillows(factor):
    assert_nearly_exact(changed(SATURATE, CUBE, factor), ImageEnhance.Color(Image.fromarray(CUBE)).enhance(factor))
    expected = ImageEnhance.Sharpness(Image.fromarray(NOISE)).enhance(factor)
    assert_nearly_exact(changed(SHARPEN, NOISE, factor), expected)


@pytest.mark.parametrize("turns", [-0.5, -0.13, 0.0, 0.02, 0.31, 0.5])
def test_hues_are_pillows(turns):
    hsv = np.array(Image.fromarray(CUBE).convert("HSV"))
    hsv[..., 0] += np.uint8(int(turns * 255) % 256)
    expected = Image.frombytes("HSV", hsv.shape[1::-1], hsv.tobytes()).convert("RGB")
    difference = np.abs(changed(TURN, CUBE, turns).astype(int) - np.asarray(expected))
    # Where a hue is exactly between two of its 256 steps, Pillow's floats may put it on either. A step is six levels.
    assert difference.mean() < 0.02 and difference.max() <= 7 and (difference > 1).mean() < 0.003
