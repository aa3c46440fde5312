"""`ComposedStorage`: a dataset whose samples lie in other storages, and `SubsetStorage`, the simplest one."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..common.errors import CorruptDatasetError, UsageError
from ..common.memory import Array
from ..description import Description
from ..layout import KEY_FIELD, ROW_PREFIX, record_name
from ..read.selection import stores_values
from ..read.storage import BatchT, Claim, Resident, Storage
from ..sample import StoredSample, renumbered_error
from ..shard_sets import split_folder
from .lanes import Chosen, Lane, Origin, Pick, all_frames, groups_of, leaf_lane, relabel
from .reading import LaneReader
from .source import ComposedSource, DatasetSource, ReadOptions, source_repr

# Records are gathered for this many samples at a time.
_SLICE_LENGTH = 1 << 18


def lanes_of(storage: Storage) -> Sequence[Lane]:
    return storage.lanes if isinstance(storage, ComposedStorage) else [leaf_lane(storage)]


def all_within(storage: Storage) -> Iterator[Storage]:
    """A dataset, its parts, their parts, and so on."""
    yield storage
    for part in storage.parts:
        yield from all_within(part)


def portable_name(storage: Storage) -> str:
    """A dataset's name without folders, for files and saved states, which must be the same wherever the files lie."""
    if not storage.parts:
        return split_folder(storage.name)[1]
    name = storage.name
    for part in sorted(storage.parts, key=lambda part: len(part.name), reverse=True):
        if part.name in name:
            name = name.replace(part.name, portable_name(part))
    return name


def has_windows(storage: Storage) -> bool:
    """Whether some samples stand for only a stretch of their video's frames."""
    return any(lane.windows_of for lane in lanes_of(storage))


def windows_of(storage: Storage, field_number: int, indices: Array) -> Array:
    """For each sample, the first frame that it stands for and the one after the last, which may lie past the end."""
    if isinstance(storage, ComposedStorage):
        return storage._lane_with[field_number].windows(indices)
    return all_frames(len(indices))


def composed_digest(*terms: Any) -> str:
    """The digest of a composed dataset, from all that decides its samples: plain values, and arrays."""
    digest = hashlib.sha256()
    for term in terms:
        digest.update(np.ascontiguousarray(term).data if isinstance(term, np.ndarray) else f"<{term!r}>".encode())
    return digest.hexdigest()


class Blend(NamedTuple):
    """A mixture's sources, and a digest of all that decides which of their samples each index stands for."""

    sources: Sequence[Storage]
    listing: str


