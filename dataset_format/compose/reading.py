"""Bringing a composed dataset's batches into memory, by asking each leaf for its share of them.

A batch has an *entry* for each lane and sample: first all those of the first lane, then those of the second.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..common.errors import CorruptDatasetError
from ..common.memory import Array
from ..read.mapped import MappedStorage, segment_table
from ..read.storage import SEGMENT, BatchT, Claim, Resident, Routes, Storage
from ..sample import renumbered_error
from .lanes import Lane, Origin, bounds_of, groups_of

# Each leaf's share of each batch is a few Python objects, and a mixture of many leaves has nearly one for each sample.
_MOST_WINDOW_SHARES = 1 << 16
_SEGMENT_WORDS = SEGMENT.itemsize // 8


class _Share(NamedTuple):
    """What a batch needs from one leaf."""

    indices: Array  # In the leaf.
    entries: Array


class _Traced(NamedTuple):
    """A batch, with the origin of each entry and its index there."""

    batch: Any
    indices: Array
    places: Array
    origin_of: Array
    stored_indices: Array
    #: For the leaves that are not mapped.
    shares: dict[Storage, _Share]


class LaneReader:
    """Reads some lanes. The segments of all mapped leaves are in one table, so a batch visits none of them."""

    def __init__(self, lanes: Sequence[Lane], row_size: int) -> None:
        self.lanes, self._row_size = lanes, row_size
        self.origins = [origin for lane in lanes for origin in lane.origins]
        # Places count on from each lane to the next, so that one search serves all lanes.
        self._bounds = bounds_of([len(origin.leaf) for origin in self.origins])
        self._lane_starts = bounds_of([int(lane.bounds[-1]) for lane in lanes]).tolist()
        unmapped = (origin.leaf for origin in self.origins if not isinstance(origin.leaf, MappedStorage))
        self._streamed = list(dict.fromkeys(unmapped))
        numbers = {leaf: number for number, leaf in enumerate(self._streamed)}
        self._streamed_number = np.array([numbers.get(origin.leaf, -1) for origin in self.origins])
        self._segments, counts, self._mappings = _segments_by_origin(self.origins)
        self._segment_places = self._segments["first_index"] + np.repeat(self._bounds[:-1], counts)
        self._has_begun = False

    @property
    def longest_window(self) -> int | None:
        lengths = [length for leaf in self._streamed if (length := leaf.longest_window) is not None]
        return max(min(lengths) // len(self.lanes), 1) if lengths else None

    def acquire(self, indices: Array) -> Resident:
        traced = self._trace(None, indices)
        return self._gather(traced, {leaf: partial(leaf.acquire, own.indices) for leaf, own in traced.shares.items()})

    def expect(self, wanted: Array, own_share: bool) -> None:
        self._has_begun = True
        for leaf, share in self._trace(None, wanted).shares.items():
            leaf.expect(share.indices, own_share)

    def read_ahead(self, batches: Iterator[BatchT], own_share: bool) -> Iterator[tuple[BatchT, Claim]]:
        """Plan a window of batches at a time, and the next one as soon as it begins.

        A leaf is given one window's shares and no more. Left to fill its own windows, a leaf that is seldom drawn
        would look through the whole epoch.
        """
        traced: Iterator[_Traced] = (self._trace(batch, batch.indices) for batch in batches)
        if not self._has_begun and (first := self._draw_window(traced)):
            self.expect(np.concatenate([each.indices for each in first]), own_share)
            traced = itertools.chain(first, traced)
            del first
        current = self._plan(self._draw_window(traced), own_share)
        while current:
            yield current.popleft()
            following = self._plan(self._draw_window(traced), own_share)
            while current:
                yield current.popleft()
            current = following

    def _trace(self, batch: Any, indices: Array) -> _Traced:
        starts = zip(self.lanes, self._lane_starts, strict=False)
        places = np.concatenate([lane.places(indices) + start for lane, start in starts])
        origin_of = np.searchsorted(self._bounds[1:-1], places, "right").astype(np.int64, copy=False)
        stored = places - self._bounds[origin_of]
        groups = groups_of(self._streamed_number[origin_of]) if self._streamed else {}
        shares = {self._streamed[number]: _Share(stored[own], own) for number, own in groups.items() if number >= 0}
        return _Traced(batch, indices, places, origin_of, stored, shares)

    def _draw_window(self, batches: Iterable[_Traced]) -> list[_Traced]:
        """Take batches until, with another like the last, the leaves would together hold more than any one may."""
        room = {leaf: length for leaf in self._streamed if (length := leaf.longest_window) is not None}
        drawn, filled, shares = [], 0.0, 0
        for traced in batches:
            drawn.append(traced)
            added = sum(len(share.indices) / room[leaf] for leaf, share in traced.shares.items() if leaf in room)
            filled, shares = filled + added, shares + 1 + len(traced.shares)
            if not room or filled + added > 1 or shares >= _MOST_WINDOW_SHARES:
                break
        return drawn

    def _plan(self, window: list[_Traced], own_share: bool) -> deque[tuple[Any, Claim]]:
        shares: dict[Storage, list[_Share]] = {}
        for traced in window:
            for leaf, share in traced.shares.items():
                shares.setdefault(leaf, []).append(share)
        # Each leaf's claims are drawn to their end, since a leaf takes an unfinished pass for an abandoned epoch.
        claims = {leaf: deque(leaf.read_ahead(iter(own), own_share)) for leaf, own in shares.items()}
        return deque(
            (traced.batch, partial(self._gather, traced, {leaf: claims[leaf].popleft()[1] for leaf in traced.shares}))
            for traced in window
        )

    def _gather(self, traced: _Traced, claims: dict[Storage, Claim]) -> Resident:
        segments, owners = self._segments, [self._mappings]
        segment_of = np.searchsorted(self._segment_places[1:], traced.places, "right").astype(np.int64, copy=False)
        if claims:
            words = _words_of(segments)[segment_of]
            for leaf, claim in claims.items():
                resident = _claimed(claim, traced.shares[leaf], traced.indices)
                words[traced.shares[leaf].entries] = _words_of(resident.segments)[resident.segment_of]
                owners.append([resident.owner])
            segments, segment_of = words.reshape(-1).view(SEGMENT), np.arange(len(words), dtype=np.int64)
        # This avoids `np.zeros`, which releases the GIL.
        rows = np.frombuffer(bytearray(len(traced.indices) * self._row_size), np.uint8)
        return Resident(segments, segment_of, owners, Routes(traced.origin_of, traced.stored_indices, rows))


def _segments_by_origin(origins: Sequence[Origin]) -> tuple[Array, list[int], object]:
    """The segments of one origin after another, how many each has, and what keeps their addresses valid.

    A leaf that is not mapped gets one blank segment, which each batch replaces.
    """
    mapped = list(dict.fromkeys(leaf for leaf, _ in origins if isinstance(leaf, MappedStorage)))
    mappings = [leaf.mappings() for leaf in mapped]
    table, flags = segment_table(mapped)
    bounds = itertools.pairwise(bounds_of([len(leaf.shards) for leaf in mapped]).tolist())
    places: dict[Storage, range] = {leaf: range(*own) for leaf, own in zip(mapped, bounds, strict=True)}
    taken = [places.get(leaf, [len(table)]) for leaf, _ in origins]
    segments = np.append(table, np.zeros(1, SEGMENT))[[place for own in taken for place in own]]
    return segments, list(map(len, taken)), (mappings, flags)


def _claimed(claim: Claim, share: _Share, indices: Array) -> Resident:
    """Call a leaf's claim. An error that names one of the leaf's samples is made to name the dataset's."""
    try:
        return claim()
    except CorruptDatasetError as error:
        for entry in share.entries[share.indices == error.sample][:1]:
            raise renumbered_error(error, int(indices[entry % len(indices)])) from error.__cause__
        raise CorruptDatasetError(error.cause, error.path, None, error.field) from error.__cause__


def _words_of(segments: Array) -> Array:
    """NumPy copies rows of integers much faster than records."""
    return segments.view(np.int64).reshape(-1, _SEGMENT_WORDS)
