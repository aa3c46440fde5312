"""Where a pipeline branches: `RandomApply` and `RandomChoice` for some samples, and `Fork` for another output.

The planner turns a random choice into a flat list of steps. Each branch is preceded by a *gate*: a step that makes
the samples that do not take the branch skip over it.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..dataset_format.common.arguments import probability, real_number
from ..dataset_format.common.errors import UsageError
from ..dataset_format.common.memory import Array
from .builtin import BuiltinOperation
from .context import SKIP, Context
from .interop.dtypes import is_tensor
from .jit.draws import uniform
from .jit.kernels import kernel
from .operation import Operation, wrapping_advice
from .state import Allocation, State


class Branch(NamedTuple):
    probability: float
    operations: Sequence[Operation]


class Branching(BuiltinOperation):
    """Sends each sample through at most one of its branches. The planner makes a copy of it for each gate."""

    per_sample = True
    with_context = True
    _sees_bytes = True

    #: A sample takes the gate's branch if its first draw is in this range. Otherwise it skips the next `_skip` steps.
    _chance = (0.0, 0.0)
    _skip = 0

    @abstractmethod
    def _branches(self) -> list[Branch]:
        """The branches, whose probabilities sum to at most 1."""

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        return pass_gate

    def settings(self) -> dict[str, Any]:
        return {"low": float(self._chance[0]), "high": float(self._chance[1]), "skip": self._skip}

    def _describe(self) -> str:
        steps = "step" if self._skip == 1 else f"{self._skip} steps"
        return f"{type(self).__name__}: the next {steps} for {self._chance[1] - self._chance[0]:.0%} of samples"


class RandomApply(Branching, builtin="RandomApply"):
    """Takes each sample through all of `transforms` with probability `p`, and otherwise through none.

    They are per-sample operations that together keep the shape and the dtype. Around one `MixUp` or
    `CutMix`, or a `RandomChoice` of those, it decides once for each batch.
    """

    def __init__(self, transforms: Sequence[Operation], p: float = 0.5) -> None:
        self.transforms, self.p = _operations(transforms), p
        self._branches()

    def _branches(self) -> list[Branch]:
        return [Branch(probability("p", self.p), self.transforms)]


class RandomChoice(Branching, builtin="RandomChoice"):
    """Takes each sample through one of `transforms`, chosen with the weights `p`, which by default are equal.

    They are per-sample operations that keep the shape and the dtype. Among `MixUp` and `CutMix`, it
    chooses once for each batch.
    """

    def __init__(self, transforms: Sequence[Operation], p: Sequence[float] | None = None) -> None:
        self.transforms, self.p = _operations(transforms), p
        self._branches()

    def _branches(self) -> list[Branch]:
        given = [1.0] * len(self.transforms) if self.p is None else self.p
        weights = [real_number("p", weight, 0) for weight in given] if isinstance(given, Iterable) else []
        if len(weights) != len(self.transforms) or not any(weights):
            raise UsageError(
                f"p must hold a weight for each of the {len(self.transforms)} transforms, not all zero; got {self.p!r}"
            )
        return [Branch(weight / sum(weights), [child]) for weight, child in zip(weights, self.transforms, strict=True)]


def _operations(transforms: Any) -> list[Operation]:
    if not isinstance(transforms, Sequence) or not transforms:
        raise UsageError(f"transforms must be a list of at least one operation, not {transforms!r}")
    for transform in transforms:
        if not isinstance(transform, Operation):
            rule = "transforms must be instances of stoker.pipeline.Operation"
            raise UsageError(f"{rule}, and {transform!r} is not{wrapping_advice(transform)}")
    return list(transforms)


@kernel
def pass_gate(batch: Array, dst: None, context: Context) -> Array:
    for sample in range(len(batch)):
        if not context.settings.low <= uniform(context.keys[sample], 0) < context.settings.high:
            context.errors[sample, 0], context.errors[sample, 1] = SKIP, context.settings.skip
    return batch


class Fork(BuiltinOperation, builtin="Fork"):
    """Marks the place where the output `branch` starts from the data of the output `owner`.

    Both outputs list it and every operation before it, but only the owner runs those. The branch gets a copy.
    """

    keeps_geometry = True
    takes_any_size = True
    _takes_text_or_dict = True

    def __init__(self, owner: str, branch: str) -> None:
        self.owner, self.branch = owner, branch

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        # The batch is copied because later steps of either output may change it in place.
        return lambda batch, dst: batch.clone() if is_tensor(batch) else copy.deepcopy(batch)

    def _describe(self) -> str:
        return f"a copy from {self.owner!r}"
