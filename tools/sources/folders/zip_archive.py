"""Zip archives of image folders as a source. Each worker reads its members straight from the archive.

The directory and the members are parsed here, because `zipfile` costs too much memory in two measured ways. It keeps an
object for each member: 560 bytes against 100 here, or 560 MB for a million images. It also unpacks bzip2 and LZMA
members without a bound: a 189-byte archive that declared a 10-byte member made it allocate 133 MB.
"""

from __future__ import annotations

import bz2
import codecs
import lzma
import os
import stat
import struct
import zlib
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from ....dataset_format.common.account import Remark
from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.limits import check_expansion
from ....dataset_format.common.progress import progress_bar
from ..base import Source, SourceError, SourceOptions
from .folder import ImageFolder, scan_masks
from .tree import ArchiveTree, clean_name

_END = struct.Struct("<4s4H2IH")
_END_64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR_SIZE = 20
_DIRECTORY_ENTRY = struct.Struct("<4s6H3I5H2I")
_LOCAL_HEADER = struct.Struct("<4s22x2H")
_IN_EXTRA_FIELD = 0xFFFFFFFF
_IS_ENCRYPTED, _NAME_IS_UTF_8 = 1, 0x800
_STORED, _DEFLATE, _BZIP2, _LZMA, _ENCRYPTED = 0, 8, 12, 14, 99

_SPREADSHEET_PARTS = {"xl/workbook.xml", "META-INF/manifest.xml"}
_LEGACY_NAMES = Remark(
    "warning",
    "names that are not Unicode, and were read as Western ones",
    "If they look wrong, name their code page, as in --encoding cp932 for Japanese",
)


class MemberLocation(NamedTuple):
    """Where a member's bytes are, and how they are packed."""

    offset: int
    packed_size: int
    size: int
    method: int
    checksum: int


class ZipEntry(NamedTuple):
    name: str
    #: Whether the name is not UTF-8, so that the archive does not say how to read it.
    is_legacy: bool
    mode: int
    place: MemberLocation


def read_directory(file: IO[bytes], code_page: str) -> Iterator[ZipEntry]:
    """Yield the archive's members one at a time. Raise ValueError with the cause if the directory is damaged."""
    try:
        start, end = _find_directory(file)
        file.seek(start)
        while start < end:
            magic, _, _, flags, method, _, _, checksum, packed, size, *lengths, _, _, attributes, offset = (
                _DIRECTORY_ENTRY.unpack(file.read(_DIRECTORY_ENTRY.size))
            )
            if magic != b"PK\1\2":
                raise ValueError("its directory is damaged")
            name, extra, _ = (file.read(length) for length in lengths)
            start += _DIRECTORY_ENTRY.size + sum(lengths)
            size, packed, offset = _widened([size, packed, offset], extra)
            if offset + packed > end or size >> 62:
                raise ValueError("its directory points outside the file")
            place = MemberLocation(offset, packed, size, _ENCRYPTED if flags & _IS_ENCRYPTED else method, checksum)
            yield ZipEntry(*_decode_name(name, flags, code_page), attributes >> 16, place)
    except struct.error:
        raise ValueError("its directory is damaged") from None


def read_member(file: IO[bytes], place: MemberLocation) -> bytes:
    if place.method == _ENCRYPTED:
        raise UsageError("it is encrypted. Unpack the archive with its password, and give the folder")
    if place.method not in (_STORED, _DEFLATE, _BZIP2, _LZMA):
        raise UsageError(f"it is packed by zip method {place.method}, which Stoker cannot read. Unpack the archive")
    try:
        file.seek(place.offset)
        magic, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        file.seek(sum(lengths), os.SEEK_CUR)
        data = _unpack(file.read(place.packed_size), place)
        if magic == b"PK\3\4" and len(data) == place.size and zlib.crc32(data) == place.checksum:
            return data
    except (struct.error, zlib.error, lzma.LZMAError, OSError):
        pass
    raise UsageError("its bytes in the archive are damaged. Copy or download the archive again")


def _unpack(data: bytes, place: MemberLocation) -> bytes:
    """Decompress at most one byte more than the declared size, so that a false size cannot exhaust memory."""
    most = place.size + 1
    if place.method == _DEFLATE:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, most)
    if place.method == _BZIP2:
        return bz2.BZ2Decompressor().decompress(data, most)
    # Rewrite zip's LZMA header (4 bytes, then 5 of properties) as that of a .lzma file of unknown size.
    if place.method == _LZMA:
        stream = data[4:9] + b"\xff" * 8 + data[9:]
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(stream, place.size)
    return data


