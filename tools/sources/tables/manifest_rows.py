"""Reading a manifest and splitting it into rows: JSON lines, or cells whose separator and header are found here."""

from __future__ import annotations

import csv
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ....dataset_format.common.limits import FIELDS, SCHEMA_DEPTH, check_json_depth
from ..base import SourceError, SourceOptions
from ..names import some
from .columns import bare, field_name, known_names, read_number

#: A space is tried last, for lists of "path label" such as Caffe's.
_SEPARATORS = ",\t;| "
_LINES_FOR_A_HEADER = 100
#: Lines that hold no data: a Markdown code fence or table rule, and what DOS or a crash leaves at a file's end.
_FILLER = re.compile(r"`{3}|[\x1a\0]+$|\|( *:?-+:? *\|)+\s*$")
_COCO_LIST = re.compile(r'"(images|licenses)"\s*:\s*\[\s*\{|"annotations"\s*:\s*\[\s*\{[^}]*"image_id"')
_OTHER_COCO_LIST = re.compile(r'"(annotations|categories)"\s*:\s*\[\s*\{')
_ARRAY_OF_VALUES = re.compile(r'\[\s*["\[]')
_FIRST_MEMBER = re.compile(r'\{\s*"([^"]*)"\s*:\s*"?([^"]*)')
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]{3,4}")
_HEAD_SIZE = 1 << 20
_SHORT_LISTS = (["path"], ["path", "label"], ["label", "path"])
#: A row without a header that has this many numbers is taken for a class and a box.
_CLASS_AND_BOX = 5
#: The limit on a line's length, so that a large file without line ends is not read into memory.
LONGEST_LINE = 16 << 20
#: Western European text has single accented letters. Runs of bytes above 127 mean another script, or damaged UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{3}|[\xc2-\xdf][\x80-\x9f\xa1-\xbf]|[\x81\x8d\x8f\x90\x9d]")


def find_encoding(path: Path, warnings: list[str]) -> str:
    """Return UTF-8, UTF-16 or UTF-32, or with a warning Windows-1252, which is what Excel saves CSV in."""
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4)).removesuffix("-sig")  # It works on any text, not only JSON.
        file.seek(0)
        example = None
        for line in iter(lambda: file.readline(LONGEST_LINE), b"") if encoding == "utf-8" else ():
            if not line.isascii() and _NOT_WESTERN.search(line):
                return encoding
            if example is None and line.decode(errors="ignore").encode() != line:
                example = line.decode("cp1252").strip()
    if example is None:
        return encoding
    warnings.append(
        f"{path} is not UTF-8, and was read as Windows-1252: '{example:.80}'. If that is wrong, pass --encoding"
    )
    return "cp1252"


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield each line, ending in "\\n" whichever line end the file uses."""
    number = 0
    try:
        # Invalid bytes are escaped here and found by `encode` below. A strict decoder reads ahead, so its error could
        # not name the line.
        with open(path, encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(LONGEST_LINE):
                number += 1
                if len(line) == LONGEST_LINE:
                    raise SourceError(f"{path}, line {number} has over {LONGEST_LINE:,} characters; it is no table")
                if not line.isascii():
                    line.encode()
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise SourceError(
            f"{path}, line {number or 1} is not valid {encoding}. Save the file as UTF-8, "
            "or name its encoding, as in --encoding cp1251 or --encoding shift_jis"
        ) from None


def decode_file(path: Path) -> str:
    return "".join(read_lines(path, find_encoding(path, [])))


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
        return ("\n" if _FILLER.match(line) else line for line in read_lines(self.path, self.encoding))


def start_of(path: Path) -> str:
    """Enough of a text file to tell its format."""
    with open(path, "rb") as file:
        return decoded_start(file.read(_HEAD_SIZE))


def decoded_start(data: bytes) -> str:
    return data[:_HEAD_SIZE].decode(json.detect_encoding(data), errors="replace")


def is_coco(start: str) -> bool:
    """Whether a file starts as one of COCO's JSON documents does. A real one is too large to be parsed for this."""
    text = start.strip()
    first, _, rest = text.partition("\n")
    if not text.startswith("{") or (first.rstrip().endswith("}") and rest.lstrip().startswith("{")):
        return False
    # A row of a manifest may have "annotations" too, but it is one short line. In COCO's files, the images may follow.
    is_document = not first.rstrip().endswith("}") or len(first) > _HEAD_SIZE // 8
    return bool(_COCO_LIST.search(text) or (is_document and _OTHER_COCO_LIST.search(text)))


