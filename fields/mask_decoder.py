"""`MaskDecoder`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..dataset_format.arguments import one_of, whole_number
from ..dataset_format.errors import PipelineError
from ..dataset_format.limits import IMAGE_PIXELS
from ..pipeline.imaging.warp import MOST_BYTES
from ..pipeline.interop import dtype_name
from ..pipeline.memory import array_address
from ..pipeline.moves import SHIFT, WHOLE, Move
from ..pipeline.state import Allocation, AllocationQuery, State
from .following_decoder import FollowingDecoder
from .mask_field import MaskField
from .mask_kernel import SPILL, decode_masks

_DTYPES = ("uint8", "uint16", "int16", "int32", "int64")


class MaskDecoder(FollowingDecoder):
    """Decodes a `MaskField` to labels of shape (B, H, W), cropped, flipped and warped as its image is.

    Args:
        follow: The name of the image output. True is the only one, if there is any; False gives masks as stored.
        fill: The label of pixels that padding or a warp uncovers, such as the loss's `ignore_index`.
        dtype: The labels' type, by default the field's. Torch's losses want int64.
        interpolation: How labels are resized. "nearest" is torchvision's rule, which takes the pixel at each
            output pixel's corner. "nearest-exact" takes that at its centre, and so lines up best with the image.
    """

    _field_types = (MaskField,)

    def __init__(
        self, follow: str | bool = True, *, fill: int = 0, dtype: Any = None, interpolation: str = "nearest"
    ) -> None:
        self._set_follow(follow)
        self.fill = whole_number("fill", fill)
        self.dtype = None if dtype is None else np.dtype(one_of("dtype", dtype_name(dtype), _DTYPES))
        name = getattr(interpolation, "value", interpolation)
        self.interpolation = one_of("interpolation", name, ("nearest", "nearest-exact"))

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._dtype = self.field.dtype if self.dtype is None else self.dtype
        if not np.can_cast(self.field.dtype, self._dtype):
            raise PipelineError(
                f"dtype={self._dtype} cannot hold the field's {self.field.dtype} labels. Use a wider one"
            )
        # Labels travel as 16 bits, which leaves an 8-bit mask room for a negative fill.
        carrier, limits = np.iinfo(np.int16 if self.field.dtype == np.uint8 else np.uint16), np.iinfo(self._dtype)
        whole_number(
            f"fill, for {self._dtype} labels,", self.fill, max(carrier.min, limits.min), min(carrier.max, limits.max)
        )
        self._largest = int(carrier.max)
        heights, widths = self._entry.range_of("height"), self._entry.range_of("width")
        IMAGE_PIXELS.check(max(heights.high * widths.low, heights.low * widths.high), "a mask has at least")
        self._moves = [] if self._route is None else list(self._route.moves)
        if not self._moves or self._moves[0].kind >= SHIFT:  # No decoder of ours has set the size.
            self._moves.insert(0, self._as_stored())
        sizes = [(move.height, move.width) for move in self._moves if move.height]
        area, self._widest = max(height * width for height, width in sizes), max(width for _, width in sizes)
        if 2 * area > MOST_BYTES:
            raise PipelineError(f"it works on masks of up to 2**30 pixels, not {area}")
        self._stored_width = min(max(widths.high, 1), 2**31 - 1)
        return replace(previous_state, shape=sizes[-1], dtype=self._dtype), (
            AllocationQuery(sizes[-1], self._dtype),
            AllocationQuery((area,), np.uint16),
            AllocationQuery((area,), np.uint16),
            AllocationQuery((self._widest + SPILL,), np.uint16),
            AllocationQuery((self._widest + self._stored_width + 1,), np.int32),
        )

    def generate_code(self) -> Callable[..., Any]:
        return decode_masks

    def settings(self) -> dict[str, Any]:
        self._fill_row = np.full(self._widest, self.fill & 0xFFFF, np.uint16)
        return {
            **self._route_settings(self._moves),
            "stored_width": self._stored_width,
            "stored_item_size": self.field.dtype.itemsize,
            "item_size": self._dtype.itemsize,
            "largest": self._largest,
            "fill_row": array_address(self._fill_row),
            "widest": self._widest,
            "sampling_point": 0.5 if self.interpolation == "nearest-exact" else 0.0,
        }

    def describe_error(self, code: int, value: int) -> str:
        assert self._route is not None
        return (
            f"the mask's height and width are {divmod(value, 2**32)}, but those of its image, in the field "
            f"{self._route.source.entry.name!r}, are {divmod(code, 2**32)}. Write them at one size: give both fields "
            "the same max_resolution, and mind that ImageField turns photos upright unless apply_orientation=False"
        )

    def _as_stored(self) -> Move:
        heights, widths = self._entry.range_of("height"), self._entry.range_of("width")
        if heights.low != heights.high or widths.low != widths.high:
            raise PipelineError(
                f"the masks' sizes differ (heights {heights.low} to {heights.high}, widths {widths.low} to "
                f"{widths.high}), so they cannot share a batch. Let them follow an image whose decoder resizes"
            )
        return Move(WHOLE, max(heights.high, 1), max(widths.high, 1))
