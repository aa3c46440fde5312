"""Opening a dataset: finding the files that a path, URL, glob or list names, and choosing a `Storage` for them.

A composed source is opened part by part.
"""

from __future__ import annotations

import copy
import errno
import glob
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from ..common.arguments import parse_size
from ..common.errors import CorruptDatasetError, UsageError
from ..compose.source import ComposedSource, ReadOptions, plain_source
from ..compose.source import DatasetSource as DatasetSource
from ..files.locations import expand_braces, is_pattern, is_signed, is_url, location_text, natural_order, public_name
from ..files.mapping import can_map
from ..joining import Joiner
from ..layout import TRAILER
from ..read.mapped import MappedStorage
from ..read.storage import Storage
from ..read.streamed import DEFAULT_MEMORY, DiskStorage
from ..remote.calls import RemoteError
from ..remote.disk_cache import DiskCache
from ..remote.fetcher import SegmentCheck
from ..remote.objects import RemoteFile, RemoteStore
from ..remote.remote_storage import RemoteStorage
from ..remote.rules import MOST_REQUESTS
from ..shard import Outline, read_outline
from ..shard_sets import Membership, check_complete, is_marker, marker_path, split_folder, unfinished_error
from .stores import File, LocalStore, Store, shards_of

_log = logging.getLogger(__name__)

# The last 32 KiB of an object usually hold both its trailer and its description, so one request fetches both.
_TAIL_BYTES = 32 << 10


def open_storage(
    source: DatasetSource,
    *,
    os_cache: bool = True,
    cache_size: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    check: SegmentCheck | None = None,
) -> Storage:
    """Open a path, a URL, a glob, a list of those, or a composed source.

    `check` is a compiled function that verifies fetched samples. Without it, they are verified in Python.
    """
    size = None if cache_size is None else parse_size("cache_size", cache_size)
    opener = _Opener(ReadOptions(os_cache, size, cache_dir, storage_options), check)
    try:
        storage = opener.open(source, storage_options)
    except BaseException:
        for leaf in opener.leaves:
            leaf.close()
        raise
    opener.share_limits()
    return storage


