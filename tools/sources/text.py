"""Reading text in whichever encoding a person's tools saved it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from ...dataset_format.common.errors import UsageError
from .base import SourceError

#: No row is this long, and a file without line ends must not be read whole.
LONGEST_LINE = 16 << 20
_BLOCK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western words have an accent here and there. Other scripts give runs of high bytes, as UTF-8 gives pairs.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{3}|[\xc2-\xdf][\x80-\x9f\xa1-\xbf]|[\x81\x8d\x8f\x90\x9d]")


def find_encoding(path: Path, warnings: list[str]) -> str:
    with open(path, "rb") as file:
        head = file.read(256)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    if _is_utf_8(path) or any(_NOT_WESTERN.search(block) for block in _blocks(path)):
        return "utf-8"
    example = next(line for line in read_lines(path, "cp1252") if not line.isascii()).strip()
    warnings.append(
        f"{path} is not UTF-8, and was read as Windows-1252: '{example:.80}'. If that is wrong, pass --encoding"
    )
    return "cp1252"


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each line with its end as "\\n", whichever system wrote it."""
    number = 0
    try:
        # Bad bytes are let through and then looked for, since the decoder runs ahead and cannot name their line.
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


def _is_utf_8(path: Path) -> bool:
    try:
        for _ in codecs.iterdecode(_blocks(path), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _blocks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            yield block
