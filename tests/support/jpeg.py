"""JPEGs to decode, and what Pillow makes of them."""

import io

import numba
import numpy as np
from PIL import Image, ImageOps

from stoker.dataset_format.access.opening import open_storage
from stoker.fields.image.record import INDEXED_JPEG
from stoker.pipeline.imaging.frames import random_box
from stoker.pipeline.jit.draws import derive_key, fill_sample_keys
from support import encode, picture, write_images

SAMPLINGS = ["gray", "4:4:4", "4:2:2", "4:2:0"]


@numba.njit
def compiled_box(height, width, scale, key):
    return random_box(height, width, scale, (0.75, 4 / 3), key)


def drawn_boxes(images, seed=0, scale=(0.08, 1.0)):
    """The boxes that the random decoder takes from these images in the first epoch, as Pillow wants them."""
    keys, indices = np.empty(len(images), np.uint64), np.arange(len(images))
    fill_sample_keys(np.uint64(derive_key("samples", seed, 0)), indices, np.zeros_like(indices), keys)
    keys ^= np.uint64(derive_key("image", "RandomResizedCropRGBImageDecoder", 0))
    boxes = [compiled_box(image.height, image.width, scale, key) for image, key in zip(images, keys, strict=True)]
    return [(box.left, box.top, box.left + box.width, box.top + box.height) for box in boxes]


def centre_box(image, ratio):
    side = int(ratio * min(image.size))
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return left, top, left + side, top + side


def errors(found, images, boxes):
    size = found.shape[2], found.shape[1]
    crops = [image.crop(box).resize(size, Image.Resampling.BILINEAR) for image, box in zip(images, boxes, strict=True)]
    return found.astype(np.int16) - np.stack(crops).reshape(found.shape)


def jpeg(height, width, sampling, seed=0, **options):
    if sampling == "gray":
        return encode(picture(height, width, seed, channels=1), **options)
    return encode(picture(height, width, seed), subsampling=sampling, **options)


def opened(data, mode="RGB"):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)


def on_fast_path(path, sources, **options):
    write_images(path, sources, codec="jpeg", **options)
    assert (open_storage(path).records(0)["codec"] == INDEXED_JPEG).all()
    return path
