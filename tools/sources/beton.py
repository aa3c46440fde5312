"""FFCV's .beton files (version 2) as a source, plain or compressed with gzip.

The format has no checksums, so every offset and size is checked before it is used. Several files with the same fields
are stored one after the other.
"""

from __future__ import annotations

import bisect
import gzip
import itertools
import json
import math
import mmap
import os
import struct
import zlib
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.limits import check_expansion
from ...dataset_format.common.memory import Array
from ...fields.array.bytes_fields import BytesField, JSONField
from ...fields.array.field import NDArrayField, TorchTensorField
from ...fields.base import Field
from ...fields.scalar_fields import FloatField, IntField
from ..spool import UnpackedFiles
from .base import IndexedSource, Source, SourceError, SourceOptions

_HEADER = struct.Struct("<HHIQQ")  # version, fields, page size, samples, offset of the allocation table
_DESCRIPTOR = struct.Struct("<B16s1024s")  # type, name, arguments
_ARRAY_ARGUMENTS = struct.Struct("<32QQ")  # shape, length of the JSON that describes the dtype
_ALLOCATION = np.dtype([("sample", "<u8"), ("offset", "<u8"), ("size", "<u8")])
_CUSTOM_TYPE = 255
_JPEG, _RAW = 0, 1

_SIZED = np.dtype([("offset", "<u8"), ("size", "<u8")])

_BLOCK = 4 << 20


class FieldType(IntEnum):
    FLOAT = 0
    INT = 1
    IMAGE = 2
    BYTES = 3
    ARRAY = 4
    JSON = 5
    TENSOR = 6


_RECORDS: dict[FieldType, np.dtype[Any]] = {
    FieldType.FLOAT: np.dtype("<f8"),
    FieldType.INT: np.dtype("<i8"),
    FieldType.IMAGE: np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("offset", "<u8")]),
    FieldType.BYTES: _SIZED,
    FieldType.ARRAY: np.dtype("<u8"),
    FieldType.JSON: _SIZED,
    FieldType.TENSOR: np.dtype("<u8"),
}


class BetonField(NamedTuple):
    name: str
    type: FieldType
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    shape: tuple[int, ...] = ()


