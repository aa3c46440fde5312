"""Coefficients for the tests of tiles, from NumPy or from libjpeg, and files that hold them."""

import numpy as np
from PIL import Image

from stoker.dataset_format.layout import TILES
from stoker.dataset_format.write.encoder import require_features
from stoker.fields import ImageField, IntField
from stoker.fields.image.record import COEFFICIENT_TILES
from stoker.fields.tiles.coefficient_packing import pack_coefficients
from stoker.fields.tiles.coefficients import ZIGZAG, Coefficients
from support import picture, write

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


def by_libjpeg(path):
    import jpeglib

    image = jpeglib.read_dct(str(path))
    planes = (image.Y, image.Cb, image.Cr) if image.has_chrominance else (image.Y,)
    sampling = tuple((int(across), int(down)) for down, across in image.samp_factor[: len(planes)])
    quantisers = np.array([image.qt[number].ravel()[ZIGZAG] for number in image.quant_tbl_no[: len(planes)]], np.uint16)
    blocks = tuple(plane.reshape(*plane.shape[:2], 64)[..., ZIGZAG] for plane in planes)
    return Coefficients(image.height, image.width, sampling, quantisers, blocks)


def written_by_libjpeg(path, pixels, sampling, quality=92):
    """A JPEG with any sampling factors, which Pillow cannot write."""
    import jpeglib

    image = jpeglib.from_spatial(np.ascontiguousarray(pixels))
    image.samp_factor = np.array([(down, across) for across, down in sampling])
    image.write_spatial(str(path), qt=quality)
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
