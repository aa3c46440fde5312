"""One Parquet file through pyarrow: its columns' types, and its rows a few at a time."""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ...dataset_format.errors import describe_exception
from ...dataset_format.extras import import_extra
from ...dataset_format.limits import ARCHIVE_EXPANSION, EXPANSION_ALLOWANCE, check_expansion
from .base import SourceError
from .columns import IMAGE_NAMES, bare, is_mask_name
from .names import has_image_extension, some, starts_as_image

_BATCH_BYTES = 4 << 20
_MOST_ROWS = 256


class ParquetTable:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._parquet = import_extra("pyarrow.parquet", "parquet", "reading Parquet")
        self._arrow = import_extra("pyarrow", "parquet", "reading Parquet")
        with self._opened() as file:
            schema, self.num_rows = file.schema_arrow, int(file.metadata.num_rows)
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            size = sum(group.total_byte_size for group in groups)
            chunks = (group.column(number) for group in groups for number in range(group.num_columns))
            largest = max((chunk.total_uncompressed_size for chunk in chunks), default=0)
        self._file_size = os.path.getsize(path)
        check_expansion(size, self._file_size, str(path))
        # A dictionary holds a repeated value once, so each row of a batch may be as large as its whole column.
        safe_rows = max(EXPANSION_ALLOWANCE, ARCHIVE_EXPANSION.value * self._file_size) // max(largest, 1)
        self._batch_size = max(min(_BATCH_BYTES * self.num_rows // max(size, 1), safe_rows, _MOST_ROWS), 1)
        self.types: dict[str, Any] = {field.name: field.type for field in schema}
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise SourceError(f"{path} has more than one column named {some(repeated)}. Rename them")
        try:
            self._features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
        except (KeyError, TypeError, ValueError, RecursionError):
            self._features = {}

    def rows(self, names: list[str]) -> Iterator[dict[str, Any]]:
        for batch in self._batches(names):
            with self._reporting_damage():
                rows = batch.to_pylist()
            yield from rows

    def has_nulls(self, name: str) -> bool:
        return any(batch.column(0).null_count for batch in self._batches([name]))

    def class_names(self, name: str) -> list[str]:
        feature = self._features.get(name)
        names = feature.get("names") if isinstance(feature, dict) else None
        return [str(each) for each in names] if isinstance(names, list) else []

    def kind_of(self, name: str) -> str:
        tests, kind = self._arrow.types, self.types[name]
        kind = kind.value_type if tests.is_dictionary(kind) else kind
        is_file = tests.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}
        if is_file or tests.is_binary(kind) or tests.is_large_binary(kind) or tests.is_fixed_size_binary(kind):
            if is_file or any(starts_as_image(value) for value in self._first_values(name)):
                return "mask" if is_mask_name(name) else "image"
            return "image" if bare(name) in IMAGE_NAMES else "bytes"
        if tests.is_integer(kind) or tests.is_boolean(kind):
            return "int"
        if tests.is_floating(kind) or tests.is_decimal(kind):
            return "float"
        if self.element_type(name) is not None:
            return "array"
        return "json" if tests.is_nested(getattr(kind, "storage_type", kind)) else "text"

    def holds_paths(self, name: str) -> bool:
        is_named = bare(name) in IMAGE_NAMES and self.kind_of(name) == "text"
        return is_named and any(has_image_extension(str(value)) for value in self._first_values(name))

    def element_type(self, name: str) -> Any:
        """The NumPy type of the numbers in a column of lists, or None."""
        tests, outer = self._arrow.types, self.types[name]
        kind = getattr(outer, "storage_type", outer)
        while tests.is_list(kind) or tests.is_large_list(kind) or tests.is_fixed_size_list(kind):
            kind = kind.value_type
        if kind == outer or not (tests.is_integer(kind) or tests.is_floating(kind)):
            return None
        letter = "f" if tests.is_floating(kind) else "i" if tests.is_signed_integer(kind) else "u"
        return f"{letter}{kind.bit_width // 8}"

    def _first_values(self, name: str) -> list[Any]:
        return [row[name] for row in islice(self.rows([name]), 8) if row[name] is not None]

    def _batches(self, names: list[str]) -> Iterator[Any]:
        unpacked = 0
        with self._opened() as file:
            # One row group at a time, since pyarrow holds on to what it has read for one call.
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(self._batch_size, [group], names, use_threads=False):
                    unpacked += sum(map(self._unpacked_size, batch.columns))
                    check_expansion(unpacked, self._file_size, str(self.path))
                    yield batch

    def _unpacked_size(self, column: Any) -> int:
        """The sizes that a file declares leave out what dictionaries and runs stand for."""
        return int((column.dictionary_decode() if self._arrow.types.is_dictionary(column.type) else column).nbytes)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """Without a buffer, pyarrow would read a row group's whole column at once."""
        with (
            open(self.path, "rb") as handle,
            self._reporting_damage(),
            self._parquet.ParquetFile(
                handle, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise SourceError(
                f"{self.path} cannot be read as Parquet ({describe_exception(error)}). Copy or download it again"
            ) from None
