"""Parquet files as a source, read with pyarrow.

Hugging Face's conventions are understood: an image is a struct of `bytes` and `path`, and the class names are in the
schema's metadata.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ...dataset_format.common.errors import UsageError, describe_exception
from ...dataset_format.common.lazy import import_extra
from ...dataset_format.common.limits import ARCHIVE_EXPANSION, EXPANSION_ALLOWANCE, FIELDS, check_expansion
from ...dataset_format.common.progress import progress_bar
from ...dataset_format.write.encoder import Keyed
from ...fields.base import Field
from . import columns
from .base import Source, SourceError, SourceOptions, StreamSource, Unreadable
from .classes import TableLabels, label_names
from .columns import IMAGE_NAMES, PathFinder, bare, is_mask_name
from .names import has_image_extension, some, starts_as_image

_BATCH_BYTES = 4 << 20
_MOST_ROWS = 256

_EMPTY = {"float": math.nan, "text": "", "bytes": b""}


class ParquetTable:
    """One Parquet file: the types of its columns, and its rows, which are read a few at a time to bound memory."""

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
        # Dictionary encoding stores a repeated value once, so one decoded row may be as large as its whole stored
        # column.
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
        """The column's type, as one of the words that `--column` takes or "array"."""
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
        """A column's size in memory. The sizes in the file's metadata do not count repeats of a dictionary's values."""
        return int((column.dictionary_decode() if self._arrow.types.is_dictionary(column.type) else column).nbytes)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """Open the file with a read buffer, without which pyarrow reads a row group's whole column at once."""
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


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    return ParquetSource(paths, options)


