"""Reading a tar archive, plain or compressed, in one pass and in constant memory.

`tarfile` parses the headers. This module guards against three things that it does: it keeps an object for every member
(measured: 500 MB for a million), it takes a cut or damaged header for the end of the archive, and it reads a long name
of any declared size into memory.
"""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..common.errors import SourceError
from ..common.limits import EXPANSION_ALLOWANCE, check_expansion

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, ValueError, RecursionError)
_LONGEST_HEADER = 1 << 20
_BLOCK = 4 << 20


class TarReader:
    """Iterate over it for the members. `read` returns the bytes of the member that was yielded last."""

    def __init__(self, path: Path | str, within: _Member | None = None) -> None:
        """`within` is for `open_member`, and `path` is then only the name for messages."""
        self._path, self._packed_size = path, os.path.getsize(path) if within is None else within.size
        self._packed = open(path, "rb") if within is None else io.BufferedReader(within)  # noqa: SIM115 - see `close`.
        head = self._packed.peek(tarfile.BLOCKSIZE)
        opener: Any = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)
        self.is_compressed = opener is not None and head[257:262] != b"ustar"
        self._file = opener(self._packed, "rb") if self.is_compressed else self._packed

    def close(self) -> None:
        self._file.close()
        self._packed.close()

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        headers: Any = _Headers(self._file)
        with self._reporting_damage():
            archive: Any = tarfile.TarFile(fileobj=headers, encoding="utf-8")
        while True:
            with self._reporting_damage():
                headers.asked = 0
                member = archive.next()
                if member is None:
                    return self._check_end(headers.last_read)
                if member.size < 0:
                    raise ValueError("a member has a negative size")
                if not self.is_compressed and archive.offset > self._packed_size:
                    raise EOFError(f"it ends inside {member.name}")
            archive.members.clear()  # `tarfile` would otherwise keep every member.
            check_expansion(archive.offset, self._packed_size, str(self._path))
            self._check_expansion_so_far()
            yield member

    def read(self, member: tarfile.TarInfo, stop: int | None = None, start: int = 0) -> bytes:
        """Read part of a member. Only read forwards, because seeking back restarts the decompression."""
        stop = member.size if stop is None else min(member.size, stop)
        start, blocks = min(start, stop), []
        with self._reporting_damage():
            self._file.seek(member.offset_data + start)
            for at in range(start, stop, _BLOCK):
                blocks.append(self._file.read(min(_BLOCK, stop - at)))
                self._check_expansion_so_far()
            if sum(map(len, blocks)) < stop - start:
                raise EOFError(f"it ends inside {member.name}")
        return b"".join(blocks)

    def open_member(self, member: tarfile.TarInfo) -> TarReader:
        """A reader for the member that was yielded last, which is itself a tar archive."""
        return TarReader(f"{self._path}: {member.name}", _Member(self, member))

    def _check_expansion_so_far(self) -> None:
        """Compare the bytes unpacked so far with those read, so that a bomb in a large archive is refused early."""
        if self.is_compressed and (unpacked := self._file.tell()) > EXPANSION_ALLOWANCE:
            check_expansion(unpacked, self._packed.tell(), str(self._path))

    def _check_end(self, last_header: bytes) -> None:
        """Check that the archive really ends here. Reading to the end also checks a compressor's checksum."""
        if last_header != bytes(tarfile.BLOCKSIZE):
            raise ValueError("a header is missing or invalid")
        while block := self._file.read(_BLOCK):
            self._check_expansion_so_far()
            if block.strip(b"\0"):
                raise ValueError("data follows its end marker, as when archives are joined with `cat`")

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            advice = "Copy or download it again" + (", or unpack it if it is no tar" if self.is_compressed else "")
            raise SourceError(f"{self._path} is cut short, damaged or not a tar archive ({error}). {advice}") from None


class _Member(io.RawIOBase):
    """One member of an archive as a file."""

    def __init__(self, reader: TarReader, member: tarfile.TarInfo) -> None:
        self._reader, self._member, self._position, self.size = reader, member, 0, member.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._reader.read(self._member, self._position + len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Headers:
    """The file as `tarfile` sees it. It limits the size of a member's headers, and remembers the last block read."""

    def __init__(self, file: Any) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.last_read = b""
        #: The bytes requested for the current member, in total, since newer Pythons read a long name in pieces.
        self.asked = 0

    def read(self, size: int) -> bytes:
        self.asked += size
        if size < 0 or self.asked > _LONGEST_HEADER:
            raise ValueError(f"a header claims more than {_LONGEST_HEADER:,} bytes")
        self.last_read = bytes(self._file.read(size))
        return self.last_read
