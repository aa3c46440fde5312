"""`JSONField`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ..dataset_format.encoder import Malloc
from ..dataset_format.errors import CorruptDatasetError, UsageError
from ..dataset_format.layout import Array
from ..pipeline.interop import is_tensor, to_array
from .base import Read
from .bytes_field import BytesField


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
