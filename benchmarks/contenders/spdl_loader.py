"""SPDL: a thread for each core, each making whole batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from spdl.pipeline import PipelineBuilder

from ..workload import Epochs, Job, Settings, Workload
from .python_batches import BatchMaker, decoder_settings


def settings(workload: Workload) -> list[Settings]:
    own_decoder = [] if workload.images.is_raw else [{"decoder": "ffmpeg"}]
    return [*decoder_settings(workload), *own_decoder]


def build(job: Job) -> Epochs:
    make_batch = BatchMaker(job, job.workload.normalised)
    draws, size = np.random.default_rng(0), job.workload.batch_size

    def epoch() -> Iterator[Any]:
        order = draws.permutation(len(job.corpus))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        builder = PipelineBuilder().add_source(batches).pipe(make_batch, concurrency=job.workers).add_sink(3)
        pipeline = builder.build(num_threads=job.workers, max_failures=0)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch
