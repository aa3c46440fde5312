"""TurboLoader's fused paths: a TAR of JPEGs, or a table of raw pixels. It sizes its own thread pool."""

from __future__ import annotations

import itertools
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import turboloader
from PIL import Image

from ..workload import Epochs, Job, Recipe, Settings, UnsupportedError, Workload


def settings(workload: Workload) -> list[Settings]:
    if workload.recipe is not Recipe.RANDOM_CROP:
        raise UnsupportedError("its fused pass has only the random-resized crop")
    if workload.images.is_png:
        raise UnsupportedError("it reads no PNGs, and its table of raw pixels holds images of one size only")
    if not workload.normalised:
        raise UnsupportedError("its fused pass gives only floats")
    if workload.images.is_raw:
        return [{"channels_last": False}, {"channels_last": True}]
    return [
        {"output_format": "pytorch", "antialias": False},
        {"output_format": "numpy", "antialias": False},
        {"output_format": "pytorch", "antialias": True},
    ]


def file_name(workload: Workload) -> str:
    return "data.tbl" if workload.images.is_raw else "data.tar"


def write(job: Job, target: Path) -> None:
    if job.workload.images.is_raw:
        _write_table(job, target)
        return
    with tarfile.open(target, "w", format=tarfile.USTAR_FORMAT) as archive:
        for index in range(len(job.corpus)):
            archive.add(job.corpus.path(index), f"{index:08}.jpg")


def _write_table(job: Job, target: Path) -> None:
    """Its table holds one size only. A square of the output's side has about as many pixels as the others read."""
    side = job.workload.side
    squares = [Image.fromarray(np.load(path)).resize((side, side)).tobytes() for path in job.corpus.files]
    writer = turboloader.TblWriterV2(str(target), enable_compression=False)
    for label in job.corpus.labels:
        writer.add_sample(squares[label], turboloader.SampleFormat.RAW_U8, width=side, height=side)
    writer.finalize()


def build(job: Job) -> Epochs:
    loader = turboloader.DataLoader(
        str(job.file),
        batch_size=job.workload.batch_size,
        num_workers=job.workers,
        shuffle=True,
        image_size=job.workload.side,
        transform=turboloader.ImageNetNormalize(),
        train_aug=True,
        **job.settings,
    )
    numbers = itertools.count()

    def epoch() -> Iterator[tuple[Any, Any]]:
        loader.set_epoch(next(numbers))
        for array, details in loader:
            images = torch.from_numpy(array)
            labels = job.corpus.labels[np.asarray(details["indices"])]
            yield images.permute(0, 3, 1, 2) if images.shape[-1] == 3 else images, labels

    return epoch
