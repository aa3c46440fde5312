"""`MixUp` and `CutMix`, which mix each image of a batch with the one before it, in place.

Users list them for the images only. The planner adds `MixedLabels`, which repeats their draws, to the labels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.arguments import probability, real_number, whole_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation
from ..clips import frame_state
from ..context import Context
from ..imaging.blocks import BYTES
from ..imaging.formats import BFLOAT16, FLOAT16, FLOAT32, UINT8, format_of, item_size, put
from ..interop.dtypes import dtype_name, is_tensor, to_array, to_tensor, torch_dtype
from ..jit.kernels import inline, kernel, routine
from ..simd.access import load
from ..simd.lanewise import convert, multiply_then_add, reinterpret
from ..simd.span import Span, cast, copy, span_of, stack_span
from ..simd.target import LANES
from ..simd.vector import Vector
from ..state import Allocation, State
from .base import image_shape, require_cpu

#: The code with which `MixedLabels` reports a label that is no class.
_OUT_OF_RANGE = 1


class LabelOptions(NamedTuple):
    """Which output holds the labels, and how they become probabilities."""

    labels: str
    num_classes: int | None
    label_smoothing: float


class Mixture(NamedTuple):
    """What happens to one batch: each sample keeps `weight` of itself, and takes the rest from the one before."""

    weight: float = 1.0
    #: The rows and columns that are taken whole. Without them, all pixels are blended.
    box: tuple[slice, slice] | None = None


class Mixing(BuiltinOperation):
    """The base of `MixUp` and `CutMix`. It sees whole batches."""

    with_context = True
    _cuts = False
    #: Whether the planner has added the step that mixes the labels.
    _is_paired = False

    def __init__(
        self, *, alpha: float = 1.0, num_classes: int | None = None, label_smoothing: float = 0.0, labels: str = "label"
    ) -> None:
        self.alpha, self.num_classes, self.label_smoothing, self.labels = alpha, num_classes, label_smoothing, labels
        self._label_options()
        self._alpha()

    def _alpha(self) -> float:
        if real_number("alpha", self.alpha) <= 0:
            raise UsageError(f"alpha must be above 0, not {self.alpha}. To mix only some batches, use RandomApply")
        return float(self.alpha)

    def _label_options(self) -> LabelOptions:
        if not isinstance(self.labels, str):
            raise UsageError(f"labels must be the name of the output that holds them, not {self.labels!r}")
        num_classes = None if self.num_classes is None else whole_number("num_classes", self.num_classes, 1)
        return LabelOptions(self.labels, num_classes, probability("label_smoothing", self.label_smoothing))

    def _options(self) -> Sequence[tuple[float, Mixing]]:
        """The ways to mix a batch, each with its probability."""
        return [(1.0, self)]

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if not self._is_paired:
            raise PipelineError("it mixes whole batches and their labels, so it works only in a Loader's pipeline")
        name = dtype_name(previous_state.dtype)
        if (name != "uint8" and "float" not in name) or previous_state.is_ragged or not previous_state.nbytes:
            cure = ". Put it after NormalizeImage or Convert(np.float32)" * (name == "uint16")
            raise PipelineError(f"it mixes uint8 or float data of one shape, but is given {previous_state}{cure}")
        self._state = previous_state
        self._ways = [(chance, option._cuts, option._alpha()) for chance, option in self._options()]
        self._size = (
            image_shape(frame_state(self, previous_state))[:2] if any(cuts for _, cuts, _ in self._ways) else (0, 0)
        )
        self._needs_declared_shape = any(self._size)
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        def mix(images: Any, dst: None, context: Context) -> Any:
            mixture = self._draw(int(context.keys[0]))
            return images if mixture.weight == 1 else _mixed(images, self._state, mixture)

        return mix

    def _draw(self, key: int) -> Mixture:
        """Decide how a batch is mixed. `key` is the random key of its first sample."""
        generator = np.random.default_rng(key)
        choice = generator.random()
        for chance, cuts, alpha in self._ways:
            if (choice := choice - chance) < 0:
                weight = float(generator.beta(alpha, alpha))
                return _cut(generator, weight, *self._size) if cuts else Mixture(weight)
        return Mixture()


class MixUp(Mixing, builtin="MixUp"):
    """Blends each image with the one before it in the batch, and their labels likewise.

    Put it in the images' pipeline only. The labels come out as float32 of shape (B, num_classes).

    Args:
        alpha: Each batch draws its weight from Beta(alpha, alpha).
        num_classes: By default, the number of class names in the file.
        label_smoothing: The share of each label that is spread over all classes.
        labels: The output that holds the labels: class numbers, or a probability for each class.
    """

    takes_any_size = True


class CutMix(Mixing, builtin="CutMix"):
    """Pastes a box from the image before it in the batch into each image, and mixes their labels by area.

    Put it in the images' pipeline only. The labels come out as float32 of shape (B, num_classes).

    Args:
        alpha: Each batch draws the share that stays from Beta(alpha, alpha), before the box is clipped.
        num_classes: By default, the number of class names in the file.
        label_smoothing: The share of each label that is spread over all classes.
        labels: The output that holds the labels: class numbers, or a probability for each class.
    """

    _cuts = True


def _cut(generator: np.random.Generator, weight: float, height: int, width: int) -> Mixture:
    """Draw `CutMix`'s box. Clipping it to the image changes its area, so the weight is worked out again."""

    def span(side: int) -> slice:
        centre, reach = int(generator.integers(side)), int(0.5 * math.sqrt(1 - weight) * side)
        return slice(max(centre - reach, 0), min(centre + reach, side))

    rows, columns = span(height), span(width)
    return Mixture(1 - (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width), (rows, columns))


