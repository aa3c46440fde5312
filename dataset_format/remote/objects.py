"""Objects behind fsspec URLs: finding them, reading ranges of them, and uploading them."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, Self, TypeVar, cast

from ..common.errors import StokerError, UsageError
from ..common.lazy import import_extra
from ..files.locations import public_name
from ..layout import Buffer
from .calls import Caller, RangeIgnoredError, RemoteError
from .rules import Info, StoreRules, fixed_folder, rules_for

T = TypeVar("T")

_log = logging.getLogger(__name__)

# The size of an upload's parts. S3 accepts 10,000 parts, so this allows an object of 670 GB.
_PART_BYTES = 64 << 20
# A listing may name a hundred thousand objects, so it gets the time limit of a transfer of this size.
_LISTING_BYTES = 64 << 20

# Every client with an event loop that was used here, by its `id`. See `_disown_clients`.
_asynchronous_clients: dict[int, Any] = {}


class RemoteStore:
    """The same operations as `LocalStore`, for URLs. `storage_options` are passed to the fsspec file system."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
        self._options = dict(storage_options or {})
        self._caller = Caller(self._options)
        self.attempts = self._caller.attempts
        self._folders: dict[tuple[int, str], tuple[StoreRules, str]] = {}
        # What `exists` and `glob` learned of objects, which saves a request when they are opened next.
        self._listed: dict[str, Info] = {}

    def open(self, url: str) -> RemoteFile:
        listed = self._listed.pop(url, None)
        return RemoteFile(self, url, listed or self.info(url))

    def info(self, url: str, retries: bool = True) -> Info:
        return self.call("open", url, lambda rules, path: rules.info(path), retries=retries)

    def version(self, url: str, info: Info) -> str:
        return self._locate(url)[0].version(info)

    def exists(self, url: str) -> bool:
        try:
            self._listed[url] = info = self.info(url)
            return bool(info["type"] == "file")
        except RemoteError as error:
            if issubclass(error.kind, FileNotFoundError):
                return False
            raise

    def glob(self, pattern: str, expects_matches: bool = False) -> list[str]:
        """With `expects_matches`, finding nothing costs another request, to rule out that the listing failed."""

        def search(rules: StoreRules, path: str) -> list[str]:
            # A path lacks parts of its URL, such as the protocol, host or account. Matches take them from the pattern.
            before, _, after = pattern.rpartition(path.removeprefix(fixed_folder(path)))
            found = {before + name + after: info for name, info in rules.glob(path, expects_matches).items()}
            if rules.listing_gives_info:
                self._listed.update(found)
            return list(found)

        return self.call("list", pattern, search, _LISTING_BYTES)

    def remove(self, url: str) -> None:
        def remove_if_present(rules: StoreRules, path: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # An attempt whose reply was lost may have removed it.
                rules.system.rm_file(path)

        if self.exists(url):
            self.call("remove", url, remove_if_present)
            self._listed.pop(url, None)

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        """Upload an object. It appears under its name only if the `with` block ends without an error."""
        self._listed.pop(url, None)
        plan = self.call("write", url, lambda rules, path: rules.start_upload(path, _PART_BYTES))
        upload = _Upload(self, url, plan.file)
        try:
            yield cast(IO[bytes], upload)
            for step in plan.finish:  # Some clients send or copy the whole object only now.
                upload.step(step, upload.size)
        except BaseException:
            for step in plan.abandon:
                with contextlib.suppress(StokerError):
                    upload.step(step)
            raise
        _log.debug("Uploaded %d bytes to %s", upload.size, public_name(url))

    def close(self) -> None:
        """Abandon the requests in progress. Connections stay open, since fsspec shares them within the process."""
        self._caller.is_closed = True

    def call(
        self, action: str, url: str, function: Callable[[StoreRules, str], T], size: int = 0, retries: bool = True
    ) -> T:
        """Call `function(the store's rules, path)` through `Caller.call`, which explains the other arguments."""
        rules, path = self._locate(url)

        def attempt() -> T:
            try:
                return function(rules, path)
            except Exception as error:
                raise rules.standard_error(error) from None

        return self._caller.call(action, url, attempt, size, retries)

    def _locate(self, url: str) -> tuple[StoreRules, str]:
        """The client for a URL, and the path that it knows the object by."""
        # Shards in one folder share a client and its connections. A forked process needs a client of its own.
        folder, _, name = url.rpartition("/")
        if (known := self._folders.get((os.getpid(), folder))) is not None:
            return known[0], known[1] + name
        rules, path = self._connect(url)
        if path.endswith(name):
            self._folders[os.getpid(), folder] = rules, path.removesuffix(name)
        return rules, path

    def _connect(self, url: str) -> tuple[StoreRules, str]:
        purpose, protocol = f"Opening {public_name(url)}", url.partition(":")[0]
        fsspec = import_extra("fsspec", "remote", purpose)
        if protocol in ("s3", "s3a"):
            import_extra("s3fs", "remote", purpose)

        def connect() -> tuple[StoreRules, str]:
            system_class = fsspec.get_filesystem_class(protocol)
            rules = rules_for(system_class)
            # The user's options may also be in fsspec's configuration, or nested under the protocol's name.
            given = fsspec.config.apply_config(system_class, self._options.get(protocol, {}) | self._options)
            system, path = fsspec.core.url_to_fs(url, **self._options | rules.added_options(given))
            for client in (system, getattr(system, "fs", None)):  # A chained URL wraps one client in another.
                if getattr(type(client), "async_impl", False):
                    _asynchronous_clients[id(client)] = client
            return rules(system), path

        # Connecting may import the store's client library, which is slow, so it gets the long time limit of a listing.
        return self._caller.call("open", url, connect, _LISTING_BYTES, retries=False)


class RemoteFile:
    """One version of an object: the one that was there when it was opened."""

    def __init__(self, store: RemoteStore, url: str, info: Info) -> None:
        self._store, self._url, self.name = store, url, public_name(url)
        if info["type"] != "file":
            raise UsageError(f"{self.name} is a folder. To open shards, name a glob: {self.name.rstrip('/')}/*.stoker")
        if info.get("size") is None:
            raise UsageError(
                f"the server does not tell the size of {self.name}. If that is a web page, use the URL that downloads "
                "the file. Otherwise, download the file and open the copy"
            )
        self.size, self.version, self.attempts = int(info["size"]), store.version(url, info), store.attempts
        #: The file's last bytes, set once they are validated. They hold a checksum that depends on every sample, so
        #: they stand in for the version where the store gives none.
        self.trailer = b""
        _log.debug("Opened %s: %d bytes, version %r", self.name, self.size, self.version)

    def read(self, start: int, stop: int) -> bytes:
        with self._noticing_changes():
            return self._read(start, stop) if start < stop else b""

    def copy(self, start: int, stop: int, target: IO[bytes]) -> None:
        """Write a range to a local file, from that file's current position. Any `OSError` concerns the local file."""
        if start < stop:
            with Download(start, stop, target) as download, self._noticing_changes():
                self._store.call("read", self._url, download.attempt, stop - start)

    def check_unchanged(self, retries: bool = True) -> None:
        if self.version or not self.trailer:
            self._check_info(retries)
            return
        with self._noticing_changes():
            # A reply may be damaged in transit, so one that differs is asked for again.
            trailers = (self._read(self.size - len(self.trailer), self.size, retries) for _ in range(self.attempts))
            if self.trailer not in trailers:
                raise self._changed_error()

    def close(self) -> None:
        """Stop the requests for this object and for all others that its store has opened."""
        self._store.close()

    def _read(self, start: int, stop: int, retries: bool = True) -> bytes:
        def fetch(rules: StoreRules, path: str) -> bytes:
            data = rules.read(path, start, stop)
            _check_length(len(data), stop - start)
            return data

        return self._store.call("read", self._url, fetch, stop - start, retries)

    def _check_info(self, retries: bool) -> None:
        info = self._store.info(self._url, retries)
        if (info.get("size"), self._store.version(self._url, info)) != (self.size, self.version):
            raise self._changed_error()

    def _changed_error(self) -> StokerError:
        return StokerError(f"{self.name} changed while it was in use. Open it again, or write new data to a new name")

    @contextlib.contextmanager
    def _noticing_changes(self) -> Iterator[None]:
        """If a read fails because the object was replaced, say by a shorter one, that is the more useful error."""
        try:
            yield
        except RemoteError:
            with contextlib.suppress(RemoteError):
                self._check_info(retries=False)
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

    def attempt(self, rules: StoreRules, path: str) -> None:
        with self._lock:
            number = self._attempts = self._attempts + 1
        size, received = self._stop - self._start, 0

        def write(part: Buffer) -> None:
            nonlocal received
            if received + len(part) > size:
                raise RangeIgnoredError(f"more than {size:,} bytes came for a range of that many")
            self._write(number, received, part)
            received += len(part)

        try:
            rules.copy(path, self._start, self._stop, write)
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
        self.size = 0

    def write(self, data: bytes) -> None:
        self.step(lambda: self._file.write(data), len(data))
        self.size += len(data)

    def step(self, function: Callable[[], object], size: int = 0) -> None:
        """Run one operation, once. A second call could write its data twice, so retries are left to the client."""
        self._store.call("write", self._url, lambda *_: function(), _PART_BYTES + size, retries=False)


def _check_length(received: int, wanted: int) -> None:
    if received != wanted:
        kind = RangeIgnoredError if received > wanted else OSError
        raise kind(f"{received:,} bytes came for a range of {wanted:,}")


def _disown_clients() -> None:
    """In a forked child, keep the parent's clients from being used or cleaned up.

    Their event loop still looks as if it were running, though its thread is gone. A client's finalizer would wait
    for it (adlfs for ever), and then take the sockets out of the `epoll` set that the child shares with the parent,
    whose next requests would stall. So the clients are kept alive, and their loop reports that it is closed.
    """
    for client in _asynchronous_clients.values():
        with contextlib.suppress(AttributeError):  # A loop that is written in C cannot be altered.
            client._loop.is_running, client._loop.is_closed = lambda: False, lambda: True
    if (asyn := sys.modules.get("fsspec.asyn")) is not None and hasattr(asyn, "reset_lock"):
        asyn.reset_lock()  # Another thread may have held the lock under which fsspec starts its loop.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_clients)
