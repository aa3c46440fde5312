"""Super-resolution: matching crops of a large PNG and of its copy at a quarter of the size, as EDSR trains."""

from __future__ import annotations

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ..corpus import Corpus
from ..image_sets import LARGE_PNGS, ImageSet
from ..workload import MEAN, STD, Epochs, Job, Output, Workload

SCALE, SIDE = 4, 48


def _low_path(high: Path) -> Path:
    return high.with_suffix(".low.png")


def _write_pair(photos: Sequence[Path], number: int, target: Path) -> None:
    LARGE_PNGS.write(photos, number, target)
    with Image.open(target) as high:
        high.resize((high.width // SCALE, high.height // SCALE), Image.Resampling.BICUBIC).save(_low_path(target))


class _Pairs:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def __len__(self) -> int:
        return len(self._corpus)

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        path = self._corpus.path(index)
        return _low_path(path), path, int(self._corpus.labels[index])


def write_stoker(job: Job, target: Path) -> None:
    from stoker import DatasetWriter
    from stoker.fields import ImageField, IntField

    fields = {"low": ImageField(job.settings["codec"]), "high": ImageField(job.settings["codec"]), "label": IntField()}
    DatasetWriter(target, fields, num_workers=job.workers, progress=False).from_indexed_dataset(_Pairs(job.corpus))


def with_stoker(job: Job) -> Epochs:
    from stoker.fields.decoders import FollowingImageDecoder, RandomCropRGBImageDecoder
    from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    from ..contenders.stoker_loader import open_loader

    finish = [NormalizeImage(MEAN, STD), ToTensor(), ToTorchImage()]
    low = [RandomCropRGBImageDecoder(SIDE), RandomHorizontalFlip(), *finish]
    return open_loader(job, {"low": low, "high": [FollowingImageDecoder(scale=SCALE), *finish]})


class _TorchPairs(_Pairs):
    """As torchvision advises for speed: its own decoder, and uint8 tensors until the last step."""

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        from torchvision import io
        from torchvision.transforms.v2 import functional

        *paths, label = super().__getitem__(index)
        low, high = (io.decode_image(path, "RGB") for path in paths)
        top, left = (random.randint(0, side - SIDE) for side in low.shape[1:])
        crops = [
            functional.crop(image, top * scale, left * scale, SIDE * scale, SIDE * scale)
            for image, scale in ((low, 1), (high, SCALE))
        ]
        if random.random() < 0.5:
            crops = [crop.flip(2) for crop in crops]
        low, high = (functional.normalize(crop.float(), MEAN.tolist(), STD.tolist(), inplace=True) for crop in crops)
        return low, high, label


def with_torch(job: Job) -> Epochs:
    from ..contenders.torch_loader import open_loader

    return open_loader(job, _TorchPairs(job.corpus))


WORKLOAD = Workload(
    "super-resolution",
    "2048×1024 PNGs and their copies at a quarter of the size; matching crops of 192 and 48, flip, normalise",
    ImageSet("png-pairs", 256, ".png", _write_pair, distinct=16),
    {"stoker": with_stoker, "torch": with_torch},
    (Output((3, SIDE, SIDE)), Output((3, SIDE * SCALE, SIDE * SCALE))),
    batch_size=16,
    position=25,
    writers={"stoker": write_stoker},
)