def _mixed(images: Any, state: State, mixture: Mixture) -> Any:
    """Mix a batch with a kernel if its dtype and memory allow that, and otherwise with torch."""
    number_format = format_of(state.dtype)
    if state.on_cpu and number_format is not None:
        array, planar = to_array(images), state.layout == "chw"
        if planar and array.ndim >= 4 and not array.flags.c_contiguous:
            array, planar = np.moveaxis(array, state._channel_axis, -1), False
        if array.flags.c_contiguous and array.flags.writeable:
            _mix_in_place(array, planar, mixture, number_format)
            return images
    result = _mixed_by_torch(to_tensor(images, state.dtype), state.layout == "chw", mixture)
    return result if is_tensor(images) else to_array(result)


def _mix_in_place(array: Array, planar: bool, mixture: Mixture, number_format: int) -> None:
    flat = array.reshape(len(array), -1).view(np.uint8)
    if mixture.box is None:
        blend_neighbours(flat, flat[-1].copy(), flat, np.full(len(flat), mixture.weight), number_format, False)
        return
    rows, columns = mixture.box
    *outer, height, width = array.shape[1:] if planar else array.shape[1:-1]
    planes = math.prod(outer)
    pixel_size = flat.shape[1] // (planes * height * width)
    lines = np.add.outer(np.arange(planes) * height, np.arange(rows.start, rows.stop)).ravel()
    starts = (lines * width + columns.start) * pixel_size
    paste_neighbours(flat, flat[-1].copy(), starts, (columns.stop - columns.start) * pixel_size)


def _mixed_by_torch(images: Any, planar: bool, mixture: Mixture) -> Any:
    if mixture.box is not None:
        box = (..., *mixture.box) if planar else (..., *mixture.box, slice(None))
        images[box] = images[box].roll(1, 0)
        return images
    if images.is_floating_point():
        return images.lerp_(images.roll(1, 0), 1 - mixture.weight)
    levels = images.float()
    return images.copy_(levels.lerp_(levels.roll(1, 0), 1 - mixture.weight).add_(0.5))


class MixedLabels(BuiltinOperation, builtin="MixedLabels"):
    """Mixes the labels as `mixing`, the planned step of the images, mixes those."""

    with_context = True

    def __init__(self, mixing: Mixing) -> None:
        self._mixing = mixing
        _, self._num_classes, self._smoothing = mixing._label_options()

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        shape, is_whole = previous_state.shape, "int" in dtype_name(previous_state.dtype)
        self._are_numbers, self._dtype = is_whole and shape in ((), (1,)), previous_state.dtype
        if self._are_numbers:
            self._count = self._num_classes or len(self._source.storage.description.classes or ())
            if not self._count:
                raise PipelineError("the file stores no class names to count. Give num_classes")
        elif len(shape) == 1 and shape[0] == (self._num_classes or max(shape[0], 2)):
            self._count = shape[0]
        else:
            raise PipelineError(
                f"labels are whole numbers, or a probability for each of num_classes={self._num_classes}; "
                f"these are {previous_state}"
            )
        dtype = torch_dtype(np.float32) if previous_state.is_tensor else np.dtype(np.float32)
        return replace(previous_state, shape=(self._count,), dtype=dtype), None

    def generate_code(self) -> Callable[..., Any]:
        def mix(labels: Any, dst: None, context: Context) -> Any:
            weight = self._mixing._draw(int(context.keys[0]) ^ self._stream ^ self._mixing._stream).weight
            own, other = weight * (1 - self._smoothing), (1 - weight) * (1 - self._smoothing)
            mixed = np.full((len(labels), self._count), self._smoothing / self._count, np.float32)
            if self._are_numbers:
                numbers, rows = self._checked(to_array(labels).reshape(-1), context), np.arange(len(labels))
                mixed[rows, numbers] += own
                mixed[rows, np.roll(numbers, 1)] += other
            else:
                shares = to_array(to_tensor(labels, self._dtype).float())
                mixed += own * shares + other * np.roll(shares, 1, axis=0)
            return to_tensor(mixed, np.float32) if is_tensor(labels) else mixed

        return mix

    def describe_error(self, code: int, value: int) -> str:
        return f"the label {value} is outside 0 to {self._count - 1}, since num_classes is {self._count}"

    def _describe(self) -> str:
        return self._mixing._describe()

    def _checked(self, numbers: Array, context: Context) -> Array:
        for sample in np.flatnonzero((numbers < 0) | (numbers >= self._count))[:1].tolist():
            context.fail(sample, _OUT_OF_RANGE, numbers.astype(np.int64)[sample])
            return np.zeros_like(numbers)
        return numbers


