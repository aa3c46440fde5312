"""The decoders under FFCV's names, which users can borrow and extend as they do FFCV's.

Like FFCV's, the decoders of numbers, bytes and arrays take any field whose records suit them.

The image decoders are Stoker's own until a subclass replaces a part of one. That subclass gets FFCV's method for
the rest: decode the whole image, then crop and resize it. The result is correct, but much slower.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ..dataset_format.common.arguments import image_size
from ..dataset_format.common.errors import PipelineError
from ..dataset_format.common.memory import Array
from ..fields.array import decoders as array_decoders
from ..fields.array.field import NDArrayField
from ..fields.base import Field
from ..fields.image import decoders
from ..fields.image.decoders import ImageDecoder
from ..fields.image.record import RAW
from ..fields.scalar_decoders import ScalarDecoder
from ..pipeline.builtin import BuiltinOperation
from ..pipeline.compiler import Compiler
from ..pipeline.memory import memcpy, memory_read
from ..pipeline.moves import WHOLE, Move
from ..pipeline.operation import Operation
from ..pipeline.state import Allocation, AllocationQuery, State
from .imaging import get_center_crop, get_random_crop, imdecode, resize_crop

__all__ = [
    "IMAGE_MODES",
    "BasicDecoder",
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "FloatDecoder",
    "IntDecoder",
    "NDArrayDecoder",
    "RandomResizedCropRGBImageDecoder",
    "ResizedCropRGBImageDecoder",
    "SimpleRGBImageDecoder",
]


_ENCODED_MODE, _RAW_MODE = 0, 1
IMAGE_MODES = {"jpg": _ENCODED_MODE, "raw": _RAW_MODE}
#: An image's record as FFCV's decoders know it.
FFCV_IMAGE_RECORD = np.dtype([("mode", "u1"), ("width", "u4"), ("height", "u4"), ("data_ptr", "u8")], align=True)

#: A subclass that defines any of these was written for FFCV's way of decoding images.
_REPLACEABLE = {"declare_state_and_memory", "generate_code", "get_crop_generator"}


class BasicDecoder(ScalarDecoder, builtin="BasicDecoder"):
    """Decodes a field whose record is one number, to shape (B, 1). A subclass sets `dtype`."""

    dtype: ClassVar[Any]

    def accept_field(self, field: Field) -> None:
        if np.dtype(field.metadata_type).kind in "biufc" and not isinstance(field, NDArrayField):
            self.field = field
        else:
            super().accept_field(field)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        dtype = np.dtype(self.dtype)
        return replace(previous_state, shape=(1,), dtype=dtype), AllocationQuery((1,), dtype)


class IntDecoder(BasicDecoder, builtin="IntDecoder"):
    """Decodes to int64 of shape (B, 1)."""

    dtype = np.dtype(np.int64)


class FloatDecoder(BasicDecoder, builtin="FloatDecoder"):
    """Decodes to float64 of shape (B, 1)."""

    dtype = np.dtype(np.float64)


class BytesDecoder(array_decoders.BytesDecoder, builtin="BytesDecoder"):
    """Decodes a field whose record has `ptr` and `size`, to rows padded with zeros."""

    def accept_field(self, field: Field) -> None:
        if {"ptr", "size"} <= set(np.dtype(field.metadata_type).names or ()):
            self.field = field
        else:
            super().accept_field(field)


class NDArrayDecoder(array_decoders.NDArrayDecoder, builtin="NDArrayDecoder"):
    """Decodes a field that has `dtype` and `shape`, and whose record is a pointer."""

    def accept_field(self, field: Any) -> None:
        if np.dtype(field.metadata_type) == np.uint64 and hasattr(field, "dtype") and hasattr(field, "shape"):
            self.field = field
        else:
            super().accept_field(field)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if isinstance(self.field, NDArrayField):
            return super().declare_state_and_memory(previous_state)
        stand_in = copy.copy(self)
        stand_in.field = NDArrayField(self.field.dtype, self.field.shape)
        return array_decoders.NDArrayDecoder.declare_state_and_memory(stand_in, previous_state)


class _Extensible(ImageDecoder):
    """An image decoder that changes to FFCV's way of decoding when a subclass replaces a part of it."""

    @property
    def _is_extended(self) -> bool:
        return any(map(self._is_overridden, _REPLACEABLE))

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if not self._is_extended:
            return super().declare_state_and_memory(previous_state)
        if self.metadata.dtype != FFCV_IMAGE_RECORD:
            raise PipelineError("it extends one of FFCV's decoders, so it needs ffcv.Loader and not stoker.Loader")
        move, dtype = self._move(), np.dtype(np.uint8)
        shape = move.height, move.width, 3
        state, output = replace(previous_state, jit_mode=True, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)
        if not hasattr(self, "get_crop_generator"):
            return state, output
        for name in ("scale", "ratio"):
            setattr(self, name, getattr(self, name, None))
        self.max_height, self.max_width = self._sides("height").high, self._sides("width").high
        return state, (output, AllocationQuery((self.max_height * self.max_width * 3,), dtype))

    def generate_code(self) -> Callable[..., Any]:
        if not self._is_extended:
            return super().generate_code()
        return _cropping_decoder(self) if hasattr(self, "get_crop_generator") else _decode_whole


