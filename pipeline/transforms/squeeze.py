"""`Squeeze`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...dataset_format.arguments import whole_number
from ...dataset_format.errors import PipelineError
from ..builtin import BuiltinOperation
from ..state import Allocation, State


class Squeeze(BuiltinOperation):
    """Removes axes of length one: all of them, or those given. The batch is axis 0, and always stays."""

    keeps_geometry = True

    def __init__(self, *dims: int) -> None:
        self.dims = tuple(whole_number("an axis", dim) for dim in dims)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape, count = previous_state.shape, len(previous_state.shape) + 1
        for dim in self.dims:
            if not -count < dim < count or dim == 0:
                raise PipelineError(f"it cannot remove axis {dim} from a batch of {previous_state}; 0 is the batch")
        chosen = {dim % count for dim in self.dims} or set(range(1, count))
        self._shape = tuple(size for dim, size in enumerate(shape, 1) if size != 1 or dim not in chosen)
        return replace(previous_state, shape=self._shape), None

    def generate_code(self) -> Callable[..., Any]:
        shape = self._shape
        return lambda batch, dst: batch.reshape(len(batch), *shape)
