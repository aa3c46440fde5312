"""What the decoders of values with a free first axis share. Bytes and text count as sequences of uint8."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..dataset_format.arguments import whole_number
from ..dataset_format.errors import CorruptDatasetError, PipelineError, UsageError
from ..dataset_format.layout import Array
from ..pipeline.interop import describe_type
from ..pipeline.kernels import inline
from ..pipeline.memory import ROW, value_span
from ..pipeline.simd.span import Span, copy, span_at
from .array_fields import NDArrayField
from .array_types import as_elements
from .base import Field
from .builtin_decoder import BuiltinDecoder
from .bytes_field import BytesField

_BYTES = NDArrayField(np.uint8, (None,))
_LONGEST = 1 << 62


class SequenceDecoder(BuiltinDecoder):
    _field_types = (NDArrayField, BytesField)

    def accept_field(self, field: Field) -> None:
        super().accept_field(field)
        self._array = field if isinstance(field, NDArrayField) else _BYTES
        if not self._array._is_ragged:
            raise PipelineError(
                f"it needs a free first axis, but the field has the fixed shape {self._array.shape}. Use NDArrayDecoder"
            )

    def _layout(self) -> dict[str, Any]:
        """The settings for `sequence_span`."""
        offset = self._source.storage.description.record_offset(self._source.number)
        return {"record_offset": offset, "row_size": self._array._row_size}

    def _padding(self, value: Any) -> Array:
        """The bytes of one element."""
        dtype = self._array.dtype
        if isinstance(value, int) and value == 0 and not isinstance(dtype, str):
            return np.zeros(dtype.itemsize, np.uint8)
        try:
            element = as_elements(value.item() if hasattr(value, "item") else value, dtype)
            return element.reshape(1).view(np.uint8)
        except (UsageError, ValueError, RuntimeError):
            raise PipelineError(
                f"pad_value must be one number that fits {describe_type(dtype)}, not {value!r}"
            ) from None


def length_limit(max_length: int | None) -> int:
    return _LONGEST if max_length is None else min(whole_number("max_length", max_length, 1), _LONGEST)


@inline
def sequence_span(storage_state: Array, sample: int, record_offset: int, row_size: int) -> Span:
    """One sample's bytes, if they are as many as its record says.

    Reading the record from the index row lets one kernel serve arrays, bytes and text, in slices and whole batches.
    """
    record = span_at(storage_state[sample, ROW] + record_offset, 2, np.int64)
    data = value_span(record[0], storage_state[sample : sample + 1])
    if len(data) % row_size or len(data) // row_size != record[1]:
        raise CorruptDatasetError("the value's size does not fit the length in its record")
    return data


@inline
def fill(target: Span, element: Span) -> None:
    """Repeat `element` over `target`, whose length is a multiple of it."""
    done = len(element)
    if done <= len(target):
        copy(element, target)
    while done < len(target):
        count = min(done, len(target) - done)
        copy(target[:count], target[done:])
        done += count
