"""Values that may be larger than memory, such as long videos, on their way from a field to the file."""

from __future__ import annotations

import contextlib
import io
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from ..common.errors import StokerError
from ..common.memory import Array
from ..layout import Buffer

#: A value of this size or more waits in a temporary file.
MOST_IN_MEMORY = 32 << 20
_BLOCK_BYTES = 1 << 20

_InMemory = TypeVar("_InMemory", bound=Array | Buffer)
_folder: ContextVar[str | None] = ContextVar("spool_folder", default=None)


@contextlib.contextmanager
def spooling_in(folder: str | None) -> Iterator[None]:
    """Say where temporary files go. The writer gives its output's folder, since the system's own is often memory."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


class NoRoomError(StokerError):
    """A temporary file could not be written. That is no fault of the sample, so it is never skipped."""


class _TemporaryFile:
    """A file without a name, which is gone once it is dropped or its process is killed."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile(dir=_folder.get())  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class _Stretch(NamedTuple):
    source: _TemporaryFile | Buffer
    start: int
    stop: int


class LargeBytes:
    """Bytes of which some lie in temporary files. They can be measured, sliced and joined without reading those."""

    def __init__(self, stretches: Iterable[_Stretch] = ()) -> None:
        self._stretches = list(stretches)

    def __len__(self) -> int:
        return sum(stop - start for _, start, stop in self._stretches)

    def __getitem__(self, part: slice) -> LargeBytes:
        low, high, _ = part.indices(len(self))
        kept, position = [], 0
        for source, start, stop in self._stretches:
            kept.append(_Stretch(source, max(start, start + low - position), min(stop, start + high - position)))
            position += stop - start
        return LargeBytes(stretch for stretch in kept if stretch.start < stretch.stop)

    def blocks(self) -> Iterator[Buffer]:
        for source, start, stop in self._stretches:
            for at in range(start, stop, _BLOCK_BYTES):
                if isinstance(source, _TemporaryFile):
                    source.file.seek(at)
                    yield source.file.read(min(_BLOCK_BYTES, stop - at))
                else:
                    yield memoryview(source)[at : min(at + _BLOCK_BYTES, stop)]


def blocks_of(data: _InMemory | LargeBytes) -> Iterable[_InMemory | Buffer]:
    """The data in pieces that fit in memory. Data that is there already is one piece, and keeps its type."""
    return data.blocks() if isinstance(data, LargeBytes) else [data]


def view_of(data: Array | Buffer | LargeBytes) -> memoryview | LargeBytes:
    """The data in a form that can be sliced and joined without copying it."""
    return data if isinstance(data, LargeBytes) else memoryview(data)  # type: ignore[arg-type]


def joined(pieces: list[Buffer | LargeBytes]) -> Buffer | LargeBytes:
    if LargeBytes not in map(type, pieces):
        return b"".join(pieces)  # type: ignore[arg-type]
    listed = (
        piece._stretches if isinstance(piece, LargeBytes) else [_Stretch(piece, 0, len(piece))] for piece in pieces
    )
    return LargeBytes(stretch for stretches in listed for stretch in stretches)


class ValueSpool:
    """Collects bytes in memory, and moves them to a temporary file once they are many."""

    def __init__(self) -> None:
        self._held, self._size = bytearray(), 0
        self._temporary: _TemporaryFile | None = None

    def __len__(self) -> int:
        return self._size

    def write(self, data: Buffer) -> None:
        self._size += len(data)
        if self._size < MOST_IN_MEMORY:
            self._held += data
            return
        try:
            if self._temporary is None:
                self._temporary = _TemporaryFile()
                self._temporary.file.write(self._held)
                self._held = bytearray()
            self._temporary.file.write(data)
            self._temporary.file.flush()
        except OSError as error:
            folder = _folder.get() or tempfile.gettempdir()
            raise NoRoomError(
                f"cannot write a temporary file in {folder}: {error.strerror}. Free some space"
            ) from error

    def finish(self) -> Array | LargeBytes:
        if self._temporary is None:
            return np.frombuffer(self._held, np.uint8)
        return LargeBytes([_Stretch(self._temporary, 0, self._size)])


def send(connection: Any, message: Any) -> None:
    """Send a message to another process. Any `LargeBytes` in it follow it, a block at a time."""
    large: list[LargeBytes] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if not isinstance(thing, LargeBytes):
                return None
            large.append(thing)
            return len(thing)

    pickled = io.BytesIO()
    Pickler(pickled).dump(message)
    connection.send_bytes(pickled.getbuffer())
    for block in (block for data in large for block in data.blocks()):
        connection.send_bytes(block)


def receive(connection: Any) -> Any:
    """The message that `send` sent."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, size: int) -> Buffer | LargeBytes:
            spool = ValueSpool()
            while len(spool) < size:
                spool.write(connection.recv_bytes())
            return view_of(spool.finish())

    return Unpickler(io.BytesIO(connection.recv_bytes())).load()
