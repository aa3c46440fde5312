"""`from_torchvision`, which checks its arguments, has the steps translated, and gives the batch its final form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..dataset_format.common.arguments import one_of
from ..dataset_format.common.errors import UsageError
from ..fields.image.decoders import ImageDecoder
from ..pipeline.operation import Operation
from ..pipeline.transforms.tensors import ToTensor, ToTorchImage
from .decoding import with_reframing, with_resizing_decoder, with_whole_images
from .python_steps import Form
from .steps import expects_tensors, flattened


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
    form = Form(input)
    translator = with_resizing_decoder(steps, form) or with_reframing(steps, form) or with_whole_images(steps, form)
    if isinstance(decoder := translator.operations[0], ImageDecoder):
        decoder._is_translated = True
    if translator.form is None:
        return [*translator.operations, ToTensor()]
    if translator.form.kind == "pil":
        return translator.operations
    return [*translator.operations, ToTorchImage(channels_last), ToTensor()]
