"""Objects behind fsspec URLs: finding them, reading ranges of them, and uploading them."""

from __future__ import annotations

import contextlib
import logging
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

T = TypeVar("T")

_log = logging.getLogger(__name__)

#: The most requests that one dataset has in progress at once.
MOST_REQUESTS = 32
# The size of an upload's parts. S3 accepts 10,000 parts, so this allows an object of 670 GB.
_PART_BYTES = 64 << 20
# A listing may name a hundred thousand objects, so it gets the time limit of a transfer of this size.
_LISTING_BYTES = 64 << 20
# A download is written to its file in pieces between these sizes. Each write releases the GIL, which a busy training
# loop then keeps for 5 ms. For longer writes Linux uses huge pages, which are slower to fill on a virtual machine.
_SHORTEST_WRITE, _LONGEST_WRITE = 1 << 19, 1 << 20
# The keys under which file systems report an object's version, best first.
_VERSION_NAMES = "ETag etag generation md5Hash blob_id mtime LastModified last_modified created"


class RemoteStore:
    """The same operations as `LocalStore`, for URLs. `storage_options` are passed to the fsspec file system."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
        self._options = dict(storage_options or {})
        self._caller = Caller(self._options)
        self.attempts = self._caller.attempts
        self._systems: dict[tuple[int, str], Any] = {}
        # What `exists` and `glob` learned of objects, which saves a request when they are opened next.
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
            self._listed[url] = info = self.info(url)
            return bool(info["type"] == "file")
        except RemoteError as error:
            if issubclass(error.kind, FileNotFoundError):
                return False
            raise

    def glob(self, pattern: str) -> list[str]:
        def search(system: Any, path: str) -> dict[str, dict[str, Any]]:
            system.invalidate_cache()
            # Matches come without the start of the URL (the protocol, and often a login and a host), so it is put back.
            start = pattern[: pattern.rindex(path)] if path in pattern else pattern.partition("://")[0] + "://"
            found = system.glob(path, detail=True)
            return {start + name: info for name, info in found.items() if info["type"] == "file"}

        found = self.call("list", pattern, search, _LISTING_BYTES)
        self._listed |= {url: info for url, info in found.items() if "ETag" in info}
        return list(found)

    def remove(self, url: str) -> None:
        if self.exists(url):
            self.call("remove", url, lambda system, path: system.rm_file(path))

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        """Upload an object. It appears under its name only if the `with` block ends without an error."""
        self._listed.pop(url, None)
        system, path = self._locate(url)
        # Object stores, which are the asynchronous file systems, hide an upload until it is committed. On other
        # file systems it is written under a temporary name and then renamed.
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
                file.closed = True  # Otherwise the file's finalizer would upload what it has buffered.
            raise

    def close(self) -> None:
        """Abandon the requests in progress. Connections stay open, since fsspec shares them within the process."""
        self._caller.is_closed = True

    def call(self, action: str, url: str, function: Callable[[Any, str], T], size: int = 0, retries: bool = True) -> T:
        """Call `function(file system, path)` through `Caller.call`, which explains the other arguments."""
        system, path = self._locate(url)
        return self._caller.call(action, url, lambda: function(system, path), size, retries)

    def _locate(self, url: str) -> tuple[Any, str]:
        """The file system of a URL, and the path within it."""
        # Shards in one folder share a client and its connections. A forked process needs a client of its own.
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
    """One version of an object: the one that was there when it was opened."""

    def __init__(self, store: RemoteStore, url: str, info: dict[str, Any]) -> None:
        self._store, self._url, self.name = store, url, public_name(url)
        if info["type"] != "file" or info.get("size") is None:
            raise UsageError(f"{self.name} is not an object of a known size. To open shards, name a glob of them")
        self.size, self.version, self.attempts = int(info["size"]), _version(info), store.attempts
        _log.debug("Opened %s, of size and version %s", self.name, self.version)

    def read(self, start: int, stop: int) -> bytes:
        def fetch(system: Any, path: str) -> bytes:
            data: bytes = system.cat_file(path, start=start, end=stop, **cancellation(system))
            _check_length(len(data), stop - start)
            return data

        return self._request(fetch, stop - start) if start < stop else b""

    def copy(self, start: int, stop: int, target: IO[bytes]) -> None:
        """Write a range to a local file, from that file's current position. Any `OSError` concerns the local file."""
        if start < stop:
            with Download(start, stop, target) as download:
                self._request(download.attempt, stop - start)

    def check_unchanged(self, retries: bool = True) -> None:
        if _version(self._store.info(self._url, retries)) != self.version:
            raise StokerError(
                f"{self.name} changed while it was in use. Open it again, or write new data to a new name"
            )

    def close(self) -> None:
        """Stop the requests for this object and for all others that its store has opened."""
        self._store.close()

    def _request(self, fetch: Callable[[Any, str], T], size: int) -> T:
        try:
            return self._store.call("read", self._url, fetch, size)
        except RemoteError:  # If the object was replaced, that is the more useful error.
            with contextlib.suppress(RemoteError):
                self.check_unchanged(retries=False)
            raise


