"""`Translator`: turns a list of steps into operations, for images that are decoded already and have one size.

Compiled steps work on uint8 pixels with their channels last, whatever the user's steps would hold at that place. So
a conversion to a tensor emits nothing, and a conversion to floats is put off for as long as possible. It is then one
multiplication and addition together with `Normalize`, which the decoder can often do as it writes its pixels.
"""

from __future__ import annotations

import copy
import itertools
import logging
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..dataset_format.common.errors import PipelineError, UsageError
from ..dataset_format.common.memory import Array
from ..pipeline.branching import RandomApply, RandomChoice
from ..pipeline.imaging.options import Fill, fill_values
from ..pipeline.operation import Operation
from ..pipeline.transforms import crop, resize
from ..pipeline.transforms.base import GeometricTransform
from ..pipeline.transforms.channels import ConvertMode
from ..pipeline.transforms.erasing import RandomErasing
from ..pipeline.transforms.flip import RandomHorizontalFlip
from ..pipeline.transforms.normalize import NormalizeImage
from .pixel_steps import pixel_operations
from .python_steps import TRIAL_SIZES, Form, Size, fixed_size, python_transform, try_steps
from .steps import (
    CHOICES,
    CONVERSIONS,
    FLIPS,
    RANDOM_RESIZED_CROPS,
    TO_TENSOR,
    AsTensor,
    flattened,
    is_v2,
    kind_of,
    may_resize,
    name_of,
    require,
    size_of,
)

_logger = logging.getLogger(__name__)

_TIMM_ERASING_VALUES = {"": 0.0, "const": 0.0, "pixel": "random", "rand": "random-color"}
_CROPS = ("CenterCrop", "RandomCrop", "Pad", "timm.CenterCropOrPad")
#: `RandomOrder` becomes a choice among all orders, if it has no more steps than this.
_MOST_ORDERED_STEPS = 4
#: Two sizes that any crop fits in.
_HUGE_SIZES = ((1 << 16, 1 << 17), (1 << 18, 1 << 17))


class Deferred(NamedTuple):
    """A conversion that has not been emitted yet. The user's values are `(level - mean) / std`."""

    mean: Array
    std: Array

    @property
    def is_unit(self) -> bool:
        """Whether the values run from 0 to 1, as torchvision's colour transforms expect of floats."""
        return not self.mean.any() and bool((self.std == 255).all())


