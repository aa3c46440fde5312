"""`Follower`, the base of every decoder whose values refer to places in an image, and what it knows of that image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import array_address
from ...dataset_format.layout import member_offset
from ..imaging.replay import NO_RECORD, MoveTable, replay
from ..moves import MOSAIC, Move, move_table
from ..operation import Operation, StoredField
from .chains import OperationUse


class FollowedImage(NamedTuple):
    """An image output that a decoder follows: its name, its stored field, and all its geometric steps."""

    output: str
    source: StoredField
    moves: Sequence[Move]
    #: The height and width of an image that is stored as an array. An `ImageField` has them in each record.
    size: tuple[int, int] | None
    #: The interpolation of the step that makes each move.
    interpolations: Sequence[Any]
    decoder: Any

    @property
    def mosaic(self) -> int | None:
        """The position of the move that makes a mosaic, if there is one."""
        return next((number for number, move in enumerate(self.moves) if move.kind == MOSAIC), None)

    @property
    def size_offset(self) -> int:
        """Where the stored height and width are in a sample's index row, or NO_RECORD for an array."""
        if self.size is not None:
            return NO_RECORD
        record = self.source.storage.description.record_offset(self.source.number)
        return record + member_offset(self.source.entry.record_type, "height")


class Follower(Operation):
    """The base of a decoder whose values refer to places in an image, as masks, boxes and keypoints do.

    Its function takes a `Context`, and calls `self.replay` to learn where the image's steps took those places.
    If you override `settings`, include what this class returns.

    Args:
        follow: The name of the image output. True is the only one, if there is any; False follows none.
    """

    is_decoder = True
    with_context = True
    follow: str | bool = True
    replay: Any = staticmethod(replay)

    #: False if it only describes the image. Its output then needs no field of its own.
    _reads_field = True
    #: False if its values are coordinates, which a transform of pixels could mistake for an image.
    _gives_pixels = True
    #: For a decoder of a second image, which others may follow in turn: how many times larger than the first that is.
    _image_scale: int | None = None
    #: What `follow` refers to, and this decoder's random stream. The planner sets both.
    _followed: FollowedImage | None = None
    _stream = 0

    def __init__(self, follow: str | bool = True) -> None:
        self._set_follow(follow)

    def settings(self) -> Any:
        if self._followed is not None and self._followed.mosaic is not None:
            raise PipelineError(
                f"it cannot follow {self._followed.output!r} past Mosaic, which no one matrix describes. Leave that "
                "step out, or store the values in a KeypointField, BoxField or MaskField"
            )
        return self._following_settings(() if self._followed is None else self._followed.moves)

    def _set_follow(self, follow: Any) -> None:
        if not isinstance(follow, str | bool):
            raise UsageError(f"follow must be the name of an image output, True or False, not {follow!r}")
        self.follow = follow

    def _following_settings(self, moves: Sequence[Move]) -> dict[str, Any]:
        """The settings from which a kernel finds the moves, and the stored size of the image that they start from."""
        self._table, followed = move_table(moves, self._stream), self._followed  # Kernels have only its address.
        offset, size = (NO_RECORD, None) if followed is None else (followed.size_offset, followed.size)
        return MoveTable(array_address(self._table), len(moves), offset, *size or (0, 0))._asdict()

    def _expansion(self, use: OperationUse) -> list[OperationUse]:
        """The steps that run in place of this `use` of it. It is called before declaring, with `_followed` set."""
        return [use]
