"""`ModuleWrapper`: runs a torch module on whole batches.

Pipelines hold images with their channels last until `ToTorchImage`, while torchvision's transforms and torch's image
layers take the last two axes for rows and columns. Given such a batch they raise no error and mix up the axes, so this
step also works out what a module expects.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...dataset_format.common.errors import UsageError
from ..builtin import BuiltinOperation
from ..clips import check_for_torchvision, is_given_clips
from ..context import Context
from ..interop.dtypes import to_tensor, torch_dtype
from ..interop.keyed_torch import KeyedTorch
from ..interop.libraries import is_all_torchvision, is_torchvision, name_of, parts_of, trial_copy, watching_channels
from ..state import Allocation, State, checked_layout
from .base import leaving_no_draws, likely_layout, trial_batch, warn_of_frames, warn_of_layout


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
        is_all_theirs = is_all_torchvision(self.module)
        if is_all_theirs and layout is None:
            warn_of_layout(state, "chw")
        if is_all_theirs:
            check_for_torchvision(self, state)
            warn_of_frames(state)
        self._reorders = is_all_theirs and layout == "hwc"
        known = state.layout if is_given_clips(self, state) else layout
        result = self._try(state, is_channels_last=known == "hwc" and not self._reorders)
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

    @property
    def _wrapped(self) -> Any:
        return self.module

    def _describe(self) -> str:
        return f"ModuleWrapper({type(self.module).__name__})"

    def _call(self, module: Any, batch: Any) -> Any:
        with torch.no_grad():
            return _channels_last(module(batch.permute(0, 3, 1, 2))) if self._reorders else module(batch)

    def _try(self, state: State, is_channels_last: bool) -> Any:
        """Call the module on a made-up batch, to learn its result's shape and dtype, and to notice common mistakes.

        Returns None if the call fails. That is not an error, since a valid module may need real data.
        """
        result, draws, watching = None, KeyedTorch(0), watching_channels(state, is_given_clips(self, state))
        with watching as watched, leaving_no_draws() as generators, contextlib.suppress(Exception):
            module = watched(self.module) if is_channels_last else trial_copy(self.module)
            batch = to_tensor(trial_batch(state, 2), state.dtype).to(state.device)
            with draws:
                result = self._call(module, batch)
        # torchvision's transforms make one random choice for a whole batch, except for `GaussianNoise`.
        shares_draws = any(is_torchvision(part) and name_of(part) != "GaussianNoise" for part in parts_of(self.module))
        if (draws.has_drawn or generators) and shares_draws:
            warnings.warn(
                f"{name_of(self.module)} is called once for each batch, so all images of a batch get the same random "
                "choices. For a draw for each sample, use Stoker's transform of that name, or wrap this one in "
                "PythonTransform and put it before any ToDevice",
                stacklevel=1,
            )
        return result


def _channels_last(result: Any) -> Any:
    """Move the channels of each batch of images last. `FiveCrop` and `TenCrop` give several batches."""
    if isinstance(result, tuple | list):
        return type(result)(map(_channels_last, result))
    is_images = isinstance(result, torch.Tensor) and result.ndim == 4
    return result.as_subclass(torch.Tensor).permute(0, 2, 3, 1) if is_images else result
