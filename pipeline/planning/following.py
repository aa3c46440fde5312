"""How masks and boxes follow an image: their decoders replay its moves, with its random keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...dataset_format.common.errors import PipelineError, UsageError
from ..branching import Branching
from ..builtin import BuiltinOperation
from ..moves import Move
from ..operation import Operation, StoredField
from .chains import OperationUse, is_unmodified


class FollowedImage(NamedTuple):
    """All that happens to the geometry of an image output."""

    output: str
    source: StoredField
    moves: Sequence[Move]


class Follower(BuiltinOperation):
    """A decoder whose values are measured on an image."""

    #: The name of an image output; True for the only one, if there is any; False for none.
    follow: str | bool = True
    _route: FollowedImage | None = None

    def _set_follow(self, follow: Any) -> None:
        if not isinstance(follow, str | bool):
            raise UsageError(f"follow must be the name of an image output, True or False, not {follow!r}")
        self.follow = follow


def moves_of(operation: Operation, stream: int) -> tuple[Move, ...]:
    move = operation._move() if isinstance(operation, BuiltinOperation) and is_unmodified(operation) else None
    return () if move is None else (move._replace(stream=stream),)


def check_replayable(output: str, uses: Sequence[OperationUse]) -> None:
    for use in uses:
        operation = use.operation
        if isinstance(operation, Branching):
            for _, children in use.branches:
                check_replayable(output, children)
        elif not (_has_move(operation) or _keeps_geometry(operation)):
            raise PipelineError(
                f"it cannot follow {output!r} past {type(operation).__name__}, which may move pixels in a way that "
                "cannot be replayed. If that operation leaves every pixel in its place, set its keeps_geometry to "
                "True. Otherwise use Stoker's geometric transforms, or pass follow=False for the values as stored"
            )


def _has_move(operation: Operation) -> bool:
    if not (isinstance(operation, BuiltinOperation) and is_unmodified(operation)):
        return False
    return type(operation)._move is not BuiltinOperation._move


def _keeps_geometry(operation: Operation) -> bool:
    """Our word for an operation does not cover a subclass that replaces its code."""
    if not operation.keeps_geometry or is_unmodified(operation) or "keeps_geometry" in vars(operation):
        return operation.keeps_geometry
    promiser = next(kind for kind in type(operation).__mro__ if "keeps_geometry" in vars(kind))
    return not promiser.__module__.startswith("stoker.")
