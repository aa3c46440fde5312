"""`GeometryDecoder` and `PixelMaskDecoder`, which describe what the moves of another output did to its image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.arguments import one_of
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array, array_address
from ...pipeline.context import Context
from ...pipeline.imaging.moving import is_taken
from ...pipeline.imaging.replay import image_size_of, replay_move
from ...pipeline.jit.draws import Key
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.memory import FRAMES
from ...pipeline.moves import AFFINE, GATE, MOSAIC, MOVE
from ...pipeline.simd.span import cast, clear, span_at, span_of
from ...pipeline.sizes import padded_shape, patching_of
from ...pipeline.state import Allocation, AllocationQuery, State
from ..base import Field
from ..builtin_decoder import FollowingDecoder

#: Where each of `GeometryDecoder`'s values is among the numbers that its kernel works out.
_COLUMNS = {
    "source_size": (0, 1),
    "crop_box": (2, 3, 4, 5),
    "size": (6, 7),
    "flips": (8, 9),
    "crop_offset": (10, 11),
    "grid": (12, 13),
}


class _DescribingDecoder(FollowingDecoder):
    """The base of both. They read no stored value, so any field will do as their source."""

    _reads_field = False
    _checks_parts = True

    def accept_field(self, field: Field) -> None:
        self.field = field

    def _output_size(self) -> tuple[int, int]:
        """The height and the width of the followed image before padding. It also checks the moves."""
        if self._followed is None:
            raise PipelineError("it describes an image output, but follows none. Give follow= that output's name")
        self._moves = self._followed.moves
        if any(move.kind in (AFFINE, MOSAIC) for move in self._moves):
            raise PipelineError(
                f"{self._followed.output!r} is rotated or sheared, or a mosaic, so it shows no upright box. "
                "Leave that step out, or store a mask of ones in a MaskField, which follows any step"
            )
        sizes = [self._followed.size or (0, 0), *((move.height, move.width) for move in self._moves if move.height)]
        return sizes[-1]


class GeometryDecoder(_DescribingDecoder, builtin="GeometryDecoder"):
    """Tells how each image was cropped, resized and flipped, as int64 of shape (B, N).

    SDXL's conditioning is `values=("source_size", "crop_offset", "size")`.

    Args:
        follow: The name of the image output. True is the only one.
        values: One name or several, whose numbers come in that order. "source_size": the stored height and width.
            "crop_box": the top, left, height and width of what is shown, in stored pixels. "size": the height and
            width before padding. "flips": 1 or 0 for horizontal, then for vertical. "crop_offset": the crop's top
            and left in the whole image as it is resized and flipped. "grid": the rows and columns of patches.
    """

    def __init__(
        self, follow: str | bool = True, *, values: str | Sequence[str] = ("source_size", "crop_box", "size", "flips")
    ) -> None:
        self._set_follow(follow)
        if not isinstance(values, Sequence) or not values:
            raise UsageError(f"values must be one of {', '.join(map(repr, _COLUMNS))}, or a list of them")
        self.values = tuple(
            one_of("values", name, tuple(_COLUMNS)) for name in ([values] if isinstance(values, str) else values)
        )

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        patching = patching_of(self._output_size())
        if patching is None and "grid" in self.values:
            raise PipelineError("only images from PatchRGBImageDecoder have a 'grid'. Ask for their 'size'")
        self._patch_size = 1 if patching is None else patching.size
        self._columns = np.array([column for name in self.values for column in _COLUMNS[name]], np.int64)
        state = replace(previous_state, shape=self._columns.shape, dtype=self._columns.dtype)
        return state, AllocationQuery(state.shape, state.dtype)

    def generate_code(self) -> Callable[..., Any]:
        return describe_geometry

    def settings(self) -> dict[str, Any]:
        own = {"columns": array_address(self._columns), "patch_size": self._patch_size}
        return {**self._following_settings(self._moves), **own}


class PixelMaskDecoder(_DescribingDecoder, builtin="PixelMaskDecoder"):
    """Gives True where a batch shows its images, and False for padding and borders, as bool of shape (B, H, W).

    For `PatchRGBImageDecoder` the shape is (B, max_patches), with True for the places that hold a patch.

    Args:
        follow: The name of the image output. True is the only one.
    """

    def __init__(self, follow: str | bool = True) -> None:
        self._set_follow(follow)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        size = self._output_size()
        self._patching = patching_of(size)
        self._shape = padded_shape(size) if self._patching is None else (self._patching.max_count,)
        state = replace(previous_state, shape=self._shape, dtype=np.dtype(bool))
        return state, AllocationQuery(state.shape, state.dtype)

    def generate_code(self) -> Callable[..., Any]:
        return mask_pixels

    def settings(self) -> dict[str, Any]:
        own = {"row_length": self._shape[-1], "patch_size": 0 if self._patching is None else self._patching.size}
        return {**self._following_settings(self._moves), **own}


class _Trace(NamedTuple):
    """What all moves together do along one axis: source coordinate `x` lands on `x * scale + shift`."""

    scale: float
    shift: float
    #: The part of the output that shows the image.
    low: float
    high: float
    source_size: int
    size: int


@inline
def _extended(trace: _Trace, scale: float, shift: float, first: int, last: int, size: int) -> _Trace:
    """The trace after one more move, which draws between `first` and `last`."""
    one, other = trace.low * scale + shift, trace.high * scale + shift
    low = min(max(min(one, other), first), last)
    high = max(min(max(one, other), last), low)
    return _Trace(trace.scale * scale, trace.shift * scale + shift, low, high, trace.source_size, size)


@routine
def _traces(settings: Any, storage_state: Array, sample: int, own_key: Key) -> tuple[_Trace, _Trace]:
    """Replay the image's moves, and return their vertical and their horizontal trace."""
    height, width = image_size_of(settings, storage_state, sample)
    down, across = (
        _Trace(1.0, 0.0, 0.0, float(height), height, height),
        _Trace(1.0, 0.0, 0.0, float(width), width, width),
    )
    moves, number = span_at(settings.moves, settings.num_moves, MOVE), 0
    while number < len(moves):
        move = moves[number]
        key, number = own_key ^ move.stream, number + 1
        if move.kind == GATE:
            number += 0 if is_taken(move, key) else move.skip
            continue
        matrix, height, width, drawn = replay_move(move, height, width, key, storage_state[sample, FRAMES])
        down = _extended(down, matrix.e, matrix.f, drawn[1], drawn[3], height)
        across = _extended(across, matrix.a, matrix.c, drawn[0], drawn[2], width)
    return down, across


