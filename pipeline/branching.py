"""Operations that only some samples take. The planner lays them out in line, each branch behind a gate.

`Fork`: the place where another output starts from this one's data.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..dataset_format.common.memory import Array
from .builtin import BuiltinOperation
from .context import SKIP, Context
from .interop.dtypes import is_tensor
from .jit.draws import uniform
from .jit.kernels import kernel
from .operation import Operation
from .state import Allocation, State


class Branch(NamedTuple):
    probability: float
    operations: Sequence[Operation]


class Branching(BuiltinOperation):
    """A sample takes at most one of the branches. As a step, a copy of this is the gate of one branch."""

    per_sample = True
    with_context = True
    _sees_bytes = True

    #: The gate opens if draw 0 is in this range. Otherwise the sample skips `_skip` steps.
    _chance = (0.0, 0.0)
    _skip = 0

    @abstractmethod
    def _branches(self) -> list[Branch]:
        """Their probabilities sum to at most 1."""

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        return pass_gate

    def settings(self) -> dict[str, Any]:
        return {"low": float(self._chance[0]), "high": float(self._chance[1]), "skip": self._skip}

    def _describe(self) -> str:
        steps = "step" if self._skip == 1 else f"{self._skip} steps"
        return f"{type(self).__name__}: the next {steps} for {self._chance[1] - self._chance[0]:.0%} of samples"


@kernel
def pass_gate(batch: Array, dst: None, context: Context) -> Array:
    for sample in range(len(batch)):
        if not context.settings.low <= uniform(context.keys[sample], 0) < context.settings.high:
            context.errors[sample, 0], context.errors[sample, 1] = SKIP, context.settings.skip
    return batch


class Fork(BuiltinOperation):
    """Both chains hold it and all before it. Only the owner runs those; the other output starts with a copy."""

    keeps_geometry = True

    def __init__(self, owner: str, branch: str) -> None:
        self.owner, self.branch = owner, branch

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        # Either side may go on to change its batch in place.
        return lambda batch, dst: batch.clone() if is_tensor(batch) else copy.deepcopy(batch)

    def _describe(self) -> str:
        return f"a copy from {self.owner!r}"
