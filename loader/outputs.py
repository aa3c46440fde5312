"""From a loader's `pipelines` argument to one chain of operations for each output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from ..dataset_format.common.errors import PipelineError
from ..dataset_format.read.storage import Storage
from ..fields.base import Field
from ..fields.box.reframing import with_reframing
from ..fields.image.field import ImageField
from ..fields.registry import load_field
from ..pipeline.branching import Fork
from ..pipeline.builtin import BuiltinOperation
from ..pipeline.clips import ClipOperation
from ..pipeline.operation import Operation, PipelineSpec, StoredField, wrapping_advice
from ..pipeline.planning.chains import Chain, as_operation
from ..pipeline.planning.clip_plan import decodes_clips
from ..pipeline.planning.follower import Follower
from ..pipeline.planning.following import warn_of_unfollowed, with_leaders
from ..pipeline.planning.levels import check_levels
from ..pipeline.transforms.tensors import ToTensor

Pipelines: TypeAlias = Mapping[str, Sequence[Any] | PipelineSpec | None]


def resolve_outputs(
    storage: Storage,
    pipelines: Pipelines,
    custom_fields: Mapping[str, type[Field]] | None,
    buckets: Sequence[tuple[int, int]] = (),
) -> list[Chain]:
    """A chain for each of the file's fields that is not set to None, in the file's order, and then for each
    extra output. `buckets` are the sizes that the loader's order gives to batches.
    """
    names = storage.description.field_names
    if not isinstance(pipelines, Mapping):
        raise PipelineError(f"pipelines must be a dict from field names ({_listed(names)}) to lists of operations")
    if kept := {name: reason for name, reason in storage.left_out.items() if pipelines.get(name, reason) is not None}:
        first, *others = kept.values()
        which = "it out, and the other fields that differ" if others else "the field out"
        raise PipelineError(f"{storage.name}: {first}. Leave {which}, with pipelines={dict.fromkeys(kept)}")
    pipelines = {name: given for name, given in pipelines.items() if name not in storage.left_out}
    order = [*names, *(name for name in pipelines if name not in names)]
    chains: dict[str, Chain] = {}
    forked: dict[str, PipelineSpec] = {}
    for slot, name in enumerate(order):
        given = pipelines.get(name, PipelineSpec(name))
        spec = (
            given
            if isinstance(given, PipelineSpec)
            else PipelineSpec(_field_of(name, given, pipelines, storage), transforms=given)
        )
        if isinstance(as_operation(spec.source), Operation):
            forked[name] = spec
        elif spec.source not in names:
            cure = "" if spec is given else ". For a further output of a field, give PipelineSpec(field, decoder)"
            raise PipelineError(f"{storage.name} has no field {spec.source!r}; its fields are {_listed(names)}{cure}")
        elif given is not None:
            number = names.index(spec.source)
            source = StoredField(storage, number, load_field(storage, number, custom_fields))
            is_image = isinstance(source.field, ImageField)
            chains[name] = Chain(
                name, source, _operations(name, spec, source), is_image=is_image, slot=slot, buckets=buckets
            )
            if decodes_clips(chains[name]) or (is_image and source.field.dtype == "uint8"):
                check_levels(f"{storage.name}, field {name!r}", chains[name].operations)
    decoders = [(chain.source.number, chain.operations[0]) for chain in chains.values()]
    for name, chain in chains.items():
        chains[name] = chain._replace(views=[decoder for number, decoder in decoders if number == chain.source.number])
    _add_forks(storage, chains, forked)
    outputs = [chains[name] for name in order if name in chains]
    reframed = partial(with_reframing, chains=outputs)
    outputs = with_leaders([reframed(chain)._replace(rewrite_frames=reframed) for chain in outputs])
    warn_of_unfollowed(outputs)
    return outputs


def _field_of(name: str, operations: Any, pipelines: Pipelines, storage: Storage) -> Any:
    """The field that a list of operations reads: the one of its name, or the image or video that it only describes."""
    fields = storage.description.fields
    decoder = operations[0] if isinstance(operations, Sequence) and operations else None
    if (
        name in storage.description.field_names
        or not isinstance(decoder, Follower | ClipOperation)
        or decoder._reads_field
    ):
        return name
    if isinstance(decoder.follow, str):
        followed = pipelines.get(decoder.follow)
        if isinstance(followed, PipelineSpec) and isinstance(followed.source, str):
            return followed.source
    names = [entry.name for entry in fields if entry.name == decoder.follow]
    kinds = ("video", "array", "tensor") if isinstance(decoder, ClipOperation) else ("image", "video")
    return next(iter(names or [entry.name for kind in kinds for entry in fields if entry.type == kind]), name)


def _operations(name: str, spec: PipelineSpec, source: StoredField) -> list[Operation]:
    """The output's operations, with the field's own decoder or default pipeline where the user gave none."""
    operations = _given_operations(f"{source.storage.name}, field {name!r}", spec)
    if not operations:
        return [*source.field.default_operations(), *[ToTensor()] * getattr(source.field, "_has_tensor_form", True)]
    decoder_class = source.field.get_decoder_class()
    if spec.decoder is None and not (isinstance(operations[0], decoder_class) or operations[0].is_decoder):
        operations.insert(0, decoder_class())
    decoder = operations[0]
    return decoder._pipeline_for(source, operations) if isinstance(decoder, BuiltinOperation) else operations


def _given_operations(place: str, spec: PipelineSpec) -> list[Operation]:
    if not isinstance(spec.transforms, Sequence | None):
        is_plain = callable(spec.transforms) and not isinstance(spec.transforms, Operation | type)
        cure = ". To call that on each sample, give [PythonTransform(...)]" if is_plain else ""
        raise PipelineError(f"{place}: a pipeline is a list of operations, not {spec.transforms!r}{cure}")
    given = [*([] if spec.decoder is None else [spec.decoder]), *(spec.transforms or ())]
    operations = [as_operation(operation) for operation in given]
    for position, operation in enumerate(operations):
        if isinstance(operation, type):
            raise PipelineError(
                f"{place}: {operation.__name__} is a class. Give an instance: {operation.__name__}(...)"
            )
        if not isinstance(operation, Operation):
            raise PipelineError(
                f"{place}: {operation!r:.100} is not a stoker.pipeline.Operation{wrapping_advice(operation)}"
            )
        if position and operation.is_decoder:
            raise PipelineError(f"{place}: {type(operation).__name__} is a decoder, so it must come first")
    return operations


def _add_forks(storage: Storage, chains: dict[str, Chain], waiting: dict[str, PipelineSpec]) -> None:
    """Add the outputs whose source is an operation.

    One may start from another, so they are added as their sources appear.
    """
    while waiting:
        places = {name: _places_of(spec.source, chains) for name, spec in waiting.items()}
        name = max(places, key=lambda name: bool(places[name]))
        spec, place = waiting.pop(name), f"{storage.name}, field {name!r}"
        if len(places[name]) != 1:
            raise PipelineError(
                f"{place}: its source, a {type(spec.source).__name__}, must be in exactly one other pipeline, "
                f"but is there {len(places[name])} times. Pass the very object that that pipeline holds"
            )
        own = _given_operations(place, spec)
        if spec.decoder is not None or (own and own[0].is_decoder):
            raise PipelineError(f"{place}: it starts from an operation's result, so it takes no decoder")
        owner, end = places[name][0]
        shared = [*owner.operations[:end], Fork(owner.name, name)]
        chains[owner.name] = owner._replace(operations=[*shared, *owner.operations[end:]])
        chains[name] = owner._replace(name=name, operations=[*shared, *own])


def _places_of(wanted: Any, chains: dict[str, Chain]) -> list[tuple[Chain, int]]:
    """Each chain that runs an operation, and the position after it."""
    places: list[tuple[Chain, int]] = []
    for chain in chains.values():
        own: list[tuple[Chain, int]] = []
        for end, operation in enumerate(chain.operations, 1):
            if isinstance(operation, Fork) and operation.branch == chain.name:
                own = []
            elif operation is wanted or getattr(operation, "module", None) is wanted:
                own.append((chain, end))
        places += own
    return places


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
