"""One stored sample: its index row and its values, checked and read without compiled code."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .common.errors import CorruptDatasetError
from .common.memory import Array
from .description import Description
from .layout import (
    ALIGNMENT,
    KEY_FIELD,
    PARTS_FIELD,
    POINTER_OFFSET_BITS,
    POINTER_OFFSET_MASK,
    POINTER_TAG,
    VALUE_CHECKED_BYTES,
    VALUE_HEADER,
    align,
    record_name,
)

T = TypeVar("T")

# The number of a stored field that a composed dataset does not have.
_FOREIGN_FIELD = PARTS_FIELD - 1


class StoredValue(NamedTuple):
    field_number: int
    checksum: int
    header: memoryview
    data: memoryview

    def is_intact(self) -> bool:
        return zlib.crc32(self.data, zlib.crc32(self.header[:VALUE_CHECKED_BYTES])) == self.checksum


class StoredSample(NamedTuple):
    """A sample whose index row has been checked. Its values are unchecked until `verify` is called."""

    description: Description
    path: str
    position: int  # Its index in the dataset.
    row: Array  # A structured array of length one.
    data: memoryview
    # For a sample of a composed dataset: that dataset's number for each stored field, and the sample's stored index.
    field_numbers: Mapping[int, int] | None = None
    stored_position: int | None = None

    def record(self, field_number: int) -> Any:
        return self.row[record_name(field_number)][0]

    def read(self, pointer: int) -> Array:
        """The read-only bytes behind a pointer that `malloc` gave for this sample."""
        pointer = int(pointer)
        value = self._value_at(pointer & POINTER_OFFSET_MASK)
        if pointer >> POINTER_OFFSET_BITS != POINTER_TAG or pointer % ALIGNMENT or value is None:
            raise self.damage(f"{pointer:#x} does not point at one of the sample's values")
        return np.frombuffer(value.data.toreadonly(), np.uint8)

    def decode(self, field_number: int, decode: Callable[[Any, Callable[[int], Array]], T]) -> T:
        """Call `decode(record, read)` for one field, and add the file, sample and field to any damage it reports."""
        try:
            return decode(self.record(field_number), self.read)
        except CorruptDatasetError as error:
            raise self.damage(error.cause, field_number) from error.__cause__

    def key(self) -> str | None:
        self.verify([KEY_FIELD])
        stored = [value.data for value in self.values() if value.field_number == KEY_FIELD]
        return bytes(stored[0]).decode(errors="surrogateescape") if stored else None

    def values(self) -> Iterator[StoredValue]:
        offset, previous = 0, None
        while offset < len(self.data):
            value = self._value_at(offset)
            if value is None:
                raise self.damage("a value's size is damaged", self._field_at(offset, previous))
            yield value
            offset, previous = offset + align(VALUE_HEADER.size + len(value.data)), value.field_number

    def verify(self, field_numbers: Collection[int] | None = None) -> None:
        """Check every value's header, and the data of the given fields (of all, by default)."""
        headers_checksum, owner = 0, None
        for value in self.values():
            headers_checksum = zlib.crc32(value.header, headers_checksum)
            if value.field_number != PARTS_FIELD:  # Part checksums belong to the field of the value before them.
                owner = value.field_number
            if (field_numbers is None or owner in field_numbers) and not value.is_intact():
                raise self.damage(f"{'the key' if owner == KEY_FIELD else 'a value'} fails its checksum", owner)
        if headers_checksum != self.row["headers_checksum"][0]:
            if field_numbers is not None:
                self.verify()  # Checking all values finds the damaged header, so that the error names its field.
            raise self.damage("the values are not those that the index describes")

    def damage(self, cause: str, field_number: int | None = None) -> CorruptDatasetError:
        names = self.description.field_names
        field = names[field_number] if field_number is not None and field_number < len(names) else None
        own = self.position if self.stored_position is None else self.stored_position
        return renumbered_error(CorruptDatasetError(cause, self.path, own, field), self.position)

    def _value_at(self, offset: int) -> StoredValue | None:
        start = offset + VALUE_HEADER.size
        if start > len(self.data):
            return None
        size, field_number, checksum = VALUE_HEADER.unpack_from(self.data, offset)
        if size > len(self.data) - start:
            return None
        header, data = self.data[offset:start], self.data[start : start + size]
        return StoredValue(self._renumbered(field_number), checksum, header, data)

    def _renumbered(self, stored_number: int) -> int:
        if self.field_numbers is None or stored_number in (KEY_FIELD, PARTS_FIELD):
            return stored_number
        return self.field_numbers.get(stored_number, _FOREIGN_FIELD)

    def _field_at(self, offset: int, previous: int | None) -> int | None:
        """The field to blame for a damaged header: the one it names if that exists, or else the previous value's."""
        if offset + VALUE_HEADER.size <= len(self.data):
            claimed = self._renumbered(VALUE_HEADER.unpack_from(self.data, offset)[1])
            if claimed < len(self.description.fields) or claimed == KEY_FIELD:
                return claimed
        return previous


def renumbered_error(error: CorruptDatasetError, index: int) -> CorruptDatasetError:
    """A part's error about one of its samples, for the composed dataset in which that sample has this index."""
    if error.sample in (None, index):
        return error
    return CorruptDatasetError(f"{error.cause} (it is stored as sample {error.sample})", error.path, index, error.field)
