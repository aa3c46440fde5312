"""`Poison` and `ReplaceLabel`: changes to chosen samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import real_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Role
from ..context import Context, pack, unpack
from ..imaging.painting import stored_values
from ..interop.dtypes import dtype_name, to_array
from ..jit.kernels import inline, kernel
from ..simd.span import Span, copy, span_of
from ..state import Allocation, State
from .base import image_shape, require, require_cpu


class Poison(BuiltinOperation, builtin="Poison"):
    """Lays a pattern over the images of chosen samples: `image * (1 - alpha) + mask * alpha`.

    Args:
        mask: The pattern, of shape (H, W, C).
        alpha: Its opacity at each pixel, of shape (H, W), or one number.
        indices: The samples to change, by their index in the dataset.
        clamp: The least and the greatest value of a changed pixel.
    """

    per_sample = True
    with_context = True
    keeps_geometry = True
    _role = Role.PIXELS

    def __init__(self, mask: Any, alpha: Any, indices: Any, clamp: tuple[float, float] = (0, 255)) -> None:
        self.mask, self.alpha, self.indices = to_array(mask), to_array(alpha), _sorted_indices(indices)
        if not (np.isfinite(self.mask).all() and np.isfinite(self.alpha).all()):
            raise UsageError("mask and alpha must be finite numbers")
        if np.shape(clamp) != (2,) or real_number("clamp", clamp[0]) > real_number("clamp", clamp[1]):
            raise UsageError(f"clamp must be a pair (low, high), not {clamp!r}")
        self.clamp = clamp

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        rule, cure = "it cannot work on 16-bit floats", "Put Convert(np.float32) before it"
        require(previous_state, lambda state: dtype_name(state.dtype) not in ("float16", "bfloat16"), rule, cure)
        shape = image_shape(previous_state, needs_layout=self.alpha.ndim > 0 or 0 < self.mask.ndim < 3)
        try:
            alpha, mask = np.broadcast_to(self.alpha[..., None], shape), np.broadcast_to(self.mask, shape)
        except ValueError:
            raise PipelineError(
                f"images of shape {shape} need a mask of that shape and an alpha of {shape[:2]}, "
                f"not {self.mask.shape} and {self.alpha.shape}"
            ) from None
        axes = (0, 1, 2) if previous_state.layout == "hwc" else (2, 0, 1)
        alpha = alpha.astype(np.float64).transpose(axes)
        clamp = stored_values("clamp", self.clamp, previous_state.dtype).astype(np.float64)
        self._settings = pack(_sorted_indices(self.indices), clamp, 1 - alpha, mask.transpose(axes) * alpha)
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        return poison_images


class ReplaceLabel(BuiltinOperation, builtin="ReplaceLabel"):
    """Gives chosen samples another label.

    Args:
        indices: The samples to change, by their index in the dataset.
        new_label: Their label.
    """

    per_sample = True
    with_context = True
    _sees_bytes = True

    def __init__(self, indices: Any, new_label: int) -> None:
        real_number("new_label", to_array(new_label).item() if hasattr(new_label, "item") else new_label)
        self.indices, self.new_label = _sorted_indices(indices), new_label

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        label = stored_values("new_label", to_array(self.new_label).reshape(()), previous_state.dtype)
        self._settings = pack(_sorted_indices(self.indices), np.broadcast_to(label, previous_state.shape))
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        return replace_labels


def _sorted_indices(indices: Any) -> Array:
    array = to_array(list(indices) if isinstance(indices, set | frozenset) else indices)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise UsageError(f"indices must be a list of sample indices, none negative; got {indices!r:.80}")
    return np.sort(array.astype(np.int64))


@inline
def _holds(ordered: Span, value: int) -> bool:
    """Whether a sorted span holds the value."""
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ordered[middle] < value else (low, middle)
    return low < len(ordered) and ordered[low] == value


@kernel
def poison_images(images: Array, dst: None, indices: Array, context: Context) -> Array:
    chosen, clamp = unpack(context.settings, 0, np.int64), unpack(context.settings, 1, np.float64)
    kept, added = unpack(context.settings, 2, np.float64), unpack(context.settings, 3, np.float64)
    for sample in range(len(images)):
        if _holds(chosen, indices[sample]):
            pixels = span_of(images[sample])
            for n in range(len(pixels)):
                # Rounding to float32 first keeps a sum such as 99.999999999 from being cut to 99.
                value = np.float32(np.float32(pixels[n] * kept[n]) + added[n])
                pixels[n] = min(max(value, clamp[0]), clamp[1])
    return images


@kernel
def replace_labels(labels: Array, dst: None, indices: Array, context: Context) -> Array:
    for sample in range(len(labels)):
        if _holds(unpack(context.settings, 0, np.int64), indices[sample]):
            copy(unpack(context.settings, 1, np.uint8), span_of(labels[sample]))
    return labels


poison_images.with_indices = replace_labels.with_indices = True  # type: ignore[attr-defined]
