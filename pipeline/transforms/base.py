"""What the transforms share: checks of their input, the base of those that change an image's geometry, and the
helpers for trying a user's function on made-up data to learn the shape and the dtype of its results.
"""

from __future__ import annotations

import contextlib
import pickle
import random
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Role
from ..interop.dtypes import array_dtype, dtype_name
from ..moves import Move
from ..state import Allocation, AllocationQuery, State


def image_shape(state: State) -> tuple[int, int, int]:
    """The (height, width, channels) of an image in either layout. Data that is not an image is refused."""
    if len(state.shape) != 3 or state.is_ragged:
        raise PipelineError(f"it works on images, with three axes, but is given {state}")
    first, second, third = state.shape
    return (first, second, third) if state.layout == "hwc" else (second, third, first)


def pixel_layout(state: State) -> tuple[int, int]:
    """For kernels that see an image as bytes: its number of planes, and the bytes of one pixel in a plane."""
    channels, item_size = image_shape(state)[2], state.storage_dtype.itemsize
    return (1, channels * item_size) if state.layout == "hwc" else (channels, item_size)


def require_cpu(state: State) -> None:
    if not state.on_cpu:
        raise PipelineError(f"it runs on the CPU, but is given {state}. Put it before ToDevice")


def require_fixed_shape(state: State) -> None:
    if state.is_ragged:
        raise PipelineError(
            "it needs samples of one shape, but these vary in length. Start with RandomWindowDecoder, "
            "or write an Operation, which sees whole batches"
        )


def require_bytes(state: State, channels: tuple[int, ...] = (1, 3)) -> None:
    """Refuse all but uint8 images on the CPU, with their channels last and one of the given numbers of them."""
    require_cpu(state)
    found = image_shape(state)[2]
    if dtype_name(state.dtype) != "uint8":
        raise PipelineError(f"it works on uint8 pixels, but is given {state}. Put it before NormalizeImage or Convert")
    if state.layout != "hwc":
        raise PipelineError(f"it needs the channels last, but is given {state}. Put it before ToTorchImage")
    if found not in channels:
        counts = ", ".join(map(str, channels[:-1]))
        raise PipelineError(
            f"it works on images of {counts} or {channels[-1]} channels, but these have {found}. "
            "Write the dataset with mode='RGB' or 'L'"
        )


class GeometricTransform(BuiltinOperation):
    """A transform that is defined by a `Move`. Its kernel reads the move, and masks and boxes repeat it."""

    per_sample = True
    with_context = True
    _role = Role.PIXELS
    _sees_bytes = True

    @abstractmethod
    def _move_for(self, height: int, width: int) -> Move:
        """The move for images of the given size."""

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
        # The move comes last. numba takes a record that starts with its members for a subtype of MOVE, and warns.
        return {**source, **self._move().settings()}

    def _move(self) -> Move:
        return self._move_for(self._height, self._width)


def trial_batch(state: State, count: int) -> Array:
    """A made-up batch of zeros, which are valid as any index or label.

    Images of uint8 get noise instead, since some transforms divide by an image's range or deviation.
    """
    shape, dtype = (count, *state.shape), array_dtype(state.dtype)
    if dtype == np.uint8 and len(state.shape) == 3:
        return np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return np.zeros(shape, dtype)


@contextlib.contextmanager
def leaving_no_draws() -> Iterator[list[str]]:
    """Restore the global random generators after the block.

    Once the block has ended, the list that this yields names the generators that were drawn from.
    """
    import torch

    python, numpy, tensor = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    used: list[str] = []
    try:
        yield used
    finally:
        if random.getstate() != python:
            random.setstate(python)
            used.append("random")
        if pickle.dumps(np.random.get_state(legacy=False)) != pickle.dumps(numpy):  # The state holds arrays.
            np.random.set_state(numpy)
            used.append("np.random")
        if not torch.equal(torch.get_rng_state(), tensor):
            torch.set_rng_state(tensor)
            used.append("torch")
