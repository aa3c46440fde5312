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
from ...dataset_format.layout import (
    ALIGNMENT,
    KEY_FIELD,
    PARTS_FIELD,
    ROW_PREFIX,
    VALUE_CHECKED_BYTES,
    VALUE_HEADER_SIZE,
)
from ...dataset_format.read.storage import BYTES_PER_FLAG_BYTE, SEGMENT
from ...pipeline.clips import reads_ranges
from ...pipeline.jit.checksum import crc32
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.memory import DATA, DATA_SIZE, PART_FLAGS, ROW, STATE_COLUMNS
from ...pipeline.operation import Operation
from ...pipeline.parts import has_parts
from ...pipeline.simd.access import load_word, prefetch
from ...pipeline.simd.loops import keep_rolled
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, span_at
from .job import COPY, JOB, LAYOUT, Job, job_at

# This covers a tiny image, or the start of a larger value, after which the CPU's own prefetcher takes over.
_PREFETCH_BYTES = 4096
# What `verify` checks of a field's values: nothing, all, or all but those in parts, which the decoders check.
_UNUSED, _WHOLE, _EXCEPT_PARTS = range(3)
#: The field's records are used, but its decoders read and check its values themselves. `verify` is given _UNUSED.
IN_RANGES = 3


def field_checks(num_fields: int, decoders: Iterable[tuple[int, Operation]]) -> Array:
    """How each field is to be checked, from the field number and the decoder of each output."""
    checks = np.full(num_fields, _UNUSED, np.uint8)
    for number, decoder in decoders:
        if reads_ranges(decoder, decoder._source):
            checks[number] = checks[number] or IN_RANGES
        else:
            checks[number] = _EXCEPT_PARTS if decoder._checks_parts and checks[number] != _WHOLE else _WHOLE
    return checks


@inline
def state_of(job: Job, entry: int) -> Span:
    """An entry's storage state. A sample's first entry has the sample's own number."""
    start = entry * STATE_COLUMNS
    return span_at(job.storage_state, start + STATE_COLUMNS, np.int64)[start : start + STATE_COLUMNS]


@inline
def _element(address: int, number: int, dtype: Any) -> Any:
    return span_at(address, number + 1, dtype)[number]


@inline
def _segment_of(job: Job, entry: int) -> Any:
    return _element(job.segments, _element(job.segment_of, entry, np.int64), SEGMENT)


@inline
def _layout_of(job: Job, entry: int) -> Any:
    return _element(job.layouts, _element(job.origin_of, entry, np.int64) if job.origin_of else 0, LAYOUT)


@inline
def _number_in(segment: Any, job: Job, entry: int) -> int:
    return int(_element(job.stored_indices, entry, np.int64) - segment.first_index)


@inline
def prefetch_row(job: Job, entry: int) -> None:
    segment, row_size = _segment_of(job, entry), _layout_of(job, entry).row_size
    number = _number_in(segment, job, entry)
    prefetch(segment.rows + number * row_size)
    prefetch(segment.rows + (number + 1) * row_size - 1)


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
    """Check the sample's rows and fill its storage states. False means damage."""
    for lane in range(job.num_lanes):
        entry = lane * job.count + sample
        if not _locate_entry(job, entry):
            return False
        if job.rows:
            state, row = state_of(job, entry), job.rows + sample * job.row_size
            _copy_records(_layout_of(job, entry), state[ROW], row)
            state[ROW] = row
    return True


