"""The decoders of sequences: arrays with a free first axis, and bytes and text, which count as sequences of uint8.

`LengthDecoder`, `RandomWindowDecoder` and `MultiHotDecoder` give every batch the same shape. The others size each
batch by its own samples, so that one long sample enlarges only the batch that holds it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ...dataset_format.common.arguments import one_of, whole_number
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import align
from ...pipeline.context import Context
from ...pipeline.interop.dtypes import describe_type
from ...pipeline.jit.draws import derive_key, integer
from ...pipeline.jit.kernels import brief_kernel, inline, kernel
from ...pipeline.memory import ROW, value_span
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, clear, copy, span_at, span_of
from ...pipeline.state import Allocation, AllocationQuery, State
from ..base import BUILTIN_FIELDS, Field
from ..builtin_decoder import BuiltinDecoder
from .elements import MOST_CLASSES, as_elements

#: Stands in for `max_length=None`.
_LONGEST = 1 << 62
#: A copy of fewer bytes than this keeps the GIL, since getting the GIL back from a busy thread would take longer.
_BRIEF_COPY = 1 << 20


class SequenceDecoder(BuiltinDecoder):
    _field_types: ClassVar[tuple[str, ...]] = ("array", "bytes")

    def __init__(self, max_length: int | None = None) -> None:
        length_limit(max_length)
        self.max_length = max_length

    def accept_field(self, field: Field) -> None:
        super().accept_field(field)
        array_field: Any = BUILTIN_FIELDS["array"]
        self._array = field if isinstance(field, array_field) else array_field(np.uint8, (None,))
        if not self._array._is_ragged:
            raise PipelineError(
                f"it needs a free first axis, but the field has the fixed shape {self._array.shape}. Use NDArrayDecoder"
            )

    def _layout(self) -> dict[str, Any]:
        """The settings for `sequence_span`."""
        offset = self._source.storage.description.record_offset(self._source.number)
        return {"record_offset": offset, "row_size": self._array._row_size}

    def _padding(self, value: Any) -> Array:
        """The bytes of one element with the given value."""
        dtype = self._array.dtype
        if isinstance(value, int) and value == 0 and not isinstance(dtype, str):
            return np.zeros(dtype.itemsize, np.uint8)
        try:
            element = as_elements(value.item() if hasattr(value, "item") else value, dtype)
            return element.reshape(1).view(np.uint8)
        except (UsageError, ValueError, RuntimeError):
            raise PipelineError(
                f"pad_value must be one number that fits {describe_type(dtype)}, not {value!r}"
            ) from None


def length_limit(max_length: int | None) -> int:
    return _LONGEST if max_length is None else min(whole_number("max_length", max_length, 1), _LONGEST)


class LengthDecoder(SequenceDecoder, builtin="LengthDecoder"):
    """Gives each sample's length along its free axis, or in bytes, as int64 of shape (B,).

    Args:
        max_length: The most to report. Give the `max_length` or the window length of the values' decoder.
    """

    with_context = True

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return replace(previous_state, shape=(), dtype=np.dtype(np.int64)), AllocationQuery((), np.int64)

    def settings(self) -> dict[str, Any]:
        return {**self._layout(), "limit": length_limit(self.max_length)}

    def generate_code(self) -> Callable[..., Any]:
        return decode_lengths


class RandomWindowDecoder(SequenceDecoder, builtin="RandomWindowDecoder"):
    """Gives `length` consecutive steps of each sequence, from a random start. A shorter one is padded at its end.

    Outputs that use the same window length start at the same step wherever their sequences are equally
    long, so tokens and their tags stay aligned.

    Args:
        length: The window's length. It may be changed between epochs.
        pad_value: The number to pad with.
        independent: Whether this output draws its own start, as a second view of a field should.
    """

    with_context = True
    _sees_bytes = True

    def __init__(self, length: int, pad_value: Any = 0, *, independent: bool = False) -> None:
        self.length, self.pad_value, self.independent = whole_number("length", length, 1), pad_value, independent

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape, dtype = (whole_number("length", self.length, 1), *self._array._row_shape), self._array.dtype
        layout = self._array.layout or previous_state.layout
        return replace(previous_state, shape=shape, dtype=dtype, layout=layout), AllocationQuery(shape, dtype)

    def settings(self) -> dict[str, Any]:
        # XOR with this turns the decoder's own key into one that all windows of the sample share.
        to_shared = 0 if self.independent else self._stream ^ derive_key("window")
        return {**self._layout(), "to_shared_stream": np.uint64(to_shared), "padding": self._padding(self.pad_value)}

    def generate_code(self) -> Callable[..., Any]:
        return decode_windows


class MultiHotDecoder(SequenceDecoder, builtin="MultiHotDecoder"):
    """Turns each sample's class numbers into float32 of shape (B, num_classes), with 1 for each class that it has.

    It decodes a `MultiLabelField`, or any integer array of shape (None,).

    Args:
        num_classes: By default that of the `MultiLabelField`, or else the number of class names in the file.
    """

    with_context = True
    _field_types = ("array",)

    def __init__(self, num_classes: int | None = None) -> None:
        self.num_classes = None if num_classes is None else whole_number("num_classes", num_classes, 1, MOST_CLASSES)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        field, names = self._array, self._source.storage.description.classes
        if isinstance(field.dtype, str) or field.dtype.kind not in "iu" or field._row_shape:
            raise PipelineError(f"it needs lists of whole numbers, but the field is {field!r}. Use PaddedDecoder")
        self._count = self.num_classes or getattr(field, "num_classes", 0) or len(names or ())
        if not self._count:
            raise PipelineError("the file stores no class names to count. Give num_classes")
        self._settings = {**self._layout(), "is_signed": field.dtype.kind == "i"}
        shape, dtype = (self._count,), np.dtype(np.float32)
        return replace(previous_state, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)

    def generate_code(self) -> Callable[..., Any]:
        return decode_multi_hot

    def describe_error(self, code: int, value: int) -> str:
        return f"the label {value} is outside 0 to {self._count - 1}, since num_classes is {self._count}"


class RaggedDecoder(SequenceDecoder):
    """The base of the decoders whose batches differ in shape. Their functions run as Python, and call kernels."""

    per_sample = False
    _reads_metadata = False
    #: The bytes of the element to pad with.
    _element = np.zeros(1, np.uint8)

    def accept_field(self, field: Field) -> None:
        super().accept_field(field)
        self._limit, self._where = length_limit(self.max_length), tuple(self._layout().values())

    def generate_code(self) -> Callable[..., Any]:
        return self._decode

    @abstractmethod
    def _decode(self, indices: Array, dst: Array, metadata: None, storage_state: Array) -> Any: ...

    def _lengths(self, indices: Array, storage_state: Array) -> Array:
        lengths = np.full(len(indices), -1, np.int64)
        try:
            _measure(storage_state, self._where, self._limit, lengths)
        except CorruptDatasetError as error:  # The damaged sample is the first whose length was not filled in.
            raise CorruptDatasetError(error.cause, sample=int(indices[np.argmax(lengths < 0)])) from None
        return lengths

    def _place(self, storage_state: Array, batch: Array, width: int = 0, to_the_right: bool = False) -> Array:
        """Copy the sequences into `batch`: each padded to `width` rows, or end to end if that is 0."""
        place = _place_briefly if batch.nbytes < _BRIEF_COPY else _place_sequences
        plan = self._limit, width, int(to_the_right)
        place(storage_state, self._where, plan, self._element, batch.reshape(-1).view(np.uint8))
        return batch


class PaddedDecoder(RaggedDecoder, builtin="PaddedDecoder"):
    """Pads sequences to the longest in their batch: shape (B, longest, ...). `LengthDecoder` gives the lengths.

    Args:
        pad_value: The number to pad with.
        max_length: Longer sequences lose their ends.
        multiple_of: The padded length is rounded up to a multiple of this, so that a model meets fewer shapes.
        side: Where the padding goes: "right" or "left".
    """

    def __init__(
        self, pad_value: Any = 0, *, max_length: int | None = None, multiple_of: int = 1, side: str = "right"
    ) -> None:
        super().__init__(max_length)
        self.pad_value, self.multiple_of = pad_value, whole_number("multiple_of", multiple_of, 1)
        self.side = one_of("side", side, ("right", "left"))

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._element = self._padding(self.pad_value)
        shape, dtype = (-1, *self._array._row_shape), self._array.dtype
        return replace(previous_state, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)

    def measure_batch(self, batch_indices: Array, metadata: Array, storage_state: Array) -> int:
        return align(int(self._lengths(batch_indices, storage_state).max()), self.multiple_of)

    def _decode(self, indices: Array, dst: Array, metadata: None, storage_state: Array) -> Any:
        return self._place(storage_state, dst, dst.shape[1], to_the_right=self.side == "left")


class PackedDecoder(RaggedDecoder, builtin="PackedDecoder"):
    """Joins a batch's sequences end to end: shape (total length, ...). `OffsetsDecoder` says where each starts.

    Args:
        max_length: Longer sequences lose their ends.
    """

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape, dtype = self._array._row_shape, self._array.dtype
        return replace(previous_state, shape=shape, dtype=dtype, is_packed=True), AllocationQuery(shape, dtype)

    def measure_batch(self, batch_indices: Array, metadata: Array, storage_state: Array) -> int:
        return int(self._lengths(batch_indices, storage_state).sum())

    def _decode(self, indices: Array, dst: Array, metadata: None, storage_state: Array) -> Any:
        return self._place(storage_state, dst)


class OffsetsDecoder(RaggedDecoder, builtin="OffsetsDecoder"):
    """Gives int64 of shape (B + 1,): sample `i` of a packed batch is `values[offsets[i] : offsets[i + 1]]`.

    Args:
        max_length: Give the same value as to the `PackedDecoder`.
    """

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        dtype = np.dtype(np.int64)
        return replace(previous_state, shape=(), dtype=dtype, is_packed=True), AllocationQuery((), dtype)

    def measure_batch(self, batch_indices: Array, metadata: Array, storage_state: Array) -> int:
        return len(batch_indices) + 1

    def _decode(self, indices: Array, dst: Array, metadata: None, storage_state: Array) -> Any:
        dst[0], dst[1:] = 0, self._lengths(indices, storage_state).cumsum()
        return dst


class RowOffsetsDecoder(PackedDecoder, builtin="RowOffsetsDecoder"):
    """Joins the offsets of a batch's rows into one list, which counts tokens from the start of the first row."""

    def __init__(self) -> None:
        super().__init__()

    def measure_batch(self, batch_indices: Array, metadata: Array, storage_state: Array) -> int:
        return 1 + int(np.maximum(self._lengths(batch_indices, storage_state) - 1, 0).sum())

    def _decode(self, indices: Array, dst: Array, metadata: None, storage_state: Array) -> Any:
        _join_offsets(storage_state, self._where, dst)
        return dst


