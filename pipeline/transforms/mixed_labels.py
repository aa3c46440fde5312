"""The step that the planner adds to the labels' pipeline for a `MixUp` or a `CutMix`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.errors import PipelineError
from ...dataset_format.layout import Array
from ..builtin import BuiltinOperation
from ..context import Context
from ..interop import dtype_name, is_tensor, to_array, to_tensor, torch_dtype
from ..state import Allocation, State
from .image_state import require_cpu
from .mixing import Mixing

_OUT_OF_RANGE = 1


class MixedLabels(BuiltinOperation):
    """Replays the draws of `mixing`, which is the images' step as planned."""

    with_context = True

    def __init__(self, mixing: Mixing) -> None:
        self._mixing = mixing
        _, self._num_classes, self._smoothing = mixing._target()

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        shape, is_whole = previous_state.shape, "int" in dtype_name(previous_state.dtype)
        self._are_numbers, self._dtype = is_whole and shape in ((), (1,)), previous_state.dtype
        if self._are_numbers:
            self._count = self._num_classes or len(self._source.storage.description.classes or ())
            if not self._count:
                raise PipelineError("the file stores no class names to count. Give num_classes")
        elif len(shape) == 1 and shape[0] == (self._num_classes or max(shape[0], 2)):
            self._count = shape[0]
        else:
            raise PipelineError(
                f"labels are whole numbers, or a probability for each of num_classes={self._num_classes}; "
                f"these are {previous_state}"
            )
        dtype = torch_dtype(np.float32) if previous_state.is_tensor else np.dtype(np.float32)
        return replace(previous_state, shape=(self._count,), dtype=dtype), None

    def generate_code(self) -> Callable[..., Any]:
        def mix(labels: Any, dst: None, context: Context) -> Any:
            weight = self._mixing._draw(int(context.keys[0]) ^ self._stream ^ self._mixing._stream).weight
            own, other = weight * (1 - self._smoothing), (1 - weight) * (1 - self._smoothing)
            mixed = np.full((len(labels), self._count), self._smoothing / self._count, np.float32)
            if self._are_numbers:
                numbers, rows = self._checked(to_array(labels).reshape(-1), context), np.arange(len(labels))
                mixed[rows, numbers] += own
                mixed[rows, np.roll(numbers, 1)] += other
            else:
                shares = to_array(to_tensor(labels, self._dtype).float())
                mixed += own * shares + other * np.roll(shares, 1, axis=0)
            return to_tensor(mixed, np.float32) if is_tensor(labels) else mixed

        return mix

    def describe_error(self, code: int, value: int) -> str:
        return f"the label {value} is outside 0 to {self._count - 1}, since num_classes is {self._count}"

    def _describe(self) -> str:
        return self._mixing._describe()

    def _checked(self, numbers: Array, context: Context) -> Array:
        for sample in np.flatnonzero((numbers < 0) | (numbers >= self._count))[:1].tolist():
            context.fail(sample, _OUT_OF_RANGE, numbers.astype(np.int64)[sample])
            return np.zeros_like(numbers)
        return numbers
