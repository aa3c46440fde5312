"""The plane decoder of coefficient tiles: it decodes the tiles under a crop, a row of them at a time.

A crop that shrinks by four or more is decoded at a reduced size, from the lowest 4×4 or 2×2 frequencies of each block,
which are the first in each tile. Nothing in the value is trusted: a wrong one gives an error or wrong pixels, never a
stray access.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...pipeline.imaging.bands import BAND_ROWS
from ...pipeline.imaging.decoding import (
    OPEN,
    Area,
    add_plane,
    crop_axes,
    decoding_at,
    scratch_of,
    stored_value,
    strip_of,
)
from ...pipeline.imaging.filters import ALL, sample_range
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.jit.linking import linked
from ...pipeline.parts import check_parts
from ...pipeline.simd.access import load, prefetch, store
from ...pipeline.simd.packed import join
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, address_of, cast, copy, span_of
from ...pipeline.simd.vector import splat
from .coefficients import (
    CHROMA,
    FREQUENCIES,
    HALF_ROWS,
    HEADER,
    HEADER_SIZE,
    LONGEST_TILE,
    LUMA,
    MOST_SUBSAMPLING,
    QUANTISERS_SIZE,
    TILE_COLUMNS,
    tile_grid,
)
from .groups import MARGIN, PAIR, unpack_pair
from .integer_idct import GAINS, transform_eight, transform_four, transform_two

_tile_grid = inline(tile_grid)

#: What a plane's strips need to know of the header: where the plane's offsets start, and its tiles in each row.
_GRID = np.dtype([("offsets_start", "i8"), ("columns", "i8")])

# The scratch memory holds the grids; 64 vectors each for a tile's frequencies, for the inverse DCT's first pass, and
# for the factors of both planes; and a copy of any tile that lies too near the value's end to be read in place.
_VECTORS_SIZE = 64 * PAIR * 2
_GRIDS, _FREQUENCIES, _ROWS, _FACTORS, _SPARE_TILE = 0, 64, *(64 + n * _VECTORS_SIZE for n in (1, 2, 4))

#: For each frequency in a tile's order, where its vector goes.
_SLOTS = FREQUENCIES.astype(np.uint16) * PAIR
_CACHE_LINE = 64
_MOST_LINES = LONGEST_TILE // _CACHE_LINE


class _Run(NamedTuple):
    """Neighbouring tiles of one row, and where their pixels go."""

    data: Span
    offsets: Span  # From the first tile's on.
    num_tiles: int
    ahead: int  # How many offsets further on the tiles are that will be needed next.
    factors: Span
    kept: int
    out: Span
    step: int  # From one column of pixels to the next.
    half_step: int  # From the pixels of a tile's first half to those of its second.


@linked
def decode_coefficient_tiles(address: int, step: int) -> int:
    if step == OPEN:
        _open(decoding_at(address))
    else:
        _decode_strip(decoding_at(address), step)
    return 0


@inline
def _open(job: Any) -> None:
    value = stored_value(job)
    check_parts(value, 0, HEADER_SIZE + 3 * QUANTISERS_SIZE)
    components, across, down = _checked_header(job, value.data)
    start = HEADER_SIZE + components * QUANTISERS_SIZE
    for number in range(2 if components == 3 and job.channels > 1 else 1):
        rows, columns = _tile_grid(job.height, job.width, across, down, number)
        grid = cast(scratch_of(job)[_GRIDS:], _GRID)[number]
        grid.offsets_start, grid.columns = start, columns
        start += 4 * rows * columns
        if start + 4 > len(value.data):
            raise CorruptDatasetError("the coefficient tiles are cut short")
        _make_factors(cast(value.data[HEADER_SIZE:], np.uint16), number, _factors_of(job, number))
        _add_tiles_under_crop(job, number, across if number == CHROMA else 1, down if number == CHROMA else 1)
        _prefetch_first_row(job, number)


@inline
def _checked_header(job: Any, data: Span) -> tuple[int, int, int]:
    """The number of components, and the subsampling across and down."""
    if len(data) < HEADER_SIZE:
        raise CorruptDatasetError("the coefficient tiles are cut short")
    header = cast(data, HEADER)[0]
    components, across, down = i64(header.components), i64(header.subsampling_x), i64(header.subsampling_y)
    is_valid = (components == 1 or components == 3) and min(across, down) >= 1
    if not (is_valid and max(across, down) <= (MOST_SUBSAMPLING if components == 3 else 1)):
        raise CorruptDatasetError("the header of the coefficient tiles is invalid")
    if header.height != job.height or header.width != job.width:
        raise CorruptDatasetError("the coefficient tiles do not have the size that the image's record gives")
    return components, across, down


@inline
def _factors_of(job: Any, number: int) -> Span:
    start = _FACTORS + number * _VECTORS_SIZE
    return cast(scratch_of(job)[start : start + _VECTORS_SIZE], np.int16)


@inline
def _make_factors(quantisers: Span, number: int, factors: Span) -> None:
    """The vectors that dequantise each frequency of a plane. Chroma's halves have the quantisers of Cb and of Cr."""
    for n in range(64):
        first, second, gain = quantisers[64 * number + n], quantisers[128 * number + n], span_of(GAINS)[n]
        store(factors, n * PAIR, join(splat(first * gain, np.int16, 8), splat(second * gain, np.int16, 8)))


