"""Keeping in the disk cache the objects that are read in small ranges, as videos are.

Clips ask for other ranges in each epoch, so the cache holds fixed *pages* of an object. Fetching a page for its first
range would multiply the cost of a single pass. So a page is fetched only once the ranges within it have added up to
its size. All requests together then bring at most twice the bytes that were asked for.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from ..common.memory import Array
from .disk_cache import DiskCache
from .objects import RemoteFile

_SMALLEST_PAGE = 1 << 20
# Each page is a file that every eviction has to list, so the pages of a very large dataset are larger.
_MOST_PAGES = 1 << 18


class RangeCache:
    """Nothing is checked here. A caller that finds damage calls `forget`, and reads again."""

    def __init__(self, files: Sequence[RemoteFile], cache: DiskCache, digest: str) -> None:
        self._files, self._cache, self._digest = files, cache, digest
        self._page_size = max(sum(file.size for file in files) // _MOST_PAGES, _SMALLEST_PAGE)
        #: The bytes that have been asked for, by shard and page. Threads may lose a count, which only delays a page.
        self._asked: dict[tuple[int, int], int] = {}

    def read(self, shard_number: int, start: int, stop: int) -> bytes:
        parts = []
        for first in self._page_starts(start, stop):
            low, high = max(start, first), min(stop, first + self._page_size)
            page = self._page(shard_number, first, high - low)
            parts.append((low, high, None if page is None else page.data[low - first : high - first]))
        pieces: list[bytes | memoryview] = []
        for is_missing, group in itertools.groupby(parts, lambda part: part[2] is None):
            lows, highs, cached = zip(*group, strict=True)
            pieces += [self._files[shard_number].read(lows[0], highs[-1])] if is_missing else cached
        return b"".join(pieces)

    def forget(self, shard_number: int, start: int, stop: int) -> None:
        for first in self._page_starts(start, stop):
            self._cache.remove(self._key(shard_number, first))

    def _page(self, shard_number: int, first: int, asked: int) -> Array | None:
        """The page that starts at `first`, if it is in the cache or has now earned its place there."""
        file, key, place = self._files[shard_number], self._key(shard_number, first), (shard_number, first)
        size = min(self._page_size, file.size - first)
        if (page := self._cache.get(key)) is not None and len(page) == size:
            return page
        if (asked := asked + self._asked.pop(place, 0)) < size:
            self._asked[place] = asked
            return None
        with self._cache.fetching(key):  # Another process may have fetched it while this one waited.
            if (page := self._cache.get(key)) is not None and len(page) == size:
                return page
            return self._cache.put(key, size, partial(file.copy, first, first + size))

    def _page_starts(self, start: int, stop: int) -> range:
        return range(start - start % self._page_size, stop, self._page_size)

    def _key(self, shard_number: int, first: int) -> str:
        file = self._files[shard_number]
        return f"{file.name} {file.size} {file.version} {self._digest} bytes {first} {self._page_size}"
