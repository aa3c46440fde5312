"""Objects behind fsspec URLs: finding them, reading ranges and uploading.

Writing a range of an object to a local file as it arrives.

`cat_file` gathers a reply and joins it, which copies every byte into fresh memory. s3fs can also give the reply as a
stream, whose parts are still in the CPU's cache when they are written out.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import IO, Any, Self, TypeVar, cast

from ..common.errors import StokerError, UsageError
from ..common.lazy import import_extra
from ..files.locations import public_name
from ..layout import Buffer
from ..shard_sets import split_folder
from .calls import Caller, RemoteError, cancellation, is_s3fs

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


T = TypeVar("T")

MOST_REQUESTS = 32
# S3 takes 10,000 parts, so this allows an object of 670 GB.
_PART_BYTES = 64 << 20
# A listing of a hundred thousand objects is given as long as a transfer of this size.
_LISTING_BYTES = 64 << 20
_VERSION_NAMES = (
    "ETag",
    "etag",
    "generation",
    "md5Hash",
    "blob_id",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)


class RemoteStore:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
        self._options = dict(storage_options or {})
        self._caller = Caller(self._options)
        self.attempts = self._caller.attempts
        self._systems: dict[tuple[int, str], Any] = {}
        self._listed: dict[str, dict[str, Any]] = {}

    def open(self, url: str) -> RemoteFile:
        listed = self._listed.pop(url, None)
        return RemoteFile(self, url, listed or self.info(url))

    def info(self, url: str, retries: bool = True) -> dict[str, Any]:
        def look(system: Any, path: str) -> dict[str, Any]:
            system.invalidate_cache(path)
            return dict(system.info(path, **cancellation(system)))

        return self.call("open", url, look, retries=retries)

    def exists(self, url: str) -> bool:
        try:
            self._listed[url] = info = self.info(url)  # Opening it is usually next.
            return bool(info["type"] == "file")
        except RemoteError as error:
            if issubclass(error.kind, FileNotFoundError):
                return False
            raise

    def glob(self, pattern: str) -> list[str]:
        def search(system: Any, path: str) -> dict[str, dict[str, Any]]:
            system.invalidate_cache()
            # The file system drops the start of a URL from its paths: the protocol, and often a login and a host.
            start = pattern[: pattern.rindex(path)] if path in pattern else pattern.partition("://")[0] + "://"
            found = system.glob(path, detail=True)
            return {start + name: info for name, info in found.items() if info["type"] == "file"}

        found = self.call("list", pattern, search, _LISTING_BYTES)
        self._listed |= {url: info for url, info in found.items() if "ETag" in info}  # Saves a request for each.
        return list(found)

    def remove(self, url: str) -> None:
        if self.exists(url):
            self.call("remove", url, lambda system, path: system.rm_file(path))

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        """An upload, which becomes the object only if the block ends well."""
        self._listed.pop(url, None)
        system, path = self._locate(url)
        # Object stores, which fsspec drives asynchronously, show an upload once it is committed. Others can rename.
        folder, name = split_folder(path)
        target = path if system.async_impl else f"{folder}.{name}.{secrets.token_hex(4)}.partial"
        file = self.call("write", url, lambda *_: system.open(target, "wb", _PART_BYTES, autocommit=target != path))
        upload = _Upload(self, url, file)
        try:
            yield cast(IO[bytes], upload)
            upload.step(file.close)
            upload.step(file.commit if target == path else partial(system.mv, target, path))
        except BaseException:
            for step in [file.discard] if target == path else [file.close, partial(system.rm_file, target)]:
                with contextlib.suppress(StokerError):
                    upload.step(step)
            if target == path:
                file.closed = True  # Or its finalizer would upload what it has buffered.
            raise

    def call(self, action: str, url: str, function: Callable[[Any, str], T], size: int = 0, retries: bool = True) -> T:
        """Call `function(file system, path)`."""
        system, path = self._locate(url)
        return self._caller.call(action, url, lambda: function(system, path), size, retries)

    def _locate(self, url: str) -> tuple[Any, str]:
        # A client does not survive a fork. Shards in one folder share one, and with it its connections.
        folder, _, name = url.rpartition("/")
        if (known := self._systems.get((os.getpid(), folder))) is not None:
            return known[0], known[1] + name
        system, path = self._connect(url)
        if path.endswith(name):
            self._systems[os.getpid(), folder] = system, path.removesuffix(name)
        return system, path

    def _connect(self, url: str) -> tuple[Any, str]:
        purpose, options = f"Opening {public_name(url)}", dict(self._options)
        fsspec = import_extra("fsspec", "remote", purpose)
        if url.startswith(("s3://", "s3a://")):
            import_extra("s3fs", "remote", purpose)
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {}) | options.get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": 2 * MOST_REQUESTS} | configured
        system, path = self._caller.call("open", url, lambda: fsspec.core.url_to_fs(url, **options), retries=False)
        return system, path


class RemoteFile:
    """An object as it was when it was first opened."""

    def __init__(self, store: RemoteStore, url: str, info: dict[str, Any]) -> None:
        self._store, self._url, self.name = store, url, public_name(url)
        if info["type"] != "file" or info.get("size") is None:
            raise UsageError(f"{self.name} is not an object of a known size. To open shards, name a glob of them")
        self.size, self.version, self.attempts = int(info["size"]), _version(info), store.attempts

    def read(self, start: int, stop: int) -> bytes:
        def fetch(system: Any, path: str) -> bytes:
            data: bytes = system.cat_file(path, start=start, end=stop, **cancellation(system))
            check_length(len(data), stop - start)
            return data

        return self._request(fetch, stop - start) if start < stop else b""

    def copy(self, start: int, stop: int, target: IO[bytes]) -> None:
        """Write a range to a local file, at its position. An `OSError` is about that file."""
        if start < stop:
            with Download(start, stop, target) as download:
                self._request(download.attempt, stop - start)

    def check_unchanged(self, retries: bool = True) -> None:
        if _version(self._store.info(self._url, retries)) != self.version:
            raise StokerError(
                f"{self.name} changed while it was in use. Open it again, or write new data to a new name"
            )

    def _request(self, fetch: Callable[[Any, str], T], size: int) -> T:
        try:
            return self._store.call("read", self._url, fetch, size)
        except RemoteError:
            with contextlib.suppress(RemoteError):
                self.check_unchanged(retries=False)
            raise


class _Upload:
    def __init__(self, store: RemoteStore, url: str, file: Any) -> None:
        self._store, self._url, self._file = store, url, file

    def write(self, data: bytes) -> None:
        self.step(lambda: self._file.write(data), len(data))

    def step(self, function: Callable[[], object], size: int = 0) -> None:
        """A step cannot be repeated from here. The file system repeats its own requests."""
        self._store.call("write", self._url, lambda *_: function(), _PART_BYTES + size, retries=False)


def _version(info: dict[str, Any]) -> str:
    stamp = next((str(info[name]).strip('"') for name in _VERSION_NAMES if info.get(name)), "")
    return f"{info.get('size')} {stamp}"