@inline
def _copy_records(layout: Any, stored_row: int, row: int) -> None:
    """Decoders find their own records, and those of the images that they follow, at fixed offsets in one row."""
    for number in range(layout.num_copies):
        own = _element(layout.copies, number, COPY)
        stored = span_at(stored_row + own.source, own.size // 8, np.int64)
        words = span_at(row + own.target, max(len(stored), 1), np.int64)
        words[0] = own.constant
        for word in range(len(stored)):
            keep_rolled()
            words[word] = stored[word]
        if 0 <= words[0] < own.num_labels:
            words[0] = _element(own.labels, words[0], np.int64)


@inline
def _locate_entry(job: Job, entry: int) -> bool:
    segment, row_size = _segment_of(job, entry), _layout_of(job, entry).row_size
    number = _number_in(segment, job, entry)
    if not 0 <= number < segment.count:
        return False
    address = segment.rows + number * row_size
    row = span_at(address, 1, ROW_PREFIX)[0]
    if crc32(span_at(address, row_size, np.uint8)[4:], segment.first_position + number) != row["checksum"]:
        return False
    offset, size = i64(row["offset"]), i64(row["size"])
    if size < 0 or (offset | size) % ALIGNMENT or (size and not segment.start <= offset <= segment.stop - size):
        return False
    state = state_of(job, entry)
    state[DATA], state[DATA_SIZE], state[ROW] = segment.data + offset - segment.start, size, address
    state[PART_FLAGS] = (
        segment.part_flags + (offset - segment.start) // BYTES_PER_FLAG_BYTE if segment.part_flags else 0
    )
    return True


@routine
def verify(job: Job, sample: int) -> bool:
    """Check the values of a located sample, and that those of its entries which have keys agree on them."""
    key = 0
    for lane in range(job.num_lanes):
        entry = lane * job.count + sample
        if not _verify_entry(job, entry):
            return False
        own = _key_checksum(job, entry) if job.compares_keys else 0
        if own != 0:
            if key != 0 and own != key:
                return False
            key = own
    return True


@inline
def _key_checksum(job: Job, entry: int) -> int:
    """The second half of the header of an entry's key, which holds its checksum. It is 0 if no key is in memory."""
    state, offset = state_of(job, entry), 0
    data = span_at(state[DATA], state[DATA_SIZE] if _segment_of(job, entry).verified else 0, np.uint8)
    while offset < len(data):
        size = i64(load_word(data, offset))
        if not 0 <= size < len(data):
            break
        if i64(cast(data[offset:], np.uint32)[2]) == KEY_FIELD:
            return i64(load_word(data, offset + 8))
        offset += VALUE_HEADER_SIZE + size + -size % ALIGNMENT
    return 0


@inline
def _verify_entry(job: Job, entry: int) -> bool:
    """Check an entry's values, the first time that they are read from their segment."""
    segment, layout = _segment_of(job, entry), _layout_of(job, entry)
    number = _number_in(segment, job, entry)
    verified, bit = span_at(segment.verified + (number >> 3), 1, np.uint8), 1 << (number & 7)
    if segment.verified == 0 or verified[0] & bit:
        return True
    state = state_of(job, entry)
    data, wanted = (
        span_at(state[DATA], state[DATA_SIZE], np.uint8),
        span_at(layout.wanted_fields, layout.num_fields, np.uint8),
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
    if headers_checksum != span_at(segment.rows + number * layout.row_size, 1, ROW_PREFIX)[0]["headers_checksum"]:
        return False
    verified[0] |= bit  # A race can lose another sample's bit, but that sample is then only checked again.
    return True


def check_segments(segments: Array, description: Description, fields: Collection[int] | None = None) -> bool:
    """Whether these fields (by default, all) are intact in every sample. Intact samples get marked as verified."""
    counts = segments["count"]
    indices = np.concatenate([np.arange(first, first + count) for first, count in segments[["first_index", "count"]]])
    checks = np.array([fields is None or n in fields for n in range(len(description.fields))], np.uint8)
    arrays = {
        "stored_indices": indices.astype(np.int64, copy=False),
        "segments": segments,
        "segment_of": np.repeat(np.arange(len(segments), dtype=np.int64), counts),
        "storage_state": np.zeros((len(indices), STATE_COLUMNS), np.int64),
        "layouts": np.array([(description.row_type.itemsize, array_address(checks), len(checks), 0, 0)], LAYOUT),
    }
    job = np.zeros(1, JOB)
    for name, array in arrays.items():
        job[name] = array_address(array)
    job["count"], job["num_lanes"] = len(indices), 1
    if count_intact(array_address(job)) < len(indices):
        return False
    segments["part_flags"] = 0
    return True


@kernel
def count_intact(job_address: int) -> int:
    """Locate and verify a job's samples up to the first that is damaged, and return how many came before it."""
    job = job_at(job_address)
    for sample in range(job.count):
        if not (locate(job, sample) and verify(job, sample)):
            return sample
    return int(job.count)
