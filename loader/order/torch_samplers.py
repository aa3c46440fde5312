"""Epochs from a user's torch `Sampler` or `batch_sampler`.

Every rank runs the whole sampler, with the same random seeds, and takes its own share of what comes out.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import random
import threading
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ...dataset_format.common.arguments import checked_indices
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.common.threads import renew_after_fork
from ...pipeline.jit.draws import derive_key
from .orders import Draw, count_occurrences, fingerprint
from .schedule import FINISHED, LAP_BITS, RankSlice, RemainingBatches, remaining_batches

# The global generators are seeded anew after this many items. Changing the number would change users' orders.
ITEMS_AT_ONCE = 1024
# A sampler that claims to be longer than this is usually endless. It is read in chunks, like one without a length.
_LONGEST_LISTED = 1 << 27


class UserSampler:
    """Runs a user's sampler repeatably, and checks its *items*: indices or, if `is_batched`, arrays of indices."""

    def __init__(self, sampler: Any, is_batched: bool, num_samples: int) -> None:
        self._sampler, self.is_batched, self._num_samples = sampler, is_batched, num_samples
        self._argument = "batch_sampler" if is_batched else "sampler"
        if not (isinstance(sampler, Iterable) or hasattr(sampler, "__getitem__")):
            raise UsageError(f"{self._argument} must be iterable, like a torch Sampler; got {sampler!r}")
        self._parts = _parts(sampler)
        self._epochs_seen, self._is_spent = [0] * len(self._parts), False
        #: The sampler, or one that it wraps, that splits the data among ranks itself, as `DistributedSampler` does.
        self.sharder = next((part for part in self._parts if _replicas(part) > 1), None)
        self.name = f"{self._argument} {type(sampler).__name__}"
        if self.sharder is not None:
            self.name += f" on {_replicas(self.sharder)} ranks"

    def __len__(self) -> int:
        return len(self._sampler)

    def length(self) -> float:
        """The number of items in an epoch, or infinity if the sampler has no length."""
        with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
            if isinstance(self._sampler, Sized):
                return len(self._sampler)
        return float("inf")

    def own_seeds(self) -> list[int | str]:
        seeds = [seed for part in self._parts if isinstance(seed := getattr(part, "seed", None), int)]
        generators = [getattr(part, "generator", None) for part in self._parts]
        states = [fingerprint(own.get_state().numpy()) for own in generators if isinstance(own, torch.Generator)]
        return [*seeds, *states]

    def start(self, seed: int, epoch: int) -> Iterator[Any]:
        """One epoch's items."""
        if self._is_spent:
            raise UsageError(
                f"{self._argument} is an iterator, which an earlier iter(loader) has read from, so this epoch would "
                "lack samples. Give a list, or an object whose __iter__ starts afresh"
            )
        self._is_spent = _is_read_once(self._sampler)
        self._set_epoch(epoch)
        return self._items(derive_key("sampler", seed, epoch))

    def indices_of(self, items: list[Any]) -> Array:
        return np.concatenate(items) if self.is_batched and items else self._checked(items, may_be_empty=True)

    def across_ranks(self, occurrences: Array) -> Array:
        """Make `Draw.occurrences` differ between ranks, since a sampler may give several ranks the same sample."""
        if self.sharder is None or type(self.sharder) is DistributedSampler:
            return occurrences
        distinct: Array = occurrences * _replicas(self.sharder) + getattr(self.sharder, "rank", 0)
        return distinct

    def _set_epoch(self, epoch: int) -> None:
        for number, part in enumerate(self._parts):
            seen = self._epochs_seen[number]
            # If `epoch` has changed since we last looked, the user calls `set_epoch`, and their choice stands.
            if hasattr(part, "set_epoch") and getattr(part, "epoch", seen) == seen:
                part.set_epoch(epoch)
            self._epochs_seen[number] = getattr(part, "epoch", seen)

    def _items(self, key: int) -> Iterator[Any]:
        iterator = None
        for number in itertools.count():
            with _GENERATORS.seeded(derive_key(key, number)):
                iterator = iter(self._sampler) if iterator is None else iterator
                some = itertools.islice(iterator, ITEMS_AT_ONCE)
                items = [self._checked(batch) for batch in some] if self.is_batched else list(some)
            yield from items
            if len(items) < ITEMS_AT_ONCE:
                return

    def _checked(self, indices: Any, may_be_empty: bool = False) -> Array:
        try:
            checked = checked_indices(indices, self._num_samples)
        except (TypeError, ValueError) as error:
            rule = "lists of sample indices" if self.is_batched else "sample indices"
            raise UsageError(f"{self._argument} must yield {rule}: {error}") from None
        if not len(checked) and not may_be_empty:
            raise UsageError("batch_sampler yielded an empty batch")
        return checked


