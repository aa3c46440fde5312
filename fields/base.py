"""`Field`: how one part of each sample is stored."""

from __future__ import annotations

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np

from ..dataset_format.common.memory import Array
from ..dataset_format.write.encoder import Malloc

if TYPE_CHECKING:
    from ..pipeline.operation import Operation

Read: TypeAlias = Callable[[int], Array]

CUSTOM_TYPE = "custom"


class Field(ABC):
    """A type of field. Each sample has a fixed-width record, which may point at values of any size.

    A file names a user's class but never imports it: give it to the reader in `custom_fields`.
    """

    @property
    @abstractmethod
    def metadata_type(self) -> np.dtype[Any]:
        """The type of the record. A member that holds a pointer is an eight-byte integer."""

    @staticmethod
    @abstractmethod
    def from_binary(binary: Array) -> Field:
        """The field again, from the bytes of `to_binary` as a uint8 array."""

    @abstractmethod
    def to_binary(self) -> Any:
        """The field's parameters, as bytes or a NumPy value."""

    @abstractmethod
    def encode(self, destination: Array, value: Any, malloc: Malloc) -> None:
        """Store one value.

        `destination` is an array of one record. `malloc(size)` gives a pointer and a zeroed uint8
        array to fill. A pointer means something only to `memory_read`: do no arithmetic on it.
        """

    @abstractmethod
    def get_decoder_class(self) -> type[Operation]:
        """The decoder that a pipeline starts with unless it names another."""

    def decode(self, record: Any, read: Read) -> Any:
        """One value for `Dataset`; `read(pointer)` gives bytes. Without this method the decoder is run."""
        raise NotImplementedError

    def default_operations(self) -> list[Operation]:
        """The pipeline of a field that `pipelines` does not list, before `ToTensor`."""
        return [self.get_decoder_class()()]

    def prepare_to_write(self) -> None:  # noqa: B027 - optional.
        """Called once before the writer's workers start, to load what they would each load otherwise."""

    def schema_entry(self) -> tuple[str, dict[str, Any]]:
        # The type name and the parameters that the file stores. It is the writer's, and no part of the public API.
        binary = self.to_binary()
        data = bytes(binary or b"") if isinstance(binary, bytes | bytearray | None) else np.asarray(binary).tobytes()
        return CUSTOM_TYPE, {"class": type(self).__qualname__, "binary": base64.b64encode(data).decode()}


class BuiltinField(Field):
    """A field that any reader knows by `type_name`. Its parameters are JSON, as docs/format.md lists them."""

    type_name: ClassVar[str]

    def parameters(self) -> dict[str, Any]:
        """What a reader needs to know. Options that only affect writing are left out, so that such files merge."""
        return {}

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any]) -> Self:
        return cls(**parameters)

    @classmethod
    def from_binary(cls, binary: Array) -> Field:
        own: Any = next(kind for kind in cls.__mro__ if kind.__module__.startswith("stoker."))
        field: Field = own.from_parameters(json.loads(bytes(binary).rstrip(b"\0")))
        field.__class__ = cls  # Not made directly, since a user's subclass may take other arguments.
        return field

    def to_binary(self) -> Any:
        return np.frombuffer(json.dumps(self.parameters()).encode(), np.uint8)

    def schema_entry(self) -> tuple[str, dict[str, Any]]:
        """A user's subclass stays a built-in type, unless it changes how the field is read."""
        own_classes = [kind for kind in type(self).__mro__ if not kind.__module__.startswith("stoker.")]
        reading = {"metadata_type", "get_decoder_class", "decode", "from_binary", "to_binary"}
        if any(reading & vars(kind).keys() for kind in own_classes):
            return super().schema_entry()
        return self.type_name, self.parameters()
