"""`ConvertMode`, which turns colour images gray or gray images into RGB, as Pillow's `convert` does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...dataset_format.common.arguments import one_of
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Finish, Role
from ..context import Context
from ..jit.kernels import kernel
from ..simd.scalars import i64
from ..simd.span import copy, span_of
from ..state import Allocation, AllocationQuery, State
from .base import require_bytes

_CHANNELS = {"L": 1, "RGB": 3}


class ConvertMode(BuiltinOperation, builtin="ConvertMode"):
    """Gives uint8 images the one channel of `mode` "L", or the three of "RGB". An alpha channel is dropped."""

    per_sample = True
    with_context = True
    keeps_geometry = True
    takes_any_size = True
    _role = Role.PIXELS

    def __init__(self, mode: str) -> None:
        self.mode = one_of("mode", mode, tuple(_CHANNELS))

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_bytes(previous_state, (1, 3, 4))
        shape = (*previous_state.shape[:2], _CHANNELS[self.mode])
        self._is_idle = shape == previous_state.shape
        return replace(previous_state, shape=shape), AllocationQuery(shape, previous_state.dtype)

    def generate_code(self) -> Callable[..., Any]:
        return convert_mode

    def _extend_finish(self, finish: Finish) -> Finish | None:
        # Most images have the mode already. The decoder can then go on to take over the steps after this one.
        return finish if self._is_idle else None


@kernel
def convert_mode(images: Array, dst: Array, context: Context) -> Array:
    given, wanted = images.shape[3], dst.shape[3]
    for sample in range(len(images)):
        source, target = span_of(images[sample]), span_of(dst[sample])
        if given == wanted:
            copy(source, target)
        elif wanted == 1:
            for pixel in range(len(target)):
                at = pixel * given
                weighted = 19595 * i64(source[at]) + 38470 * i64(source[at + 1]) + 7471 * i64(source[at + 2])
                target[pixel] = weighted + 0x8000 >> 16
        else:
            step = 0 if given == 1 else 1
            for pixel in range(len(target) // 3):
                for channel in range(3):
                    target[3 * pixel + channel] = source[pixel * given + channel * step]
    return dst