@inline
def _as_floats(data: Span, at: int, number_format: int) -> Vector:
    """`LANES` numbers of a span of bytes, from number `at` on, as float32."""
    if number_format == FLOAT32:
        return load(cast(data, np.float32), at, LANES)
    if number_format == UINT8:
        return convert(load(data, at, LANES), np.float32)
    bits = convert(load(cast(data, np.uint16), at, LANES), np.uint32)
    if number_format == BFLOAT16:
        return reinterpret(bits << 16, np.float32)
    # With its bits moved to float32's places, a finite float16 is too small by 2**112: the exponents' biases differ.
    return reinterpret((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13, np.float32) * 2.0**112


@kernel
def blend_neighbours(images: Array, last: Array, dst: Array, weights: Array, number_format: int, as_ffcv: bool) -> None:
    """Blend each image with the one before it, and the first with `last`. Each keeps its weight of itself.

    Images are rows of bytes. `dst` may be `images`, if `last` is a copy. `MixUp` rounds uint8 levels to the
    nearest. With `as_ffcv` they are rounded down, as `ImageMixup` does.
    """
    own_rest, other_rest = stack_span(BYTES), stack_span(BYTES)
    for sample in range(len(images) - 1, -1, -1):  # Backwards, so that the image before is not yet overwritten.
        image, before = span_of(images[sample]), span_of(images[sample - 1]) if sample else span_of(last)
        target, weight = span_of(dst[sample]), weights[sample]
        whole = len(image) - len(image) % (LANES * item_size(number_format))
        _blend_any(image[:whole], before, target, weight, number_format, as_ffcv)
        if whole < len(image):  # The last numbers do not fill a vector, so they go through spare buffers.
            copy(image[whole:], own_rest)
            copy(before[whole:], other_rest)
            _blend_any(own_rest, other_rest, own_rest, weight, number_format, as_ffcv)
            copy(own_rest[: len(image) - whole], target[whole:])


@routine
def _blend_any(image: Span, before: Span, target: Span, weight: float, number_format: int, as_ffcv: bool) -> None:
    """Call `_blend` with a constant format, so that LLVM makes a loop without branches for each."""
    if number_format == UINT8:
        _blend(image, before, target, weight, UINT8, as_ffcv)
    elif number_format == FLOAT32:
        _blend(image, before, target, weight, FLOAT32, as_ffcv)
    elif number_format == FLOAT16:
        _blend(image, before, target, weight, FLOAT16, False)
    else:
        _blend(image, before, target, weight, BFLOAT16, False)


@inline
def _blend(image: Span, before: Span, target: Span, weight: float, number_format: int, as_ffcv: bool) -> None:
    rounding = 0.5 if number_format == UINT8 else 0.0
    for at in range(0, len(image) // item_size(number_format), LANES):
        own, other = _as_floats(image, at, number_format), _as_floats(before, at, number_format)
        if as_ffcv:
            # A fused multiply-add rounds differently, which would change a level here and there on some CPUs.
            mixed = multiply_then_add(own - other, weight, other)
        else:
            mixed = own * weight + (other * (1 - weight) + rounding)
        put(target, at, mixed, number_format)


@kernel
def paste_neighbours(images: Array, last: Array, starts: Array, size: int) -> None:
    """Copy `size` bytes at each of `starts` into each image from the one before it, and into the first from `last`."""
    for sample in range(len(images) - 1, -1, -1):
        image, other = span_of(images[sample]), span_of(images[sample - 1]) if sample else span_of(last)
        for start in starts:
            copy(other[start : start + size], image[start:])
