"""Coefficients for the tests of tiles, from NumPy or from JPEG files, and files that hold them."""

import io

import numpy as np
from PIL import Image

from stoker.dataset_format.layout import TILES
from stoker.dataset_format.write.encoder import require_features
from stoker.fields import ImageField, IntField
from stoker.fields.image.record import COEFFICIENT_TILES
from stoker.fields.jpeg.reading import read_coefficients
from stoker.fields.jpeg.writing import write_jpeg
from stoker.fields.tiles.coefficient_packing import pack_coefficients
from stoker.fields.tiles.coefficients import ZIGZAG, Coefficients
from support import encode, picture, write

_BASIS = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) / np.sqrt([[8]] + [[4]] * 7)


def transformed(plane, quantisers):
    """The quantised DCT of a plane of levels, in zigzag order."""
    plane = np.pad(plane - 128.0, [(0, -side % 8) for side in plane.shape], "edge")
    blocks = plane.reshape(len(plane) // 8, 8, -1, 8).transpose(0, 2, 1, 3)
    frequencies = (_BASIS @ blocks @ _BASIS.T).reshape(*blocks.shape[:2], 64)[..., ZIGZAG]
    return np.rint(frequencies / quantisers).astype(np.int16)


def generated(height, width, subsampling=(1, 1), seed=0, coarseness=8, noise=False):
    """The coefficients of a photo-like image or of noise, with random quantisers. No subsampling means gray."""
    rng, components = np.random.default_rng(seed), 3 if subsampling else 1
    pixels = rng.integers(0, 2, (height, width, 3)) * 255 if noise else picture(height, width, seed)
    quantisers, (across, down) = rng.integers(1, coarseness + 1, (components, 64), np.uint16), subsampling or (1, 1)
    planes = pixels[..., 0], pixels[::down, ::across, 1], pixels[::down, ::across, 2]
    blocks = tuple(map(transformed, planes, quantisers))
    return Coefficients(height, width, ((across, down), (1, 1), (1, 1))[:components], quantisers, blocks)


def coefficients_in(path):
    return read_coefficients(path.read_bytes())


def write_sampled_jpeg(path, pixels, sampling, quality=92):
    """A JPEG with any sampling factors, which Pillow cannot write. It has libjpeg's quantisers for that quality."""
    with Image.open(io.BytesIO(encode(pixels, quality=quality))) as model:
        quantisers = np.array([model.quantization[number] for number in (0, 1, 1)], np.uint16)[:, ZIGZAG]
    (most_across, most_down), planes = sampling[0], Image.fromarray(pixels).convert("YCbCr").split()
    blocks = tuple(
        transformed(np.asarray(plane.reduce((most_across // across, most_down // down))), own)
        for plane, (across, down), own in zip(planes, sampling, quantisers, strict=True)
    )
    path.write_bytes(write_jpeg(Coefficients(*pixels.shape[:2], sampling, quantisers, blocks)))
    with Image.open(path) as written:
        assert tuple(layer[1:3] for layer in written.layer) == sampling
    return path


class _PackingField(ImageField):
    """Takes coefficients and an orientation, so that tests can store what no encoder would produce."""

    def encode(self, destination, value, malloc):
        coefficients, orientation = value
        data = pack_coefficients(coefficients, orientation)
        require_features(malloc, TILES)
        size = coefficients[:2][:: -1 if orientation >= 5 else 1]
        destination[0] = malloc.adopt(data, in_parts=True), 0, *size, COEFFICIENT_TILES, self.channels, 8, orientation


def write_tiles(path, coefficients, orientations=None, mode="RGB"):
    values = zip(coefficients, orientations or [1] * len(coefficients), strict=True)
    fields = {"image": _PackingField(mode=mode), "label": IntField()}
    return write(path, fields, [(value, index) for index, value in enumerate(values)])
