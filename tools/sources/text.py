"""Reading the lines of a text file, with errors that name the line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ...dataset_format.common.errors import UsageError
from .base import SourceError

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
    except LookupError:
        raise UsageError(f"--encoding {encoding} is not a text encoding that Python knows") from None


def decode_file(path: Path) -> str:
    return "".join(read_lines(path, find_encoding(path, [])))
