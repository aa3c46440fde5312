"""What operations declare: the state of the data after them, and the memory that they need."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..dataset_format.common.arguments import one_of
from .interop.dtypes import DICT, TEXT, dtype_name, storage_dtype

if TYPE_CHECKING:
    import torch


class AssumedLayout(str):
    """A layout that no field or operation has stated. It equals the plain string, so most code need not care.

    `dataclasses.replace` carries it along, until a step states the layout by giving a plain string.
    """


class _ChannelsBeforeTime(str):
    """The layout of clips whose axes are (C, T, H, W). It equals "chw", which otherwise means (T, C, H, W)."""


CHANNELS_BEFORE_TIME = _ChannelsBeforeTime("chw")


def checked_layout(layout: str | None) -> str | None:
    return None if layout is None else str(one_of("layout", layout, ("hwc", "chw")))


@dataclass
class State:
    """One sample's data between two operations. Derive the next with `dataclasses.replace`."""

    #: Whether the operation that declares this state is compiled. If not, it runs as Python.
    jit_mode: bool
    device: torch.device
    #: The shape of one sample, without the batch axis. A first axis of -1 has another length in each batch.
    shape: tuple[int, ...]
    #: A NumPy or torch dtype. Compiled code sees float16 and bfloat16 as their bits, in uint16.
    dtype: Any
    _: KW_ONLY
    #: Whether batches are torch tensors. Compiled code sees them as arrays all the same.
    is_tensor: bool = False
    #: The order of an image's axes: "hwc" or "chw". An operation that reorders them should declare it.
    layout: str = AssumedLayout("hwc")
    #: Whether the samples' sequences are joined end to end, so that a batch has a row for each of their elements.
    is_packed: bool = False

    @property
    def is_ragged(self) -> bool:
        """Whether batches differ in shape, so that every operation sees them whole."""
        return self.is_packed or self.shape[:1] == (-1,)

    @property
    def storage_dtype(self) -> np.dtype[Any]:
        return storage_dtype(self.dtype)

    @property
    def nbytes(self) -> int:
        return abs(math.prod(self.shape)) * self.storage_dtype.itemsize

    @property
    def on_cpu(self) -> bool:
        return str(self.device).partition(":")[0] == "cpu"

    @property
    def _channel_axis(self) -> int:
        """The axis of an image's or a clip's channels, counted from the end."""
        return -1 if self.layout == "hwc" else -4 if self.layout is CHANNELS_BEFORE_TIME else -3

    def _layout_for(self, shape: tuple[int, ...]) -> str:
        """The layout after a step that turns this state into one of `shape`, and does not say what it did."""
        if shape == self.shape:
            return self.layout
        if len(shape) == len(self.shape) == 3:
            # Reversing a channels-first shape lets one rule serve both layouts.
            (*size, channels), new = (axes[:: 1 if self.layout == "hwc" else -1] for axes in (self.shape, shape))
            if new == (channels, *size):
                return "chw" if self.layout == "hwc" else "hwc"
            if new[2] == channels or list(new[:2]) == size:
                return self.layout
        elif len(shape) == len(self.shape) > 3 and shape[self._channel_axis] == self.shape[self._channel_axis]:
            return self.layout
        return AssumedLayout(self.layout)

    @property
    def _is_text(self) -> bool:
        return self.dtype is TEXT and self.shape == (-1,)

    def __str__(self) -> str:
        if self._is_text or self.dtype is DICT:
            return "text" if self._is_text else "a dict"
        kind = "array" if not self.is_tensor else "tensor" if self.on_cpu else f"tensor on {self.device}"
        return f"{dtype_name(self.dtype)} {tuple(self.shape)} {kind}"


@dataclass(frozen=True)
class AllocationQuery:
    """Memory for one sample. The operation's `dst` has this shape after the batch axis."""

    shape: tuple[int, ...]
    #: A torch dtype gives a Python operation a tensor; anything else is an array.
    dtype: Any
    device: torch.device | None = None

    @property
    def nbytes(self) -> int:
        return abs(math.prod(self.shape)) * storage_dtype(self.dtype).itemsize


@dataclass(frozen=True)
class SharedQuery(AllocationQuery):
    """Scratch memory that is shared by the per-sample steps of one stage that ask with the same key.

    It starts as zeros.
    """

    key: object = None


Allocation: TypeAlias = AllocationQuery | tuple[AllocationQuery, ...] | None
