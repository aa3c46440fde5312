"""`NDArrayField` and `TorchTensorField`.

The element types of array fields, and checking a user's values against them.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import CorruptDatasetError, StokerError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.description import type_from_json, type_to_json
from ...dataset_format.layout import POINTER_OFFSET_MASK
from ...dataset_format.write.encoder import Malloc
from ...pipeline.interop.dtypes import (
    BIT_TYPES,
    array_dtype,
    describe_type,
    dtype_name,
    is_same_type,
    is_tensor,
    to_array,
    to_tensor,
)
from ..base import BuiltinField, Read

if TYPE_CHECKING:
    from ...pipeline.operation import Operation

_PORTABLE = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
    *BIT_TYPES,
}
_LONG = {np.dtype(kind).name for kind in (np.longdouble, np.clongdouble)} - _PORTABLE
_LONG_MANTISSA = int(np.finfo(np.longdouble).nmant)
_X87_MANTISSA, _X87_BYTES = 63, 10


def element_type(dtype: Any) -> Any:
    """A little-endian NumPy dtype, or the name of a type that NumPy lacks."""
    if dtype is None:
        raise UsageError("dtype must be given, such as np.float32 or torch.bfloat16")
    name = dtype_name(dtype)
    if name in BIT_TYPES:
        return name
    element = array_dtype(dtype).newbyteorder("<")
    if element.hasobject or not element.itemsize or not (element.names or name in _PORTABLE | _LONG):
        raise UsageError(f"an array holds numbers or bools, not {element}. Use TextField, BytesField or JSONField")
    return element if element.names else np.dtype(element.str).newbyteorder("=")


def has_torch_type(element: Any) -> bool:
    return dtype_name(element) in _PORTABLE


def element_parameters(element: Any) -> dict[str, Any]:
    if array_dtype(element).names:
        return {"dtype": type_to_json(element)}
    name = dtype_name(element)
    # One name, "float128", stands for different numbers on x86 and on Arm.
    return {"dtype": name, "mantissa_bits": _LONG_MANTISSA} if name in _LONG else {"dtype": name}


def element_from_parameters(parameters: dict[str, Any]) -> Any:
    stored = parameters["dtype"]
    if parameters.get("mantissa_bits", _LONG_MANTISSA) != _LONG_MANTISSA:
        raise StokerError(
            f"the file holds {stored!r} with {parameters['mantissa_bits']!r} bits of mantissa, but this machine's "
            f"long double has {_LONG_MANTISSA}. Write it again as float64"
        )
    if isinstance(stored, dict):
        return type_from_json(stored)
    if stored not in _PORTABLE | _LONG:
        raise ValueError(f"{stored!r} is not an element type")
    return stored


def as_elements(value: Any, element: Any) -> Array:
    """`value` as an array of the type that holds `element`, in either byte order. No number is changed silently."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise UsageError("a masked array would lose its mask. Use value.filled(...), or store the mask as a field")
    if not hasattr(value, "dtype"):
        return _from_numbers(value, element)
    array = to_array(value.cpu() if is_tensor(value) else value)
    found = value.dtype if is_tensor(value) else array.dtype
    if not is_same_type(found, element):
        fix = "value.to(dtype)" if is_tensor(value) or isinstance(element, str) else "value.astype(dtype)"
        raise UsageError(
            f"expected dtype {describe_type(element)}, but got {describe_type(found)}. "
            f"Convert it with {fix}, or change the field's dtype"
        )
    return array.view(BIT_TYPES[element]) if isinstance(element, str) else array


def clear_padding(array: Array) -> None:
    """An x87 number leaves six bytes undefined, which would make equal inputs give different files."""
    if array.dtype.char in "gG" and _LONG_MANTISSA == _X87_MANTISSA:
        array.reshape(-1).view(np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize)[:, _X87_BYTES:] = 0


def _from_numbers(value: Any, element: Any) -> Array:
    """Python's numbers have no width, so any that fit are accepted, and floats are rounded."""
    held = array_dtype(element)
    try:
        given = np.array(value, held) if held.names else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"expected an array, a tensor or evenly nested lists of numbers: {error}") from None
    if held.names:
        return given
    if given.dtype.kind not in ("biufc" if held.kind == "c" else "biuf"):
        raise UsageError(f"expected {dtype_name(element)} numbers, but got {type(value).__name__} {value!r:.60}")
    if isinstance(element, str):
        import torch

        return to_array(torch.from_numpy(given.astype(np.float64)).to(getattr(torch, element)))
    if given.dtype.kind == "f" and held.kind in "iu":
        given = np.array(value, object)  # NumPy would round a mix of huge and small integers to floats.
    try:
        with np.errstate(all="ignore"):
            array = given.astype(held)
    except (OverflowError, ValueError) as error:
        raise UsageError(f"a value does not fit in {held} ({error}). Change the field's dtype") from None
    changed = np.isfinite(array) != np.isfinite(given) if held.kind in "fc" else array != given
    if np.any(changed):
        raise UsageError(f"{given[changed].flat[0]} does not fit in {held}. Change the field's dtype")
    return array


_FIXED_RECORD = np.dtype("<u8")
_FREE_RECORD = np.dtype([("ptr", "<u8"), ("length", "<u8")])
_MOST_AXES = 31  # With the batch axis, NumPy 1's limit.


class NDArrayField(BuiltinField):
    """An array of one dtype and shape. It takes arrays, tensors and lists; `Dataset` gives an array.

    Args:
        dtype: Any numeric, bool or structured NumPy dtype, in either byte order, or a torch dtype.
            NumPy has no bfloat16 or float8, so `Dataset` gives those as tensors.
        shape: One sample's shape. If it starts with None, the first axis may differ between samples.
    """

    type_name = "array"

    def __init__(self, dtype: Any, shape: Sequence[int | None] | int) -> None:
        self.dtype, self.shape = element_type(dtype), _checked_shape(shape)
        self._held = array_dtype(self.dtype)
        #: The shape and the size in bytes of one step along the free axis or, if there is none, of a sample.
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
        return {**element_parameters(self.dtype), "shape": list(self.shape)}

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any]) -> Self:
        return cls(element_from_parameters(parameters), parameters["shape"])

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        array = self._as_array(value)
        if self._is_ragged and array.shape == (0,):  # An empty list cannot show its other axes.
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
        """The stored array, in place."""
        pointer, length = (record["ptr"], int(record["length"])) if self._is_ragged else (record, 1)
        data = read(pointer)
        if len(data) != length * self._row_size:
            raise CorruptDatasetError("the value's size does not fit the field's shape")
        return data.view(self._held).reshape((length, *self._row_shape) if self._is_ragged else self._row_shape)

    def get_decoder_class(self) -> type[Operation]:
        from .decoders import NDArrayDecoder
        from .sequence_decoders import PaddedDecoder

        return PaddedDecoder if self._is_ragged else NDArrayDecoder

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe_type(self.dtype)}, {self.shape})"


class TorchTensorField(NDArrayField):
    """An `NDArrayField` whose values `Dataset` gives as tensors."""

    type_name = "tensor"

    def __init__(self, dtype: Any, shape: Sequence[int | None] | int) -> None:
        super().__init__(dtype, shape)
        if not self._has_tensor_form:
            raise UsageError(f"torch has no counterpart of the dtype {describe_type(self.dtype)}. Use NDArrayField")

    def decode(self, record: Any, read: Read) -> Any:
        return to_tensor(super().decode(record, read), self.dtype)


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
