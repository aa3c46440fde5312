"""Filling rectangles of an image with one colour, whatever its type and layout."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array
from ..interop.dtypes import array_dtype, dtype_name, to_array, torch_dtype
from ..jit.kernels import inline
from ..simd.access import load, store
from ..simd.span import Span, copy
from ..state import State
from .options import Fill, fill_values


def stored_values(name: str, values: Any, dtype: Any) -> Array:
    """Convert the argument `name` to an array of `dtype`. An integer dtype drops fractions, and refuses overflow."""
    if dtype_name(dtype) == "bfloat16":
        import torch

        return to_array(torch.tensor(np.asarray(values), dtype=torch_dtype(dtype)))
    array, held = np.asarray(values), array_dtype(dtype)
    if held.kind in "iu" and not np.iinfo(held).min <= array.min() <= array.max() <= np.iinfo(held).max:
        raise PipelineError(f"{name}={array.tolist()} does not fit in {held.name}")
    return array.astype(held)


def fill_pixel(fill: Fill, channels: int, dtype: Any) -> Array:
    """One pixel in the colour of the argument `fill`."""
    values = fill_values(fill)
    if len(values) not in (1, channels):
        raise PipelineError(f"fill has {len(values)} levels, {fill!r}, but the image has {channels} channels")
    return np.resize(stored_values("fill", values, dtype), channels)


def fill_row(fill: Array, state: State) -> Array:
    """Return the bytes of one image row in the colour `fill`, with the width, dtype and layout of `state`."""
    width, channels = state.shape[1:] if state.layout == "hwc" else (state.shape[2], state.shape[0])
    if len(fill) != channels and len(set(fill.tolist())) > 1:
        raise PipelineError(f"fill has {len(fill)} values, for images of {channels} channels")
    row = np.tile(stored_values("fill", np.resize(fill, channels), state.dtype), (width, 1))
    return (row if state.layout == "hwc" else row.T).flatten().view(np.uint8)


@inline
def paint(target: Span, start: int, stride: int, rows: int, size: int, pattern: Span) -> None:
    """Copy the first `size` bytes of `pattern` to `rows` rows of `target`, which are `stride` bytes apart.

    A short row is written with two overlapping stores, which is faster than a call to `memmove`.
    """
    if size > 32 or size < 2:
        for row in range(rows):
            copy(pattern[:size], target[start + row * stride :])
    elif size >= 16:
        _paint_ends(target, start, stride, rows, load(pattern, 0, 16), load(pattern, size - 16, 16), size - 16)
    elif size >= 8:
        _paint_ends(target, start, stride, rows, load(pattern, 0, 8), load(pattern, size - 8, 8), size - 8)
    elif size >= 4:
        _paint_ends(target, start, stride, rows, load(pattern, 0, 4), load(pattern, size - 4, 4), size - 4)
    else:
        _paint_ends(target, start, stride, rows, load(pattern, 0, 2), load(pattern, size - 2, 2), size - 2)


@inline
def _paint_ends(target: Span, start: int, stride: int, rows: int, head: Any, tail: Any, tail_offset: int) -> None:
    for row in range(rows):
        store(target, start + row * stride, head)
        store(target, start + row * stride + tail_offset, tail)