@inline
def _tile_size(number: int, kept: int) -> tuple[int, int]:
    """The rows and columns of samples that a tile decodes to."""
    return kept * HALF_ROWS * (2 if number == LUMA else 1), kept * TILE_COLUMNS


@inline
def _add_tiles_under_crop(job: Any, number: int, across: int, down: int) -> None:
    # A subsampled plane shrinks less than luma does, and so keeps more samples of each block.
    kept = ALL if max(across, down) > 2 else min(job.kept * max(across, down), ALL)
    (rows, columns), (full_rows, full_columns) = _tile_size(number, kept), _tile_size(number, ALL)
    top, bottom = sample_range(crop_axes(job)[0], down, job.height)
    left, right = sample_range(crop_axes(job)[1], across, job.width)
    top, bottom = top // full_rows, -(-bottom // full_rows)
    left, right = left // full_columns, -(-right // full_columns)
    area = Area(top * rows, left * columns, (bottom - top) * rows, (right - left) * columns)
    add_plane(job, area, 1 if number == LUMA else 2, max(rows, BAND_ROWS), across, down, kept)


@inline
def _first_offset(job: Any, number: int, row: int) -> int:
    """Where in the value the offset of the plane's leftmost tile is, for the tiles at this row of samples."""
    plane, grid = job.planes[number], cast(scratch_of(job)[_GRIDS:], _GRID)[number]
    rows, columns = _tile_size(number, plane.kept)
    return i64(grid.offsets_start + 4 * (row // rows * grid.columns + plane.left // columns))


@inline
def _prefetch_first_row(job: Any, number: int) -> None:
    """These tiles then arrive while the resize makes its filters."""
    plane, data = job.planes[number], stored_value(job).data
    offsets = cast(data[_first_offset(job, number, plane.top) :], np.uint32)
    size = offsets[plane.columns // _tile_size(number, plane.kept)[1]] - offsets[0]
    _prefetch(data, offsets[0], min(size // _CACHE_LINE + 1, _MOST_LINES))


@inline
def _decode_strip(job: Any, number: int) -> None:
    plane, grid, value = job.planes[number], cast(scratch_of(job)[_GRIDS:], _GRID)[number], stored_value(job)
    (rows, columns), bottom = _tile_size(number, plane.kept), plane.top + plane.rows
    count, step = plane.columns // columns, plane.channels * BAND_ROWS
    # Cr lies beside Cb. The lower half of a luma tile is the next band or, if it is reduced, further down in this one.
    half_step = BAND_ROWS if number == CHROMA else plane.stride if plane.kept == ALL else rows // 2
    for row in range(plane.row, min(plane.row + plane.strip_rows, bottom), rows):
        start = _first_offset(job, number, row)
        offsets, out = cast(value.data[start:], np.uint32), strip_of(plane)[row - plane.row :]
        check_parts(value, start, start + 4 * (count + 1))
        check_parts(value, offsets[0], offsets[count])
        ahead = grid.columns if row + rows < bottom else 0
        run = _Run(value.data, offsets, count, ahead, _factors_of(job, number), plane.kept, out, step, half_step)
        _decode_run(run, scratch_of(job))


@routine
def _decode_run(run: _Run, scratch: Span) -> None:
    frequencies, rows = cast(scratch[_FREQUENCIES:_ROWS], np.int16), cast(scratch[_ROWS:_FACTORS], np.int16)
    wanted = filled = run.kept * run.kept
    lines = _lines_of_tile(run.offsets[run.ahead :], run.num_tiles, run.kept)
    for number in range(run.num_tiles):
        # A crop skips part of each row of tiles, so the CPU cannot foresee where the next row starts.
        _prefetch(run.data, run.offsets[number + run.ahead], lines)
        tile, size = _tile_at(run.data, run.offsets[number], run.offsets[number + 1], scratch[_SPARE_TILE:])
        count = _unpack_tile(tile, size, wanted, run.factors, frequencies)
        for n in range(count, filled):  # Beyond these, the tile before left zeros.
            store(frequencies, span_of(_SLOTS)[n], splat(0, np.int16, PAIR))
        filled, out = count, run.out[number * TILE_COLUMNS * run.kept * run.step :]
        if run.kept == ALL:
            _transform_whole(frequencies, count, rows, out, run.half_step)
        elif run.kept == 4:
            transform_four(frequencies, rows, out, run.step, run.half_step)
        else:
            transform_two(frequencies, out, run.step, run.half_step)


@inline
def _lines_of_tile(offsets: Span, count: int, kept: int) -> int:
    """About how many cache lines of each of these tiles will be read. A reduced decoding reads only their starts."""
    lines = (offsets[count] - offsets[0]) // (count * _CACHE_LINE) + 2
    return i64(min(lines, _MOST_LINES if kept == ALL else 2 + kept // 2))


@inline
def _prefetch(data: Span, start: int, lines: int) -> None:
    """Any address is harmless, so `start` need not have been checked."""
    for line in range(lines):
        prefetch(address_of(data) + start + line * _CACHE_LINE)


@inline
def _transform_whole(frequencies: Span, count: int, rows: Span, out: Span, half_step: int) -> None:
    """Each of these calls is compiled for its own constants. Smooth chroma tiles end within the lowest 4×4."""
    if half_step != BAND_ROWS:
        transform_eight(frequencies, 8, rows, out, BAND_ROWS, half_step)
    elif count > 4 * 4:
        transform_eight(frequencies, 8, rows, out, 2 * BAND_ROWS, BAND_ROWS)
    else:
        transform_eight(frequencies, 4, rows, out, 2 * BAND_ROWS, BAND_ROWS)


@inline
def _tile_at(data: Span, start: int, stop: int, spare: Span) -> tuple[Span, int]:
    """Memory that has the tile at `MARGIN`, and can be read as far as any widths lead; and the tile's size."""
    if not MARGIN <= start < stop <= len(data):
        raise CorruptDatasetError("the offsets of the coefficient tiles are invalid")
    if start + LONGEST_TILE + MARGIN <= len(data):
        return data[start - MARGIN :], stop - start
    copy(data[start:stop], spare[MARGIN:])
    return spare, stop - start


@inline
def _unpack_tile(tile: Span, size: int, wanted: int, factors: Span, frequencies: Span) -> int:
    """Dequantise up to `wanted` frequencies, and return how many of them the tile holds."""
    stored, widths = tile[MARGIN], tile[MARGIN + 1 :]
    count, at = min(stored, wanted), MARGIN + 1 + min(stored, 64)
    for n in range(count):
        values, at = unpack_pair(tile, at, widths[n])
        store(frequencies, span_of(_SLOTS)[n], values * load(factors, n * PAIR, PAIR))
    if stored > 64 or at > MARGIN + size:
        raise CorruptDatasetError("a coefficient tile is longer than its offsets allow")
    return count
