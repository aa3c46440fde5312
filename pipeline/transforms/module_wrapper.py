"""`ModuleWrapper`: runs a torch module on whole batches.

Pipelines hold images with their channels last until `ToTorchImage`, while torchvision's transforms and torch's image
layers take the last two axes for rows and columns. Given such a batch they raise no error and mix up the axes, so this
file also works out what a module expects.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...dataset_format.common.errors import PipelineError, UsageError
from ..builtin import BuiltinOperation
from ..clips import check_for_torchvision
from ..context import Context
from ..interop.dtypes import to_tensor, torch_dtype
from ..interop.keyed_torch import KeyedTorch
from ..state import Allocation, State, checked_layout
from .base import leaving_no_draws, likely_layout, trial_batch, warn_of_frames, warn_of_layout

#: torchvision's transforms that treat all values alike, or that only call the user's function.
_ANY_LAYOUT = {"ConvertImageDtype", "Identity", "Lambda", "RandomInvert", "ToDtype", "ToImage", "ToPureTensor"}
#: torch's layers for images, besides those whose names end in "2d".
_IMAGE_LAYERS = {"ChannelShuffle", "GroupNorm", "PixelShuffle", "PixelUnshuffle", "Unfold", "Upsample"}


class ModuleWrapper(BuiltinOperation, builtin="ModuleWrapper"):
    """Calls a torch module on each whole batch, without gradients. A bare module in a pipeline is wrapped in this.

    torchvision's transforms get images with their channels first, and the result returns to the pipeline's
    layout. Any other module gets the batch as the pipeline holds it. A torchvision transform makes one draw
    for all that it is given, so here a batch shares it. For a draw for each sample, use `PythonTransform`.

    Args:
        module: The module. A copy of it is tried on a made-up batch, to learn what it returns.
        keeps_geometry: Whether every pixel stays in its place, so that masks and boxes can follow the image.
        layout: The order of the axes of the images that it returns, "hwc" or "chw", if their shape does not show it.
    """

    with_context = True
    takes_any_size = True
    layout: str | None = None
    _makes_trial = True
    _mismatch_advice = (
        "The operations after it need one shape and dtype, which the loader learns by trying it on a made-up batch. "
        "If its output size varies, put those operations before it"
    )

    def __init__(
        self, module: Callable[[torch.Tensor], Any], *, keeps_geometry: bool = False, layout: str | None = None
    ) -> None:
        if isinstance(module, type) or not callable(module):
            raise UsageError(f"module must be an instance of torch.nn.Module, not {module!r}")
        self.module, self.keeps_geometry, self.layout = module, keeps_geometry, checked_layout(layout)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._dtype = torch_dtype(previous_state.dtype)
        state = replace(previous_state, jit_mode=False, dtype=self._dtype, is_tensor=True)
        layout = likely_layout(state) if len(state.shape) == 3 and not state.is_ragged else ""
        is_torchvision = all(_is_torchvision(part) and _name(part) != "Lambda" for part in _parts(self.module))
        if is_torchvision and layout is None:
            warn_of_layout(state, "chw")
        if is_torchvision:
            check_for_torchvision(self, state)
            warn_of_frames(state)
        self._reorders = is_torchvision and layout == "hwc"
        result = self._try(state, is_channels_last=layout == "hwc" and not self._reorders)
        if isinstance(result, torch.Tensor) and result.ndim:
            shape = tuple(result.shape[1:])
            layout = state.layout if self._reorders else state._layout_for(shape)
            state = replace(state, shape=shape, dtype=result.dtype, device=result.device, layout=layout)
        return state if self._reorders else replace(state, layout=self.layout or state.layout), None

    def generate_code(self) -> Callable[..., Any]:
        def call_module(batch: Any, dst: None, context: Context) -> Any:
            tensor = to_tensor(batch, self._dtype) if isinstance(batch, np.ndarray) else batch
            with KeyedTorch(int(context.keys[0])):
                return self._call(self.module, tensor)

        return call_module

    def _describe(self) -> str:
        return f"ModuleWrapper({type(self.module).__name__})"

    def _call(self, module: Any, batch: Any) -> Any:
        with torch.no_grad():
            return _channels_last(module(batch.permute(0, 3, 1, 2))) if self._reorders else module(batch)

    def _try(self, state: State, is_channels_last: bool) -> Any:
        """Call the module on a made-up batch, to learn its result's shape and dtype, and to notice common mistakes.

        Returns None if the call fails. That is not an error, since a valid module may need real data.
        """
        weights = self.module.parameters() if isinstance(self.module, torch.nn.Module) else ()
        result, draws, misled = None, KeyedTorch(0), list[str]()

        def check_input(part: Any, arguments: tuple[Any, ...]) -> None:
            shape = tuple(getattr(arguments[0], "shape", ()))[-3:] if arguments else ()
            if shape == state.shape and shape[0] != shape[2]:
                misled.append(_name(part))

        with leaving_no_draws() as generators, contextlib.suppress(Exception):
            # The copy keeps made-up data out of running statistics. It shares the weights, which may be large.
            module = copy.deepcopy(self.module, {id(weight): weight for weight in weights})
            for part in _parts(module) if is_channels_last else ():
                if _needs_channels_first(part) and not isinstance(part, torch.jit.ScriptModule):
                    part.register_forward_pre_hook(check_input)
            batch = to_tensor(trial_batch(state, 2), state.dtype).to(state.device)
            with draws:
                result = self._call(module, batch)
        if misled:
            raise PipelineError(
                f"{misled[0]} takes images with their channels first, but would be given {state}, with the channels "
                "last. Put ToTorchImage() before the module"
            )
        # torchvision's transforms make one random choice for a whole batch, except for `GaussianNoise`.
        shares_draws = any(_is_torchvision(part) and _name(part) != "GaussianNoise" for part in _parts(self.module))
        if (draws.has_drawn or generators) and shares_draws:
            warnings.warn(
                f"{_name(self.module)} is called once for each batch, so all images of a batch get the same random "
                "choices. For a draw for each sample, use Stoker's transform of that name, or wrap this one in "
                "PythonTransform and put it before any ToDevice",
                stacklevel=1,
            )
        return result


def _parts(module: Any) -> list[Any]:
    """The transforms and layers that do a module's work, without the containers that only call them."""
    children = getattr(module, "transforms", None) if _is_torchvision(module) else None
    if children is None and isinstance(module, torch.nn.Module):
        children = list(module.children())
    inner = [part for child in children or () for part in _parts(child)]
    is_container = _name(module) in ("Sequential", "ModuleList") or _is_torchvision(module)
    return inner if inner and is_container else [module, *inner]


def _name(part: Any) -> str:
    """The name of a function or of a module's class. TorchScript keeps the latter in `original_name`."""
    return str(getattr(part, "original_name", None) or getattr(part, "__name__", type(part).__name__))


def _is_from(part: Any, package: str) -> bool:
    function = getattr(part, "func", part)  # Unwrap a `functools.partial`.
    return any(str(getattr(kind, "__module__", "")).startswith(package) for kind in (function, *type(part).__mro__))


def _is_torchvision(part: Any) -> bool:
    if isinstance(part, torch.jit.ScriptModule):
        return hasattr(sys.modules.get("torchvision.transforms"), _name(part))
    return _is_from(part, "torchvision.transforms")


def _needs_channels_first(part: Any) -> bool:
    if not isinstance(part, torch.nn.Module):
        return False
    if _is_torchvision(part):
        return _name(part) not in _ANY_LAYOUT
    is_image_layer = _name(part).endswith("2d") or _name(part) in _IMAGE_LAYERS
    return (is_image_layer and type(part) is getattr(torch.nn, _name(part), None)) or _is_from(part, "kornia.")


def _channels_last(result: Any) -> Any:
    """Move the channels of each batch of images last. `FiveCrop` and `TenCrop` give several batches."""
    if isinstance(result, tuple | list):
        return type(result)(map(_channels_last, result))
    is_images = isinstance(result, torch.Tensor) and result.ndim == 4
    return result.as_subclass(torch.Tensor).permute(0, 2, 3, 1) if is_images else result
