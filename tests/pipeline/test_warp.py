"""The affine warp, against Pillow."""

import numpy as np
import pytest
from PIL import Image
from support import picture

from stoker.pipeline.imaging.options import interpolation_code, packed_fill
from stoker.pipeline.imaging.warp import inverse_affine, warp
from stoker.pipeline.jit.kernels import kernel
from stoker.pipeline.simd.span import span_of


@kernel
def warped(image, out, interpolation, fill):
    (height, width, channels), (out_height, out_width, _) = image.shape, out.shape
    matrix = inverse_affine(width / 2, height / 2, 21.0, 0.3, -0.2, 1.2, 7.0, -4.0)
    warp(span_of(image), height, width, span_of(out), out_height, out_width, channels, matrix, interpolation, fill)
    return matrix


@pytest.mark.parametrize("mode", [Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("shape", [(45, 61, 3), (33, 16, 1), (20, 35, 4), (17, 9, 2), (1, 1, 3), (1, 2, 1)])
def test_warp_samples_as_pillow_does(mode, shape):
    height, width, channels = shape
    image, fill = picture(height, width, channels=channels), (9, 80, 130, 250)[:channels]
    memory = np.full((height + 3, width + 5, channels), 0xAB, np.uint8)
    out = memory[:-1]
    matrix = warped(image, out, interpolation_code(mode), packed_fill(fill, channels))
    planes = [
        Image.fromarray(image[..., n]).transform(out.shape[1::-1], Image.AFFINE, matrix, mode, fillcolor=fill[n])
        for n in range(channels)
    ]
    error = np.abs(out.astype(int) - np.stack(planes, axis=-1))
    assert error.mean() < 0.05
    assert (error > 1).mean() < 0.002
    assert (memory[-1] == 0xAB).all()
