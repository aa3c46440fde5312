"""The fixed-point resize, called directly, against Pillow's resize in floating point."""

import numba
import numpy as np
import pytest
from PIL import Image

from stoker.pipeline.imaging.arena import open_arena
from stoker.pipeline.imaging.bands import BAND_ROWS, Layer
from stoker.pipeline.imaging.canvas import Canvas
from stoker.pipeline.imaging.filters import ALL, BICUBIC, BILINEAR, NEAREST, whole_axis
from stoker.pipeline.imaging.formats import format_of
from stoker.pipeline.imaging.resize import (
    FINISHED,
    MAIN,
    Geometry,
    add_band,
    resize,
    scratch_size,
    start_resize,
    write_rows,
)
from stoker.pipeline.simd.span import span_of

METHODS = {NEAREST: Image.Resampling.NEAREST, BILINEAR: Image.Resampling.BILINEAR, BICUBIC: Image.Resampling.BICUBIC}
GAIN, BIAS = np.array([0.5, 2, -1, 0.25], np.float32), np.array([1, -3, 7, 0], np.float32)
#: In levels. Half a level is the final rounding, and the rest is what 16 bits lose.
TOLERANCE = 0.65


@numba.njit
def run(main, chroma, shapes, sampling, box, flips, method, out, canvas, factors, scratch, in_bands, band_by_band):
    (height, width, channels), has_chroma = shapes[0], len(chroma) > 0
    rows = BAND_ROWS if in_bands else 1
    first = Layer(span_of(main), in_bands, width * channels * rows, channels, 0, 0, 1, 1, ALL, 0)
    second = Layer(span_of(chroma), in_bands, shapes[1][1] * 2 * rows, 2, 0, 0, sampling[1], sampling[0], ALL, 0)
    down, across = whole_axis(box[0], box[2], canvas[0], flips[0]), whole_axis(box[1], box[3], canvas[1], flips[1])
    geometry, arena = Geometry(height, width, down, across, method, 0, 0), open_arena(span_of(scratch))
    gain, bias = span_of(factors[0]), span_of(factors[1])
    target = Canvas(span_of(out), canvas[0], canvas[1], canvas[2], canvas[3] > 0, canvas[4], True, gain, bias)
    if not band_by_band:
        resize(first, second, has_chroma, geometry, target, arena)
        return
    resizer = start_resize(first, second, has_chroma, geometry, target, arena)
    while True:
        plane, row = write_rows(resizer)
        if plane == FINISHED:
            break
        layer = first if plane == MAIN else second
        add_band(resizer, plane, layer.data[row // BAND_ROWS * layer.stride : (row // BAND_ROWS + 1) * layer.stride])


def as_bands(pixels):
    padded = np.pad(pixels, ((0, -len(pixels) % BAND_ROWS), (0, 0), (0, 0)), constant_values=77)
    return padded.reshape(len(padded) // BAND_ROWS, BAND_ROWS, *pixels.shape[1:]).transpose(0, 2, 3, 1)


def resized(pixels, size, box=None, method=BILINEAR, source="rows", chroma=None, sampling=(1, 1), **output):
    """Returns an HWC image. `box` is (top, left, height, width), and `source` is "rows", "bands" or "band by band"."""
    channels, planar = output.get("channels", pixels.shape[2]), output.get("planar", False)
    dtype, flips = np.dtype(output.get("dtype", np.uint8)), output.get("flips", (False, False))
    box, chroma = box or (0, 0, *pixels.shape[:2]), np.zeros((0, 0, 2), np.uint8) if chroma is None else chroma
    nbytes = size[0] * size[1] * channels * dtype.itemsize
    memory = np.full(nbytes + 192, 0xAB, np.uint8)
    start = 64 + -memory.ctypes.data % 64
    out = memory[start : start + nbytes]
    # Scratch is not cleared between images, so it must not matter what it holds.
    scratch = np.full(scratch_size(pixels.shape[1], *size, max(box[2] / size[0], box[3] / size[1])), 0xC3, np.uint8)
    layers = [(layer if source == "rows" else as_bands(layer)).flatten() for layer in (pixels, chroma)]
    canvas = (*size, channels, int(planar), format_of(dtype))
    options = scratch, source != "rows", source == "band by band"
    run(*layers, (pixels.shape, chroma.shape), sampling, box, flips, method, out, canvas, (GAIN, BIAS), *options)
    assert (memory[:start] == 0xAB).all() and (memory[start + nbytes :] == 0xAB).all()
    values = out.view(dtype)
    return values.reshape(channels, *size).transpose(1, 2, 0) if planar else values.reshape(*size, channels)


def reference(pixels, size, box=None, method=BILINEAR):
    top, left, height, width = box or (0, 0, *pixels.shape[:2])
    planes = pixels[top : top + height, left : left + width].transpose(2, 0, 1).astype(np.float32)
    return np.dstack([Image.fromarray(plane).resize(size[::-1], METHODS[method]) for plane in planes])


def noise(height, width, channels, seed=0):
    """Half of the levels are 0 or 255, where the overshoot of bicubic weights is largest."""
    return np.random.default_rng(seed).integers(-128, 384, (height, width, channels)).clip(0, 255).astype(np.uint8)


def random_box(rng, height, width):
    top, left = int(rng.integers(height)), int(rng.integers(width))
    return top, left, int(rng.integers(height - top)) + 1, int(rng.integers(width - left)) + 1


def error(found, expected):
    return np.abs(found - expected.clip(0, 255)).max()


@pytest.mark.parametrize("method", [BILINEAR, BICUBIC])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_random_crops_are_within_rounding_from_every_form_of_source(method, channels):
    rng = np.random.default_rng(channels)
    for seed in range(60):
        height, width, *size = (int(side) for side in rng.integers(1, [150, 150, 90, 90]))
        pixels, box = noise(height, width, channels, seed), random_box(rng, height, width)
        found = resized(pixels, size, box, method)
        assert error(found, reference(pixels, size, box, method)) < TOLERANCE, (pixels.shape, box, size)
        for source in ("bands", "band by band"):
            assert np.array_equal(resized(pixels, size, box, method, source), found)


@pytest.mark.parametrize("method", [BILINEAR, BICUBIC])
@pytest.mark.parametrize("shape", [(120, 130), (500, 40), (40, 3000), (9000, 70), (700, 900)])
def test_long_filters_stay_accurate_and_keep_flat_levels(shape, method):
    pixels = noise(*shape, 3)
    for size in [(1, 1), (4, 37), (33, 8)]:
        assert error(resized(pixels, size, method=method), reference(pixels, size, method=method)) < TOLERANCE
        for level in (0, 1, 127, 129, 130, 255):
            assert (resized(np.full_like(pixels, level), size, method=method) == level).all()


@pytest.mark.parametrize("source", ["rows", "band by band"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_crop_at_its_own_resolution_is_exact_in_every_layout_and_flip(source, channels):
    rng, pixels = np.random.default_rng(0), noise(70, 90, channels)
    for case in range(64):
        top, left, height, width = box = random_box(rng, 70, 90)
        flips, planar = (case & 1 > 0, case & 2 > 0), case & 4 > 0
        found = resized(pixels, (height, width), box, case % 3, source, flips=flips, planar=planar)
        crop = pixels[top : top + height, left : left + width]
        assert np.array_equal(found, crop[:: -1 if flips[0] else 1, :: -1 if flips[1] else 1])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_layout_type_and_flips_do_not_change_the_levels(dtype, planar, channels):
    pixels = noise(50, 61, channels)
    for size in [(20, 64), (21, 37), (50, 61)]:
        expected = (resized(pixels, size)[::-1, ::-1] * GAIN[:channels] + BIAS[:channels]).astype(dtype)
        assert np.array_equal(resized(pixels, size, dtype=dtype, planar=planar, flips=(True, True)), expected)


@pytest.mark.parametrize("channels", [3, 4])
def test_gray_fills_the_colour_channels_and_alpha_is_opaque(channels):
    pixels = noise(40, 50, 1)
    for size in [(23, 45), (40, 50)]:
        found = resized(pixels, size, channels=channels)
        assert (found[..., :3] == resized(pixels, size)).all() and (found[..., 3:] == 255).all()


def upsampled(samples, sampling, shape):
    """As libjpeg: interpolated at half resolution, unless either axis is subsampled further."""
    for axis, factor in enumerate(sampling):
        own = np.arange(shape[axis]) // factor
        other = (own + np.arange(shape[axis]) % 2 * 2 - 1).clip(0, samples.shape[axis] - 1)
        share = 0.25 if factor == 2 and max(sampling) == 2 else 0
        samples = samples.take(own, axis) * (1 - share) + samples.take(other, axis) * share
    return samples


@pytest.mark.parametrize("sampling", [(1, 1), (2, 2), (1, 2), (2, 1), (1, 4), (2, 4), (3, 1), (4, 3)])
@pytest.mark.parametrize("method", [BILINEAR, BICUBIC])
def test_chroma_is_upsampled_and_converted_as_libjpeg_does(sampling, method):
    rng = np.random.default_rng(1)
    for seed in range(20):
        height, width, *size = (int(side) for side in rng.integers(1, [120, 120, 70, 70]))
        luma, box = noise(height, width, 1, seed), random_box(rng, height, width)
        chroma, size = noise(-(-height // sampling[0]), -(-width // sampling[1]), 2), size if seed % 4 else box[2:]
        y, cb, cr = np.dstack([luma, upsampled(chroma - 128.0, sampling, luma.shape)]).transpose(2, 0, 1)
        rgb = np.dstack([y + 1.402 * cr, y - 0.344136 * cb - 0.714136 * cr, y + 1.772 * cb])
        found = resized(luma, size, box, method, "band by band", chroma, sampling, channels=3)
        # Chroma's error is multiplied by up to 1.772, and adds to luma's.
        assert error(found, reference(rgb, size, box, method)) < TOLERANCE + 0.15, (luma.shape, box, size)
