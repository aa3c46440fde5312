"""A job: one batch's pass through a chain of per-sample steps, as compiled code sees it.

Members that hold addresses point at arrays which the Python side keeps alive until the job ends.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from ...pipeline.jit.kernels import inline
from ...pipeline.simd.span import span_at

Job: TypeAlias = Any

STEP = np.dtype(
    [
        ("entry", "i8"),
        ("words", "i8"),
        ("stream", "i8"),
        ("input_register", "i8"),  # The batch buffer that the step starts from, or 0 for the last value.
        ("output_register", "i8"),  # The batch buffer that its result must end up in, or 0.
        ("output_size", "i8"),
        ("clear_offset", "i8"),  # Scratch to zero first.
        ("clear_size", "i8"),
    ]
)

JOB = np.dtype(
    [
        (name, "i8")
        for name in (
            "count",
            "slice_size",
            "indices",
            "keys",
            "storage_state",
            "outcomes",
            "steps",
            "num_steps",
            "buffers",  # An address and a sample's size, for each batch buffer.
            "num_buffers",
            "scratch",  # An address for each worker.
            "cancelled",
            "ticks",  # If not 0: a sum of clock ticks for each step, over every TIMED_EVERY-th sample.
            # For finding and checking the samples. `segments` is 0 if an earlier job did that.
            "segments",
            "segment_of",
            "row_size",
            "wanted_fields",  # A byte for each field: whether its values are read, and so checked.
            "num_fields",
        )
    ]
)

#: Reading the clock around every step would slow the smallest images down.
TIMED_EVERY = 8

#: How a sample ended. After RAISED come a status and an exception, after REPORTED a code and a value.
OUTCOME = np.dtype([("kind", "i8"), ("step", "i8"), ("first", "i8"), ("second", "i8")])
DONE, DAMAGED, RAISED, REPORTED = range(4)


@inline
def job_at(address: int) -> Job:
    return span_at(address, 1, JOB)[0]


@inline
def outcome_of(job: Job, sample: int) -> Any:
    return span_at(job.outcomes, job.count, OUTCOME)[sample]
