"""NVIDIA DALI with its GPU decoder. The batches stay on the GPU."""

from __future__ import annotations

from ..workload import Settings, Workload
from . import dali_loader
from .dali_loader import build
from .torchvision_gpu_loader import on_gpu

__all__ = ["build", "settings"]


def settings(workload: Workload) -> list[Settings]:
    return [{**variant, **on_gpu(workload)} for variant in dali_loader.settings(workload)]
