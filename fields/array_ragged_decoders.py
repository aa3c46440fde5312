"""Decoders whose output's shape depends on the batch, so that one long sample enlarges only its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..dataset_format.arguments import one_of, whole_number
from ..dataset_format.errors import CorruptDatasetError
from ..dataset_format.layout import Array
from ..pipeline.kernels import brief_kernel, kernel
from ..pipeline.simd.span import copy, span_of
from ..pipeline.state import Allocation, AllocationQuery, State
from .array_sequences import SequenceDecoder, fill, length_limit, sequence_span
from .text_field import TextField, parse_text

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
