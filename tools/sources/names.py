"""File names: telling images and videos from other files, normalising names, and holding millions of them compactly."""

from __future__ import annotations

import os
import re
import sys
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

#: HEIC and JPEG XL need plug-ins for Pillow. They are listed so that without one they are an error, and not ignored.
IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "jif", "pjpeg", "mpo", "png", "apng", "webp", "avif", "gif", "bmp", "dib", "tif"}
    | {"tiff", "ppm", "pgm", "pbm", "pnm", "jp2", "j2k", "tga", "qoi", "heic", "heif", "jxl"}
)
#: ".ts" is left out, since it is far more often TypeScript.
VIDEO_EXTENSIONS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "wmv", "flv", "3gp", "ogv", "mts", "m2ts", "mxf", "y4m"}
)
#: Copies and unfinished downloads, which are neither samples nor sidecars.
BACKUP_EXTENSIONS = frozenset({"bak", "orig", "old", "tmp", "part", "crdownload", "thm"})
#: Files with these extensions are not opened to see whether they are images.
_OTHER_EXTENSIONS = BACKUP_EXTENSIONS | {"txt", "json", "jsonl", "xml", "csv", "tsv", "md", "yaml", "yml", "cls", "npy"}
#: The usual names of the parts of a dataset, and of a folder of images that is not a class.
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}
IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
#: The number of bytes at the start of a file that show whether it is an image.
HEAD_SIZE = 16

_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", ".ds_store"}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
# TIFF is left out, because cameras' raw files start like a TIFF, and Pillow would read only their thumbnails.
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|....ftypavi[fs]", re.DOTALL)
_VIDEO_START = re.compile(rb"....ftyp(iso|mp4|qt|avc|M4V|dash|3g)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL)
_NAMES_ARE_UTF_8 = sys.getfilesystemencoding() == "utf-8"


def extension_of(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return extension.lower() if dot and "/" not in extension else ""


def without_extension(name: str) -> str:
    """A name as it is compared with that of a file that belongs to it."""
    return composed(name.rpartition(".")[0] if extension_of(name) else name)


def has_image_extension(name: str) -> bool:
    return extension_of(name) in IMAGE_EXTENSIONS


def has_video_extension(name: str) -> bool:
    return extension_of(name) in VIDEO_EXTENSIONS


def is_video_file(name: str, read_head: Callable[[], bytes] = bytes) -> bool:
    """Whether a file is a sample where videos are wanted. An animated GIF is, and so is a transport stream."""
    extension = extension_of(name)
    return extension in VIDEO_EXTENSIONS or extension == "gif" or (extension == "ts" and read_head()[:1] in (b"G", b""))


def starts_as_video(data: bytes) -> bool:
    return _VIDEO_START.match(data) is not None


def starts_as_image(data: bytes) -> bool:
    return _IMAGE_START.match(data) is not None


def is_image_file(name: str, read_head: Callable[[], bytes]) -> bool:
    """Whether a file is meant as an image. `read_head` is called only if the extension does not tell."""
    extension = extension_of(name)
    if extension in IMAGE_EXTENSIONS or extension in _OTHER_EXTENSIONS or name.endswith("~"):
        return extension in IMAGE_EXTENSIONS
    return starts_as_image(read_head())


def head_of(path: str, size: int = HEAD_SIZE) -> bytes:
    """The first bytes of a regular file, or none if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""


def archive_stem(name: str) -> str:
    """A file's name without the extensions of an archive: "n01" for "n01.tar.gz"."""
    return re.sub(r"(?i)\.(tar(\.(gz|xz|bz2))?|tgz|zip)$", "", name)


def is_system_file(name: str) -> bool:
    return name.startswith("._") or name.lower() in _SYSTEM_FILES


def is_hidden_folder(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def composed(text: str) -> str:
    """Normalise Unicode text to NFC. macOS writes "é" as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", text)


def portable(name: str) -> str:
    """Decode a file name as UTF-8 whatever the locale is, so that order and keys are the same on every machine."""
    return name if _NAMES_ARE_UTF_8 else os.fsencode(name).decode(errors="surrogateescape")


def native(name: str) -> str:
    """The inverse of `portable`."""
    return name if _NAMES_ARE_UTF_8 else os.fsdecode(name.encode(errors="surrogateescape"))


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(f"'{name}'" for name in listed[:most]) + rest


class Names(Sequence[str]):
    """A list of strings in one buffer.

    A Python list takes about three times the memory, and each forked worker would end up with its own copy of it,
    because reading a string writes to its reference count.
    """

    def __init__(self) -> None:
        self._text, self._bounds = bytearray(), array("q", [0])

    def append(self, name: str) -> None:
        self._text += name.encode(errors="surrogatepass")
        self._bounds.append(len(self._text))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return self._text[self._bounds[index] : self._bounds[index + 1]].decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))
