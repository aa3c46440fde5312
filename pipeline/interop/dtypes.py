"""Names of dtypes, and views of arrays and tensors, across NumPy and torch. torch is imported only when needed."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array

if TYPE_CHECKING:
    import torch

#: The float types that NumPy lacks, each with the integer type that holds its bits in an array.
BIT_TYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(np.uint16),
    **{f"float8_{kind}": np.dtype(np.uint8) for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}
#: These stand for a dtype in the `State` of a batch that is a list of strings, or a dict such as a tokeniser returns.
TEXT, DICT = np.dtype(object), np.dtype([("dict", object)])


def is_torch_dtype(dtype: Any) -> bool:
    return "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def dtype_name(dtype: Any) -> str:
    """The name that both libraries would give a type, such as "float32" or "bfloat16"."""
    if isinstance(dtype, str) and dtype.startswith("torch."):
        import torch

        found = vars(torch).get(dtype.removeprefix("torch."))  # "torch.float" is float32, unlike "float".
        dtype = found if is_torch_dtype(found) else dtype
    if is_torch_dtype(dtype):
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in BIT_TYPES:
        return dtype
    try:
        return _numpy_name(np.dtype(dtype))
    except (TypeError, ValueError, SyntaxError):
        raise UsageError(f"{dtype!r} is not a dtype; give one such as np.float32 or torch.float16") from None


@functools.lru_cache(maxsize=256)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return str(dtype.name)  # NumPy works it out in Python, and each batch asks several times.


def describe_type(dtype: Any) -> str:
    return str(dtype) if isinstance(dtype, np.dtype) and dtype.names else dtype_name(dtype)


def is_same_type(first: Any, second: Any) -> bool:
    """Whether two types of either library are the same, apart from their byte order."""
    if isinstance(first, np.dtype) and isinstance(second, np.dtype):
        return bool(first == second or first.newbyteorder("<") == second.newbyteorder("<"))
    return dtype_name(first) == dtype_name(second)


def torch_dtype(dtype: Any) -> torch.dtype:
    import torch

    found = getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise UsageError(f"torch has no counterpart of the dtype {dtype_name(dtype)}")
    return found


def array_dtype(dtype: Any) -> np.dtype[Any]:
    """The NumPy type that holds `dtype`. NumPy has no bfloat16, so its bits are held as uint16."""
    if isinstance(dtype, np.dtype) and dtype.isbuiltin == 1:  # The usual case, which each batch asks for several times.
        return dtype
    name = dtype_name(dtype)
    if name in BIT_TYPES:
        return BIT_TYPES[name]
    try:
        return np.dtype(name if _is_from_torch(dtype) else dtype)
    except TypeError:
        raise UsageError(f"NumPy has no counterpart of the dtype {name}") from None


def storage_dtype(dtype: Any) -> np.dtype[Any]:
    """The type that compiled code sees. numba has no float16 on the CPU, so it sees the bits as uint16."""
    held = array_dtype(dtype)
    return np.dtype(np.uint16) if held == np.float16 else held


def to_array(value: Any) -> Array:
    """A view of a CPU tensor as an array of its `array_dtype`; other values go through `np.asarray`."""
    if not is_tensor(value):
        return np.asarray(value)
    tensor, held = value.detach().resolve_conj().resolve_neg(), BIT_TYPES.get(dtype_name(value.dtype))
    array: Array = (tensor if held is None else tensor.view(torch_dtype(held))).numpy()
    return array


def to_tensor(value: Any, dtype: Any) -> torch.Tensor:
    """A view of an array that holds `dtype` as a tensor. Layouts that torch cannot view are copied."""
    import torch

    if isinstance(value, torch.Tensor):
        return value
    has_odd_strides = any(stride < 0 or stride % value.itemsize for stride in value.strides)
    if has_odd_strides or not (value.flags.writeable and value.flags.aligned):
        value = value.copy()
    if not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    tensor = torch.from_numpy(value)
    if value.dtype.kind == "u" and (name := dtype_name(dtype)) in BIT_TYPES and value.dtype == BIT_TYPES[name]:
        return tensor.view(torch_dtype(name))
    return tensor


def _is_from_torch(dtype: Any) -> bool:
    return is_torch_dtype(dtype) or (isinstance(dtype, str) and dtype.startswith("torch."))
