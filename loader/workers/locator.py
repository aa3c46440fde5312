"""`Locator`: the tables with which compiled code finds a batch's samples, whichever files they come from."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array, array_address, zeros_keeping_gil
from ...dataset_format.compose.lanes import Origin
from ...dataset_format.compose.storage import ComposedStorage, has_keys
from ...dataset_format.layout import RECORD_ALIGNMENT, align
from ...dataset_format.read.storage import Resident, Storage
from ...pipeline.memory import STATE_COLUMNS
from .job import COPY, JOB, LAYOUT
from .verify import IN_RANGES


class Locator:
    """Fills in the members of a job that `locate` and `verify` read. `checks` are those of `field_checks`."""

    def __init__(self, storage: Storage, checks: Array) -> None:
        self._storage, self._checks = storage, checks
        self._kept: list[Array] = []  # The layouts hold only their addresses.
        #: A job record in which the members that are the same for every batch are filled in.
        self.job = np.zeros(1, JOB)
        if isinstance(storage, ComposedStorage):
            reader = storage.reader
            layouts = list(self._layouts(reader.origins))
            self.job["num_lanes"], self.job["compares_keys"] = len(reader.lanes), sum(map(has_keys, reader.lanes)) > 1
            self.job["row_size"] = storage.description.row_type.itemsize
        else:
            layouts, self.job["num_lanes"] = [self._layout(storage, checks, [])], 1
        self.job["layouts"] = self._keep(np.array(layouts, LAYOUT))

    @staticmethod
    def point_at(job: Any, indices: Array, resident: Resident) -> None:
        """Fill in the members that differ from batch to batch."""
        job["segments"], job["segment_of"] = array_address(resident.segments), array_address(resident.segment_of)
        if (routes := resident.routes) is None:
            job["stored_indices"] = array_address(indices)
        else:
            job["origin_of"], job["stored_indices"], job["rows"] = map(array_address, routes)

    def job_for(self, indices: Array, resident: Resident) -> tuple[Array, Array]:
        """A job with which a kernel can `locate` and `verify` these samples, and the storage states that it fills."""
        job, states = self.job.view(np.int64).copy().view(JOB), storage_states(resident)
        record = job[0]
        record["count"], record["storage_state"] = len(indices), array_address(states)
        self.point_at(record, indices, resident)
        return job, states

    def raise_damage(self, index: int) -> NoReturn:
        """Check in Python a sample that compiled code refused, which gives an error that says what is wrong."""
        self._storage.checked_samples(index, np.flatnonzero(_verified(self._checks)).tolist())
        raise CorruptDatasetError("it changed while it was read", self._storage.path_of(index), index)

    def _layouts(self, origins: list[Origin]) -> Iterator[tuple[int, ...]]:
        """A mixture may have thousands of origins, most of which are laid out alike."""
        leaf_checks, known = self._checks_by_leaf(origins), dict[Hashable, tuple[int, ...]]()
        for origin in origins:
            leaf, checks = origin.leaf, leaf_checks[origin.leaf]
            picks = tuple((field, pick.number, id(pick.labels), pick.constant) for field, pick in origin.picks.items())
            if (key := (leaf.description.row_type, checks.tobytes(), picks)) not in known:
                known[key] = self._layout(leaf, checks, self._copies(origin))
            yield known[key]

    def _checks_by_leaf(self, origins: list[Origin]) -> dict[Storage, Array]:
        """A leaf may serve several lanes, but has one bit to say that a sample is verified. So each checks for all."""
        found = {leaf: np.zeros(len(leaf.description.fields), np.uint8) for leaf, _ in origins}
        for leaf, picks in origins:
            for field, pick in picks.items():
                if pick.number is not None:
                    found[leaf][pick.number] = self._checks[field]
        return found

    def _copies(self, origin: Origin) -> list[tuple[int, ...]]:
        composed, stored = self._storage.description, origin.leaf.description
        copies: list[tuple[int, ...]] = []
        for field, pick in origin.picks.items():
            size = align(composed.fields[field].record_type.itemsize, RECORD_ALIGNMENT)
            if self._checks[field] and size:
                source, size = (0, 0) if pick.number is None else (stored.record_offset(pick.number), size)
                labels = np.zeros(0, np.int64) if pick.labels is None else np.ascontiguousarray(pick.labels, np.int64)
                copies.append(
                    (source, composed.record_offset(field), size, pick.constant, self._keep(labels), len(labels))
                )
        return copies

    def _layout(self, leaf: Storage, checks: Array, copies: list[tuple[int, ...]]) -> tuple[int, ...]:
        row_size = leaf.description.row_type.itemsize
        return row_size, self._keep(_verified(checks)), len(checks), self._keep(np.array(copies, COPY)), len(copies)

    def _keep(self, array: Array) -> int:
        self._kept.append(array)
        return array_address(array)


def _verified(checks: Array) -> Array:
    return np.where(checks == IN_RANGES, 0, checks).astype(np.uint8)


def storage_states(resident: Resident) -> Array:
    """Zeroed storage states for all entries of a batch."""
    return zeros_keeping_gil((len(resident.segment_of), STATE_COLUMNS), np.dtype(np.int64))
