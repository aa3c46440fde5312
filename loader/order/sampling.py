"""The orders beyond a plain shuffle: weighted, class-balanced, repeated, bucketed by length, and quasi-random."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.read.blocks import interleaving
from ...pipeline.jit.draws import derive_key
from .orders import Arrangement, Draw, Order, Population, fingerprint, permute


class Sampling(ABC):
    """The settings of an order, which a user gives to `Loader` as its `order` in place of an `OrderOption`."""

    @abstractmethod
    def _order(self, population: Population, step_size: int) -> Order:
        """Make the order itself. `step_size` is the number of samples that all ranks together take in one step."""


@dataclass(frozen=True, eq=False)
class WeightedOrder(Sampling):
    """Draws samples in proportion to their weights, with repeats, in random order.

    The draws are stratified: each sample comes within two of its expected number of times.

    Args:
        weights: A number for each sample of the dataset, even if `indices` uses only some.
        num_samples: The length of an epoch. By default, the number of samples in use.
    """

    weights: Any
    _: KW_ONLY
    num_samples: int | None = None

    def __repr__(self) -> str:
        weights = f"<{len(self.weights):,} weights>" if isinstance(self.weights, Sized) else repr(self.weights)
        return f"{type(self).__name__}({weights}, num_samples={self.num_samples})"

    def _order(self, population: Population, step_size: int) -> Order:
        try:
            weights = np.asarray(self.weights, np.float64)
        except (TypeError, ValueError) as error:
            raise UsageError(f"weights must be a list of numbers on the CPU: {error}") from None
        storage = population.storage
        if weights.shape != (len(storage),):
            raise UsageError(
                f"{storage.name} has {len(storage)} samples, each of which needs a weight; got shape {weights.shape}"
            )
        for index in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))):
            raise UsageError(f"weights must be finite and at least 0, but that of sample {index} is {weights[index]}")
        return _Weighted(population, population.select(weights), self.num_samples)


@dataclass(frozen=True)
class ClassBalancedOrder(Sampling):
    """A `WeightedOrder` in which every class is equally likely.

    Args:
        field: The integer field that holds the class.
        num_samples: The length of an epoch. By default, the number of samples in use.
    """

    field: str = "label"
    _: KW_ONLY
    num_samples: int | None = None

    def _order(self, population: Population, step_size: int) -> Order:
        labels = _integers(population, self.field, (), "ClassBalancedOrder needs an IntField")
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return _Weighted(population, 1 / counts[classes], self.num_samples)


@dataclass(frozen=True)
class RepeatedOrder(Sampling):
    """Repeated augmentation: a shuffle in which each sample comes several times in a row, augmented afresh.

    The copies fall in the same step, on different ranks if there are enough.

    Args:
        repeats: The copies of each sample.
        num_samples: The length of an epoch, copies included. By default, the number of samples in use, so
            that an epoch sees one in `repeats` of them.
    """

    repeats: int = 3
    _: KW_ONLY
    num_samples: int | None = None

    def _order(self, population: Population, step_size: int) -> Order:
        return _Repeated(population, whole_number("repeats", self.repeats, 1), self.num_samples)


@dataclass(frozen=True)
class BucketedOrder(Sampling):
    """A shuffle whose batches hold samples of similar length, so that little of a batch is padding.

    Args:
        field: A field of variable length, or an integer field that holds the lengths.
        pool: The number of steps whose samples are sorted together. More pads less, and mixes less.
    """

    field: str
    _: KW_ONLY
    pool: int = 100

    def _order(self, population: Population, step_size: int) -> Order:
        pool = whole_number("pool", self.pool, 1)
        return _Bucketed(population, self.field, self._lengths(population), step_size, pool)

    def _lengths(self, population: Population) -> Array:
        rule = "BucketedOrder needs a field of variable length, or an IntField of lengths"
        return _integers(population, self.field, ("length", "size"), rule)


def _integers(population: Population, field: str, members: tuple[str, ...], rule: str) -> Array:
    """An integer for each sample in use, read from the index. `rule` is the message if the field has none.

    It is the field's record itself or, if the record is a structure, the first of `members` that it has.
    """
    storage = population.storage
    records = storage.read_records(storage.description.field_number(field))
    values = next((records[name] for name in members if name in (records.dtype.names or ())), records)
    if values.dtype.kind not in "iu" or values.ndim != 1:
        raise UsageError(f"{storage.name}, field {field!r}: {rule}")
    return population.select(values).astype(np.int64)


def _epoch_length(num_samples: int | None, population: Population, most: int | None = None) -> int:
    if num_samples is None or not len(population):
        return len(population)
    return whole_number("num_samples", num_samples, 1, most)


class _Weighted(Order):
    def __init__(self, population: Population, weights: Array, num_samples: int | None) -> None:
        super().__init__(population, _epoch_length(num_samples, population))
        if len(weights) and not weights.any():
            raise UsageError("the weights of all samples in use are 0, so nothing can be drawn")
        self._bounds = np.cumsum(weights / weights.max(initial=0))
        self.name = f"{self.length} weighted draws ({fingerprint(weights)})"

    def arrange(self, key: int) -> Arrangement:
        def arrangement(positions: Array) -> Draw:
            within = permute(positions, 1 << 53, derive_key(key, "within")) / (1 << 53)
            total = self._bounds[-1]
            points = (permute(positions, self.length, key) + within) * (total / self.length)
            members = np.searchsorted(self._bounds, np.minimum(points, np.nextafter(total, 0)), "right")
            # Counting a sample's earlier draws would mean computing the whole epoch. Its position in the
            # epoch also differs for each draw, so that serves as the occurrence.
            return Draw(self.population.draw(members).indices, positions)

        return arrangement


class _Repeated(Order):
    def __init__(self, population: Population, repeats: int, num_samples: int | None) -> None:
        super().__init__(population, _epoch_length(num_samples, population, repeats * len(population)))
        self._repeats, self.name = repeats, f"{self.length} draws in repeats of {repeats}"

    def arrange(self, key: int) -> Arrangement:
        def arrangement(positions: Array) -> Draw:
            original, copy = np.divmod(positions, self._repeats)
            draw = self.population.draw(permute(original, len(self.population), key))
            return Draw(draw.indices, draw.occurrences * self._repeats + copy)

        return arrangement


class _Bucketed(Order):
    def __init__(self, population: Population, field: str, lengths: Array, step_size: int, pool: int) -> None:
        super().__init__(population)
        self._lengths, self._step_size, self._pool = lengths, step_size, pool
        self.name = f"bucketed by {field!r} in pools of {pool} steps of {step_size} samples"

    def arrange(self, key: int) -> Arrangement:
        members, steps = permute(np.arange(self.length), self.length, key), self.length // self._step_size
        # A short last step stays unsorted, or `drop_last` would always drop long samples.
        whole = members[: steps * self._step_size]
        pools = np.arange(len(whole)) // (self._pool * self._step_size)
        by_length = whole[np.lexsort((self._lengths[whole], pools))].reshape(steps, self._step_size)
        whole[:] = by_length[permute(np.arange(steps), steps, derive_key(key, "steps"))].reshape(-1)
        return lambda positions: self.population.draw(members[positions])


class QuasiRandomOrder(Order):
    """A shuffle that needs only a few blocks of the file at a time.

    The file is cut into runs of consecutive samples, and the runs are shuffled. That sequence is cut into
    one long piece for each *stream*, and the order takes a sample from each stream in turn. So neighbours
    in the order come from unrelated places in the file, as in a true shuffle. A rank takes every
    `world_size`-th position, so if `world_size` divides the number of streams, no other rank reads its streams.
    """

    keeps_to_blocks = True

    def __init__(self, population: Population) -> None:
        super().__init__(population)
        self._streams, self._run_length = interleaving(population.storage.description)
        self.name = f"quasi-random in {self._streams} streams and runs of {self._run_length}"

    def arrange(self, key: int) -> Arrangement:
        starts, subset = self._stream_starts(key), self.population.indices
        # Sorting a subset by where the whole dataset's shuffle puts each sample keeps those of one block together.
        members = None if subset is None else np.argsort(self._shuffle_runs(subset, key), kind="stable")

        def arrangement(positions: Array) -> Draw:
            turn, stream = np.divmod(positions, self._streams)
            places = (starts[stream] + turn) % self.length
            return self.population.draw(self._shuffle_runs(places, key) if members is None else members[places])

        return arrangement

    def _stream_starts(self, key: int) -> Array:
        """Where each stream's piece starts in the sequence of shuffled runs."""
        turns, longer = divmod(self.length, self._streams)
        # In a small subset, neighbouring pieces share a run, so they must not go to neighbouring streams.
        owners = permute(np.arange(self._streams), self._streams, derive_key(key, "pieces"))
        lengths, starts = turns + (owners < longer), np.empty(self._streams, np.int64)
        # The file's last run is short and is not shuffled. This rotation makes it come at another time in each epoch.
        starts[owners] = np.cumsum(lengths) - lengths + derive_key(key, "rotation") % max(self.length, 1)
        return starts

    def _shuffle_runs(self, places: Array, key: int) -> Array:
        """A permutation of the dataset that moves whole runs, and starts each at a random sample."""
        whole_runs, shuffled = len(self.population.storage) // self._run_length, places.copy()
        is_moved = places < whole_runs * self._run_length
        run, offset = np.divmod(places[is_moved], self._run_length)
        offset = (offset + permute(run, 1 << 60, derive_key(key, "offsets"))) % self._run_length
        shuffled[is_moved] = permute(run, whole_runs, key) * self._run_length + offset
        return shuffled