def _find_directory(file: IO[bytes]) -> tuple[int, int]:
    """Return the start and the end of the central directory, from the record at the end of the archive."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(max(file_size - 0xFFFF - _END.size - _LOCATOR_SIZE - _END_64.size, 0))
    tail = file.read()
    at = tail.rfind(b"PK\5\6", 0, len(tail) - _END.size + 4)
    if at < 0:
        raise ValueError("it is cut short")
    _, disk, _, _, _, size, start, _ = _END.unpack_from(tail, at)
    at_64 = at - _LOCATOR_SIZE - _END_64.size
    if at_64 >= 0 and tail.startswith(b"PK\6\6", at_64):
        _, _, _, _, disk, _, _, _, size, start = _END_64.unpack_from(tail, at_64)
    if disk:
        raise ValueError("it is one part of a split archive, whose other parts are missing")
    if start + size > file_size:
        raise ValueError("its directory lies outside the file")
    return start, start + size


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Replace each number that did not fit in four bytes with its value from the zip64 record in `extra`."""
    while _IN_EXTRA_FIELD in numbers and extra:
        tag, length = struct.unpack_from("<2H", extra)
        if tag == 1:
            wide = iter(struct.unpack_from(f"<{numbers.count(_IN_EXTRA_FIELD)}Q", extra, 4))
            return [next(wide) if number == _IN_EXTRA_FIELD else number for number in numbers]
        extra = extra[4 + length :]
    return numbers


def _decode_name(name: bytes, flags: int, code_page: str) -> tuple[str, bool]:
    """Try UTF-8 first, because zip tools on macOS and Linux write it without setting the flag that says so."""
    try:
        return name.decode(), False
    except UnicodeDecodeError:
        is_legacy = not flags & _NAME_IS_UTF_8
        return name.decode(code_page if is_legacy else "utf-8", "surrogateescape"), is_legacy


#: `ZipTree` keeps each image's `MemberLocation` as this many integers in one array.
_PLACE_LENGTH = len(MemberLocation._fields)


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    masks = scan_masks(options)
    return ImageFolder([ZipTree(path, options) for path in paths], options, masks)


class ZipTree(ArchiveTree):
    def __init__(self, path: Path, options: SourceOptions) -> None:
        super().__init__(path, options)
        self._absolute_path = os.path.abspath(path)
        self._places = array("q")
        # Where text files are in Windows-1252, Windows writes a zip's names in DOS's code page.
        is_named = codecs.lookup(options.encoding or "cp1252").name not in ("cp1252", "iso8859-1")
        code_page = options.encoding if is_named and options.encoding else "cp437"
        archive_size, unpacked = os.path.getsize(path), 0
        with open(path, "rb") as file, progress_bar("scanning", None, options.progress, " files") as bar:
            try:
                for entry in read_directory(file, code_page):
                    if entry.is_legacy and options.encoding is None:
                        self.account.add(_LEGACY_NAMES, entry.name)
                    # The total is checked too, because many small members can overlap and reuse the same packed bytes.
                    unpacked += entry.place.size
                    check_expansion(entry.place.size, entry.place.packed_size, f"{path}: {entry.name}")
                    check_expansion(unpacked, archive_size, str(path))
                    self._take(entry)
                    bar.update()
            except UsageError:
                raise
            except ValueError as error:
                raise SourceError(f"{path} is not a whole zip archive: {error}. Copy or download it again") from None
        self.finish()

    def read(self, name: str, number: int) -> bytes:
        return self._read(MemberLocation(*self._places[number * _PLACE_LENGTH : (number + 1) * _PLACE_LENGTH]))

    def _read(self, place: MemberLocation) -> bytes:
        with open(self._absolute_path, "rb") as file:  # Forked workers would share the position of one handle.
            return read_member(file, place)

    def _take(self, entry: ZipEntry) -> None:
        name = clean_name(entry.name)
        if name in _SPREADSHEET_PARTS:
            raise SourceError(f"{self.path} is a spreadsheet. Save it as CSV to use it as a manifest")
        if entry.name.endswith(("/", "\\")):
            self.take_folder(name)
        elif stat.S_ISLNK(entry.mode):
            self.take_link(name, self._peek(entry.place).decode(errors="surrogateescape"), is_relative=True)
        elif self.take_file(name, len(self._places) // _PLACE_LENGTH, partial(self._peek, entry.place)):
            self._places.extend(entry.place)

    def _peek(self, place: MemberLocation) -> bytes:
        """Read a member to see what it is. One that is very large or cannot be read gives no bytes."""
        try:
            return self._read(place) if place.size <= 64 << 20 else b""
        except UsageError:
            return b""
