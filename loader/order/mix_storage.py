"""`MixedStorage`, which reads a mixture's listing, and finding the mixture in a composed dataset."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...dataset_format.common.memory import Array
from ...dataset_format.compose.concatenation import Concatenation
from ...dataset_format.compose.join import first_of_joins, without_columns
from ...dataset_format.compose.storage import (
    Blend,
    ComposedStorage,
    SubsetStorage,
    composed_digest,
    portable_name,
)
from ...dataset_format.read.blocks import block_length
from ...dataset_format.read.storage import Storage
from ...dataset_format.shard import PARTNER_KEY
from .mixture import Ingredient, SourceMixture
from .orders import Population


class MixedStorage(ComposedStorage):
    """The first `length` positions of a mixture's listing. `samples` holds the mixture's parts end to end."""

    def __init__(self, samples: Concatenation, mixture: SourceMixture, length: int, num_samples: int | None) -> None:
        self.samples, self.mixture, self.num_samples = samples, mixture, num_samples
        whole = samples.description
        description = replace(
            whole,
            fields=tuple(
                replace(entry, total_size=entry.total_size * length // len(samples)) for entry in whole.fields
            ),
            num_samples=length,
            metadata={key: value for key, value in whole.metadata.items() if key != PARTNER_KEY},
            digest=composed_digest("mix", whole.digest, mixture.weights, length),
        )
        self.listing = _Listing(mixture, samples.bounds)
        super().__init__(samples.name, description, [samples], [lane.taking(self.listing) for lane in samples.lanes])
        part_lengths = [len(part) for part in samples.parts]
        self.blend = Blend(samples.parts, composed_digest(mixture.turns.tree, mixture.lengths, part_lengths))


class _Listing:
    """Maps positions in a mixture's listing to indices among its parts, of which part `n` starts at `bounds[n]`."""

    def __init__(self, mixture: SourceMixture, bounds: Array) -> None:
        self._mixture, self._bounds = mixture, bounds

    def __len__(self) -> int:
        return self._mixture.length

    def __getitem__(self, positions: Array) -> Array:
        parts, indices = self._mixture.in_parts(positions)
        indices += self._bounds[parts]
        return indices


def unabridged(storage: Storage) -> Storage:
    """A mixture whose epoch is too short to list all samples gets the whole listing, since later epochs go on in it."""
    if isinstance(storage, MixedStorage) and len(storage) < storage.mixture.length:
        return MixedStorage(storage.samples, storage.mixture, storage.mixture.length, storage.num_samples)
    return storage


def mixed_storage_of(storage: Storage) -> MixedStorage | None:
    """The mixture whose whole listing this dataset's samples are, if there is one."""
    first = first_of_joins(storage)
    return first if isinstance(first, MixedStorage) and len(first) == first.mixture.length else None


def warn_of_abridged_mixtures(storage: Storage) -> None:
    """Within another source, `num_samples` cuts a mixture short for good, where the user may have meant an epoch."""
    if isinstance(storage, MixedStorage) and len(storage) < storage.mixture.length:
        warnings.warn(
            f"{storage.name} is a part of another source, so with num_samples={len(storage)} it is the same first "
            "samples of its sources in every epoch. Leave num_samples out; to set an epoch, put the outer source in a "
            "Mix of its own. If you do want only these samples, write Dataset(mix)[:]",
            RuntimeWarning,
            stacklevel=1,
        )
    elif not isinstance(storage, SubsetStorage):
        for part in storage.parts:
            warn_of_abridged_mixtures(part)


def mixture_of(parts: Sequence[Storage], weights: Sequence[float], least_length: int) -> SourceMixture:
    return SourceMixture([_as_part(part) for part in parts], weights, least_length)


def _as_part(storage: Storage) -> Ingredient | SourceMixture:
    if (mixed := mixed_storage_of(storage)) is not None:
        return mixed.mixture
    first = first_of_joins(storage)
    places = first.indices if isinstance(first, SubsetStorage) and isinstance(first.indices, np.ndarray) else None
    # A source's order depends on none of its columns, so a saved state still fits when it gains one.
    digest, whole = without_columns(storage)
    return Ingredient(portable_name(first), len(storage), digest, block_length(whole.description), places)


def by_index(storage: Storage, values_of: Callable[[Population], Array]) -> Callable[[Array], Array]:
    """A function that gives a value for each index. A listing can be long, so values are kept only once a sample."""
    if isinstance(storage, MixedStorage):
        values, listing = values_of(Population(storage.samples, None)), storage.listing
        return lambda indices: values[listing[indices]]
    return values_of(Population(storage, None)).__getitem__
