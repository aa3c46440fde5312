"""`LengthDecoder` and `RandomWindowDecoder`, which give a fixed shape from sequences of any length."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..dataset_format.arguments import whole_number
from ..dataset_format.layout import Array
from ..pipeline.context import Context
from ..pipeline.draws import derive_key, integer
from ..pipeline.kernels import kernel
from ..pipeline.simd.span import cast, copy, span_of
from ..pipeline.state import Allocation, AllocationQuery, State
from .array_sequences import SequenceDecoder, fill, length_limit, sequence_span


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
