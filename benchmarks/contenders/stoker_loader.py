"""Stoker, through its public API and with its defaults, checksums included. Encoded images are stored as tiles."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker import DatasetWriter, Loader, OrderOption, transforms
from stoker.fields import ImageField, IntField, decoders

from ..image_sets import BANDS
from ..workload import Epochs, Job, Settings, Workload
from .ffcv_api import image_pipeline


def settings(workload: Workload) -> list[Settings]:
    return [{"codec": "raw" if workload.images.is_raw else "tiled"}]


def file_name(workload: Workload) -> str:
    return "data.stoker"


def write(job: Job, target: Path) -> None:
    depth: dict[str, Any] = {"dtype": "uint16", "channels": BANDS} if job.workload.images.is_multispectral else {}
    fields = {"image": ImageField(codec=job.settings["codec"], **depth), "label": IntField()}
    DatasetWriter(target, fields, num_workers=job.workers, progress=False).from_indexed_dataset(job.corpus)


def build(job: Job) -> Epochs:
    return open_loader(job, {"image": image_pipeline(job, decoders, transforms)})


def open_loader(job: Job, pipelines: Mapping[str, Any]) -> Epochs:
    """A shuffling loader over the fields `image` and `label`."""
    loader = Loader(
        job.file, job.workload.batch_size, job.workers, order=OrderOption.RANDOM, seed=0, pipelines=pipelines
    )
    return loader.__iter__
