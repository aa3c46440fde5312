"""What the geometric transforms share. Each is defined by its `Move`, which is also what masks and boxes replay."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any

from ...dataset_format.errors import PipelineError
from ..builtin import BuiltinOperation, Role
from ..moves import Move
from ..state import Allocation, AllocationQuery, State
from .image_state import image_shape, require_cpu


class GeometricTransform(BuiltinOperation):
    per_sample = True
    with_context = True
    _role = Role.PIXELS
    _sees_bytes = True

    @abstractmethod
    def _move_for(self, height: int, width: int) -> Move:
        """For images of this size."""

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        self._height, self._width, self._channels = image_shape(previous_state)
        if min(previous_state.shape) < 1:
            raise PipelineError(f"it needs images of one size, with pixels, but is given {previous_state}")
        move = self._move()
        size = move.height, move.width
        shape = (*size, self._channels) if previous_state.layout == "hwc" else (self._channels, *size)
        return replace(previous_state, shape=shape), AllocationQuery(shape, previous_state.dtype)

    def settings(self) -> dict[str, Any]:
        source = {"source_height": self._height, "source_width": self._width, "channels": self._channels}
        # A record that began with the move would be a subtype of MOVE, about which numba warns.
        return {**source, **self._move().settings()}

    def _move(self) -> Move:
        return self._move_for(self._height, self._width)
