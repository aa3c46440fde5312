"""Decoding the part of a JPEG that lies under a crop.

The MCUs under the crop are divided into runs, each of which starts at an entry of the index. Four readers decode one
run each. When a reader finishes, its blocks go through the inverse DCT while they are still in cache, and it takes the
next run. Neither the index nor the JPEG is trusted: wrong ones give an error or wrong pixels, never a stray access.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...pipeline.imaging.decoding import SCRATCH_SIZE, add_decoded_plane, decoding_at, scratch_of, stored_value
from ...pipeline.imaging.filters import ALL
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.jit.linking import linked
from ...pipeline.parts import check_parts
from ...pipeline.simd.access import prefetch, store
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, address_of, cast, clear, span_at
from ...pipeline.simd.target import LANES
from ...pipeline.simd.vector import splat
from .entropy import read_until_one_stops
from .huffman import build_multi_symbol_tables, build_tables
from .idct import Planes, discard, make_planes, make_scales, set_target, transform_group
from .markers import ENTRY, HEADER, HEADER_SIZE
from .scan import Grid, component_of, grid_of, unstuff
from .states import IDLE_STATE, START_STATE, block_start, build_states, last_state
from .workspace import (
    GROUP,
    GROUP_LENGTH,
    MOST_BLOCKS,
    NUM_READERS,
    NUM_STATES,
    SPARE_BLOCKS,
    STREAM_LENGTH,
    codes_in,
    coefficients_in,
    readers_in,
    scales_in,
    stream_in,
    symbols_in,
    targets_in,
)

# Longer runs restart the hot loop less often; shorter ones keep the coefficients in the first-level cache.
_BLOCKS_PER_RUN = 24
# A reader is stopped up to two symbols late, and a symbol with its value takes fewer than 32 bits.
_OVERSHOOT_BITS = 2 * 32


class _Scan(NamedTuple):
    jpeg: Span
    entries: Span
    end: int
    grid: Grid
    planes: Planes
    workspace: Span


@linked
def decode_indexed_jpeg(address: int, step: int) -> int:
    """The plane decoder (see `imaging/decoding.py`). It decodes the whole crop when it opens the image."""
    job = decoding_at(address)
    value, index = stored_value(job), span_at(job.index, job.index_size, np.uint8)
    check_parts(value, 0, len(value.data))
    # The states in the workspace are kept from one image to the next, so it lies beyond what other decoders use.
    jpeg, workspace, header = value.data, scratch_of(job)[SCRATCH_SIZE:], _checked_header(index, job)
    grid, entries = grid_of(header), cast(index[HEADER_SIZE:], ENTRY)
    if len(entries) != grid.rows * grid.entries_per_row or grid.step * grid.blocks > MOST_BLOCKS:
        raise CorruptDatasetError("the JPEG's index has the wrong number of entries")
    if not build_tables(jpeg, header, symbols_in(workspace), codes_in(workspace)):
        raise CorruptDatasetError("the JPEG's Huffman tables are invalid")
    planes = make_planes(header, job)
    make_scales(jpeg, header, grid, planes, scales_in(workspace))
    build_states(workspace, grid, planes.transposed, planes.luma.kept, planes.chroma.kept)
    if planes.luma.kept < ALL:
        build_multi_symbol_tables(symbols_in(workspace), codes_in(workspace))
    _decode_runs(_Scan(jpeg, entries, i64(header.scan_end), grid, planes, workspace))
    add_decoded_plane(job, planes.luma)
    if planes.has_chroma:
        add_decoded_plane(job, planes.chroma)
    return 0


@inline
def _checked_header(index: Span, job: Any) -> Any:
    if len(index) < HEADER_SIZE:
        raise CorruptDatasetError("the JPEG's index is cut short")
    header = cast(index, HEADER)[0]
    height, width = (job.width, job.height) if job.transposed else (job.height, job.width)
    most_sampling = 2 if header.components == 3 else 1
    if not (
        header.height == height
        and header.width == width
        and (header.components == 1 or header.components == 3)
        and 1 <= header.sampling_x <= most_sampling
        and 1 <= header.sampling_y <= most_sampling
        and header.step > 0
    ):
        raise CorruptDatasetError("the JPEG's index does not describe this image")
    return header


@inline
def _decode_runs(scan: _Scan) -> None:
    """Hand out runs to the readers, and transform each run that a reader has finished, until none is left."""
    grid, planes, readers = scan.grid, scan.planes, readers_in(scan.workspace)
    first_column = planes.first_column - planes.first_column % grid.step
    run_length = max(_BLOCKS_PER_RUN // (grid.blocks * grid.step), 1) * grid.step
    for number in range(NUM_READERS):
        clear(coefficients_in(scan.workspace, number))
        readers[number].state = readers[number].stop = readers[number].count = readers[number].done = 0
    row, column, busy = planes.first_row, first_column, NUM_READERS
    while busy:
        for number in range(NUM_READERS):
            reader = readers[number]
            if reader.state == IDLE_STATE:
                reader.position = 0
            if reader.state < reader.stop:
                continue
            if reader.count and reader.position > 8 * reader.stream_length + _OVERSHOOT_BITS:
                raise CorruptDatasetError("the JPEG's data ends before its blocks do")
            _clear_overshoot(coefficients_in(scan.workspace, number), reader.done * grid.blocks)
            if reader.done == reader.count:
                if reader.count:
                    _transform_run(scan, reader, coefficients_in(scan.workspace, number))
                if row == planes.stop_row:
                    reader.state, reader.stop, reader.position, busy = IDLE_STATE, NUM_STATES, 0, busy - 1
                    continue
                _assign_run(scan, reader, row, column, min(run_length, planes.stop_column - column))
                column += run_length
                if column >= planes.stop_column:
                    row, column = row + 1, first_column
            _start_interval(scan, reader, stream_in(scan.workspace, number))
        if busy:
            read_until_one_stops(scan.workspace)


@inline
def _assign_run(scan: _Scan, reader: Any, row: int, column: int, count: int) -> None:
    grid, entries = scan.grid, scan.entries
    first = row * grid.entries_per_row + column // grid.step
    after = first + -(-count // grid.step)
    start = i64(entries[first].position)
    reader.row, reader.column, reader.count, reader.done = row, column, count, 0
    reader.source, reader.position = start >> 3, start & 7
    reader.source_end = (i64(entries[after].position) >> 3) + 1 if after < len(entries) else scan.end
    # A crop skips part of each row, which hides the next row's bytes from the CPU's own prefetcher.
    if after + grid.entries_per_row < len(entries):
        below = i64(entries[first + grid.entries_per_row].position) >> 3
        for offset in range(0, min(reader.source_end - reader.source, STREAM_LENGTH) + 64, 64):
            prefetch(address_of(scan.jpeg) + below + offset)


@inline
def _start_interval(scan: _Scan, reader: Any, stream: Span) -> None:
    """Prepare a reader to decode up to the end of its run, or up to the next restart marker if that comes first."""
    grid, count = scan.grid, reader.count - reader.done
    if grid.restart_interval:
        mcu = reader.row * grid.columns + reader.column + reader.done
        count = min(count, grid.restart_interval - mcu % grid.restart_interval)
    if reader.done:
        reader.position = 0
    reader.state = last_state(reader.done * grid.blocks) if reader.done else START_STATE
    reader.done += count
    reader.stop = last_state(reader.done * grid.blocks)
    reader.stream_length, marker = unstuff(scan.jpeg, reader.source, reader.source_end, stream)
    reader.source = marker + 2


@inline
def _clear_overshoot(coefficients: Span, blocks: int) -> None:
    """Erase what a reader stored after its last block before it was stopped."""
    for block in range(blocks, blocks + SPARE_BLOCKS):
        for row in range(8):
            store(coefficients, block_start(block) + row * LANES, splat(0, np.int16, 8))


@routine
def _transform_run(scan: _Scan, reader: Any, coefficients: Span) -> None:
    """Add the predictors to the DC differences of a finished run, then turn its blocks into pixels."""
    grid, planes, targets = scan.grid, scan.planes, targets_in(scan.workspace)
    entry = scan.entries[reader.row * grid.entries_per_row + reader.column // grid.step]
    luma, blue, red = i64(entry.predictors[0]), i64(entry.predictors[1]), i64(entry.predictors[2])
    blocks = 0
    for column in range(reader.column, reader.column + reader.count):
        if grid.restart_interval and (reader.row * grid.columns + column) % grid.restart_interval == 0:
            luma = blue = red = 0
        for block in range(grid.blocks):
            slot, component = block_start(blocks), component_of(block, grid.luma_blocks)
            if component == 0:
                coefficients[slot] = luma = luma + coefficients[slot]
            elif component == 1:
                coefficients[slot] = blue = blue + coefficients[slot]
            else:
                coefficients[slot] = red = red + coefficients[slot]
            set_target(targets[blocks], planes, grid, reader.row, column, block)
            blocks += 1
    discard(targets[blocks])
    skipped = max(planes.first_column - reader.column, 0) * grid.blocks // GROUP
    clear(coefficients[: skipped * GROUP_LENGTH])
    scales, pattern = scales_in(scan.workspace), skipped % grid.blocks
    for group in range(skipped, -(-blocks // GROUP)):
        own = coefficients[group * GROUP_LENGTH :]
        transform_group(own, scales[pattern * GROUP_LENGTH :], planes.pixels, targets[GROUP * group :])
        pattern = pattern + 1 if pattern + 1 < grid.blocks else 0
