"""torchvision's GPU decoder, nvJPEG, which takes a whole batch of JPEGs at once. The batches stay on the GPU."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..workload import MEAN, STD, Epochs, Job, Recipe, Settings, UnsupportedError, Workload
from .crop_decoders import centre_box, random_box


def on_gpu(workload: Workload) -> Settings:
    """The setting that marks a contender as one that decodes on the GPU, if it can for this workload."""
    if not torch.cuda.is_available():
        raise UnsupportedError("this machine has no GPU")
    if workload.images.suffix != ".jpg":
        raise UnsupportedError("the GPU decodes only JPEGs")
    return {"device": "cuda"}


def settings(workload: Workload) -> list[Settings]:
    return [on_gpu(workload)]


def build(job: Job) -> Epochs:
    from torchvision.io import ImageReadMode, decode_jpeg, read_file
    from torchvision.transforms.v2.functional import resized_crop

    workload, draws = job.workload, np.random.default_rng(0)
    mean, std = (torch.tensor(values, dtype=torch.float32, device="cuda").view(3, 1, 1) for values in (MEAN, STD))
    is_random = workload.recipe is Recipe.RANDOM_CROP

    def crop(image: torch.Tensor) -> torch.Tensor:
        box = (random_box if is_random else centre_box)(image.shape[2], image.shape[1])
        image = resized_crop(image, box.top, box.left, box.height, box.width, [workload.side] * 2, antialias=False)
        return image.flip(2) if is_random and random.random() < 0.5 else image

    def epoch() -> Iterator[tuple[Any, Any]]:
        order = draws.permutation(len(job.corpus))
        for start in range(0, len(order), workload.batch_size):
            indices = order[start : start + workload.batch_size]
            files = [read_file(str(job.corpus.path(index))) for index in indices]
            images = torch.stack([crop(image) for image in decode_jpeg(files, ImageReadMode.RGB, "cuda")])
            yield (images - mean) / std if workload.normalised else images, job.corpus.labels[indices]

    return epoch
