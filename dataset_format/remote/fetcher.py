"""Fetching runs of consecutive samples from remote objects. Data that fails its checksum is requested again.

An object may be replaced while it is read, so its version is checked after each request for index rows. The rows
hold the checksums of the samples' values, so samples of another version fail those checksums. The far more numerous
requests for samples therefore need no version check of their own.
"""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from ..common.errors import CorruptDatasetError
from ..common.memory import Array
from ..common.threads import Memo
from ..description import Description
from ..layout import align
from ..read.piece import Piece, Runs
from ..read.selection import Selection
from ..read.storage import Storage
from .disk_cache import DiskCache
from .objects import RemoteFile

_log = logging.getLogger(__name__)

#: Returns whether the given fields (None for all) pass their checksums in every sample of an array of segments, and
#: marks those samples as verified.
SegmentCheck: TypeAlias = Callable[[Array, Description, Collection[int] | None], bool]

# Index rows are fetched in pages, each of which costs two requests: the rows and the version check. A run uses the
# largest page size that is at most 1/32 of its samples' bytes.
_PAGE_SIZES = (64 << 10, 256 << 10, 512 << 10)
_RUN_BYTES_PER_PAGE_BYTE = 32
# The memory for recently used pages of each size.
_BYTES_OF_PAGES = 128 << 20


class _Rows(NamedTuple):
    rows: bytes
    is_intact: bool


