"""Where an image's moves take its points, for decoders whose values are coordinates and not pixels."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..jit.draws import Key
from ..jit.kernels import inline
from ..moves import AFFINE, FLIP_ACROSS, FLIP_DOWN, SHIFT
from .frames import Stretch, placement_of, visible
from .moving import is_taken, matrix_of, shift_of
from .warp import Matrix, inverted


class Replayed(NamedTuple):
    """What one move did to one sample."""

    #: It takes a point of the image before the move to its place after the move.
    matrix: Matrix
    #: The size of the output.
    height: int
    width: int
    #: The (left, top, right, bottom) of the output, outside which the move draws nothing of the image.
    drawn: tuple[int, int, int, int]


@inline
def replay_stretches(down: Stretch, across: Stretch, height: int, width: int) -> Replayed:
    """What it does to resize a box of the image onto an output of this size."""
    scale_x, scale_y = across.size / across.extent, down.size / down.extent
    x, y = across.offset - across.low * scale_x, down.offset - down.low * scale_y
    (top, rows), (left, columns) = visible(down, height), visible(across, width)
    return Replayed(Matrix(scale_x, 0.0, x, 0.0, scale_y, y), height, width, (left, top, left + columns, top + rows))


@inline
def replay_move(move: Any, height: int, width: int, key: Key, frames: int) -> Replayed:
    """Replay a move, but no gate or mosaic, on an image of this size. `frames` is the address of its frames."""
    if move.kind < SHIFT:
        down, across, height, width = placement_of(move, height, width, key, frames)
        return replay_stretches(down, across, height, width)
    matrix = Matrix(1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
    if move.kind == AFFINE:
        matrix = inverted(matrix_of(move, key))
    elif move.kind == SHIFT:
        rows, columns = shift_of(move, key)
        matrix = Matrix(1.0, 0.0, float(columns), 0.0, 1.0, float(rows))
    elif move.kind == FLIP_ACROSS and is_taken(move, key):
        matrix = Matrix(-1.0, 0.0, float(width), 0.0, 1.0, 0.0)
    elif move.kind == FLIP_DOWN and is_taken(move, key):
        matrix = Matrix(1.0, 0.0, 0.0, 0.0, -1.0, float(height))
    height, width = move.height or height, move.width or width
    return Replayed(matrix, height, width, (0, 0, width, height))
