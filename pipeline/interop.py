"""Types and arrays between NumPy and torch."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dataset_format.errors import UsageError
from ..dataset_format.layout import Array

if TYPE_CHECKING:
    import torch


def is_torch_dtype(dtype: Any) -> bool:
    return "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def dtype_name(dtype: Any) -> str:
    """The name that both libraries would give a type, such as "float32" or "bfloat16"."""
    if is_torch_dtype(dtype) or (isinstance(dtype, str) and dtype.removeprefix("torch.") != dtype):
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype == "bfloat16":
        return dtype
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        raise UsageError(f"{dtype!r} is not a dtype; give one such as np.float32 or torch.float16") from None


def torch_dtype(dtype: Any) -> torch.dtype:
    import torch

    found = getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise UsageError(f"torch has no counterpart of the dtype {dtype_name(dtype)}")
    return found


def array_dtype(dtype: Any) -> np.dtype[Any]:
    """The NumPy type that holds `dtype`. NumPy has no bfloat16, so its bits are held as uint16."""
    name = dtype_name(dtype)
    if name == "bfloat16":
        return np.dtype(np.uint16)
    try:
        return np.dtype(name if is_torch_dtype(dtype) or isinstance(dtype, str) else dtype)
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
    import torch

    array: Array = (value.view(torch.uint16) if value.dtype == torch.bfloat16 else value).detach().numpy()
    return array


def to_tensor(value: Any, dtype: Any) -> torch.Tensor:
    """A view of an array that holds `dtype` as a tensor. Layouts that torch cannot view are copied."""
    import torch

    if isinstance(value, torch.Tensor):
        return value
    if not value.flags.writeable or min(value.strides, default=0) < 0:
        value = value.copy()
    tensor = torch.from_numpy(value)
    return tensor.view(torch.bfloat16) if value.dtype == np.uint16 and dtype_name(dtype) == "bfloat16" else tensor
