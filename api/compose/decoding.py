"""Chooses a translation's decoder: one that does the first crop or resize, or else one that gives whole images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..dataset_format.common.errors import PipelineError, UsageError
from ..fields.image import decoders, framing
from ..fields.image.field import ImageField
from ..fields.image.framed_decoders import (
    FramedDecoder,
    PaddedRGBImageDecoder,
    RandomCropRGBImageDecoder,
    ShortestSideRGBImageDecoder,
)
from ..pipeline.branching import Branching, RandomApply
from ..pipeline.imaging.options import Fill, fill_levels, fill_values
from ..pipeline.operation import Operation, StoredField
from ..pipeline.sizes import FrameRequest
from ..pipeline.transforms import reframing
from ..pipeline.transforms.channels import ConvertMode
from ..pipeline.transforms.crop import RandomCrop
from ..pipeline.transforms.python_transform import PythonTransform
from ..pipeline.transforms.resize import Resize
from .policies import is_either
from .python_steps import Form, FullSizeTransform, Size, fixed_size, python_transform
from .steps import (
    CONVERSIONS,
    FLIPS,
    MODE_CHANGES,
    RANDOM_RESIZED_CROPS,
    AsTensor,
    kind_of,
    may_resize,
    name_of,
    size_of,
)
from .translator import Translator

_CENTRAL_CROPS = ("CenterCrop", "timm.CenterCropOrPad")
_DECODER_STEPS = (*RANDOM_RESIZED_CROPS, *_CENTRAL_CROPS, "Resize", "RandomCrop", "timm.ResizeKeepRatio")
#: Steps that run as Python, and give each image a size of its own.
_OWN_SIZES = ("RandomShortestSize", "RandomResize", "ScaleJitter")
_CANNOT_STACK = (
    "The transform does not give all images one size. Add a crop, or a Resize to a height and a width{}. For padded "
    "batches, start a pipeline with PaddedRGBImageDecoder or ShortestSideRGBImageDecoder(min_size, max_size)"
)


class CentralBoxDecoder(RandomCropRGBImageDecoder, builtin="CentralBoxDecoder"):
    """Decodes the box that `CenterCrop` cuts out, with a border where the image is too small for it."""

    _is_central = True


class KeptRatioDecoder(FramedDecoder, builtin="KeptRatioDecoder"):
    """Does timm's `ResizeKeepRatio`, until the image covers `box` or just fits inside it, and then a central crop."""

    _rule = framing.fit_and_crop

    def __init__(self, output_size: Size, box: Size, fits_inside: bool, fill: Fill, interpolation: Any) -> None:
        fill_levels(fill)
        self._set_interpolation(interpolation)
        self.output_size, self.box, self.fits_inside, self.fill = output_size, box, fits_inside, fill

    def _size(self) -> Size:
        return self.output_size

    def _rule_settings(self, request: FrameRequest) -> Sequence[int]:
        return *self.output_size, *self.box, self.fits_inside, False

    def _most_scale(self, tallest: int, widest: int) -> float:
        return 2 * max(tallest / self.box[0], widest / self.box[1])


class WholeImageDecoder(decoders.SimpleRGBImageDecoder, builtin="SimpleRGBImageDecoder"):
    """Decodes whole images, for the operations `uniform`, which follow it and may need images of one size.

    If the file's images differ in size, the operations `mixed` run in place of this decoder and of those. `obstacle`
    names a step that rules this out.
    """

    def __init__(self, uniform: Sequence[Operation], mixed: Sequence[Operation], obstacle: str | None = None) -> None:
        self.uniform, self.mixed, self.obstacle = list(uniform), list(mixed), obstacle

    def __repr__(self) -> str:
        return "WholeImageDecoder()"

    def _pipeline_for(self, source: StoredField, operations: list[Operation]) -> list[Operation]:
        if not isinstance(source.field, ImageField) or source.field.dtype != np.uint8:
            return operations  # This decoder then refuses the field.
        sides, end = [source.entry.range_of(side) for side in ("height", "width")], 1 + len(self.uniform)
        if all(side.low == side.high for side in sides) or operations[1:end] != self.uniform:
            return operations
        if self.obstacle is not None:
            raise PipelineError(
                f"{source.storage.name}, field {source.entry.name!r}: the images differ in size, also after "
                f"{self.obstacle}. {_CANNOT_STACK.format('')}"
            )
        return [*self.mixed, *operations[end:]]


