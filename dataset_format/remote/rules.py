"""What differs between stores: how each one reports versions and errors, reads a range and finishes an upload.

`StoreRules` suits any fsspec file system. Each subclass says how one client library departs from it. To support
another store's quirk, add a subclass here and name it in `_RULES`.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ..common.errors import UsageError
from ..files.locations import public_name
from ..layout import Buffer
from ..shard_sets import split_folder
from .calls import RangeIgnoredError, seconds_left

#: What fsspec's `info` returns for an object: at least its "type" and "size".
Info: TypeAlias = dict[str, Any]
Write: TypeAlias = Callable[[Buffer], None]

#: The most requests that one dataset has in progress at once.
MOST_REQUESTS = 32
# A download is written to its file in pieces between these sizes. Each write releases the GIL, which a busy training
# loop then keeps for 5 ms. For longer writes Linux uses huge pages, which are slower to fill on a virtual machine.
_SHORTEST_WRITE, _LONGEST_WRITE = 1 << 19, 1 << 20


class UploadPlan(NamedTuple):
    """An open file to write to, the calls that then publish it, and the calls that drop it instead."""

    file: Any
    finish: list[Callable[[], object]]
    abandon: list[Callable[[], object]]


class StoreRules:
    """Wraps an fsspec file system. Its methods make requests, so they are used inside `Caller.call`."""

    #: The keys of an `Info` that change whenever the object does, best first.
    version_keys = "ETag etag generation md5Hash blob_id mtime LastModified last_modified Last-Modified created"
    #: Whether a listing describes an object as `info` does, so that opening it needs no further request.
    listing_gives_info = False

    def __init__(self, system: Any) -> None:
        self.system = system

    @staticmethod
    def added_options(given: dict[str, Any]) -> dict[str, Any]:
        """Arguments for the file system that are added to the user's, which are `given`, or that replace them."""
        return {}

    def version(self, info: Info) -> str:
        """An object's version, or "" if the store gives none that can be trusted. `RemoteFile` then compares bytes."""
        return next((str(info[key]).strip('"') for key in self.version_keys.split() if info.get(key)), "")

    def info(self, path: str) -> Info:
        """What the store says of an object now, never what the client has cached."""
        self.system.invalidate_cache(path)
        return dict(self.system.info(path, **self._time_limit()))

    def glob(self, pattern: str, expects_matches: bool) -> dict[str, Info]:
        """The files that match, named relative to the pattern's `fixed_folder`."""
        self.system.invalidate_cache()
        folder = fixed_folder(pattern)
        try:
            found = self.system.glob(pattern, detail=True)
            if not found and expects_matches:  # `glob` treats a folder that it failed to list as empty. `ls` raises.
                self.system.ls(folder)
                found = self.system.glob(pattern, detail=True)
        except FileNotFoundError:
            return {}
        return {name.removeprefix(folder): info for name, info in found.items() if info["type"] == "file"}

    def read(self, path: str, start: int, stop: int) -> bytes:
        from fsspec.caching import BaseCache, BytesCache, ReadAheadCache
        from fsspec.spec import AbstractFileSystem

        if getattr(self.system.cat_file, "__func__", None) is not AbstractFileSystem.cat_file:
            return bytes(self.system.cat_file(path, start=start, end=stop, **self._time_limit()))
        # The default `cat_file` reads through a buffered file, which fetches 5 MiB beyond each range.
        with self.system.open(path, "rb") as file:
            if isinstance(getattr(file, "cache", None), ReadAheadCache | BytesCache):
                file.cache = BaseCache(0, file.cache.fetcher, file.size)
            file.seek(start)
            return bytes(file.read(stop - start))

    def copy(self, path: str, start: int, stop: int, write: Write) -> None:
        """Call `write` with each piece of a range in turn, possibly on another thread."""
        data = memoryview(self.read(path, start, stop))
        for place in range(0, len(data), _LONGEST_WRITE):
            write(data[place : place + _LONGEST_WRITE])

    def start_upload(self, path: str, part_bytes: int) -> UploadPlan:
        if self.system.async_impl:  # These are the object stores, which hide an upload until it is committed.
            file = self.system.open(path, "wb", part_bytes, autocommit=False)
            return UploadPlan(file, [file.close, file.commit], [partial(_discard, file)])
        folder, name = split_folder(path)
        hidden = f"{folder}.{name}.{secrets.token_hex(4)}.partial"
        file = self.system.open(hidden, "wb", part_bytes)
        rename, remove = partial(self.system.mv, hidden, path), partial(self.system.rm_file, hidden)
        return UploadPlan(file, [file.close, rename], [file.close, remove])

    def standard_error(self, error: Exception) -> Exception:
        """The client's error, as `FileNotFoundError` or `PermissionError` if it means one of those."""
        holders = error, getattr(error, "response", None)
        statuses = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
        status = next((status for status in statuses if isinstance(status, int)), 0)
        if status in (404, 410):
            return FileNotFoundError(str(error))
        if status == 416:  # The range lies past the object's end.
            return EOFError(str(error))
        is_refusal = 400 <= status < 500 and status not in (408, 429)  # Those two ask the client to try again.
        return PermissionError(str(error)) if is_refusal else error

    def _time_limit(self) -> dict[str, float]:
        """Makes an asynchronous client cancel a call that was given up. Otherwise it would retry for minutes."""
        return {"timeout": seconds_left() + 1} if getattr(type(self.system), "async_impl", False) else {}

    def _run(self, function: Callable[..., Any], *arguments: object) -> None:
        """Run a coroutine function on the client's event loop."""
        from fsspec.asyn import sync

        sync(self.system.loop, function, *arguments, **self._time_limit())


