"""The operations that change how values are held, and not the values: their container, device, axes or dtype."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Finish, Role
from ..clips import clip_axes, frame_state
from ..context import Context
from ..interop.devices import available_device, parse_device
from ..interop.dtypes import DICT, array_dtype, dtype_name, is_tensor, storage_dtype, to_tensor, torch_dtype
from ..interop.text_calls import dict_of_tensors
from ..jit.kernels import inline, kernel
from ..simd.span import Span, cast, span_of
from ..sizes import patching_of
from ..state import CHANNELS_BEFORE_TIME, Allocation, AllocationQuery, State
from .base import image_shape


class ToTensor(BuiltinOperation, builtin="ToTensor"):
    """Views the batch as a torch tensor. Unlike torchvision's, it neither scales nor reorders anything."""

    keeps_geometry = True
    takes_any_size = True
    _role = Role.WRAPPER
    _takes_text_or_dict = True

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._target, self._dtype = previous_state.device, _tensor_dtype(previous_state)
        return replace(previous_state, jit_mode=False, dtype=self._dtype, is_tensor=True), None

    def generate_code(self) -> Callable[..., Any]:
        device, dtype = self._target, self._dtype
        if dtype is DICT:
            return lambda batch, dst: dict_of_tensors(batch, device)
        return lambda batch, dst: to_tensor(batch, dtype)


class ToDevice(BuiltinOperation, builtin="ToDevice"):
    """Moves the batch to a device, as a tensor. For CUDA that overlaps with the training step.

    Args:
        device: A `torch.device`, a name such as "cuda:0", or the number of a GPU. Plain "cuda" is the
            device that is current when an epoch starts.
        non_blocking: Ignored: the copy never blocks the training loop, and is complete on delivery.
    """

    keeps_geometry = True
    takes_any_size = True
    _takes_text_or_dict = True

    def __init__(self, device: torch.device | str | int, non_blocking: bool = True) -> None:
        self.device = parse_device(device)

    @property
    def _role(self) -> Role:  # type: ignore[override]
        return Role.WRAPPER if str(self.device).startswith("cpu") else Role.OPAQUE

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._target, self._dtype = available_device(self.device), _tensor_dtype(previous_state)
        return replace(previous_state, jit_mode=False, device=self._target, dtype=self._dtype, is_tensor=True), None

    def generate_code(self) -> Callable[..., Any]:
        device, dtype = self._target, self._dtype
        if dtype is DICT:
            return lambda batch, dst: dict_of_tensors(batch, device)
        return lambda batch, dst: to_tensor(batch, dtype).to(device, non_blocking=device.type == "cuda")


def _tensor_dtype(state: State) -> Any:
    if state._is_text:
        raise PipelineError("text cannot be a tensor. Leave this step out, or tokenise first with PythonTransform")
    return DICT if state.dtype is DICT else torch_dtype(state.dtype)


class ToTorchImage(BuiltinOperation, builtin="ToTorchImage"):
    """Reorders the axes of images from (B, H, W, C) to torch's (B, C, H, W), and those of clips to (B, C, T, H, W).

    Args:
        channels_last: True gives a view in torch's channels-last memory format; False, contiguous NCHW.
        convert_back_int16: Ignored. FFCV needs it because it passes float16 around as int16.
        time_first: Whether clips become (B, T, C, H, W).
    """

    with_context = True
    keeps_geometry = True
    takes_any_size = True
    _role = Role.LAYOUT
    _sees_bytes = True

    def __init__(
        self, channels_last: bool = True, convert_back_int16: bool = True, *, time_first: bool = False
    ) -> None:
        self.channels_last, self.time_first = channels_last, time_first

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if previous_state.layout == "chw":
            raise PipelineError(
                "the images already have their channels first. Use it once, or not at all if they start so"
            )
        frame = frame_state(self, previous_state)
        self._channels = image_shape(frame)[2]
        self._item_size = previous_state.storage_dtype.itemsize
        # Patches are cut from the image later, and get their channels first only if its memory has them so.
        copies = not self.channels_last or patching_of(previous_state.shape) is not None
        self.per_sample = copies and previous_state.on_cpu and self._item_size <= 8
        shape, before_time = previous_state.shape, bool(clip_axes(self)) and not self.time_first
        self._place = -4 if before_time and frame is not previous_state else -3
        # The kernel moves the channels to the front of what it is given: one frame, or one whole clip.
        if before_time and frame is previous_state:
            self.per_sample = self.per_sample and patching_of(shape) is not None
        self.per_sample = self.per_sample and len(shape) == -self._place
        shape = (*shape[: self._place], self._channels, *shape[self._place : -1])
        state = replace(previous_state, shape=shape, layout=CHANNELS_BEFORE_TIME if self._place == -4 else "chw")
        return state, AllocationQuery(state.shape, state.dtype) if self.per_sample else None

    def generate_code(self) -> Callable[..., Any]:
        if self.per_sample:
            return split_channels
        channels_last, place = self.channels_last, self._place

        def reorder(images: Any, dst: None, context: Any) -> Any:
            if is_tensor(images):
                return images.movedim(-1, place) if channels_last else images.movedim(-1, place).contiguous()
            axes = range(images.ndim)  # `np.moveaxis` takes ten times as long, which shows on tiny images.
            moved = images.transpose(*axes[:place], -1, *axes[place:-1])
            return moved if channels_last else moved.copy()

        return reorder

    def settings(self) -> dict[str, Any] | None:
        return {"channels": self._channels, "item_size": self._item_size} if self.per_sample else None

    def _extend_finish(self, finish: Finish) -> Finish | None:
        return replace(finish, planar=True) if self.per_sample else None


