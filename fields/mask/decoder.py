"""`MaskDecoder`: decodes a mask and repeats its image's geometric steps on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import one_of, whole_number
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError
from ...dataset_format.common.memory import Array
from ...pipeline.context import Context
from ...pipeline.imaging.moving import Raster
from ...pipeline.interop.dtypes import dtype_name
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.memory import value_span
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, copy, span_of
from ...pipeline.state import Allocation, AllocationQuery, State
from .record import PLAIN, RUNS
from .replay import AS_RUNS, LabelDecoder, fits_image, replayed

_DTYPES = ("uint8", "uint16", "int16", "int32", "int64")


class MaskDecoder(LabelDecoder, builtin="MaskDecoder"):
    """Decodes a `MaskField` to labels of shape (B, H, W), cropped, flipped and warped as its image is.

    Args:
        follow: The name of the image output. True is the only one, if there is any; False gives masks as stored.
        fill: The label of pixels that padding or a warp uncovers, such as the loss's `ignore_index`.
        dtype: The labels' type, by default the field's. Torch's losses want int64.
        interpolation: How labels are resized. "nearest" is torchvision's rule, which takes the pixel at each
            output pixel's corner. "nearest-exact" takes that at its centre, and so lines up best with the image.
    """

    _field_types = ("mask",)

    def __init__(
        self, follow: str | bool = True, *, fill: int = 0, dtype: Any = None, interpolation: str = "nearest"
    ) -> None:
        self._set_follow(follow)
        self.fill = whole_number("fill", fill)
        self.dtype = None if dtype is None else np.dtype(one_of("dtype", dtype_name(dtype), _DTYPES))
        self._set_interpolation(interpolation)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._dtype = self.field.dtype if self.dtype is None else self.dtype
        if not np.can_cast(self.field.dtype, self._dtype):
            raise PipelineError(
                f"dtype={self._dtype} cannot hold the field's {self.field.dtype} labels. Use a wider one"
            )
        # The kernel holds labels in 16 bits. An 8-bit mask does not need them all, so its fill may be negative.
        carrier, limits = np.iinfo(np.int16 if self.field.dtype == np.uint8 else np.uint16), np.iinfo(self._dtype)
        whole_number(
            f"fill, for {self._dtype} labels,", self.fill, max(carrier.min, limits.min), min(carrier.max, limits.max)
        )
        self._largest, self._padding_value = int(carrier.max), self.fill
        size, scratch = self._declare_moves()
        return replace(previous_state, shape=size, dtype=self._dtype), (AllocationQuery(size, self._dtype), *scratch)

    def generate_code(self) -> Callable[..., Any]:
        return decode_masks

    def settings(self) -> dict[str, Any]:
        return {
            **self._label_settings(),
            "stored_item_size": self.field.dtype.itemsize,
            "item_size": self._dtype.itemsize,
            "largest": self._largest,
        }


@kernel
def decode_masks(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    for sample in range(len(indices)):
        record = metadata[indices[sample]]
        mask = _stored(record, value_span(record.data_ptr, storage_state), context.settings)
        if fits_image(mask.height, mask.width, storage_state, context, sample):
            labels = cast(replayed(mask, dst, storage_state, context, sample).pixels, np.uint16)
            _deliver(labels, span_of(dst[0][sample]), context.settings)
    return dst[0]  # type: ignore[no-any-return]


@inline
def _stored(record: Any, data: Span, settings: Any) -> Raster:
    height, width, size = i64(record.height), i64(record.width), settings.stored_item_size
    fits = len(data) == height * width * size if record.codec == PLAIN else len(data) > 4 * (height + 1)
    if not (0 < height < 2**31 and 0 < width <= settings.stored_width and record.codec <= RUNS and fits):
        raise CorruptDatasetError("the mask's data does not fit its size")
    return Raster(data, height, width, size if record.codec == PLAIN else AS_RUNS)


@inline
def _deliver(labels: Span, out: Span, settings: Any) -> None:
    if settings.item_size == 1:
        _convert(labels, out, settings.largest)
    elif settings.item_size == 2:
        copy(labels, cast(out, np.uint16))
    elif settings.item_size == 4:
        _convert(labels, cast(out, np.int32), settings.largest)
    else:
        _convert(labels, cast(out, np.int64), settings.largest)


@inline
def _convert(labels: Span, out: Span, largest: int) -> None:
    """Widen or narrow the labels. A value above `largest` is a negative fill, whose sign must be kept."""
    sign = (largest + 1) & 0x8000
    for n in range(len(labels)):
        out[n] = (labels[n] ^ sign) - sign