class ParquetSource(StreamSource):
    """The fields are `image` and `label`, where there are such columns, and then the others in their order."""

    def __init__(self, paths: list[Path], options: SourceOptions) -> None:
        super().__init__({})
        self._options, self._name = options, paths[0]
        self._tables = [ParquetTable(path) for path in paths]
        first = self._tables[0]
        for table in self._tables:
            if table.types != first.types:
                raise SourceError(f"{table.path} and {first.path} differ in their columns. Convert them separately")
        FIELDS.check(len(first.types), f"{self._name} has")
        columns.check_forced_types(list(first.types), options, self._name)
        self.total = sum(table.num_rows for table in self._tables)
        kinds = {name: columns.forced_type(name, options) or first.kind_of(name) for name in first.types}
        self._kinds = {name: kind for name, kind in kinds.items() if kind != "drop"}
        self._image, self._label = self._choose_columns()
        self._labels, self._relabelled = TableLabels(options.classes), dict[Path, list[int]]()
        self._order = sorted(self._kinds, key=lambda name: (name != self._image, name != self._label))
        for name in self._order:
            role = "image" if name == self._image else "label" if name == self._label else name
            self.fields[columns.free_name(role, self.fields)] = self._field_for(name)

    def __iter__(self) -> Iterator[Keyed | Unreadable]:
        for table in self._tables:
            finder = PathFinder(table.path, self._options)
            for number, row in enumerate(table.rows(self._order)):
                try:
                    values = tuple(self._value(name, row[name], table, finder) for name in self._order)
                except UsageError as error:
                    yield Unreadable(f"{table.path}, row {number}", str(error))
                    continue
                image = row.get(self._image or "")
                path = image.get("path") if isinstance(image, dict) else image
                yield Keyed(path if path and isinstance(path, str) else f"{table.path.stem}/{number}", values)

    def _choose_columns(self) -> tuple[str | None, str | None]:
        first, options = self._tables[0], self._options
        if options.image_column is not None:
            images = [columns.named_column("--image-column", options.image_column, list(self._kinds), self._name)]
        else:
            images = [name for name, kind in self._kinds.items() if kind == "image"]
            images = images or [name for name in self._kinds if first.holds_paths(name)]
            images.sort(key=lambda name: columns.bare(name) not in columns.IMAGE_NAMES)
        if images:
            self._kinds[images[0]] = "image"
        others = [name for name, kind in self._kinds.items() if kind not in ("image", "mask")]
        label = columns.label_column(others, options, self._name)
        if label is None and len(named := [name for name in others if first.class_names(name)]) == 1:
            label = named[0]
        return next(iter(images), None), label

    def _field_for(self, name: str) -> Field:
        kind, first = self._kinds[name], self._tables[0]
        if name == self._label and kind in ("int", "text"):
            self._settle_labels(name, kind)
            return columns.make_field("int", self._options)
        if names := first.class_names(name):
            self.metadata.setdefault("class_names", {})[name] = names
        if kind == "int" and not columns.forced_type(name, self._options) and self._has_nulls(name):
            self.warnings.append(f"column '{name}' lacks some numbers, so it is stored as floats, with NaN for those")
            self._kinds[name] = kind = "float"
        if kind == "array":
            shape = columns.ArrayShape()
            for value in self._scan(name):
                shape.observe(value)
            if field := shape.field(first.element_type(name)):
                return field
            self._kinds[name] = kind = "json"
        return columns.make_field(kind, self._options, self._examples(name))

    def _settle_labels(self, name: str, kind: str) -> None:
        own = {table.path: table.class_names(name) for table in self._tables}
        names = own[self._name]
        if any(own.values()) and (unnamed := [path for path, each in own.items() if not each]):
            raise SourceError(f"{unnamed[0]} has no class names, but other files have. Convert them separately")
        if not names:
            for value in self._scan(name):
                self._labels.observe("" if value is None else str(value))
            self.classes = self._labels.settle(kind == "text", self.warnings)
        elif self._options.classes is None and all(each == names for each in own.values()):
            self.classes = names
        elif self._options.classes is None:
            raise SourceError(f"the files' classes differ from {some(names)} of {self._name}. Pass --classes-from")
        else:
            for path, names in own.items():
                self.classes, labels = label_names(names, self._options.classes, self.warnings)
                self._relabelled[path] = [labels[each] for each in names]

    def _value(self, name: str, value: Any, table: ParquetTable, finder: PathFinder) -> Any:
        kind = self._kinds[name]
        if name == self._label and kind in ("int", "text"):
            labels = self._relabelled.get(table.path)
            if labels is None or not isinstance(value, int) or value < 0:
                return self._labels.label_of(value)
            if value >= len(labels):
                raise UsageError(f"its label is {value}, but the file names only {len(labels)} classes")
            return labels[value]
        if kind in ("image", "mask"):
            if isinstance(value, dict):
                value = value.get("path") if value.get("bytes") is None else value["bytes"]
            return value if isinstance(value, bytes) else finder.find(value)[1]
        if kind == "bytes" and isinstance(value, dict) and value.get("bytes") is not None:
            return value["bytes"]  # Hugging Face stores sound and video as it does images.
        if kind == "json":
            return json.loads(json.dumps(value, default=_as_text))
        if value is None:
            if kind not in _EMPTY:
                raise UsageError(f"column '{name}' has no value")
            return _EMPTY[kind]
        if kind == "float" and isinstance(value, int) and float(value) != value:
            raise UsageError(f"no float holds the {value} in column '{name}'. Pass --column {name}=json")
        try:
            return _as_text(value) if kind == "text" else float(value) if kind == "float" else value
        except (TypeError, ValueError):
            raise UsageError(f"'{value!s:.60}' in column '{name}' is not a number") from None

    def _scan(self, name: str) -> Iterator[Any]:
        with progress_bar(f"scanning {name!r}", self.total, self._options.progress, " rows") as bar:
            for table in self._tables:
                for row in table.rows([name]):
                    bar.update()
                    yield row[name]

    def _has_nulls(self, name: str) -> bool:
        return any(table.has_nulls(name) for table in self._tables)

    def _examples(self, name: str) -> Iterator[bytes]:
        table = self._tables[0]
        for row in islice(table.rows([name]), 32):
            with contextlib.suppress(UsageError, OSError):
                value = self._value(name, row[name], table, PathFinder(table.path, self._options))
                yield value if isinstance(value, bytes) else Path(value).read_bytes()


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        raise UsageError("a nested column holds bytes, which JSON cannot. Leave it out with --column NAME=drop")
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