class ComposedStorage(Storage):
    """A dataset that is made of `parts`. Its `lanes` say where each field of each sample is stored.

    Field numbers and indices are those of its own description, in what it is asked and in the errors that it raises.
    """

    #: Only a mixture has one.
    blend: Blend | None = None

    def __init__(self, name: str, description: Description, parts: Sequence[Storage], lanes: Sequence[Lane]) -> None:
        super().__init__(name, description, [])
        self.parts, self.lanes = tuple(parts), lanes
        self.size = self.selected_size = sum(part.size for part in parts)
        self.left_out = {name: why for part in parts for name, why in part.left_out.items()}
        self._lane_with = {field: lane for lane in lanes for field in lane.fields}
        self._reader: LaneReader | None = None

    @property
    def reader(self) -> LaneReader:
        """Reads the lanes of the selected fields, or all if none were selected."""
        reader = self._reader or LaneReader(self.lanes, self.description.row_type.itemsize)
        self._reader = None if self.is_closed else reader
        self.check_open()
        return reader

    @property
    def longest_window(self) -> int | None:
        return self.reader.longest_window

    def lane_number(self, field_number: int) -> int:
        return self.reader.lanes.index(self._lane_with[field_number])

    def leave_in_file(self, fields: Collection[int]) -> None:
        """A stored field that also serves as one that is not among these must be read whole."""
        chosen: dict[Storage, set[int]] = {}
        others: dict[Storage, set[int]] = {}
        for origin in (origin for lane in self.lanes for origin in lane.origins):
            chosen.setdefault(origin.leaf, set()).update(_stored_numbers(origin, fields))
            others.setdefault(origin.leaf, set()).update(_stored_numbers(origin, origin.picks.keys() - set(fields)))
        for leaf, numbers in chosen.items():
            leaf.leave_in_file(numbers - others[leaf])

    def select(self, fields: Collection[int]) -> None:
        """A leaf with none of these fields is not read at all."""
        lanes = self._lanes_for(fields) or self.lanes[:1]
        wanted: dict[Storage, set[int]] = {}
        for origin in (origin for lane in lanes for origin in lane.origins):
            wanted.setdefault(origin.leaf, set()).update(_stored_numbers(origin, fields))
        compares_keys = sum(map(has_keys, lanes)) > 1
        for leaf, numbers in wanted.items():
            # Keys lie among a sample's values, so they are cheap to read unless large values are skipped.
            skips = any(stores_values(entry) for n, entry in enumerate(leaf.description.fields) if n not in numbers)
            leaf.select(numbers | {KEY_FIELD} if compares_keys and leaf.description.has_keys and not skips else numbers)
        self._reader = LaneReader(lanes, self.description.row_type.itemsize)

    def share_cache(self, ranks: int) -> None:
        for part in self.parts:
            part.share_cache(ranks)

    def close(self) -> None:
        super().close()
        self._reader = None
        self._close_parts()

    def acquire(self, indices: Array) -> Resident:
        return self.reader.acquire(indices)

    def expect(self, wanted: Array, own_share: bool) -> None:
        self.reader.expect(wanted, own_share)

    def read_ahead(self, batches: Iterator[BatchT], own_share: bool = False) -> Iterator[tuple[BatchT, Claim]]:
        if self.longest_window is None:
            return super().read_ahead(batches)
        return self.reader.read_ahead(batches, own_share)

    def sample(self, index: int) -> StoredSample:
        """The stored sample that holds the first field. Fields of other lanes are not in it."""
        return self.sample_with(index, 0)

    def sample_with(self, index: int, field_number: int) -> StoredSample:
        return self._from_leaf(self._lane_with[field_number], index, lambda origin, own: origin.leaf.sample(own))

    def verified_sample(self, index: int, fields: Collection[int]) -> StoredSample:
        """The fields must be of one lane. For no fields, it is a sample that has the key, if any has."""

        def read(origin: Origin, own: int) -> StoredSample:
            return origin.leaf.verified_sample(own, _stored_numbers(origin, fields))

        lanes = self._lanes_for(fields) or [lane for lane in self.lanes if _is_keyed(lane, index)] or self.lanes
        return self._from_leaf(lanes[0], index, read)

    def checked_samples(self, index: int, fields: Collection[int]) -> dict[int, StoredSample]:
        lanes = self._lanes_for(fields) or self.lanes[:1]
        samples = [self._from_leaf(lane, index, lambda origin, own: origin.leaf.sample(own)) for lane in lanes]
        for sample in samples:
            sample.verify(fields)
        keyed = [sample for lane, sample in zip(lanes, samples, strict=True) if _is_keyed(lane, index)]
        for first, second in itertools.combinations(keyed, 2):
            if None not in (keys := (first.key(), second.key())) and keys[0] != keys[1]:
                raise different_keys_error(index, (first.path, second.path), keys)
        return {n: sample for lane, sample in zip(lanes, samples, strict=True) for n in lane.fields if n in fields}

    def read_keys(self, indices: Array) -> list[str | None]:
        keys = np.full(len(indices), None, object)
        for lane in filter(has_keys, self.lanes):
            waiting = np.flatnonzero(keys == None)  # noqa: E711 - it compares each element.
            places = lane.places(indices[waiting])
            for number, own in groups_of(np.searchsorted(lane.bounds[1:-1], places, "right")).items():
                keys[waiting[own]] = lane.origins[number].leaf.read_keys(places[own] - lane.bounds[number])
        return list(keys)

    def record_slices(self, field_number: int) -> Iterator[tuple[Array, Array]]:
        self.check_open()
        lane = self._lane_with[field_number]
        if lane.route is None:
            yield from (each for leaf, picks in lane.origins for each in _picked_slices(leaf, picks[field_number]))
            return
        record_type, reader = self.description.fields[field_number].record_type, _RecordReader()
        for start in range(0, len(self), _SLICE_LENGTH):
            places = lane.route(np.arange(start, min(start + _SLICE_LENGTH, len(self))))
            records, intact = np.empty(len(places), record_type), np.empty(len(places), bool)
            for number, own in groups_of(np.searchsorted(lane.bounds[1:-1], places, "right")).items():
                leaf, picks = lane.origins[number]
                records[own], intact[own] = reader.read(leaf, picks[field_number], places[own] - lane.bounds[number])
            yield records, intact

    def path_of(self, index: int, field_number: int | None = None) -> str:
        origin, own = self._lane_with[field_number or 0].find(index)
        return origin.leaf.path_of(own)

    def row_error(self, index: int, field_number: int) -> CorruptDatasetError:
        origin, own = self._lane_with[field_number].find(index)
        return renumbered_error(origin.leaf.row_error(own, origin.picks[field_number].number or 0), index)

    def _close_parts(self) -> None:
        for part in self.parts:
            part.close()

    def _lanes_for(self, fields: Collection[int]) -> list[Lane]:
        return [lane for lane in self.lanes if any(field in fields for field in lane.fields)]

    def _from_leaf(self, lane: Lane, index: int, read: Callable[[Origin, int], StoredSample]) -> StoredSample:
        """Read a leaf's sample, and give it this dataset's index, row type and field numbers."""
        self.check_open()
        origin, own = lane.find(index)
        try:
            stored = read(origin, own)
        except CorruptDatasetError as error:
            raise renumbered_error(error, index) from error.__cause__
        row = np.zeros(1, self.description.row_type)
        row.view(np.uint8)[: ROW_PREFIX.itemsize] = stored.row.view(np.uint8)[: ROW_PREFIX.itemsize]
        for field, pick in origin.picks.items():
            records = np.array([pick.constant]) if pick.number is None else stored.row[record_name(pick.number)]
            row[record_name(field)] = relabel(records, pick.labels)
        numbers = {pick.number: field for field, pick in origin.picks.items() if pick.number is not None}
        return StoredSample(self.description, stored.path, index, row, stored.data, numbers, own)