class Download:
    """Writes a range of an object to a local file as it arrives, in one or more attempts.

    An attempt that timed out may still be running, so only the latest attempt may write, and none may write after
    the `with` block. An error of the local file, such as a full disk, is raised at the end of the block and not by
    `attempt`, because repeating the request would not help.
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
            if received + len(part) > size:  # A server that ignores ranges would send the whole object.
                raise OSError(f"more than {size:,} bytes came for a range of that many")
            self._write(number, received, part)
            received += len(part)

        try:
            _copy_range(system, path, self._start, self._stop, write)
            _check_length(received, size)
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


class _Upload:
    """An fsspec file that is open for writing, with a time limit on each operation."""

    def __init__(self, store: RemoteStore, url: str, file: Any) -> None:
        self._store, self._url, self._file = store, url, file

    def write(self, data: bytes) -> None:
        self.step(lambda: self._file.write(data), len(data))

    def step(self, function: Callable[[], object], size: int = 0) -> None:
        """Run one operation, once. A second call could write its data twice, so retries are left to the client."""
        self._store.call("write", self._url, lambda *_: function(), _PART_BYTES + size, retries=False)


def _copy_range(system: Any, path: str, start: int, stop: int, write: Callable[[Buffer], None]) -> None:
    """Call `write` with each piece of a range in turn, possibly on another thread.

    `cat_file` joins a whole reply in newly allocated memory. From S3 the reply is streamed instead, which takes 1.2
    CPU seconds a gigabyte and not 1.75 (16 MiB ranges from a local server, median of six runs).
    """
    if is_s3fs(system):
        from fsspec.asyn import sync

        bucket, key, version = system.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **system.req_kw}
        request |= {"VersionId": version} if version else {}
        reply = system.call_s3("get_object", **request, **cancellation(system))
        sync(system.loop, _copy_body, reply["Body"], write, **cancellation(system))
    else:
        data = memoryview(system.cat_file(path, start=start, end=stop))
        for place in range(0, len(data), _LONGEST_WRITE):
            write(data[place : place + _LONGEST_WRITE])


async def _copy_body(body: Any, write: Callable[[Buffer], None]) -> None:
    """Write on the event loop's thread, as s3fs does. Passing each piece to another thread costs a fifth more."""
    with contextlib.closing(body):
        chunks, size = [], 0
        while chunk := await body.read(_LONGEST_WRITE):
            chunks.append(chunk)
            if (size := size + len(chunk)) >= _SHORTEST_WRITE:
                write(b"".join(chunks))
                chunks, size = [], 0
        write(b"".join(chunks))


def _check_length(received: int, wanted: int) -> None:
    if received != wanted:
        raise OSError(f"{received:,} bytes came for a range of {wanted:,}")


def _version(info: dict[str, Any]) -> str:
    stamp = next((str(info[name]).strip('"') for name in _VERSION_NAMES.split() if info.get(name)), "")
    return f"{info.get('size')} {stamp}"
