"""Encoding samples: each field's `encode` fills its record and stores its values, which then get their checksums.

An encoded sample holds no offset into any file, so it can be made in any process and written anywhere.
"""

from __future__ import annotations

import operator
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import reduce
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ..common.account import Remark, report
from ..common.errors import BadSampleError, UsageError, describe_exception
from ..common.memory import Array
from ..description import Description, FieldEntry, type_to_json
from ..layout import (
    ALIGNMENT,
    KEY_FIELD,
    PART_SIZE,
    PARTS_FIELD,
    POINTER_OFFSET_BITS,
    POINTER_OFFSET_MASK,
    POINTER_TAG,
    VALUE_HEADER,
    Buffer,
    align,
    part_checksums,
    record_name,
)
from ..sample import StoredSample
from .copying import EncodedValue, write_encoded
from .spool import LargeBytes, blocks_of, joined, view_of

_OTHER_ORDER = Remark(
    "warning",
    "named tuples whose names are in another order than the fields, and that are stored by position",
    python_cure="To store them by name, give sample._asdict()",
)
Malloc: TypeAlias = Callable[[int], tuple[int, Array]]
#: `zlib.crc32`, or a faster function with the same results.
Crc32: TypeAlias = Callable[[Any, int], int]

_CHECKED_HEADER = struct.Struct("<QI")
# A smaller value is checked whole in some ten microseconds, and only in the first epoch, so parts would gain nothing.
_SMALLEST_IN_PARTS = 256 << 10
_arena_in_use: ContextVar[Arena] = ContextVar("arena_in_use")


class EncodedSample(NamedTuple):
    """A sample's index row, and its bytes as pieces to write end to end."""

    row: Buffer  # The builder fills in its checksum and offset.
    pieces: list[Buffer | LargeBytes]
    field_sizes: list[int]
    has_key: bool
    features: int  # The required-feature bits that a file with this sample must set.

    @classmethod
    def from_stored(cls, sample: StoredSample) -> EncodedSample:
        """Check a sample of another file, and take it over without decoding."""
        sample.verify()
        field_sizes, has_key = [0] * len(sample.description.fields), False
        for value in sample.values():
            if value.field_number == KEY_FIELD:
                has_key = True
            elif value.field_number < len(field_sizes):
                field_sizes[value.field_number] += len(value.data)
        return cls(
            sample.row.view(np.uint8).tobytes(), [sample.data], field_sizes, has_key, sample.description.features
        )


class Chunk(NamedTuple):
    """Consecutive samples, joined so that they cross between processes cheaply."""

    rows: Buffer
    data: Buffer | LargeBytes
    field_sizes: Array  # The bytes of values, with a row for each sample and a column for each field.
    keyed: Array  # Whether each sample has a key.
    features: Array  # The required-feature bits of each sample.

    @classmethod
    def join(cls, samples: Iterable[EncodedSample], description: Description) -> Chunk:
        listed = list(samples)
        return cls(
            rows=b"".join(sample.row for sample in listed),
            data=joined([piece for sample in listed for piece in sample.pieces]),
            field_sizes=np.array([sample.field_sizes for sample in listed], np.int64).reshape(
                len(listed), len(description.fields)
            ),
            keyed=np.array([sample.has_key for sample in listed], bool),
            features=np.array([sample.features for sample in listed], np.uint32),
        )

    def split(self, room: int, description: Description, least: int) -> tuple[Chunk, Chunk]:
        """Split off as many samples as fit in `room` bytes with their rows, but no fewer than `least`."""
        row_size = description.row_type.itemsize
        sizes = np.frombuffer(self.rows, description.row_type)["size"].astype(np.int64)
        count = max(int(np.searchsorted(np.cumsum(sizes + row_size), room, "right")), least)
        rows_end, data_end = count * row_size, int(sizes[:count].sum())
        rows, data = memoryview(self.rows), view_of(self.data)
        return (
            Chunk(
                rows[:rows_end], data[:data_end], self.field_sizes[:count], self.keyed[:count], self.features[:count]
            ),
            Chunk(
                rows[rows_end:], data[data_end:], self.field_sizes[count:], self.keyed[count:], self.features[count:]
            ),
        )


