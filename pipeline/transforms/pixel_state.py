"""What a transform of 8-bit pixels may assume about the image before it."""

from __future__ import annotations

from ...dataset_format.errors import PipelineError
from ..interop import dtype_name
from ..state import State
from .image_state import image_shape, require_cpu


def require_bytes(state: State, channels: tuple[int, ...] = (1, 3)) -> None:
    require_cpu(state)
    found = image_shape(state)[2]
    if dtype_name(state.dtype) != "uint8":
        raise PipelineError(f"it works on uint8 pixels, but is given {state}. Put it before NormalizeImage or Convert")
    if state.layout != "hwc":
        raise PipelineError(f"it needs the channels last, but is given {state}. Put it before ToTorchImage")
    if found not in channels:
        raise PipelineError(
            f"it works on images of {' or '.join(map(str, channels))} channels, but these have {found}. "
            "Write the dataset with mode='RGB' or 'L'"
        )
