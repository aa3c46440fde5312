"""Reading one Parquet file with pyarrow: what its columns hold, and its rows, a few at a time.

Hugging Face declares each column's feature, such as `Image`, `Audio` or `ClassLabel`, in the schema's metadata. A
column's declared feature decides its type, and otherwise its Arrow type and its first values do.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ....dataset_format.common.errors import StokerError, describe_exception
from ....dataset_format.common.lazy import import_extra
from ....dataset_format.common.limits import ARCHIVE_EXPANSION, EXPANSION_ALLOWANCE, check_expansion
from ....fields.image.formats import is_heic, is_tiff
from ....fields.image.pillow import open_image
from ..base import SourceError
from ..names import has_image_extension, has_video_extension, some, starts_as_image, starts_as_video
from .columns import IMAGE_NAMES, bare, is_mask_name

_BATCH_BYTES = 4 << 20
_MOST_ROWS = 256
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def _is_image(file: Any) -> bool:
    if not isinstance(file, dict):
        return starts_as_image(file) or is_tiff(file) or is_heic(file)
    with contextlib.suppress(StokerError):
        return (
            has_image_extension(file["path"] or "")
            or _is_image(file["bytes"] or b"")
            or bool(open_image(file["bytes"] or b""))
        )
    return False


def _is_video(file: Any) -> bool:
    if isinstance(file, dict):
        return _is_video(file.get("path")) or _is_video(file.get("bytes"))
    return starts_as_video(file) if isinstance(file, bytes) else isinstance(file, str) and has_video_extension(file)


def image_in_base64(value: Any) -> bytes | None:
    """The image file that a text spells in Base64, bare or as a `data:` URL, or None if it is other text."""
    if isinstance(value, str):
        text = value.partition(",")[2] if value.startswith("data:") else value
        with contextlib.suppress(ValueError):
            if _is_image(base64.b64decode(text[:64], validate=True)):
                return base64.b64decode(text)
    return None


def partition_of(path: Path) -> dict[str, str | None]:
    """The columns that Spark, pandas and pyarrow keep in folders' names, as in `label=cat/part-0.parquet`."""
    pairs = (folder.partition("=") for folder in path.parent.parts)
    return {name: None if value == _NO_VALUE else unquote(value) for name, mark, value in pairs if name and mark}


def _class_names_in(feature: Any, path: str) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list):
        for item in feature:
            yield from _class_names_in(item, path)
    elif isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        if isinstance(feature.get("names"), list):
            yield path, [str(each) for each in feature["names"]]
    elif isinstance(feature, dict):
        for key, inner in feature.items():
            yield from _class_names_in(inner, path if key == "feature" else f"{path}.{key}")


