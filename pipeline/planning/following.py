"""How masks and boxes follow an image: their decoders repeat its geometric steps, with its random keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...dataset_format.common.errors import PipelineError, UsageError
from ..branching import Branching
from ..builtin import BuiltinOperation, is_unmodified
from ..moves import Move
from ..operation import Operation, StoredField
from .chains import OperationUse


class FollowedImage(NamedTuple):
    """An image output that a decoder follows: its name, its stored field, and all its geometric steps."""

    output: str
    source: StoredField
    moves: Sequence[Move]


class Follower(BuiltinOperation):
    """A decoder whose values, such as masks or boxes, refer to places in an image."""

    #: The name of the image output to follow. True means the loader's only image, if it has one, and False means none.
    follow: str | bool = True
    #: What `follow` refers to, which the planner sets.
    _followed: FollowedImage | None = None

    def _set_follow(self, follow: Any) -> None:
        if not isinstance(follow, str | bool):
            raise UsageError(f"follow must be the name of an image output, True or False, not {follow!r}")
        self.follow = follow


def moves_of(operation: Operation, stream: int) -> tuple[Move, ...]:
    move = operation._move() if is_unmodified(operation) else None
    return () if move is None else (move._replace(stream=stream),)


def check_replayable(output: str, uses: Sequence[OperationUse]) -> None:
    """Refuse an image's pipeline if one of its operations may move pixels without describing how."""
    for use in uses:
        operation = use.operation
        if isinstance(operation, Branching):
            for _, children in use.branches:
                check_replayable(output, children)
        elif not _can_be_followed(operation):
            raise PipelineError(
                f"it cannot follow {output!r} past {type(operation).__name__}, which may move pixels in a way that "
                "cannot be replayed. If that operation leaves every pixel in its place, set its keeps_geometry to "
                "True. Otherwise use Stoker's geometric transforms, or pass follow=False for the values as stored"
            )


def _can_be_followed(operation: Operation) -> bool:
    """A subclass that replaces a built-in operation's code must set `keeps_geometry` itself."""
    if is_unmodified(operation):
        return operation.keeps_geometry or type(operation)._move is not BuiltinOperation._move
    is_inherited = isinstance(operation, BuiltinOperation) and not operation._is_overridden("keeps_geometry")
    return operation.keeps_geometry and ("keeps_geometry" in vars(operation) or not is_inherited)
