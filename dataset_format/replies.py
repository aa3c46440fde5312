"""Sending a worker's result to the writer, whose one process must take in the bytes of all workers."""

from __future__ import annotations

import io
import os
import pickle
from typing import Any

# A connection would copy these four more times: pickling, gathering the pieces, joining them, and unpickling.
_LARGE_BYTES = 64 << 10


def send_reply(connection: Any, reply: object) -> None:
    """Large `bytes` in the reply follow it as they are, and arrive as `bytearray`."""
    message = io.BytesIO()
    pickler = _Pickler(message)
    pickler.dump(reply)
    connection.send_bytes(message.getvalue())
    for data in pickler.large:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(connection.fileno(), rest) :]


def receive_reply(connection: Any) -> Any:
    return _Unpickler(connection).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(
            file, protocol=5
        )  # Under older ones, arrays hand over `bytes` and insist on getting them back.
        self.large: list[bytes] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not bytes or len(value) < _LARGE_BYTES or not hasattr(os, "readv"):
            return None
        self.large.append(value)
        return len(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, connection: Any) -> None:
        super().__init__(io.BytesIO(connection.recv_bytes()))
        self._connection = connection

    def persistent_load(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := os.readv(self._connection.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
        return data
