"""What tables and shards share: which column holds what, and the field that it becomes.

Numbers as people and spreadsheets write them.

Finding the files that a table names.
"""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...fields.array.bytes_fields import BytesField, JSONField, TextField
from ...fields.array.field import NDArrayField
from ...fields.base import Field
from ...fields.scalar_fields import FloatField, IntField
from .base import SourceOptions
from .masks import mask_field
from .names import composed, has_image_extension, native, some

#: What stands for an absent number.
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})

_PLAIN_FORMS = {0x2212: "-", 0xA0: "'", 0x202F: "'", 0x2009: "'", 0x2019: "'"} | {
    0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)
}


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    # An ordinary space does not group digits: "100 200" is more often two numbers.
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}']\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_INFINITY = re.compile(r"[+-]?inf(inity)?")
_LONGEST = 400


def read_number(text: str, decimal: str) -> int | float | None:
    """The number that `text` is where fractions follow `decimal`, or None."""
    text = (text if text.isascii() else text.translate(_PLAIN_FORMS)).lower()
    if len(text) > _LONGEST or not _PATTERNS[decimal].fullmatch(text):
        return float(text) if _INFINITY.fullmatch(text) else None
    text = text.replace("'", "").replace("," if decimal == "." else ".", "").replace(",", ".")
    return float(text) if "." in text or "e" in text else int(text)


def is_code(text: str) -> bool:
    """Digits that a number would not keep, as in "007" or an identifier of twenty figures."""
    return text.isascii() and text.isdigit() and len(text) > 1 and (text[0] == "0" or text.zfill(40) >= _PAST_INT64)


_PAST_INT64 = str(2**63).zfill(40)


#: Names are compared without letter case and punctuation.
IMAGE_NAMES = frozenset(
    {start + end for start in ("image", "img", "file") for end in ("", "path", "name", "file", "filename")}
    | {"path", "relpath", "relativepath", "fname", "photo", "picture"}
)
_LABEL_NAMES = ("label", "labels", "class", "classname", "classid", "category", "target", "labelid", "finelabel")
_MASK_NAME = re.compile(r"mask|annotation|label|(^|[^a-z])seg", re.IGNORECASE)
_PLAIN_FIELDS: dict[str, Callable[[], Field]] = {
    "int": IntField,
    "float": FloatField,
    "text": TextField,
    "json": JSONField,
    "bytes": BytesField,
}


def field_name(header: str) -> str:
    return " ".join(composed(header).lower().split())


def bare(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def is_mask_name(name: str) -> bool:
    return _MASK_NAME.search(name) is not None


def named_column(flag: str, wanted: str, names: Sequence[str], table: object) -> str:
    for name in names:
        if field_name(name) == field_name(wanted):
            return name
    raise UsageError(f"{flag} names '{wanted}', but the columns of {table} are {some(names, 20)}")


def label_column(names: Sequence[str], options: SourceOptions, table: object) -> str | None:
    if options.label_column is not None:
        return named_column("--label-column", options.label_column, names, table)
    found = [name for name in names if bare(name) in _LABEL_NAMES and forced_type(name, options) != "drop"]
    found.sort(key=lambda name: _LABEL_NAMES.index(bare(name)))
    if len(found) > 1 and bare(found[0]) != "label":
        raise UsageError(f"any of {some(found)} in {table} could be the label. Choose one with --label-column")
    return found[0] if found else None


def forced_type(name: str, options: SourceOptions) -> str | None:
    return options.column_types.get(field_name(name))


def check_forced_types(names: Sequence[str], options: SourceOptions, table: object) -> None:
    for name in options.column_types:
        named_column("--column", name, names, table)


def free_name(name: str, taken: Collection[str]) -> str:
    """A column called "label" keeps its data when another has become the field of that name."""
    while name in taken:
        name += "_"
    return name


def make_field(kind: str, options: SourceOptions, examples: Iterable[bytes | None] = ()) -> Field:
    if kind == "image":
        return options.image_field()
    return mask_field(options, examples) if kind == "mask" else _PLAIN_FIELDS[kind]()


class ArrayShape:
    """The array field that holds all the values it is shown, if there is one."""

    def __init__(self) -> None:
        self._dtype: np.dtype[Any] | None = None
        self._inner: tuple[int, ...] = ()
        self._lengths: set[int] = set()
        self._fits = True

    def observe(self, value: Any) -> None:
        if not self._fits:
            return
        try:
            array = np.asarray(value)
        except ValueError:  # Its rows differ in length.
            array = np.asarray(None)
        if array.dtype.kind not in "biuf" or not array.ndim or 0 in array.shape[1:]:
            self._fits = False
            return
        if len(self._lengths) < 2:
            self._lengths.add(len(array))
        if len(array):
            self._fits = self._dtype is None or array.shape[1:] == self._inner
            self._dtype = array.dtype if self._dtype is None else np.promote_types(self._dtype, array.dtype)
            self._inner = array.shape[1:]

    def field(self, dtype: Any = None) -> Field | None:
        if not self._fits or self._dtype is None:
            return None
        length = min(self._lengths) if len(self._lengths) == 1 else None
        return NDArrayField(dtype or self._dtype, (length, *self._inner))


_USUAL_EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif", ".webp")


class PathFinder:
    """Paths start from `--root`, or else from the table's own folder."""

    def __init__(self, table: Path, options: SourceOptions) -> None:
        if options.root is not None and not os.path.isdir(options.root):
            raise UsageError(f"--root {options.root} is not a folder")
        self._root = os.path.abspath(table.parent if options.root is None else options.root)

    def find(self, written: Any) -> tuple[str, str]:
        """The sample's key, and the file's path on this machine."""
        if not isinstance(written, str | int) or written == "":
            raise UsageError("it names no image")
        written = str(written)
        if "://" in written:
            raise UsageError(f"{written} is a URL. Download the images, and list their paths")
        name = posixpath.normpath(written.replace("\\", "/"))
        spellings = dict.fromkeys([name, composed(name), unicodedata.normalize("NFD", name), written])
        for extension in ("", *(() if has_image_extension(name) else _USUAL_EXTENSIONS)):
            for spelling in spellings:
                if os.path.isfile(path := os.path.join(self._root, native(spelling + extension))):
                    return spelling + extension, path
        raise UsageError(f"there is no file '{name}' in {self._root}. --root names the folder that paths start from")
