"""A mixture's sources and weights, and its *listing*: the mixture as a dataset.

The listing deals its positions to the sources by weight. Each source gives its samples as they are stored, and starts
again when it is used up. The listing is long enough to hold every sample, so any order of the mixture can be given as
positions in it. Those are the mixture's indices.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...pipeline.jit.draws import derive_key
from .turns import Turns, Weights

#: The key of the listing's turns, which the sequential order shares.
LISTING_KEY = derive_key("listing")
#: Positions stay below this, which leaves room to add them in 64 bits.
MOST_POSITIONS = 1 << 60


class Ingredient(NamedTuple):
    """A source of a mixture: any dataset that is not itself an endless mixture."""

    name: str
    length: int
    digest: str
    #: The number of consecutive samples that are worth reading together.
    block_length: int = 1
    #: For a subset, the index that each sample has in the whole dataset.
    places: Array | None = None


class SourceMixture:
    """Parts and their weights. A part is a source or another mixture, whose sources then count as this one's too."""

    def __init__(
        self, parts: Sequence[Ingredient | SourceMixture], weights: Sequence[float], least_length: int = 0
    ) -> None:
        inner = [part if isinstance(part, SourceMixture) else None for part in parts]
        groups = [part.sources if isinstance(part, SourceMixture) else [part] for part in parts]
        self.sources: list[Ingredient] = [source for group in groups for source in group]
        self.lengths = np.array([source.length for source in self.sources], np.int64)
        total = math.fsum(weights)
        self.weights: Weights = tuple(
            (weight / total, None if each is None else each.weights)
            for weight, each in zip(weights, inner, strict=True)
        )
        self.turns = Turns(self.weights)
        #: What a saved state knows each source by. Its path may change, and so may its place in the list.
        self.identities = _identities(self.sources)
        #: The listing's length. Every source that has a weight is used up within it.
        self.length = max(self._covering_length(), least_length)
        self._turns_listed = self.turns.counts_before(self.length, LISTING_KEY)
        sizes = [len(group) for group in groups]
        self._part_of, self._first_sources = np.repeat(np.arange(len(parts)), sizes), np.cumsum(sizes) - sizes
        self._inner = {number: each for number, each in enumerate(inner) if each is not None}
        self._stored_orders: dict[int, Array] | None = None

    def index_of(self, sources: Array, samples: Array, passes: Array) -> Array:
        """A position at which the listing has each sample. One that it has several times takes those in turn."""
        lengths = self.lengths[sources]
        copies = -((samples - self._turns_listed[sources]) // lengths)
        return self.turns.position_of(sources, samples + passes % copies * lengths, LISTING_KEY)

    def in_parts(self, positions: Array) -> tuple[Array, Array]:
        """The part at each position of the listing, and the sample's index in that part."""
        sources, turns = self.turns.at(positions, LISTING_KEY)
        parts, (passes, samples) = self._part_of[sources], np.divmod(turns, self.lengths[sources])
        for number, inner in self._inner.items():
            own = parts == number
            samples[own] = inner.index_of(sources[own] - self._first_sources[number], samples[own], passes[own])
        return parts, samples

    def stored_orders(self) -> dict[int, Array]:
        """For each source that lists its samples in another order than they are stored in, the stored order."""
        if self._stored_orders is None:
            self._stored_orders = {
                number: np.argsort(places, kind="stable")
                for number, places in enumerate(source.places for source in self.sources)
                if places is not None and (places[1:] < places[:-1]).any()
            }
        return self._stored_orders

    def _covering_length(self) -> int:
        drawn = np.flatnonzero(self.turns.shares)
        needed = self.lengths[drawn] / self.turns.shares[drawn]
        if needed.max() > MOST_POSITIONS:
            slowest = drawn[needed.argmax()]
            source, share = self.sources[slowest], self.turns.shares[slowest]
            raise UsageError(
                f"{source.name} has {source.length} samples and a share of {share:.3g} of the mixture, so using it up "
                f"would take more than {MOST_POSITIONS:.3g} draws. Give it a larger weight, or 0"
            )
        last = int(self.turns.position_of(drawn, self.lengths[drawn] - 1, LISTING_KEY).max())
        # The last sample can come a little early by chance. Equal sources of equal weight still fill whole rounds.
        return max(last + 1, round(float(needed.max())))


def _identities(sources: Sequence[Ingredient]) -> list[str]:
    seen: Counter[str] = Counter()
    identities = []
    for source in sources:
        identity = f"{source.length} samples with the digest {source.digest}"
        seen[identity] += 1
        identities.append(identity if seen[identity] == 1 else f"{identity} (copy {seen[identity]})")
    return identities
