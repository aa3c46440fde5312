"""What the transforms share: checks of their input, the base of those that change an image's geometry, and the
helpers for trying a user's function on made-up data to learn the shape and the dtype of its results.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Role
from ..interop.dtypes import array_dtype, dtype_name
from ..moves import Move
from ..state import Allocation, AllocationQuery, AssumedLayout, State

#: An axis of at most this length is taken for an image's channels: gray, RGB or RGBA.
_USUAL_CHANNELS = 4
#: The types that the kernels of deep images read.
DEEP_DTYPES = ("uint8", "uint16", "float32")
_STATE_THE_LAYOUT = (
    "Give layout='chw' or layout='hwc' to the step that makes them: NDArrayDecoder, PythonTransform, ModuleWrapper, "
    "compiled_transform, or the State of your own operation"
)
_USE_TORCHVISION = "Use Convert(np.float32), and then torchvision's transform inside PythonTransform"


class UnsuitableInputError(PipelineError):
    """A transform cannot work on the state before it.

    The planner completes the message. If a state earlier in the pipeline passes the test `accepts`, it advises
    moving the transform there. If none does, it gives the advice `otherwise`.
    """

    def __init__(self, problem: str, accepts: Callable[[State], bool], otherwise: str) -> None:
        super().__init__(problem)
        self.accepts, self.otherwise = accepts, otherwise


def require(state: State, accepts: Callable[[State], bool], rule: str, otherwise: str) -> None:
    if not accepts(state):
        raise UnsuitableInputError(f"{rule}, but is given {state}", accepts, otherwise)


def likely_layout(state: State) -> str | None:
    """The layout of a state with three axes: as stated, or else as its shape suggests. None if it could be either."""
    first, middle, last = state.shape
    if not isinstance(state.layout, AssumedLayout) or state.layout == "chw":
        return state.layout
    if last <= _USUAL_CHANNELS or (first > _USUAL_CHANNELS and last < min(first, middle)):
        return "hwc"
    return "chw" if first <= _USUAL_CHANNELS < middle or first != middle == last else None


def warn_of_layout(state: State, taken_for: str) -> None:
    message = f"Nothing says which axis of {state} holds the channels, so samples are taken for {taken_for!r}"
    warnings.warn(f"{message}. {_STATE_THE_LAYOUT}", stacklevel=1)


def warn_of_frames(state: State) -> None:
    """Warn if torchvision is about to get a stack of images whose channels seem to come last."""
    if len(state.shape) > 3 and state.shape[-1] <= _USUAL_CHANNELS < state.shape[-3]:
        warnings.warn(
            f"torchvision takes the last two axes for rows and columns, but {state} seems to end in channels. "
            "Move them first, with ModuleWrapper(lambda batch: batch.movedim(-1, -3))",
            stacklevel=1,
        )


def image_shape(state: State, needs_layout: bool = True) -> tuple[int, int, int]:
    """The (height, width, channels) of an image in either layout. Data that is not an image is refused.

    So is data whose assumed layout is implausible, unless the caller's result does not depend on the layout.
    """
    if len(state.shape) != 3 or state.is_ragged:
        if len(state.shape) > 3:
            otherwise = "For clips, it must come after a ClipDecoder, and before any step that takes whole batches"
            require(state, lambda state: len(state.shape) == 3, "it works on images, with three axes", otherwise)
        is_gray = len(state.shape) == 2 and not state.is_ragged
        cure = ". A mask follows its image without it. A gray image needs PythonTransform(np.atleast_3d) first"
        raise PipelineError(f"it works on images, with three axes, but is given {state}{cure if is_gray else ''}")
    first, second, third = state.shape
    if needs_layout and likely_layout(state) is None:
        warn_of_layout(state, state.layout)
    elif needs_layout and likely_layout(state) != state.layout:
        raise PipelineError(
            f"it would take samples of {state} for {first} rows of {third} channels, but they look as if their "
            f"channels come first. {_STATE_THE_LAYOUT}"
        )
    return (first, second, third) if state.layout == "hwc" else (second, third, first)


def pixel_layout(state: State) -> tuple[int, int]:
    """For kernels that see an image as bytes: its number of planes, and the bytes of one pixel in a plane."""
    channels, item_size = image_shape(state, needs_layout=False)[2], state.storage_dtype.itemsize
    return (1, channels * item_size) if state.layout == "hwc" else (channels, item_size)


def require_cpu(state: State) -> None:
    require(state, lambda state: state.on_cpu, "it runs on the CPU", "Let the decoder give its batches on the CPU")


def require_fixed_shape(state: State) -> None:
    if state.is_ragged:
        raise PipelineError(
            "it needs samples of one shape, but these vary in length. Start with RandomWindowDecoder, "
            "or write an Operation, which sees whole batches"
        )


def is_deep_field(operation: BuiltinOperation) -> bool | None:
    """Whether the operation's pipeline starts from deep images. None if it does not start from an `ImageField`."""
    return getattr(getattr(getattr(operation, "_source", None), "field", None), "is_deep", None)


def needs_deep_kernel(operation: BuiltinOperation, state: State, channels: tuple[int, ...]) -> bool:
    """For a transform that has a kernel for deep images, and one for 8-bit images of these numbers of channels.

    What suits neither is refused. So are 8-bit images that have become floats, which are much faster to move before.
    """
    require_cpu(state)
    found, name = image_shape(state)[2], dtype_name(state.dtype)
    if is_deep_field(operation) is False or (name == "uint8" and found in channels):
        require_bytes(state, channels)
        return False
    rule = "it works on uint8, uint16 or float32 values"
    require(state, lambda state: dtype_name(state.dtype) in DEEP_DTYPES, rule, "Put Convert(np.float32) before it")
    require(state, lambda state: state.layout == "hwc", "it needs the channels last", _USE_TORCHVISION)
    return True


def require_bytes(state: State, channels: tuple[int, ...] = (1, 3), is_deep: bool | None = False) -> None:
    """Refuse all but uint8 images on the CPU, with their channels last and one of the given numbers of them."""
    require_cpu(state)
    found = image_shape(state)[2]
    if is_deep and not (dtype_name(state.dtype) == "uint8" and found in channels):
        raise PipelineError(
            f"it is defined for 8-bit gray or colour, but is given {state}. Leave it out, or change the values with a "
            "function of your own, in compiled_transform or PythonTransform"
        )
    require(state, lambda state: dtype_name(state.dtype) == "uint8", "it works on uint8 pixels", _USE_TORCHVISION)
    require(state, lambda state: state.layout == "hwc", "it needs the channels last", _USE_TORCHVISION)
    if found not in channels:
        raise PipelineError(
            f"it works on images of {', '.join(map(str, channels[:-1]))} or {channels[-1]} channels, but these have "
            f"{found}. For an ImageField, write the dataset with mode='RGB' or 'L'. For arrays: {_USE_TORCHVISION}"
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
        return {**source, **self._move()._settings()}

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
