"""A dataset whose samples can be told apart, for tests of order, ranks and resuming."""

import zlib

import numpy as np

from stoker import Loader
from stoker.fields.decoders import RandomResizedCropRGBImageDecoder
from stoker.transforms import RandomHorizontalFlip
from support import write_images

ORDERS = ["sequential", "random", "quasi_random"]


def numbered_file(folder, length, name="numbered.stoker"):
    """Images of noise, each labelled with its index."""
    return write_images(folder / name, np.random.default_rng(0).integers(0, 256, (length, 32, 32, 3), np.uint8))


def augmented(path, batch_size=4, **options):
    pipelines = {"image": [RandomResizedCropRGBImageDecoder((8, 8)), RandomHorizontalFlip()]}
    return Loader(path, batch_size, **{"seed": 5, "num_workers": 2, "pipelines": pipelines, **options})


def seen(batches):
    """Each sample's label, and a checksum of its pixels."""
    return [
        (int(label), zlib.crc32(np.asarray(image).tobytes()))
        for batch in batches
        for image, label in zip(batch[0], batch[1], strict=True)
    ]


def epoch(loader):
    return [label for batch in loader for label in batch[1].tolist()]


def rank_epochs(path, world_size, **options):
    return [epoch(Loader(path, rank=rank, world_size=world_size, **options)) for rank in range(world_size)]