@inline
def _crop(trace: _Trace) -> tuple[int, int, int]:
    """The first source pixel that is shown, their number, and the output's start in the whole resized image."""
    one, other = (trace.low - trace.shift) / trace.scale, (trace.high - trace.shift) / trace.scale
    first, last = round(min(one, other)), round(max(one, other))
    return first, last - first, -round(min(trace.shift, trace.source_size * trace.scale + trace.shift))


@kernel
def describe_geometry(indices: Array, dst: Array, metadata: Array, storage_state: Array, context: Context) -> Array:
    settings = context.settings
    for sample in range(len(indices)):
        down, across = _traces(settings, storage_state, sample, context.keys[sample])
        (top, height, offset_y), (left, width, offset_x) = _crop(down), _crop(across)
        numbers = (
            *(down.source_size, across.source_size, top, left, height, width, down.size, across.size),
            *(int(across.scale < 0), int(down.scale < 0), offset_y, offset_x),
            *(down.size // settings.patch_size, across.size // settings.patch_size),
        )
        out = cast(span_of(dst[sample]), np.int64)
        columns = span_at(settings.columns, len(out), np.int64)
        for number in range(len(out)):
            out[number] = numbers[columns[number]]
    return dst


@kernel
def mask_pixels(indices: Array, dst: Array, metadata: Array, storage_state: Array, context: Context) -> Array:
    settings = context.settings
    for sample in range(len(indices)):
        down, across = _traces(settings, storage_state, sample, context.keys[sample])
        top, bottom, left, right = round(down.low), round(down.high), round(across.low), round(across.high)
        if settings.patch_size:
            top, bottom, left, right = 0, 1, 0, down.size * across.size // settings.patch_size**2
        out = span_of(dst[sample])
        clear(out)
        for y in range(top, bottom):
            row = out[y * settings.row_length + left : y * settings.row_length + right]
            for x in range(len(row)):
                row[x] = 1
    return dst