def with_resizing_decoder(steps: list[Any], form: Form) -> Translator | None:
    """The translation in which the decoder does the first crop or resize, or None if it cannot.

    Conversions, flips and changes to gray or RGB may come before those, since they have the same effect afterwards.
    """
    translator, interpolation = Translator(form), None
    leading: list[Any] = []
    for position, step in enumerate(steps):
        kind = kind_of(step)
        if _can_wait(step):
            if not translator.add_compiled(step):
                return None
            continue
        if kind not in _DECODER_STEPS or not translator.holds_levels or len(leading) == 2:
            return None
        # A central crop can be half a pixel off the centre, so it is not the same after a flip.
        if kind in _CENTRAL_CROPS and any(kind_of(earlier) in FLIPS for earlier in steps[:position]):
            return None
        leading.append(step)
        try:
            if len(leading) == 1 and hasattr(step, "interpolation"):
                interpolation = translator.interpolation_of(step)
            decoder = _decoder_for(leading, interpolation, may_pad=_paints_alike(step, translator))
        except UsageError:
            return None
        if decoder is not None:
            translator.operations.insert(0, decoder)
            translator.size = size_of(step)
            translator.add_all(steps[position + 1 :])
            translator.settle()
            return translator
    return None


def _can_wait(step: Any) -> bool:
    return kind_of(step) in (*CONVERSIONS, *FLIPS, *MODE_CHANGES) or isinstance(step, AsTensor)


def _paints_alike(step: Any, translator: Translator) -> bool:
    """Whether a border that the decoder paints ends with the step's `fill`, after the steps that have had to wait."""
    levels = set(fill_values(getattr(step, "fill", 0)))
    if translator.deferred is not None:
        return translator.deferred.is_unit and levels == {0}
    return len(levels) == 1 or not any(isinstance(operation, ConvertMode) for operation in translator.operations)


def _decoder_for(leading: list[Any], interpolation: Any, may_pad: bool) -> Operation | None:
    """The decoder that does one or two steps, of which the first may resize with `interpolation`.

    `may_pad` is False if a decoder's border would get other values than the last step's.
    """
    first, last, kinds = leading[0], leading[-1], [kind_of(step) for step in leading]
    if kinds[0] in RANDOM_RESIZED_CROPS:
        interpolation = "random" if is_either(interpolation) else interpolation
        return decoders.RandomResizedCropRGBImageDecoder(
            size_of(first), first.scale, first.ratio, interpolation=interpolation
        )
    is_resize = kinds[0] == "Resize" and first.max_size is None
    if is_resize and np.size(first.size) == 2:
        return decoders.ResizeRGBImageDecoder(size_of(first), interpolation=interpolation)
    if kinds[-1] not in (*_CENTRAL_CROPS, "RandomCrop") or getattr(last, "padding", None) is not None:
        return None
    size, fill = size_of(last), getattr(last, "fill", 0)
    may_pad = may_pad and getattr(last, "padding_mode", "constant") == "constant"
    if kinds[0] == "timm.ResizeKeepRatio":
        is_plain = first.longest in (0, 1) and not (first.random_scale_prob or first.random_aspect_prob)
        if is_plain and may_pad and kinds[1] in _CENTRAL_CROPS:
            return KeptRatioDecoder(size, size_of(first), first.longest == 1, fill, interpolation)
        return None
    if len(leading) == 2 and not is_resize:
        return None
    resizing = {"resize_size": size_of(first)[0], "interpolation": interpolation} if is_resize else {}
    if is_resize and kinds[1] in _CENTRAL_CROPS and resizing["resize_size"] >= max(size):
        return decoders.ResizeCenterCropRGBImageDecoder(size, **resizing)
    if kinds[-1] == "RandomCrop" and not last.pad_if_needed:
        return RandomCropRGBImageDecoder(size, **resizing)
    padding = RandomCropRGBImageDecoder if kinds[-1] == "RandomCrop" else CentralBoxDecoder
    return padding(size, pad_if_needed=True, fill=fill, **resizing) if may_pad else None


def with_reframing(steps: list[Any], form: Form) -> Translator | None:
    """The translation of a detection recipe whose geometry the decoder does, or None if it is not one.

    Such a recipe has zoom-outs and IoU crops, then a resize, and then a crop, and stops as soon as the size is fixed.
    """
    translator, geometry = Translator(form), list[Operation]()
    for position, step in enumerate(steps):
        if _can_wait(step):
            if not translator.add_compiled(step):
                return None
            continue
        is_resized = bool(geometry) and isinstance(geometry[-1], reframing.ScaleJitter)
        try:
            if not (translator.holds_levels and _paints_alike(step, translator)):
                return None
            geometry.append(operation := _reframing_of(step, translator))
        except UsageError:
            return None
        if isinstance(operation, RandomCrop) or (isinstance(operation, Resize) and not is_resized):
            fills = {tuple(np.resize(fill_values(each.fill), 3)) for each in geometry if hasattr(each, "fill")}
            if len(geometry) == 1 or len(fills) > 1:
                return None
            translator.operations[:0], translator.size = [PaddedRGBImageDecoder(), *geometry], size_of(step)
            translator.add_all(steps[position + 1 :])
            translator.settle()
            return translator
        if is_resized:
            return None
    return None


