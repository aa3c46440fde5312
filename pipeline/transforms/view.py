"""`View`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.errors import PipelineError
from ..builtin import BuiltinOperation
from ..interop import array_dtype, dtype_name, is_tensor, storage_dtype, to_tensor, torch_dtype
from ..state import Allocation, State


class View(BuiltinOperation):
    """Reads the same bytes as another NumPy or torch dtype. If its size differs, so does the last axis."""

    def __init__(self, target_dtype: Any) -> None:
        dtype_name(target_dtype)
        self.target_dtype = target_dtype

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape, size = previous_state.shape, storage_dtype(self.target_dtype).itemsize
        self._previous_dtype, previous_size = previous_state.dtype, previous_state.storage_dtype.itemsize
        self._resizes = size != previous_size
        if self._resizes:
            if not shape or shape[-1] * previous_size % size:
                raise PipelineError(
                    f"the last axis of {previous_state} is not a whole number of {dtype_name(self.target_dtype)}"
                )
            shape = (*shape[:-1], shape[-1] * previous_size // size)
        self._uses_torch = previous_state.is_tensor or dtype_name(self.target_dtype) == "bfloat16"
        dtype = torch_dtype(self.target_dtype) if self._uses_torch else array_dtype(self.target_dtype)
        return replace(previous_state, jit_mode=False, shape=shape, dtype=dtype, is_tensor=self._uses_torch), None

    def generate_code(self) -> Callable[..., Any]:
        dtype, previous_dtype = self.target_dtype, self._previous_dtype
        resizes, uses_torch = self._resizes, self._uses_torch

        def view(batch: Any, dst: None) -> Any:
            if uses_torch or is_tensor(batch):
                tensor = to_tensor(batch, previous_dtype)
                return (tensor.contiguous() if resizes else tensor).view(torch_dtype(dtype))
            return (np.ascontiguousarray(batch) if resizes else batch).view(array_dtype(dtype))

        return view
