"""Naming devices, and checking that they exist."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from ...dataset_format.common.errors import UsageError


def parse_device(device: Any) -> torch.device:
    """A plain number is a CUDA device, whatever accelerator this torch was built for."""
    try:
        if isinstance(device, numbers.Integral) and not isinstance(device, bool):
            return torch.device("cuda", int(device))
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"{device!r} is not a device, such as 'cpu', 'cuda:0' or 0") from None


def available_device(device: torch.device) -> torch.device:
    """The device, with its number if it is a CUDA device."""
    backend = getattr(torch, device.type, None)
    if device.type != "cpu" and hasattr(backend, "is_available") and not backend.is_available():  # type: ignore[union-attr]
        is_cpu_build = device.type == "cuda" and torch.version.cuda is None and torch.version.hip is None
        reason = "this build of torch has no CUDA" if is_cpu_build else "torch sees no such GPU"
        raise UsageError(f"{device} was asked for, but {reason}. Use 'cpu' here")
    if device.type != "cuda":
        return device
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= (count := torch.cuda.device_count()):
        raise UsageError(f"{device} was asked for, but the GPUs here are numbered 0 to {count - 1}")
    return device
