"""`Planner`: turns an output's operations into the steps that will run, and compiles users' functions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ...dataset_format.common.errors import PipelineError
from ..branching import Branching
from ..builtin import BuiltinOperation, is_builtin_code
from ..compiler import Compiler
from ..context import as_settings
from ..interop.dtypes import dtype_name
from ..operation import Operation
from ..sizes import Side
from ..state import State
from .chains import Chain as Chain
from .chains import Instances
from .declaring import Declared, chain_of_frames, declare, locating_errors
from .step import Step

#: The attributes of an operation that say how its function is called.
_DESCRIBE_THE_FUNCTION = (
    "per_sample",
    "with_context",
    "fills_dst",
    "uses_global_random",
    "_sees_bytes",
    "_checks_parts",
    "_reads_metadata",
    "_needs_declared_shape",
    "_mismatch_advice",
)


class Planner:
    """Plans a loader's outputs before each epoch, and remembers the code that users' operations generated."""

    def __init__(self, recompile: bool = False) -> None:
        self._recompile, self._instances = recompile, Instances()
        self._generated: dict[tuple[int, type, str], tuple[Any, bool]] = {}

    def plan(self, chain: Chain) -> list[Step]:
        chain = chain_of_frames(chain, self._instances)
        declarations, functions = declare(chain, self._instances), []
        # All code is generated first, because that can change `per_sample` in a subclass of a built-in operation.
        for declared in declarations:
            with locating_errors(chain, declared.operation):
                functions.append(self._generate(declared))
        steps: list[Step] = []
        for declared, (function, with_indices) in zip(declarations, functions, strict=True):
            operation, later = declared.operation, declarations[len(steps) + 1 :]
            with locating_errors(chain, operation):
                if isinstance(operation, Branching):
                    _check_branch(later[: operation._skip], declared.before)
                if isinstance(operation, BuiltinOperation):
                    run = itertools.takewhile(lambda other: other.per_sample, later)
                    operation._writes_batch = all(other.allocation is None for other in run)
                settings = operation.settings() if operation.with_context else None
                members = settings.items() if isinstance(settings, dict) else ()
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
                        settings=as_settings(settings),
                        sides_in_settings={name: value for name, value in members if isinstance(value, Side)},
                    )
                )
        return steps

    def _generate(self, declared: Declared) -> tuple[Any, bool]:
        """The operation's function, compiled if it should be, and whether it takes the samples' indices."""
        operation, after = declared.operation, declared.after
        # The stream alone is not enough: the step that repeats an operation's move on a second image has it too.
        key = declared.stream, type(operation), f"{declared.before} to {after}"
        if self._recompile or key not in self._generated:
            function = operation.generate_code()
            if not callable(function):
                raise PipelineError(f"generate_code must return a function, not {function!r}")
            with_indices = bool(getattr(function, "with_indices", False))
            if isinstance(operation, BuiltinOperation) and is_builtin_code(function):
                return function, with_indices  # It is not kept, since it may refer to this epoch's settings.
            compiled = Compiler.compile(function, cache=operation.cache_code) if after.jit_mode else function
            self._generated[key] = compiled, with_indices
        if isinstance(operation, BuiltinOperation):
            # A user's subclass has brought its own function, which the inherited attributes do not describe.
            for name in itertools.filterfalse(operation._is_overridden, _DESCRIBE_THE_FUNCTION):
                setattr(operation, name, getattr(Operation, name))
        return self._generated[key]


def _check_branch(children: Sequence[Declared], before: State) -> None:
    """Refuse a branch that some samples could not skip."""
    if before._is_text:
        raise PipelineError(
            "it cannot choose among steps for text. Draw inside the function: "
            "PythonTransform(lambda text, rng: change(text) if rng.random() < p else text)"
        )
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
