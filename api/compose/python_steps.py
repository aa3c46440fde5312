"""The steps that have no compiled counterpart: calling them, and trying them out to learn what they return."""

from __future__ import annotations

import copy
import random
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..dataset_format.common.errors import PipelineError, UsageError
from ..pipeline.clips import clip_of
from ..pipeline.interop.keyed_torch import KeyedTorch, takes_rng
from ..pipeline.state import Allocation, State
from ..pipeline.transforms.base import leaving_no_draws
from ..pipeline.transforms.python_transform import PythonTransform
from .steps import keeps_geometry, kind_of, kinds_within, name_of

Size = tuple[int, int]

#: Steps are tried on images of these sizes while the real ones are unknown. They are large enough for usual crops.
TRIAL_SIZES = ((528, 640), (672, 544))
#: How often steps are tried, to see whether the size of their result is random.
_SIZE_TRIALS = 8
_MIXING = "mixes the images and labels of a batch. Leave it out, and append stoker.transforms.{} to the pipeline"
#: The steps that cannot do their work on an image alone, and what to do about each.
_NEED_TARGETS = {
    "MixUp": _MIXING.format("MixUp"),
    "CutMix": _MIXING.format("CutMix"),
    "RandomIoUCrop": (
        "needs the boxes, so the decoder must do it. Only conversions, flips and a RandomZoomOut whose fill is no dict "
        "may come before it, and Resize((height, width)) must follow it. Move colour steps behind those"
    ),
    "SanitizeBoundingBoxes": "works on boxes. Leave it out: BoxValidDecoder tells which boxes are left",
    "ClampBoundingBoxes": "works on boxes. Leave it out: BoxDecoder clips them to the image",
    "ConvertBoundingBoxFormat": "works on boxes. Leave it out, and convert them with torchvision.ops.box_convert",
}


class Form(NamedTuple):
    """What a step of the user's transform is given: "pil", "tensor" or "image" (torchvision's `tv_tensors.Image`)."""

    kind: str
    dtype: torch.dtype = torch.uint8


class PythonSteps:
    """Calls steps in turn, on a PIL image or a CHW tensor.

    If `returns_image`, a resulting tensor gets its channels last, as the compiled steps that follow need it.
    """

    def __init__(self, steps: Sequence[Any], form: Form, returns_image: bool = False) -> None:
        self._steps, self._form, self._returns_image = steps, form, returns_image
        self._wants_rng = [takes_rng(step) for step in steps]
        self.__name__ = ", ".join(map(name_of, steps))

    def run(self, value: Any, rng: np.random.Generator) -> Any:
        if self._form.kind != "pil":
            value = value.contiguous()  # Steps may call `view`, which works on the result of torchvision's `ToTensor`.
        if self._form.kind == "image":
            value = sys.modules["torchvision.tv_tensors"].Image(value)
        for step, wants_rng in zip(self._steps, self._wants_rng, strict=True):
            value = step(value, rng=rng) if wants_rng else step(value)
        return value

    def __call__(self, value: Any, rng: np.random.Generator) -> Any:
        result = self.run(value, rng)
        if isinstance(result, list | tuple | dict):
            raise PipelineError(
                f"it returns a {type(result).__name__}, but an output is one tensor. End the transform with a step "
                "that stacks them, or make each view an output of its own: "
                "{'view': PipelineSpec('image', transforms=from_torchvision(...))}"
            )
        if isinstance(result, torch.Tensor) and self._returns_image:
            return result.as_subclass(torch.Tensor).movedim(0, -1)
        return result


class Trial(NamedTuple):
    """What some steps returned for made-up images."""

    #: None if the result is not an image that compiled steps can take, or if the steps failed.
    form: Form | None
    #: None if it varies.
    size: Size | None = None


