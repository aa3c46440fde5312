"""Making a `RowMap` from the lengths in the documents' index, or finding it in the disk cache.

Reading the index takes time in proportion to the number of documents. So the map of many documents is kept on disk:
later runs do without the index, and the ranks of a machine map one copy.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ...dataset_format.compose.source import ReadOptions
from ...dataset_format.read.storage import Storage
from ...dataset_format.remote.disk_cache import DiskCache
from ...dataset_format.remote.remote_storage import RemoteStorage
from ...fields.array.field import NDArrayField
from .gather import RowForm
from .row_map import RowMap, is_intact, map_parts

# The index of this many documents is 10 MB, and fewer are read again in less time than the cache would save.
_FEWEST_CACHED = 1 << 18


def find_row_map(
    documents: Storage, number: int, field: NDArrayField, form: RowForm, whole_documents: bool, options: ReadOptions
) -> RowMap:
    sizes = _DocumentSizes(documents, number, field.shape[0], form)
    if len(documents) < _FEWEST_CACHED:
        return RowMap(np.concatenate(sizes.map_parts(whole_documents)), form.length, whole_documents)
    # For local files `cache_size` is memory, and taking it for the disk's limit would evict other jobs' blocks.
    cache = DiskCache(options.cache_dir, options.cache_size if _is_remote(documents) else None)
    terms = form.length, len(form.separator) > 0, whole_documents
    key = f"row map 2 of {documents.description.digest}, field {number}: {terms}"
    with cache.fetching(key):
        data = cache.get(key)
        if data is None or not is_intact(data):
            parts = sizes.map_parts(whole_documents)
            size = sum(map(len, parts))
            data = None if sizes.damaged else cache.put(key, size, lambda file: file.writelines(p.data for p in parts))
            data = np.concatenate(parts) if data is None else data
    return RowMap(data, form.length, whole_documents)


def _is_remote(storage: Storage) -> bool:
    return isinstance(storage, RemoteStorage) or any(map(_is_remote, storage.parts))


class _DocumentSizes:
    """The number of tokens that each document adds to the rows, with its separator."""

    def __init__(self, documents: Storage, number: int, fixed_length: int | None, form: RowForm) -> None:
        self._documents, self._number, self._fixed_length, self._form = documents, number, fixed_length, form
        self._entry = entry = documents.description.fields[number]
        width = len(form.padding)
        # The description is not trusted. Within these bounds, the sum of all lengths cannot overflow.
        self._longest = max(min(entry.size_range.high, documents.size), 0) // width
        self._shortest = min(max(entry.size_range.low, 0) // width, self._longest)
        #: The number of documents whose index rows are damaged.
        self.damaged = 0
        self._first_damaged = self._intact_tokens = 0

    def map_parts(self, whole_documents: bool) -> list[Array]:
        """A damaged index row costs only the rows that hold its document, which fail when they are read.

        Such documents share the tokens that the description counts and the others lack. For a single one that is its
        true length, so that all other rows are those of the intact file, and a saved state still fits.
        """
        parts = map_parts(self._slices(self._shortest), self._form.length, whole_documents)
        if not self.damaged:
            return parts
        missing = self._entry.total_size // len(self._form.padding) - self._intact_tokens
        guess = min(max(missing // self.damaged, self._shortest), self._longest)
        warnings.warn(
            f"{self._documents.row_error(self._first_damaged, self._number)}. The lengths of such documents "
            f"({self.damaged:,} in all) are estimated, so the rows may be cut elsewhere than those of an intact copy",
            RuntimeWarning,
            stacklevel=1,
        )
        return map_parts(self._slices(guess), self._form.length, whole_documents)

    def _slices(self, guess: int) -> Iterator[Array]:
        self.damaged = self._intact_tokens = done = 0
        for records, intact in self._documents.record_slices(self._number):
            fixed = self._fixed_length
            lengths = records["length"].astype(np.int64) if fixed is None else np.full(len(records), fixed, np.int64)
            damaged = np.flatnonzero(~intact)
            if len(damaged) and not self.damaged:
                self._first_damaged = done + int(damaged[0])
            lengths[damaged] = 0
            self._check(lengths, done)
            self.damaged, self._intact_tokens = self.damaged + len(damaged), self._intact_tokens + int(lengths.sum())
            lengths[damaged], done = guess, done + len(records)
            yield lengths + (len(self._form.separator) > 0)

    def _check(self, lengths: Array, first: int) -> None:
        """The kernels rely on lengths that are not negative, and whose sum does not overflow."""
        for place in np.flatnonzero((lengths < 0) | (lengths > self._longest))[:1].tolist():
            path = self._documents.path_of(first + place, self._number)
            cause = "its length does not fit the file's description"
            raise CorruptDatasetError(cause, path, first + place, self._entry.name)