def _parts(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps."""
    parts: list[Any] = []
    while sampler is not None and not any(sampler is part for part in parts):
        parts.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return parts


def _is_read_once(sampler: Any) -> bool:
    """True for a generator or a built-in iterator. A user's iterator class may start afresh in its `__iter__`."""
    return isinstance(sampler, Iterator) and not inspect.isfunction(type(sampler).__iter__)


def _replicas(sampler: Any) -> int:
    """The ranks that a sampler splits its data among, by the names that torch, Accelerate and others use."""
    counts = (getattr(sampler, name, None) for name in ("num_replicas", "world_size", "num_processes"))
    return next((count for count in counts if isinstance(count, int)), 1)


class _GlobalGenerators:
    """The global generators of torch, NumPy and Python. Samplers use them, and they differ from rank to rank."""

    def __init__(self) -> None:
        self._make_lock()
        renew_after_fork(self, _GlobalGenerators._make_lock)

    @contextlib.contextmanager
    def seeded(self, key: int) -> Iterator[None]:
        """Seed them within the block. The lock keeps two threads' samplers from drawing each other's numbers."""
        with self._lock:
            states = torch.get_rng_state(), np.random.get_state(), random.getstate()
            torch.default_generator.manual_seed(key)
            np.random.seed(key >> 32)
            random.seed(key)
            try:
                yield
            finally:
                torch.set_rng_state(states[0])
                np.random.set_state(states[1])
                random.setstate(states[2])

    def _make_lock(self) -> None:
        self._lock = threading.RLock()


_GENERATORS = _GlobalGenerators()


class SamplerSchedule:
    """The schedule of a user's sampler. A position counts what it yields: indices, or batches if `is_batched`."""

    keeps_to_blocks = False
    buckets: Sequence[tuple[int, int]] = ()

    def __init__(self, sampler: Any, is_batched: bool, num_samples: int, world_size: int) -> None:
        self._sampler = UserSampler(sampler, is_batched, num_samples)
        self.name = self._sampler.name
        if self._sampler.sharder is not None and world_size > 1:
            raise UsageError(
                f"{type(self._sampler.sharder).__name__} already splits the data among ranks, so the loader would "
                "split it twice. Leave out either the sampler, or distributed=, rank= and world_size="
            )

    def terms(self) -> dict[str, Any]:
        sampler = self._sampler
        return {"order": self.name, "sampler's length": sampler.length(), "sampler's own seed": sampler.own_seeds()}

    def position_after(self, seed: int, epoch: int, steps: int, rank_slice: RankSlice) -> int:
        return steps * self._in_items(rank_slice).step_size

    def num_steps(self, rank_slice: RankSlice) -> int:
        return self._in_items(rank_slice).num_steps(0, len(self._sampler))

    def remaining(self, seed: int, epoch: int, start: int, rank_slice: RankSlice, check: str = "") -> RemainingBatches:
        items, rank_slice = self._sampler.start(seed, epoch), self._in_items(rank_slice)
        if self._sampler.length() <= _LONGEST_LISTED:
            return self._chunk(list(items), start, rank_slice, None)
        chunks = self._chunks(itertools.islice(items, start, None), start, rank_slice)
        first = next(chunks)
        batches = itertools.chain.from_iterable(chunk.batches for chunk in itertools.chain([first], chunks))
        return first._replace(batches=batches, num_steps=None, check="")

    def _in_items(self, rank_slice: RankSlice) -> RankSlice:
        return rank_slice._replace(batch_size=1) if self._sampler.is_batched else rank_slice

    def _chunks(self, items: Iterator[Any], start: int, rank_slice: RankSlice) -> Iterator[RemainingBatches]:
        size = rank_slice.step_size * max(ITEMS_AT_ONCE // rank_slice.step_size, 1)
        for offset in itertools.count(start, size):
            some = list(itertools.islice(items, size))
            chunk = self._chunk(some, 0, rank_slice, offset)
            shares = [
                share._replace(reached=offset + (len(some) if share.reached == FINISHED else share.reached))
                for share in chunk.batches
            ]
            yield chunk._replace(batches=iter(shares))
            if len(some) < size:
                return

    def _chunk(self, items: list[Any], start: int, rank_slice: RankSlice, offset: int | None) -> RemainingBatches:
        """Make this rank's batches from what the sampler yielded, leaving out the first `start` items.

        `items` is a whole epoch if `offset` is None, and otherwise the part that starts at that position in the epoch.
        """
        is_batched, indices = self._sampler.is_batched, self._sampler.indices_of(items)
        sizes = np.array([len(batch) for batch in items], np.int64) if is_batched else np.ones(len(items), int)
        if offset is None:
            occurrences = count_occurrences(indices)
        else:  # Earlier chunks are not kept, so repeats cannot be counted. Positions in the epoch serve instead.
            within = np.arange(len(indices)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
            occurrences = np.repeat(offset + np.arange(len(items)), sizes) ^ within << 32
        listing = Draw(indices, self._sampler.across_ranks(occurrences))
        if is_batched:
            remaining = _remaining_whole_batches(listing, sizes, start, rank_slice)
        else:
            remaining = remaining_batches(listing.at, len(indices), start, rank_slice)
        return remaining._replace(check=fingerprint(indices) if self._sampler.sharder is None else "")


def _remaining_whole_batches(listing: Draw, sizes: Array, start: int, rank_slice: RankSlice) -> RemainingBatches:
    bounds, positions = [0, *np.cumsum(sizes).tolist()], rank_slice.positions(start, len(sizes))

    def batches() -> Iterator[Draw]:
        for position in positions:
            lap, number = divmod(position, len(sizes))
            draw = listing.at(slice(bounds[number], bounds[number + 1]))
            yield Draw(draw.indices.copy(), draw.occurrences + (lap << LAP_BITS))

    return RemainingBatches(
        batches=rank_slice.with_positions(batches(), start, len(sizes)),
        num_steps=len(positions),
        largest_batch=int(sizes.max(initial=0)),
        spare=lambda number: int(listing.indices[number % len(listing.indices)]),
    )
