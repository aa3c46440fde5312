"""What a transform may assume about the image before it."""

from __future__ import annotations

from ...dataset_format.errors import PipelineError
from ..state import State


def image_shape(state: State) -> tuple[int, int, int]:
    """(height, width, channels), in either layout."""
    if len(state.shape) != 3 or state.is_ragged:
        raise PipelineError(f"it works on images, with three axes, but is given {state}")
    first, second, third = state.shape
    return (first, second, third) if state.layout == "hwc" else (second, third, first)


def require_cpu(state: State) -> None:
    if not state.on_cpu:
        raise PipelineError(f"it runs on the CPU, but is given {state}. Put it before ToDevice")