class BetonFile:
    """One memory-mapped .beton file. `name` is the user's name for it, since `path` may be an unpacked copy."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self.name = path.absolute(), name  # A cluster's workers have other working directories.
        if path.stat().st_size < _HEADER.size:
            raise self._damage("it is cut short within its header")
        with open(path, "rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _, num_fields, _, num_samples, self._data_end = _HEADER.unpack_from(self._bytes)
        if not self._data_end:
            raise self._damage("FFCV never finished writing it")
        if self._data_end > len(self._bytes) or (len(self._bytes) - self._data_end) % _ALLOCATION.itemsize:
            raise self._damage(f"it is cut short at {len(self._bytes):,} bytes, or its header is damaged")
        rows_start = _HEADER.size + num_fields * _DESCRIPTOR.size
        if rows_start > self._data_end:
            raise self._damage(f"it has no room for the {num_fields} fields that its header counts")
        self.fields = [self._field(offset) for offset in range(_HEADER.size, rows_start, _DESCRIPTOR.size)]
        if len({field.name for field in self.fields}) != num_fields:
            raise self._damage("two fields have one name (FFCV keeps only a name's first 16 characters)")
        # FFCV lays a row out like a C struct: numbers are aligned, and the other records are packed.
        row_type = np.dtype([(f"f{n}", _RECORDS[field.type]) for n, field in enumerate(self.fields)], align=True)
        self._data_start = rows_start + num_samples * row_type.itemsize
        if self._data_start > self._data_end:
            raise self._damage(f"it has no room for the {num_samples:,} samples that its header counts")
        self._rows = np.frombuffer(self._bytes, row_type, num_samples, rows_start)
        table = np.frombuffer(self._bytes[self._data_end :], _ALLOCATION)
        table = table[table["size"] > 0]  # An empty value has the offset of the next one.
        self._table = table[np.argsort(table["offset"])]
        self._offsets = self._table["offset"].copy()

    def __len__(self) -> int:
        return len(self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return BetonFile, (self._path, self.name)

    def sample(self, index: int) -> tuple[Any, ...]:
        """Return a sample's values. An image is an array of pixels, or the bytes of a JPEG."""
        values = []
        for field, record in zip(self.fields, self._rows[index], strict=True):
            try:
                values.append(self._value(field, record, index))
            except (ValueError, RecursionError) as error:
                raise self._damage(f"field {field.name!r}: {error}") from None
        return tuple(values)

    def _value(self, field: BetonField, record: Any, index: int) -> Any:
        if field.type in (FieldType.FLOAT, FieldType.INT):
            return record.item()
        if field.type in (FieldType.ARRAY, FieldType.TENSOR):
            data = self._read(index, int(record), math.prod(field.shape) * field.dtype.itemsize)
            return np.frombuffer(data, field.dtype).reshape(field.shape)
        if field.type is FieldType.IMAGE:
            return self._image(record, index)
        data = self._read(index, int(record["offset"]), int(record["size"]))
        return data if field.type is FieldType.BYTES else json.loads(data.removesuffix(b"\0"))

    def _image(self, record: Any, index: int) -> bytes | Array:
        if record["mode"] == _JPEG:  # FFCV's JPEGs are standard ones, so their channels need no swapping.
            return self._read(index, int(record["offset"]), None)
        if record["mode"] != _RAW:
            raise ValueError(f"the image has the unknown mode {record['mode']}")
        shape = int(record["height"]), int(record["width"]), 3
        return np.frombuffer(self._read(index, int(record["offset"]), math.prod(shape)), np.uint8).reshape(shape)

    def _read(self, index: int, offset: int, size: int | None) -> bytes:
        """Read one value. FFCV's allocation table repeats its sample and size, so a damaged record is noticed."""
        if size == 0:
            return b""
        place = int(self._offsets.searchsorted(np.uint64(offset)))
        sample, listed_offset, listed_size = self._table[place].item() if place < len(self._table) else (-1, -1, -1)
        if (sample, listed_offset) != (index, offset) or size not in (None, listed_size):
            raise ValueError("its record does not agree with the file's table of allocations")
        if not self._data_start <= offset <= self._data_end - listed_size:
            raise ValueError("its value lies outside the file's data")
        return self._bytes[offset : offset + listed_size]

    def _field(self, offset: int) -> BetonField:
        type_id, padded_name, arguments = _DESCRIPTOR.unpack_from(self._bytes, offset)
        name = padded_name.partition(b"\0")[0].decode(errors="replace")
        if type_id == _CUSTOM_TYPE:
            raise SourceError(
                f"{self.name}, field {name!r} has a custom type, whose layout only its class knows. Write the dataset "
                "again from its source: after `import stoker.ffcv_compat`, your FFCV script writes a Stoker file"
            )
        if type_id not in _RECORDS or not name:
            raise self._damage(f"the field {name!r} has the unknown type {type_id}" if name else "a field has no name")
        if type_id not in (FieldType.ARRAY, FieldType.TENSOR):
            return BetonField(name, FieldType(type_id))
        *shape, length = _ARRAY_ARGUMENTS.unpack_from(arguments)
        while shape and not shape[-1]:
            shape.pop()
        try:
            ((_, type_code),) = json.loads(arguments[_ARRAY_ARGUMENTS.size :][:length])
            dtype = np.dtype(str(type_code))
        except (TypeError, ValueError, SyntaxError):
            dtype = np.dtype(object)
        if dtype.kind not in "biufc":
            raise self._damage(f"the field {name!r} does not describe an array of numbers")
        return BetonField(name, FieldType(type_id), dtype, tuple(shape))

    def _damage(self, cause: str) -> SourceError:
        return SourceError(f"{self.name} is not a sound FFCV file: {cause}. Copy or write it again")


_PLAIN_FIELDS: dict[FieldType, type[Field]] = {
    FieldType.FLOAT: FloatField,
    FieldType.INT: IntField,
    FieldType.BYTES: BytesField,
    FieldType.JSON: JSONField,
}


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    return BetonSource(paths, options)


class BetonSource(IndexedSource):
    def __init__(self, paths: list[Path], options: SourceOptions) -> None:
        self._unpacked = UnpackedFiles()
        self._files = [BetonFile(self._uncompressed(path), str(path)) for path in paths]
        first = self._files[0]
        for file in self._files:
            if file.fields != first.fields:
                raise SourceError(f"{file.name} and {first.name} have different fields. Convert each alone")
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        super().__init__({field.name: _stoker_field(field, options) for field in first.fields}, options.classes)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._files[number].sample(index - self._starts[number])

    def _uncompressed(self, path: Path) -> Path:
        """A sample's values may be anywhere in the file, so a compressed one is unpacked first."""
        with open(path, "rb") as file:
            if file.read(2) != b"\x1f\x8b":
                return path
        copy = self._unpacked.create()
        try:
            with open(copy, "wb") as target, gzip.open(path) as source:
                while block := source.read(_BLOCK):
                    target.write(block)
                    check_expansion(target.tell(), os.path.getsize(path), str(path))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise SourceError(f"{path} is a damaged gzip file ({error}). Copy it again") from None
        except OSError as error:
            raise SourceError(f"cannot unpack {path} to {copy}: {error}. Unpack it yourself, or set TMPDIR") from None
        return copy


def _stoker_field(field: BetonField, options: SourceOptions) -> Field:
    if field.type is FieldType.IMAGE:
        return options.image_field()
    if field.type in (FieldType.ARRAY, FieldType.TENSOR):
        return (NDArrayField if field.type is FieldType.ARRAY else TorchTensorField)(field.dtype, field.shape)
    return _PLAIN_FIELDS[field.type]()
