"""`Convert`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..interop import dtype_name, is_tensor, to_tensor, torch_dtype
from ..state import Allocation, State
from .scaling import Scaling


class Convert(Scaling):
    """Converts the values to a NumPy or torch dtype, without scaling them."""

    _gain, _bias = np.ones(1), np.zeros(1)

    def __init__(self, target_dtype: Any) -> None:
        dtype_name(target_dtype)
        self.target_dtype = target_dtype

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return self._declare(previous_state, self.target_dtype)

    def _python_code(self) -> Callable[..., Any]:
        dtype, previous_dtype, uses_torch = self._dtype, self._previous.dtype, self._uses_torch

        def convert(batch: Any, dst: None, context: Any) -> Any:
            if uses_torch or is_tensor(batch):
                return to_tensor(batch, previous_dtype).to(torch_dtype(dtype))
            return batch.astype(dtype, copy=False)

        return convert
