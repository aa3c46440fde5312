"""The steps that give the images of a batch one shape: `Padding` and `CuttingPatches`.

Users do not list them. The planner adds one where the per-sample steps of images of different sizes end.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array, array_address
from ..builtin import BuiltinOperation, Finish
from ..context import Context
from ..imaging.painting import stored_values
from ..jit.kernels import kernel
from ..simd.span import copy, span_at, span_of
from ..sizes import padded_shape, patching_of, sides_in
from ..state import Allocation, AllocationQuery, State


class _Evening(BuiltinOperation):
    """The base of both. They see a sample as planes of rows of pixels, whatever its dtype and its other axes are."""

    per_sample = True
    with_context = True
    takes_any_size = True
    _sees_bytes = True

    def __init__(self, value: float) -> None:
        self.value = value

    def _source_settings(self, state: State, fill_pixels: int) -> dict[str, Any]:
        """The settings that describe the input, and a row of `fill_pixels` pixels that hold the padding's value."""
        sides = sides_in(state.shape)
        axis = next(number for number, extent in enumerate(state.shape) if extent is sides[0])
        if [side.member for side in sides] != ["height", "width"] or state.shape[axis + 1] is not sides[1]:
            raise PipelineError(f"an image's height and width must stay side by side, in that order, but got {state}")
        channels = math.prod(state.shape[axis + 2 :])
        self._fill_row = stored_values("fill", np.full(fill_pixels * channels, self.value), state.dtype)
        return {
            "planes": math.prod(state.shape[:axis]),
            "height": sides[0],
            "width": sides[1],
            "pixel_size": channels * state.storage_dtype.itemsize,
            "fill_row": array_address(self._fill_row),
        }


class Padding(_Evening, builtin="Padding"):
    """Pads each image at the right and the bottom to the size of its batch."""

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape = padded_shape(previous_state.shape)
        sides = sides_in(shape)
        source = self._source_settings(previous_state, sides[-1])
        self._settings = {**source, "batch_height": sides[0], "batch_width": sides[1]}
        return replace(previous_state, shape=shape), AllocationQuery(shape, previous_state.dtype)

    def generate_code(self) -> Callable[..., Any]:
        return pad_images

    def _extend_finish(self, finish: Finish) -> Finish | None:
        return None if self.value else replace(finish, pads=True)


class CuttingPatches(_Evening, builtin="CuttingPatches"):
    """Turns each image into a list of flattened patches, row by row, which is padded to a fixed length."""

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        patching = patching_of(previous_state.shape)
        assert patching is not None
        self._settings = {**self._source_settings(previous_state, patching.size), "patch_size": patching.size}
        channels = math.prod(previous_state.shape) // math.prod(sides_in(previous_state.shape))
        shape = patching.max_count, patching.size**2 * channels
        return replace(previous_state, shape=shape), AllocationQuery(shape, previous_state.dtype)

    def generate_code(self) -> Callable[..., Any]:
        return cut_patches


def evening_step(state: State, value: float) -> BuiltinOperation:
    """The step that gives samples of this state one shape, with `value` wherever there is no image."""
    return (Padding if patching_of(state.shape) is None else CuttingPatches)(value)


@kernel
def pad_images(images: Array, dst: Array, context: Context) -> Array:
    settings = context.settings
    own_row, row = settings.width * settings.pixel_size, settings.batch_width * settings.pixel_size
    fill_row = span_at(settings.fill_row, row, np.uint8)
    for sample in range(len(images)):
        source, target = span_of(images[sample]), span_of(dst[sample])
        for plane in range(settings.planes):
            for y in range(settings.batch_height):
                line, used = target[(plane * settings.batch_height + y) * row :], own_row * (y < settings.height)
                if used:
                    start = (plane * settings.height + y) * own_row
                    copy(source[start : start + used], line)
                copy(fill_row[used:], line[used:])
    return dst


@kernel
def cut_patches(images: Array, dst: Array, context: Context) -> Array:
    settings = context.settings
    side, row = settings.patch_size, settings.width * settings.pixel_size
    patch_row = side * settings.pixel_size
    for sample in range(len(images)):
        source, target, written = span_of(images[sample]), span_of(dst[sample]), 0
        for top in range(0, settings.height, side):
            for left in range(0, row, patch_row):
                for plane in range(settings.planes):
                    for y in range(top, top + side):
                        start = (plane * settings.height + y) * row + left
                        copy(source[start : start + patch_row], target[written:])
                        written += patch_row
        for at in range(written, len(target), patch_row):
            copy(span_at(settings.fill_row, patch_row, np.uint8), target[at:])
    return dst