class HttpRules(StoreRules):
    """Web servers, through fsspec's own client. They are read-only."""

    def version(self, info: Info) -> str:
        # A weak ETag allows the bytes to differ. Last-Modified counts whole seconds, and differs between mirrors.
        return "" if info.get("ETag", "").startswith("W/") else str(info.get("ETag", "")).strip('"')

    def read(self, path: str, start: int, stop: int) -> bytes:
        pieces: list[Buffer] = []
        self.copy(path, start, stop, pieces.append)
        return b"".join(pieces)

    def copy(self, path: str, start: int, stop: int, write: Write) -> None:
        """`cat_file` would download a whole file before anyone could see that the server had ignored the range."""

        async def request() -> None:
            options, session = dict(self.system.kwargs), await self.system.set_session()
            wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            options["headers"] = {**options.get("headers", {}), **wanted}
            async with session.get(self.system.encode_url(path), **options) as reply:
                reply.raise_for_status()
                if reply.status == 200 and (start, stop) != (0, reply.content_length):
                    if reply.content_type == "text/html":
                        raise UsageError(f"{public_name(path)} is a web page. Use the URL that downloads the file")
                    raise RangeIgnoredError
                await _copy_stream(reply.content, write)

        self._run(request)

    def start_upload(self, path: str, part_bytes: int) -> UploadPlan:
        raise NotImplementedError("a web server cannot be written to")

    def standard_error(self, error: Exception) -> Exception:
        # `info` turns every failure, such as a 503 or a lost connection, into a FileNotFoundError.
        is_disguised = isinstance(error, FileNotFoundError) and error.__cause__ is not None
        return super().standard_error(error.__cause__ if is_disguised else error)  # type: ignore[arg-type]


class S3Rules(StoreRules):
    """Amazon S3 and the stores that copy its interface, through s3fs."""

    listing_gives_info = True

    @staticmethod
    def added_options(given: dict[str, Any]) -> dict[str, Any]:
        pool = {"max_pool_connections": 2 * MOST_REQUESTS} | given.get("config_kwargs", {})
        # Cloudflare R2 refuses an upload unless all parts but the last have one size.
        return {"fixed_upload_size": given.get("fixed_upload_size", True), "config_kwargs": pool}

    def info(self, path: str) -> Info:
        return dict(self.system.info(path, refresh=True, **self._time_limit()))

    def copy(self, path: str, start: int, stop: int, write: Write) -> None:
        """Stream the reply, where `cat_file` would join it in newly allocated memory.

        That takes 1.2 CPU seconds a gigabyte and not 1.75 (16 MiB ranges from a local server, median of six runs).
        """
        if type(self.system).__module__ != "s3fs.core":  # A subclass may read objects in its own way.
            return super().copy(path, start, stop, write)

        async def receive(body: Any) -> None:
            with contextlib.closing(body):
                await _copy_stream(body, write)

        bucket, key, version = self.system.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **self.system.req_kw}
        request |= {"VersionId": version} if version else {}
        self._run(receive, self.system.call_s3("get_object", **request, **self._time_limit())["Body"])