class SimpleRGBImageDecoder(_Extensible, decoders.SimpleRGBImageDecoder, builtin="SimpleRGBImageDecoder"):
    """`stoker.fields.decoders.SimpleRGBImageDecoder`."""


class ResizedCropRGBImageDecoder(SimpleRGBImageDecoder, builtin="ResizedCropRGBImageDecoder"):
    """The base for a decoder that chooses its own crop. A subclass may set `scale` and `ratio`."""

    def __init__(self, output_size: Any) -> None:
        self.output_size = output_size

    @property
    @abstractmethod
    def get_crop_generator(self) -> Callable[..., Any]:
        """A function from (height, width, scale, ratio) to (top, left, height, width), which numba can compile."""

    def _move(self) -> Move:
        return Move(WHOLE, *image_size("output_size", self.output_size))


class RandomResizedCropRGBImageDecoder(
    _Extensible, decoders.RandomResizedCropRGBImageDecoder, builtin="RandomResizedCropRGBImageDecoder"
):
    """`stoker.fields.decoders.RandomResizedCropRGBImageDecoder`."""

    @property
    def get_crop_generator(self) -> Any:
        return get_random_crop


class CenterCropRGBImageDecoder(_Extensible, decoders.CenterCropRGBImageDecoder, builtin="CenterCropRGBImageDecoder"):
    """`stoker.fields.decoders.CenterCropRGBImageDecoder`."""

    @property
    def get_crop_generator(self) -> Any:
        return get_center_crop


def _decode_whole(indices: Array, dst: Array, metadata: Array, storage_state: Array) -> Array:
    for sample in range(len(indices)):
        record = metadata[indices[sample]]
        data = memory_read(record["data_ptr"], storage_state)
        if record["mode"] == _RAW_MODE:
            memcpy(data, dst[sample])
        else:
            imdecode(data, dst[sample], record["height"], record["width"])
    return dst


def _cropping_decoder(decoder: Any) -> Callable[..., Any]:
    choose_box, decode_whole = Compiler.compile(decoder.get_crop_generator), Compiler.compile(_decode_whole)
    ranges = decoder.scale, decoder.ratio
    scale, ratio = (np.array(value) if isinstance(value, tuple | list) else value for value in ranges)

    def decode_crops(indices: Array, dst: tuple[Array, Array], metadata: Array, storage_state: Array) -> Array:
        crops, wholes = dst
        for sample in range(len(indices)):
            record = metadata[indices[sample]]
            height, width = np.int64(record["height"]), np.int64(record["width"])
            decode_whole(indices[sample : sample + 1], wholes[:1], metadata, storage_state)
            image = wholes[0, : height * width * 3].reshape(height, width, 3)
            top, left, rows, columns = choose_box(height, width, scale, ratio)
            resize_crop(image, top, top + rows, left, left + columns, crops[sample])
        return crops

    return decode_crops


def ffcv_image_records(records: Array) -> Array:
    converted = np.zeros(len(records), FFCV_IMAGE_RECORD)
    converted["mode"] = np.where(records["codec"] == RAW, _RAW_MODE, _ENCODED_MODE)
    for member in ("width", "height", "data_ptr"):
        converted[member] = records[member]
    return converted


def for_image_field(decoder: Operation) -> Operation:
    """The decoder itself or, if it was written for FFCV's image records, an adapter that gives it those."""
    if isinstance(decoder, BuiltinOperation):
        is_for_ffcv = isinstance(decoder, _Extensible) and decoder._is_extended
    else:
        is_for_ffcv = not (decoder.per_sample or decoder.with_context)
    if not is_for_ffcv:
        return decoder
    # The adapter's class takes the decoder's names, so that errors and random draws are those of the decoder.
    adapter: Operation = type(type(decoder).__name__, (_RecordAdapter,), {}, stream_name=decoder.stream_name)(decoder)
    return adapter


class _RecordAdapter(Operation):
    """Runs a decoder that was written for FFCV, after converting the batch's image records to FFCV's form."""

    is_decoder = True

    def __init__(self, decoder: Operation) -> None:
        self._decoder = decoder

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if self.field.is_deep or self.field.mode != "RGB" or self._source.entry.range_of("orientation").high > 1:
            raise PipelineError(
                "a decoder written for FFCV reads upright 8-bit RGB images only. Write the file with mode='RGB' and "
                "apply_orientation=False, or use one of Stoker's decoders"
            )
        self._decoder._source = self._source
        self._decoder.accept_field(self.field)
        self._decoder.accept_globals(ffcv_image_records(self.metadata), memory_read)
        return self._decoder.declare_state_and_memory(previous_state)

    def generate_code(self) -> Callable[..., Any]:
        decode = Compiler.compile(self._decoder.generate_code())

        def decode_images(indices: Array, dst: Any, metadata: Array, storage_state: Array) -> Any:
            records = np.empty(len(metadata), FFCV_IMAGE_RECORD)  # Only the batch's part takes memory.
            for index in indices:
                record, stored = records[index], metadata[index]
                record["mode"] = _RAW_MODE if stored["codec"] == RAW else _ENCODED_MODE
                record["width"], record["height"] = stored["width"], stored["height"]
                record["data_ptr"] = stored["data_ptr"]
            return decode(indices, dst, records, storage_state)

        return decode_images
