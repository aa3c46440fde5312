"""`NormalizeImage`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...dataset_format.arguments import real_number
from ...dataset_format.errors import PipelineError, UsageError
from ...dataset_format.layout import Array
from ..interop import dtype_name, to_array, to_tensor, torch_dtype
from ..state import Allocation, State
from .image_state import image_shape
from .scaling import Scaling


class NormalizeImage(Scaling):
    """Computes `(pixel - mean) / std` for each channel. After `ToDevice` it runs on the device.

    Args:
        mean: One number, or one for each channel, in pixel levels from 0 to 255.
        std: Likewise.
        type: The float type of the result, from NumPy or torch.
        scale: What `mean` and `std` are multiplied by. Give 255 for statistics from 0 to 1, such as
            torchvision's; give 1 if statistics that small really are in pixel levels.
    """

    def __init__(self, mean: Any, std: Any, type: Any = np.float32, *, scale: float | None = None) -> None:
        self.mean, self.std, self.dtype = _statistic("mean", mean), _statistic("std", std), type
        self.scale = None if scale is None else real_number("scale", scale, 1e-12)
        if (self.std <= 0).any():
            raise UsageError(f"std must be above 0, not {self.std.tolist()}")
        if "float" not in dtype_name(type):
            raise UsageError(f"type must be a float type, such as np.float32; got {dtype_name(type)}")

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        channels = image_shape(previous_state)[2]
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise PipelineError(
                f"mean and std have {len(self.mean)} and {len(self.std)} values, for images of {channels} channels"
            )
        is_identity = not self.mean.any() and (self.std == 1).all()
        looks_fractional = np.abs(self.mean).max() <= 1 and self.std.max() <= 1 and not is_identity
        if self.scale is None and looks_fractional and dtype_name(previous_state.dtype) == "uint8":
            raise PipelineError(
                f"mean={self.mean.tolist()} and std={self.std.tolist()} look like statistics for pixels from 0 to 1, "
                "but these pixels run from 0 to 255. Pass scale=255 to accept them"
            )
        self._gain, self._bias = np.broadcast_arrays(1 / (self.std * (self.scale or 1)), -self.mean / self.std)
        return self._declare(previous_state, self.dtype)

    def _python_code(self) -> Callable[..., Any]:
        dtype, previous = self._dtype, self._previous
        shape = (-1,) if previous.layout == "hwc" else (-1, 1, 1)
        working = np.float64 if dtype_name(dtype) == "float64" else np.float32
        gain, bias = self._gain.astype(working).reshape(shape), self._bias.astype(working).reshape(shape)
        if not self._uses_torch:
            return lambda images, dst, context: (images * gain + bias).astype(dtype, copy=False)
        import torch

        gains, biases = (torch.from_numpy(factors).to(previous.device) for factors in (gain, bias))

        def normalize(images: Any, dst: None, context: Any) -> torch.Tensor:
            tensor = to_tensor(images, previous.dtype)
            return torch.addcmul(biases, tensor, gains, out=torch.empty_like(tensor, dtype=torch_dtype(dtype)))

        return normalize


def _statistic(name: str, value: Any) -> Array:
    try:
        array = np.array(to_array(value), np.float64, ndmin=1)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.ndim != 1 or not array.size or not np.isfinite(array).all():
        raise UsageError(f"{name} must be a number or one for each channel, not {value!r}")
    return array
