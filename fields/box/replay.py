"""How coordinates follow an image: each of its moves becomes a matrix. Boxes and keypoints share this."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array
from ...pipeline.imaging.moving import is_taken
from ...pipeline.imaging.replay import replay_move
from ...pipeline.imaging.warp import Matrix
from ...pipeline.jit.draws import Key
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.memory import FRAMES
from ...pipeline.moves import CONSTANT, FLIP_ACROSS, FLIP_DOWN, GATE, MOVE, PADDING_MODES, WHOLE
from ...pipeline.simd.span import span_at
from ..builtin_decoder import FollowingDecoder, image_size_of


class CoordinateDecoder(FollowingDecoder):
    """A decoder of objects that are placed by coordinates. Each object has a row, which it keeps whatever happens."""

    #: What messages call the objects.
    _objects: ClassVar[str]

    def _declare_rows(self, row_size: int) -> int:
        """Check that the image's moves can be followed, and return the most objects that a sample has."""
        self._moves = [] if self._followed is None else self._followed.moves
        for mode in {move.padding_mode for move in self._moves} - {CONSTANT}:
            raise PipelineError(
                f"{self._objects} cannot follow padding_mode={PADDING_MODES[mode]!r}, which repeats objects. "
                "Use 'constant'"
            )
        return max(min(self._entry.range_of("count").high, self._entry.size_range.high // row_size), 1)


class Mapping2D(NamedTuple):
    """What one move does to the coordinates of one sample."""

    #: It takes a point before the move to its place after the move.
    matrix: Matrix
    #: The size of the image after the move. It is 0 by 0 if there are no more moves, or no image is followed.
    height: int
    width: int
    kind: int
    #: The position of the next move in the table.
    next_move: int


@inline
def first_mapping(record: Any, settings: Any, storage_state: Array, sample: int) -> Mapping2D:
    """The mapping from the stored coordinates, which lie on their own canvas, to the stored image's pixels."""
    height, width = image_size_of(settings, storage_state, sample)
    across, down = width / (record.width or width or 1), height / (record.height or height or 1)
    return Mapping2D(Matrix(across, 0.0, 0.0, 0.0, down, 0.0), height, width, WHOLE, 0)


@routine
def next_mapping(last: Mapping2D, settings: Any, own_key: Key, storage_state: Array, sample: int) -> Mapping2D:
    """The mapping of the next move that happens to this sample."""
    moves, number = span_at(settings.moves, settings.num_moves, MOVE), last.next_move
    while number < len(moves):
        move = moves[number]
        key, number = own_key ^ move.stream, number + 1
        if move.kind == GATE:
            number += 0 if is_taken(move, key) else move.skip
        elif (move.kind != FLIP_ACROSS and move.kind != FLIP_DOWN) or is_taken(move, key):
            matrix, height, width, _ = replay_move(move, last.height, last.width, key, storage_state[sample, FRAMES])
            return Mapping2D(matrix, height, width, move.kind, number)
    return Mapping2D(last.matrix, 0, 0, WHOLE, number)


@inline
def determinant(matrix: Matrix) -> float:
    """The factor by which the matrix scales areas. It is negative if the matrix mirrors."""
    return matrix.a * matrix.e - matrix.b * matrix.d
