"""`Loader.filter`: which samples meet a condition."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dataset_format.common.errors import UsageError
from ..dataset_format.common.memory import Array
from ..pipeline.branching import Fork
from ..pipeline.planning.chains import Chain
from .order.orders import OrderOption
from .outputs import Pipelines, resolve_outputs

if TYPE_CHECKING:
    from .loader import Loader


def filtered_indices(loader: Loader, output: str, condition: Callable[[Any], Any]) -> Array:
    """From one pass over all samples, on this rank alone. They keep the loader's own order, and its repeats."""
    if loader._arguments["sampler"] is not None or loader._arguments["batch_sampler"] is not None:
        raise UsageError("a loader with a sampler cannot be filtered, since the sampler chooses its samples")
    subset = loader._population.indices
    scan = loader._like(
        pipelines=_pipelines_for(loader, output),
        indices=None if subset is None else np.unique(subset),
        order=OrderOption.SEQUENTIAL,
        rank=0,
        world_size=1,
        drop_last=False,
        with_indices=True,
        as_dict=False,
    )
    is_match, place = np.zeros(len(loader._storage), bool), scan._assemble.names.index(output)
    for batch in scan:
        values, indices = batch[place], batch[-1]
        samples = list(zip(*values, strict=True)) if isinstance(values, tuple) else values
        if len(samples) != len(indices):
            raise UsageError("filter needs an output with one entry for each sample, and this one is packed. Pad it")
        is_match[indices.numpy()] = [bool(condition(sample)) for sample in samples]
    return np.flatnonzero(is_match) if subset is None else subset[is_match[subset]]


def _pipelines_for(loader: Loader, output: str) -> Pipelines:
    """The loader's pipelines, with all that `output` does not need dropped."""
    storage, given = loader._storage, dict(loader._arguments["pipelines"])
    fields = storage.description.field_names
    if given.get(output) is None:
        if output not in fields:
            known = ", ".join(map(repr, dict.fromkeys([*fields, *given])))
            raise UsageError(f"{storage.name} has no field {output!r} to filter by; there are {known}")
        given.pop(output, None)  # A dropped field can be filtered by too.
    chains = {chain.name: chain for chain in resolve_outputs(storage, given, loader._arguments["custom_fields"])}
    needed = _with_sources(output, chains)
    return {name: None for name in fields if name not in needed} | {n: given[n] for n in given if n in needed}


def _with_sources(output: str, chains: Mapping[str, Chain]) -> set[str]:
    """An output, the image that it follows and the outputs that it branches off."""
    chain = chains[output]
    sources = {operation.owner for operation in chain.operations if isinstance(operation, Fork)} - {output}
    if chain.leader is not None:
        sources.add(chain.leader.name)
    return {output}.union(*(_with_sources(source, chains) for source in sources))
