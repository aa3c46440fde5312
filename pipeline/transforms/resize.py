"""`Resize` and `RandomResizedCrop`, for images that are already decoded."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import image_size, positive_range, whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ..context import Context
from ..imaging.arena import open_arena
from ..imaging.canvas import Canvas
from ..imaging.deep_resize import add_rows, deep_scratch_size, start_deep_resize
from ..imaging.formats import UINT8, item_size
from ..imaging.frames import frame_of, placed_axis
from ..imaging.options import interpolation_code
from ..imaging.resize import Geometry, resize, rows_layer, scratch_size
from ..imaging.values import deep_format_of
from ..jit.draws import Key
from ..jit.kernels import inline, kernel
from ..moves import RANDOM, WHOLE, Move
from ..simd.span import span_at, span_of
from ..state import Allocation, AllocationQuery, State
from .base import GeometricTransform, needs_deep_kernel

#: A `scale` of whole numbers from this on is taken for a size that was given first, as torchvision has it.
_LEAST_SIDE = 8


class _Resizing(GeometricTransform):
    def __init__(self, interpolation: Any, antialias: bool | None) -> None:
        interpolation_code(interpolation)
        if antialias is False:
            raise UsageError("antialias=False is not offered: images are always resized as Pillow does it")
        self.interpolation = interpolation

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._is_deep = needs_deep_kernel(self, previous_state, (1, 3, 4))
        state, _ = super().declare_state_and_memory(previous_state)
        height, width, channels = state.shape
        scale, self._format = max(self._height / height, self._width / width), deep_format_of(state.dtype)
        if self._is_deep:
            scratch = deep_scratch_size((self._height, self._width), (height, width), channels, scale)
        else:
            scratch = scratch_size(self._width, height, width, scale)
        return state, (AllocationQuery(state.shape, state.dtype), AllocationQuery((scratch,), np.uint8))

    def generate_code(self) -> Callable[..., Any]:
        return resize_deep_images if self._is_deep else resize_images

    def settings(self) -> dict[str, Any]:
        levels = {"gain": np.ones(4, np.float32), "bias": np.zeros(4, np.float32)}
        own = {"number_format": self._format} if self._is_deep else levels
        return {**super().settings(), **own, "interpolation": interpolation_code(self.interpolation)}


class Resize(_Resizing, builtin="Resize"):
    """Resizes images, antialiased as Pillow does it. Images of mixed sizes need a resizing decoder instead.

    Args:
        size: (height, width); one number for the shorter side; or None for a longer side of `max_size`.
        interpolation: "nearest", "bilinear" or "bicubic".
        max_size: A limit on the longer side, unless `size` is a pair.
        antialias: Must not be False.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.size, self.max_size = size, max_size
        self._move_for(1, 1)

    @property
    def takes_any_size(self) -> bool:  # type: ignore[override]
        """Only a height and a width give all images one size."""
        return self.size is not None and np.size(self.size) == 2

    def _move_for(self, height: int, width: int) -> Move:
        size: Any = self.size[0] if isinstance(self.size, Sequence) and len(self.size) == 1 else self.size
        if not isinstance(size, numbers.Number | None):
            if self.max_size is not None:
                raise UsageError(f"max_size goes with a size of one number, not with {size!r}")
            return Move(WHOLE, *image_size("size", size))
        short, long = sorted((height, width))
        if size is None:
            most = whole_number("max_size", self.max_size, 1)
            short, long = most * short // long, most
        else:
            side = whole_number("size", size, 1)
            short, long = side, side * long // short
            if self.max_size is not None and long > (most := whole_number("max_size", self.max_size, side + 1)):
                short, long = most * short // long, most
        return Move(WHOLE, long, max(short, 1)) if width <= height else Move(WHOLE, max(short, 1), long)


class RandomResizedCrop(_Resizing, builtin="RandomResizedCrop"):
    """Cuts out a random box and resizes it. `RandomResizedCropRGBImageDecoder` does so faster, as it decodes.

    The arguments are in FFCV's order; name them, and they are torchvision's.

    Args:
        scale: The range of the box's area, as a share of the image's.
        ratio: The range of the box's width over its height.
        size: (height, width), or the side of a square.
        interpolation: "nearest", "bilinear" or "bicubic".
        antialias: Must not be False.
    """

    takes_any_size = True
    _argument_advice = "The size comes third, as in FFCV, so name it: RandomResizedCrop(size=224, scale=(0.08, 1.0))"

    def __init__(
        self,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (0.75, 4 / 3),
        size: int | tuple[int, int] | None = None,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        if size is None:
            raise UsageError(f"size is missing. {self._argument_advice}")
        if all(
            isinstance(side, numbers.Integral) and int(side) >= _LEAST_SIDE for side in np.array(scale, object).flat
        ):
            raise UsageError(
                f"scale must be a pair of shares, but {scale!r} looks like a size. {self._argument_advice}"
            )
        self.scale, self.ratio, self.size = scale, ratio, size
        self._move_for(1, 1)

    def _move_for(self, height: int, width: int) -> Move:
        scale, ratio = positive_range("scale", self.scale), positive_range("ratio", self.ratio)
        return Move(RANDOM, *image_size("size", self.size), scale=scale, ratio=ratio)


@kernel
def resize_images(images: Array, dst: Any, context: Context) -> Array:
    move = context.settings
    out, scratch = dst
    width, gain, bias = move.source_width, span_of(move.gain), span_of(move.bias)
    for sample in range(len(images)):
        geometry = _geometry(move, context.keys[sample])
        canvas = Canvas(span_of(out[sample]), move.height, move.width, move.channels, False, UINT8, False, gain, bias)
        layer = rows_layer(span_of(images[sample]), width, move.channels)
        resize(layer, layer, False, geometry, canvas, open_arena(span_of(scratch[sample])))
    return out  # type: ignore[no-any-return]


@kernel
def resize_deep_images(images: Array, dst: Any, context: Context) -> Array:
    (out, scratch), move, no_factors = dst, context.settings, span_at(0, 0, np.float32)
    height, width, channels, number_format = move.height, move.width, move.channels, move.number_format
    stride = move.source_width * channels * item_size(number_format)
    for sample in range(len(images)):
        geometry, arena = _geometry(move, context.keys[sample]), open_arena(span_of(scratch[sample]))
        target = span_of(out[sample])
        canvas = Canvas(target, height, width, channels, False, number_format, False, no_factors, no_factors)
        resizer = start_deep_resize(geometry, canvas, number_format, arena)
        add_rows(resizer, span_of(images[sample]), stride, 0, move.source_height, 0)
    return out  # type: ignore[no-any-return]


@inline
def _geometry(move: Any, key: Key) -> Geometry:
    down, across = frame_of(move, move.source_height, move.source_width, key)
    axes = placed_axis(down, move.height, False)[0], placed_axis(across, move.width, False)[0]
    return Geometry(move.source_height, move.source_width, axes[0], axes[1], move.interpolation, 0, 0)
