"""The parts of `Loader.filter`: the pipelines that one output needs, and the samples that meet a condition."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..dataset_format.common.errors import UsageError, describe_exception
from ..dataset_format.common.memory import Array
from ..dataset_format.read.storage import Storage
from ..fields.array.bytes_fields import JSONField
from ..fields.base import Field
from ..pipeline.branching import Fork
from ..pipeline.planning.chains import Chain
from ..pipeline.planning.clip_plan import with_clip_leaders
from .outputs import Pipelines, resolve_outputs


def find_matches(
    batches: Iterable[tuple[Any, Any]], storage: Storage, output: str, condition: Callable[[Any], Any]
) -> Array:
    """For each sample, whether its value meets the condition. `batches` yields values and their samples' indices."""
    is_match = np.zeros(len(storage), bool)
    for values, indices in batches:
        samples = _samples_of(values, len(indices))
        for index, sample in zip(indices.tolist(), samples, strict=True):
            try:
                is_match[index] = bool(condition(sample))
            except Exception as error:
                raise UsageError(
                    f"{storage.path_of(index)}, field {output!r}, sample {index}: the filter's condition raised "
                    f"{describe_exception(error)}. {_advice(sample, storage, output)}"
                ) from error
    return is_match


def _samples_of(batch: Any, count: int) -> Any:
    """A batch that is a tuple or a dict gives one of those for each sample."""
    if isinstance(batch, Mapping):
        members = {name: _samples_of(member, count) for name, member in batch.items()}
        return [{name: member[sample] for name, member in members.items()} for sample in range(count)]
    samples = list(zip(*batch, strict=True)) if isinstance(batch, tuple) else batch
    if operator.length_hint(samples, -1) != count:
        raise UsageError("filter needs an output with one entry for each sample, and this one is packed. Pad it")
    return samples


def _advice(sample: Any, storage: Storage, output: str) -> str:
    """What a condition is given, which is often not what its author expected."""
    given = f"{sample.dtype} of shape {tuple(sample.shape)}" if hasattr(sample, "shape") else type(sample).__name__
    advice = f"It is given one sample as the field's pipeline delivers it, here {given}, and must return True or False"
    if any(entry.name == output and entry.type == JSONField.type_name for entry in storage.description.fields):
        advice += ". JSON is delivered as bytes, so unpack it: lambda row: condition(JSONField.unpack(row))"
    return advice


def pipelines_for(
    output: str, storage: Storage, pipelines: Pipelines, custom_fields: Mapping[str, type[Field]] | None
) -> Pipelines:
    """A loader's pipelines, without the outputs that `output` does not need."""
    given = dict(pipelines)
    fields = storage.description.field_names
    if given.get(output) is None:
        if output not in fields:
            known = ", ".join(map(repr, dict.fromkeys([*fields, *given])))
            raise UsageError(f"{storage.name} has no field {output!r} to filter by; there are {known}")
        given.pop(output, None)  # A dropped field can be filtered by too.
    chains = {chain.name: chain for chain in with_clip_leaders(resolve_outputs(storage, given, custom_fields))}
    needed = _with_sources(output, chains)
    dropped = dict.fromkeys(name for name in (*fields, *storage.left_out) if name not in needed)
    return dropped | {name: given[name] for name in given if name in needed}


def _with_sources(output: str, chains: Mapping[str, Chain]) -> set[str]:
    """The names of an output and of all that it depends on: the one that it follows, and those it starts from."""
    chain = chains[output]
    sources = {operation.owner for operation in chain.operations if isinstance(operation, Fork)} - {output}
    sources |= {leader.name for leader in (chain.leader, chain.clip_leader) if leader is not None}
    return {output}.union(*(_with_sources(source, chains) for source in sources))
