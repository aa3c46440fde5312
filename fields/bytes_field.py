"""`BytesField`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..dataset_format.encoder import Malloc
from ..dataset_format.errors import CorruptDatasetError, UsageError
from ..dataset_format.layout import Array
from ..pipeline.interop import to_array
from .base import BuiltinField, Read

if TYPE_CHECKING:
    from ..pipeline.operation import Operation

BYTES_RECORD = np.dtype([("ptr", "<u8"), ("size", "<u8")])


class BytesField(BuiltinField):
    """Bytes of any length: `bytes`, or a uint8 array, tensor or list with one axis. `Dataset` gives an array."""

    type_name = "bytes"

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return BYTES_RECORD

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        data = _as_bytes(value)
        destination["ptr"], buffer = malloc(len(data))
        destination["size"], buffer[:] = len(data), data

    def decode(self, record: Any, read: Read) -> Any:
        return self._view(record, read).copy()

    def _view(self, record: Any, read: Read) -> Array:
        """The stored bytes, in place."""
        data = read(record["ptr"])
        if len(data) != record["size"]:
            raise CorruptDatasetError("the value's size is not that in its record")
        return data

    def get_decoder_class(self) -> type[Operation]:
        from .bytes_decoders import BytesDecoder

        return BytesDecoder


def _as_bytes(value: Any) -> Array:
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(bytes(value), np.uint8)
    if isinstance(value, str):
        raise UsageError("expected bytes, but got a str. Use TextField, or encode it first: text.encode()")
    if isinstance(value, list | tuple):
        try:
            return np.frombuffer(bytes(value), np.uint8)
        except (TypeError, ValueError):
            raise UsageError("a list of bytes must hold whole numbers from 0 to 255") from None
    array = to_array(value)
    if array.dtype != np.uint8 or array.ndim != 1:
        found = f"{array.dtype} of shape {array.shape}" if array.ndim else type(value).__name__
        raise UsageError(f"expected bytes or uint8 with one axis, but got {found}. Use NDArrayField for other arrays")
    return array
