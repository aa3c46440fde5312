"""`IntField` and `FloatField`. A number is small enough to be stored as the record itself."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from ..dataset_format.common.errors import UsageError
from ..dataset_format.common.memory import Array
from ..dataset_format.write.encoder import Malloc
from ..pipeline.operation import Operation
from .base import BuiltinField, Read


class ScalarField(BuiltinField):
    def decode(self, record: Any, read: Read) -> Any:
        return record.item()

    def default_operations(self) -> list[Operation]:
        from .scalar_decoders import FlatScalarDecoder

        return [FlatScalarDecoder()]


class IntField(ScalarField):
    """A signed 64-bit integer. A float is accepted only if it is whole."""

    type_name = "int"

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return np.dtype("<i8")

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        number = value if type(value) is int else one_number(value)
        if not (isinstance(number, numbers.Integral) or float(number).is_integer()):
            raise UsageError(f"{number!r} is not a whole number. Round it, or use FloatField")
        if not -(2**63) <= int(number) < 2**63:
            raise UsageError(f"{number} does not fit in a signed 64-bit integer")
        destination[0] = int(number)

    def get_decoder_class(self) -> type[Operation]:
        from .scalar_decoders import IntDecoder

        return IntDecoder


class FloatField(ScalarField):
    """A 64-bit float. Batches are float64 too; `Convert(np.float32)` narrows them."""

    type_name = "float"

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return np.dtype("<f8")

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        destination[0] = float(one_number(value))

    def get_decoder_class(self) -> type[Operation]:
        from .scalar_decoders import FloatDecoder

        return FloatDecoder


def one_number(value: Any) -> Any:
    """A Python number from a number, or from an array or tensor of one element."""
    if hasattr(value, "shape") and hasattr(value, "item"):
        if np.prod(value.shape) != 1:
            raise UsageError(f"expected one number, but got shape {tuple(value.shape)}. Use NDArrayField for arrays")
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise UsageError(f"expected a number, but got {type(value).__name__} {value!r:.60}")
    return value
