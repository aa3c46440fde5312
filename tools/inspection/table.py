"""An export's table, twice: as JSON lines, which are exact, and as CSV for spreadsheets."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

from .folder import ExportFolder

TABLE_NAMES = ("samples.csv", "samples.jsonl")

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_READ_AS_TEXT = re.compile(r"[\s=+\-@'＝＋－＠]|(?=\D*\d)[\d.,:/\-+eE%$ ]*$|(true|false)$", re.IGNORECASE)


@contextlib.contextmanager
def open_table(folder: ExportFolder, names: list[str]) -> Iterator[Callable[[list[Any]], None]]:
    """Gives the function that adds a row of plain JSON values."""
    # Excel needs the byte-order mark to read UTF-8.
    with _open(folder, TABLE_NAMES[0], "utf-8-sig") as sheet, _open(folder, TABLE_NAMES[1], "utf-8") as lines:
        writer = csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, names))

        def add_row(values: list[Any]) -> None:
            writer.writerow(map(_cell, values))
            lines.write(json.dumps(dict(zip(names, values, strict=True))) + "\n")

        yield add_row


def _open(folder: ExportFolder, name: str, encoding: str) -> io.TextIOWrapper:
    file: Any = folder.create(PurePosixPath(name))[1]
    return io.TextIOWrapper(file, encoding, errors="backslashreplace", newline="")


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _NOT_READ_AS_TEXT.match(value) else value
