"""Decoders that, like FFCV's, take any field whose records suit them. Users' fields borrow them."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ..fields import array_decoders, bytes_decoders
from ..fields.array_fields import NDArrayField
from ..fields.base import Field
from ..fields.scalar_decoders import ScalarDecoder
from ..fields.scalar_fields import ScalarField
from ..pipeline.state import Allocation, AllocationQuery, State

__all__ = ["BasicDecoder", "BytesDecoder", "FloatDecoder", "IntDecoder", "NDArrayDecoder"]


class BasicDecoder(ScalarDecoder):
    """Decodes a field whose record is one number, to shape (B, 1). A subclass sets `dtype`."""

    dtype: ClassVar[Any]
    _field_types = (ScalarField,)

    def accept_field(self, field: Field) -> None:
        if np.dtype(field.metadata_type).kind in "biufc" and not isinstance(field, NDArrayField):
            self.field = field
        else:
            super().accept_field(field)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        dtype = np.dtype(self.dtype)
        return replace(previous_state, shape=(1,), dtype=dtype), AllocationQuery((1,), dtype)


class IntDecoder(BasicDecoder):
    """Decodes to int64 of shape (B, 1)."""

    dtype = np.dtype(np.int64)


class FloatDecoder(BasicDecoder):
    """Decodes to float64 of shape (B, 1)."""

    dtype = np.dtype(np.float64)


class BytesDecoder(bytes_decoders.BytesDecoder):
    """Decodes a field whose record has `ptr` and `size`, to rows padded with zeros."""

    def accept_field(self, field: Field) -> None:
        if {"ptr", "size"} <= set(np.dtype(field.metadata_type).names or ()):
            self.field = field
        else:
            super().accept_field(field)


class NDArrayDecoder(array_decoders.NDArrayDecoder):
    """Decodes a field that has `dtype` and `shape`, and whose record is a pointer."""

    def accept_field(self, field: Any) -> None:
        if np.dtype(field.metadata_type) == np.uint64 and hasattr(field, "dtype") and hasattr(field, "shape"):
            self.field = field
        else:
            super().accept_field(field)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if isinstance(self.field, NDArrayField):
            return super().declare_state_and_memory(previous_state)
        stand_in = copy.copy(self)
        stand_in.field = NDArrayField(self.field.dtype, self.field.shape)
        declared = array_decoders.NDArrayDecoder.declare_state_and_memory(stand_in, previous_state)
        self._sees_bytes = stand_in._sees_bytes
        return declared
