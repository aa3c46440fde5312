"""`BytesDecoder`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..dataset_format.errors import CorruptDatasetError
from ..dataset_format.layout import Array
from ..pipeline.kernels import kernel
from ..pipeline.memory import value_span
from ..pipeline.simd.scalars import i64
from ..pipeline.simd.span import clear, copy, span_of
from ..pipeline.state import Allocation, AllocationQuery, State
from .builtin_decoder import BuiltinDecoder
from .bytes_field import BytesField


class BytesDecoder(BuiltinDecoder):
    """Decodes a `BytesField` to uint8 rows, padded with zeros to the dataset's longest value.

    `PaddedDecoder` pads only to the batch's longest. For the true lengths, add an output:
    `"lengths": PipelineSpec("data", LengthDecoder())`.
    """

    _field_types = (BytesField,)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape, dtype = (self._entry.range_of("size").high,), np.dtype(np.uint8)
        self._check_size(shape[0], self._entry.size_range.high)
        return replace(previous_state, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)

    def generate_code(self) -> Callable[..., Any]:
        return decode_bytes


@kernel
def decode_bytes(indices: Array, dst: Array, metadata: Array, storage_state: Array) -> Array:
    for sample in range(len(indices)):
        record, row = metadata[indices[sample]], span_of(dst[sample])
        data = value_span(record["ptr"], storage_state)
        if len(data) != i64(record["size"]) or len(data) > len(row):
            raise CorruptDatasetError("the value's size does not fit its record or the file's description")
        copy(data, row)
        clear(row[len(data) :])
    return dst
