"""`MixUp` and `CutMix`. The labels' half of their work is in `mixed_labels`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.arguments import probability, real_number, whole_number
from ...dataset_format.errors import PipelineError, UsageError
from ...dataset_format.layout import Array
from ..builtin import BuiltinOperation
from ..context import Context
from ..imaging.formats import format_of
from ..imaging.mix import blend_neighbours, paste_neighbours
from ..interop import dtype_name, is_tensor, to_array, to_tensor
from ..state import Allocation, State
from .image_state import image_shape


class Target(NamedTuple):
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
    """A whole-batch step. The planner adds its counterpart to the labels' pipeline."""

    with_context = True
    _cuts = False
    #: Set by the planner, which thereby vouches that the labels are mixed too.
    _is_paired = False

    def __init__(
        self, *, alpha: float = 1.0, num_classes: int | None = None, label_smoothing: float = 0.0, labels: str = "label"
    ) -> None:
        self.alpha, self.num_classes, self.label_smoothing, self.labels = alpha, num_classes, label_smoothing, labels
        self._target()
        self._alpha()

    def _alpha(self) -> float:
        if real_number("alpha", self.alpha) <= 0:
            raise UsageError(f"alpha must be above 0, not {self.alpha}. To mix only some batches, use RandomApply")
        return float(self.alpha)

    def _target(self) -> Target:
        if not isinstance(self.labels, str):
            raise UsageError(f"labels must be the name of the output that holds them, not {self.labels!r}")
        num_classes = None if self.num_classes is None else whole_number("num_classes", self.num_classes, 1)
        return Target(self.labels, num_classes, probability("label_smoothing", self.label_smoothing))

    def _options(self) -> Sequence[tuple[float, Mixing]]:
        """The ways to mix a batch, each with its probability."""
        return [(1.0, self)]

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if not self._is_paired:
            raise PipelineError("it mixes whole batches and their labels, so it works only in a Loader's pipeline")
        name = dtype_name(previous_state.dtype)
        if (name != "uint8" and "float" not in name) or previous_state.is_ragged or not previous_state.nbytes:
            raise PipelineError(f"it mixes uint8 or float data of one shape, but is given {previous_state}")
        self._state = previous_state
        self._ways = [(chance, option._cuts, option._alpha()) for chance, option in self._options()]
        self._size = image_shape(previous_state)[:2] if any(cuts for _, cuts, _ in self._ways) else (0, 0)
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        def mix(images: Any, dst: None, context: Context) -> Any:
            mixture = self._draw(int(context.keys[0]))
            return images if mixture.weight == 1 else _mixed(images, self._state, mixture)

        return mix

    def _draw(self, key: int) -> Mixture:
        """`key` is that of the batch's first sample."""
        generator = np.random.default_rng(key)
        choice = generator.random()
        for chance, cuts, alpha in self._ways:
            if (choice := choice - chance) < 0:
                weight = float(generator.beta(alpha, alpha))
                return _cut(generator, weight, *self._size) if cuts else Mixture(weight)
        return Mixture()


class MixUp(Mixing):
    """Blends each image with the one before it in the batch, and their labels likewise.

    Put it in the images' pipeline only. The labels come out as float32 of shape (B, num_classes).

    Args:
        alpha: Each batch draws its weight from Beta(alpha, alpha).
        num_classes: By default, the number of class names in the file.
        label_smoothing: The share of each label that is spread over all classes.
        labels: The output that holds the labels: class numbers, or a probability for each class.
    """


class CutMix(Mixing):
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
    def span(side: int) -> slice:
        centre, reach = int(generator.integers(side)), int(0.5 * math.sqrt(1 - weight) * side)
        return slice(max(centre - reach, 0), min(centre + reach, side))

    rows, columns = span(height), span(width)
    return Mixture(1 - (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width), (rows, columns))


def _mixed(images: Any, state: State, mixture: Mixture) -> Any:
    number_format = format_of(state.dtype)
    if state.on_cpu and number_format is not None:
        array, planar = to_array(images), state.layout == "chw"
        if planar and not array.flags.c_contiguous:
            array, planar = array.transpose(0, 2, 3, 1), False
        if array.flags.c_contiguous and array.flags.writeable:
            _mix_in_place(array, planar, mixture, number_format)
            return images
    result = _mixed_by_torch(to_tensor(images, state.dtype), state.layout == "chw", mixture)
    return result if is_tensor(images) else to_array(result)


def _mix_in_place(array: Array, planar: bool, mixture: Mixture, number_format: int) -> None:
    flat = array.reshape(len(array), -1).view(np.uint8)
    if mixture.box is None:
        blend_neighbours(flat, flat[-1].copy(), mixture.weight, number_format)
        return
    rows, columns = mixture.box
    planes, height, width = array.shape[1:] if planar else (1, *array.shape[1:3])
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