def has_keys(lane: Lane) -> bool:
    return any(origin.leaf.description.has_keys for origin in lane.origins)


def different_keys_error(index: int, names: Sequence[str], keys: Sequence[str | None]) -> UsageError:
    return UsageError(
        f"sample {index} has the key {keys[0]!r} in {names[0]} but {keys[1]!r} in {names[1]}, so they cannot be joined "
        'by position. If they hold the same samples in different orders, pass on="key" to Join'
    )


def _is_keyed(lane: Lane, index: int) -> bool:
    return lane.find(index)[0].leaf.description.has_keys


def _stored_numbers(origin: Origin, fields: Collection[int]) -> set[int]:
    """The leaf's own numbers for those of `fields` that it holds."""
    return {pick.number for field, pick in origin.picks.items() if field in fields and pick.number is not None}


def _picked_slices(leaf: Storage, pick: Pick) -> Iterator[tuple[Array, Array]]:
    if pick.number is None:
        for start in range(0, len(leaf), _SLICE_LENGTH):
            count = min(_SLICE_LENGTH, len(leaf) - start)
            yield np.full(count, pick.constant, np.int64), np.ones(count, bool)
    else:
        yield from ((relabel(records, pick.labels), intact) for records, intact in leaf.record_slices(pick.number))


class _RecordReader:
    """Reads records in any order. It reads a leaf's whole index, but only once for all subsets of the same files."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str, int], tuple[Array, Array]] = {}

    def read(self, leaf: Storage, pick: Pick, indices: Array) -> tuple[Array | int, Array | bool]:
        """The records, and whether the row of each passes its checksum."""
        if pick.number is None:
            return pick.constant, True
        if (key := (leaf.name, leaf.description.digest, pick.number)) not in self._known:
            records = np.empty(len(leaf), leaf.description.fields[pick.number].record_type)
            intact, done = np.empty(len(leaf), bool), 0
            for own_records, own_intact in leaf.record_slices(pick.number):
                own = slice(done, done + len(own_records))
                records[own], intact[own], done = own_records, own_intact, own.stop
            self._known[key] = records, intact
        records, intact = self._known[key]
        return relabel(records[indices], pick.labels), intact[indices]


class SubsetStorage(ComposedStorage):
    """The samples of `part` that `indices` lists, in that order. Closing it closes `part` only if it `owns_part`."""

    def __init__(self, part: Storage, indices: Chosen, owns_part: bool = True) -> None:
        whole, share = part.description, len(indices) / max(len(part), 1)
        fields = tuple(replace(entry, total_size=int(entry.total_size * share)) for entry in whole.fields)
        digest = subset_digest(whole.digest, indices)
        description = replace(whole, fields=fields, num_samples=len(indices), digest=digest)
        lanes = [lane.taking(indices) for lane in lanes_of(part)]
        super().__init__(f"a subset of {part.name}", description, [part], lanes)
        self.indices, self._owns_part = indices, owns_part

    def _close_parts(self) -> None:
        if self._owns_part:
            super()._close_parts()


def subset_digest(digest: str, indices: Chosen) -> str:
    return composed_digest("subset", digest, indices)


class Subset(ComposedSource):
    """The recipe of a `Dataset`: its source, and the indices that it keeps of that, or None for all.

    The indices were chosen by looking at the files, so `digest` says which files those must still be.
    """

    def __init__(
        self,
        part: DatasetSource,
        indices: Array | range | None,
        digest: str,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__([part])
        self._indices, self._digest, self._storage_options = indices, digest, storage_options

    def __repr__(self) -> str:
        return f"Dataset({source_repr(self._parts[0])})" + (
            "" if self._indices is None else f"[{len(self._indices)} samples]"
        )

    def _compose(self, parts: list[Storage], options: ReadOptions) -> Storage:
        (part,) = parts
        if part.description.digest != self._digest:
            raise UsageError(f"{part.name} was replaced after a Dataset was made of it. Open it again")
        return part if self._indices is None else SubsetStorage(part, self._indices)