class GoogleRules(StoreRules):
    """Google Cloud Storage, through gcsfs."""

    version_keys = "generation etag"  # The ETag also changes when only an object's metadata does.
    listing_gives_info = True

    @staticmethod
    def added_options(given: dict[str, Any]) -> dict[str, Any]:
        # `info` has no way to bypass the cache of listings, which another thread may fill at any moment.
        return {"use_listings_cache": False}

    def standard_error(self, error: Exception) -> Exception:
        is_403 = type(error) is OSError and str(error).startswith("Forbidden")  # gcsfs keeps no status.
        return PermissionError(str(error)) if is_403 else super().standard_error(error)


class AzureRules(StoreRules):
    """Azure Blob Storage and Data Lake Gen2, through adlfs. `locations.py` knows that `container@` is no login."""

    listing_gives_info = True

    def info(self, path: str) -> Info:
        # adlfs answers from the cached listing of the blob's folder, which `invalidate_cache(path)` leaves alone.
        return dict(self.system.info(path, refresh=True, **self._time_limit()))


class HuggingFaceRules(StoreRules):
    """The Hugging Face Hub, through huggingface_hub, whose file system lists a folder to look up any file in it."""

    # The Hub limits calls to its API more tightly than downloads, so versions are compared by downloading.
    version_keys = ""
    listing_gives_info = True

    @staticmethod
    def added_options(given: dict[str, Any]) -> dict[str, Any]:
        return {"skip_instance_cache": True}  # A shared client would bring listings that are out of date.

    def info(self, path: str) -> Info:
        return dict(self.system.info(path, refresh=True))

    def glob(self, pattern: str, expects_matches: bool) -> dict[str, Info]:
        # The client's cache of listings is not safe for threads, so each search gets a client of its own.
        own = type(self.system)(**self.system.storage_options, skip_instance_cache=True)
        return StoreRules(own).glob(own.resolve_path(pattern).unresolve(), expects_matches=False)

    def read(self, path: str, start: int, stop: int) -> bytes:
        from huggingface_hub import hf_hub_url, utils

        place = self.system.resolve_path(path)
        if not hasattr(place, "repo_id"):  # It is in a bucket and not in a repository.
            return super().read(path, start, stop)
        where = {"repo_type": place.repo_type, "revision": place.revision, "endpoint": self.system.endpoint}
        url = hf_hub_url(place.repo_id, place.path_in_repo, **where)
        headers = utils.build_hf_headers(token=self.system.token) | {"Range": f"bytes={start}-{stop - 1}"}
        reply = utils.http_backoff("GET", url, headers=headers, timeout=seconds_left() + 1)
        utils.hf_raise_for_status(reply)
        return bytes(reply.content)

    def start_upload(self, path: str, part_bytes: int) -> UploadPlan:
        # The client writes to a local temporary file. `close` uploads all of it and publishes it in one commit.
        file = self.system.open(path, "wb", part_bytes)
        return UploadPlan(file, [file.close], [partial(_discard, file)])


# By the name of the client's class, so that no client is imported before it is needed.
_RULES: dict[str, type[StoreRules]] = {
    "HTTPFileSystem": HttpRules,
    "S3FileSystem": S3Rules,
    "GCSFileSystem": GoogleRules,
    "AzureBlobFileSystem": AzureRules,
    "HfFileSystem": HuggingFaceRules,
}


def rules_for(system_class: type) -> type[StoreRules]:
    """The rules for an fsspec file system's class. A subclass of a known client gets that client's rules."""
    return next((_RULES[base.__name__] for base in system_class.__mro__ if base.__name__ in _RULES), StoreRules)


def fixed_folder(pattern: str) -> str:
    """The start of a glob that all its matches share, up to and including the last slash before any wildcard."""
    return pattern[: re.split(r"[*?\[]", pattern)[0].rfind("/") + 1]


def _discard(file: Any) -> None:
    try:
        file.discard()
    finally:
        file.closed = True  # Otherwise the file's finalizer would upload what it has buffered.


async def _copy_stream(body: Any, write: Write) -> None:
    """Write on the event loop's thread, as s3fs does. Passing each piece to another thread costs a fifth more."""
    chunks, size = [], 0
    while chunk := await body.read(_LONGEST_WRITE):
        chunks.append(chunk)
        if (size := size + len(chunk)) >= _SHORTEST_WRITE:
            write(b"".join(chunks))
            chunks, size = [], 0
    write(b"".join(chunks))