def _reframing_of(step: Any, translator: Translator) -> Operation:
    """The counterpart of a step of such a recipe. Any other step raises `UsageError`."""
    kind = kind_of(step)
    if kind == "RandomZoomOut":
        return reframing.RandomZoomOut(step.fill, step.side_range, step.p)
    if kind == "RandomIoUCrop":
        ranges = step.min_scale, step.max_scale, step.min_aspect_ratio, step.max_aspect_ratio
        return reframing.RandomIoUCrop(*ranges, step.options, step.trials)
    if kind == "RandomApply" and [kind_of(child) for child in step.transforms] == ["RandomIoUCrop"]:
        return RandomApply([_reframing_of(step.transforms[0], translator)], step.p)
    if kind == "ScaleJitter":
        return reframing.ScaleJitter(tuple(step.target_size), step.scale_range, translator.interpolation_of(step))
    if kind == "Resize" and np.size(step.size) == 2:
        return Resize(size_of(step), translator.interpolation_of(step), step.max_size)
    if kind == "RandomCrop" and step.pad_if_needed and step.padding is None and step.padding_mode == "constant":
        return RandomCrop(size_of(step), pad_if_needed=True, fill=step.fill)
    raise UsageError("the decoder cannot do it")


def with_whole_images(steps: list[Any], form: Form) -> Translator:
    """The translation that starts by decoding whole images.

    Whether the file's images have one size is not known yet. In case they do not, the decoder is also given another
    way to do the steps up to the one that gives them one size.
    """
    translator, done = Translator(form), 0
    while done < len(steps) and translator.size is None:
        done += translator.add_next(steps[done:])
        # A Python step may have fixed the proportions, as by padding to a square. Any resize then gives one size.
        is_unknown = any(
            isinstance(each, PythonTransform) and not each.keeps_geometry for each in translator.operations
        )
        if translator.size is None and is_unknown and may_resize(steps[done - 1]):
            translator.size = fixed_size(steps[:done], form)
    unsized = list(translator.operations)
    # Python could take the place of these steps only up to a point at which no conversion is put off.
    while done < len(steps) and translator.deferred is not None:
        done += translator.add_next(steps[done:])
    translator.settle()
    decoder, taken_over = _any_size_decoder(unsized)
    mixed, obstacles = [decoder, *translator.operations[taken_over:]], []
    if translator.size is None and translator.form is not None:
        decoder._padding_refusal = _CANNOT_STACK.format(", or use batch_size=1")
        obstacles = [step for step in steps if kind_of(step) in _OWN_SIZES]
        obstacles += [each for each in mixed[1:] if not (isinstance(each, PythonTransform) or _takes_any_size(each))]
    elif translator.form is None or not all(map(_takes_any_size, unsized[taken_over:])):
        in_python = python_transform(steps[:done], form, translator.form is not None, FullSizeTransform)
        mixed = [PaddedRGBImageDecoder(), in_python]
    translator.operations.insert(
        0, WholeImageDecoder(translator.operations, mixed, next(map(name_of, obstacles), None))
    )
    translator.add_all(steps[done:])
    translator.settle()
    return translator


def _any_size_decoder(operations: list[Operation]) -> tuple[FramedDecoder, int]:
    """A decoder that gives each image its own size, and the number of these operations that it does itself."""
    first: Any = operations[0] if operations else None
    if isinstance(first, Resize) and first.max_size is None and not first.takes_any_size:
        return ShortestSideRGBImageDecoder(size_of(first)[0], None, interpolation=first.interpolation), 1
    return PaddedRGBImageDecoder(), 0


def _takes_any_size(operation: Operation) -> bool:
    """Whether it works on images that differ in size, and then keeps each one's size or gives all the same."""
    if isinstance(operation, Branching):
        return all(_takes_any_size(child) for branch in operation._branches() for child in branch.operations)
    return operation.keeps_geometry if isinstance(operation, PythonTransform) else operation.takes_any_size
