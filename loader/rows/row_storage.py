"""`RowStorage`: the storage of a `TokenRows`, whose samples are made from documents when they are asked for.

To a loader, a `Join` or a `Mix` it looks like the storage of a file. Documents are verified before they are copied.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array, array_address
from ...dataset_format.common.threads import Memo
from ...dataset_format.description import Description
from ...dataset_format.layout import VALUE_HEADER_SIZE, align
from ...dataset_format.read.storage import BatchT, Claim, Resident, Storage
from ...dataset_format.sample import StoredSample
from ...fields.array.field import NDArrayField
from ...pipeline.memory import DATA, DATA_SIZE, ROW, STATE_COLUMNS
from ..workers.locator import Locator
from .gather import FIRST_POINTER, Documents, GatheredRows, RowForm, gather_rows
from .row_map import RowContents, RowMap

_SLICE_LENGTH = 1 << 16


class RowStorage(Storage):
    """The rows that `row_map` makes of one field of `documents`, which has that field's `number`."""

    def __init__(
        self,
        name: str,
        description: Description,
        documents: Storage,
        number: int,
        field: NDArrayField,
        form: RowForm,
        row_map: RowMap,
    ) -> None:
        super().__init__(name, description, [])
        # The number of rows counts too, because `drop_last` changes nothing else.
        self.parts, self.cuts = (documents,), (form.length, row_map.cuts_checksum + len(self))
        self.size = self.selected_size = self.size + sum(entry.total_size for entry in description.fields)
        self.size += max(entry.size_range.high for entry in description.fields)  # Decoders refuse a larger value.
        self.sample_size = self.size // len(self)
        self._documents, self._number, self._form = documents, number, form
        self._row_map: RowMap | None = row_map
        self._last_document: Memo[StoredSample] = Memo(1)
        documents.select({number})
        checks = np.zeros(len(documents.description.fields), np.uint8)
        checks[number] = 1
        self._locator = Locator(documents, checks)
        self._field_layout = documents.description.record_offset(number), field.element_size, field._is_ragged

    @property
    def longest_window(self) -> int | None:
        """A row has its share of the documents, and a part of one more."""
        length = self._documents.longest_window
        return None if length is None else max(length * len(self) // (len(self._documents) + len(self)), 1)

    def share_cache(self, ranks: int) -> None:
        self._documents.share_cache(ranks)

    def expect(self, wanted: Array, own_share: bool) -> None:
        self._documents.expect(self._contents(wanted).indices, own_share)

    def close(self) -> None:
        super().close()
        self._row_map = None
        self._last_document.clear()
        self._documents.close()

    def acquire(self, indices: Array) -> Resident:
        contents = self._contents(indices)
        return self._gather(indices, contents, partial(self._documents.acquire, contents.indices))

    def read_ahead(self, batches: Iterator[BatchT], own_share: bool = False) -> Iterator[tuple[BatchT, Claim]]:
        if self.longest_window is None:
            return super().read_ahead(batches)
        drawn: deque[BatchT] = deque()

        def documents_of(batch: BatchT) -> RowContents:
            drawn.append(batch)
            return self._contents(batch.indices)

        claims = self._documents.read_ahead(map(documents_of, batches), own_share)
        paired = ((drawn.popleft(), contents, claim) for contents, claim in claims)
        return ((batch, partial(self._gather, batch.indices, contents, claim)) for batch, contents, claim in paired)

    def sample(self, index: int) -> StoredSample:
        rows = np.array([index], np.int64)
        contents = self._contents(rows)
        with _blaming_rows(rows, contents):
            if self.longest_window is None:  # A mapped document is verified once, however many rows it fills.
                made = self._from_resident(rows, contents, self._documents.acquire(contents.indices), True)
            else:
                stored = list(map(self._read_document, contents.indices.tolist()))
                made = self._made(rows, contents, _states_of(stored), 0, True)
        row = made.index_rows.reshape(-1).view(self.description.row_type)
        return StoredSample(self.description, self.name, index, row, made.data[: int(row["size"][0])].data)

    def record_slices(self, field_number: int) -> Iterator[tuple[Array, Array]]:
        sizes = self._form.fixed_sizes
        for start in range(0, len(self), _SLICE_LENGTH):
            rows = range(start, min(start + _SLICE_LENGTH, len(self)))
            if field_number < len(sizes):
                pointer = FIRST_POINTER + sum(VALUE_HEADER_SIZE + align(size) for size in sizes[:field_number])
                records = np.full(len(rows), pointer, np.uint64)
            else:  # The number of a row's offsets is known only once the row is made.
                records = np.array([self.sample(row).record(field_number) for row in rows])
            yield records, np.ones(len(rows), bool)

    def path_of(self, index: int, field_number: int | None = None) -> str:
        return self.name

    def _contents(self, rows: Array) -> RowContents:
        row_map = self._row_map  # Taken before the check, since another thread may close the storage at any moment.
        self.check_open()
        assert row_map is not None
        return row_map.contents(rows)

    def _read_document(self, index: int) -> StoredSample:
        """The last one is kept, since the next row usually goes on in it."""
        return self._last_document.get(index, partial(self._documents.verified_sample, index, [self._number]))

    def _gather(self, rows: Array, contents: RowContents, claim: Claim) -> Resident:
        with _blaming_rows(rows, contents):
            documents = claim()
            made = self._from_resident(rows, contents, documents, False)
        # The documents stay in memory with the rows, so that `sample` need not read them again. `np.arange` is avoided
        # because it releases the GIL.
        return Resident(made.segments, np.array(range(len(rows)), np.int64), (made, documents))

    def _from_resident(
        self, rows: Array, contents: RowContents, documents: Resident, with_checksums: bool
    ) -> GatheredRows:
        job, states = self._locator.job_for(contents.indices, documents)
        return self._made(rows, contents, states, array_address(job), with_checksums)

    def _made(
        self, rows: Array, contents: RowContents, states: Array, job_address: int, with_checksums: bool
    ) -> GatheredRows:
        documents, row_size = Documents(states, job_address, self._field_layout), self.description.row_type.itemsize
        try:
            return gather_rows(self._form, rows, contents, documents, row_size, with_checksums)
        except CorruptDatasetError as error:
            cause, document = error.cause, error.sample
        assert document is not None
        self._documents.checked_samples(document, [self._number])  # If a checksum fails, this says which.
        raise CorruptDatasetError(cause, self._documents.path_of(document, self._number), document)


def _states_of(samples: list[StoredSample]) -> Array:
    states = np.zeros((len(samples), STATE_COLUMNS), np.int64)
    for state, sample in zip(states, samples, strict=True):
        data = np.frombuffer(sample.data, np.uint8)
        state[DATA], state[DATA_SIZE], state[ROW] = array_address(data), len(data), array_address(sample.row)
    return states


@contextlib.contextmanager
def _blaming_rows(rows: Array, contents: RowContents) -> Iterator[None]:
    """Turns an error about a document into one about the first of these rows that holds it."""
    try:
        yield
    except CorruptDatasetError as error:
        for place in np.flatnonzero(contents.indices == error.sample)[:1]:
            row = int(rows[np.searchsorted(contents.bounds, place, "right") - 1])
            cause = f"this row holds the damaged document {error.sample}: {error.cause}"
            raise CorruptDatasetError(cause, error.path, row, error.field) from error.__cause__
        raise CorruptDatasetError(error.cause, error.path, None, error.field) from error.__cause__
