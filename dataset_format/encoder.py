"""Turning one sample's values into a row and bytes, through the fields' `encode`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .arena import Arena
from .chunk import EncodedSample
from .description import Description, FieldEntry
from .errors import BadSampleError, UsageError, describe_exception
from .layout import KEY_FIELD, Array, record_name
from .record_types import type_to_json

Malloc: TypeAlias = Callable[[int], tuple[int, Array]]


class WritableField(Protocol):
    """The writer's view of `stoker.fields.Field`."""

    @property
    def metadata_type(self) -> np.dtype[Any]: ...

    def encode(self, destination: Array, value: Any, malloc: Malloc, /) -> None: ...

    def schema_entry(self) -> tuple[str, dict[str, Any]]: ...

    def prepare_to_write(self) -> None: ...


class Keyed(NamedTuple):
    """A sample's values with its key, such as the path that it came from."""

    key: str
    values: Any


class SampleEncoder:
    def __init__(self, fields: Mapping[str, WritableField]) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise UsageError(f"fields must map names to fields, such as {{'label': IntField()}}; got {fields!r}")
        self.schema = Description(tuple(_schema_entry(name, field) for name, field in fields.items()))
        # A field may depend on its neighbours, as boxes do on whether their image is shrunk.
        self.fields = {
            name: field._beside(fields.values()) if hasattr(field, "_beside") else field
            for name, field in fields.items()
        }
        self._record_names = [record_name(number) for number in range(len(fields))]
        self.schema.to_bytes()  # A schema past a limit is refused now, and not after the last sample.

    def encode(self, index: int, sample: Any, progress: Any) -> EncodedSample:
        """`progress[1]` follows the field in hand, so that the parent can name it if this process dies."""
        key, sample = sample if isinstance(sample, Keyed) else (None, sample)
        try:
            values, text = self._in_field_order(sample), None if key is None else _key_bytes(key)
        except UsageError as error:
            raise BadSampleError(index, key, None, str(error)) from None
        row_bytes = bytearray(self.schema.row_type.itemsize)
        row, arena = np.frombuffer(row_bytes, self.schema.row_type), Arena()
        field_sizes = [0] * len(values)
        for number, (name, field) in enumerate(self.fields.items()):
            arena.field_number, progress[1], before = number, number, arena.payload_size
            try:
                field.encode(row[self._record_names[number]], values[number], arena)
            except Exception as error:
                raise BadSampleError(index, key, name, describe_exception(error)) from error
            field_sizes[number] = arena.payload_size - before
        if text is not None:
            arena.field_number = KEY_FIELD
            arena.adopt(np.frombuffer(text, np.uint8))
        pieces, row["headers_checksum"] = arena.seal()
        row["size"] = arena.size
        return EncodedSample(row_bytes, pieces, field_sizes, key is not None)

    def _in_field_order(self, sample: Any) -> Sequence[Any]:
        names = self.schema.field_names
        if type(sample) is tuple and len(sample) == len(names):
            return sample
        if isinstance(sample, Mapping):
            if sample.keys() != self.fields.keys():
                raise UsageError(f"it has the keys {list(sample)}, but the fields are {names}")
            return [sample[name] for name in names]
        if not isinstance(sample, tuple | list):
            if len(names) == 1:
                return [sample]
            raise UsageError(f"it is a {type(sample).__name__}; give a tuple or a dict with the fields {names}")
        if len(sample) != len(names):
            advice = f"field {names[len(sample)]!r} has none" if len(sample) < len(names) else "the rest have no field"
            raise UsageError(f"it has {len(sample)} values for the {len(names)} fields {names}: {advice}")
        return list(sample)


def _key_bytes(key: Any) -> bytes:
    try:
        return str.encode(key.as_posix() if isinstance(key, PurePath) else key, errors="surrogateescape")
    except (TypeError, UnicodeEncodeError):
        raise UsageError(f"a key must be valid text or a path, not {key!r:.80}") from None


def _schema_entry(name: str, field: WritableField) -> FieldEntry:
    if not isinstance(name, str) or not name:
        raise UsageError(f"a field's name must be a non-empty string, not {name!r}")
    if isinstance(field, type) or not hasattr(field, "schema_entry"):
        raise UsageError(
            f"field {name!r} must be an instance of stoker.fields.Field, such as IntField(); got {field!r}"
        )
    record_type = np.dtype(field.metadata_type)
    try:
        type_to_json(record_type)
    except ValueError as error:
        raise UsageError(f"field {name!r} has a metadata_type that cannot be stored: {error}") from None
    return FieldEntry(name, *field.schema_entry(), record_type)
