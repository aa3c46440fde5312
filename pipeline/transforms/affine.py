"""`RandomRotation` and `RandomAffine`, which warp an image by a matrix."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import positive_range, real_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array, array_address
from ..context import Context
from ..imaging.deep_warp import warp_scratch_size, warp_values
from ..imaging.formats import item_size
from ..imaging.moving import Raster, matrix_of
from ..imaging.options import Fill, fill_values, interpolation_code, packed_fill
from ..imaging.painting import fill_pixel
from ..imaging.values import deep_format_of
from ..imaging.warp import MOST_BYTES, warp
from ..jit.kernels import kernel
from ..moves import AFFINE, Move, Pair
from ..simd.span import span_at, span_of
from ..state import Allocation, AllocationQuery, State
from .base import GeometricTransform, needs_deep_kernel


class _Warp(GeometricTransform):
    def __init__(self, degrees: Any, interpolation: Any, fill: Fill, center: Sequence[float] | None) -> None:
        interpolation_code(interpolation)
        fill_values(fill)
        self.degrees, self.interpolation, self.fill = _angles("degrees", degrees), interpolation, fill
        self.center = None if center is None else _pair("center", center)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._is_deep = needs_deep_kernel(self, previous_state, (1, 2, 3, 4))
        if previous_state.nbytes > MOST_BYTES:
            raise PipelineError(f"it works on images of up to 2 GiB, but is given {previous_state}")
        state, allocation = super().declare_state_and_memory(previous_state)
        if not self._is_deep:
            return state, allocation
        self._format, self._fill = deep_format_of(state.dtype), fill_pixel(self.fill, self._channels, state.dtype)
        scratch = warp_scratch_size(math.prod(previous_state.shape), math.prod(state.shape[1:]), self._channels)
        return state, (AllocationQuery(state.shape, state.dtype), AllocationQuery((scratch,), np.uint8))

    def generate_code(self) -> Callable[..., Any]:
        return warp_deep_images if self._is_deep else warp_images

    def settings(self) -> dict[str, Any]:
        if self._is_deep:
            own = {"fill": array_address(self._fill), "number_format": self._format}
        else:
            own = {"fill": packed_fill(self.fill, self._channels)}
        return {**super().settings(), **own, "interpolation": interpolation_code(self.interpolation)}

    def _turn(self, height: int, width: int, clockwise: Pair) -> Move:
        return Move(AFFINE, height, width, angle=clockwise, centre=self.center or (width / 2, height / 2))


class RandomRotation(_Warp, builtin="RandomRotation"):
    """Turns each image anticlockwise by a random angle.

    Args:
        degrees: The range (low, high), or one number for (-degrees, degrees).
        interpolation: "nearest", "bilinear" or "bicubic".
        expand: Whether the output grows to hold the whole image. A batch has one size, so this needs one angle.
        center: (x, y) of the point to turn about; by default the middle.
        fill: The level of what is uncovered, or one for each channel. A mask's is set by `MaskDecoder`.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill = 0,
    ) -> None:
        super().__init__(degrees, interpolation, fill, center)
        self.expand = expand
        if expand and (self.degrees[0] != self.degrees[1] or center is not None):
            raise UsageError(
                f"expand=True needs one angle and no center, to give images of one size; got degrees={degrees!r}. "
                "To keep the corners at any angle, put Pad first"
            )

    def _move_for(self, height: int, width: int) -> Move:
        low, high = _angles("degrees", self.degrees)
        move = self._turn(height, width, (-high, -low))
        if not self.expand:
            return move
        cos, sin = abs(round(math.cos(math.radians(low)), 15)), abs(round(math.sin(math.radians(low)), 15))
        extents = (height * cos + width * sin, height), (width * cos + height * sin, width)
        out_height, out_width = (
            round(new) if low % 90 == 0 else math.ceil((old + new) / 2) - math.floor((old - new) / 2)
            for new, old in extents
        )
        offset = (out_width - width) / 2, (out_height - height) / 2
        return move._replace(height=out_height, width=out_width, offset=offset)


class RandomAffine(_Warp, builtin="RandomAffine"):
    """Shears, turns clockwise, scales and shifts each image at random.

    Args:
        degrees: The angle's range (low, high), or one number for (-degrees, degrees).
        translate: The largest shift across and down, as shares of the width and the height.
        scale: The range of the factor.
        shear: In degrees: as `degrees`, along x; or four numbers, the ranges along x and along y.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The level of what is uncovered, or one for each channel. A mask's is set by `MaskDecoder`.
        center: (x, y) of the point that stays; by default the middle.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: Fill = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        super().__init__(degrees, interpolation, fill, center)
        self.translate, self.scale, self.shear = translate, scale, shear
        self._move_for(1, 1)

    def _move_for(self, height: int, width: int) -> Move:
        across, down = (0.0, 0.0) if self.translate is None else _pair("translate", self.translate, 0, 1)
        shear: Any = 0 if self.shear is None else self.shear
        has_both = hasattr(shear, "__len__") and len(shear) == 4
        shear_x, shear_y = (_angles("shear", part) for part in ((shear[:2], shear[2:]) if has_both else (shear, 0)))
        if max(map(abs, (*shear_x, *shear_y))) >= 90:
            raise UsageError(f"shear must be between -90 and 90 degrees, not {shear!r}")
        return self._turn(height, width, _angles("degrees", self.degrees))._replace(
            shift_x=(-across * width, across * width),
            shift_y=(-down * height, down * height),
            scale=(1.0, 1.0) if self.scale is None else positive_range("scale", self.scale),
            shear_x=shear_x,
            shear_y=shear_y,
        )


def _pair(name: str, value: Any, least: float | None = None, most: float | None = None) -> Pair:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise UsageError(f"{name} must be a pair of numbers, not {value!r}")
    return real_number(name, value[0], least, most), real_number(name, value[1], least, most)


def _angles(name: str, value: Any) -> Pair:
    """A range of angles, from a pair or from one number `x`, which means (-x, x)."""
    if isinstance(value, numbers.Number):
        most = real_number(name, value, 0)
        return -most, most
    low, high = _pair(name, value)
    if low > high:
        raise UsageError(f"{name} must be a pair with low <= high, not {value!r}")
    return low, high


@kernel
def warp_images(images: Array, dst: Array, context: Context) -> Array:
    move = context.settings
    for sample in range(len(images)):
        warp(
            span_of(images[sample]),
            move.source_height,
            move.source_width,
            span_of(dst[sample]),
            move.height,
            move.width,
            move.channels,
            matrix_of(move, context.keys[sample]),
            move.interpolation,
            move.fill,
        )
    return dst


@kernel
def warp_deep_images(images: Array, dst: Any, context: Context) -> Array:
    (out, scratch), move = dst, context.settings
    size = move.channels * item_size(move.number_format)
    for sample in range(len(images)):
        source = Raster(span_of(images[sample]), move.source_height, move.source_width, size)
        target = Raster(span_of(out[sample]), move.height, move.width, size)
        matrix, fill = matrix_of(move, context.keys[sample]), span_at(move.fill, size, np.uint8)
        warp_values(source, target, move.number_format, matrix, move.interpolation, fill, span_of(scratch[sample]))
    return out  # type: ignore[no-any-return]
