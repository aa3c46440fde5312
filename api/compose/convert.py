"""`from_torchvision`, and how the first steps of a transform become its decoder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..dataset_format.common.arguments import one_of
from ..dataset_format.common.errors import UsageError
from ..fields.image import decoders
from ..fields.image.framed_decoders import RandomCropRGBImageDecoder
from ..pipeline.operation import Operation
from ..pipeline.transforms.tensors import ToTensor, ToTorchImage
from .policies import is_either
from .python_steps import Form, FullSizeTransform, Size, WholeImageDecoder, python_transform
from .steps import AsTensor, expects_tensors, flattened, kind_of
from .translator import CONVERSIONS, FLIPS, MODE_CHANGES, RANDOM_RESIZED_CROPS, Translator, size_of

_DECODER_STEPS = (
    *RANDOM_RESIZED_CROPS,
    "Resize",
    "CenterCrop",
    "RandomCrop",
    "timm.ResizeKeepRatio",
    "timm.CenterCropOrPad",
)


class CentralBoxDecoder(RandomCropRGBImageDecoder, builtin="CentralBoxDecoder"):
    """Decodes the central box at the image's own resolution, as a leading `CenterCrop` cuts it out."""

    _is_central = True


def from_torchvision(
    transform: Callable[..., Any], *, input: str = "auto", channels_last: bool = False
) -> list[Operation]:
    """Translates a torchvision or timm transform into a pipeline for an `ImageField`, with the same meaning.

    The first crop or resize becomes the decoder. A step without a compiled counterpart runs as a `PythonTransform`,
    and is given what it would have got: a PIL image or a tensor. `Loader.explain` shows which steps those are.

    Args:
        transform: A `Compose` of v1 or v2, an `nn.Sequential`, one step, a preset from `weights.transforms()`, or the
            result of timm's `create_transform`. Later changes to it do not reach the compiled steps.
        input: What it was written for: "pil", as from `ImageFolder`, or "tensor", as from `decode_image`. "auto" means
            PIL images unless the transform would fail on them.
        channels_last: Whether batches of shape (B, C, H, W) are in torch's channels-last memory format. By default
            they are contiguous, as `DataLoader`'s are.

    Returns:
        The operations, decoder first. If the transform ends with a PIL image, they give uint8 arrays (B, H, W, C).
    """
    if isinstance(transform, type) or not callable(transform):
        cure = ". Put a list of steps in a Compose" if isinstance(transform, list | tuple) else ""
        raise UsageError(f"from_torchvision takes a transform, such as a Compose, not {transform!r:.200}{cure}")
    steps = flattened(transform)
    for step in steps:
        if isinstance(step, type) or not callable(step):
            raise UsageError(
                f"from_torchvision: the step {step!r:.200} must be a function or an instance of a transform"
            )
    if one_of("input", input, ("auto", "pil", "tensor")) == "auto":
        input = "tensor" if expects_tensors(steps) else "pil"
    translator = _with_resizing_decoder(steps, Form(input)) or _with_whole_images(steps, Form(input))
    if translator.form is None:
        return [*translator.operations, ToTensor()]
    if translator.form.kind == "pil":
        return translator.operations
    return [*translator.operations, ToTorchImage(channels_last), ToTensor()]


def _with_resizing_decoder(steps: list[Any], form: Form) -> Translator | None:
    """The translation in which the decoder does the first crop or resize, or None if it cannot.

    Conversions, flips and changes to gray or RGB may come before those, since they have the same effect afterwards.
    """
    translator, leading = Translator(form), []
    for position, step in enumerate(steps):
        kind = kind_of(step)
        if kind in (*CONVERSIONS, *FLIPS, *MODE_CHANGES) or isinstance(step, AsTensor):
            if not translator.add_compiled(step):
                return None
            continue
        if kind not in _DECODER_STEPS or not translator.holds_levels or len(leading) == 2:
            return None
        try:
            leading.append((step, translator.interpolation_of(step) if hasattr(step, "interpolation") else None))
            is_flipped = any(kind_of(earlier) in FLIPS for earlier in steps[:position])
            found = _decoder_for(leading, is_flipped, translator.deferred is not None)
        except UsageError:
            return None
        if found is not None:
            translator.operations.insert(0, found[0])
            translator.size = found[1]
            translator.add_all(steps[position + 1 :])
            translator.settle()
            return translator
    return None


def _decoder_for(leading: list[tuple[Any, Any]], is_flipped: bool, is_scaled: bool) -> tuple[Operation, Size] | None:
    """The decoder that does one or two steps, each given with its interpolation, and the size of its images."""
    (first, interpolation), last = leading[0], leading[-1][0]
    kinds = [kind_of(step) for step, _ in leading]
    if len(kinds) == 1 and kinds[0] in RANDOM_RESIZED_CROPS:
        size, interpolation = size_of(first), "random" if is_either(interpolation) else interpolation
        decoder = decoders.RandomResizedCropRGBImageDecoder(size, first.scale, first.ratio, interpolation=interpolation)
        return decoder, size
    is_resize = kinds[0] == "Resize" and first.max_size is None
    if is_resize and len(kinds) == 1 and np.size(first.size) == 2:
        return decoders.ResizeRGBImageDecoder(size_of(first), interpolation=interpolation), size_of(first)
    if kinds[-1] == "RandomCrop" and (len(kinds) == 1 or is_resize) and last.padding is None:
        size, pads = size_of(last), last.pad_if_needed
        if not pads or (last.padding_mode == "constant" and not is_scaled):
            resizing = {"resize_size": size_of(first)[0], "interpolation": interpolation} if is_resize else {}
            return RandomCropRGBImageDecoder(size, pad_if_needed=pads, fill=last.fill if pads else 0, **resizing), size
    if is_flipped:  # A central crop can be half a pixel off the centre, so it is not the same after a flip.
        return None
    if kinds == ["CenterCrop"] and not is_scaled:
        return CentralBoxDecoder(size_of(first), pad_if_needed=True), size_of(first)
    if is_resize and kinds[1:] == ["CenterCrop"]:
        size, side = size_of(last), size_of(first)[0]
        if side >= max(size) or not is_scaled:  # Otherwise it may pad, with a zero that is not black.
            return decoders.ResizeCenterCropRGBImageDecoder(size, side, interpolation=interpolation), size
    if kinds == ["timm.ResizeKeepRatio", "timm.CenterCropOrPad"] and not is_scaled:
        is_fitted = first.longest == 1 and not (first.random_scale_prob or first.random_aspect_prob)
        if is_fitted and (size := size_of(last)) == size_of(first) and last.padding_mode == "constant":
            return decoders.ResizeRGBImageDecoder(
                size, letterbox=True, fill=last.fill, interpolation=interpolation
            ), size
    return None


def _with_whole_images(steps: list[Any], form: Form) -> Translator:
    """The translation that starts by decoding whole images.

    All its steps can be compiled if the file's images have one size. For other files, the decoder is given a
    replacement for the steps up to the one that gives them one size.
    """
    translator, done = Translator(form), 0
    decoder: Operation | None = None
    while done < len(steps):
        done += translator.add_next(steps[done:])
        if done == len(steps):
            translator.settle()
        has_one_size = translator.size is not None or translator.form is None
        if decoder is None and has_one_size and translator.deferred is None:
            mixed = python_transform(steps[:done], form, translator.form is not None, FullSizeTransform)
            decoder = WholeImageDecoder(translator.operations, mixed)
    translator.operations.insert(0, decoder or decoders.SimpleRGBImageDecoder())
    return translator
