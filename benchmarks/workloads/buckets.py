"""Diffusion training in aspect buckets: each batch has its own size, and comes with SDXL's conditioning."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..corpus import Corpus
from ..image_sets import RESIZED, ImageSet
from ..workload import MEAN, STD, Epochs, Job, Output, Workload

_TALL = [(1024, 256), (768, 320), (640, 384), (576, 448)]
#: The sizes of about 512 × 512 pixels, in multiples of 64.
BUCKETS = [*_TALL, (512, 512), *((width, height) for height, width in _TALL)]


def open_buckets(job: Job, sizes: Sequence[tuple[int, int]]) -> Epochs:
    from stoker import AspectBucketOrder, Loader
    from stoker.fields.decoders import BucketRGBImageDecoder, GeometryDecoder
    from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    augment = [BucketRGBImageDecoder(random_crop=True), RandomHorizontalFlip()]
    pipelines: dict[str, Any] = {
        "image": [*augment, NormalizeImage(MEAN, STD), ToTensor(), ToTorchImage()],
        "conditioning": [GeometryDecoder(values=("source_size", "crop_offset", "size")), ToTensor()],
    }
    order = AspectBucketOrder(sizes=sizes)
    loader = Loader(job.file, job.workload.batch_size, job.workers, order=order, seed=0, pipelines=pipelines)
    return lambda: ((images, conditioning, labels) for images, labels, conditioning in loader)


def with_stoker(job: Job) -> Epochs:
    return open_buckets(job, BUCKETS)


class _TorchSamples:
    """As torchvision advises for speed: its own decoder, and uint8 tensors until the last step.

    It is also its own batch sampler.
    """

    def __init__(self, corpus: Corpus, batch_size: int) -> None:
        self._corpus, self._batch_size = corpus, batch_size
        widths, heights = np.array([corpus.size(index) for index in range(len(corpus.files))])[corpus.labels].T
        ratios = np.array([width / height for height, width in BUCKETS])
        self._bucket_of = np.abs(np.log((widths / heights)[:, None] / ratios)).argmin(axis=1)

    def __iter__(self) -> Iterator[list[int]]:
        batches = []
        for bucket in range(len(BUCKETS)):
            members = np.random.default_rng().permutation(np.flatnonzero(self._bucket_of == bucket)).tolist()
            batches += [members[start : start + self._batch_size] for start in range(0, len(members), self._batch_size)]
        return iter(random.sample(batches, len(batches)))

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        import torch
        from torchvision import io
        from torchvision.transforms.v2 import functional

        image, (rows, columns) = io.decode_image(self._corpus.path(index), "RGB"), BUCKETS[self._bucket_of[index]]
        height, width = image.shape[1:]
        scale = max(rows / height, columns / width)
        image = functional.resize(image, [round(height * scale), round(width * scale)])
        image = functional.horizontal_flip(image) if random.random() < 0.5 else image
        top, left = random.randint(0, image.shape[1] - rows), random.randint(0, image.shape[2] - columns)
        # The decoder gives channels-last memory, which is the fastest to resize but ten times slower to normalise.
        image = image[:, top : top + rows, left : left + columns].contiguous().float()
        conditioning = torch.tensor([height, width, top, left, rows, columns])
        image = functional.normalize(image, MEAN.tolist(), STD.tolist(), inplace=True)
        return image, conditioning, int(self._corpus.labels[index])


def with_torch(job: Job) -> Epochs:
    from torch.utils.data import DataLoader

    samples: Any = _TorchSamples(job.corpus, job.workload.batch_size)
    return DataLoader(samples, batch_sampler=samples, num_workers=job.workers, persistent_workers=True).__iter__


WORKLOAD = Workload(
    "buckets",
    "JPEG, at most 512 px; cover one of 9 aspect buckets of 512 × 512 pixels, random crop, flip, normalise",
    RESIZED,
    {"stoker": with_stoker, "torch": with_torch},
    (Output((3, -1, -1)), Output((6,), "int64")),
    batch_size=16,
    position=24,
    allows_size=lambda height, width: (height, width) in BUCKETS,
)

_FORTY = [(32 * (10 + step // 2), 32 * (29 - (step + 1) // 2)) for step in range(40)]


def _write_in_bucket(photos: Sequence[Path], number: int, target: Path) -> None:
    """Photos have few aspect ratios, so each is stretched to that of one bucket."""
    height, width = _FORTY[number % len(_FORTY)]
    with Image.open(photos[number]) as photo:
        photo.convert("RGB").resize((width * 3 // 4, height * 3 // 4)).save(target, quality=90)


#: For the measurement of memory. It has no row in the results.
FORTY_BUCKETS = replace(
    WORKLOAD,
    name="forty-buckets",
    images=ImageSet("forty-shapes", 1000, ".jpg", _write_in_bucket),
    recipe={"stoker": lambda job: open_buckets(job, _FORTY)},
    allows_size=lambda height, width: (height, width) in _FORTY,
)
UNLISTED = [FORTY_BUCKETS]
