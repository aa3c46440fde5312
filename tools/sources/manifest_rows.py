"""Splitting a manifest into rows: JSON lines, or delimited text whose separator and header are found here."""

from __future__ import annotations

import csv
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...dataset_format.common.limits import FIELDS, SCHEMA_DEPTH, check_json_depth
from .base import SourceError, SourceOptions
from .columns import IMAGE_NAMES, bare, field_name
from .names import has_image_extension, some
from .text import LONGEST_LINE, find_encoding, read_lines

#: A space is tried last, for lists of "path label" such as Caffe's.
_SEPARATORS = ",\t;| "
_LINES_FOR_A_HEADER = 100
_FENCE = "`" * 3


class Row(NamedTuple):
    """One row. `place` is its file and line, and `problem` says why it cannot be used, if it cannot."""

    place: str
    cells: dict[str, Any]
    problem: str | None = None


class Rows(ABC):
    """The rows of one file, which is read again on each iteration. Cells are keyed by lower-case column names."""

    is_typed = False
    separator = ""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.encoding = path, encoding

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    def _lines(self) -> Iterator[str]:
        """The file's lines. A Markdown code fence, which comes along with copied text, counts as an empty line."""
        return ("\n" if line.startswith(_FENCE) else line for line in read_lines(self.path, self.encoding))


def open_rows(path: Path, options: SourceOptions, warnings: list[str]) -> Rows:
    lines = JSONLines(path, options.encoding or find_encoding(path, warnings))
    first = next((line for _, line in lines.contents()), "")
    if first == "[" or first.replace(" ", "").startswith("[{"):
        raise SourceError(f"{path} is one JSON array, but a manifest has one object a line. `jq -c '.[]'` converts it")
    return lines if first.startswith("{") else Delimited(path, lines.encoding, options, warnings)


class JSONLines(Rows):
    is_typed = True

    def contents(self) -> Iterator[tuple[int, str]]:
        numbered = ((number, line.strip()) for number, line in enumerate(self._lines(), 1))
        return ((number, line) for number, line in numbered if line and not line.startswith("//"))

    def __iter__(self) -> Iterator[Row]:
        for number, line in self.contents():
            place = f"{self.path}, line {number}"
            if line.count("[") + line.count("{") > SCHEMA_DEPTH.value:
                check_json_depth(line.encode(), f"{place} has")
            try:
                record = json.loads(line)
            except ValueError as error:
                cause = (
                    f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
                )
                yield Row(place, {}, f"it is not JSON ({cause}). Each line must be one whole object")
                continue
            if not isinstance(record, dict):
                yield Row(place, {}, "it is not a JSON object")
                continue
            FIELDS.check(len(record), f"{place} has")
            cells = {field_name(name) or "_": value for name, value in record.items()}
            yield Row(place, cells, None if len(cells) == len(record) else "two of its keys differ only in letter case")


class _Layout(NamedTuple):
    separator: str
    #: The lines before the first row of data.
    skip: int
    names: list[str]
    has_header: bool


