"""`ToTensor`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..builtin import BuiltinOperation, Role
from ..interop import to_tensor, torch_dtype
from ..state import Allocation, State


class ToTensor(BuiltinOperation):
    """Views the batch as a torch tensor. Unlike torchvision's, it neither scales nor reorders anything."""

    keeps_geometry = True
    _role = Role.WRAPPER

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._dtype = torch_dtype(previous_state.dtype)
        return replace(previous_state, jit_mode=False, dtype=self._dtype, is_tensor=True), None

    def generate_code(self) -> Callable[..., Any]:
        dtype = self._dtype
        return lambda batch, dst: to_tensor(batch, dtype)
