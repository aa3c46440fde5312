"""`Chain`: the operations that a user gave for one output.

This file also decides the order in which they run, the random stream of each, and which object runs at each place
where one operation is used several times.
"""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..branching import Branching, Fork
from ..builtin import BuiltinOperation, Role, is_unmodified
from ..jit.draws import derive_key
from ..operation import Operation, StoredField
from ..transforms.module_wrapper import ModuleWrapper

#: An operation of each of these roles may be moved ahead of operations of the roles listed for it.
_OVERTAKES = {Role.PIXELS: {Role.WRAPPER, Role.LAYOUT}, Role.LAYOUT: {Role.WRAPPER}}
#: For each user's operation, by its `id`, the place where the object itself runs. The values are weak, so that
#: once a loader is gone, the next loader may run the object itself.
_FIRST_PLACES: weakref.WeakValueDictionary[int, _Instance] = weakref.WeakValueDictionary()


class Chain(NamedTuple):
    """One output of a loader: its name, its stored field, and its operations, of which the first is the decoder."""

    name: str
    source: StoredField
    operations: Sequence[Operation]
    #: For a mask or boxes, the image output whose geometry they follow.
    leader: Chain | None = None
    #: The decoders of all outputs that read this field.
    views: Sequence[Operation] = ()
    #: Whether the field is an `ImageField`.
    is_image: bool = False
    #: The number under which its decoder's frames are kept; see `pipeline.sizes`.
    slot: int = 0
    #: The (height, width) of each bucket of the loader's order, if it has any.
    buckets: Sequence[tuple[int, int]] = ()
    #: The output of clips whose frames it follows.
    clip_leader: Chain | None = None
    #: For clips, what the loader does to the chain of an image. It is done to that of their frames, once that is known.
    rewrite_frames: Callable[[Chain], Chain] = lambda chain: chain


class OperationUse(NamedTuple):
    """An operation at one place in a chain."""

    operation: Operation
    #: The key that keeps its random numbers apart from those of other operations. See `uses_of`.
    stream: int
    #: For a `RandomApply` or a `RandomChoice`, each branch's probability and operations.
    branches: Sequence[tuple[float, Sequence[OperationUse]]] = ()


def uses_of(chain: Chain) -> list[OperationUse]:
    """The chain's operations in the order in which they run, each with its random stream.

    A stream depends on the output's name, the operation's `stream_name`, and how often that name came before. So
    adding an operation of another kind leaves the draws of the others as they were.
    """
    seen: Counter[str] = Counter()

    def use_of(operation: Operation, output: str) -> OperationUse:
        kind = operation.stream_name
        stream = derive_key(output, kind, seen[kind])
        seen[kind] += 1
        if not isinstance(operation, Branching):
            return OperationUse(operation, stream)
        branches = [(branch.probability, branch.operations) for branch in operation._branches()]
        return OperationUse(
            operation, stream, [(p, [use_of(as_operation(op), output) for op in ops]) for p, ops in branches]
        )

    def runner(position: int) -> str:
        """The output that runs the operation. Operations before a `Fork` are shared, and its `owner` runs them."""
        return next((later.owner for later in chain.operations[position:] if isinstance(later, Fork)), chain.name)

    return _reordered([use_of(operation, runner(position)) for position, operation in enumerate(chain.operations)])


def as_operation(given: Any) -> Any:
    """Wrap a torch module in `ModuleWrapper`, and return anything else as it is."""
    if isinstance(given, Operation) or not isinstance(given, torch.nn.Module):
        return given
    return ModuleWrapper(given, keeps_geometry=getattr(given, "keeps_geometry", False) is True)


def _reordered(uses: list[OperationUse]) -> list[OperationUse]:
    """Move operations on pixels ahead of `ToTensor` and `ToTorchImage`.

    Those two see whole batches, so anything after them could neither be fused with the decoder nor share its pass.
    """
    ordered: list[OperationUse] = []
    for use in uses:
        place, overtakes = len(ordered), _OVERTAKES.get(_role(use), set())
        while place and _role(ordered[place - 1]) in overtakes:
            place -= 1
        ordered.insert(place, use)
    return ordered


def _role(use: OperationUse) -> Role:
    operation = use.operation
    if isinstance(operation, Branching):
        are_pixels = all(_role(child) == Role.PIXELS for _, children in use.branches for child in children)
        return Role.PIXELS if are_pixels else Role.OPAQUE
    return operation._role if is_unmodified(operation) else Role.OPAQUE


class Instances:
    """Chooses the object that runs at each place where one loader uses an operation.

    An operation learns its field and its input's shape while it is planned, so two places cannot share an object.
    A user's transform still runs as itself at its first place, since the user may read what it counts or records.
    """

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], _Instance] = {}

    def of(self, use: OperationUse, is_decoder: bool) -> Operation:
        if isinstance(use.operation, BuiltinOperation):
            return use.operation._planned_copy()
        key = id(use.operation), use.stream
        if key not in self._places:
            self._places[key] = _Instance(use.operation, is_decoder)
        return self._places[key].refreshed()


class _Instance:
    """The object for one place of a user's operation. It lasts for all epochs, since generated code may refer to it."""

    def __init__(self, original: Operation, is_decoder: bool) -> None:
        self._original, self._attributes = original, dict(vars(original))
        is_first = not is_decoder and _FIRST_PLACES.setdefault(id(original), self) is self
        self._instance = original if is_first else copy.copy(original)

    def refreshed(self) -> Operation:
        """The instance, with the attributes that were set on the original since the last plan."""
        before, now = self._attributes, dict(vars(self._original))
        changed = {name: value for name, value in now.items() if name not in before or before[name] is not value}
        vars(self._instance).update(changed)
        self._attributes = now
        return self._instance
