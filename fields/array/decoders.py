"""`NDArrayDecoder` and `BytesDecoder`, which give every batch the same shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, PipelineError
from ...dataset_format.common.memory import Array
from ...pipeline.jit.kernels import kernel
from ...pipeline.memory import value_span
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import cast, clear, copy, span_of
from ...pipeline.state import Allocation, AllocationQuery, State, checked_layout
from ..builtin_decoder import BuiltinDecoder


class NDArrayDecoder(BuiltinDecoder, builtin="NDArrayDecoder"):
    """Decodes an `NDArrayField` or a `TorchTensorField` of fixed shape.

    Args:
        layout: For an image, the order of its three axes: "hwc" or "chw". By default the field's. If neither
            states it, it is taken to be "hwc", unless the shape makes that implausible.
    """

    _field_types = ("array",)
    _sees_bytes = True
    layout: str | None = None

    def __init__(self, *, layout: str | None = None) -> None:
        self.layout = checked_layout(layout)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        field = self.field
        if field._is_ragged:
            raise PipelineError(
                f"it needs a fixed shape, but the field has {field.shape}. "
                "Use PaddedDecoder, PackedDecoder or RandomWindowDecoder"
            )
        if len(self._source.storage):
            self._check_size(field._row_size, self._entry.size_range.high)
        layout = self.layout or field.layout or previous_state.layout
        state = replace(previous_state, shape=field.shape, dtype=field.dtype, layout=layout)
        return state, AllocationQuery(field.shape, field.dtype)

    def generate_code(self) -> Callable[..., Any]:
        return decode_arrays


@kernel
def decode_arrays(indices: Array, dst: Array, metadata: Array, storage_state: Array) -> Array:
    target = cast(span_of(dst), np.uint8)
    size = len(target) // max(len(dst), 1)
    for sample in range(len(indices)):
        data = value_span(metadata[indices[sample]], storage_state)
        if len(data) != size:
            raise CorruptDatasetError("the value's size does not fit the field's shape")
        copy(data, target[sample * size :])
    return dst


class BytesDecoder(BuiltinDecoder, builtin="BytesDecoder"):
    """Decodes a `BytesField` to uint8 rows, padded with zeros to the dataset's longest value.

    `PaddedDecoder` pads only to the batch's longest. For the true lengths, add an output:
    `"lengths": PipelineSpec("data", LengthDecoder())`.
    """

    _field_types = ("bytes",)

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
