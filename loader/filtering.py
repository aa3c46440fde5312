"""`Loader.filter`: which samples meet a condition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..dataset_format.errors import UsageError
from ..dataset_format.layout import Array
from .orders import OrderOption, Population


def scan_arguments(arguments: Mapping[str, Any], population: Population, output: str) -> dict[str, Any]:
    """What to change in a loader's arguments, for one pass over one output of all its samples, on this rank alone."""
    if arguments["sampler"] is not None or arguments["batch_sampler"] is not None:
        raise UsageError("a loader with a sampler cannot be filtered, since the sampler chooses its samples")
    fields, given = population.storage.description.field_names, arguments["pipelines"] or {}
    if output not in fields and given.get(output) is None:
        known = ", ".join(map(repr, dict.fromkeys([*fields, *given])))
        raise UsageError(f"{population.storage.name} has no field {output!r} to filter by; there are {known}")
    pipelines = {name: None for name in fields if name != output}
    return {
        "pipelines": pipelines if given.get(output) is None else {**pipelines, output: given[output]},
        "indices": None if population.indices is None else np.unique(population.indices),
        "order": OrderOption.SEQUENTIAL,
        "rank": 0,
        "world_size": 1,
        "drop_last": False,
        "with_indices": True,
        "as_dict": False,
    }


def matching_indices(batches: Iterable[Any], condition: Callable[[Any], Any], population: Population) -> Array:
    """In the population's own order, and with its repeats."""
    is_match = np.zeros(len(population.storage), bool)
    for values, indices in batches:
        samples = list(zip(*values, strict=True)) if isinstance(values, tuple) else values
        if len(samples) != len(indices):
            raise UsageError("filter needs an output with one entry for each sample, and this one is packed. Pad it")
        is_match[indices.numpy()] = [bool(condition(sample)) for sample in samples]
    return np.flatnonzero(is_match) if population.indices is None else population.indices[is_match[population.indices]]
