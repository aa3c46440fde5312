"""The decoders of `IntField` and `FloatField`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from ..dataset_format.common.memory import Array
from ..pipeline.jit.kernels import kernel
from ..pipeline.simd.span import span_of
from ..pipeline.state import Allocation, AllocationQuery, State
from .builtin_decoder import BuiltinDecoder


class ScalarDecoder(BuiltinDecoder):
    _field_types: ClassVar[tuple[str, ...]] = ("int", "float")
    _shape: ClassVar[tuple[int, ...]] = (1,)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        dtype = self._entry.record_type
        return replace(previous_state, shape=self._shape, dtype=dtype), AllocationQuery(self._shape, dtype)

    def generate_code(self) -> Callable[..., Any]:
        return decode_scalars


class IntDecoder(ScalarDecoder, builtin="IntDecoder"):
    """Decodes an `IntField` to int64 of shape (B, 1). `Squeeze()` makes that (B,)."""

    _field_types = ("int",)


class FloatDecoder(ScalarDecoder, builtin="FloatDecoder"):
    """Decodes a `FloatField` to float64 of shape (B, 1). `Squeeze()` makes that (B,)."""

    _field_types = ("float",)


class FlatScalarDecoder(ScalarDecoder, builtin="FlatScalarDecoder"):
    """Decodes a number field that has no pipeline of its own. It gives the shape (B,), which torch's losses expect."""

    _shape = ()

    def _describe(self) -> str:
        return f"{self.field.get_decoder_class().__name__} + Squeeze"


@kernel
def decode_scalars(indices: Array, dst: Array, metadata: Array, storage_state: Array) -> Array:
    values = span_of(dst)
    for sample in range(len(indices)):
        values[sample] = metadata[indices[sample]]
    return dst
