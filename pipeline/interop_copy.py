"""Filling an array or a tensor that the caller owns."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..dataset_format.errors import UsageError
from .interop import describe_type, is_same_type, is_tensor, to_array, to_tensor


def copy_into(out: Any, value: Any, dtype: Any = None) -> None:
    """Copy without broadcasting or converting. `dtype` is what `value` holds, if that is not its own."""
    if not (isinstance(out, np.ndarray) or is_tensor(out)):
        raise UsageError(f"out must be an array or a tensor, not {type(out).__name__}")
    array = to_array(value)
    dtype = getattr(value, "dtype", array.dtype) if dtype is None else dtype
    if tuple(out.shape) != array.shape:
        raise UsageError(f"the value has shape {array.shape}, but out has shape {tuple(out.shape)}")
    if not is_same_type(out.dtype, dtype):
        raise UsageError(f"the value has dtype {describe_type(dtype)}, but out has {describe_type(out.dtype)}")
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise UsageError("out is read-only. Give an array that can be written")
        (out.view(array.dtype) if isinstance(dtype, str) else out)[...] = array
        return
    import torch

    if any(stride == 0 and extent > 1 for stride, extent in zip(out.stride(), out.shape, strict=True)):
        raise UsageError("out is an expanded tensor, whose elements share memory. Give out.contiguous()")
    if out.is_cpu and not (out.is_conj() or out.is_neg()):
        to_array(out)[...] = array  # torch cannot view read-only memory, and would need a second copy.
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
    else:
        out.detach().copy_(to_tensor(array, dtype))