class ParquetTable:
    """One Parquet file. It is opened anew for each pass over its rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._constants: dict[str, int | str | None] = {}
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

    def add_constant(self, name: str, value: str | None, is_number: bool) -> None:
        """Add a column that has one value in all rows."""
        self._constants[name] = int(value) if is_number and value is not None else value
        self.types[name] = self._arrow.int64() if is_number else self._arrow.string()

    def rows(self, names: list[str]) -> Iterator[dict[str, Any]]:
        for batch in self._batches(names):
            with self._reporting_damage():
                rows = batch.to_pylist()
            yield from rows

    def groups_with(self, name: str, value: int) -> tuple[int, ...]:
        """The row groups in which, going by their statistics, a column of integers may have this value."""
        with self._opened() as file:
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            place = [file.schema.column(number).path for number in range(len(file.schema))].index(name)
            found = [group.column(place).statistics for group in groups]
            return tuple(
                n for n, own in enumerate(found) if not (own and own.has_min_max) or own.min <= value <= own.max
            )

    def read_groups(self, groups: tuple[int, ...], names: Collection[str]) -> Any:
        """Some row groups as an Arrow table, with those of these columns that the file has."""
        with self._opened() as file:
            return file.read_row_groups(groups, [name for name in self.types if name in names], use_threads=False)

    def has_nulls(self, name: str) -> bool:
        return any(batch.column(0).null_count for batch in self._batches([name]))

    def class_names(self, name: str, of_items: bool = False) -> list[str]:
        """The declared names of a column of labels or, with `of_items`, of a column of lists of labels."""
        names = self._feature(name, of_items).get("names")
        return [str(each) for each in names] if isinstance(names, list) else []

    def nested_class_names(self, name: str) -> dict[str, list[str]]:
        """The declared names of the labels inside a column of objects, by their keys, such as "category"."""
        return {path[1:]: names for path, names in _class_names_in(self._features.get(name), "") if path}

    def kind_of(self, name: str) -> str:
        """The column's type, as one of the words that `--column` takes, or "images" or "masks" for lists of them."""
        tests, kind = self._arrow.types, self.types[name]
        kind = kind.value_type if tests.is_dictionary(kind) else kind
        if self._is_file(kind):
            holds_images = self._are_images(name, self._feature(name), self._first_values(name))
            return "bytes" if not holds_images else "mask" if is_mask_name(name) else "image"
        if self.is_list(name) and self._is_file(kind.value_type):
            items = [item for items in self._first_values(name) for item in items if item is not None]
            if self._are_images(name, self._feature(name, of_items=True), items):
                return "masks" if is_mask_name(name) else "images"
        if tests.is_integer(kind) or tests.is_boolean(kind):
            return "int"
        if tests.is_floating(kind) or tests.is_decimal(kind):
            return "float"
        if self.element_type(name) is not None:
            return "array"
        return "json" if tests.is_nested(getattr(kind, "storage_type", kind)) else "text"

    def is_list(self, name: str) -> bool:
        tests, kind = self._arrow.types, self.types[name]
        return bool(tests.is_list(kind) or tests.is_large_list(kind) or tests.is_fixed_size_list(kind))

    def holds_paths(self, name: str) -> bool:
        return bare(name) in IMAGE_NAMES and self.kind_of(name) == "text" and self.holds_image_names(name)

    def holds_image_names(self, name: str) -> bool:
        return any(has_image_extension(str(value)) for value in self._first_values(name))

    def holds_videos(self, name: str) -> bool:
        """Whether a column of texts or bytes has the paths or the files of videos."""
        values = self._first_values(name)
        return self._feature(name).get("_type") == "Video" or (bool(values) and all(map(_is_video, values)))

    def holds_base64_images(self, name: str) -> bool:
        return self.kind_of(name) == "text" and any(map(image_in_base64, self._first_values(name)))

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

    def _feature(self, name: str, of_items: bool = False) -> dict[str, Any]:
        feature = self._features.get(name)
        if of_items:  # A list is declared as [item] by older versions of `datasets`, and as {"feature": item} by newer.
            is_bare = isinstance(feature, list) and len(feature) == 1
            feature = feature[0] if is_bare else feature.get("feature") if isinstance(feature, dict) else None  # type: ignore[index]
        return feature if isinstance(feature, dict) else {}

    def _is_file(self, kind: Any) -> bool:
        """Whether values of this Arrow type are files: bytes, or Hugging Face's struct of bytes and a path."""
        tests = self._arrow.types
        is_struct = tests.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}
        return bool(
            is_struct or tests.is_binary(kind) or tests.is_large_binary(kind) or tests.is_fixed_size_binary(kind)
        )

    @staticmethod
    def _are_images(name: str, feature: dict[str, Any], files: list[Any]) -> bool:
        if feature.get("_type") not in (None, "Value"):
            return bool(feature["_type"] == "Image")
        return any(map(_is_image, files)) or bare(name) in IMAGE_NAMES

    def _first_values(self, name: str) -> list[Any]:
        return list(islice((row[name] for row in islice(self.rows([name]), 1000) if row[name] not in (None, [])), 8))

    def _batches(self, names: list[str]) -> Iterator[Any]:
        unpacked, stored = 0, [name for name in names if name not in self._constants]
        with self._opened() as file:
            # One row group at a time, since pyarrow holds on to what it has read for one call.
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(self._batch_size, [group], stored, use_threads=False):
                    unpacked += sum(map(self._unpacked_size, batch.columns))
                    check_expansion(unpacked, self._file_size, str(self.path))
                    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                    for name in self._constants.keys() & names:
                        columns[name] = self._arrow.array([self._constants[name]] * len(batch), self.types[name])
                    yield batch if stored == names else self._arrow.record_batch(columns)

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
