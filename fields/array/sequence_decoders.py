"""Decoders whose output's shape depends on the batch, so that one long sample enlarges only its own.

What the decoders of values with a free first axis share. Bytes and text count as sequences of uint8.

`LengthDecoder` and `RandomWindowDecoder`, which give a fixed shape from sequences of any length.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import one_of, whole_number
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError, UsageError
from ...dataset_format.common.memory import Array
from ...pipeline.context import Context
from ...pipeline.interop.dtypes import describe_type
from ...pipeline.jit.draws import derive_key, integer
from ...pipeline.jit.kernels import brief_kernel, inline, kernel
from ...pipeline.memory import ROW, value_span
from ...pipeline.simd.span import Span, cast, copy, span_at, span_of
from ...pipeline.state import Allocation, AllocationQuery, State
from ..base import Field
from ..builtin_decoder import BuiltinDecoder
from .bytes_fields import BytesField, TextField, parse_text
from .field import NDArrayField, as_elements

_BYTES = NDArrayField(np.uint8, (None,))
_LONGEST = 1 << 62


class SequenceDecoder(BuiltinDecoder):
    _field_types = (NDArrayField, BytesField)

    def accept_field(self, field: Field) -> None:
        super().accept_field(field)
        self._array = field if isinstance(field, NDArrayField) else _BYTES
        if not self._array._is_ragged:
            raise PipelineError(
                f"it needs a free first axis, but the field has the fixed shape {self._array.shape}. Use NDArrayDecoder"
            )

    def _layout(self) -> dict[str, Any]:
        """The settings for `sequence_span`."""
        offset = self._source.storage.description.record_offset(self._source.number)
        return {"record_offset": offset, "row_size": self._array._row_size}

    def _padding(self, value: Any) -> Array:
        """The bytes of one element."""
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


@inline
def sequence_span(storage_state: Array, sample: int, record_offset: int, row_size: int) -> Span:
    """One sample's bytes, if they are as many as its record says.

    Reading the record from the index row lets one kernel serve arrays, bytes and text, in slices and whole batches.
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


class LengthDecoder(SequenceDecoder):
    """Gives each sample's length along its free axis, or in bytes, as int64 of shape (B,).

    Args:
        max_length: The most to report. Give the `max_length` or the window length of the values' decoder.
    """

    with_context = True

    def __init__(self, max_length: int | None = None) -> None:
        length_limit(max_length)
        self.max_length = max_length

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return replace(previous_state, shape=(), dtype=np.dtype(np.int64)), AllocationQuery((), np.int64)

    def settings(self) -> dict[str, Any]:
        return {**self._layout(), "limit": length_limit(self.max_length)}

    def generate_code(self) -> Callable[..., Any]:
        return decode_lengths


class RandomWindowDecoder(SequenceDecoder):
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
        return replace(previous_state, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)

    def settings(self) -> dict[str, Any]:
        to_shared = 0 if self.independent else self._stream ^ derive_key("window")
        return {**self._layout(), "to_shared_stream": np.uint64(to_shared), "padding": self._padding(self.pad_value)}

    def generate_code(self) -> Callable[..., Any]:
        return decode_windows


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


#: A copy of fewer bytes takes less time than winning the GIL back from a busy thread.
_BRIEF_COPY = 1 << 20


class RaggedDecoder(SequenceDecoder):
    """Its function is `f(storage_state, allocate)`, where `allocate(shape)` gives memory for the batch.

    A `CorruptDatasetError` from it has, as its `sample`, a position in the batch.
    """

    per_sample = False

    def __init__(self, max_length: int | None = None) -> None:
        length_limit(max_length)
        self.max_length = max_length

    def generate_code(self) -> Callable[..., Any]:
        self._limit, self._where = length_limit(self.max_length), tuple(self._layout().values())
        return self._decode

    def _decode(self, storage_state: Array, allocate: Callable[[tuple[int, ...]], Array]) -> Any:
        raise NotImplementedError

    def _lengths(self, storage_state: Array) -> Array:
        lengths = np.full(len(storage_state), -1, np.int64)
        try:
            _measure(storage_state, self._where, self._limit, lengths)
        except CorruptDatasetError as error:
            raise CorruptDatasetError(error.cause, sample=int(np.argmax(lengths < 0))) from None
        return lengths

    def _offsets(self, storage_state: Array) -> Array:
        offsets = np.zeros(len(storage_state) + 1, np.int64)
        np.cumsum(self._lengths(storage_state), out=offsets[1:])
        return offsets

    def _place(self, storage_state: Array, starts: Array, lengths: Array, padding: Array, batch: Array) -> Array:
        """Copy the sequences to the rows of `batch` at `starts`, and pad the rows between them."""
        place = _place_briefly if batch.nbytes < _BRIEF_COPY else _place_sequences
        place(storage_state, self._where, starts, lengths, padding, batch.reshape(-1).view(np.uint8))
        return batch


