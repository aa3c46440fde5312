"""`RandomApply` and `RandomChoice`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ...dataset_format.common.arguments import probability, real_number
from ...dataset_format.common.errors import UsageError
from ..branching import Branch, Branching
from ..operation import Operation


class RandomApply(Branching):
    """Takes each sample through all of `transforms` with probability `p`, and otherwise through none.

    They are per-sample operations that together keep the shape and the dtype. Around one `MixUp` or
    `CutMix`, or a `RandomChoice` of those, it decides once for each batch.
    """

    def __init__(self, transforms: Sequence[Operation], p: float = 0.5) -> None:
        self.transforms, self.p = _operations(transforms), p
        self._branches()

    def _branches(self) -> list[Branch]:
        return [Branch(probability("p", self.p), self.transforms)]


class RandomChoice(Branching):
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
            raise UsageError(f"transforms must be instances of stoker.pipeline.Operation, and {transform!r} is not")
    return list(transforms)
