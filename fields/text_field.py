"""`TextField`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..dataset_format.encoder import Malloc
from ..dataset_format.errors import CorruptDatasetError, UsageError
from ..dataset_format.layout import Array
from .base import Read
from .bytes_field import BytesField

if TYPE_CHECKING:
    from ..pipeline.operation import Operation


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
            raise UsageError(f"it is not valid Unicode ({error.reason}, at {error.start}). Use BytesField") from None
        super().encode(destination, data, malloc)

    def decode(self, record: Any, read: Read) -> Any:
        return parse_text(self._view(record, read))

    def get_decoder_class(self) -> type[Operation]:
        from .array_ragged_decoders import TextDecoder

        return TextDecoder


def parse_text(data: Array) -> str:
    try:
        return str(data.data, "utf-8")
    except UnicodeDecodeError as error:
        raise CorruptDatasetError(f"the value is not UTF-8 ({error.reason}, at byte {error.start})") from None
