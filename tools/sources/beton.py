"""FFCV's .beton files, plain or gzip-compressed. Several with the same fields are joined in order."""

from __future__ import annotations

import bisect
import gzip
import itertools
import os
import zlib
from pathlib import Path
from typing import Any

from ...dataset_format.limits import check_expansion
from ...fields.array_fields import NDArrayField, TorchTensorField
from ...fields.base import Field
from ...fields.bytes_field import BytesField
from ...fields.json_field import JSONField
from ...fields.scalar_fields import FloatField, IntField
from .base import IndexedSource, Source, SourceError, SourceOptions
from .beton_file import BetonField, BetonFile, FieldType
from .unpacked import UnpackedFiles

_BLOCK = 4 << 20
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
