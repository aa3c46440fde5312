"""What manifests, Parquet files and WebDataset shards share.

It finds the columns of images and labels by their names, makes a field for each type of column, reads numbers as
spreadsheets write them, and finds the files that a table names.
"""

from __future__ import annotations

import os
import posixpath
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....dataset_format.common.account import Remark
from ....dataset_format.common.errors import UsageError
from ....fields.array.bytes_fields import BytesField, JSONField, TextField
from ....fields.array.field import NDArrayField
from ....fields.base import Field
from ....fields.scalar_fields import FloatField, IntField
from ..base import SourceOptions
from ..folders.masks import mask_field
from ..names import composed, native, some

#: The cells, in lower case, that mean that a number is missing.
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})

#: Maps the typographic minus sign, the spaces that group digits, and full-width characters to ASCII.
_PLAIN_FORMS = {0x2212: "-", 0xA0: "'", 0x202F: "'", 0x2009: "'", 0x2019: "'"} | {
    0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)
}

_INFINITY = re.compile(r"[+-]?inf(inity)?")
_LONGEST_NUMBER = 400

#: Padded with zeros, so that comparing text compares the numbers.
_PAST_INT64 = str(2**63).zfill(40)

#: The usual names of a column of images, in the form that `bare` gives.
IMAGE_NAMES = frozenset(
    {start + end for start in ("image", "img", "file") for end in ("", "path", "name", "file", "filename")}
    | {"path", "relpath", "relativepath", "fname", "photo", "picture"}
)
_VIDEO_NAMES = frozenset(start + end for start in ("video", "clip") for end in ("", "path", "name", "file", "filename"))
_LABEL_NAMES = ("label", "labels", "class", "classname", "classid", "category", "target", "labelid", "finelabel")
#: A word that names a mask, perhaps run together with others as in "segmap". "masked" and "unlabeled" do not match.
_MASK_WORD = re.compile(
    r"(gt|sem|semantic|instance|panoptic|binary|pixel)?(mask|annotation|label|seg|segm|segment|segmentation)s?"
    r"((map|mask|class|id|image|img|path|file|name)s?)*"
)
_PLAIN_FIELDS: dict[str, Callable[[], Field]] = {
    "int": IntField,
    "float": FloatField,
    "text": TextField,
    "json": JSONField,
    "bytes": BytesField,
}

_USUAL_EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif", ".webp")
_USUAL_VIDEO_EXTENSIONS = (".mp4", ".webm", ".avi", ".mkv", ".mov")
DROPPED_COLUMNS = Remark("ignored", "columns that were to be dropped")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    # An ordinary space does not group digits: "100 200" is more often two numbers.
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}']\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?", re.ASCII)


_NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def read_number(text: str, decimal: str) -> int | float | None:
    """Parse `text` as a number whose decimal mark is `decimal`. Return None if it is not one."""
    text = (text if text.isascii() else text.translate(_PLAIN_FORMS)).lower()
    if len(text) > _LONGEST_NUMBER or not _NUMBER_PATTERNS[decimal].fullmatch(text):
        return float(text) if _INFINITY.fullmatch(text) else None
    text = text.replace("'", "").replace("," if decimal == "." else ".", "").replace(",", ".")
    return float(text) if "." in text or "e" in text else int(text)


def is_code(text: str) -> bool:
    """Whether digits must stay text, because an int64 would change them: "007", or a twenty-digit identifier."""
    return text.isascii() and text.isdigit() and len(text) > 1 and (text[0] == "0" or text.zfill(40) >= _PAST_INT64)


def field_name(header: str) -> str:
    """A column's header as a field's name: in lower case, with single spaces."""
    return " ".join(composed(header).lower().split())


def bare(name: str) -> str:
    """A name in lower case and without punctuation, so that "File_Name" matches "filename"."""
    return re.sub(r"[\W_]+", "", name.lower())


def known_names(options: SourceOptions) -> frozenset[str]:
    """The usual names of the column that has the samples' files."""
    return IMAGE_NAMES | _VIDEO_NAMES if options.videos else IMAGE_NAMES


