"""`NormalizeImage` and `Convert`. Both multiply each channel by a gain, add a bias, and change the dtype."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import real_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Finish, Role
from ..clips import frame_state
from ..context import Context, pack, unpack
from ..imaging.formats import PERIOD, UINT8, format_of, write_levels
from ..imaging.values import Values, convert_values, deep_format_of, factor_table
from ..interop.dtypes import array_dtype, dtype_name, is_tensor, to_array, to_tensor, torch_dtype
from ..jit.kernels import kernel
from ..simd.span import span_of
from ..sizes import is_padded, patching_of
from ..state import Allocation, AllocationQuery, State
from .base import DEEP_DTYPES, image_shape, is_deep_field, require


class Scaling(BuiltinOperation):
    """The base of both.

    Kernels convert uint8, and the values of deep images, to float32, float16 or bfloat16. Other cases run in NumPy or
    torch.
    """

    with_context = True
    keeps_geometry = True
    takes_any_size = True
    _role = Role.PIXELS
    _sees_bytes = True

    _gain: Array
    _bias: Array

    def _declare(self, previous: State, dtype: Any) -> tuple[State, Allocation]:
        needs_torch = previous.is_tensor or dtype_name(dtype) == "bfloat16"
        self._dtype = torch_dtype(dtype) if needs_torch else array_dtype(dtype)
        self._is_deep, self._given = bool(is_deep_field(self)), dtype_name(previous.dtype)
        self.per_sample = (
            previous.on_cpu
            and not previous.is_ragged
            and not is_padded(previous.shape)
            and self._given in (DEEP_DTYPES if self._is_deep else ("uint8",))
            and format_of(dtype) not in (None, UINT8)
            and (self._is_deep or PERIOD % len(self._gain) == 0)
            and (previous.layout == "hwc" or len(self._gain) == 1)
        )
        if self.per_sample:
            return replace(previous, dtype=self._dtype), AllocationQuery(previous.shape, self._dtype)
        self._uses_torch = needs_torch or dtype_name(previous.dtype) == "bfloat16"
        self._previous = previous
        state = replace(previous, dtype=self._dtype, is_tensor=self._uses_torch)
        return replace(state, jit_mode=False) if self._uses_torch else state, None

    def generate_code(self) -> Callable[..., Any]:
        if not self.per_sample:
            return self._python_code()
        return scale_values if self._is_deep else scale_bytes

    def settings(self) -> dict[str, Any] | Array | None:
        if not self.per_sample:
            return None
        if self._is_deep:
            formats = np.array([deep_format_of(self._given), deep_format_of(self._dtype), self._writes_batch], np.int64)
            return pack(formats, factor_table(self._gain, self._bias))
        return {
            "factors": np.append(np.resize(self._gain, PERIOD), np.resize(self._bias, PERIOD)).astype(np.float32),
            "number_format": format_of(self._dtype),
            "streaming": self._writes_batch,
        }

    def _python_code(self) -> Callable[..., Any]:
        raise NotImplementedError

    def _extend_finish(self, finish: Finish) -> Finish | None:
        if not self.per_sample or finish.gain is not None:
            return None
        return replace(finish, gain=self._gain, bias=self._bias, dtype=self._dtype)


class NormalizeImage(Scaling, builtin="NormalizeImage"):
    """Computes `(pixel - mean) / std` for each channel. After `ToDevice` it runs on the device.

    Args:
        mean: One number, or one for each channel, in pixel levels from 0 to 255, or in a deep image's own values.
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

    @property
    def type(self) -> Any:
        return self.dtype

    @type.setter
    def type(self, dtype: Any) -> None:
        self.dtype = dtype

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if len(previous_state.shape) == 2:
            otherwise = (
                "For patches, give it a type of 16 or 32 bits. For other data, use Convert and your own function"
            )
            rule = "it works on images, with three axes"
            require(previous_state, lambda state: patching_of(state.shape) is not None, rule, otherwise)
        frame = frame_state(self, previous_state)
        channels = image_shape(frame, needs_layout=len(self.mean) > 1 or len(self.std) > 1)[2]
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
        has_16_bits = dtype_name(previous_state.dtype) == "uint16" and is_deep_field(self)
        if self.scale is None and looks_fractional and has_16_bits:
            raise PipelineError(
                "mean and std look like statistics for values from 0 to 1, but these are whole numbers up to 65535. "
                "Pass the value that stands for 1 as scale, such as scale=65535, or scale=10000 for reflectances"
            )
        self._gain, self._bias = np.broadcast_arrays(1 / (self.std * (self.scale or 1)), -self.mean / self.std)
        return self._declare(previous_state, self.dtype)

    def _python_code(self) -> Callable[..., Any]:
        dtype, previous = self._dtype, self._previous
        shape = (-1, *[1] * (-1 - previous._channel_axis))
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


class Convert(Scaling, builtin="Convert"):
    """Converts the values to a NumPy or torch dtype, without scaling them."""

    _gain, _bias = np.ones(1), np.zeros(1)

    def __init__(self, target_dtype: Any) -> None:
        dtype_name(target_dtype)
        self.target_dtype = target_dtype

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return self._declare(previous_state, self.target_dtype)

    def _python_code(self) -> Callable[..., Any]:
        dtype, previous_dtype, uses_torch = self._dtype, self._previous.dtype, self._uses_torch

        def convert(batch: Any, dst: None, context: Any) -> Any:
            if uses_torch or is_tensor(batch):
                return to_tensor(batch, previous_dtype).to(torch_dtype(dtype))
            return batch.astype(dtype, copy=False)

        return convert


@kernel
def scale_bytes(batch: Array, dst: Array, context: Context) -> Array:
    settings = context.settings
    for sample in range(len(batch)):
        levels, out = span_of(batch[sample]), span_of(dst[sample])
        write_levels(levels, out, span_of(settings.factors), settings.number_format, settings.streaming)
    # The workers call `end_streaming` once for several samples, since waiting after each would slow small ones down.
    return dst


@kernel
def scale_values(batch: Array, dst: Array, context: Context) -> Array:
    """The settings are the formats before and after and whether to stream, and then the `factor_table`."""
    formats, factors = unpack(context.settings, 0, np.int64), unpack(context.settings, 1, np.float32)
    for sample in range(len(batch)):
        source, target = Values(span_of(batch[sample]), formats[0]), Values(span_of(dst[sample]), formats[1])
        convert_values(source, target, factors, formats[2] != 0)
    return dst
