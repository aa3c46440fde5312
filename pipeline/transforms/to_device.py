"""`ToDevice`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...dataset_format.errors import PipelineError, UsageError
from ..builtin import BuiltinOperation, Role
from ..interop import to_tensor, torch_dtype
from ..state import Allocation, State


class ToDevice(BuiltinOperation):
    """Moves the batch to a device, as a tensor. For CUDA that overlaps with the training step.

    Args:
        device: A `torch.device`, a name such as "cuda:0", or the number of a GPU. Plain "cuda" is the
            device that is current when an epoch starts.
        non_blocking: Ignored: the copy never blocks the training loop, and is complete on delivery.
    """

    def __init__(self, device: torch.device | str | int, non_blocking: bool = True) -> None:
        try:
            self.device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"{device!r} is not a device, such as 'cpu', 'cuda:0' or 0: {error}") from None
        self._role = Role.WRAPPER if self.device.type == "cpu" else Role.OPAQUE

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._target, self._dtype = _available(self.device), torch_dtype(previous_state.dtype)
        return replace(previous_state, jit_mode=False, device=self._target, dtype=self._dtype, is_tensor=True), None

    def generate_code(self) -> Callable[..., Any]:
        device, dtype = self._target, self._dtype
        return lambda batch, dst: to_tensor(batch, dtype).to(device, non_blocking=device.type == "cuda")


def _available(device: torch.device) -> torch.device:
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        reason = "this build of torch has no CUDA" if torch.version.cuda is None else "torch sees no GPU"
        raise PipelineError(f"it asks for {device}, but {reason}. Use ToDevice('cpu') here")
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= torch.cuda.device_count():
        raise PipelineError(
            f"it asks for {device}, but the GPUs here are numbered 0 to {torch.cuda.device_count() - 1}"
        )
    return device
