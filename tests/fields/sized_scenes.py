"""Scenes of many sizes, the decoders that choose a crop or a size for each, and helpers that load them."""

import numpy as np
import pytest
from PIL import Image
from support.geometry import scene

from stoker import AspectBucketOrder, Loader
from stoker.fields import decoders as D

SIZES = [(60, 140), (131, 50), (77, 77), (48, 49), (90, 121), (120, 64), (55, 200), (101, 99), (64, 96)]
SCENES = [scene(*size, seed) for seed, size in enumerate(SIZES)]
IMAGES = [image for image, _, _ in SCENES]
BUCKETS = [(32, 64), (48, 48), (64, 32)]


def lower_right(height, width, index):
    return height // 2 - np.random.randint(8), width // 2 - index, height // 2, width // 2


DECODERS = {
    "crop": D.RandomCropRGBImageDecoder((40, 33)),
    "small crop": D.RandomCropRGBImageDecoder((70, 90), pad_if_needed=True),
    "padded": D.PaddedRGBImageDecoder(multiple_of=8),
    "shortest": D.ShortestSideRGBImageDecoder((40, 56, 72), 110),
    "bucket": D.BucketRGBImageDecoder(random_crop=True),
    "custom": D.CustomCropRGBImageDecoder((24, 40), lower_right),
}
PATCHES = D.PatchRGBImageDecoder(8, 30)
each_decoder = pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)


def loader_of(path, operations, extra=None, **options):
    pipelines = {"image": operations, "mask": None, "boxes": None, **(extra or {})}
    is_bucketed = isinstance(operations[0], D.BucketRGBImageDecoder)
    order = AspectBucketOrder(sizes=BUCKETS) if is_bucketed else "sequential"
    given = {"batch_size": 4, "seed": 0, "order": order, "as_dict": True, "with_indices": True, **options}
    return Loader(path, pipelines=pipelines, **given)


def samples(path, operations, extra=None, **options):
    """Each sample's outputs, by its index. Its `size` and its `shown` pixels are always among them."""
    always = {"size": [D.GeometryDecoder("image", values="size")], "shown": [D.PixelMaskDecoder("image")]}
    extra = always | (extra or {})
    return {
        int(index): {name: np.asarray(values[row]) for name, values in batch.items()}
        for batch in loader_of(path, operations, extra, **options)
        for row, index in enumerate(batch["indices"])
    }


def unpadded(sample, name="image"):
    return sample[name][: sample["size"][0], : sample["size"][1]]


def resized(pixels, height, width):
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
