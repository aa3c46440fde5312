"""The conversions that `stoker.interop` offers, and `copy_into`, which fills a caller's array or tensor."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ...dataset_format.common.arguments import one_of, whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from . import dtypes as interop
from .dtypes import BIT_TYPES, array_dtype, describe_type, dtype_name, is_same_type, is_tensor, to_array, to_tensor

if TYPE_CHECKING:
    import torch


def convert_dtype(dtype: Any, to: Literal["np", "pt"] = "np") -> Any:
    """A name, a NumPy type or dtype, or a torch dtype, as a dtype of NumPy or of torch. None passes through."""
    one_of("to", to, ("np", "pt"))
    if dtype is None or to == "pt":
        return torch_dtype(dtype)
    name = dtype_name(dtype)
    if name in BIT_TYPES:
        raise UsageError(f"NumPy has no counterpart of the dtype {name}. Use float32, which holds all its values")
    return interop.array_dtype(dtype)


def torch_dtype(dtype: Any) -> torch.dtype | None:
    """The same as `convert_dtype(dtype, to="pt")`."""
    return None if dtype is None else interop.torch_dtype(dtype)


def convert_tensor(
    tensor: Any, return_tensors: Literal["pt", "np"] = "pt", device: Any = None, dtype: Any = None
) -> Any:
    """An array, a tensor, a list, or a DLPack or CUDA-array object, as a tensor or an array. None passes through.

    The result shares memory with the input unless the device or the dtype changes, or torch cannot view
    the array: one that is read-only, unaligned, reversed or in the other byte order.

    Args:
        tensor: The value. A list of arrays or tensors is stacked.
        return_tensors: "pt" for a torch tensor, "np" for a NumPy array.
        device: Where the result goes. By default a tensor stays where it is.
        dtype: The result's dtype, in any spelling that `convert_dtype` takes.
    """
    wanted = convert_dtype(dtype, one_of("return_tensors", return_tensors, ("pt", "np")))
    if tensor is None:
        return None
    if device is not None:
        from .devices import available_device, parse_device

        device = parse_device(device)
        if return_tensors == "np" and device.type != "cpu":
            raise UsageError(f"a NumPy array cannot be on {device}. Leave out device, or use return_tensors='pt'")
        device = available_device(device)
    value = _imported(tensor)
    if return_tensors == "pt":
        return _as_tensor(value).to(device=device, dtype=wanted)
    if is_tensor(value):
        if dtype_name(value.dtype) in BIT_TYPES:
            wanted = convert_dtype(value.dtype if wanted is None else wanted)  # Refused unless a dtype was given.
            value = value.float()
        value = to_array(value.cpu())
    return value if wanted is None else value.astype(wanted, copy=False)


def is_embedding(x: Any) -> bool:
    """Whether `x` is an array or a tensor of floating-point numbers, and so not of tokens or text."""
    if is_tensor(x):
        return bool(x.is_floating_point())
    return isinstance(x, np.ndarray) and (x.dtype.kind == "f" or x.dtype.name in BIT_TYPES)


def _imported(value: Any) -> Any:
    """An array or a tensor, over the same memory if the value has any."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        return value
    if isinstance(value, list | tuple) and any(map(is_tensor, value)):
        import torch

        try:
            return torch.stack([_as_tensor(_imported(item)) for item in value])
        except RuntimeError as error:
            raise UsageError(f"the list's tensors cannot be stacked: {error}") from None
    if hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule":
        from torch.utils.dlpack import from_dlpack

        return from_dlpack(value)
    if hasattr(value, "__cuda_array_interface__"):
        import torch

        from .devices import available_device

        available_device(torch.device("cuda"))
        return torch.as_tensor(value)
    try:
        array: Array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f"nested lists must have equal lengths: {error}") from None
    if array.dtype.kind not in "biufc":
        raise UsageError(f"expected an array, a tensor or numbers, but got {type(value).__name__} {value!r:.60}")
    return array


def _as_tensor(value: Any) -> torch.Tensor:
    if is_tensor(value):
        return to_tensor(value, value.dtype)
    dtype = interop.torch_dtype(value.dtype)
    return to_tensor(value.view(BIT_TYPES[value.dtype.name]) if value.dtype.name in BIT_TYPES else value, dtype)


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


class CudaArrayView:
    """Contiguous device memory as a `__cuda_array_interface__` object, which torch, CuPy and numba view in place.

    The view names no stream: finish the work that writes the memory before another library reads it.

    Args:
        pointer: The address of the first element.
        shape: The array's shape.
        dtype: A numeric or bool dtype. The interface has no bfloat16: view it as uint16 and reinterpret that.
        owner: Any object that keeps the memory alive. It lives as long as this view.
    """

    def __init__(self, pointer: int, shape: Sequence[int] | int, dtype: Any, owner: object = None) -> None:
        extents: Any = (shape,) if isinstance(shape, numbers.Number) else shape
        self.pointer = whole_number("pointer", pointer, 0, 2**64 - 1)
        self.shape = tuple(whole_number("an axis of shape", extent, 0) for extent in extents)
        self.dtype, self.owner = array_dtype(dtype), owner
        if dtype is None or dtype_name(dtype) in BIT_TYPES or self.dtype.kind not in "biufc":
            raise UsageError(
                f"the CUDA array interface has no type string for {dtype}. View the memory as integers of that width"
            )
        if not self.pointer and all(self.shape):
            raise UsageError(f"pointer is 0, but an array of shape {self.shape} needs memory")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address = self.pointer if all(self.shape) else 0  # The interface asks for 0 in an empty array.
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (address, False), "strides": None}

    def __repr__(self) -> str:
        return f"CudaArrayView({self.pointer:#x}, {self.shape}, {self.dtype})"
