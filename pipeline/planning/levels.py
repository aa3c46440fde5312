"""Noticing statistics for pixels from 0 to 1 that meet pixels from 0 to 255, and the other way round.

Stoker's `Convert` keeps the levels 0 to 255, and torchvision's `ToDtype(scale=True)` divides them by 255. A pipeline
that mixes the two libraries can therefore normalise on the wrong scale, and a model still trains on the result, badly.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..builtin import BuiltinOperation
from ..transforms.module_wrapper import ModuleWrapper
from ..transforms.normalize import NormalizeImage
from ..transforms.python_transform import PythonTransform


def check_levels(place: str, operations: Sequence[Any]) -> None:
    """Warn if the first normalisation of an 8-bit image expects another scale than its pixels have.

    Nothing is said after a step of the user's own, which may have changed the scale.
    """
    is_divided = False
    for step in _steps(operations):
        name, is_torchvision = type(step).__name__, type(step).__module__.startswith("torchvision.")
        if isinstance(step, NormalizeImage):
            if is_divided and (step.std * (step.scale or 1)).min() > 2:
                cure = "Leave out the step that divides them, since NormalizeImage converts to float itself"
                _warn(f"{place}: NormalizeImage expects pixels up to 255, but they are 0 to 1. {cure}")
            return
        if is_torchvision and name == "Normalize":
            if not is_divided and np.max(np.asarray(step.std)) < 1:
                cure = "Use NormalizeImage(mean, std, scale=255) in its place"
                _warn(f"{place}: Normalize expects pixels from 0 to 1, but they are 0 to 255. {cure}")
            return
        if is_torchvision and name != "Lambda" and not hasattr(step, "mean"):
            is_divided |= name in ("ToTensor", "ConvertImageDtype") or (name == "ToDtype" and step.scale)
        elif not isinstance(step, BuiltinOperation) or isinstance(step, PythonTransform):
            return


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=1)


def _steps(operations: Sequence[Any]) -> list[Any]:
    """The operations, with wrapped modules unwrapped and torchvision's `Compose` opened."""
    steps: list[Any] = []
    for operation in operations:
        step: Any = operation.module if isinstance(operation, ModuleWrapper) else operation
        steps += _steps(step.transforms) if type(step).__name__ == "Compose" else [step]
    return steps
