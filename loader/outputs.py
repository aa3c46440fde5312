"""From a loader's `pipelines` argument to one chain of operations for each output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ..dataset_format.errors import PipelineError
from ..dataset_format.storage import Storage
from ..fields.base import Field
from ..fields.registry import load_field
from ..pipeline.operation import Operation, Source
from ..pipeline.planner import Chain
from ..pipeline.spec import PipelineSpec
from ..pipeline.transforms.to_tensor import ToTensor

Pipelines: TypeAlias = Mapping[str, Sequence[Any] | PipelineSpec | None]


def resolve_outputs(
    storage: Storage, pipelines: Pipelines, custom_fields: Mapping[str, type[Field]] | None
) -> list[Chain]:
    """The file's fields in order, less those dropped, then the extra outputs."""
    names = storage.description.field_names
    if not isinstance(pipelines, Mapping):
        raise PipelineError(f"pipelines must be a dict from field names ({_listed(names)}) to lists of operations")
    chains = []
    for name in [*names, *(name for name in pipelines if name not in names)]:
        given = pipelines.get(name, PipelineSpec(name))
        spec = given if isinstance(given, PipelineSpec) else PipelineSpec(name, transforms=given)
        if spec.source not in names:
            raise PipelineError(f"{storage.name} has no field {spec.source!r}; its fields are {_listed(names)}")
        if given is not None:
            number = names.index(spec.source)
            source = Source(storage, number, load_field(storage, number, custom_fields))
            chains.append(Chain(name, source, _operations(name, spec, source)))
    return chains


def _operations(name: str, spec: PipelineSpec, source: Source) -> list[Operation]:
    place = f"{source.storage.name}, field {name!r}"
    if not isinstance(spec.transforms, Sequence | None):
        raise PipelineError(f"{place}: a pipeline is a list of operations, not {spec.transforms!r}")
    operations = [*([] if spec.decoder is None else [spec.decoder]), *(spec.transforms or ())]
    if not operations:
        return [*source.field.default_operations(), ToTensor()]
    for operation in operations:
        if isinstance(operation, type):
            raise PipelineError(
                f"{place}: {operation.__name__} is a class. Give an instance: {operation.__name__}(...)"
            )
        if not isinstance(operation, Operation):
            raise PipelineError(f"{place}: {operation!r} is not a stoker.pipeline.Operation")
    decoder_class = source.field.get_decoder_class()
    if spec.decoder is None and not (isinstance(operations[0], decoder_class) or operations[0].is_decoder):
        operations.insert(0, decoder_class())
    for operation in operations[1:]:
        if operation.is_decoder:
            raise PipelineError(f"{place}: {type(operation).__name__} is a decoder, so it must come first")
    return operations


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