def is_mask_name(name: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return any(_MASK_WORD.fullmatch(word.lower()) for word in words)


def named_column(flag: str, wanted: str, names: Sequence[str], table: object) -> str:
    """Return the column among `names` that the user named with `flag`, or raise an error that lists them."""
    for name in names:
        if field_name(name) == field_name(wanted):
            return name
    raise UsageError(f"{flag} names '{wanted}', but the columns of {table} are {some(names, 20)}")


def label_column(names: Sequence[str], options: SourceOptions, table: object) -> str | None:
    """Return the column that holds the labels, chosen by `--label-column` or by its name, or None."""
    if options.label_column is not None:
        return named_column("--label-column", options.label_column, names, table)
    found = [name for name in names if bare(name) in _LABEL_NAMES and forced_type(name, options) != "drop"]
    found.sort(key=lambda name: _LABEL_NAMES.index(bare(name)))
    if len(found) > 1 and bare(found[0]) != "label":
        raise UsageError(f"any of {some(found)} in {table} could be the label. Choose one with --label-column")
    found = found or [name for name in names if forced_type(name, options) == "multilabel"]
    if not found and options.label_separator is not None:
        raise UsageError(f"--label-separator needs labels. Say which of {some(names, 20)} has them with --label-column")
    return found[0] if found else None


def forced_type(name: str, options: SourceOptions) -> str | None:
    """The type that `--column` gives to this column, if any."""
    return options.column_types.get(field_name(name))


def chosen_type(name: str, inferred: str, options: SourceOptions) -> str:
    """A column's type. One that `--column` makes an array is first read as images, if it holds paths or files."""
    is_image = inferred in ("text", "bytes") and field_name(name) in (*options.array_columns, *options.deep_columns)
    return forced_type(name, options) or ("image" if is_image else inferred)


def check_forced_types(names: Sequence[str], options: SourceOptions, table: object) -> None:
    for name in options.column_types:
        named_column("--column", name, names, table)


def column_flag(name: str, kind: str) -> str:
    """The flag that gives a column a type, as it must be typed in a shell."""
    return f"--column {shlex.quote(name)}={kind}"


def label_lists_warning(name: str) -> str:
    return (
        f"column '{name}' holds lists, which are stored as they are. If each list is a sample's classes, "
        f"{column_flag(name, 'multilabel')} gives multi-hot batches"
    )


def paths_remark(name: str) -> Remark:
    cure = f"{column_flag(name, 'mask' if is_mask_name(name) else 'image')} stores the images"
    return Remark("warning", "columns that name images, and are stored as text", cure)


def videos_warning(name: str, kind: str) -> str:
    flag = column_flag(name, "video")
    return f"the videos in '{name}' are stored as {kind}. To load clips of them, pass --videos or {flag}"


def free_name(name: str, taken: Collection[str]) -> str:
    """Append underscores until the name is unused, as for a column "label" when another column is the label."""
    while name in taken:
        name += "_"
    return name


def make_field(kind: str, options: SourceOptions, examples: Iterable[bytes | None] = ()) -> Field:
    if kind == "image":
        return options.image_field()
    if kind == "video":
        return options.video_field()
    return mask_field(options, examples) if kind == "mask" else _PLAIN_FIELDS[kind]()


class ArrayShape:
    """Finds the one `NDArrayField` that can hold every value passed to `observe`, if there is such a field."""

    def __init__(self) -> None:
        self._dtype: np.dtype[Any] | None = None
        self._inner: tuple[int, ...] = ()
        self._lengths: set[int] = set()
        self._fits = True
        self._has_long_integers = False  # Floats would round them.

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
        if array.dtype.itemsize == 8 and (np.abs(array) >= 2**53).any():
            self._has_long_integers |= any(type(n) is int and float(n) != n for n in np.asarray(value, object).flat)
        if len(self._lengths) < 2:
            self._lengths.add(len(array))
        if len(array):
            self._fits = self._dtype is None or array.shape[1:] == self._inner
            self._dtype = array.dtype if self._dtype is None else np.promote_types(self._dtype, array.dtype)
            self._inner = array.shape[1:]

    def field(self, dtype: Any = None) -> Field | None:
        if not self._fits or self._dtype is None:
            return None
        if self._has_long_integers and np.dtype(dtype or self._dtype).kind == "f":
            return None
        length = min(self._lengths) if len(self._lengths) == 1 else None
        return NDArrayField(dtype or self._dtype, (length, *self._inner))


class PathFinder:
    """Finds the files that a table names. Paths are relative to `--root`, or else to the table's own folder."""

    def __init__(self, table: Path, options: SourceOptions, is_file: Callable[[str], bool] = os.path.isfile) -> None:
        """`is_file` may know of files in archives. Its caller then vouches for the root."""
        self._is_file, self._options = is_file, options
        if options.root is not None and is_file is os.path.isfile and not os.path.isdir(options.root):
            raise UsageError(f"--root {options.root} is not a folder")
        self._root = os.path.abspath(table.parent if options.root is None else options.root)

    def find(self, written: Any) -> tuple[str, str]:
        """Return the sample's key and the file's absolute path. Try both forms of accents, and usual extensions."""
        if not isinstance(written, str | int) or written == "":
            raise UsageError(f"it names no {self._options.medium}")
        written = str(written)
        if "://" in written:
            raise UsageError(f"{written} is a URL. Download the {self._options.medium}s, and list their paths")
        name = posixpath.normpath(written.replace("\\", "/"))
        spellings = dict.fromkeys([name, composed(name), unicodedata.normalize("NFD", name), written])
        stem, ending = posixpath.splitext(name)  # On Windows and macOS, 1.jpg also names 1.JPG.
        spellings |= dict.fromkeys([stem + ending.upper(), stem + ending.lower()])
        usual = _USUAL_VIDEO_EXTENSIONS if self._options.videos else _USUAL_EXTENSIONS
        for extension in ("", *(() if self._options.names_medium(name) else usual)):
            for spelling in spellings:
                if self._is_file(path := os.path.join(self._root, native(spelling + extension))):
                    return spelling + extension, path
        if re.match("/|[A-Za-z]:/", name):
            raise UsageError(
                f"there is no file '{name}'. If the table was made on another machine, "
                f"change its absolute paths to ones that start from {self._root}"
            )
        raise UsageError(f"there is no file '{name}' in {self._root}. --root names the folder that paths start from")
