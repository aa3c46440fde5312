"""Looking inside other libraries' transforms and modules, to learn what they expect of an image and do to it."""

from __future__ import annotations

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...dataset_format.common.errors import PipelineError
from ..state import State

#: torchvision's transforms that treat all values alike, or that only call the user's function.
_ANY_LAYOUT = {"ConvertImageDtype", "Identity", "Lambda", "RandomInvert", "ToDtype", "ToImage", "ToPureTensor"}
#: torch's layers for images, besides those whose names end in "2d".
_IMAGE_LAYERS = {"ChannelShuffle", "GroupNorm", "PixelShuffle", "PixelUnshuffle", "Unfold", "Upsample"}
#: The names of the transforms that draw a crop, a flip or a warp.
_RANDOM_MOVES = re.compile("Flip|Random.*Crop|Rotat|Affine|Perspective|Elastic|Distortion|Transpose|ZoomOut|^D4$")


def parts_of(module: Any) -> list[Any]:
    """The transforms and layers that do a module's work, without the containers that only call them."""
    is_transform = is_torchvision(module) or _is_from(module, "albumentations.")
    children = getattr(module, "transforms", None) if is_transform else None
    if children is None and isinstance(module, torch.nn.Module):
        children = list(module.children())
    inner = [part for child in children or () for part in parts_of(child)]
    is_container = name_of(module) in ("Sequential", "ModuleList") or is_transform
    return inner if inner and is_container else [module, *inner]


def name_of(part: Any) -> str:
    """The name of a function or of a module's class. TorchScript keeps the latter in `original_name`."""
    return str(getattr(part, "original_name", None) or getattr(part, "__name__", type(part).__name__))


def is_torchvision(part: Any) -> bool:
    if isinstance(part, torch.jit.ScriptModule):
        return hasattr(sys.modules.get("torchvision.transforms"), name_of(part))
    return _is_from(part, "torchvision.transforms")


def is_all_torchvision(module: Any) -> bool:
    """Whether it holds no code of the user's, which might reorder the axes."""
    return all(is_torchvision(part) and name_of(part) != "Lambda" for part in parts_of(module))


def image_transforms_in(module: Any) -> list[str]:
    """The names of the transforms in it that take their input for an image."""
    parts = (part for part in parts_of(module) if is_torchvision(part) or _is_from(part, "albumentations."))
    return [name for name in map(name_of, parts) if name not in _ANY_LAYOUT]


def random_moves_in(module: Any) -> list[str]:
    """The names of the transforms in it that crop, flip or warp at random."""
    return [name for name in image_transforms_in(module) if _RANDOM_MOVES.search(name)]


@contextlib.contextmanager
def watching_channels(state: State, are_clips: bool) -> Iterator[Callable[[Any], Any]]:
    """Refuse a trial in which data of `state`, whose channels come last, reaches a part that wants them first.

    It yields a function that makes a watched copy of a module.
    """
    misled: list[Any] = []

    def check_input(part: Any, arguments: tuple[Any, ...]) -> None:
        shape = tuple(getattr(arguments[0], "shape", ()))[-3:] if arguments else ()
        if shape == state.shape[-3:] and shape[0] != shape[2]:
            misled.append(part)

    def watched(module: Any) -> Any:
        module = trial_copy(module)
        for part in parts_of(module):
            if _needs_channels_first(part, are_clips) and not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(check_input)
        return module

    yield watched
    if misled:
        argument = "time_first=True" if are_clips and is_torchvision(misled[0]) else ""
        raise PipelineError(
            f"{name_of(misled[0])} takes images with their channels first, but would be given {state}, with the "
            f"channels last. Put ToTorchImage({argument}) before the module"
        )


def trial_copy(module: Any) -> Any:
    """A copy keeps made-up data out of running statistics. It shares the weights, which may be large."""
    weights = module.parameters() if isinstance(module, torch.nn.Module) else ()
    return copy.deepcopy(module, {id(weight): weight for weight in weights})


def _is_from(part: Any, package: str) -> bool:
    function = getattr(part, "func", part)  # Unwrap a `functools.partial`.
    return any(str(getattr(kind, "__module__", "")).startswith(package) for kind in (function, *type(part).__mro__))


def _needs_channels_first(part: Any, are_clips: bool) -> bool:
    if not isinstance(part, torch.nn.Module):
        return False
    name = name_of(part)
    if is_torchvision(part):
        return name not in _ANY_LAYOUT
    is_image_layer = name.endswith(("2d", "3d") if are_clips else "2d") or name in _IMAGE_LAYERS
    return (is_image_layer and type(part) is getattr(torch.nn, name, None)) or _is_from(part, "kornia.")
