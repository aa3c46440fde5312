"""Manifests as a source: CSV, TSV or JSONL tables that name an image file in each row.

The table is read twice. The first pass finds the classes and each column's type from all of its values, and the second
yields the samples. `manifest_rows.py` splits the file into rows, and `column_types.py` finds the types.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.limits import FIELDS
from ....dataset_format.common.progress import progress_bar
from ....dataset_format.write.encoder import Keyed
from ....fields.base import Field
from ..base import OnlyVideosError, Source, SourceError, SourceOptions, StreamSource, Unreadable
from ..names import has_image_extension, has_video_extension, some
from . import columns
from .classes import LabelLists, TableLabels
from .column_types import Column
from .columns import PathFinder
from .manifest_rows import Row, open_rows, start_of

#: The types of the columns that name files.
_FILE_KINDS = ("image", "mask", "video")


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    try:
        return Manifest(paths, options)
    except SourceError as error:
        words = re.findall(r"\.\w+", start_of(paths[0]))
        if not options.videos and any(map(has_video_extension, words)) and not any(map(has_image_extension, words)):
            raise OnlyVideosError(str(error)) from None
        raise


class Finder(Protocol):
    def find(self, written: Any) -> tuple[str, str]:
        """Return a sample's key and its file, given the path in a cell."""


