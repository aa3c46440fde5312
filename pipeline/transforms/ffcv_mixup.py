"""FFCV's mixup, in three operations. Each sample is mixed with the one before it in its batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import real_number, whole_number
from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Role
from ..context import Context
from ..imaging.formats import format_of
from ..interop.dtypes import dtype_name, to_array, to_tensor, torch_dtype
from ..state import Allocation, AllocationQuery, State
from .base import require_cpu
from .mixing import blend_neighbours

#: float32, in which `LabelMixup` gives labels, holds every whole number up to this.
_LARGEST_EXACT_LABEL = 2**24


class _Mixup(BuiltinOperation):
    with_context = True

    def __init__(self, alpha: float, same_lambda: bool) -> None:
        self.alpha, self.same_lambda = real_number("alpha", alpha, 0), same_lambda

    def _weights(self, context: Context) -> Array:
        """The share that each sample keeps.

        The key is freed of this operation's stream, so images and labels draw alike.
        """
        count, generator = len(context.keys), np.random.default_rng(int(context.keys[0]) ^ self._stream)
        draws = generator.beta(self.alpha, self.alpha, 1 if self.same_lambda else count) if self.alpha else 1
        return np.full(count, draws, np.float32)


class ImageMixup(_Mixup, builtin="ImageMixup"):
    """Blends each image with the one before it in the batch. Give the labels a `LabelMixup` with the same arguments.

    Args:
        alpha: An image's own share is drawn from Beta(alpha, alpha). With 0 nothing is mixed.
        same_lambda: Whether a whole batch has one share.
    """

    _role = Role.PIXELS

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._dtype, self._gives_tensor = previous_state.dtype, previous_state.is_tensor
        self._has_kernel = previous_state.on_cpu and dtype_name(self._dtype) in ("uint8", "float32")
        self._needs_declared_shape = self._has_kernel
        self._format: Any = format_of(self._dtype)
        if self._has_kernel:
            return previous_state, AllocationQuery(previous_state.shape, previous_state.storage_dtype)
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        return self._mix_compiled if self._has_kernel else self._mix_in_torch

    def _mix_compiled(self, images: Any, dst: Array, context: Context) -> Any:
        rows = np.require(to_array(images), requirements=["C", "W"]).reshape(len(dst), -1).view(np.uint8)
        target, weights = dst.reshape(len(dst), -1).view(np.uint8), self._weights(context).astype(np.float64)
        blend_neighbours(rows, rows[-1], target, weights, self._format, True)
        return to_tensor(dst, self._dtype) if self._gives_tensor else dst

    def _mix_in_torch(self, images: Any, dst: None, context: Context) -> Any:
        import torch

        tensor = to_tensor(images, self._dtype)
        values = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        weights = torch.from_numpy(self._weights(context)).to(values).reshape(-1, *[1] * (values.ndim - 1))
        mixed = torch.lerp(values.roll(1, 0), values, weights).to(tensor.dtype)
        return mixed if self._gives_tensor else to_array(mixed)


class LabelMixup(_Mixup, builtin="LabelMixup"):
    """Describes what `ImageMixup` did, as float32 (B, 3): a sample's label, the other's label, and its own share.

    Args:
        alpha: As given to `ImageMixup`.
        same_lambda: Likewise.
    """

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        if previous_state.shape not in ((), (1,)):
            raise PipelineError(f"it needs one label for each sample, but is given {previous_state}")
        self._gives_tensor = previous_state.is_tensor
        dtype = torch_dtype(np.float32) if self._gives_tensor else np.dtype(np.float32)
        return replace(previous_state, shape=(3,), dtype=dtype), None

    def generate_code(self) -> Callable[..., Any]:
        return self._describe_mix

    def _describe_mix(self, batch: Any, dst: None, context: Context) -> Any:
        labels = to_array(batch).reshape(-1)
        if labels.dtype.kind in "iu" and (largest := int(np.abs(labels).max())) > _LARGEST_EXACT_LABEL:
            raise PipelineError(f"float32 cannot hold the label {largest} exactly. Use MixUp")
        rows = np.stack([labels, np.roll(labels, 1), self._weights(context)], axis=1).astype(np.float32)
        return to_tensor(rows, np.float32) if self._gives_tensor else rows


class MixupToOneHot(BuiltinOperation, builtin="MixupToOneHot"):
    """Turns the rows of `LabelMixup` into soft targets of shape (B, num_classes), on any device."""

    with_context = True

    def __init__(self, num_classes: int) -> None:
        self.num_classes = whole_number("num_classes", num_classes, 1)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if previous_state.shape != (3,) or "float" not in dtype_name(previous_state.dtype):
            raise PipelineError(f"it follows LabelMixup, which gives three floats, but is given {previous_state}")
        self._dtype, self._gives_tensor = previous_state.dtype, previous_state.is_tensor
        return replace(previous_state, shape=(self.num_classes,)), None

    def generate_code(self) -> Callable[..., Any]:
        return self._soft_targets

    def describe_error(self, code: int, value: int) -> str:
        return f"the label {value} is outside num_classes={self.num_classes}"

    def _soft_targets(self, batch: Any, dst: None, context: Context) -> Any:
        rows = to_tensor(batch, self._dtype)
        # On a GPU, an index out of range would end the CUDA context and not just this batch.
        labels = rows[:, :2].long().cpu().numpy()
        for sample, column in np.argwhere((labels < 0) | (labels >= self.num_classes))[::-1]:
            context.fail((sample - column) % len(labels), 1, labels[sample, column])
        targets = rows.new_zeros((len(rows), self.num_classes))
        if not context.errors.any():
            # The shares are added, so that two samples of one class still give a target that sums to 1.
            targets.scatter_add_(1, rows[:, :1].long(), rows[:, 2:])
            targets.scatter_add_(1, rows[:, 1:2].long(), 1 - rows[:, 2:])
        return targets if self._gives_tensor else to_array(targets)
