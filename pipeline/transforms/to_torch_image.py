"""`ToTorchImage`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.errors import PipelineError
from ...dataset_format.layout import Array
from ..builtin import BuiltinOperation, Finish, Role
from ..context import Context
from ..interop import is_tensor
from ..kernels import inline, kernel
from ..simd.span import Span, cast, span_of
from ..state import Allocation, AllocationQuery, State
from .image_state import image_shape


class ToTorchImage(BuiltinOperation):
    """Reorders the axes of images from (B, H, W, C) to torch's (B, C, H, W).

    Args:
        channels_last: True gives a view in torch's channels-last memory format; False, contiguous NCHW.
        convert_back_int16: Ignored. FFCV needs it because it passes float16 around as int16.
    """

    with_context = True
    keeps_geometry = True
    _role = Role.LAYOUT
    _sees_bytes = True

    def __init__(self, channels_last: bool = True, convert_back_int16: bool = True) -> None:
        self.channels_last = channels_last

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if previous_state.layout == "chw":
            raise PipelineError("the images already have their channels first. Use it once")
        height, width, self._channels = image_shape(previous_state)
        self._item_size = previous_state.storage_dtype.itemsize
        self.per_sample = not self.channels_last and previous_state.on_cpu and self._item_size <= 8
        state = replace(previous_state, shape=(self._channels, height, width), layout="chw")
        return state, AllocationQuery(state.shape, state.dtype) if self.per_sample else None

    def generate_code(self) -> Callable[..., Any]:
        if self.per_sample:
            return split_channels
        channels_last = self.channels_last

        def reorder(images: Any, dst: None, context: Any) -> Any:
            if is_tensor(images):
                return images.permute(0, 3, 1, 2) if channels_last else images.permute(0, 3, 1, 2).contiguous()
            return images.transpose(0, 3, 1, 2) if channels_last else images.transpose(0, 3, 1, 2).copy()

        return reorder

    def settings(self) -> dict[str, Any] | None:
        return {"channels": self._channels, "item_size": self._item_size} if self.per_sample else None

    def _extend_finish(self, finish: Finish) -> Finish | None:
        return replace(finish, planar=True) if self.per_sample else None


@kernel
def split_channels(images: Array, dst: Array, context: Context) -> Array:
    channels, item_size = context.settings.channels, context.settings.item_size
    for sample in range(len(images)):
        source, target = span_of(images[sample]), span_of(dst[sample])
        if item_size == 1:
            _split(source, target, channels)
        elif item_size == 2:
            _split(cast(source, np.int16), cast(target, np.int16), channels)
        elif item_size == 4:
            _split(cast(source, np.int32), cast(target, np.int32), channels)
        else:
            _split(cast(source, np.int64), cast(target, np.int64), channels)
    return dst


@inline
def _split(source: Span, target: Span, channels: int) -> None:
    pixels = len(source) // max(channels, 1)
    if channels == 3:  # With a constant stride, LLVM vectorises the loop.
        for n in range(pixels):
            target[n], target[pixels + n], target[2 * pixels + n] = source[3 * n], source[3 * n + 1], source[3 * n + 2]
        return
    for channel in range(channels):
        for n in range(pixels):
            target[channel * pixels + n] = source[n * channels + channel]
