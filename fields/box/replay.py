"""How coordinates follow an image: each of its moves becomes a matrix. Boxes and keypoints share this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array
from ...pipeline.context import Context
from ...pipeline.imaging.frames import placement_of
from ...pipeline.imaging.placing import TILES, mosaic_source, mosaic_tile
from ...pipeline.imaging.replay import image_size_of, next_taken, replay_move, replay_stretches
from ...pipeline.imaging.warp import Matrix
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.memory import FRAMES
from ...pipeline.moves import CONSTANT, MOSAIC, MOVE, PADDING_MODES, WHOLE
from ...pipeline.simd.span import span_at
from ..builtin_decoder import FollowingDecoder

_ANYWHERE = -np.inf, -np.inf, np.inf, np.inf


class CoordinateDecoder(FollowingDecoder):
    """A decoder of objects that are placed by coordinates. Each object has a row, which it keeps whatever happens."""

    _gives_pixels = False
    #: What messages call the objects.
    _objects: ClassVar[str]

    def _declare_rows(self, row_size: int) -> int:
        """Check that the image's moves can be followed, and return the number of rows in a sample."""
        self._moves = [] if self._followed is None else self._followed.moves
        for mode in {move.padding_mode for move in self._moves} - {CONSTANT}:
            raise PipelineError(
                f"{self._objects} cannot follow padding_mode={PADDING_MODES[mode]!r}, which repeats objects. "
                "Use 'constant'"
            )
        self._mosaic = None if self._followed is None else self._followed.mosaic
        self._tiles = 1 if self._mosaic is None else TILES
        if self._mosaic is not None:  # A mosaic has the objects of other samples, so the kernel needs the batch.
            self.per_sample = False
        return self._tiles * max(min(self._entry.range_of("count").high, self._entry.size_range.high // row_size), 1)

    def _coordinate_settings(self) -> dict[str, Any]:
        mosaic = len(self._moves) if self._mosaic is None else self._mosaic
        return {**self._following_settings(self._moves), "tiles": self._tiles, "mosaic": mosaic}

    def _code(self, decode: Callable[..., Any]) -> Callable[..., Any]:
        """The kernel or, for whole batches, a function that gives it each sample as bytes, as the workers do."""

        def decode_batch(indices: Array, dst: Any, *arguments: Any) -> Any:
            decode(indices, tuple(each.reshape(len(each), -1).view(np.uint8) for each in dst), *arguments)
            return dst[0]

        return decode if self._mosaic is None else decode_batch


class MosaicTile(NamedTuple):
    """One image in the output of a sample. Only a mosaic has others than the sample's own, which is number 0."""

    #: The positions in the batch of the sample, and of the one that the image comes from. That may be NO_SOURCE.
    sample: int
    source: int
    number: int


@inline
def tile_of(context: Context, sample: int, number: int) -> MosaicTile:
    settings = context.settings
    if not number:
        return MosaicTile(sample, sample, number)
    move = span_at(settings.moves, settings.num_moves, MOVE)[settings.mosaic]
    source = mosaic_source(move, context.keys[sample] ^ move.stream, number, sample, len(context.keys))
    return MosaicTile(sample, source, number)


class Mapping2D(NamedTuple):
    """What one move does to the coordinates of one tile."""

    #: It takes a point before the move to its place after the move.
    matrix: Matrix
    #: The size of the image after the move. It is 0 by 0 if there are no more moves, or no image is followed.
    height: int
    width: int
    #: The (left, top, right, bottom) of the output that the image may cover.
    drawn: tuple[int, int, int, int]
    #: Likewise, but before the move: a box is dropped unless its centre lies inside this.
    centres: tuple[float, float, float, float]
    kind: int
    #: The position of the next move in the table.
    next_move: int


@inline
def first_mapping(record: Any, context: Context, storage_state: Array, tile: MosaicTile) -> Mapping2D:
    """The mapping from the stored coordinates, which lie on their own canvas, to the stored image's pixels."""
    height, width = image_size_of(context.settings, storage_state, tile.source)
    across, down = width / (record.width or width or 1), height / (record.height or height or 1)
    return Mapping2D(
        Matrix(across, 0.0, 0.0, 0.0, down, 0.0), height, width, (0, 0, width, height), _ANYWHERE, WHOLE, 0
    )


@routine
def next_mapping(last: Mapping2D, context: Context, storage_state: Array, tile: MosaicTile) -> Mapping2D:
    """The mapping of the next move that happens to this tile."""
    settings, frames = context.settings, storage_state[tile.source, FRAMES]
    moves, centres = span_at(settings.moves, settings.num_moves, MOVE), _ANYWHERE
    number = next_taken(moves, last.next_move, _key_at(last.next_move, context, tile))
    if number == len(moves):
        return Mapping2D(last.matrix, 0, 0, last.drawn, centres, WHOLE, number)
    move = moves[number]
    key = _key_at(number, context, tile) ^ move.stream
    if move.kind == MOSAIC:
        height, width = image_size_of(settings, storage_state, tile.source)
        down, across = mosaic_tile(moves[0], move, key, tile.number, height, width)
        matrix, height, width, drawn = replay_stretches(down, across, move.height, move.width)
    else:
        matrix, height, width, drawn = replay_move(move, last.height, last.width, key, frames)
    if move.needs_centres:
        down, across, _, _ = placement_of(move, last.height, last.width, key, frames)
        centres = float(across.low), float(down.low), float(across.low + across.extent), float(down.low + down.extent)
    return Mapping2D(matrix, height, width, drawn, centres, move.kind, number + 1)


@inline
def _key_at(number: int, context: Context, tile: MosaicTile) -> Any:
    """Before a mosaic, each tile was moved as a sample of its own. From there on, all move with the mosaic's sample."""
    return context.keys[tile.source if number < context.settings.mosaic else tile.sample]


@inline
def determinant(matrix: Matrix) -> float:
    """The factor by which the matrix scales areas. It is negative if the matrix mirrors."""
    return matrix.a * matrix.e - matrix.b * matrix.d
