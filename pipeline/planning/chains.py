"""`Chain`: what a user asked for one output, and the order and random streams of its operations.

Which object stands for an operation at each place where it is used.
"""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..branching import Branching, Fork
from ..builtin import BuiltinOperation, Role
from ..jit.draws import derive_key
from ..operation import Operation, StoredField

#: For each role, those that it may move ahead of.
_OVERTAKES = {Role.PIXELS: {Role.WRAPPER, Role.LAYOUT}, Role.LAYOUT: {Role.WRAPPER}}


class Chain(NamedTuple):
    """A decoder, then transforms."""

    name: str
    source: StoredField
    operations: Sequence[Operation]
    #: The image whose geometry a mask or boxes follow.
    leader: Chain | None = None
    #: The decoders of all outputs that read this field.
    views: Sequence[Operation] = ()


class OperationUse(NamedTuple):
    """An operation at one place in a chain."""

    operation: Operation
    stream: int
    #: For a `Branching`, the probability and the uses of each branch.
    branches: Sequence[tuple[float, Sequence[OperationUse]]] = ()


def uses_of(chain: Chain) -> list[OperationUse]:
    """An operation's stream ignores operations of other classes, so adding one changes no draws."""
    seen: Counter[str] = Counter()

    def use_of(operation: Operation, output: str) -> OperationUse:
        kind = type(operation).__name__
        stream = derive_key(output, kind, seen[kind])
        seen[kind] += 1
        if not isinstance(operation, Branching):
            return OperationUse(operation, stream)
        branches = [(branch.probability, branch.operations) for branch in operation._branches()]
        return OperationUse(
            operation, stream, [(p, [use_of(as_operation(op), output) for op in ops]) for p, ops in branches]
        )

    def runner(position: int) -> str:
        return next((later.owner for later in chain.operations[position:] if isinstance(later, Fork)), chain.name)

    return _reordered([use_of(operation, runner(position)) for position, operation in enumerate(chain.operations)])


def as_operation(given: Any) -> Any:
    """A bare torch module in its wrapper, and anything else as it is."""
    import torch

    if isinstance(given, Operation) or not isinstance(given, torch.nn.Module):
        return given
    from ..transforms.module_wrapper import ModuleWrapper

    return ModuleWrapper(given)


def is_own(function: Any) -> bool:
    """Our operations hand over either a kernel or a function that is meant to run as Python."""
    return str(getattr(function, "__module__", "")).startswith("stoker.")


def is_unmodified(operation: Operation) -> bool:
    """False for a user's subclass that replaces what our operation does."""
    return all(map(is_own, (operation.generate_code, operation.declare_state_and_memory, operation.settings)))


def _reordered(uses: list[OperationUse]) -> list[OperationUse]:
    """Move work on pixels ahead of the views that would hide it from fusion and from the workers."""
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
    return operation._role if isinstance(operation, BuiltinOperation) and is_unmodified(operation) else Role.OPAQUE


class Instances:
    """One loader's operations.

    An operation learns its field and its input's shape as it is planned, so no two places may share one.
    A user's transform still runs as itself at its first place, since it may count or record as it runs.
    """

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], _Instance] = {}

    def of(self, use: OperationUse, is_decoder: bool) -> Operation:
        if isinstance(use.operation, BuiltinOperation):
            return copy.copy(use.operation)
        key = id(use.operation), use.stream
        if key not in self._places:
            self._places[key] = _Instance(use.operation, is_decoder)
        return self._places[key].refreshed()


class _Instance:
    """It keeps one instance for all epochs, since generated code is kept too, and may read from `self`."""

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


#: By the id of the original, which the place keeps alive. The end of a loader frees its operations for the next.
_FIRST_PLACES: weakref.WeakValueDictionary[int, _Instance] = weakref.WeakValueDictionary()
