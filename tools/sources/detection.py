"""Finding out what kind of source a file is from its first bytes. Its name and extension are not used."""

from __future__ import annotations

import contextlib
import logging
import zlib
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from ...dataset_format.common.errors import UsageError
from ...dataset_format.layout import MAGIC, is_beton
from .base import Source, SourceError, SourceOptions

_log = logging.getLogger(__name__)

_HEAD_SIZE = 4096
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0")
_UTF_16_OR_32 = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
#: What to do about formats that are not supported, by the bytes that they start with.
_ADVICE = {
    b"\x28\xb5\x2f\xfd": "It is compressed with Zstandard: unpack it with `unzstd`",
    b"7z\xbc\xaf": "It is a 7z archive: unpack it and give the folder",
    b"Rar!": "It is a RAR archive: unpack it and give the folder",
    b"\xd0\xcf\x11\xe0": "If it is a spreadsheet, save it as CSV",
}


class Kind(NamedTuple):
    """A kind of source. Its module is imported only when it is needed."""

    name: str
    module: str
    recognises: Callable[[bytes], bool]
    #: Which of the options that apply to only some kinds of source this kind takes.
    options: tuple[str, ...] = ()

    def open(self, paths: Sequence[Path], options: SourceOptions) -> Source:
        _log.debug("opening %s as a %s, with %d more", paths[0], self.name, len(paths) - 1)
        source: Source = import_module(f".{self.module}", __package__).open_source(list(paths), options)
        return source


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" or head.startswith(_COMPRESSED) or head == bytes(_HEAD_SIZE)


def _is_tensors(head: bytes) -> bool:
    if head.startswith(b"PK\3\4"):
        first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return first_name.endswith(b"/data.pkl") or (first_name.endswith(b".npy") and b"/" not in first_name)
    is_safetensors = head[8:9] == b"{" and head[4:8] == bytes(4)
    return is_safetensors or head.startswith((b"\x93NUMPY", b"\x80\x02\x8a\x0a"))


def _is_beton(head: bytes) -> bool:
    if head.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, 8)
    return is_beton(head)


def _is_text(head: bytes) -> bool:
    has_controls = any(0 < byte < 9 or 13 < byte < 26 for byte in head)
    return head.startswith(_UTF_16_OR_32) or not (has_controls or head.startswith(b"%PDF"))


_TABLE_OPTIONS = ("root", "image_column", "label_column", "column_types")

FOLDER = Kind("folder", "folder", lambda head: False, ("masks",))
#: Stoker files are merged by copying their samples, so they need no source module.
STOKER = Kind("Stoker file", "", lambda head: head.startswith(MAGIC))
TENSORS = Kind("file of tensors", "tensors", _is_tensors)
MANIFEST = Kind("manifest", "manifest", _is_text, (*_TABLE_OPTIONS, "decimal", "encoding"))
_FILE_KINDS = (
    STOKER,
    Kind("Parquet file", "parquet", lambda head: head.startswith(b"PAR1"), _TABLE_OPTIONS),
    TENSORS,
    Kind("zip archive", "zip_archive", lambda head: head.startswith((b"PK\3\4", b"PK\5\6")), ("masks", "root")),
    Kind("FFCV file", "beton", _is_beton),
    Kind("tar archive", "tar_archive", _is_tar, ("masks", "root", "webdataset", "column_types")),
    MANIFEST,
)


def detect(paths: Sequence[Path]) -> Kind:
    """Return the kind of the sources, which must all be of one kind."""
    kinds = [kind_of(path) for path in paths]
    for path, kind in zip(paths, kinds, strict=True):
        if kind != kinds[0]:
            raise UsageError(
                f"the sources are of two kinds, {kinds[0].name} ({paths[0]}) and {kind.name} ({path}). "
                "Convert each kind alone, then give the results to write_dataset to merge them"
            )
    return kinds[0]


def kind_of(path: Path) -> Kind:
    if path.is_dir():
        return FOLDER
    if not path.is_file():
        state = "is not a file or a folder" if path.exists() else "does not exist"
        raise UsageError(f"the source {path} {state}")
    with open(path, "rb") as file:
        head = file.read(_HEAD_SIZE)
    if not head:
        raise SourceError(f"{path} is empty (0 bytes)")
    for kind in _FILE_KINDS:
        if kind.recognises(head):
            return kind
    known = ", ".join(kind.name for kind in (FOLDER, *_FILE_KINDS))
    advice = next((text for magic, text in _ADVICE.items() if head.startswith(magic)), "For images, give their folder")
    raise SourceError(f"{path} starts with {head[:8]!r} and is none of these: {known}. {advice}")