def try_steps(steps: Sequence[Any], form: Form, size: Size, checks_size: bool) -> Trial:
    """Try steps on RGB images of this size or, if they refuse those, on gray ones."""
    steps = [_with_even_chances(step) for step in steps]
    for channels in (3, 1):
        try:
            found = set()
            with leaving_no_draws(), warnings.catch_warnings(action="ignore"):
                for number in range(_SIZE_TRIALS if checks_size else 1):
                    image, rng = _made_up(form, size, channels, number), np.random.default_rng(number)
                    random.seed(number)  # All ranks must come to the same translation.
                    np.random.seed(number)
                    with KeyedTorch(number):
                        found.add(_described(PythonSteps(steps, form).run(image, rng)))
                    if len(found) > 1:
                        break
        except Exception:  # The loader tries them again on the real shape, and reports what they raise then.
            continue
        forms = {trial.form for trial in found}
        return found.pop() if len(found) == 1 else Trial(forms.pop() if len(forms) == 1 else None)
    return Trial(None)


def fixed_size(steps: Sequence[Any], form: Form) -> Size | None:
    """The size that steps give images of any size, or None if there is none."""
    first, second = (try_steps(steps, form, size, False).size for size in TRIAL_SIZES)
    return first if first == second else None


def _with_even_chances(step: Any) -> Any:
    """A few trials would miss a size that is seldom chosen."""
    kind = kind_of(step)
    if kind not in ("RandomApply", "RandomZoomOut", "RandomChoice") or step.p in (None, 0, 1):
        return step
    step = copy.copy(step)
    step.p = [float(chance > 0) for chance in step.p] if kind == "RandomChoice" else 0.5
    return step


def _made_up(form: Form, size: Size, channels: int, number: int) -> Any:
    """Noise with a black border, whose width depends on `number`, in case a step crops to an image's content."""
    pixels = np.random.default_rng(number).integers(0, 256, (*size, channels), np.uint8)
    pixels[:number] = pixels[:, :number] = 0
    if form.kind == "pil":
        return Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    return (tensor / 255 if form.dtype.is_floating_point else tensor).to(form.dtype)


def _described(result: Any) -> Trial:
    if isinstance(result, Image.Image) and result.mode in ("RGB", "L"):
        return Trial(Form("pil"), (result.height, result.width))
    if isinstance(result, torch.Tensor) and result.ndim == 3 and len(result) in (1, 3):
        kind = "image" if type(result).__module__.startswith("torchvision") else "tensor"
        return Trial(Form(kind, result.dtype), (result.shape[1], result.shape[2]))
    return Trial(None)


def python_transform(
    steps: Sequence[Any], form: Form, returns_image: bool, kind: type[PythonTransform] = PythonTransform
) -> PythonTransform:
    """An operation that runs steps. A result that is not an image for later steps is passed on with its own axes."""
    for name in (name for step in steps for name in kinds_within(step) if name in _NEED_TARGETS):
        raise UsageError(f"from_torchvision: {name} {_NEED_TARGETS[name]}")
    function = PythonSteps(steps, form, returns_image)
    given = "pil" if form.kind == "pil" else "tensor"
    operation = kind(function, input=given, layout="hwc" if returns_image else "chw")
    operation.keeps_geometry = returns_image and all(map(keeps_geometry, steps))
    operation._replay_advice = (
        "If the step leaves every pixel in its place, set its attribute keeps_geometry to True before calling "
        "from_torchvision. Otherwise start with the crop or resize and use geometric steps that are compiled"
    )
    operation._trial_advice = (
        "The transform must work on one image: a PIL image if from_torchvision is given input='pil', or a uint8 "
        "tensor if it is given input='tensor'"
    )
    return operation


class FullSizeTransform(PythonTransform, builtin="PythonTransform"):
    """A `PythonTransform` that gets each whole image, whatever its size, and returns one size for all.

    It is tried on the file's first image, since a made-up one may be too small for its crop. A video may be too long
    to read for that, so for clips it is tried on a made-up frame as large as the largest.
    """

    _makes_trial = False

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if clip_of(self._source) is None:
            first = self._source.storage.sample_with(0, self._source.number)
            self.example = self.field.pixels(first.record(self._source.number), first.read)
        return super().declare_state_and_memory(previous_state)

    def _describe(self) -> str:
        return f"{super()._describe()} on the full-size image"
