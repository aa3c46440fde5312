"""`NDArrayField`, `TorchTensorField`, and the arrays with a meaning of their own: class numbers and offsets."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import POINTER_OFFSET_MASK
from ...dataset_format.write.encoder import Malloc
from ...pipeline.interop.dtypes import array_dtype, describe_type, is_tensor, to_array, to_tensor
from ...pipeline.operation import Operation
from ...pipeline.state import checked_layout
from ..base import BuiltinField, Read
from .elements import (
    MOST_CLASSES,
    as_elements,
    clear_padding,
    element_from_parameters,
    element_parameters,
    element_type,
    has_torch_type,
)

_FIXED_RECORD = np.dtype("<u8")
_FREE_RECORD = np.dtype([("ptr", "<u8"), ("length", "<u8")])
_MOST_AXES = 31  # NumPy 1 allows 32 axes, and a batch needs one of them.


class NDArrayField(BuiltinField):
    """An array of one dtype and shape. It takes arrays, tensors and lists; `Dataset` gives an array.

    Args:
        dtype: Any numeric, bool or structured NumPy dtype, in either byte order, or a torch dtype.
            NumPy has no bfloat16 or float8, so `Dataset` gives those as tensors.
        shape: One sample's shape. If it starts with None, the first axis may differ between samples.
        layout: For an image, the order of its three axes: "hwc" or "chw". Crops, flips and the like go by it.
    """

    type_name = "array"
    layout: str | None = None

    def __init__(self, dtype: Any, shape: Sequence[int | None] | int, *, layout: str | None = None) -> None:
        self.dtype, self.shape = element_type(dtype), _checked_shape(shape)
        if layout is not None:
            self.layout = checked_layout(layout)
            if len(self.shape) != 3:
                raise UsageError(f"layout is for images, with three axes, but the shape is {self.shape}. Leave it out")
        self._held = array_dtype(self.dtype)
        # A row is one element along the free axis or, if there is no free axis, the whole array.
        self._row_shape = tuple(extent for extent in self.shape if extent is not None)
        self._row_size = math.prod(self._row_shape) * self._held.itemsize
        if math.prod(extent or 1 for extent in self.shape) * self._held.itemsize > POINTER_OFFSET_MASK:
            raise UsageError(f"an array of shape {self.shape} is too large: a sample holds at most 1 TiB")
        if self._is_ragged and not self._row_size:
            raise UsageError(f"the axes after a free one cannot be empty; got the shape {self.shape}")

    @property
    def element_size(self) -> int:
        """The bytes of one sample or, with a free axis, of one step along it."""
        return self._row_size

    @property
    def _is_ragged(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def _has_tensor_form(self) -> bool:
        return has_torch_type(self.dtype)

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return _FREE_RECORD if self._is_ragged else _FIXED_RECORD

    def parameters(self) -> dict[str, Any]:
        layout = {"layout": self.layout} if self.layout in ("hwc", "chw") else {}
        return {**element_parameters(self.dtype), "shape": list(self.shape), **layout}

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any]) -> NDArrayField:
        if "num_classes" in parameters:
            field = MultiLabelField(parameters["num_classes"])
            if field.parameters() != parameters:
                raise ValueError("class numbers are int64 with one free axis")
            return field
        if parameters.get("offsets") is True:
            if RowOffsetsField().parameters() != parameters:
                raise ValueError("offsets are int32 with one free axis")
            return RowOffsetsField()
        return cls(element_from_parameters(parameters), parameters["shape"], layout=parameters.get("layout"))

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        array = self._as_array(value)
        if self._is_ragged and array.shape == (0,):  # An empty list has one axis, whatever the field's shape.
            array = array.reshape(0, *self._row_shape)
        if array.ndim != len(self.shape) or array.shape[self._is_ragged :] != self._row_shape:
            may_vary = not self._is_ragged and array.ndim == len(self.shape) and array.shape[1:] == self.shape[1:]
            advice = f"For lengths that vary, use {(None, *self.shape[1:])}" if may_vary else "Reshape it"
            raise UsageError(f"expected shape {self.shape}, but got {array.shape}. {advice}")
        pointer, buffer = malloc(array.nbytes)
        stored = buffer.view(self._held).reshape(array.shape)
        stored[...] = array
        clear_padding(stored)
        destination[0] = (pointer, len(array)) if self._is_ragged else pointer

    def _as_array(self, value: Any) -> Array:
        return as_elements(value, self.dtype)

    def decode(self, record: Any, read: Read) -> Any:
        array = self._view(record, read).copy()
        return to_tensor(array, self.dtype) if isinstance(self.dtype, str) else array

    def _view(self, record: Any, read: Read) -> Array:
        """The stored array, without copying it."""
        pointer, length = (record["ptr"], int(record["length"])) if self._is_ragged else (record, 1)
        data = read(pointer)
        if len(data) != length * self._row_size:
            raise CorruptDatasetError("the value's size does not fit the field's shape")
        return data.view(self._held).reshape((length, *self._row_shape) if self._is_ragged else self._row_shape)

    def get_decoder_class(self) -> type[Operation]:
        from .decoders import NDArrayDecoder
        from .sequence_decoders import PaddedDecoder

        return PaddedDecoder if self._is_ragged else NDArrayDecoder


class TorchTensorField(NDArrayField):
    """An `NDArrayField` whose values `Dataset` gives as tensors."""

    type_name = "tensor"

    def __init__(self, dtype: Any, shape: Sequence[int | None] | int, *, layout: str | None = None) -> None:
        super().__init__(dtype, shape, layout=layout)
        if not self._has_tensor_form:
            raise UsageError(f"torch has no counterpart of the dtype {describe_type(self.dtype)}. Use NDArrayField")

    def decode(self, record: Any, read: Read) -> Any:
        return to_tensor(super().decode(record, read), self.dtype)


class MultiLabelField(NDArrayField):
    """Any number of classes for each sample, given as a list or an array of class numbers.

    A batch is multi-hot: float32 of shape (B, num_classes), with 1 for each of a sample's classes and 0 elsewhere.
    `Dataset` gives the class numbers, as an int64 array.

    Args:
        num_classes: The number of classes. Their names go in `DatasetWriter(classes=...)`.
    """

    type_name = "array"

    def __init__(self, num_classes: int) -> None:
        self.num_classes = whole_number("num_classes", num_classes, 1, MOST_CLASSES)
        super().__init__(np.int64, (None,))

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "num_classes": self.num_classes}

    def _as_array(self, value: Any) -> Array:
        given: Any = sorted(value) if isinstance(value, set | frozenset) else value
        labels = np.atleast_1d(to_array(given.cpu() if is_tensor(given) else given))
        if labels.ndim != 1 or (labels.size and labels.dtype.kind not in "iu"):
            raise UsageError(
                f"expected a list of class numbers, but got {value!r:.60}. For a multi-hot row, use np.flatnonzero"
            )
        for label in labels[(labels < 0) | (labels >= self.num_classes)][:1]:
            raise UsageError(
                f"the label {label} is outside 0 to {self.num_classes - 1}. Renumber it, or raise num_classes"
            )
        if len(labels) == self.num_classes > 2 and labels.max() <= 1:
            raise UsageError(f"{labels.tolist()!r:.60} looks like a multi-hot row. Give np.flatnonzero(row)")
        return labels.astype(np.int64)

    def get_decoder_class(self) -> type[Operation]:
        from .sequence_decoders import MultiHotDecoder

        return MultiHotDecoder


class RowOffsetsField(NDArrayField):
    """The field "offsets" of a `TokenRows`: where a row's documents start and end, from 0 up to the row's length."""

    type_name = "array"

    def __init__(self) -> None:
        super().__init__(np.int32, (None,))

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "offsets": True}

    def get_decoder_class(self) -> type[Operation]:
        from .sequence_decoders import RowOffsetsDecoder

        return RowOffsetsDecoder


def _checked_shape(shape: Any) -> tuple[int | None, ...]:
    try:
        extents = (shape,) if isinstance(shape, numbers.Integral) else tuple(shape)
    except TypeError:
        raise UsageError(f"shape must be a tuple, such as (3, 4) or (None, 4); got {shape!r}") from None
    if len(extents) > _MOST_AXES:
        raise UsageError(f"an array has at most {_MOST_AXES} axes, not {len(extents)}")
    if None in extents[1:]:
        raise UsageError(f"only the first axis may be free, but the shape is {extents}. Move that axis to the front")
    return tuple(
        None if extent is None else whole_number("an axis of shape (None makes the first one free)", extent, 0)
        for extent in extents
    )
