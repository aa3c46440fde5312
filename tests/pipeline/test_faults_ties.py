"""Nearest-neighbour sampling picks torchvision's pixel where an output lies exactly between two."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import encode, load, write_images
from torchvision.transforms import v2

from stoker import transforms
from stoker.fields import decoders

NEAREST = v2.InterpolationMode.NEAREST


def noise(height, width):
    return np.random.default_rng(0).integers(1, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("size", [224, 96, (160, 100), 384])
def test_a_nearest_resize_gives_torchvisions_pixels(tmp_path, size):
    image = noise(256, 256)
    path, expected = write_images(tmp_path / "a.stoker", [image]), v2.Resize(size, NEAREST)(Image.fromarray(image))
    np.testing.assert_array_equal(load(path, [transforms.Resize(size, "nearest")])[0], expected)
    flipped = [decoders.ResizeRGBImageDecoder(size, interpolation="nearest"), transforms.RandomHorizontalFlip(1)]
    np.testing.assert_array_equal(load(path, flipped)[0], ImageOps.mirror(expected))


@pytest.mark.parametrize("orientation", [1, 2, 3, 6, 7])
def test_a_nearest_resize_and_crop_of_a_turned_jpeg_picks_the_same_pixels(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_images(tmp_path / "a.stoker", [encode(noise(256, 384), quality=95, subsampling=0, exif=exif)])
    upright = Image.fromarray(load(path, [decoders.SimpleRGBImageDecoder()])[0])
    result = load(path, [decoders.ResizeCenterCropRGBImageDecoder(192, 224, interpolation="nearest")])[0]
    expected = v2.CenterCrop(192)(v2.Resize(224, NEAREST)(upright))
    assert np.abs(result.astype(int) - expected).mean() < 0.1


@pytest.mark.parametrize("shape", [(16, 17), (16, 16), (33, 40)])
def test_quarter_turns_and_fixed_scales_give_torchvisions_pixels(tmp_path, shape):
    image = noise(*shape)
    path = write_images(tmp_path / "a.stoker", [image])
    cases = [("RandomRotation", mode, {}) for mode in ("nearest", "bilinear", "bicubic")]
    cases += [("RandomAffine", "nearest", {"scale": (scale, scale)}) for scale in (1, 0.5, 0.75, 1.5)]
    for name, mode, options in cases:
        for angle in (0, 90, 180, 270):
            options |= {"degrees": (angle, angle), "interpolation": v2.InterpolationMode(mode)}
            expected = getattr(v2, name)(**options)(Image.fromarray(image))
            error = np.abs(load(path, [getattr(transforms, name)(**options)])[0].astype(int) - expected).max()
            assert error <= (mode != "nearest"), (name, options)