class PaddedDecoder(RaggedDecoder):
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

    def _decode(self, storage_state: Array, allocate: Callable[[tuple[int, ...]], Array]) -> Any:
        lengths = self._lengths(storage_state)
        width = -(-int(lengths.max()) // self.multiple_of) * self.multiple_of
        starts = np.arange(len(lengths)) * width + (width - lengths if self.side == "left" else 0)
        batch = allocate((len(lengths), width, *self._array._row_shape))
        return self._place(storage_state, starts, lengths, self._element, batch)


class PackedDecoder(RaggedDecoder):
    """Joins a batch's sequences end to end: shape (total length, ...). `OffsetsDecoder` says where each starts.

    Args:
        max_length: Longer sequences lose their ends.
    """

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        shape, dtype = self._array._row_shape, self._array.dtype
        return replace(previous_state, shape=shape, dtype=dtype, is_packed=True), AllocationQuery(shape, dtype)

    def _decode(self, storage_state: Array, allocate: Callable[[tuple[int, ...]], Array]) -> Any:
        offsets = self._offsets(storage_state)
        batch = allocate((int(offsets[-1]), *self._array._row_shape))
        return self._place(storage_state, offsets[:-1], np.diff(offsets), np.zeros(1, np.uint8), batch)


class OffsetsDecoder(RaggedDecoder):
    """Gives int64 of shape (B + 1,): sample `i` of a packed batch is `values[offsets[i] : offsets[i + 1]]`.

    Args:
        max_length: That of the `PackedDecoder`.
    """

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        dtype = np.dtype(np.int64)
        return replace(previous_state, shape=(), dtype=dtype, is_packed=True), AllocationQuery((), dtype)

    def _decode(self, storage_state: Array, allocate: Callable[[tuple[int, ...]], Array]) -> Any:
        batch = allocate((len(storage_state) + 1,))
        batch[:] = self._offsets(storage_state)
        return batch


class TextDecoder(RaggedDecoder):
    """Decodes a `TextField` to a list of strings."""

    _field_types = (TextField,)  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__()

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return replace(previous_state, jit_mode=False, shape=(-1,), dtype=np.dtype(object)), None

    def _decode(self, storage_state: Array, allocate: Callable[[tuple[int, ...]], Array]) -> Any:
        offsets = self._offsets(storage_state)
        data = np.empty(offsets[-1], np.uint8)
        self._place(storage_state, offsets[:-1], np.diff(offsets), np.zeros(1, np.uint8), data)
        texts: list[str] = []
        try:
            for start, stop in itertools.pairwise(offsets.tolist()):
                texts.append(parse_text(data[start:stop]))
        except CorruptDatasetError as error:
            raise CorruptDatasetError(error.cause, sample=len(texts)) from None
        return texts


@brief_kernel
def _measure(storage_state: Array, where: tuple[int, int], limit: int, lengths: Array) -> None:
    record_offset, row_size = where
    for sample in range(len(lengths)):
        lengths[sample] = min(len(sequence_span(storage_state, sample, record_offset, row_size)) // row_size, limit)


@kernel
def _place_sequences(
    storage_state: Array, where: tuple[int, int], starts: Array, lengths: Array, padding: Array, batch: Array
) -> None:
    (record_offset, row_size), target, done = where, span_of(batch), 0
    for sample in range(len(lengths)):
        data, start = sequence_span(storage_state, sample, record_offset, row_size), starts[sample] * row_size
        size = min(lengths[sample] * row_size, len(data))
        fill(target[done:start], span_of(padding))
        copy(data[:size], target[start:])
        done = start + size
    fill(target[done:], span_of(padding))


@brief_kernel
def _place_briefly(
    storage_state: Array, where: tuple[int, int], starts: Array, lengths: Array, padding: Array, batch: Array
) -> None:
    _place_sequences(storage_state, where, starts, lengths, padding, batch)