def open_rows(path: Path, options: SourceOptions, warnings: list[str]) -> Rows:
    lines = JSONLines(path, options.encoding or find_encoding(path, warnings))
    first = next((line for _, line in lines.contents()), "")
    if first == "[" or first.replace(" ", "").startswith("[{"):
        raise SourceError(f"{path} is one JSON array, but a manifest has one object a line. `jq -c '.[]'` converts it")
    member = _FIRST_MEMBER.match(first)
    is_keyed_by_path = member and options.names_medium(member[1]) and not options.names_medium(member[2])
    if is_keyed_by_path or _ARRAY_OF_VALUES.match(first):
        raise SourceError(
            f"{path} is JSON that does not name its columns. A manifest has one object a line, "
            'such as {"path": "1.jpg", "label": "cat"}'
        )
    if first == "{":
        raise SourceError(f"{path} is one JSON document over several lines, but a manifest has one object a line")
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
        self._image_names = {bare(options.image_column)} if options.image_column else known_names(options)
        self._is_path = options.names_medium
        self._label_name = field_name(options.label_column or "")
        self._doubt = ""
        head = list(islice(self._lines(), _LINES_FOR_A_HEADER))
        layouts = [layout for separator in _SEPARATORS[:-1] if (layout := self._find_layout(head, separator))]
        layout = max(layouts, key=_width, default=None) or (None if self._doubt else self._find_layout(head, " "))
        if layout is None and self._doubt:
            raise SourceError(f"{path} has no header, {self._doubt}")
        if layout is None:
            name, medium = options.image_column, options.medium
            wanted = f"the column '{name}'" if name else f"a column of {medium}s' paths"
            raise SourceError(
                f"{path} was read as a manifest, but {wanted} is not in it. It starts '{''.join(head).strip():.80}'. "
                "Give the table a header such as 'path,label', or name the column with --image-column. "
                f"A table that names no {medium} files needs DatasetWriter"
            )
        self.separator, self._layout = layout.separator, layout
        FIELDS.check(_width(layout), f"{path} has")
        if repeated := [name for name, count in Counter(layout.names).items() if name and count > 1]:
            raise SourceError(f"{path} has more than one column named {some(repeated)}. Rename them")
        if not layout.has_header and _width(layout) > 2:
            warnings.append(f"{path} has no header, so its columns are named {some(layout.names, 20)}")
        # Many tools write tabs between values and give quotes no meaning.
        self._has_quoting = self.separator != "\t" or self._quotes_are_paired()
        warnings += self._left_out([_split(line, self.separator) for line in head[: layout.skip]])

    def __iter__(self) -> Iterator[Row]:
        names = self._layout.names
        width = max(number for number, name in enumerate(names, 1) if name)
        for number, cells in self._records(self._has_quoting):
            if not any(cells) or (cells[0].lower() == names[0] and [field_name(cell) for cell in cells] == names):
                continue  # The header is repeated where several files were concatenated.
            problem = None
            if len(cells) < width or any(cells[width:]):
                quoting = f"A value that holds {self.separator!r} needs double quotes around it"
                problem = f"it has {len(cells)} values for {width} columns. " + (
                    quoting if len(cells) > width else f"An empty value needs its {self.separator!r} too"
                )
            named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Row(f"{self.path}, line {number}", named, problem)

    def _left_out(self, above: list[list[str]]) -> Iterator[str]:
        """Warnings about the cells in the first lines that may be data, but that the layout does not store."""
        layout = self._layout
        rows = [
            cells for _, cells in islice(self._records(self._has_quoting), _LINES_FOR_A_HEADER) if cells not in above
        ]
        values = [
            {cell for row in rows for cell in row[place : place + 1] if cell} for place in range(len(layout.names))
        ]
        for place, name in enumerate(layout.names):
            # pandas and R write the rows' numbers in the first column.
            if not name and any(place or not cell.isdigit() for cell in values[place]):
                yield f"column {place + 1} of {self.path} has no name, and is left out. Name it to keep it"
        for number, cells in enumerate(above, 1):
            filled = list(filter(None, cells))
            if any(bare(cell) in self._image_names for cell in filled):
                continue
            if layout.has_header and number == layout.skip:
                is_repeated = any(cell in column for cell, column in zip(cells, values, strict=False))
                is_doubtful, role = is_repeated or any(map(_FILE_NAME.fullmatch, filled)), "the header"
            else:
                is_doubtful, role = not layout.has_header and len(filled) == _width(layout), "a title"
            if is_doubtful:
                yield (
                    f"{self.path}, line {number} is taken for {role}, and is no sample: {some(filled)}. "
                    "If it is one, start the table with a header such as 'path,label'"
                )

    def _records(self, has_quoting: bool) -> Iterator[tuple[int, list[str]]]:
        number = skip = self._layout.skip
        lines = islice(self._lines(), skip, None)
        if (
            self.separator == " " and self._layout.names in _SHORT_LISTS and not self._layout.has_header
        ):  # The path may hold spaces of its own.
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
            if paths := [self._is_path(cell) for cell in cells if cell]:
                if any(paths) and not (named is None and len(paths) == 1 and _has_separator(line)):
                    fits = previous is not None and _width(previous) >= max(len(paths), 2)
                    return named or (previous if fits else self._without_header(line, number, separator))
                previous = _Layout(separator, number + 1, [field_name(cell) for cell in cells], True)
                is_wider = named is None or _width(previous) >= _width(named)
                if is_wider and any(bare(cell) in self._image_names for cell in cells):
                    named = previous
                    widest = max(widest or named, named, key=_width)
        # No path has an extension, so the start of the data is unknown. The first of the widest candidates is taken,
        # because a later one may be a row of data with a label such as "photo".
        return widest if separator != " " else None

    def _without_header(self, line: str, skip: int, separator: str) -> _Layout | None:
        """Name the columns of a table that has no header, from the cells of its first line.

        The first path is "path", the first text is "label", and the others are "column_3" and so on.
        """
        cells = line.strip().rsplit(None, 1) if separator == " " else list(filter(None, _split(line, separator)))
        names = ["path" if self._is_path(cell) else "label" for cell in cells]
        if names in _SHORT_LISTS:
            return _Layout(separator, skip, names, False)
        cells = _split(line.rstrip().rstrip(separator), separator)
        names = [f"column_{number}" for number in range(1, len(cells) + 1)]
        paths = [place for place, cell in enumerate(cells) if self._is_path(cell)]
        if not paths or (separator == " " and paths[0] > 0):  # The latter is more likely a sentence.
            return None
        others = [place for place, cell in enumerate(cells) if cell and place not in paths]
        texts = [place for place in others if all(read_number(cells[place], mark) is None for mark in ".,")]
        names[paths[0]] = "path"
        if self._label_name in names or not others:
            return _Layout(separator, skip, names, False)
        if texts or len(others) in (1, _CLASS_AND_BOX):
            names[(texts or others)[0]] = "label"
            return _Layout(separator, skip, names, False)
        self._doubt = (
            "so any of its columns of numbers could be the label. Add a header, "
            f"or name the column by its place, as in --label-column {names[others[0]]}"
        )
        return None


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
