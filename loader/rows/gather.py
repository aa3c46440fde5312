"""Copying documents into rows. The rows are laid out as a file's samples are, so that any decoder can read them.

Most of the time goes into waiting for memory. So one kernel verifies a row's documents and then copies them, while they
are still in the CPU's cache.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import CACHE_LINE, Array
from ...dataset_format.layout import (
    ALIGNMENT,
    POINTER_OFFSET_BITS,
    POINTER_TAG,
    ROW_PREFIX,
    VALUE_CHECKED_BYTES,
    VALUE_HEADER_SIZE,
    align,
)
from ...dataset_format.read.storage import SEGMENT
from ...fields.array.sequence_decoders import fill
from ...pipeline.jit.checksum import crc32
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.memory import DATA, DATA_SIZE, ROW, value_span
from ...pipeline.simd.access import prefetch
from ...pipeline.simd.span import Span, address_of, cast, clear, copy, span_at, span_of
from ..workers.job import Job, job_at
from ..workers.verify import locate, prefetch_row, state_of, verify
from .row_map import RESTS, RowContents

#: The type of positions and offsets. Attention kernels take offsets as int32.
COUNT = np.dtype(np.int32)
FIRST_POINTER = POINTER_TAG << POINTER_OFFSET_BITS
_COUNT_SIZE, _PREFIX_WORDS = COUNT.itemsize, ROW_PREFIX.itemsize // 8
# Index rows are prefetched this many documents ahead, which is about two rows of web pages.
_INDEX_ROWS_AHEAD = 8
# After this many bytes of a document, the CPU's own prefetcher does as well.
_PREFETCHED_BYTES = 512
# Users see this cause only if checking the document again in Python, for a better one, finds nothing.
_CHANGED = "it changed while it was read"


class RowForm(NamedTuple):
    """What a row consists of. Its values are its tokens, then its positions, then its offsets."""

    length: int
    #: The bytes of one token. `separator` is empty if there is none.
    separator: Array
    padding: Array
    has_positions: bool
    has_offsets: bool

    @property
    def fixed_sizes(self) -> list[int]:
        """The bytes of each value whose size is the same in all rows."""
        return [self.length * len(self.padding), *[self.length * _COUNT_SIZE] * self.has_positions]


class GatheredRows(NamedTuple):
    segments: Array  # One for each row.
    index_rows: Array
    data: Array


class Documents(NamedTuple):
    """Where the documents of a `RowContents` are in memory, and where their tokens are within them."""

    #: The storage state of each (`pipeline/memory.py`).
    states: Array
    #: The address of a job with which to fill in the states and verify the documents, or 0 if that has been done.
    job_address: int
    #: The field's offset in an index row, its `element_size`, and whether it has a free axis.
    field: tuple[int, int, bool]


def gather_rows(
    form: RowForm, rows: Array, contents: RowContents, documents: Documents, row_size: int, with_checksums: bool
) -> GatheredRows:
    """Without `with_checksums` the values get none, and the segments say that there is nothing to verify.

    The `sample` of a `CorruptDatasetError` is the document at fault.
    """
    spans, in_hand = np.empty((len(contents.indices), 2), np.int64), np.empty(1, np.int64)
    # A row has an offset for each document, one for its start and one for its padding.
    offsets_size = _COUNT_SIZE * len(spans) + len(rows) * (VALUE_HEADER_SIZE + 2 * _COUNT_SIZE + ALIGNMENT)
    size = len(rows) * sum(VALUE_HEADER_SIZE + align(size) for size in form.fixed_sizes) + offsets_size
    made = GatheredRows(
        np.empty(len(rows), SEGMENT), np.empty((len(rows), row_size), np.uint8), np.empty(size, np.uint8)
    )
    flags = form.has_positions, form.has_offsets, with_checksums
    sources = rows, contents.bounds, contents.starts, *documents, spans, in_hand
    try:
        _gather(*sources, form.length, form.separator, form.padding, flags, *made)
    except CorruptDatasetError as error:
        raise CorruptDatasetError(error.cause, sample=int(contents.indices[in_hand[0]])) from None
    return made


@kernel
def _gather(
    rows: Array,
    bounds: Array,
    starts: Array,
    states: Array,
    job_address: int,
    field: tuple[int, int, bool],
    spans: Array,
    in_hand: Array,
    length: int,
    separator: Array,
    padding: Array,
    flags: tuple[bool, bool, bool],
    segments: Array,
    index_rows: Array,
    data: Array,
) -> None:
    """`spans` gets the address and the size of each document's tokens, and `in_hand` the number of the latest."""
    has_positions, has_offsets, with_checksums = flags
    memory, row_size, at = span_of(data), index_rows.shape[1], 0
    located = 0
    for row in range(len(rows)):
        if job_address:
            located = _locate(job_at(job_address), located, bounds[min(row + 2, len(rows))], span_of(in_hand))
        for document in range(bounds[row], bounds[row + 1]):
            in_hand[0] = document
            if job_address and not verify(job_at(job_address), document):
                raise CorruptDatasetError(_CHANGED)
            value = _tokens_of(states[document : document + 1], field)
            spans[document, 0], spans[document, 1] = address_of(value), len(value)

        sample, own_spans = memory[at:], span_of(spans)[2 * bounds[row] : 2 * bounds[row + 1]]
        tokens = sample[VALUE_HEADER_SIZE : VALUE_HEADER_SIZE + length * len(padding)]
        positions_at = _stored_size(len(tokens))
        positions = _counts_at(sample, positions_at, length * has_positions)
        offsets_at = positions_at + _stored_size(length * _COUNT_SIZE) * has_positions
        offsets = _counts_at(sample, offsets_at, len(own_spans) // 2 + 2)
        count = _fill_row(own_spans, starts[row], span_of(separator), span_of(padding), tokens, positions, offsets)

        index_row = span_of(index_rows)[row * row_size : (row + 1) * row_size]
        records, size = cast(index_row, np.int64)[_PREFIX_WORDS:], offsets_at
        records[0], headers = FIRST_POINTER, _seal(sample, len(tokens), 0, 0, with_checksums)
        if has_positions:
            records[1] = FIRST_POINTER + positions_at
            headers = _seal(sample[positions_at:], length * _COUNT_SIZE, 1, headers, with_checksums)
        if has_offsets:
            number = 1 + has_positions
            records[number], records[number + 1] = FIRST_POINTER + offsets_at, count
            headers = _seal(sample[offsets_at:], count * _COUNT_SIZE, number, headers, with_checksums)
            size += _stored_size(count * _COUNT_SIZE)
        prefix = span_at(address_of(index_row), 1, ROW_PREFIX)[0]
        prefix["headers_checksum"], prefix["offset"], prefix["size"] = headers, 0, size
        prefix["checksum"] = crc32(index_row[4:], 0)

        segment = span_of(segments)[row]
        segment.first_index, segment.first_position, segment.count = rows[row], 0, 1
        segment.rows, segment.data, segment.start, segment.stop = address_of(index_row), address_of(sample), 0, size
        segment.verified = segment.part_flags = 0
        at += size


@inline
def _locate(job: Job, first: int, stop: int, in_hand: Span) -> int:
    """Fill in the states of these documents, and return `stop`. They are of the next row, so they are prefetched."""
    for document in range(first, stop):
        in_hand[0] = document
        prefetch_row(job, min(document + _INDEX_ROWS_AHEAD, job.count - 1))
        if not locate(job, document):
            raise CorruptDatasetError(_CHANGED)
        state = state_of(job, document)
        for offset in range(0, min(state[DATA_SIZE], _PREFETCHED_BYTES), CACHE_LINE):
            prefetch(state[DATA] + offset)
    return stop


@inline
def _tokens_of(state: Array, field: tuple[int, int, bool]) -> Span:
    record_offset, step_size, is_ragged = field
    record = span_at(state[0, ROW] + record_offset, 1 + is_ragged, np.int64)
    value = value_span(record[0], state)
    if len(value) % step_size or len(value) // step_size != (record[1] if is_ragged else 1):
        raise CorruptDatasetError("the value's size does not fit the field's shape")
    return value


@routine
def _fill_row(
    spans: Span, first_start: int, separator: Span, padding: Span, tokens: Span, positions: Span, offsets: Span
) -> int:
    """Fill a row's values from its documents, and return the number of its offsets. `positions` may be empty."""
    width = len(padding)
    length, filled, count = len(tokens) // width, 0, 1
    offsets[0] = 0
    for number in range(len(spans) // 2):
        document = span_at(spans[2 * number], spans[2 * number + 1], np.uint8)
        size = (len(document) + len(separator)) // width
        start = size // length * length if first_start == RESTS else first_start if number == 0 else 0
        taken = min(size - start, length - filled)
        if taken <= 0:
            continue
        piece = document[start * width : min((start + taken) * width, len(document))]
        copy(piece, tokens[filled * width :])
        if len(piece) < taken * width:
            copy(separator, tokens[(filled + taken - 1) * width :])
        for step in range(taken if len(positions) else 0):
            positions[filled + step] = step
        filled += taken
        offsets[count], count = filled, count + 1
    if filled < length:
        fill(tokens[filled * width :], padding)
        clear(positions[min(filled, len(positions)) :])
        offsets[count], count = length, count + 1
    return count


@routine
def _seal(value: Span, size: int, field_number: int, headers_checksum: int, with_checksum: bool) -> int:
    """Give a value its header and its padding. Returns the checksum of the headers, with this one added."""
    header, words = value[:VALUE_HEADER_SIZE], cast(value, np.uint32)
    cast(header, np.int64)[0], words[2], words[3] = size, field_number, 0
    clear(value[VALUE_HEADER_SIZE + size : _stored_size(size)])
    if not with_checksum:
        return 0
    words[3] = crc32(value[VALUE_HEADER_SIZE : VALUE_HEADER_SIZE + size], crc32(header[:VALUE_CHECKED_BYTES], 0))
    return crc32(header, headers_checksum)


@inline
def _stored_size(size: int) -> int:
    return VALUE_HEADER_SIZE + size + -size % ALIGNMENT


@inline
def _counts_at(sample: Span, at: int, count: int) -> Span:
    start = at + VALUE_HEADER_SIZE
    return cast(sample[start : start + count * _COUNT_SIZE], np.int32)
