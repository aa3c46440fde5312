"""`ModuleWrapper`: runs a torch module on whole batches."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...dataset_format.common.errors import UsageError
from ..builtin import BuiltinOperation
from ..context import Context
from ..interop.dtypes import to_tensor, torch_dtype
from ..interop.keyed_torch import KeyedTorch
from ..state import Allocation, State
from .base import leaving_no_draws, trial_batch


class ModuleWrapper(BuiltinOperation, builtin="ModuleWrapper"):
    """Calls a torch module on each whole batch, without gradients. A bare module in a pipeline is wrapped in this.

    A torchvision transform makes one draw for all that it is given, so here a batch shares it. For a
    draw for each sample, use `PythonTransform`.

    Args:
        module: The module. A copy of it is tried on a made-up batch, to learn what it returns.
        keeps_geometry: Whether every pixel stays in its place, so that masks and boxes can follow the image.
    """

    with_context = True

    def __init__(self, module: Callable[[torch.Tensor], Any], *, keeps_geometry: bool = False) -> None:
        if isinstance(module, type) or not callable(module):
            raise UsageError(f"module must be an instance of torch.nn.Module, not {module!r}")
        self.module, self.keeps_geometry = module, keeps_geometry

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._dtype = torch_dtype(previous_state.dtype)
        state = replace(previous_state, jit_mode=False, dtype=self._dtype, is_tensor=True)
        result = self._try(state)
        if not isinstance(result, torch.Tensor) or not result.ndim:
            return state, None
        shape = tuple(result.shape[1:])
        if len(shape) == len(state.shape) == 3 and shape != state.shape:
            if state.layout == "hwc" and state.shape == (*shape[1:], shape[0]):
                state = replace(state, layout="chw")
            elif state.layout == "chw" and state.shape == (shape[2], *shape[:2]):
                state = replace(state, layout="hwc")
        return replace(state, shape=shape, dtype=result.dtype, device=result.device), None

    def generate_code(self) -> Callable[..., Any]:
        module, dtype = self.module, self._dtype

        def call_module(batch: Any, dst: None, context: Context) -> Any:
            tensor = to_tensor(batch, dtype) if isinstance(batch, np.ndarray) else batch
            with torch.no_grad(), KeyedTorch(int(context.keys[0])):
                return module(tensor)

        return call_module

    def _describe(self) -> str:
        return f"ModuleWrapper({type(self.module).__name__})"

    def _try(self, state: State) -> Any:
        """The module's result on a made-up batch, or None if that fails. A valid module may need real data."""
        weights = self.module.parameters() if isinstance(self.module, torch.nn.Module) else ()
        try:
            # The copy keeps made-up data out of running statistics. It shares the weights, which may be large.
            module = copy.deepcopy(self.module, {id(weight): weight for weight in weights})
            batch = to_tensor(trial_batch(state, 2), state.dtype).to(state.device)
            with leaving_no_draws(), torch.no_grad(), KeyedTorch(0):
                return module(batch)
        except Exception:
            return None
