"""Checking fetched samples as they arrive, while they can still be fetched again. The workers then skip them."""

from __future__ import annotations

import numpy as np

from ..dataset_format.description import Description
from ..dataset_format.layout import Array
from ..pipeline.kernels import kernel
from ..pipeline.memory import STATE_COLUMNS, array_address
from .job import JOB, job_at
from .locate import locate, verify


def check_segments(segments: Array, description: Description) -> bool:
    """Whether every sample of these segments is intact. Those that are get marked as verified."""
    counts = segments["count"]
    indices = np.concatenate([np.arange(first, first + count) for first, count in segments[["first_index", "count"]]])
    arrays = {
        "indices": indices.astype(np.int64, copy=False),
        "segments": segments,
        "segment_of": np.repeat(np.arange(len(segments), dtype=np.int64), counts),
        "storage_state": np.zeros((len(indices), STATE_COLUMNS), np.int64),
        "wanted_fields": np.ones(len(description.fields), np.uint8),
    }
    job = np.zeros(1, JOB)
    for name, array in arrays.items():
        job[name] = array_address(array)
    job["count"], job["row_size"] = len(indices), description.row_type.itemsize
    job["num_fields"] = len(description.fields)
    return _all_intact(array_address(job))


@kernel
def _all_intact(job_address: int) -> bool:
    job = job_at(job_address)
    for sample in range(job.count):  # noqa: SIM110 - numba has no generator expressions.
        if not (locate(job, sample) and verify(job, sample)):
            return False
    return True
