"""Finding a batch's samples in memory and verifying their checksums, in compiled code.

The workers do this before a sample's first step. The remote storage does it through `check_segments` as soon as samples
arrive, while a damaged one can still be fetched again. `StoredSample` makes the same checks in Python.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array, array_address
from ...dataset_format.description import Description
from ...dataset_format.layout import ALIGNMENT, PARTS_FIELD, ROW_PREFIX, VALUE_CHECKED_BYTES, VALUE_HEADER_SIZE
from ...dataset_format.read.storage import BYTES_PER_FLAG_BYTE, SEGMENT
from ...pipeline.jit.checksum import crc32
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.memory import DATA, DATA_SIZE, PART_FLAGS, ROW, STATE_COLUMNS
from ...pipeline.operation import Operation
from ...pipeline.parts import has_parts
from ...pipeline.simd.access import load_word, prefetch
from ...pipeline.simd.loops import keep_rolled
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, span_at
from .job import JOB, Job, job_at

# This covers a tiny image, or the start of a larger value, after which the CPU's own prefetcher takes over.
_PREFETCH_BYTES = 4096
# What `verify` checks of a field's values: nothing, all, or all but those in parts, which the decoders check.
_UNUSED, _WHOLE, _EXCEPT_PARTS = range(3)


def field_checks(num_fields: int, decoders: Iterable[tuple[int, Operation]]) -> Array:
    """A job's `wanted_fields`, from the field number and the decoder of each output."""
    checks = np.full(num_fields, _UNUSED, np.uint8)
    for number, decoder in decoders:
        checks[number] = _EXCEPT_PARTS if decoder._checks_parts and checks[number] != _WHOLE else _WHOLE
    return checks


@inline
def state_of(job: Job, sample: int) -> Span:
    start = sample * STATE_COLUMNS
    return span_at(job.storage_state, job.count * STATE_COLUMNS, np.int64)[start : start + STATE_COLUMNS]


@inline
def _segment_of(job: Job, sample: int) -> Any:
    number = span_at(job.segment_of, job.count, np.int64)[sample]
    return span_at(job.segments, number + 1, SEGMENT)[number]


@inline
def _number_in(segment: Any, job: Job, sample: int) -> int:
    return int(span_at(job.indices, job.count, np.int64)[sample] - segment.first_index)


@inline
def prefetch_row(job: Job, sample: int) -> None:
    segment = _segment_of(job, sample)
    number = _number_in(segment, job, sample)
    prefetch(segment.rows + number * job.row_size)
    prefetch(segment.rows + (number + 1) * job.row_size - 1)


@inline
def prefetch_values(job: Job, sample: int, part: int, parts: int) -> None:
    """Prefetch one of several parts of a located sample's values. The CPU would drop most of one long run."""
    state = state_of(job, sample)
    size = (min(state[DATA_SIZE], _PREFETCH_BYTES) // parts | 63) + 1
    for offset in range(part * size, (part + 1) * size, 64):
        keep_rolled()
        prefetch(state[DATA] + offset)


@routine
def locate(job: Job, sample: int) -> bool:
    """Check the sample's row and fill its storage state. False means damage."""
    segment = _segment_of(job, sample)
    number = _number_in(segment, job, sample)
    if not 0 <= number < segment.count:
        return False
    address = segment.rows + number * job.row_size
    row = span_at(address, 1, ROW_PREFIX)[0]
    if crc32(span_at(address, job.row_size, np.uint8)[4:], segment.first_position + number) != row["checksum"]:
        return False
    offset, size = i64(row["offset"]), i64(row["size"])
    if size < 0 or (offset | size) % ALIGNMENT or (size and not segment.start <= offset <= segment.stop - size):
        return False
    state = state_of(job, sample)
    state[DATA], state[DATA_SIZE], state[ROW] = segment.data + offset - segment.start, size, address
    state[PART_FLAGS] = (
        segment.part_flags + (offset - segment.start) // BYTES_PER_FLAG_BYTE if segment.part_flags else 0
    )
    return True


@routine
def verify(job: Job, sample: int) -> bool:
    """Check the sample's values, the first time that they are read from their segment."""
    segment = _segment_of(job, sample)
    number = _number_in(segment, job, sample)
    verified, bit = span_at(segment.verified + (number >> 3), 1, np.uint8), 1 << (number & 7)
    if segment.verified == 0 or verified[0] & bit:
        return True
    state = state_of(job, sample)
    data, wanted = (
        span_at(state[DATA], state[DATA_SIZE], np.uint8),
        span_at(job.wanted_fields, job.num_fields, np.uint8),
    )
    offset = headers_checksum = 0
    is_checked = False
    while offset < len(data):  # Both are multiples of 16, so a whole header lies at `offset`.
        start, size = offset + VALUE_HEADER_SIZE, i64(load_word(data, offset))
        if not 0 <= size <= len(data) - start:
            return False
        header = data[offset:start]
        field_number, checksum = cast(header, np.uint32)[2], cast(header, np.uint32)[3]
        headers_checksum = crc32(header, headers_checksum)
        offset = start + size + -size % ALIGNMENT
        if field_number != PARTS_FIELD:  # Part checksums are treated like the value before them.
            check = wanted[field_number] if field_number < len(wanted) else _UNUSED
            is_left_to_decoders = check == _EXCEPT_PARTS and segment.part_flags != 0 and has_parts(data, offset)
            is_checked = check != _UNUSED and not is_left_to_decoders
        if is_checked and crc32(data[start : start + size], crc32(header[:VALUE_CHECKED_BYTES], 0)) != checksum:
            return False
    if headers_checksum != span_at(state[ROW], 1, ROW_PREFIX)[0]["headers_checksum"]:
        return False
    verified[0] |= bit  # A race can lose another sample's bit, but that sample is then only checked again.
    return True


def check_segments(segments: Array, description: Description, fields: Collection[int] | None = None) -> bool:
    """Whether these fields (by default, all) are intact in every sample. Intact samples get marked as verified."""
    counts = segments["count"]
    indices = np.concatenate([np.arange(first, first + count) for first, count in segments[["first_index", "count"]]])
    arrays = {
        "indices": indices.astype(np.int64, copy=False),
        "segments": segments,
        "segment_of": np.repeat(np.arange(len(segments), dtype=np.int64), counts),
        "storage_state": np.zeros((len(indices), STATE_COLUMNS), np.int64),
        "wanted_fields": np.array([fields is None or n in fields for n in range(len(description.fields))], np.uint8),
    }
    job = np.zeros(1, JOB)
    for name, array in arrays.items():
        job[name] = array_address(array)
    job["count"], job["row_size"] = len(indices), description.row_type.itemsize
    job["num_fields"] = len(description.fields)
    if not _all_intact(array_address(job)):
        return False
    segments["part_flags"] = 0
    return True


@kernel
def _all_intact(job_address: int) -> bool:
    job = job_at(job_address)
    for sample in range(job.count):  # noqa: SIM110 - numba has no generator expressions.
        if not (locate(job, sample) and verify(job, sample)):
            return False
    return True
