"""Writing a range of an object to a local file as it arrives.

`cat_file` gathers a reply and joins it, which copies every byte into fresh memory. s3fs can also give the reply as a
stream, whose parts are still in the CPU's cache when they are written out.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import IO, Any, Self

from .layout import Buffer
from .remote_calls import cancellation, is_s3fs

# For longer writes Linux takes huge pages, which cost more to fill on a virtual machine.
_LONGEST_PART = 1 << 20
# Each write gives up the GIL, which a busy training loop then keeps for 5 ms.
_SHORTEST_PART = 1 << 19


class Download:
    """An attempt that timed out may still be running, so only the latest may write, and none after the `with` block.

    The file's own error ends the attempts, since asking again would not help. The end of the block raises it.
    """

    def __init__(self, start: int, stop: int, target: IO[bytes]) -> None:
        self._start, self._stop, self._target, self._origin = start, stop, target, target.tell()
        self._lock = threading.Lock()
        self._attempts, self._is_over = 0, False
        self._file_error: OSError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_over = True
        if self._file_error is not None:
            raise self._file_error

    def attempt(self, system: Any, path: str) -> None:
        with self._lock:
            number = self._attempts = self._attempts + 1
        size, received = self._stop - self._start, 0

        def write(part: Buffer) -> None:
            nonlocal received
            if received + len(part) > size:  # At once, since a server that ignores ranges sends the whole object.
                raise OSError(f"more than {size:,} bytes came for a range of that many")
            self._write(number, received, part)
            received += len(part)

        try:
            _copy_range(system, path, self._start, self._stop, write)
            check_length(received, size)
        except OSError as error:
            if error is not self._file_error:
                raise

    def _write(self, attempt: int, place: int, part: Buffer) -> None:
        with self._lock:
            if self._is_over or attempt != self._attempts:
                raise TimeoutError("the request was given up")
            try:
                if not place:
                    self._target.seek(self._origin)
                self._target.write(part)
            except OSError as error:
                self._file_error = error
                raise


def check_length(received: int, wanted: int) -> None:
    if received != wanted:
        raise OSError(f"{received:,} bytes came for a range of {wanted:,}")


def _copy_range(system: Any, path: str, start: int, stop: int, write: Callable[[Buffer], None]) -> None:
    """Call `write` with each part in turn, perhaps on another thread."""
    if is_s3fs(system):
        from fsspec.asyn import sync

        bucket, key, version = system.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **system.req_kw}
        request |= {"VersionId": version} if version else {}
        reply = system.call_s3("get_object", **request, **cancellation(system))
        sync(system.loop, _drain, reply["Body"], write, **cancellation(system))
    else:
        data = memoryview(system.cat_file(path, start=start, end=stop))
        for place in range(0, len(data), _LONGEST_PART):
            write(data[place : place + _LONGEST_PART])


async def _drain(body: Any, write: Callable[[Buffer], None]) -> None:
    """Writes from the event loop, as s3fs's own downloads do. Handing each part to a thread costs a fifth more."""
    with contextlib.closing(body):
        _receive_in_long_parts(body)
        chunks, size = [], 0
        while chunk := await body.read(_LONGEST_PART):
            chunks.append(chunk)
            if (size := size + len(chunk)) >= _SHORTEST_PART:
                write(b"".join(chunks))
                chunks, size = [], 0
        write(b"".join(chunks))


def _receive_in_long_parts(body: Any) -> None:
    """asyncio takes 256 KiB from a socket for each turn of its loop. Not every transport has the setting."""
    with contextlib.suppress(AttributeError):
        transport = getattr(body, "raw_stream", body).connection.transport
        transport.max_size = max(transport.max_size, _LONGEST_PART)