class Delimited(Rows):
    def __init__(self, path: Path, encoding: str, options: SourceOptions, warnings: list[str]) -> None:
        super().__init__(path, encoding)
        csv.field_size_limit(LONGEST_LINE)  # A run-length encoded mask is often longer than the default limit.
        self._image_names = {bare(options.image_column)} if options.image_column else IMAGE_NAMES
        head = list(islice(self._lines(), _LINES_FOR_A_HEADER))
        layouts = [layout for separator in _SEPARATORS[:-1] if (layout := self._find_layout(head, separator))]
        layout = max(layouts, key=_width, default=None) or self._find_layout(head, " ")
        if layout is None:
            wanted = f"the column '{options.image_column}'" if options.image_column else "a column of images' paths"
            raise SourceError(
                f"{path} was read as a manifest, but {wanted} is not in it. It starts '{''.join(head).strip():.80}'. "
                "Give the table a header such as 'path,label', or name the column with --image-column"
            )
        self.separator, self._layout = layout.separator, layout
        FIELDS.check(_width(layout), f"{path} has")
        if repeated := [name for name, count in Counter(layout.names).items() if name and count > 1]:
            raise SourceError(f"{path} has more than one column named {some(repeated)}. Rename them")
        # Many tools write tabs between values and give quotes no meaning.
        self._has_quoting = self.separator != "\t" or self._quotes_are_paired()
        # The first column may be unnamed without a warning, because pandas writes its index there.
        for number, name in enumerate(layout.names[1:], 1):
            if not name and any(any(_split(line, self.separator)[number:][:1]) for line in head[layout.skip :]):
                warnings.append(f"column {number + 1} of {path} has no name, and is left out. Name it to keep it")

    def __iter__(self) -> Iterator[Row]:
        names = self._layout.names
        width = max(number for number, name in enumerate(names, 1) if name)
        for number, cells in self._records(self._has_quoting):
            if not any(cells) or (cells[0].lower() == names[0] and [field_name(cell) for cell in cells] == names):
                continue  # The header is repeated where several files were concatenated.
            problem = None
            if len(cells) < width or any(cells[width:]):
                problem = (
                    f"it has {len(cells)} values for {width} columns. "
                    f"A value that holds {self.separator!r} needs double quotes around it"
                )
            named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Row(f"{self.path}, line {number}", named, problem)

    def _records(self, has_quoting: bool) -> Iterator[tuple[int, list[str]]]:
        number = skip = self._layout.skip
        lines = islice(self._lines(), skip, None)
        if self.separator == " " and not self._layout.has_header:  # The path may hold spaces of its own.
            yield from enumerate((line.strip().rsplit(None, 1) for line in lines), skip + 1)
            return
        quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True, quoting=quoting)
        try:
            for cells in reader:
                yield number + 1, [cell.strip() for cell in cells]
                number = skip + reader.line_num
        except csv.Error as error:
            raise SourceError(
                f"{self.path}, line {number + 1} cannot be read ({error}). Check that its double quotes are closed, "
                "and doubled within a value"
            ) from None

    def _quotes_are_paired(self) -> bool:
        """Whether double quotes in a tab-separated file enclose values, and are not just part of the text.

        A quoted value that contains both a tab and a line end is more likely two rows with one stray quote each.
        """
        try:
            return not any("\t" in cell and "\n" in cell for _, cells in self._records(True) for cell in cells)
        except SourceError:
            return False

    def _find_layout(self, head: list[str], separator: str) -> _Layout | None:
        """Find the header among the first lines, assuming `separator`. Return None if they are no such table.

        The data starts at the first line that names an image. The header is the last line above it that has a known
        column name, or else the line just above it. This skips any title above the header.
        """
        named, previous, widest = None, None, None
        for number, line in enumerate(head):
            cells = _split(line, separator)
            if paths := [has_image_extension(cell) for cell in cells if cell]:
                if any(paths) and not (named is None and len(paths) == 1 and _has_separator(line)):
                    fits = previous is not None and _width(previous) >= max(len(paths), 2)
                    return named or (previous if fits else _without_header(line, number, separator))
                previous = _Layout(separator, number + 1, [field_name(cell) for cell in cells], True)
                is_wider = named is None or _width(previous) >= _width(named)
                if is_wider and any(bare(cell) in self._image_names for cell in cells):
                    named = previous
                    widest = max(widest or named, named, key=_width)
        # No path has an extension, so the start of the data is unknown. The first of the widest candidates is taken,
        # because a later one may be a row of data with a label such as "photo".
        return widest if separator != " " else None


def _width(layout: _Layout) -> int:
    return sum(map(bool, layout.names))


def _split(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def _has_separator(line: str) -> bool:
    """Whether a line has several cells. "cat;1.jpg" ends in an image's extension, but is not one path."""
    return any(len(list(filter(None, _split(line, separator)))) > 1 for separator in "\t;|")


def _without_header(line: str, skip: int, separator: str) -> _Layout | None:
    cells = line.strip().rsplit(None, 1) if separator == " " else list(filter(None, _split(line, separator)))
    names = ["path" if has_image_extension(cell) else "label" for cell in cells]
    return _Layout(separator, skip, names, False) if names in (["path"], ["path", "label"], ["label", "path"]) else None
