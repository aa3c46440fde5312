"""Running a user's torch `Sampler` or `batch_sampler` so that every rank, and a resumed run, gets the same."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import random
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ..dataset_format.errors import UsageError
from ..dataset_format.indices import checked_indices
from ..dataset_format.layout import Array
from ..pipeline.draws import derive_key
from .orders import fingerprint

#: The global generators are seeded anew for each so many items, so saved states depend on it.
ITEMS_AT_ONCE = 1024


class UserSampler:
    """Its *items* are indices or, if `is_batched`, arrays of them."""

    def __init__(self, sampler: Any, is_batched: bool, num_samples: int) -> None:
        self._sampler, self.is_batched, self._num_samples = sampler, is_batched, num_samples
        self._argument = "batch_sampler" if is_batched else "sampler"
        if not (isinstance(sampler, Iterable) or hasattr(sampler, "__getitem__")):
            raise UsageError(f"{self._argument} must be iterable, like a torch Sampler; got {sampler!r}")
        self._parts = _parts(sampler)
        self._epochs_seen, self._is_spent = [0] * len(self._parts), False
        #: The part that splits the data among ranks by itself, if one does.
        self.sharder = next((part for part in self._parts if _replicas(part) > 1), None)
        self.name = f"{self._argument} {type(sampler).__name__}"
        if self.sharder is not None:
            self.name += f" on {_replicas(self.sharder)} ranks"

    def __len__(self) -> int:
        return len(self._sampler)

    def length(self) -> float:
        """Infinite if it has none."""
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
        """A sharder may give one sample to several ranks on purpose, as in repeated augmentation."""
        if self.sharder is None or type(self.sharder) is DistributedSampler:
            return occurrences
        distinct: Array = occurrences * _replicas(self.sharder) + getattr(self.sharder, "rank", 0)
        return distinct

    def _set_epoch(self, epoch: int) -> None:
        for number, part in enumerate(self._parts):
            seen = self._epochs_seen[number]
            if hasattr(part, "set_epoch") and getattr(part, "epoch", seen) == seen:  # Or else the caller has set it.
                part.set_epoch(epoch)
            self._epochs_seen[number] = getattr(part, "epoch", seen)

    def _items(self, key: int) -> Iterator[Any]:
        iterator = None
        for number in itertools.count():
            with _seeded(derive_key(key, number)):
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
    """Python's own iterators cannot start again. A user's class with `__next__` may, in its `__iter__`."""
    return isinstance(sampler, Iterator) and not inspect.isfunction(type(sampler).__iter__)


def _replicas(sampler: Any) -> int:
    """The ranks that a sampler splits its data among, by the names that torch, Accelerate and others use."""
    counts = (getattr(sampler, name, None) for name in ("num_replicas", "world_size", "num_processes"))
    return next((count for count in counts if isinstance(count, int)), 1)


@contextlib.contextmanager
def _seeded(key: int) -> Iterator[None]:
    """Torch's samplers draw from the global generator, which differs between ranks and after a restart."""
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