class Manifest(StreamSource):
    """The fields are `image` or `video`, `label` if a column holds labels, and then the other columns in order."""

    def __init__(self, paths: list[Path], options: SourceOptions, finders: Sequence[Finder] | None = None) -> None:
        """`finders` is for tables that only describe images that are found otherwise. No file is then opened."""
        super().__init__({options.medium: options.medium_field()})
        self._options, self._name, self._opens_files = options, paths[0], finders is None
        finders = finders or [PathFinder(path, options) for path in paths]
        self._tables = list(zip((open_rows(path, options, self.warnings) for path in paths), finders, strict=True))
        self._image, self._label = self._choose_columns()
        for table, _ in self._tables[1:]:
            names = {name for row in islice(table, 100) for name in row.cells}
            if names and self._image not in names:
                raise SourceError(
                    f"{table.path} has no column '{self._image}', as {self._name} has. Give the tables one header"
                )
        self.columns[options.medium] = self._image
        self._lists: dict[str, LabelLists] = {}
        self._labels = TableLabels(options.classes)
        self._columns: dict[str, Column] = {}
        self._add_fields(self._survey())
        others = [name for name, column in self._columns.items() if column.kind in ("int", "text")]
        if self._label is None and others and self._opens_files:
            self.warnings.append(
                f"{self._name} gives no labels. If one of {some(others)} has them, pass --label-column"
            )

    def __iter__(self) -> Iterator[Keyed | Unreadable]:
        fields = list(self.fields)
        for row, finder in self._rows():
            values: list[Any] = []
            try:
                if row.problem:
                    raise UsageError(row.problem)
                key, path = finder.find(row.cells.get(self._image))
                values.append(path)
                for column in self._columns.values():
                    values.append(self._value(column, row, finder))
            except UsageError as error:
                yield Unreadable(row.place, str(error), fields[len(values)])
            else:
                yield Keyed(key, tuple(values))

    def _rows(self) -> Iterator[tuple[Row, Finder]]:
        return ((row, finder) for table, finder in self._tables for row in table)

    def _value(self, column: Column, row: Row, finder: Finder) -> Any:
        value = row.cells.get(column.name)
        if column.name in self._lists:
            return self._lists[column.name].labels_of(value)
        if column.kind in _FILE_KINDS:
            return finder.find(value)[1]
        if column.name == self._label and column.kind in ("int", "text"):
            return self._labels.label_of(_class_name(value) if self._labels.are_names else column.convert(value))
        return column.convert(value)

    def _choose_columns(self) -> tuple[str, str | None]:
        head, options = list(islice(self._tables[0][0], 100)), self._options
        good = [row for row in head if not row.problem]
        if not good:
            raise SourceError(f"{head[0].place}: {head[0].problem}" if head else f"{self._name} has no rows of data")
        names = list(dict.fromkeys(name for row in good for name in row.cells))
        if self._options.image_column is not None:
            image = columns.named_column("--image-column", self._options.image_column, names, self._name)
        else:
            known = [name for name in names if columns.bare(name) in columns.known_names(options)]
            pictured = [name for name in names if any(options.names_medium(str(row.cells.get(name))) for row in good)]
            unmasked = [name for name in pictured if not columns.is_mask_name(name)]
            found = [name for name in known if name in pictured] or unmasked or known
            found = found[:1] if options.videos and pictured else found  # Several cameras each get a field.
            nested = [name for name in names if all(isinstance(row.cells.get(name), list | dict) for row in good)]
            for name in nested if set(found) <= set(nested) else ():
                if any(map(options.names_medium, re.findall(r"\.\w+", str(good[0].cells[name])))):
                    raise SourceError(
                        f"in {self._name}, the paths are inside the lists or objects of '{name}'. "
                        "Give each path a column of its own, or read the table in Python and use DatasetWriter"
                    )
            if len(found) != 1:
                state = f"{some(found)} could each" if found else f"none of {some(names, 20)} seems to"
                raise SourceError(
                    f"in {self._name}, {state} hold the {options.medium}s' paths. Choose with --image-column"
                )
            image = found[0]
        if (
            not options.videos
            and self._opens_files
            and all(has_video_extension(str(row.cells.get(image))) for row in good)
        ):
            raise OnlyVideosError(f"column '{image}' of {self._name} names videos")
        return image, columns.label_column([name for name in names if name != image], self._options, self._name)

    def _survey(self) -> int:
        """The first pass: let each column observe its values, and return the number of good rows.

        A bad row is therefore reported before anything is written.
        """
        self.total = surveyed = 0
        is_typed = all(table.is_typed for table, _ in self._tables)
        bad: Unreadable | None = None
        with progress_bar("scanning", None, self._options.progress, " rows") as bar:
            for row, finder in self._rows():
                self.total += 1
                bar.update()
                problem = row.problem or self._path_problem(row, finder)
                if problem and not self._options.skip_bad:
                    bad = bad or Unreadable(row.place, problem)
                # The error waits for a good row, since only that shows that skipping the bad ones would help.
                if bad and (surveyed or not problem):
                    raise bad.as_error(True)
                if problem:
                    continue
                surveyed += 1
                for name, value in row.cells.items():
                    if name == self._image:
                        continue
                    if name not in self._columns:
                        self._columns[name] = Column(name, is_typed, name == self._label)
                        FIELDS.check(len(self._columns), f"{self._name} has")
                        self._add_lists_if_asked(name)
                    self._columns[name].observe(value, row.place)
                    if name in self._lists:
                        self._lists[name].observe(value)
                if self._label is not None and self._label not in self._lists:
                    self._labels.observe(_class_name(row.cells.get(self._label)))
        if bad:
            raise bad.as_error(False)
        return surveyed

    def _add_lists_if_asked(self, name: str) -> None:
        options, is_label = self._options, name == self._label
        if columns.forced_type(name, options) == "multilabel" or (is_label and options.label_separator is not None):
            self._lists[name] = LabelLists(options.classes if is_label else None, options.label_separator)

    def _path_problem(self, row: Row, finder: Finder) -> str | None:
        written = row.cells.get(self._image)
        if self._options.skip_bad and self._options.names_medium(str(written)):
            return None  # A missing file's row still counts, so that the labels do not depend on which files exist.
        try:
            finder.find(written)
        except UsageError as error:
            return str(error)
        return None

    def _add_fields(self, num_rows: int) -> None:
        options = self._options
        columns.check_forced_types([self._image, *self._columns], options, self._name)
        if columns.forced_type(self._image, options) not in (None, options.medium):
            raise UsageError(f"--column cannot change '{self._image}', which holds the images. See --image-column")
        kept = [column for name, column in self._columns.items() if columns.forced_type(name, options) != "drop"]
        for name in sorted(self._columns.keys() - {column.name for column in kept}):
            self.account.add(columns.DROPPED_COLUMNS, name)
        self._columns = {column.name: column for column in sorted(kept, key=lambda each: each.name != self._label)}
        for name, column in self._columns.items():
            forced = "multilabel" if name in self._lists else columns.forced_type(name, options)
            column.settle(num_rows, forced, self._decimal_for(column), self.warnings)
            column.kind = forced or columns.chosen_type(name, column.kind, options)
            if self._may_name_files(column) and column.holds_video_names():
                column.kind = "video" if options.videos else "text"
                self.warnings += [] if options.videos else [columns.videos_warning(name, "text")]
            if column.kind in _FILE_KINDS and not self._opens_files:
                column.kind = "text"
            field_name = (
                "label" if name == self._label and column.kind != "mask" else columns.free_name(name, self.fields)
            )
            self.fields[field_name], self.columns[field_name] = self._field_for(column), name

    def _field_for(self, column: Column) -> Field:
        name, options = column.name, self._options
        if name in self._lists:
            field, classes = self._lists[name].settle(self.warnings)
            if name == self._label:
                self.classes = classes
            elif classes:
                self.metadata.setdefault("class_names", {})[name] = classes
            return field
        if name == self._label and column.kind in ("int", "text"):
            self.classes = self._labels.settle(column.kind == "text", self.warnings)
            self._labels.warn_of_combinations(self.warnings)
            return columns.make_field("int", options)
        is_inferred = columns.forced_type(name, options) is None
        if is_inferred and name == self._label and column.holds_lists():
            self.warnings.append(columns.label_lists_warning(name))
        if self._may_name_files(column) and column.holds_image_names() and any(self._files(name)):
            self.account.add(columns.paths_remark(name), name)
        array_field = column.shape.field() if column.kind == "array" else None
        return array_field or columns.make_field(column.kind, options, self._files(name))

    def _may_name_files(self, column: Column) -> bool:
        """An export's column "key" has the names that the samples had, and is no second column of files."""
        is_inferred = columns.forced_type(column.name, self._options) is None
        return is_inferred and self._opens_files and column.kind == "text" and columns.bare(column.name) != "key"

    def _decimal_for(self, column: Column) -> str | None:
        """The decimal mark for a column, or None if the file does not show which it is.

        Spreadsheets separate cells with semicolons where the decimal mark is a comma, so only such a file may have
        decimal commas without `--decimal`. In any other file "1,2" could be a list.
        """
        if self._options.decimal:
            return self._options.decimal
        marks = set().union(*(each.decimal_marks() for each in self._columns.values()))
        if self._tables[0][0].separator == ";":
            return marks.pop() if len(marks) == 1 else None
        return "." if not column.needs_decimal() or marks == {"."} else None

    def _files(self, name: str) -> Iterator[bytes]:
        """The contents of the first files that a column names, from which a mask's depth is chosen."""
        for row, finder in islice(self._rows(), 32):
            with contextlib.suppress(UsageError, OSError):
                yield Path(finder.find(row.cells.get(name))[1]).read_bytes()


def _class_name(value: Any) -> str:
    return "" if value is None else str(value).strip()
