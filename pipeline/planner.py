"""From a list of operations to the steps that will run: bind, reorder, declare, fuse, generate."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..dataset_format.errors import CorruptDatasetError, PipelineError, describe_exception
from .builtin import BuiltinOperation, Role
from .compiler import Compiler
from .context import as_settings
from .draws import derive_key
from .memory import memory_read
from .operation import Operation, Source
from .state import Allocation, AllocationQuery, State
from .step import Step

#: For each role, those that it may move ahead of.
_OVERTAKES = {Role.PIXELS: {Role.WRAPPER, Role.LAYOUT}, Role.LAYOUT: {Role.WRAPPER}}


class Chain(NamedTuple):
    """What a user asked for one output: a decoder, then transforms."""

    name: str
    source: Source
    operations: Sequence[Operation]


class _Use(NamedTuple):
    operation: Operation
    stream: int


class Planner:
    """Plans a loader's outputs before each epoch, and remembers the code that users' operations generated."""

    def __init__(self, recompile: bool = False) -> None:
        self._recompile = recompile
        self._generated: dict[tuple[int, str], tuple[Any, bool]] = {}

    def plan(self, chain: Chain) -> list[Step]:
        import torch

        steps: list[Step] = []
        state = State(jit_mode=True, device=torch.device("cpu"), shape=(), dtype=np.dtype(np.uint8))
        for position, use in enumerate(_reordered(_uses(chain))):
            with _blaming(chain, use.operation):
                operation = _bound(use, chain.source, is_decoder=position == 0)
                next_state, allocation = _declared(operation, state)
                if steps and _absorbs(steps[-1].operation, operation, next_state):
                    last = steps.pop()
                    operation, use, state = last.operation, _Use(last.operation, last.stream), last.input_state
                    next_state, allocation = _declared(operation, state)
                function, with_indices = self._generate(operation, use.stream, state, next_state)
                steps.append(
                    Step(
                        output=chain.name,
                        source=chain.source,
                        operation=operation,
                        is_decoder=not steps,
                        stream=use.stream,
                        input_state=state,
                        state=next_state,
                        allocation=allocation,
                        function=function,
                        with_indices=with_indices and bool(steps),
                        per_sample=operation.per_sample and state.on_cpu and next_state.on_cpu,
                        settings=as_settings(operation.settings()),
                    )
                )
            state = next_state
        return steps

    def _generate(self, operation: Operation, stream: int, before: State, after: State) -> tuple[Any, bool]:
        key = stream, f"{before} to {after}"
        if self._recompile or isinstance(operation, BuiltinOperation) or key not in self._generated:
            function = operation.generate_code()
            if not callable(function):
                raise PipelineError(f"generate_code must return a function, not {function!r}")
            is_python = not after.jit_mode or (isinstance(operation, BuiltinOperation) and _is_own(function))
            compiled = function if is_python else Compiler.compile(function)
            self._generated[key] = compiled, bool(getattr(function, "with_indices", False))
        return self._generated[key]


def _is_own(function: Any) -> bool:
    """Our operations hand over either a kernel or a function that is meant to run as Python."""
    return str(getattr(function, "__module__", "")).startswith("stoker.")


def _uses(chain: Chain) -> list[_Use]:
    """An operation's stream ignores operations of other classes, so adding one changes no draws."""
    seen: Counter[str] = Counter()
    uses = []
    for operation in chain.operations:
        kind = type(operation).__name__
        uses.append(_Use(operation, derive_key(chain.name, kind, seen[kind])))
        seen[kind] += 1
    return uses


def _reordered(uses: list[_Use]) -> list[_Use]:
    """Move work on pixels ahead of the views that would hide it from fusion and from the workers."""
    ordered: list[_Use] = []
    for use in uses:
        place, overtakes = len(ordered), _OVERTAKES.get(_role(use.operation), set())
        while place and _role(ordered[place - 1].operation) in overtakes:
            place -= 1
        ordered.insert(place, use)
    return ordered


def _role(operation: Operation) -> Role:
    return operation._role if _is_unmodified(operation) and isinstance(operation, BuiltinOperation) else Role.OPAQUE


def _is_unmodified(operation: Operation) -> bool:
    """False for a user's subclass that replaces what our operation does."""
    return _is_own(operation.generate_code) and _is_own(operation.declare_state_and_memory)


def _absorbs(earlier: Operation, later: Operation, state: State) -> bool:
    if not (isinstance(earlier, BuiltinOperation) and isinstance(later, BuiltinOperation)):
        return False
    return _is_unmodified(earlier) and _is_unmodified(later) and earlier._absorb(later, state)


def _bound(use: _Use, source: Source, is_decoder: bool) -> Operation:
    """The operation, knowing its field. Decoders are copied, since another loader may bind them to another file."""
    operation = use.operation
    if is_decoder or isinstance(operation, BuiltinOperation):
        operation = copy.copy(operation)
    if isinstance(operation, BuiltinOperation):
        operation._stream = use.stream
    operation._source, operation.memory_read = source, memory_read
    operation.accept_field(source.field)
    if type(operation).accept_globals is not Operation.accept_globals:
        operation.accept_globals(source.storage.records(source.number), memory_read)
    return operation


def _declared(operation: Operation, previous: State) -> tuple[State, Allocation]:
    declared = operation.declare_state_and_memory(replace(previous))
    if not (isinstance(declared, tuple) and len(declared) == 2 and isinstance(declared[0], State)):
        raise PipelineError(f"declare_state_and_memory must return (State, AllocationQuery or None), not {declared!r}")
    state, allocation = replace(declared[0], shape=_checked_shape(declared[0].shape)), declared[1]
    if state.jit_mode and not state.on_cpu:
        raise PipelineError(f"it is compiled, so it cannot work on {state.device}. Put it before ToDevice")
    if isinstance(allocation, tuple | list):
        return state, tuple(_checked_query(query) for query in allocation)
    return state, None if allocation is None else _checked_query(allocation)


def _checked_query(query: Any) -> AllocationQuery:
    if not isinstance(query, AllocationQuery):
        raise PipelineError(f"memory is asked for with an AllocationQuery, a tuple of them or None, not {query!r}")
    return replace(query, shape=_checked_shape(query.shape))


def _checked_shape(shape: Any) -> tuple[int, ...]:
    with contextlib.suppress(TypeError):
        extents = tuple(operator.index(extent) for extent in shape)
        if min(extents, default=0) >= 0:
            return extents
    raise PipelineError(f"a shape is a tuple of whole numbers, without the batch axis; got {shape!r}")


@contextlib.contextmanager
def _blaming(chain: Chain, operation: Operation) -> Iterator[None]:
    try:
        yield
    except CorruptDatasetError:
        raise
    except Exception as error:
        place = f"{chain.source.storage.name}, field {chain.name!r}, {type(operation).__name__}"
        cause = None if isinstance(error, PipelineError) else error
        raise PipelineError(f"{place}: {describe_exception(error)}") from cause
