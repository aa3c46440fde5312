"""Where a composed dataset's fields are stored.

A *leaf* is a storage that holds samples itself, such as a file or a set of shards. A *lane* is a group of fields that,
for every index, lie in one sample of one leaf. So a file has one lane, a join of two files has two, and a concatenation
of files has one lane with several *origins*. However deeply sources nest, they come down to a list of lanes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from ..common.memory import Array
from ..read.storage import Storage

#: A map from a dataset's indices to *places*, which count through the samples of a lane's origins, end to end.
Route: TypeAlias = Callable[[Array], Array]
#: A map from a dataset's indices to the stretch of frames that each stands for: the first, and the one after the last.
WindowsOf: TypeAlias = Callable[[Array], Array]

_ALL_FRAMES = np.array([0, 1 << 62], np.int64)


class ComputedIndices(Protocol):
    """Stands in for an array of indices that would be too large. Its `repr` identifies it in digests."""

    def __len__(self) -> int: ...

    def __getitem__(self, positions: Array, /) -> Array: ...


#: The samples that a subset takes. A slice of a dataset is kept as a range, which takes no memory.
Chosen: TypeAlias = Array | range | ComputedIndices


class Pick(NamedTuple):
    """How a field's record is taken from a leaf."""

    #: The field's number in the leaf. If it is None, the record is the integer `constant`.
    number: int | None
    #: For an integer field, the value that each stored value becomes. Values outside the table stay as they are.
    labels: Array | None = None
    constant: int = 0

    def relabelled(self, labels: Array | None) -> Pick:
        """This pick, followed by another table."""
        if labels is None:
            return self
        if self.number is None:
            return Pick(None, constant=int(relabel(np.array([self.constant]), labels)[0]))
        known = max(len(labels), 0 if self.labels is None else len(self.labels))
        return self._replace(labels=relabel(relabel(np.arange(known, dtype=np.int64), self.labels), labels))


class Origin(NamedTuple):
    """A leaf, and how each of a lane's fields is taken from it."""

    leaf: Storage
    picks: Mapping[int, Pick]


class Lane:
    """Fields that are stored together. Without a `route`, the dataset's samples are those of the origins in order."""

    def __init__(
        self, origins: Sequence[Origin], route: Route | None = None, windows_of: WindowsOf | None = None
    ) -> None:
        self.origins, self.route, self.windows_of = origins, route, windows_of
        self.fields = list(origins[0].picks)
        #: The first place of each origin, and then the number of places.
        self.bounds = bounds_of([len(origin.leaf) for origin in origins])

    def places(self, indices: Array) -> Array:
        return indices if self.route is None else self.route(indices)

    def windows(self, indices: Array) -> Array:
        return all_frames(len(indices)) if self.windows_of is None else self.windows_of(indices)

    def find(self, index: int) -> tuple[Origin, int]:
        """The origin of one sample, and the sample's index in that leaf."""
        place = int(self.places(np.array([index], np.int64))[0])
        number = int(np.searchsorted(self.bounds, place, "right")) - 1
        return self.origins[number], place - int(self.bounds[number])

    def renumbered(self, numbers: Mapping[int, int]) -> Lane:
        """The lane with only the fields that are keys of `numbers`, each under its new number."""
        kept = [field for field in self.fields if field in numbers]
        return self.with_origins([Origin(leaf, {numbers[n]: picks[n] for n in kept}) for leaf, picks in self.origins])

    def with_origins(self, origins: Sequence[Origin]) -> Lane:
        return Lane(origins, self.route, self.windows_of)

    def within(self, windows_of: WindowsOf) -> Lane:
        return Lane(self.origins, self.route, windows_of)

    def taking(self, chosen: Chosen) -> Lane:
        """The lane of a dataset whose sample `i` is this one's sample `chosen[i]`."""
        windows_of = self.windows_of and partial(_through_subset, self.windows, chosen)
        return Lane(self.origins, partial(_through_subset, self.places, chosen), windows_of)


def leaf_lane(leaf: Storage) -> Lane:
    return Lane([Origin(leaf, {number: Pick(number) for number in range(len(leaf.description.fields))})])


def end_to_end(lanes: Sequence[Lane], bounds: Array) -> Lane:
    """One lane from lanes with the same fields. The samples of `lanes[n]` get the indices from `bounds[n]` on."""
    origins = [origin for lane in lanes for origin in lane.origins]
    if all(lane.route is None for lane in lanes):
        return Lane(origins)
    first_places = bounds_of([int(lane.bounds[-1]) for lane in lanes])
    windows_of = partial(_windows_of_parts, lanes, bounds) if any(lane.windows_of for lane in lanes) else None
    return Lane(origins, partial(_through_parts, [lane.route for lane in lanes], bounds, first_places), windows_of)


def all_frames(count: int) -> Array:
    """The windows of samples that stand for their whole videos."""
    return np.broadcast_to(_ALL_FRAMES, (count, 2))


def bounds_of(lengths: Sequence[int]) -> Array:
    return np.array([0, *itertools.accumulate(lengths)], np.int64)


def groups_of(numbers: Array) -> dict[int, Array]:
    """For each number that occurs, the positions at which it does."""
    order = np.argsort(numbers, kind="stable")
    found, starts = np.unique(numbers[order], return_index=True)
    return dict(zip(found.tolist(), np.split(order, starts[1:]), strict=False))


def take(chosen: Chosen, indices: Array) -> Array:
    taken: Array = chosen.start + chosen.step * indices if isinstance(chosen, range) else chosen[indices]
    return taken


def relabel(values: Array, labels: Array | None) -> Array:
    if labels is None or not len(labels):
        return values
    return np.where((values >= 0) & (values < len(labels)), labels.take(values, mode="clip"), values)


def _through_subset(find: Callable[[Array], Array], chosen: Chosen, indices: Array) -> Array:
    return find(take(chosen, indices))


def _windows_of_parts(lanes: Sequence[Lane], bounds: Array, indices: Array) -> Array:
    windows = np.empty((len(indices), 2), np.int64)
    for part, own in groups_of(np.searchsorted(bounds[1:-1], indices, "right")).items():
        windows[own] = lanes[part].windows(indices[own] - bounds[part])
    return windows


def _through_parts(routes: Sequence[Route | None], bounds: Array, first_places: Array, indices: Array) -> Array:
    parts = np.searchsorted(bounds[1:-1], indices, "right")
    places: Array = indices - bounds[parts]
    for part, own in groups_of(parts).items():
        if (route := routes[part]) is not None:
            places[own] = route(places[own])
    places += first_places[parts]
    return places