class Squeeze(BuiltinOperation, builtin="Squeeze"):
    """Removes axes of length one: all of them, or those given. The batch is axis 0, and always stays."""

    keeps_geometry = True
    takes_any_size = True

    def __init__(self, *dims: int) -> None:
        self.dims = tuple(whole_number("an axis", dim) for dim in dims)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.dims))})"

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape, count = previous_state.shape, len(previous_state.shape) + 1
        for dim in self.dims:
            if not -count < dim < count or dim == 0:
                raise PipelineError(f"it cannot remove axis {dim} from a batch of {previous_state}; 0 is the batch")
        chosen = {dim % count for dim in self.dims} or set(range(1, count))
        self._shape = tuple(size for dim, size in enumerate(shape, 1) if size != 1 or dim not in chosen)
        self._removed = tuple(dim for dim in sorted(chosen) if shape[dim - 1] == 1)
        has_lost_time = previous_state.layout is CHANNELS_BEFORE_TIME and count - 3 in self._removed
        return replace(
            previous_state, shape=self._shape, layout="chw" if has_lost_time else previous_state.layout
        ), None

    def generate_code(self) -> Callable[..., Any]:
        shape, removed = self._shape, self._removed

        def squeeze(batch: Any, dst: None) -> Any:
            # After a module whose output size varies, the other axes differ from those that were declared.
            if batch.ndim == 1 + len(shape) + len(removed) and all(batch.shape[dim] == 1 for dim in removed):
                return batch.reshape([size for dim, size in enumerate(batch.shape) if dim not in removed])
            return batch.reshape(len(batch), *shape)

        return squeeze


class View(BuiltinOperation, builtin="View"):
    """Reads the same bytes as another NumPy or torch dtype. If its size differs, so does the last axis."""

    def __init__(self, target_dtype: Any) -> None:
        dtype_name(target_dtype)
        self.target_dtype = target_dtype

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape, size = previous_state.shape, storage_dtype(self.target_dtype).itemsize
        self._previous_dtype, previous_size = previous_state.dtype, previous_state.storage_dtype.itemsize
        self._resizes = size != previous_size
        if self._resizes:
            if not shape or shape[-1] * previous_size % size:
                raise PipelineError(
                    f"the last axis of {previous_state} is not a whole number of {dtype_name(self.target_dtype)}"
                )
            shape = (*shape[:-1], shape[-1] * previous_size // size)
        self._uses_torch = previous_state.is_tensor or dtype_name(self.target_dtype) == "bfloat16"
        dtype = torch_dtype(self.target_dtype) if self._uses_torch else array_dtype(self.target_dtype)
        return replace(previous_state, jit_mode=False, shape=shape, dtype=dtype, is_tensor=self._uses_torch), None

    def generate_code(self) -> Callable[..., Any]:
        dtype, previous_dtype = self.target_dtype, self._previous_dtype
        resizes, uses_torch = self._resizes, self._uses_torch

        def view(batch: Any, dst: None) -> Any:
            if uses_torch or is_tensor(batch):
                tensor = to_tensor(batch, previous_dtype)
                return (tensor.contiguous() if resizes else tensor).view(torch_dtype(dtype))
            return (np.ascontiguousarray(batch) if resizes else batch).view(array_dtype(dtype))

        return view


@kernel
def split_channels(images: Array, dst: Array, context: Context) -> Array:
    """Copy images with interleaved channels to one plane for each channel."""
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