class Arena:
    """Collects one sample's values while its fields are encoded. It is the `malloc` that `Field.encode` is given."""

    def __init__(self) -> None:
        self.field_number = 0
        self.size = 0
        self.payload_size = 0
        self.features = 0
        self._values: list[tuple[int, Array | LargeBytes, Crc32, bool]] = []

    def __call__(self, size: int) -> tuple[int, Array]:
        size = operator.index(size)
        if not 0 <= size <= POINTER_OFFSET_MASK - self.size:
            raise UsageError(f"malloc({size}): a size is not negative, and a sample holds at most 1 TiB")
        data = np.zeros(size, np.uint8)
        return self.adopt(data), data

    def adopt(self, data: Array | LargeBytes, crc32: Crc32 = zlib.crc32, in_parts: bool = False) -> int:
        """Store a flat array of bytes without copying it, and return its pointer. The array must not change later.

        With `in_parts`, a large value also gets a checksum for each of its parts. See `pipeline/parts.py`.
        """
        pointer, size = POINTER_TAG << POINTER_OFFSET_BITS | self.size, len(data)
        in_parts = in_parts and size >= _SMALLEST_IN_PARTS
        self._values.append((self.field_number, data, crc32, in_parts))
        self.size += VALUE_HEADER.size + align(size)
        if in_parts:
            self.size += VALUE_HEADER.size + align(4 * -(-size // PART_SIZE))
        self.payload_size += size
        return pointer

    def require(self, features: int) -> None:
        """Say that only a reader which knows these required-feature bits can read this sample."""
        self.features |= features

    def seal(self) -> tuple[list[Buffer | LargeBytes], int]:
        """The sample's bytes, and the checksum of its values' headers."""
        pieces: list[Any] = []
        for field_number, data, crc32, in_parts in self._values:
            checksum = _append_value(pieces, field_number, data, crc32)
            if in_parts:
                _append_value(pieces, PARTS_FIELD, part_checksums(pieces[-2], checksum), zlib.crc32)
        return pieces, zlib.crc32(b"".join(pieces[::3]))


def _append_value(pieces: list[Any], field_number: int, data: Array | LargeBytes, crc32: Crc32) -> int:
    """Append three pieces: the header, the data and the padding. Returns the value's checksum."""
    checksum = zlib.crc32(_CHECKED_HEADER.pack(len(data), field_number))
    for block in blocks_of(data):
        checksum = crc32(block, checksum)
    pieces += [VALUE_HEADER.pack(len(data), field_number, checksum), view_of(data), bytes(-len(data) % ALIGNMENT)]
    return checksum


def framed_value(field_number: int, data: Array) -> list[Buffer]:
    """One value as it is stored: its header, its data and its padding."""
    pieces: list[Buffer] = []
    _append_value(pieces, field_number, data, zlib.crc32)
    return pieces


def store_spooled(malloc: Malloc, data: Array | LargeBytes) -> int:
    """Store what a `ValueSpool` collected, and return its pointer. Only a user's own `malloc` needs it in memory."""
    if isinstance(malloc, Arena):
        return malloc.adopt(data)
    pointer, buffer = malloc(len(data))
    for block in blocks_of(view_of(data)):
        buffer[: len(block)], buffer = np.frombuffer(block, np.uint8), buffer[len(block) :]
    return pointer


def require_features(malloc: Malloc, features: int) -> None:
    """`Arena.require`, also for a field that is called by a user's field with a `malloc` of the user's own."""
    arena = malloc if isinstance(malloc, Arena) else _arena_in_use.get(None)
    if arena is not None:
        arena.require(features)


class WritableField(Protocol):
    """The writer's view of `stoker.fields.Field`.

    A field whose `encode` may call `require_features` also has those bits as an attribute, `possible_features`.
    """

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
        features = reduce(operator.or_, (getattr(field, "possible_features", 0) for field in fields.values()))
        self.schema = Description(
            tuple(_schema_entry(name, field) for name, field in fields.items()), features=features
        )
        # A field may depend on the others. For example, boxes must know whether their image is shrunk.
        self.fields = {
            name: field._beside(fields.values()) if hasattr(field, "_beside") else field
            for name, field in fields.items()
        }
        self._record_names = [record_name(number) for number in range(len(fields))]
        self.schema.to_bytes()  # A schema past a limit is refused now, and not after the last sample.

    def prepare(self) -> None:
        """Let the fields load what they need, once, before worker processes are forked."""
        for field in self.fields.values():
            field.prepare_to_write()

    def encode(self, index: int, sample: Any, progress: Any) -> EncodedSample:
        """`progress[1]` is set to each field's number in turn, so that the parent can name it if this process dies."""
        key, sample = sample if isinstance(sample, Keyed) else (None, sample)
        try:
            values, text = self._in_field_order(sample), None if key is None else _key_bytes(key)
        except UsageError as error:
            raise BadSampleError(index, key, None, str(error)) from None
        row_bytes = bytearray(self.schema.row_type.itemsize)
        row, arena = np.frombuffer(row_bytes, self.schema.row_type), Arena()
        field_sizes = [0] * len(values)
        in_use = _arena_in_use.set(arena)
        for number, (name, field) in enumerate(self.fields.items()):
            arena.field_number, progress[1], before = number, number, arena.payload_size
            try:
                if type(values[number]) is EncodedValue:
                    write_encoded(values[number], self.schema.fields[number], row[self._record_names[number]], arena)
                else:
                    field.encode(row[self._record_names[number]], values[number], arena)
            except Exception as error:
                _arena_in_use.reset(in_use)
                raise BadSampleError(index, key, name, describe_exception(error)) from error
            field_sizes[number] = arena.payload_size - before
        _arena_in_use.reset(in_use)
        if text is not None:
            arena.field_number = KEY_FIELD
            arena.adopt(np.frombuffer(text, np.uint8))
        pieces, row["headers_checksum"] = arena.seal()
        row["size"] = arena.size
        return EncodedSample(row_bytes, pieces, field_sizes, key is not None, arena.features)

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
        own_names = getattr(sample, "_fields", names)  # A named tuple's, such as a row of pandas' `itertuples`.
        if any(own != name and own in self.fields for own, name in zip(own_names, names, strict=False)):
            report(_OTHER_ORDER)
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
