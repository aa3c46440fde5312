"""What `NormalizeImage` and `Convert` share: a gain and a bias for each channel, and a new type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.layout import Array
from ..builtin import BuiltinOperation, Finish, Role
from ..context import Context
from ..imaging.formats import UINT8, can_stream, format_of, item_size, put, put_streaming
from ..interop import array_dtype, dtype_name, torch_dtype
from ..kernels import kernel
from ..simd.access import end_streaming, load
from ..simd.lanewise import convert
from ..simd.span import copy, span_of, stack_span
from ..simd.target import LANES
from ..state import Allocation, AllocationQuery, State

#: The factors of interleaved channels are repeated to this length, which 1 to 4 channels and LANES divide.
_PERIOD = 48
_VECTOR_BYTES = 4 * LANES


class Scaling(BuiltinOperation):
    """Compiled from uint8 to the float types of training. Any other case runs in NumPy or torch."""

    with_context = True
    keeps_geometry = True
    _role = Role.PIXELS
    _sees_bytes = True

    _gain: Array
    _bias: Array

    def _declare(self, previous: State, dtype: Any) -> tuple[State, Allocation]:
        needs_torch = previous.is_tensor or dtype_name(dtype) == "bfloat16"
        self._dtype = torch_dtype(dtype) if needs_torch else array_dtype(dtype)
        self.per_sample = (
            previous.on_cpu
            and not previous.is_ragged
            and dtype_name(previous.dtype) == "uint8"
            and format_of(dtype) not in (None, UINT8)
            and _PERIOD % len(self._gain) == 0
            and (previous.layout == "hwc" or len(self._gain) == 1)
        )
        if self.per_sample:
            return replace(previous, dtype=self._dtype), AllocationQuery(previous.shape, self._dtype)
        self._uses_torch = needs_torch or dtype_name(previous.dtype) == "bfloat16"
        self._previous = previous
        state = replace(previous, dtype=self._dtype, is_tensor=self._uses_torch)
        return replace(state, jit_mode=False) if self._uses_torch else state, None

    def generate_code(self) -> Callable[..., Any]:
        return scale_bytes if self.per_sample else self._python_code()

    def settings(self) -> dict[str, Any] | None:
        if not self.per_sample:
            return None
        return {
            "gain": np.resize(self._gain, _PERIOD).astype(np.float32),
            "bias": np.resize(self._bias, _PERIOD).astype(np.float32),
            "number_format": format_of(self._dtype),
            "streaming": self._writes_batch,
        }

    def _python_code(self) -> Callable[..., Any]:
        raise NotImplementedError

    def _extend_finish(self, finish: Finish) -> Finish | None:
        if not self.per_sample or finish.gain is not None:
            return None
        return replace(finish, gain=self._gain, bias=self._bias, dtype=self._dtype)


@kernel
def scale_bytes(batch: Array, dst: Array, context: Context) -> Array:
    gain, bias, number_format = (
        span_of(context.settings.gain),
        span_of(context.settings.bias),
        context.settings.number_format,
    )
    for sample in range(len(batch)):
        source, target, phase = span_of(batch[sample]), span_of(dst[sample]), 0
        whole, streaming = len(source) & -LANES, context.settings.streaming and can_stream(target)
        for at in range(0, whole, LANES):
            values = convert(load(source, at, LANES), np.float32) * load(gain, phase, LANES) + load(bias, phase, LANES)
            if streaming:
                put_streaming(target, at, values, number_format)
            else:
                put(target, at, values, number_format)
            phase = phase + LANES if phase + LANES < _PERIOD else 0
        if whole < len(source):
            rest, size = stack_span(_VECTOR_BYTES), item_size(number_format)
            copy(source[whole:], rest)
            values = convert(load(rest, 0, LANES), np.float32) * load(gain, phase, LANES) + load(bias, phase, LANES)
            put(rest, 0, values, number_format)
            copy(rest[: (len(source) - whole) * size], target[whole * size :])
    end_streaming()
    return dst
