"""The `metadata` argument of a decoder that sees a whole batch."""

from __future__ import annotations

import numpy as np

from ..dataset_format.layout import ALIGNMENT, POINTER_OFFSET_BITS, POINTER_OFFSET_MASK, POINTER_TAG, Array
from ..pipeline.kernels import brief_kernel
from ..pipeline.memory import DATA_SIZE, ROW
from ..pipeline.operation import Source
from ..pipeline.simd.span import copy, span_at, span_of
from .batch import Batch
from .buffers import reserve


def batch_records(source: Source, batch: Batch) -> Array:
    """An array as long as the dataset that holds the batch's records, with pointers that name their sample.

    The rest of it is never touched, so it takes address space and no memory.
    """
    record_type, count = source.entry.record_type, len(source.storage)
    gathered = np.empty((len(batch), record_type.itemsize), np.uint8)
    _gather(batch.storage_state, source.storage.description.record_offset(source.number), gathered)
    _retag(np.ndarray(len(batch), record_type, gathered.data), batch.storage_state[:, DATA_SIZE])
    memory = reserve(count * record_type.itemsize)
    memory.reshape(count, record_type.itemsize)[batch.indices] = gathered
    return np.ndarray(count, record_type, memory.data)


@brief_kernel
def _gather(storage_state: Array, offset: int, records: Array) -> None:
    for sample in range(len(records)):
        copy(span_at(storage_state[sample, ROW] + offset, records.shape[1], np.uint8), span_of(records[sample]))


def _retag(records: Array, sample_sizes: Array) -> None:
    """A pointer is an eight-byte integer with the tag and an aligned offset within its sample.

    Fewer than one in 2**44 other numbers look like that, for samples under 16 MB.
    """
    for name in records.dtype.names or ():
        _retag(records[name], sample_sizes)
    if records.dtype.kind in "iu" and records.dtype.itemsize == 8:
        words = np.moveaxis(records.view(np.int64), 0, -1)
        offsets = words & POINTER_OFFSET_MASK
        is_pointer = (
            (words >> POINTER_OFFSET_BITS == POINTER_TAG) & (offsets < sample_sizes) & (offsets % ALIGNMENT == 0)
        )
        np.copyto(words, np.arange(1, len(sample_sizes) + 1) << POINTER_OFFSET_BITS | offsets, where=is_pointer)
