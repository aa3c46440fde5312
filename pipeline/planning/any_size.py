"""Planning for images whose size varies (`pipeline.sizes`): which operations take them, and what those are told."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...dataset_format.common.errors import PipelineError
from ..builtin import BuiltinOperation, Role, is_unmodified
from ..interop.libraries import image_transforms_in
from ..operation import Operation
from ..sizes import is_padded, sides_in
from ..state import Allocation, AllocationQuery, State
from ..transforms.base import require
from ..transforms.normalize import Scaling

#: The size of the made-up image on which users' functions are tried. It is divisible by 32, larger than the usual
#: crops, and unlikely to be the size that a function resizes to.
_TRIAL_SIZE = 352, 416


def check_takes_size(operation: Operation, state: State) -> None:
    """Refuse an operation that would go wrong on images of this state, if their size varies."""
    if not sides_in(state.shape):
        return
    if not is_unmodified(operation):
        is_inherited = isinstance(operation, BuiltinOperation) and not operation._is_overridden("takes_any_size")
        if not operation.takes_any_size or (is_inherited and "takes_any_size" not in vars(operation)):
            raise PipelineError(
                f"it is given images whose size varies, {state}. If its function reads their size from its arrays, "
                "and not from the declared state, set its takes_any_size to True"
            )
    elif not operation.takes_any_size:
        raise PipelineError(
            f"it needs images of one size, but is given {state}. Start with a decoder that gives one size, such as "
            "RandomCropRGBImageDecoder, or run torchvision's transform inside PythonTransform"
        )
    elif operation._makes_trial and operation.per_sample and is_padded(state.shape):
        raise PipelineError(
            f"it would take the padding for a part of the image, since it is given {state}. Put it before ToTensor, "
            "ToTorchImage and any step that takes whole batches"
        )
    elif operation._role == Role.PIXELS and not isinstance(operation, Scaling):
        rule = "it would take the padding for a part of the image, so it needs each image at its own size"
        require(state, lambda state: not is_padded(state.shape), rule, "Put it right after the decoder")


def check_takes_patches(operation: Operation, state: State) -> None:
    """Refuse another library's transform of images, after the image has been cut into patches."""
    if operation._wrapped is not None and (names := image_transforms_in(operation._wrapped)):
        raise PipelineError(
            f"{names[0]} works on images, but would be given flattened patches, {state}. Put it right after the "
            "decoder, in a PythonTransform"
        )


def trial_state(state: State) -> State:
    """The state with a made-up size in place of the sides that vary."""
    sizes = iter(_TRIAL_SIZE)
    sides = {id(side): next(sizes, 1) for side in sides_in(state.shape)}
    return replace(state, shape=tuple(sides.get(id(extent), extent) for extent in state.shape))


def after_trial(before: State, after: State, allocation: Allocation) -> tuple[State, Allocation]:
    """What an operation declared for `trial_state(before)`, with the sides put back if it kept the made-up size."""
    sides = dict(zip(_TRIAL_SIZE, sides_in(before.shape), strict=False))

    def restored(thing: Any) -> Any:
        if [extent for extent in thing.shape if extent in sides] != list(sides):
            return thing
        return replace(thing, shape=tuple(sides.get(extent, extent) for extent in thing.shape))

    return restored(after), restored(allocation) if isinstance(allocation, AllocationQuery) else allocation
