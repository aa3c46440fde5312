"""Deep images, their files, and what Pillow makes of them band by band."""

import io

import numpy as np
import pytest
from PIL import Image

from stoker.fields import ImageField
from support import picture, write


def bands(height, width, seed=0, channels=13, dtype="uint16"):
    """A scene with noise in its low bits. uint16 reaches past 32767, and floats are negative too."""
    levels = picture(height, width, seed, channels) + np.random.default_rng(seed).random((height, width, channels))
    return {"uint8": levels, "uint16": levels * 255, "float32": levels / 7 - 20}[dtype].astype(dtype)


def write_deep(path, images):
    field = ImageField(dtype=images[0].dtype, channels=images[0].shape[2])
    return write(path, {"image": field}, [(image,) for image in images])


def by_band(function, image):
    """Apply a function of PIL images to each band, in floats. Integers are then rounded and clipped."""
    planes = [np.asarray(function(Image.fromarray(band))) for band in np.moveaxis(image, 2, 0).astype(np.float32)]
    if image.dtype.kind == "f":
        return np.dstack(planes)
    return np.rint(np.dstack(planes)).clip(0, np.iinfo(image.dtype).max).astype(image.dtype)


def tiff(values, **options):
    file = io.BytesIO()
    pytest.importorskip("tifffile").imwrite(file, values, **options)
    return file.getvalue()


def interleaved_tiff(values, **options):
    return tiff(values, photometric="minisblack", planarconfig="contig", **options)
