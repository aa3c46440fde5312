"""A job is one batch's trip through a list of per-sample steps. These are its records, as compiled code sees them.

Members that hold addresses point at arrays which the Python side keeps alive until the job ends.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from ...pipeline.jit.kernels import inline
from ...pipeline.simd.span import span_at

Job: TypeAlias = Any

#: One row of a `StepTable`.
STEP = np.dtype(
    [
        ("entry", "i8"),  # The address of the step's machine code.
        ("words", "i8"),  # The address of the integers that describe its arguments.
        ("stream", "i8"),  # Combined with a sample's key, it gives the step's own random numbers.
        ("input_register", "i8"),  # The batch buffer that holds its input, or 0 for the previous step's result.
        ("output_register", "i8"),  # The batch buffer that its result must end up in, or 0.
        ("clear_offset", "i8"),  # The part of the scratch memory to fill with zeros before the step runs.
        ("clear_size", "i8"),
        # If sides in its arguments vary, it is called with a copy of its settings and words, which has the sample's.
        ("template", "i8"),  # The address and the size of what is copied.
        ("template_size", "i8"),
        ("copy_offset", "i8"),  # The copy's place in the scratch memory. `words` is then such a place too.
        ("blanks", "i8"),  # The address and the number of its `BLANK` records.
        ("num_blanks", "i8"),
        ("lane", "i8"),  # For a decoder, the lane of its field.
    ]
)

#: An integer of a step's template that becomes `factor` times the integer number `word` of the sample's frames.
BLANK = np.dtype([("position", "i8"), ("word", "i8"), ("factor", "i8")])

#: What the workers must know of the files that an entry comes from. A dataset that is not composed has just one.
LAYOUT = np.dtype(
    [
        ("row_size", "i8"),
        ("wanted_fields", "i8"),  # The address of a byte for each field: whether its values are read, and so checked.
        ("num_fields", "i8"),
        ("copies", "i8"),  # The address and the number of its `COPY` records.
        ("num_copies", "i8"),
    ]
)

#: Takes one record from a stored row to the row of a composed dataset. If `size` is 0, the record is `constant`.
COPY = np.dtype([(name, "i8") for name in ("source", "target", "size", "constant", "labels", "num_labels")])

#: A batch has an *entry* for each lane and sample (`compose/lanes.py`), numbered `lane * count + sample`.
#: `storage_state`, `segment_of`, `stored_indices` and `origin_of` have an element for each entry.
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
            "scratch",  # The address of each worker's scratch memory.
            "cancelled",
            "ticks",  # The address of a sum of clock ticks for each step, or 0 if nothing is timed.
            # These serve to find the samples and verify their checksums. `segments` is 0 if an earlier job did that.
            "segments",
            "segment_of",
            "stored_indices",
            "num_lanes",
            "layouts",
            # These are 0 unless the dataset is composed.
            "origin_of",  # The number of each entry's layout.
            "rows",  # Memory for a row of `row_size` bytes for each sample, which gets the records of all its entries.
            "row_size",
            "compares_keys",
        )
    ]
)

#: Only one sample in this many is timed, since reading the clock around every step would slow tiny images down.
TIMED_EVERY = 8

#: How a sample's steps ended, and at which step. For RAISED, `first` and `second` are numba's status and exception.
#: For REPORTED, they are the code and the value that the step gave to `context.fail`.
OUTCOME = np.dtype([("kind", "i8"), ("step", "i8"), ("first", "i8"), ("second", "i8")])
DONE, DAMAGED, RAISED, REPORTED = range(4)


@inline
def job_at(address: int) -> Job:
    return span_at(address, 1, JOB)[0]


@inline
def outcome_of(job: Job, sample: int) -> Any:
    return span_at(job.outcomes, job.count, OUTCOME)[sample]
