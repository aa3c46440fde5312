"""`EncodedValue`: one field of one sample as it is stored, which can be written to another file without encoding it."""

from __future__ import annotations

import functools
import operator
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..common.errors import UsageError
from ..common.memory import Array
from ..description import Description, FieldEntry
from ..layout import PARTS_FIELD, POINTER_OFFSET_BITS, POINTER_TAG, VALUE_HEADER, align, record_name
from ..sample import StoredSample

#: A little-endian pointer: five bytes of offset, and then the tag that all pointers have.
_POINTER = re.compile(b".{5}" + re.escape(POINTER_TAG.to_bytes(3, "little")), re.DOTALL)


class _Value(NamedTuple):
    """One value of a field. `pointer` is the one that led to it in the old file."""

    pointer: int
    data: bytes
    in_parts: bool


class _Arena(Protocol):
    def adopt(self, data: Array, *, in_parts: bool) -> int: ...

    def require(self, features: int) -> None: ...


@dataclass(frozen=True, repr=False)
class EncodedValue:
    """A field's record and values. It holds its own copy of them, and can be pickled."""

    _entry: FieldEntry
    _record: bytes
    _values: list[_Value]
    #: The required-feature bits that a file with this value must set.
    _features: int

    def __repr__(self) -> str:
        return f"<encoded {self._entry.type} of {sum(len(value.data) for value in self._values):,} bytes>"


def encoded_value(sample: StoredSample, number: int) -> EncodedValue:
    """Take a field out of a sample, in which it must have been verified."""
    values: list[_Value] = []
    offset, owner = 0, None
    for value in sample.values():
        if value.field_number == number:
            values.append(_Value(POINTER_TAG << POINTER_OFFSET_BITS | offset, bytes(value.data), False))
        elif value.field_number == PARTS_FIELD and owner == number:  # The part checksums of the value before.
            values[-1] = values[-1]._replace(in_parts=True)
        offset, owner = offset + align(VALUE_HEADER.size + len(value.data)), value.field_number
    entry, record = sample.description.fields[number], sample.row[record_name(number)].tobytes()
    return EncodedValue(entry, record, values, features_of(entry, sample.description))


def features_of(entry: FieldEntry, description: Description) -> int:
    """The required-feature bits that a field's values may need. A file does not say which field needs which."""
    if entry.type == "custom":  # It may hold anything that the file's features allow.
        return description.features
    of_types = functools.reduce(operator.or_, (other.required_features for other in description.fields))
    return description.features & ~of_types if entry.type in ("image", "video") else 0


def write_encoded(value: EncodedValue, entry: FieldEntry, destination: Array, arena: _Arena) -> None:
    """Store a value in the field that `entry` describes. A pointer is an offset into its sample, so each is renewed."""
    old = value._entry
    if (old.type, old.parameters, old.record_type) != (entry.type, entry.parameters, entry.record_type):
        raise UsageError(
            f"the value was encoded by a field of the type {old.type} {old.parameters}, but this field is "
            f"{entry.type} {entry.parameters}. Write it with the field that it came from: dataset.fields[{old.name!r}]"
        )
    buffers = [np.frombuffer(each.data, np.uint8) for each in value._values]
    if may_hold_pointers := entry.type == "custom":
        buffers = [buffer.copy() for buffer in buffers]
    moved = {
        each.pointer.to_bytes(8, "little"): arena.adopt(buffer, in_parts=each.in_parts).to_bytes(8, "little")
        for each, buffer in zip(value._values, buffers, strict=True)
    }

    def with_new_pointers(data: bytes) -> Array:
        return np.frombuffer(_POINTER.sub(lambda match: moved.get(match[0], match[0]), data), np.uint8)

    destination[:] = with_new_pointers(value._record).view(destination.dtype).reshape(destination.shape)
    for each, buffer in zip(value._values, buffers, strict=True) if may_hold_pointers else ():
        buffer[:] = with_new_pointers(each.data)
    arena.require(value._features)


class CopiedField:
    """A field that takes only encoded values. It needs no class of its own, so custom fields are copied too."""

    def __init__(self, entry: FieldEntry, features: int) -> None:
        self._entry, self.metadata_type, self.possible_features = entry, entry.record_type, features

    def schema_entry(self) -> tuple[str, dict[str, Any]]:
        return self._entry.type, self._entry.parameters

    def prepare_to_write(self) -> None:
        pass

    def encode(self, destination: Array, value: Any, malloc: Any) -> None:
        write_encoded(value, self._entry, destination, malloc)