@inline
def sequence_span(storage_state: Array, sample: int, record_offset: int, row_size: int) -> Span:
    """One sample's bytes, after checking their number against the length in its record.

    The record is read from the sample's index row and not from `metadata`, whose type differs between fields.
    One compiled kernel therefore serves arrays, bytes and text.
    """
    record = span_at(storage_state[sample, ROW] + record_offset, 2, np.int64)
    data = value_span(record[0], storage_state[sample : sample + 1])
    if len(data) % row_size or len(data) // row_size != record[1]:
        raise CorruptDatasetError("the value's size does not fit the length in its record")
    return data


@inline
def fill(target: Span, element: Span) -> None:
    """Repeat `element` over `target`, whose length is a multiple of it."""
    done = len(element)
    if done <= len(target):
        copy(element, target)
    while done < len(target):
        count = min(done, len(target) - done)
        copy(target[:count], target[done:])
        done += count


@kernel
def decode_lengths(indices: Array, dst: Array, metadata: Array, storage_state: Array, context: Context) -> Array:
    layout = context.settings
    for sample in range(len(indices)):
        data = sequence_span(storage_state, sample, layout.record_offset, layout.row_size)
        dst[sample] = min(len(data) // layout.row_size, layout.limit)
    return dst


@kernel
def decode_windows(indices: Array, dst: Array, metadata: Array, storage_state: Array, context: Context) -> Array:
    layout = context.settings
    for sample in range(len(indices)):
        data = sequence_span(storage_state, sample, layout.record_offset, layout.row_size)
        window = cast(span_of(dst[sample]), np.uint8)
        size = min(len(data), len(window))
        spare_steps = (len(data) - size) // layout.row_size
        start = integer(context.keys[sample] ^ layout.to_shared_stream, 0, 0, spare_steps + 1) * layout.row_size
        copy(data[start : start + size], window)
        fill(window[size:], span_of(layout.padding))
    return dst


@kernel
def decode_multi_hot(indices: Array, dst: Array, metadata: Array, storage_state: Array, context: Context) -> Array:
    layout = context.settings
    for sample in range(len(indices)):
        data, row = sequence_span(storage_state, sample, layout.record_offset, layout.row_size), span_of(dst[sample])
        clear(row)
        for start in range(0, len(data), layout.row_size):
            # The number is put together from its bytes, highest first, so that one kernel reads integers of any width.
            label = -1 if layout.is_signed and data[start + layout.row_size - 1] >= 128 else 0
            for at in range(start + layout.row_size - 1, start - 1, -1):
                label = label << 8 | i64(data[at])
            if 0 <= label < len(row):
                row[label] = 1
            else:
                context.errors[sample, 0], context.errors[sample, 1] = 1, label
    return dst


@brief_kernel
def _measure(storage_state: Array, where: tuple[int, int], limit: int, lengths: Array) -> None:
    record_offset, row_size = where
    for sample in range(len(lengths)):
        lengths[sample] = min(len(sequence_span(storage_state, sample, record_offset, row_size)) // row_size, limit)


@brief_kernel
def _join_offsets(storage_state: Array, where: tuple[int, int], joined: Array) -> None:
    (record_offset, row_size), target, count = where, span_of(joined), 1
    target[0] = 0
    for sample in range(len(storage_state)):
        own, start = cast(sequence_span(storage_state, sample, record_offset, row_size), np.int32), target[count - 1]
        if count + len(own) - 1 > len(target):
            raise CorruptDatasetError("a value changed while it was read")
        for number in range(1, len(own)):
            if start + own[number] >= 2**31:
                raise ValueError("offsets are int32, so a batch must have fewer than 2**31 tokens")
            target[count], count = start + own[number], count + 1


@kernel
def _place_sequences(
    storage_state: Array, where: tuple[int, int], plan: tuple[int, int, int], padding: Array, batch: Array
) -> None:
    (record_offset, row_size), (limit, width, to_the_right) = where, plan
    target, done = span_of(batch), 0
    for sample in range(len(storage_state)):
        data = sequence_span(storage_state, sample, record_offset, row_size)
        length = min(len(data) // row_size, limit)
        start = (sample * width + to_the_right * (width - length)) * row_size if width else done
        if start < done or start + length * row_size > len(target):
            raise CorruptDatasetError("a value changed while it was read")
        fill(target[done:start], span_of(padding))
        copy(data[: length * row_size], target[start:])
        done = start + length * row_size
    fill(target[done:], span_of(padding))


@brief_kernel
def _place_briefly(
    storage_state: Array, where: tuple[int, int], plan: tuple[int, int, int], padding: Array, batch: Array
) -> None:
    _place_sequences(storage_state, where, plan, padding, batch)
