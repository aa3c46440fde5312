"""`ToDevice`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..builtin import BuiltinOperation, Role
from ..interop.devices import available_device, parse_device
from ..interop.dtypes import to_tensor, torch_dtype
from ..state import Allocation, State


class ToDevice(BuiltinOperation):
    """Moves the batch to a device, as a tensor. For CUDA that overlaps with the training step.

    Args:
        device: A `torch.device`, a name such as "cuda:0", or the number of a GPU. Plain "cuda" is the
            device that is current when an epoch starts.
        non_blocking: Ignored: the copy never blocks the training loop, and is complete on delivery.
    """

    keeps_geometry = True

    def __init__(self, device: torch.device | str | int, non_blocking: bool = True) -> None:
        self.device = parse_device(device)
        self._role = Role.WRAPPER if self.device.type == "cpu" else Role.OPAQUE

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._target, self._dtype = available_device(self.device), torch_dtype(previous_state.dtype)
        return replace(previous_state, jit_mode=False, device=self._target, dtype=self._dtype, is_tensor=True), None

    def generate_code(self) -> Callable[..., Any]:
        device, dtype = self._target, self._dtype
        return lambda batch, dst: to_tensor(batch, dtype).to(device, non_blocking=device.type == "cuda")
