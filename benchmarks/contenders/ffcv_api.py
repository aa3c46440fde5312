"""The recipes in FFCV's API, which Stoker shares: both libraries are given the very same pipeline."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np

from ..workload import CENTRE_RATIO, CUTOUT_PIXELS, FILL, MEAN, STD, TRANSLATE_PIXELS, Job, Recipe


def image_pipeline(job: Job, decoders: ModuleType, transforms: ModuleType) -> list[Any]:
    workload = job.workload
    size = (workload.side, workload.side)
    if workload.recipe is Recipe.RANDOM_CROP:
        steps = [decoders.RandomResizedCropRGBImageDecoder(size), transforms.RandomHorizontalFlip()]
    elif workload.recipe is Recipe.PLAIN_CROP:  # A random-resized crop whose box always has the output's size.
        share = math.prod(size) / math.prod(job.corpus.size(0))
        crop = decoders.RandomResizedCropRGBImageDecoder(size, scale=(share, share), ratio=(1, 1))
        steps = [crop, transforms.RandomHorizontalFlip()]
    elif workload.recipe is Recipe.CENTRE_CROP:
        steps = [decoders.CenterCropRGBImageDecoder(size, CENTRE_RATIO)]
    else:
        steps = [
            decoders.SimpleRGBImageDecoder(),
            transforms.RandomHorizontalFlip(),
            transforms.RandomTranslate(TRANSLATE_PIXELS, FILL),
            transforms.Cutout(CUTOUT_PIXELS, FILL),
        ]
    if workload.normalised:
        steps.append(transforms.NormalizeImage(MEAN, STD, np.float32))
    return [*steps, transforms.ToTensor(), transforms.ToTorchImage()]
