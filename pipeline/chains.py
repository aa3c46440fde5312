"""`Chain`: what a user asked for one output, and the order and random streams of its operations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from .branching import Branching
from .builtin import BuiltinOperation, Role
from .draws import derive_key
from .fork import Fork
from .operation import Operation, Source

#: For each role, those that it may move ahead of.
_OVERTAKES = {Role.PIXELS: {Role.WRAPPER, Role.LAYOUT}, Role.LAYOUT: {Role.WRAPPER}}


class Chain(NamedTuple):
    """A decoder, then transforms."""

    name: str
    source: Source
    operations: Sequence[Operation]
    #: The image whose geometry a mask or boxes follow.
    leader: Chain | None = None
    #: The decoders of all outputs that read this field.
    views: Sequence[Operation] = ()


class Use(NamedTuple):
    """An operation at one place in a chain."""

    operation: Operation
    stream: int
    #: For a `Branching`, the probability and the uses of each branch.
    branches: Sequence[tuple[float, Sequence[Use]]] = ()


def uses_of(chain: Chain) -> list[Use]:
    """An operation's stream ignores operations of other classes, so adding one changes no draws."""
    seen: Counter[str] = Counter()

    def use_of(operation: Operation, output: str) -> Use:
        kind = type(operation).__name__
        stream = derive_key(output, kind, seen[kind])
        seen[kind] += 1
        if not isinstance(operation, Branching):
            return Use(operation, stream)
        branches = [(branch.probability, branch.operations) for branch in operation._branches()]
        return Use(operation, stream, [(p, [use_of(as_operation(op), output) for op in ops]) for p, ops in branches])

    def runner(position: int) -> str:
        return next((later.owner for later in chain.operations[position:] if isinstance(later, Fork)), chain.name)

    return _reordered([use_of(operation, runner(position)) for position, operation in enumerate(chain.operations)])


def as_operation(given: Any) -> Any:
    """A bare torch module in its wrapper, and anything else as it is."""
    import torch

    if isinstance(given, Operation) or not isinstance(given, torch.nn.Module):
        return given
    from .transforms.module_wrapper import ModuleWrapper

    return ModuleWrapper(given)


def is_own(function: Any) -> bool:
    """Our operations hand over either a kernel or a function that is meant to run as Python."""
    return str(getattr(function, "__module__", "")).startswith("stoker.")


def is_unmodified(operation: Operation) -> bool:
    """False for a user's subclass that replaces what our operation does."""
    return all(map(is_own, (operation.generate_code, operation.declare_state_and_memory, operation.settings)))


def _reordered(uses: list[Use]) -> list[Use]:
    """Move work on pixels ahead of the views that would hide it from fusion and from the workers."""
    ordered: list[Use] = []
    for use in uses:
        place, overtakes = len(ordered), _OVERTAKES.get(_role(use), set())
        while place and _role(ordered[place - 1]) in overtakes:
            place -= 1
        ordered.insert(place, use)
    return ordered


def _role(use: Use) -> Role:
    operation = use.operation
    if isinstance(operation, Branching):
        are_pixels = all(_role(child) == Role.PIXELS for _, children in use.branches for child in children)
        return Role.PIXELS if are_pixels else Role.OPAQUE
    return operation._role if isinstance(operation, BuiltinOperation) and is_unmodified(operation) else Role.OPAQUE
