"""`Field`: how one part of each sample is stored."""

from __future__ import annotations

import base64
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from ..dataset_format.common.memory import Array
from ..dataset_format.write.encoder import Malloc
from ..pipeline.operation import Operation, constructor_repr

Read: TypeAlias = Callable[[int], Array]

CUSTOM_TYPE = "custom"
#: Each type name that files use, with the built-in class that declared it first.
BUILTIN_FIELDS: dict[str, type[BuiltinField]] = {}
#: The members of a field that decide how its values are read.
_READING = ("metadata_type", "get_decoder_class", "decode", "from_binary", "to_binary")


class Field(ABC):
    """A type of field. Each sample has a fixed-width record, which may point at values of any size.

    A file names a user's class but never imports it: give it to the reader in `custom_fields`.
    """

    __repr__ = constructor_repr

    @property
    @abstractmethod
    def metadata_type(self) -> np.dtype[Any]:
        """The type of the record. A member that holds a pointer is an eight-byte integer."""

    @staticmethod
    @abstractmethod
    def from_binary(binary: Array) -> Field:
        """Rebuild the field from the bytes of `to_binary`, given as a uint8 array."""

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
        """Called once before the writer's workers start, to load what each of them would otherwise load itself."""

    def schema_entry(self) -> tuple[str, dict[str, Any]]:
        # The type name and the parameters that the file stores. The writer calls this; it is not public.
        binary = self.to_binary()
        data = bytes(binary or b"") if isinstance(binary, bytes | bytearray | None) else np.asarray(binary).tobytes()
        return CUSTOM_TYPE, {"class": type(self).__qualname__, "binary": base64.b64encode(data).decode()}


class BuiltinField(Field):
    """A field that every reader knows by its `type_name`. Its parameters are JSON, as docs/format.md lists them.

    Each built-in class sets `type_name` in its own body, which registers it. Users' subclasses inherit the name.
    """

    type_name: ClassVar[str]
    #: For a record with a `codec` member, the highest value of it that this version can read.
    last_codec: ClassVar[int] = 0
    #: The nearest class that sets `type_name`.
    _builtin_class: ClassVar[type[BuiltinField]]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "type_name" in vars(cls):
            cls._builtin_class = cls
            BUILTIN_FIELDS.setdefault(cls.type_name, cls)

    def parameters(self) -> dict[str, Any]:
        """What a reader needs to know.

        Options that only affect writing are left out, so that files that differ in them can be merged.
        """
        return {}

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any]) -> Self:
        return cls(**parameters)

    @classmethod
    def from_binary(cls, binary: Array) -> Field:
        # A user's subclass may take other arguments, so the built-in class is constructed and then changed into it.
        field = cls._builtin_class.from_parameters(json.loads(bytes(binary).rstrip(b"\0")))
        field.__class__ = cls
        return field

    def to_binary(self) -> Any:
        return np.frombuffer(json.dumps(self.parameters()).encode(), np.uint8)

    def schema_entry(self) -> tuple[str, dict[str, Any]]:
        """A user's subclass is stored as the built-in type, unless it changes how the field is read."""
        own, builtin = (
            [inspect.getattr_static(kind, name) for name in _READING] for kind in (type(self), self._builtin_class)
        )
        if own != builtin:
            return super().schema_entry()
        return self.type_name, self.parameters()
