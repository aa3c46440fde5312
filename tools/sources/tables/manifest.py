"""Manifests as a source: CSV, TSV or JSONL tables that name an image file in each row.

The table is read twice. The first pass finds the classes and each column's type from all of its values, and the second
yields the samples. `manifest_rows.py` splits the file into rows.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from ....dataset_format.common.account import Remark
from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.limits import FIELDS
from ....dataset_format.common.progress import progress_bar
from ....dataset_format.write.encoder import Keyed
from ....fields.base import Field
from ..base import OnlyVideosError, Source, SourceError, SourceOptions, StreamSource, Unreadable
from ..names import composed, has_image_extension, has_video_extension, some
from . import columns
from .classes import LabelLists, TableLabels
from .columns import MISSING, ArrayShape, PathFinder, column_flag, is_code, is_mask_name, read_number
from .manifest_rows import Row, open_rows, start_of

_TRUTH = {"true": 1, "false": 0}
#: The types of the columns that name files.
_FILE_KINDS = ("image", "mask", "video")


class Column:
    """Finds the type of one column and converts its values.

    Call `observe` with every value, then `settle` once, and then `convert` for each value. `is_typed` is true for JSON,
    where a string stays text even if it looks like a number.
    """

    def __init__(self, name: str, is_typed: bool, is_label: bool = False) -> None:
        self.name, self._is_typed, self._is_label = name, is_typed, is_label
        self.kind, self.shape = "text", ArrayShape()
        self._counts: Counter[str] = Counter()
        #: For messages: the first value in each category of `_sorts_of`, with its line and column.
        self._first: dict[str, str] = {}
        self._decimal = "."

    def observe(self, value: Any, place: str) -> None:
        if isinstance(value, list):
            self.shape.observe(value)
        for sort in self._sorts_of(value):
            if sort not in self._counts:
                self._first[sort] = f"{place}, column '{self.name}': '{value!s:.60}'"
            self._counts[sort] += 1

    def decimal_marks(self) -> set[str]:
        """The decimal marks that this column proves the file to use, as "1,5" proves the comma."""
        return set() if self._counts["text"] else {mark for mark in ".," if self._counts[f"only {mark}"]}

    def settle(self, num_rows: int, forced: str | None, decimal: str | None, warnings: list[str]) -> None:
        """Choose the column's type. `forced` is the type from `--column`, and `decimal` the file's decimal mark."""
        counts = self._counts
        missing = num_rows - sum(counts[sort] for sort in ("number", "truth", "text", "list", "object"))
        self.kind = forced or self._infer(missing, warnings)
        if self.kind in ("int", "float"):
            self._decimal = decimal = self._find_decimal(decimal)
            if not forced and counts["number"]:
                is_whole = not counts[f"fraction {decimal}"]
                is_int = is_whole if self._is_label else not (counts[f"float {decimal}"] or missing)
                self.kind = "int" if is_int else "float"
            if missing and self.kind == "float" and not self._is_label:
                warnings.append(f"column '{self.name}' lacks a number in {missing:,} of its rows, which get NaN")

    def convert(self, value: Any) -> Any:
        if self.kind in ("int", "float"):
            return self._as_number(value)
        if self.kind == "array":
            return value
        if self.kind == "json":
            return value if self._is_typed else _parse_json(value)
        text = "" if value is None else composed(value) if isinstance(value, str) else json.dumps(value)
        return text.encode() if self.kind == "bytes" else text

    def _sorts_of(self, value: Any) -> list[str]:
        """The categories that a value is counted in, such as "number", "text" and "path". A missing value has none."""
        if isinstance(value, list | dict):
            return ["list" if isinstance(value, list) else "object"]
        if value is None or (isinstance(value, str) and value.lower() in MISSING):
            return []
        if isinstance(value, bool):
            return ["truth"]
        if not isinstance(value, str):
            return self._number_sorts(value, value) if abs(value) < 2**63 or type(value) is float else ["object"]
        if not self._is_typed or self._is_label:
            if value.lower() in _TRUTH:
                return ["truth"]
            with_point, with_comma = read_number(value, "."), read_number(value, ",")
            if with_point is not None or with_comma is not None:
                marks = ["code"] * (is_code(value) and not self._is_label) + ["comma"] * ("," in value)
                return self._number_sorts(with_point, with_comma) + marks
        elif read_number(value, ".") is not None and not is_code(value):
            return ["text", "quoted number"]
        return (
            ["text", "path"]
            if has_image_extension(value)
            else ["text", "video"]
            if has_video_extension(value)
            else ["text"]
        )

    @staticmethod
    def _number_sorts(with_point: float | None, with_comma: float | None) -> list[str]:
        """The categories of a number, given its value with each decimal mark, or None where it has none.

        "only ," is a number only with a decimal comma, and "either" has a different value with each mark. "long" is an
        integer that a float cannot hold exactly.
        """
        sorts = ["number", "long"] if isinstance(with_point, int) and abs(with_point) > 2**53 else ["number"]
        if with_point is not with_comma and with_point != with_comma:
            sorts.append("only ," if with_point is None else "only ." if with_comma is None else "either")
        for mark, number in ((".", with_point), (",", with_comma)):
            if isinstance(number, float):
                is_whole = number.is_integer() and abs(number) < 2**63
                sorts += [f"float {mark}"] if is_whole else [f"float {mark}", f"fraction {mark}"]
        return sorts

    def _infer(self, missing: int, warnings: list[str]) -> str:
        counts = self._counts
        if counts["list"] or counts["object"]:
            is_array = counts["list"] and not any(counts[sort] for sort in ("number", "truth", "text", "object"))
            return "array" if is_array and not missing and self.shape.field() else "json"
        if counts["path"] and counts["path"] == counts["text"] and is_mask_name(self.name) and not missing:
            return "mask"
        if counts["quoted number"] == counts["text"] > 0 and not counts["number"]:
            warnings.append(
                f"{self._first['text']} is in quotes, and stays text unless {column_flag(self.name, 'float')}"
            )
        # A column with gaps is stored as floats, which would round long identifiers, so those stay text.
        if counts["code"] or (counts["long"] and missing) or not (counts["number"] or counts["truth"]):
            return "text"
        if not counts["text"]:
            return "float" if missing and not self._is_label else "int"
        if counts["number"] >= counts["text"]:
            if not self._is_label:
                raise SourceError(
                    f"{self._first['text']} is not a number, as most of that column's values are. "
                    f"Correct it, or pass {column_flag(self.name, 'text')}"
                )
            warnings.append(f"{self._first['text']} is not a number, so all labels are taken as names of classes")
        return "text"

    def _find_decimal(self, decimal: str | None) -> str:
        counts = self._counts
        if decimal is None and (counts["either"] or counts["only ,"]):
            labels = ". If it is several labels, pass --label-separator ," if self._is_label and counts["comma"] else ""
            raise SourceError(
                f"{self._first['either' if counts['either'] else 'only ,']} can be read in more than one way. "
                "Say which mark starts a fraction, with --decimal . or --decimal , "
                f"or pass {column_flag(self.name, 'text')}" + labels
            )
        return decimal or "."

    def holds_image_names(self) -> bool:
        return self._counts["path"] == self._counts["text"] > 0

    def holds_video_names(self) -> bool:
        return self._counts["video"] == self._counts["text"] > 0

    def holds_lists(self) -> bool:
        return self._counts["list"] > 0 and not self._counts["object"]

    def needs_decimal(self) -> bool:
        """Whether some numbers have commas, so that reading them depends on knowing the file's decimal mark."""
        return bool(self._counts["comma"])

    def _as_number(self, value: Any) -> Any:
        if value is None or (isinstance(value, str) and value.lower() in MISSING):
            if self.kind == "int" or self._is_label:
                raise UsageError(f"column '{self.name}' has no value")
            return math.nan
        if not isinstance(value, str):
            return int(value) if isinstance(value, bool) else value
        number = _TRUTH.get(value.lower(), read_number(value, self._decimal))
        if number is None:
            raise UsageError(
                f"'{value:.60}' in column '{self.name}' is no number with the decimal mark '{self._decimal}'"
            )
        return number


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"'{text:.60}' is not JSON: {error}") from None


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
            if not forced and column.kind == "text" and column.holds_video_names() and self._opens_files:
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
        if (
            is_inferred
            and self._opens_files
            and column.kind == "text"
            and column.holds_image_names()
            and any(self._files(name))
        ):
            cure = f"{column_flag(name, 'image')} stores the images"
            self.account.add(Remark("warning", "columns that name images, and are stored as text", cure), name)
        array_field = column.shape.field() if column.kind == "array" else None
        return array_field or columns.make_field(column.kind, options, self._files(name))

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
