"""What a transform may assume about the data before it."""

from __future__ import annotations

from ...dataset_format.errors import PipelineError
from ..interop import dtype_name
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


def require_fixed_shape(state: State) -> None:
    if state.is_ragged:
        raise PipelineError(
            "it needs samples of one shape, but these vary in length. Start with RandomWindowDecoder, "
            "or write an Operation, which sees whole batches"
        )


def require_bytes(state: State, channels: tuple[int, ...] = (1, 3)) -> None:
    require_cpu(state)
    found = image_shape(state)[2]
    if dtype_name(state.dtype) != "uint8":
        raise PipelineError(f"it works on uint8 pixels, but is given {state}. Put it before NormalizeImage or Convert")
    if state.layout != "hwc":
        raise PipelineError(f"it needs the channels last, but is given {state}. Put it before ToTorchImage")
    if found not in channels:
        counts = ", ".join(map(str, channels[:-1]))
        raise PipelineError(
            f"it works on images of {counts} or {channels[-1]} channels, but these have {found}. "
            "Write the dataset with mode='RGB' or 'L'"
        )
