"""Telling what a source is from its content. Names play no part."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from ...dataset_format.errors import UsageError
from ...dataset_format.layout import MAGIC
from .base import Source, SourceError, SourceOptions

_HEAD_SIZE = 4096
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0")


class Kind(NamedTuple):
    """A kind of source. Its module is imported only when it is needed."""

    name: str
    module: str
    recognises: Callable[[Path, bytes], bool]

    def open(self, paths: Sequence[Path], options: SourceOptions) -> Source:
        source: Source = import_module(f".{self.module}", __package__).open_source(list(paths), options)
        return source


def _is_tar(path: Path, head: bytes) -> bool:
    return head[257:262] == b"ustar" or head.startswith(_COMPRESSED) or head == bytes(_HEAD_SIZE)


def _is_tensors(path: Path, head: bytes) -> bool:
    if head.startswith(b"PK\3\4"):
        try:
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            return False
        return all(name.endswith(".npy") for name in names) or any(name.endswith("/data.pkl") for name in names)
    is_safetensors = head[8:9] == b"{" and head[4:8] == bytes(4)
    return is_safetensors or head.startswith((b"\x93NUMPY", b"\x80\x02\x8a\x0a"))


def _is_beton(path: Path, head: bytes) -> bool:
    """FFCV's files have no magic number: they start with a version, a count of fields and a page size."""
    page_size = int.from_bytes(head[4:8], "little")
    return head[:2] == b"\2\0" and head[2:4] != b"\0\0" and page_size.bit_count() == 1


def _is_text(path: Path, head: bytes) -> bool:
    controls = sum(byte < 9 or 13 < byte < 26 for byte in head.replace(b"\0", b""))
    return not controls and not head.startswith(b"%PDF")


FOLDER = Kind("folder", "folder", lambda path, head: False)
STOKER = Kind("Stoker file", "stoker", lambda path, head: head.startswith(MAGIC))
_FILE_KINDS = (
    STOKER,
    Kind("Parquet file", "parquet", lambda path, head: head.startswith(b"PAR1")),
    Kind("file of tensors", "tensors", _is_tensors),
    Kind("zip archive", "zip_archive", lambda path, head: head.startswith((b"PK\3\4", b"PK\5\6"))),
    Kind("tar archive", "tar_archive", _is_tar),
    Kind("FFCV file", "beton", _is_beton),
    Kind("manifest", "manifest", _is_text),
)


def detect(paths: Sequence[Path]) -> Kind:
    """The kind that all of `paths` are."""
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
        if kind.recognises(path, head):
            return kind
    known = ", ".join(kind.name for kind in (FOLDER, *_FILE_KINDS))
    raise SourceError(f"{path} starts with {head[:8]!r} and is none of these: {known}. For images, give their folder")
