"""CSV, TSV and JSONL manifests. One pass finds the columns' types and the classes, and a second gives the samples."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ...dataset_format.encoder import Keyed
from ...dataset_format.errors import UsageError
from ...dataset_format.limits import FIELDS
from ...dataset_format.progress import progress_bar
from . import columns
from .base import Source, SourceError, SourceOptions, StreamSource, Unreadable
from .classes import TableLabels
from .manifest_column import Column
from .manifest_rows import Row, open_rows
from .names import has_image_extension, some
from .table_paths import PathFinder


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    return Manifest(paths, options)


class Manifest(StreamSource):
    """The fields are `image`, `label` if there is one, and then the other columns in their order."""

    def __init__(self, paths: list[Path], options: SourceOptions) -> None:
        super().__init__({"image": options.image_field()})
        self._options, self._name = options, paths[0]
        self._tables = [(open_rows(path, options, self.warnings), PathFinder(path, options)) for path in paths]
        self._image, self._label = self._choose_columns()
        self._labels = TableLabels(options.classes)
        self._columns: dict[str, Column] = {}
        self._add_fields(self._survey())
        if self._label is None and (others := [n for n, each in self._columns.items() if each.kind in ("int", "text")]):
            self.warnings.append(
                f"{self._name} gives no labels. If one of {some(others)} has them, pass --label-column"
            )

    def __iter__(self) -> Iterator[Keyed | Unreadable]:
        for row, finder in self._rows():
            try:
                if row.problem:
                    raise UsageError(row.problem)
                key, path = finder.find(row.cells.get(self._image))
                yield Keyed(key, (path, *(self._value(column, row, finder) for column in self._columns.values())))
            except UsageError as error:
                yield Unreadable(row.place, str(error))

    def _rows(self) -> Iterator[tuple[Row, PathFinder]]:
        return ((row, finder) for table, finder in self._tables for row in table)

    def _value(self, column: Column, row: Row, finder: PathFinder) -> Any:
        value = row.cells.get(column.name)
        if column.kind in ("image", "mask"):
            return finder.find(value)[1]
        if column.name == self._label and column.kind in ("int", "text"):
            return self._labels.label_of(_class_name(value) if self._labels.are_names else column.convert(value))
        return column.convert(value)

    def _choose_columns(self) -> tuple[str, str | None]:
        head = list(islice(self._tables[0][0], 100))
        good = [row for row in head if not row.problem]
        if not good:
            raise SourceError(f"{head[0].place}: {head[0].problem}" if head else f"{self._name} has no rows of data")
        names = list(dict.fromkeys(name for row in good for name in row.cells))
        if self._options.image_column is not None:
            image = columns.named_column("--image-column", self._options.image_column, names, self._name)
        else:
            known = [name for name in names if columns.bare(name) in columns.IMAGE_NAMES]
            pictured = [name for name in names if any(has_image_extension(str(row.cells.get(name))) for row in good)]
            unmasked = [name for name in pictured if not columns.is_mask_name(name)]
            found = [name for name in known if name in pictured] or unmasked or known
            if len(found) != 1:
                state = f"{some(found)} could each" if found else f"none of {some(names, 20)} seems to"
                raise SourceError(f"in {self._name}, {state} hold the images' paths. Choose with --image-column")
            image = found[0]
        return image, columns.label_column([name for name in names if name != image], self._options, self._name)

    def _survey(self) -> int:
        """Show each column its values, and count the rows that have some. A bad row is reported before any writing."""
        self.total = surveyed = 0
        is_typed = all(table.is_typed for table, _ in self._tables)
        with progress_bar("scanning", None, self._options.progress, " rows") as bar:
            for row, finder in self._rows():
                self.total += 1
                bar.update()
                if problem := row.problem or self._path_problem(row, finder):
                    if not self._options.skip_bad:
                        raise Unreadable(row.place, problem).as_error()
                    continue
                surveyed += 1
                for name, value in row.cells.items():
                    if name == self._image:
                        continue
                    if name not in self._columns:
                        self._columns[name] = Column(name, is_typed, name == self._label)
                        FIELDS.check(len(self._columns), f"{self._name} has")
                    self._columns[name].observe(value, row.place)
                if self._label is not None:
                    self._labels.observe(_class_name(row.cells.get(self._label)))
        return surveyed

    def _path_problem(self, row: Row, finder: PathFinder) -> str | None:
        written = row.cells.get(self._image)
        if self._options.skip_bad and has_image_extension(str(written)):
            return None  # A lost file keeps its class, so that labels do not depend on which files are there.
        try:
            finder.find(written)
        except UsageError as error:
            return str(error)
        return None

    def _add_fields(self, num_rows: int) -> None:
        options = self._options
        columns.check_forced_types([self._image, *self._columns], options, self._name)
        if columns.forced_type(self._image, options) not in (None, "image"):
            raise UsageError(f"--column cannot change '{self._image}', which holds the images. See --image-column")
        kept = [column for name, column in self._columns.items() if columns.forced_type(name, options) != "drop"]
        self._columns = {column.name: column for column in sorted(kept, key=lambda each: each.name != self._label)}
        for name, column in self._columns.items():
            column.settle(num_rows, columns.forced_type(name, options), self._decimal_for(column), self.warnings)
            if name == self._label and column.kind in ("int", "text"):
                self.classes = self._labels.settle(column.kind == "text", self.warnings)
                field = columns.make_field("int", options)
            else:
                is_array = column.kind == "array"
                field = (is_array and column.shape.field()) or columns.make_field(
                    column.kind, options, self._files(name)
                )
            is_label = name == self._label and column.kind != "mask"
            self.fields["label" if is_label else columns.free_name(name, self.fields)] = field

    def _decimal_for(self, column: Column) -> str | None:
        """Semicolons are what spreadsheets write where fractions follow a comma. Elsewhere "1,2" may be a list."""
        if self._options.decimal:
            return self._options.decimal
        marks = set().union(*(each.decimal_marks() for each in self._columns.values()))
        if self._tables[0][0].separator == ";":
            return marks.pop() if len(marks) == 1 else None
        return "." if not column.needs_decimal() or marks == {"."} else None

    def _files(self, name: str) -> Iterator[bytes]:
        for row, finder in islice(self._rows(), 32):
            with contextlib.suppress(UsageError, OSError):
                yield Path(finder.find(row.cells.get(name))[1]).read_bytes()


def _class_name(value: Any) -> str:
    return "" if value is None else str(value).strip()
