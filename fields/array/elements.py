"""The element types of array fields, and the conversion of values to them. Fields and decoders both use these."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, StokerError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.description import type_from_json, type_to_json
from ...pipeline.interop.dtypes import (
    BIT_TYPES,
    array_dtype,
    describe_type,
    dtype_name,
    is_same_type,
    is_tensor,
    to_array,
)

#: The most classes that multi-hot batches may have. A file states the number, and a row takes four bytes for each.
MOST_CLASSES = 1 << 24
#: The types that mean the same on every machine, all of which torch has too.
_PORTABLE = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
    *BIT_TYPES,
}
#: This machine's names for long double and its complex form, if they are wider than float64.
_LONG = {np.dtype(kind).name for kind in (np.longdouble, np.clongdouble)} - _PORTABLE
_LONG_MANTISSA = int(np.finfo(np.longdouble).nmant)
#: Long double on x86: its bits of mantissa, and how many of its 16 bytes it uses.
_X87_MANTISSA, _X87_BYTES = 63, 10


def element_type(dtype: Any) -> Any:
    """Check a user's dtype, and return it as a little-endian NumPy dtype or, if NumPy lacks it, as a name."""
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
        fix = "value.to(dtype)" if is_tensor(value) else "value.astype(dtype)"
        if isinstance(element, str) and not is_tensor(value):  # NumPy lacks the type.
            fix = f"torch.as_tensor(value).to(torch.{element})"
        raise UsageError(
            f"expected dtype {describe_type(element)}, but got {describe_type(found)}. "
            f"Convert it with {fix}, or change the field's dtype"
        )
    return array.view(BIT_TYPES[element]) if isinstance(element, str) else array


def clear_padding(array: Array) -> None:
    """Zero the six unused bytes of each x86 long double. Otherwise equal inputs could give different files."""
    if array.dtype.char in "gG" and _LONG_MANTISSA == _X87_MANTISSA:
        array.reshape(-1).view(np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize)[:, _X87_BYTES:] = 0


def _from_numbers(value: Any, element: Any) -> Array:
    """Convert Python numbers, which have no dtype of their own. Any that fit are accepted, and floats are rounded."""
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


def parse_text(data: Array) -> str:
    try:
        return str(data.data, "utf-8")
    except UnicodeDecodeError as error:
        raise CorruptDatasetError(f"the value is not UTF-8 ({error.reason}, at byte {error.start})") from None
