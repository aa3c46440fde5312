"""Multispectral crops: 13 bands of uint16, in TIFFs of the size that Sen1Floods11 has."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..corpus import Corpus
from ..image_sets import BAND_SCALE, BANDS, MULTISPECTRAL
from ..workload import MEAN, STD, Epochs, Job, Output, Workload

SIDE = 224
BAND_MEAN, BAND_STD = (np.resize(statistic, BANDS) * BAND_SCALE for statistic in (MEAN, STD))


def with_stoker(job: Job) -> Epochs:
    from stoker.fields.decoders import RandomCropRGBImageDecoder
    from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    from ..contenders.stoker_loader import open_loader

    augment = [RandomCropRGBImageDecoder(SIDE), RandomHorizontalFlip()]
    return open_loader(job, {"image": [*augment, NormalizeImage(BAND_MEAN, BAND_STD), ToTensor(), ToTorchImage()]})


class _TorchScenes:
    """The TIFFs are not compressed, so this maps them, and touches only the crop. Reading each whole is slower."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def __len__(self) -> int:
        return len(self._corpus)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import tifffile

        scene = tifffile.memmap(self._corpus.path(index), mode="r")
        top, left = (random.randint(0, side - SIDE) for side in scene.shape[:2])
        crop = scene[top : top + SIDE, left : left + SIDE][:, :: random.choice((1, -1))]
        return np.array(crop), int(self._corpus.labels[index])


def with_torch(job: Job) -> Epochs:
    """Only uint16 crosses between processes, and the floats go to a buffer whose pages are already mapped."""
    import torch

    from ..contenders.torch_loader import open_loader

    epochs = open_loader(job, _TorchScenes(job.corpus))
    gain, bias = (np.tile(factor, SIDE).astype(np.float32) for factor in (1 / BAND_STD, -BAND_MEAN / BAND_STD))
    buffer = np.empty((job.workload.batch_size, SIDE, SIDE, BANDS), np.float32)

    def epoch() -> Iterator[tuple[Any, Any]]:
        for crops, labels in epochs():
            for crop, out in zip(crops.numpy(), buffer.reshape(len(buffer), SIDE, -1), strict=False):
                np.multiply(crop.reshape(out.shape), gain, out=out)
                out += bias
            yield torch.from_numpy(buffer[: len(labels)]).permute(0, 3, 1, 2), labels

    return epoch


WORKLOAD = Workload(
    "bands",
    "512×512 TIFFs with 13 bands of uint16; random crop of 224, flip, normalise each band",
    MULTISPECTRAL,
    {"stoker": with_stoker, "torch": with_torch},
    (Output((BANDS, SIDE, SIDE)),),
    batch_size=16,
    position=26,
)
