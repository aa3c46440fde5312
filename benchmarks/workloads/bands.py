"""Multispectral crops: 13 bands of uint16, in TIFFs of the size that Sen1Floods11 has."""

from __future__ import annotations

import random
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
        import torch
        from torchvision.transforms.v2 import functional

        scene = tifffile.memmap(self._corpus.path(index), mode="r")
        top, left = (random.randint(0, side - SIDE) for side in scene.shape[:2])
        crop = scene[top : top + SIDE, left : left + SIDE][:, :: random.choice((1, -1))]
        image = torch.from_numpy(crop.transpose(2, 0, 1).astype(np.float32, order="C"))
        image = functional.normalize(image, BAND_MEAN.tolist(), BAND_STD.tolist(), inplace=True)
        return image, int(self._corpus.labels[index])


def with_torch(job: Job) -> Epochs:
    from ..contenders.torch_loader import open_loader

    return open_loader(job, _TorchScenes(job.corpus))


WORKLOAD = Workload(
    "bands",
    "512×512 TIFFs with 13 bands of uint16; random crop of 224, flip, normalise each band",
    MULTISPECTRAL,
    {"stoker": with_stoker, "torch": with_torch},
    (Output((BANDS, SIDE, SIDE)),),
    batch_size=16,
    position=26,
)