class Fetcher:
    """Fetches rows and samples for a `RemoteStorage`.

    The storage is passed to each method and not kept, because a reference cycle would delay freeing its blocks.
    """

    def __init__(self, files: Sequence[RemoteFile], cache: DiskCache, check: SegmentCheck | None) -> None:
        self._files, self._cache, self._check = files, cache, check
        self._pages = {size: Memo[_Rows](_BYTES_OF_PAGES // size) for size in _PAGE_SIZES}

    def close(self) -> None:
        self._files[0].close()
        for pages in self._pages.values():
            pages.clear()

    def rows(self, storage: Storage, number: int, first: int, count: int) -> bytes:
        """The index rows of `count` samples from index `first`, in shard `number`. Nearby runs share their pages."""
        row_size, shard = storage.description.row_type.itemsize, storage.shards[number]
        affordable = count * storage.sample_size // _RUN_BYTES_PER_PAGE_BYTE
        page_size = max((size for size in _PAGE_SIZES if size <= affordable), default=_PAGE_SIZES[0])
        length = max(page_size // row_size, 1)
        if count >= length or not count:
            return self._fetch_rows(storage, number, first, count).rows

        def page(start: int) -> bytes:
            size = min(length, shard.first_index + shard.num_samples - start)
            fetch = partial(self._fetch_rows, storage, number, start, size)
            return self._pages[page_size].get(start, fetch, keeps=lambda fetched: fetched.is_intact).rows

        skipped = (first - shard.first_index) % length
        pages = b"".join(page(start) for start in range(first - skipped, first + count, length))
        return pages[skipped * row_size : (skipped + count) * row_size]

    def locate(self, storage: Storage, run: Runs, selection: Selection | None = None) -> Piece:
        """Fetch the index rows of one run, which say where its bytes are. `fill` fetches those."""
        first, count = int(run.firsts[0]), int(run.counts[0])
        rows = self.rows(storage, storage.shard_number(first), first, count)
        return Piece(storage, run, np.frombuffer(rows, np.uint8), selection)

    def fill(self, storage: Storage, piece: Piece, key: str | None = None) -> None:
        """Fetch a piece's bytes: into the disk cache if `key` is given, and otherwise into memory.

        If every attempt fails a checksum, the object itself is damaged. The piece then keeps the last bytes, and
        the error is raised when the damaged sample is used, so that its neighbours stay readable.
        """
        file, (start, stop) = self._files[piece.shard_numbers[0]], piece.segments[0][["start", "stop"]].tolist()
        head = piece.rows.tobytes().ljust(align(len(piece.rows)), b"\0")

        def write(target: IO[bytes]) -> None:
            target.write(head)
            file.copy(start, stop, target)

        for _ in range(file.attempts):
            _log.debug("Fetching bytes %d to %d of %s", start, stop, file.name)
            entry = None if key is None else self._cache.put(key, len(head) + piece.data_size, write)
            piece.attach(np.frombuffer(file.read(start, stop), np.uint8) if entry is None else entry[len(head) :])
            if self._is_intact(storage, piece):
                piece.is_cached = entry is not None
                return
            if key is not None:
                self._cache.remove(key)
            file.check_unchanged()

    def fill_selected(self, storage: Storage, piece: Piece, selection: Selection, uses_cache: bool) -> None:
        """As `fill`, but skip the large values that `selection` does not want.

        A piece asks for the same ranges each time, so its cache entry is just the replies, one after another.
        """
        file, key = self._files[piece.shard_numbers[0]], self._key(storage, *_extent(piece), selection.key)
        replies: list[memoryview] = []

        def fetch(shard_number: int, start: int, out: memoryview) -> None:
            _log.debug("Fetching bytes %d to %d of %s", start, start + len(out), file.name)
            out[:] = file.read(start, start + len(out))
            replies.append(out)

        if uses_cache and (entry := self._cache.get(key)) is not None:
            stored = io.BytesIO(entry.data)
            piece.fill(lambda shard_number, start, out: stored.readinto(out))
            if self._is_intact(storage, piece, selection.fields):
                return
        for _ in range(file.attempts):
            replies.clear()
            piece.fill(fetch)
            if not piece.has_values or self._is_intact(storage, piece, selection.fields):
                if uses_cache and replies:
                    self._cache.put(key, sum(map(len, replies)), lambda target: target.writelines(replies))
                return
            file.check_unchanged()

    def block(self, storage: Storage, run: Runs) -> Piece:
        """One run, from the disk cache or else fetched into it. A cache entry holds the rows and then the samples."""
        key = self._key(storage, int(run.firsts[0]), int(run.counts[0]))
        if (cached := self._cached(storage, run, self._cache.get(key))) is not None:
            return cached
        with self._cache.fetching(key):  # Another process may have fetched it while this one waited.
            if (cached := self._cached(storage, run, self._cache.get(key))) is not None:
                return cached
            piece = self.locate(storage, run)
            self.fill(storage, piece, key)
        return piece

    def _key(self, storage: Storage, first: int, count: int, selection: str = "") -> str:
        number = storage.shard_number(first)
        file, position = self._files[number], first - storage.shards[number].first_index
        return f"{file.name} {file.size} {file.version} {storage.description.digest} {position} {count} {selection}"

    def _cached(self, storage: Storage, run: Runs, entry: Array | None) -> Piece | None:
        """The piece in a cache entry, or None if the entry is missing, cut short or damaged."""
        rows_size = int(run.counts[0]) * storage.description.row_type.itemsize
        if entry is None or len(entry) < align(rows_size):
            return None
        piece = Piece(storage, run, entry[:rows_size])
        piece.attach(entry[align(rows_size) :])
        piece.is_cached = True
        return piece if len(piece.data) == piece.data_size and self._is_intact(storage, piece) else None

    def _fetch_rows(self, storage: Storage, number: int, first: int, count: int) -> _Rows:
        file, shard, row_type = self._files[number], storage.shards[number], storage.description.row_type
        for _ in range(file.attempts):
            rows = file.read(*shard.row_range(first, count, row_type.itemsize))
            file.check_unchanged()
            if shard.intact_rows(rows, first, row_type).all():
                return _Rows(rows, True)
        return _Rows(rows, False)

    def _is_intact(self, storage: Storage, piece: Piece, fields: Collection[int] | None = None) -> bool:
        if self._check is not None:
            return self._check(piece.segments, storage.description, fields)
        first, count = _extent(piece)
        try:
            for index in range(first, first + count):
                piece.sample(storage, 0, index).verify(fields)
        except CorruptDatasetError:
            return False
        return True


def _extent(piece: Piece) -> tuple[int, int]:
    """The index of the first sample of a one-run piece, and the number of its samples."""
    return int(piece.segments["first_index"][0]), int(piece.segments["count"][0])