class _Opener:
    """Opens all parts of one source. Local ones share a store, and so one limit on open files."""

    def __init__(self, options: ReadOptions, check: SegmentCheck | None) -> None:
        self._options, self._check = options, check
        self._local_store = LocalStore()
        self.leaves: list[Storage] = []

    def open(self, source: DatasetSource, storage_options: Mapping[str, Any] | None) -> Storage:
        if not isinstance(source := plain_source(source), ComposedSource):
            self.leaves.append(leaf := self._open_leaf(_names(source), storage_options))
            return leaf
        own = storage_options if source._storage_options is None else source._storage_options
        open_part = partial(self.open, storage_options=own)
        if len(source._parts) > 1 and has_urls(source):
            with ThreadPoolExecutor(MOST_REQUESTS, "stoker-open") as pool:
                parts = list(pool.map(open_part, source._parts))
        else:
            parts = list(map(open_part, source._parts))
        return source._compose(parts, self._options._replace(storage_options=own))

    def share_limits(self) -> None:
        for kind in (RemoteStorage, DiskStorage):
            sharing = [leaf for leaf in self.leaves if isinstance(leaf, kind)]
            total_size = sum(leaf.size for leaf in sharing)
            for leaf in sharing if len(sharing) > 1 else ():
                leaf.share_limits(len(sharing), total_size)

    def _open_leaf(self, names: list[str], storage_options: Mapping[str, Any] | None) -> Storage:
        options = self._options
        store = RemoteStore(storage_options) if is_url(names[0]) else self._local_store
        joiner, files = _open_files(store, names)
        name = public_name(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        _log.debug("Opened %s: %d file(s)", name, len(files))
        parts = name, joiner.description(), joiner.shards, files
        if isinstance(store, RemoteStore):
            return RemoteStorage(*parts, DiskCache(options.cache_dir, options.cache_size), self._check)
        if options.os_cache and can_map(len(files)):
            return MappedStorage(*parts)
        return DiskStorage(*parts, options.cache_size or DEFAULT_MEMORY)


def anchored(source: DatasetSource) -> list[str] | ComposedSource:
    """The source by absolute names, which keep their meaning when the working directory or a symbolic link changes."""
    return _anchored(source, cache(os.path.realpath))


def _anchored(source: DatasetSource, real_folder: Callable[[str], str]) -> list[str] | ComposedSource:
    if not isinstance(source := plain_source(source), ComposedSource):
        return [_anchor(name, real_folder) for name in _names(source)]
    copied = copy.copy(source)
    copied._parts = tuple(_anchored(part, real_folder) for part in source._parts)
    return copied


def _anchor(name: str, real_folder: Callable[[str], str]) -> str:
    """Resolving a path asks the system about each of its folders. `real_folder` remembers, as many files share one."""
    if is_url(name):
        return name
    if is_pattern(name) and not os.path.exists(name):
        return name if os.path.isabs(name) else os.path.join(glob.escape(os.getcwd()), name)
    folder, base = os.path.split(name)
    return os.path.realpath(name) if os.path.islink(name) else os.path.join(real_folder(folder), base)


def has_urls(source: DatasetSource) -> bool:
    if isinstance(source := plain_source(source), ComposedSource):
        return any(map(has_urls, source._parts))
    return is_url(_names(source)[0])


def open_file(store: Store, location: str) -> tuple[File, Outline]:
    """Open one file, and read and validate its header, trailer and description."""
    file = store.open(location)
    if not isinstance(file, RemoteFile):
        return file, read_outline(file.read, file.size, file.name)
    for _ in range(file.attempts - 1):  # The bytes may have been damaged in transit, so ask again.
        try:
            return file, _fetch_outline(file)
        except CorruptDatasetError:
            file.check_unchanged()
    return file, _fetch_outline(file)


def _fetch_outline(file: RemoteFile) -> Outline:
    tail_start = max(file.size - _TAIL_BYTES, 0)
    tail = file.read(tail_start, file.size)

    def read(start: int, stop: int) -> bytes:
        return tail[start - tail_start : stop - tail_start] if start >= tail_start else file.read(start, stop)

    outline = read_outline(read, file.size, file.name)
    file.trailer = tail[-TRAILER.size :]
    return outline


def _names(source: DatasetSource) -> list[str]:
    """The paths, URLs or patterns of a source that is not composed."""
    if isinstance(source, str | os.PathLike):
        names = _expand_unless_file(location_text(source))
    else:
        names = [name for each in _listed_shards(source) for name in _expand_unless_file(location_text(each))]
    if not names:
        raise UsageError("the list of shards is empty. Name at least one file")
    if len(set(map(is_url, names))) > 1:
        raise UsageError("the shards of a dataset must be all local or all URLs. Copy them to one place")
    return names


def _listed_shards(source: Any) -> Iterator[object]:
    """The items of a list of shards, one at a time, so that a long iterable of other things is refused at once."""
    if isinstance(source, set | frozenset | Iterator):  # The order of `Path.glob`, for one, differs between machines.
        kind = "an iterator" if isinstance(source, Iterator) else "a set"
        raise UsageError(f"shards need a lasting order, which {kind} does not have. Pass sorted(shards)")
    if isinstance(source, Mapping):
        raise UsageError(
            f"a dataset is named by a path, a URL or a list of them, not by a {type(source).__name__}. To draw from "
            "several datasets by weight, pass Mix({source: weight, ...})"
        )
    is_list = isinstance(source, Iterable) and not isinstance(source, bytes)
    if not is_list and hasattr(source, "__getitem__") and not isinstance(source, bytes):
        raise UsageError(
            f"a dataset is named by a path, a URL or a list of them, not by a {type(source).__name__}. "
            "Give the path of a Stoker file, which DatasetWriter makes of any dataset. For a subset, pass indices="
        )
    for item in source if is_list else [source]:
        if isinstance(plain_source(item), ComposedSource):
            raise UsageError(
                f"a list names the shards of one dataset, so it cannot hold a {type(item).__name__}. Combine "
                "datasets with Join or Mix"
            )
        yield item


def _expand_unless_file(name: str) -> list[str]:
    return [name] if "{" not in name or os.path.exists(name) else expand_braces(name)


def _open_files(store: Store, names: list[str]) -> tuple[Joiner, list[Any]]:
    """Open every file, and refuse a set of shards that is unfinished or, unless it was listed, incomplete."""
    found = [entry for entries in _in_parallel(store, partial(_expand, store), names) for entry in entries]
    joiner, files = Joiner(), []
    sets: dict[str, list[Membership]] = {}
    must_be_whole: set[str] = set()
    opened = _in_parallel(store, partial(open_file, store), [location for location, _ in found])
    for (location, is_implied), (file, outline) in zip(found, opened, strict=True):
        if outline.membership is not None:
            output = split_folder(location)[0] + outline.membership.set
            if output not in sets and not is_signed(location) and _is_marked(store, output):
                raise unfinished_error(public_name(output))
            sets.setdefault(output, []).append(outline.membership)
            if is_implied:
                must_be_whole.add(output)
        joiner.add(file.name, outline)
        files.append(file)
    for output in sorted(must_be_whole):
        check_complete(public_name(output), sets[output])
    return joiner, files


def _is_marked(store: Store, output: str) -> bool:
    """Whether a marker file says that the shards of `output` are still being written."""
    try:
        return store.exists(marker_path(output))
    except RemoteError as error:
        if issubclass(error.kind, PermissionError):  # Stores say this of a missing object to users who may not list.
            return False
        raise


def _expand(store: Store, name: str) -> list[tuple[str, bool]]:
    """The files that a name stands for, each with whether a search found it (True) or the user named it (False)."""
    if is_pattern(name) and (is_url(name) or not store.exists(name)):
        found = sorted(store.glob(name, expects_matches=True), key=natural_order)
        # If a conversion has written no shard yet, its marker file is the only sign of it.
        for marker in [*filter(is_marker, found), *store.glob(marker_path(name))]:
            raise unfinished_error(public_name(marker.removesuffix(marker_path(""))))
        if not found:
            raise UsageError(f"no file matches {public_name(name)}")
        return [(location, True) for location in found]
    if is_signed(name) or store.exists(name):
        return [(name, False)]
    if _is_marked(store, name):
        raise unfinished_error(public_name(name))
    shards = [] if name.startswith(("http://", "https://")) else shards_of(store, name)
    if not shards and not is_url(name):
        # `pathlib.Path` turns the two slashes of a URL into one.
        advice = ". If it is a URL, give it as a str and not as a Path" if re.match(r"\w{2,}:[/\\]", name) else ""
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT) + advice, name)
    return [(location, True) for location in shards] or [(name, False)]


def _in_parallel(store: Store, function: Any, items: list[str]) -> Iterator[Any]:
    """Like `map`, on threads if the store is remote. Items are submitted in groups to bound the results in memory."""
    if not isinstance(store, RemoteStore) or len(items) == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(MOST_REQUESTS, "stoker-open") as pool:
        for start in range(0, len(items), 4 * MOST_REQUESTS):
            yield from pool.map(function, items[start : start + 4 * MOST_REQUESTS])
