"""`CudaArrayView`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from ..dataset_format.arguments import whole_number
from ..dataset_format.errors import UsageError
from .interop import BIT_TYPES, array_dtype, dtype_name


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
