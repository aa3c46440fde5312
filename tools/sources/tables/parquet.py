"""Parquet files as a source, with Hugging Face's conventions for images, class names and lists of them."""

from __future__ import annotations

import base64
import contextlib
import json
import math
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.limits import FIELDS
from ....dataset_format.common.progress import progress_bar
from ....dataset_format.write.encoder import Keyed
from ....fields import MultiLabelField
from ....fields.base import Field
from ....fields.image import pillow
from ..base import Source, SourceError, SourceOptions, StreamSource, Unreadable
from ..names import some
from . import columns
from .classes import LabelLists, TableLabels, renumbering
from .columns import PathFinder, column_flag
from .parquet_table import ParquetTable, image_in_base64, partition_of

_EMPTY = {"float": math.nan, "text": "", "bytes": b""}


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
        self._add_partition_columns()
        FIELDS.check(len(first.types), f"{self._name} has")
        columns.check_forced_types(list(first.types), options, self._name)
        self.total = sum(table.num_rows for table in self._tables)
        self._kinds: dict[str, str] = {}
        #: For each column that stands for one place in a column of lists of images: that column, and the place.
        #: The place is None for the column of the lists' lengths.
        self._places: dict[str, tuple[str, int | None]] = {}
        self._lists: dict[str, LabelLists] = {}
        for name in first.types:
            self._add_column(name, columns.forced_type(name, options) or self._inferred_kind(name))
        FIELDS.check(len(self._kinds), f"{self._name} has")
        self._image, self._label = self._choose_columns()
        self._labels, self._relabelled = TableLabels(options.classes), dict[Path, list[int]]()
        self._order = sorted(self._kinds, key=lambda name: (name != self._image, name != self._label))
        for name in self._order:
            role = "image" if name == self._image else "label" if name == self._label else name
            role = columns.free_name(role or "_", self.fields)
            self.fields[role], self.columns[role] = self._field_for(name), self._places.get(name, (name,))[0]

    def __iter__(self) -> Iterator[Keyed | Unreadable]:
        for table in self._tables:
            finder = PathFinder(table.path, self._options)
            for number, row in enumerate(self._rows(table, self._order)):
                values: list[Any] = []
                try:
                    for name in self._order:
                        values.append(self._value(name, row[name], table, finder))
                except UsageError as error:
                    yield Unreadable(f"{table.path}, row {number}", str(error), list(self.fields)[len(values)])
                    continue
                image = row.get(self._image or "")
                path = image.get("path") if isinstance(image, dict) else image
                is_path = path and isinstance(path, str) and image_in_base64(path) is None
                yield Keyed(str(path) if is_path else f"{table.path.stem}/{number}", tuple(values))

    def _inferred_kind(self, name: str) -> str:
        kind = columns.chosen_type(name, self._tables[0].kind_of(name), self._options)
        if kind in ("text", "bytes") and self._tables[0].holds_videos(name):
            if self._options.videos:
                return "video"
            self.warnings.append(columns.videos_warning(name, kind))
        return kind

    def _add_partition_columns(self) -> None:
        """Add the columns in folders' names that a flag asks for, and warn of the others."""
        options, partitions = self._options, [partition_of(table.path) for table in self._tables]
        for name in [name for name in partitions[0] if name not in self._tables[0].types]:
            values = [partition.get(name) for partition in partitions]
            is_number = all(value is None or re.fullmatch("0|-?[1-9][0-9]{0,17}", value) for value in values)
            if columns.forced_type(name, options) or options.label_column == name:
                for table, value in zip(self._tables, values, strict=True):
                    table.add_constant(name, value, is_number)
            elif len(set(values)) > 1:
                self.warnings.append(
                    f"the column '{name}' is only in the names of folders, and is not stored. "
                    f"{column_flag(name, 'int' if is_number else 'text')} stores it"
                )

    def _add_column(self, name: str, kind: str) -> None:
        """A field holds one image, so a column of lists of images becomes a column for each place in the lists."""
        if kind == "drop":
            self.account.add(columns.DROPPED_COLUMNS, name)
        elif kind not in ("images", "masks"):
            self._kinds[name] = kind
        else:
            lengths = {len(items or ()) for items in self._scan(name)} or {0}
            FIELDS.check(max(lengths), f"the longest list of images in column '{name}' makes")
            for place in [*range(max(lengths)), *[None] * (len(lengths) > 1 or lengths == {0})]:
                part = f"{name}_{'count' if place is None else place}"
                part = columns.free_name(part, {*self._kinds, *self._tables[0].types})
                self._kinds[part], self._places[part] = "int" if place is None else kind[:-1], (name, place)
            if len(lengths) > 1:
                self.warnings.append(
                    f"column '{name}' has {min(lengths)} to {max(lengths)} images in a row, and each gets a field. "
                    f"A row with fewer has a black pixel in the others, and the field '{part}' says how many are real"
                )

    def _rows(self, table: ParquetTable, names: list[str]) -> Iterator[dict[str, Any]]:
        parts = {name: self._places[name] for name in names if name in self._places}
        filler = pillow.encoded(Image.new("L", (1, 1)), "PNG") if parts else None
        for row in table.rows(list(dict.fromkeys(parts.get(name, (name,))[0] for name in names))):
            for name, (column, place) in parts.items():
                items = row[column] or []
                row[name] = len(items) if place is None else items[place] if place < len(items) else filler
            yield row

    def _choose_columns(self) -> tuple[str | None, str | None]:
        first, options = self._tables[0], self._options
        if options.image_column is not None:
            images = [columns.named_column("--image-column", options.image_column, list(self._kinds), self._name)]
        else:
            images = [name for name, kind in self._kinds.items() if kind == "image"]
            images = images or [name for name in self._kinds if name in first.types and first.holds_paths(name)]
            images.sort(key=lambda name: columns.bare(name) not in columns.IMAGE_NAMES)
        if images:
            self._kinds[images[0]] = "image"
        others = [name for name, kind in self._kinds.items() if kind not in ("image", "mask", "video")]
        label = columns.label_column(others, options, self._name)
        if label is None and len(named := [name for name in others if first.class_names(name)]) == 1:
            label = named[0]
        return next(iter(images), None), label

    def _field_for(self, name: str) -> Field:
        kind, first = self._kinds[name], self._tables[0]
        options, is_label = self._options, name == self._label
        is_asked = kind == "multilabel" or (is_label and options.label_separator is not None)
        if name in self._places:
            return columns.make_field(kind, options, self._examples(name))
        if first.class_names(name, of_items=True) and (is_asked or (kind == "array" and self._are_label_sets(name))):
            return self._declared_lists_field(name)
        if is_asked and not first.class_names(name):
            return self._lists_field(name)
        if is_label and kind in ("int", "text", "multilabel"):
            self._kinds[name] = "text" if kind == "text" else "int"
            self._settle_labels(name, kind)
            return columns.make_field("int", options)
        if names := first.class_names(name) or first.class_names(name, of_items=True):
            self._store_names(name, names)
        elif is_label and first.is_list(name) and not columns.forced_type(name, options):
            self.warnings.append(columns.label_lists_warning(name))
        if kind == "multilabel":
            self._kinds[name] = kind = "int"  # It is declared to have one label in each row.
        if kind == "text" and not columns.forced_type(name, options) and first.holds_base64_images(name):
            self.warnings.append(
                f"column '{name}' holds images in Base64, which are stored as text. "
                f"{column_flag(name, 'image')} decodes them"
            )
        if not columns.forced_type(name, options):
            self._warn_of_changes(name, kind)
        if kind == "json" and (nested := first.nested_class_names(name)):
            self.metadata.setdefault("class_names", {})[name] = nested
        if kind == "json" and "binary" in str(first.types[name]):
            self.warnings.append(f"column '{name}' is stored as JSON, in which its bytes are written in Base64")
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

    def _warn_of_changes(self, name: str, kind: str) -> None:
        """Warn of what the inferred type does not keep."""
        first = self._tables[0]
        if kind == "text" and first.holds_image_names(name) and any(self._examples(name)):
            self.account.add(columns.paths_remark(name), name)
        if kind == "array" and len(shape := getattr(first.types[name], "shape", ())) > 1:
            self.warnings.append(f"column '{name}' holds tensors of the shape {tuple(shape)}, which are stored flat")
        if getattr(first.types[name], "precision", 0) > sys.float_info.dig:
            rounded = (each for each in self._scan(name) if each is not None and Decimal(str(float(each))) != each)
            for value in islice(rounded, 1):
                self.warnings.append(
                    f"the {value} in column '{name}' is rounded to a float. "
                    f"{column_flag(name, 'text')} keeps it as it is written"
                )

    def _are_label_sets(self, name: str) -> bool:
        """Whether declared lists of labels are each sample's classes, and not one for each of its words or boxes."""
        if self._image is None and name != self._label:
            return False
        lists = (labels or [] for labels in self._scan(name))
        return all(
            len(set(labels)) == len(labels) and None not in labels and min(labels, default=0) >= 0 for labels in lists
        )

    def _declared_lists_field(self, name: str) -> Field:
        self._kinds[name], names = "multilabel", self._tables[0].class_names(name, of_items=True)
        if name == self._label:
            self._settle_labels(name, "multilabel", of_items=True)
            return MultiLabelField(len(self.classes or names))
        self._store_names(name, names)
        if self._label is None and self.classes is None:
            self.classes = names
        return MultiLabelField(len(names))

    def _lists_field(self, name: str) -> Field:
        options, is_label = self._options, name == self._label
        self._kinds[name] = "multilabel"
        self._lists[name] = lists = LabelLists(options.classes if is_label else None, options.label_separator)
        for value in self._scan(name):
            lists.observe(value)
        field, classes = lists.settle(self.warnings)
        if is_label:
            self.classes = classes
        elif classes:
            self.metadata.setdefault("class_names", {})[name] = classes
        return field

    def _store_names(self, name: str, names: list[str]) -> None:
        """Keep the class names of a column that is not the label. Its numbers are stored as they are."""
        for table in self._tables:
            if (table.class_names(name) or table.class_names(name, of_items=True)) != names:
                raise SourceError(
                    f"{table.path} and {self._name} differ in the classes of '{name}'. Convert them separately"
                )
        self.metadata.setdefault("class_names", {})[name] = names

    def _settle_labels(self, name: str, kind: str, of_items: bool = False) -> None:
        own = {table.path: table.class_names(name, of_items) for table in self._tables}
        names = own[self._name]
        if any(own.values()) and (unnamed := [path for path, each in own.items() if not each]):
            raise SourceError(f"{unnamed[0]} has no class names, but other files have. Convert them separately")
        if not names:
            for value in self._scan(name):
                self._labels.observe("" if value is None else str(value))
            self.classes = self._labels.settle(kind == "text", self.warnings)
            self._labels.warn_of_combinations(self.warnings)
        elif self._options.classes is None and all(each == names for each in own.values()):
            self.classes = names
        elif self._options.classes is None:
            raise SourceError(f"the files' classes differ from {some(names)} of {self._name}. Pass --classes-from")
        else:
            self.classes = list(self._options.classes)
            self._relabelled = {path: renumbering(each, self.classes, self.warnings) for path, each in own.items()}

    def _value(self, name: str, value: Any, table: ParquetTable, finder: PathFinder) -> Any:
        kind = self._kinds[name]
        if name in self._lists:
            return self._lists[name].labels_of(value)
        if kind == "multilabel":
            return [self._label_of(label, table) for label in value or ()] if name == self._label else value or []
        if name == self._label and kind in ("int", "text"):
            return self._label_of(value, table)
        if kind in ("image", "mask", "video"):
            return _file_in(name, value, finder)
        if kind == "bytes" and isinstance(value, dict):  # Hugging Face stores sound and video as it does images.
            return value["bytes"] if value.get("bytes") is not None else _read_file(finder.find(value.get("path"))[1])
        if kind == "json":
            return json.loads(json.dumps(value, default=_as_json_text))
        if value is None:
            if kind not in _EMPTY:
                raise UsageError(f"column '{name}' has no value")
            return _EMPTY[kind]
        if kind == "float" and isinstance(value, int) and float(value) != value:
            raise UsageError(f"no float holds the {value} in column '{name}'. Pass {column_flag(name, 'json')}")
        if kind == "int" and isinstance(value, int) and value >= 2**63:  # Hashes of 64 bits are unsigned.
            raise UsageError(f"no int64 holds the {value} in column '{name}'. Pass {column_flag(name, 'json')}")
        try:
            return _as_text(value) if kind == "text" else float(value) if kind == "float" else value
        except (TypeError, ValueError):
            raise UsageError(f"'{value!s:.60}' in column '{name}' is not a number") from None

    def _label_of(self, value: Any, table: ParquetTable) -> Any:
        labels = self._relabelled.get(table.path)
        if labels is None or not isinstance(value, int) or value < 0:
            return self._labels.label_of(value)
        if value >= len(labels):
            raise UsageError(f"its label is {value}, but the file names only {len(labels)} classes")
        return labels[value]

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
        for row in islice(self._rows(table, [name]), 32):
            with contextlib.suppress(UsageError, OSError):
                value = _file_in(name, row[name], PathFinder(table.path, self._options))
                yield value if isinstance(value, bytes) else Path(value).read_bytes()


def _file_in(name: str, value: Any, finder: PathFinder) -> bytes | str:
    """The bytes or the path of the file in a cell of column `name`."""
    if isinstance(value, dict):
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    if value is None:
        raise UsageError(f"it names no image in column '{name}'")
    return value if isinstance(value, bytes) else image_in_base64(value) or finder.find(value)[1]


def _read_file(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _as_json_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else _as_text(value)


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UsageError("a column that is to be text holds bytes that are not UTF-8") from None
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
