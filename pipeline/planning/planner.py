"""From a list of operations to the steps that will run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ...dataset_format.common.errors import PipelineError
from ..branching import Branching
from ..builtin import BuiltinOperation
from ..compiler import Compiler
from ..context import as_settings
from ..interop.dtypes import dtype_name
from ..operation import Operation
from ..state import State
from .chains import Chain as Chain
from .chains import Instances, is_own
from .declaring import Declared, blaming, declare
from .step import Step


class Planner:
    """Plans a loader's outputs before each epoch, and remembers the code that users' operations generated."""

    def __init__(self, recompile: bool = False) -> None:
        self._recompile, self._instances = recompile, Instances()
        self._generated: dict[tuple[int, str], tuple[Any, bool]] = {}

    def plan(self, chain: Chain) -> list[Step]:
        declarations, functions = declare(chain, self._instances), []
        # Code comes first: a subclass that brings its own may turn out to need whole batches.
        for declared in declarations:
            with blaming(chain, declared.operation):
                functions.append(self._generate(declared))
        steps: list[Step] = []
        for declared, (function, with_indices) in zip(declarations, functions, strict=True):
            operation, later = declared.operation, declarations[len(steps) + 1 :]
            with blaming(chain, operation):
                if isinstance(operation, Branching):
                    _check_branch(later[: operation._skip], declared.before)
                if isinstance(operation, BuiltinOperation):
                    run = itertools.takewhile(lambda other: other.per_sample, later)
                    operation._writes_batch = all(other.allocation is None for other in run)
                steps.append(
                    Step(
                        output=chain.name,
                        source=chain.source,
                        operation=operation,
                        is_decoder=not steps,
                        stream=declared.stream,
                        input_state=declared.before,
                        state=declared.after,
                        allocation=declared.allocation,
                        function=function,
                        with_indices=with_indices and bool(steps),
                        per_sample=declared.per_sample,
                        settings=as_settings(operation.settings()) if operation.with_context else None,
                    )
                )
        return steps

    def _generate(self, declared: Declared) -> tuple[Any, bool]:
        operation, after = declared.operation, declared.after
        key = declared.stream, f"{declared.before} to {after}"
        if self._recompile or key not in self._generated or _is_builtin(operation, self._generated[key][0]):
            function = operation.generate_code()
            if not callable(function):
                raise PipelineError(f"generate_code must return a function, not {function!r}")
            is_python = not after.jit_mode or _is_builtin(operation, function)
            compiled = function if is_python else Compiler.compile(function)
            self._generated[key] = compiled, bool(getattr(function, "with_indices", False))
        if isinstance(operation, BuiltinOperation) and not is_own(operation.generate_code):
            _follow_public_protocol(operation, self._generated[key][0])
        return self._generated[key]


def _check_branch(children: Sequence[Declared], before: State) -> None:
    for child in children:
        if not child.per_sample or child.operation.is_decoder:
            raise PipelineError(
                f"it chooses for each sample, on the CPU, but {type(child.operation).__name__} is not a per-sample "
                f"transform of {child.before}. Apply it outside, or use one that sets per_sample = True"
            )
    after = children[-1].after
    if len({(s.shape, dtype_name(s.dtype), s.is_tensor, s.layout) for s in (before, after)}) > 1:
        raise PipelineError(
            f"a branch turns {before} into {after}, so samples that skip it would not fit the same batch. "
            "Change shapes and types outside it"
        )


def _is_builtin(operation: Operation, function: Any) -> bool:
    return isinstance(operation, BuiltinOperation) and is_own(function)


def _follow_public_protocol(operation: Operation, function: Any) -> None:
    """What our operations declare holds for their own code, and not for a subclass's replacement."""
    for name in () if is_own(function) else ("per_sample", "with_context", "fills_dst", "_sees_bytes"):
        if next(kind for kind in type(operation).__mro__ if name in vars(kind)).__module__.startswith("stoker."):
            setattr(operation, name, getattr(Operation, name))
