"""datago: Rust threads that read and decode files. It has no random crop, so the loop crops and makes the batches."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datago import DatagoClient

from ..workload import Epochs, Job, Settings, UnsupportedError, Workload
from .python_batches import BatchMaker, decoder_settings


def settings(workload: Workload) -> list[Settings]:
    if workload.images.is_raw:
        raise UnsupportedError("it reads only encoded images")
    return decoder_settings(workload)[:1]  # This library only resizes here.


def file_name(workload: Workload) -> str:
    return "datago"


def write(job: Job, target: Path) -> None:
    """A folder with a file for each sample, named by its index."""
    target.mkdir()
    for index in range(len(job.corpus)):
        (target / f"{index}{job.workload.images.suffix}").hardlink_to(job.corpus.path(index))


def build(job: Job) -> Epochs:
    workload, maker = job.workload, BatchMaker(job, job.workload.normalised)
    source = {"source_type": "file", "source_config": {"root_path": str(job.file), "random_sampling": True}}
    client = DatagoClient(json.dumps({**source, "limit": len(job.corpus), "samples_buffer_size": workload.batch_size}))

    def epoch() -> Iterator[tuple[Any, Any]]:
        client.start()
        samples = iter(client.get_sample, None)
        for _ in range(0, len(job.corpus), workload.batch_size):
            images = np.empty((workload.batch_size, workload.side, workload.side, 3), workload.outputs[0].dtype)
            labels = []
            for sample, out in zip(itertools.islice(samples, workload.batch_size), images, strict=False):
                labels.append(job.corpus.labels[int(Path(sample.id.strip('"')).stem)])
                pixels = sample.image.to_numpy_array()
                maker.store(maker.crop(pixels if pixels.shape[2:] == (3,) else _as_rgb(pixels), labels[-1]), out)
            yield torch.from_numpy(images[: len(labels)]).permute(0, 3, 1, 2), np.array(labels)
        client.stop()

    return epoch


def _as_rgb(gray: Any) -> Any:
    return np.atleast_3d(gray).repeat(3, axis=2)