class Translator:
    """Collects `operations`, and knows what the user's next step would be given.

    A step that cannot be compiled raises `UsageError` inside this class, and then runs as Python.
    """

    def __init__(self, form: Form, size: Size | None = None) -> None:
        self.operations: list[Operation] = []
        #: None once a step has returned something other than an image.
        self.form: Form | None = form
        #: None if it is that of the file's images.
        self.size = size
        self.deferred: Deferred | None = None

    def add_all(self, steps: Sequence[Any]) -> None:
        done = 0
        while done < len(steps):
            done += self.add_next(steps[done:])

    def add_next(self, steps: Sequence[Any]) -> int:
        """Translate the first of the steps, and any that must run in Python with it. Returns their number."""
        if self.add_compiled(steps[0]):
            return 1
        self.settle()
        assert self.form is not None
        # Samples are handed on in buffers of one shape. So a step that returns several crops, or a random size, keeps
        # the steps after it in Python until the result is one image of one size again.
        for count in range(1, len(steps) + 1):
            is_resized_later = any(may_resize(step) for step in steps[count:])
            trial = try_steps(steps[:count], self.form, self.size or TRIAL_SIZES[0], is_resized_later)
            if trial.size is not None:
                break
        self.operations.append(python_transform(steps[:count], self.form, trial.form is not None))
        if self.size is None and trial.size is not None:  # It may depend on the size of the made-up image.
            trial = trial._replace(size=fixed_size(steps[:count], self.form))
        self.form, self.size = trial
        return count

    def add_compiled(self, step: Any) -> bool:
        """Add the step's counterpart, if it has one. If not, nothing is changed."""
        attempt = self._copy()
        try:
            attempt._translate(step)
        except (UsageError, PipelineError) as error:
            _logger.debug("%s is not compiled: %s", name_of(step), error)
            return False
        self._take(attempt)
        return True

    def settle(self) -> None:
        """Emit the deferred conversion, so that the pipeline holds the values that the user's steps would."""
        if self.deferred is not None:
            assert self.form is not None
            self.operations.append(NormalizeImage(*self.deferred, self.form.dtype, scale=1))
            self.deferred = None

    def interpolation_of(self, step: Any) -> Any:
        """A resizing step's interpolation, if the step resamples as Pillow does."""
        name = getattr(step.interpolation, "value", step.interpolation)
        if self._form.kind != "pil" and name != "nearest-exact":
            require(name not in ("nearest", 0), "on tensors, 'nearest' picks other pixels than Pillow's")
            require(getattr(step, "antialias", True) is True, "tensors are resized without antialiasing")
        return step.interpolation

    @property
    def holds_levels(self) -> bool:
        """Whether the pipeline holds uint8 pixels, of which the user's values are a linear function."""
        return self.deferred is not None or self._form.dtype == torch.uint8

    @property
    def _form(self) -> Form:
        assert self.form is not None
        return self.form

    def _copy(self) -> Translator:
        other = copy.copy(self)
        other.operations = []
        return other

    def _take(self, other: Translator) -> None:
        self.operations += other.operations
        self.form, self.size, self.deferred = other.form, other.size, other.deferred

    def _emit(self, operation: Operation) -> None:
        self.operations.append(operation)
        if isinstance(operation, GeometricTransform):
            # If the size is unknown, the result's is known only if it does not depend on it.
            sizes = {operation._move_for(*size)[1:3] for size in ([self.size] if self.size else _HUGE_SIZES)}
            self.size = sizes.pop() if len(sizes) == 1 else None

    def _translate(self, step: Any) -> None:
        kind = "PILToTensor" if isinstance(step, AsTensor) else kind_of(step)
        if kind in CONVERSIONS:
            self._convert(step, kind)
        elif kind in FLIPS:
            self._emit((RandomHorizontalFlip if kind == FLIPS[0] else crop.RandomVerticalFlip)(step.p))
        elif kind in _CROPS:
            self._crop(step, kind)
        elif kind == "Resize" or kind in RANDOM_RESIZED_CROPS:
            self._resize(step, kind)
        elif kind in ("RandomErasing", "timm.RandomErasing"):
            self._erase(step, kind)
        elif kind in CHOICES:
            self._branch(step, kind)
        else:
            require(kind is not None, "it is not one of torchvision's or timm's steps, or it overrides one")
            require(self.holds_levels and (self.deferred is None or self.deferred.is_unit), "it needs 8-bit pixels")
            scale = 1 if self.deferred is None else 255
            for operation in pixel_operations(step, str(kind), scale, is_pil=self._form.kind == "pil"):
                self._emit(operation)

    def _convert(self, step: Any, kind: str) -> None:
        form, is_pil = self._form, self._form.kind == "pil"
        if kind == "ToImage":
            self.form = form._replace(kind="image")
        elif kind in TO_TENSOR and is_pil:
            self.form = Form("tensor")
            if kind in ("ToTensor", "timm.MaybeToTensor"):
                self._change_dtype(torch.get_default_dtype(), True)
            elif kind == "timm.ToTensor":
                self._change_dtype(step.dtype, False)
        elif kind in TO_TENSOR:
            require(is_v2(step) or "Maybe" in kind or isinstance(step, AsTensor), "it needs a PIL image")
        elif is_pil:
            require(is_v2(step) and kind != "Normalize", "it needs a tensor")  # v2's steps pass over other types.
        elif kind == "ToPureTensor":
            self.form = form._replace(kind="tensor")
        elif kind == "ToPILImage":
            require(step.mode is None, "it names a mode")
            self._change_dtype(torch.uint8, True)
            self.form = Form("pil")
        elif kind == "Normalize":
            self._normalize(step)
        else:
            self._change_dtype(self._own_dtype(step.dtype), getattr(step, "scale", True))

    def _own_dtype(self, dtype: Any) -> Any:
        """`ToDtype` may have a dict with a dtype for each type of input, in which None changes nothing."""
        if not isinstance(dtype, dict):
            return dtype
        own_type = sys.modules["torchvision.tv_tensors"].Image if self._form.kind == "image" else torch.Tensor
        require(own_type in dtype or "others" in dtype, "it has no dtype for the image")
        return dtype.get(own_type, dtype.get("others")) or self._form.dtype

    def _change_dtype(self, dtype: Any, scales: bool) -> None:
        if dtype == self._form.dtype:
            return
        require(isinstance(dtype, torch.dtype) and self.holds_levels, "it needs one dtype, and 8-bit pixels")
        if not dtype.is_floating_point:
            is_undone = dtype == torch.uint8 and scales and self.deferred is not None and self.deferred.is_unit
            require(is_undone, f"it converts to {dtype}")
            self.deferred = None
        elif self.deferred is None:
            self.deferred = Deferred(np.zeros(1), np.full(1, 255.0 if scales else 1.0))
        self.form = self._form._replace(dtype=dtype)

    def _normalize(self, step: Any) -> None:
        require(self._form.dtype.is_floating_point, "it needs floats")
        before = self.deferred
        if before is None:  # After other work on floats, there is no conversion that it could become a part of.
            raise UsageError("its input is no longer 8-bit pixels")
        mean, std = _per_channel(step.mean), _per_channel(step.std)
        require(bool((std > 0).all()), "std must be above 0")
        require(len({len(numbers) for numbers in (mean, std, *before)} - {1}) <= 1, "its statistics differ in length")
        self.deferred = Deferred(before.mean + mean * before.std, before.std * std)

    def _painted(self, value: Any) -> Fill:
        """A colour of the user's as the pipeline holds it. The deferred conversion is emitted unless it is a level."""
        values = np.array(fill_values(value))
        if self.deferred is not None and self.deferred.is_unit and np.isin(values, (0, 1)).all():
            values = values * 255
        else:
            self.settle()
        return list(values.tolist())

    def _crop(self, step: Any, kind: str) -> None:
        if kind == "Pad":
            self._emit(crop.Pad(step.padding, self._painted(step.fill), step.padding_mode))
            return
        size = size_of(step)
        is_inside = self.size is not None and size[0] <= self.size[0] and size[1] <= self.size[1]
        if kind == "RandomCrop":
            padding = step.padding
            if padding is not None and is_v2(step):  # It holds them as (left, right, top, bottom).
                padding = [padding[side] for side in (0, 2, 1, 3)]
            is_padded = padding is not None or (step.pad_if_needed and not is_inside)
            # v1 pads twice if it must, so that its second border mirrors the first.
            require(
                is_v2(step) or padding is None or not step.pad_if_needed or step.padding_mode in ("constant", "edge"),
                "it may mirror its own padding",
            )
            fill = self._painted(step.fill) if is_padded and step.padding_mode == "constant" else 0
            self._emit(crop.RandomCrop(size, padding, step.pad_if_needed, fill, step.padding_mode))
            return
        require(is_inside or kind == "CenterCrop", "it may pad")
        if not is_inside:
            self._painted(0)
        self._emit(crop.CenterCrop(size))

    def _resize(self, step: Any, kind: str) -> None:
        require(self.holds_levels, "it needs 8-bit pixels")
        interpolation = self.interpolation_of(step)
        if kind == "Resize":
            self._emit(resize.Resize(step.size, interpolation, step.max_size))
        else:
            self._emit(resize.RandomResizedCrop(step.scale, step.ratio, size_of(step), interpolation))

    def _erase(self, step: Any, kind: str) -> None:
        require(self._form.kind != "pil" or is_v2(step), "it needs a tensor")
        value: Any = _TIMM_ERASING_VALUES.get(step.mode) if kind.startswith("timm") else step.value
        if value is None or isinstance(value, str):
            require(self._form.dtype.is_floating_point, "its noise needs floats")
            self.settle()
            value = value or "random"
        else:
            value = self._painted(value)
        if kind == "RandomErasing":
            self._emit(RandomErasing(step.p, step.scale, step.ratio, value))
            return
        # timm erases some number of rectangles, which share the area.
        ratio = [math.exp(bound) for bound in step.log_aspect_ratio]
        require(1 <= step.min_count <= step.max_count, "it may erase no rectangle")

        def erasing(p: float, count: int) -> Operation:
            return RandomErasing(p, (step.min_area / count, step.max_area / count), ratio, value)

        if step.max_count == 1:
            self._emit(erasing(step.probability, 1))
        else:
            choices = [[erasing(1, count)] * count for count in range(step.min_count, step.max_count + 1)]
            self._emit_choice(choices, [step.probability / len(choices)] * len(choices))

    def _branch(self, step: Any, kind: str) -> None:
        if kind == "RandomApply":
            branches, chances = [[inner for child in step.transforms for inner in flattened(child)]], [step.p]
        elif kind == "RandomOrder":
            require(len(step.transforms) <= _MOST_ORDERED_STEPS, "it has too many orders")
            orders = itertools.permutations(step.transforms)
            branches = [[inner for child in order for inner in flattened(child)] for order in orders]
            chances = [1 / len(branches)] * len(branches)
        else:
            branches, weights = [flattened(child) for child in step.transforms], step.p or [1] * len(step.transforms)
            chances = [weight / sum(weights) for weight in weights]
        translated = self._branch_operations(branches)
        if translated is None:
            self.settle()  # Perhaps a branch needed the values themselves.
            translated = self._branch_operations(branches)
        require(translated is not None, "a branch changes the size, the channels or the type of the image")
        self._emit_choice(translated or [], chances)

    def _branch_operations(self, branches: list[list[Any]]) -> list[list[Operation]] | None:
        """The operations of each branch, or None unless all leave the images in the state in which they get them."""
        translated = []
        for steps in branches:
            branch = self._copy()
            branch.size = self.size or TRIAL_SIZES[0]
            branch.add_all(steps)
            if branch.form != self.form or branch.size != (self.size or TRIAL_SIZES[0]):
                return None
            modes = [operation.mode for operation in branch.operations if isinstance(operation, ConvertMode)]
            if branch.deferred is not self.deferred or modes[-1:] == ["L"]:
                return None
            translated.append(branch.operations)
        return translated

    def _emit_choice(self, branches: list[list[Operation]], chances: list[float]) -> None:
        """Take each sample through at most one branch."""
        taken = [(branch, chance) for branch, chance in zip(branches, chances, strict=True) if branch and chance > 0]
        total = min(sum(chance for _, chance in taken), 1.0)
        if len(taken) == 1:
            self._emit(RandomApply(taken[0][0], total))
        elif taken:
            children = [branch[0] if len(branch) == 1 else RandomApply(branch, 1.0) for branch, _ in taken]
            choice = RandomChoice(children, [chance for _, chance in taken])
            self._emit(choice if math.isclose(total, 1) else RandomApply([choice], total))


def _per_channel(statistic: Any) -> Array:
    rows = statistic if isinstance(statistic, list | tuple) else [statistic]
    parts = [torch.as_tensor(row, dtype=torch.float64, device="cpu") for row in rows]
    require(all(part.numel() == 1 or (part.ndim == 1 == len(parts)) for part in parts), "it varies from pixel to pixel")
    return torch.cat([part.ravel() for part in parts]).numpy()
