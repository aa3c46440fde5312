"""The fields whose values are stored as bytes of any length: `BytesField`, `JSONField` and `TextField`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.write.encoder import Malloc
from ...pipeline.interop.dtypes import is_tensor, to_array
from ...pipeline.operation import Operation
from ..base import BuiltinField, Read
from .elements import parse_text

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
        """The stored bytes, without copying them."""
        data = read(record["ptr"])
        if len(data) != record["size"]:
            raise CorruptDatasetError("the value's size is not that in its record")
        return data

    def get_decoder_class(self) -> type[Operation]:
        from .decoders import BytesDecoder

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


class JSONField(BytesField):
    """Anything that `json.dumps` takes; NumPy and torch values become numbers and lists.

    `Dataset` gives the value. A loader gives rows of bytes, which `unpack` turns back into values.
    """

    type_name = "json"

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        try:
            text = json.dumps(value, separators=(",", ":"), default=_as_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"it cannot be stored as JSON: {error}. Use dicts, lists, strings and numbers") from None
        super().encode(destination, text.encode(), malloc)

    def decode(self, record: Any, read: Read) -> Any:
        try:
            return _parse(self._view(record, read))
        except (ValueError, RecursionError) as error:
            raise CorruptDatasetError(f"the value is not JSON ({error})") from None

    @staticmethod
    def unpack(batch: Any) -> Any:
        """The list of values in a loader's batch, or the one value in a row of it."""
        rows = to_array(batch.cpu() if is_tensor(batch) else batch)
        if rows.dtype != np.uint8 or rows.ndim not in (1, 2):
            raise UsageError(f"unpack takes a batch or a row of uint8, not {rows.dtype} of shape {rows.shape}")
        try:
            return _parse(rows) if rows.ndim == 1 else [_parse(row) for row in rows]
        except (ValueError, RecursionError) as error:
            raise UsageError(f"unpack takes the whole rows of a JSONField, but this is not JSON ({error})") from None


def _parse(row: Array) -> Any:
    return json.loads(row.tobytes().partition(b"\0")[0].decode())


def _as_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return value.tolist()
    raise TypeError(f"it contains a {type(value).__name__}")


class TextField(BytesField):
    """A string of any length, stored as UTF-8. A batch is a list of strings, unless a decoder asks for the bytes."""

    type_name = "text"
    _has_tensor_form = False

    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        if not isinstance(value, str):
            raise UsageError(f"expected a str, but got {type(value).__name__}. Decode it first, or use BytesField")
        try:
            data = value.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f"it is not valid Unicode ({error.reason}, at {error.start}). "
                "To keep it, store text.encode(errors='surrogatepass') in a BytesField"
            ) from None
        super().encode(destination, data, malloc)

    def decode(self, record: Any, read: Read) -> Any:
        return parse_text(self._view(record, read))

    def get_decoder_class(self) -> type[Operation]:
        from .text_decoders import TextDecoder

        return TextDecoder
