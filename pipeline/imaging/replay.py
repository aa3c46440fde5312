"""Where an image's moves take its points, for decoders whose values are coordinates and not pixels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ..context import Context
from ..jit.draws import Key
from ..jit.kernels import brief_kernel, inline, routine
from ..memory import FRAMES, ROW
from ..moves import AFFINE, FLIP_ACROSS, FLIP_DOWN, GATE, MOVE, SHIFT
from ..simd.scalars import i64
from ..simd.span import Span, span_at
from .frames import Stretch, placement_of, visible
from .moving import is_taken, matrix_of, shift_of
from .warp import Matrix, applied, inverted

#: Stands in for the offset of an image's size in its row, where the size is in the settings instead.
NO_RECORD = -1


class MoveTable(NamedTuple):
    """The members that every follower has in its settings."""

    #: The address and the length of a `move_table`.
    moves: int
    num_moves: int
    #: Where the followed image's stored size is in a sample's row or, if that is NO_RECORD, the size itself.
    image_size_offset: int
    image_height: int
    image_width: int


@inline
def image_size_of(settings: Any, storage_state: Array, sample: int) -> tuple[int, int]:
    """The stored height and width of the image that is followed, or zeros if none is."""
    if settings.image_size_offset == NO_RECORD:
        return settings.image_height, settings.image_width
    size = span_at(storage_state[sample, ROW] + settings.image_size_offset, 2, np.uint32)
    if not (0 < size[0] < 2**31 and 0 < size[1] < 2**31):
        raise CorruptDatasetError("the image's record does not fit the file's description")
    return i64(size[0]), i64(size[1])


@routine
def next_taken(moves: Span, number: int, key: Key) -> int:
    """The position of the first move from `number` on that changes the sample with this key, or else `len(moves)`."""
    while number < len(moves):
        move = moves[number]
        if move.kind in (GATE, FLIP_ACROSS, FLIP_DOWN) and not is_taken(move, key ^ move.stream):
            number += move.skip
        elif move.kind != GATE:
            break
        number += 1
    return number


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


def replay(sample: int, storage_state: Array, context: Context) -> tuple[Matrix, tuple[int, int], tuple[int, int]]:
    """Gives `(matrix, stored_size, size)` for the sample at this position, in compiled code or in Python.

    The matrix (a, b, c, d, e, f) takes the point (x, y) of the stored image to (ax + by + c, dx + ey + f) in the
    output. The sizes are the (height, width) of those two, without the batch's padding, or zeros if none is followed.
    """
    settings = context.settings
    size = int(settings["image_size_offset"]), int(settings["image_height"]), int(settings["image_width"])
    table = MoveTable(int(settings["moves"]), int(settings["num_moves"]), size[0], size[1], size[2])
    return _replay_all(table, storage_state, sample, context.keys[sample])


@overload(replay, strict=False)  # type: ignore[untyped-decorator]
def _compiled_replay(sample: Any, storage_state: Any, context: Any) -> Any:
    return replay


@brief_kernel
def _replay_all(
    table: MoveTable, storage_state: Array, sample: int, key: Key
) -> tuple[Matrix, tuple[int, int], tuple[int, int]]:
    height, width = stored = image_size_of(table, storage_state, sample)
    moves, total = span_at(table.moves, table.num_moves, MOVE), Matrix(1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
    number = next_taken(moves, 0, key)
    while number < len(moves):
        move = moves[number]
        matrix, height, width, _ = replay_move(move, height, width, key ^ move.stream, storage_state[sample, FRAMES])
        total, number = _composed(matrix, total), next_taken(moves, number + 1, key)
    return total, stored, (height, width)


@inline
def _composed(second: Matrix, first: Matrix) -> Matrix:
    x, y = applied(second, first.c, first.f)
    a, b = second.a * first.a + second.b * first.d, second.a * first.b + second.b * first.e
    return Matrix(a, b, x, second.d * first.a + second.e * first.d, second.d * first.b + second.e * first.e, y)
