"""Epochs from a torch `Sampler` or `batch_sampler`. Every rank runs it, and takes its share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..dataset_format.errors import UsageError
from ..dataset_format.layout import Array
from .orders import Draw, count_occurrences, fingerprint
from .schedule import FINISHED, LAP_BITS, Cut, Route, route_through
from .user_sampler import ITEMS_AT_ONCE, UserSampler

# A sampler that claims to be longer is, as a rule, endless. It is read in legs, like one without a length.
_LONGEST_LISTED = 1 << 27


class SamplerSchedule:
    """Positions count what the sampler yields: indices, or whole batches if `is_batched`."""

    keeps_to_blocks = False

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

    def num_steps(self, cut: Cut) -> int:
        return self._in_items(cut).num_steps(0, len(self._sampler))

    def route(self, seed: int, epoch: int, start: int, cut: Cut) -> Route:
        items, cut = self._sampler.start(seed, epoch), self._in_items(cut)
        if self._sampler.length() <= _LONGEST_LISTED:
            return self._leg(list(items), start, cut, None)
        legs = self._legs(itertools.islice(items, start, None), start, cut)
        first = next(legs)
        batches = itertools.chain.from_iterable(leg.batches for leg in itertools.chain([first], legs))
        return first._replace(batches=batches, num_steps=None, check="")

    def _in_items(self, cut: Cut) -> Cut:
        return cut._replace(batch_size=1) if self._sampler.is_batched else cut

    def _legs(self, items: Iterator[Any], start: int, cut: Cut) -> Iterator[Route]:
        size = cut.step_size * max(ITEMS_AT_ONCE // cut.step_size, 1)
        for offset in itertools.count(start, size):
            some = list(itertools.islice(items, size))
            leg = self._leg(some, 0, cut, offset)
            shares = [
                share._replace(reached=offset + (len(some) if share.reached == FINISHED else share.reached))
                for share in leg.batches
            ]
            yield leg._replace(batches=iter(shares))
            if len(some) < size:
                return

    def _leg(self, items: list[Any], start: int, cut: Cut, offset: int | None) -> Route:
        """`items` are a whole epoch's or, given their `offset`, some of them."""
        is_batched, indices = self._sampler.is_batched, self._sampler.indices_of(items)
        sizes = np.array([len(batch) for batch in items], np.int64) if is_batched else np.ones(len(items), int)
        if offset is None:
            occurrences = count_occurrences(indices)
        else:  # Earlier legs are forgotten, but positions tell repeats apart too.
            within = np.arange(len(indices)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
            occurrences = np.repeat(offset + np.arange(len(items)), sizes) ^ within << 32
        listing = Draw(indices, self._sampler.across_ranks(occurrences))
        if is_batched:
            route = _route_through_batches(listing, sizes, start, cut)
        else:
            route = route_through(listing.at, len(indices), start, cut)
        return route._replace(check=fingerprint(indices) if self._sampler.sharder is None else "")


def _route_through_batches(listing: Draw, sizes: Array, start: int, cut: Cut) -> Route:
    bounds, positions = [0, *np.cumsum(sizes).tolist()], cut.positions(start, len(sizes))

    def batches() -> Iterator[Draw]:
        for position in positions:
            lap, number = divmod(position, len(sizes))
            draw = listing.at(slice(bounds[number], bounds[number + 1]))
            yield Draw(draw.indices.copy(), draw.occurrences + (lap << LAP_BITS))

    return Route(
        batches=cut.shares(batches(), start, len(sizes)),
        num_steps=len(positions),
        largest_batch=int(sizes.max(initial=0)),
        spare=lambda number: int(listing.indices[number % len(listing.indices)]),
    )
