"""Finding where blocks end, in several parts of a scan at once.

Walking a scan is one chain of dependent loads. So a stretch is cut in parts, and a scout sets out from each cut as
if an MCU began there. The guess is wrong, but Huffman codes soon fall into step. Each scout leaves a trail of
*marks*: its cursor at the end of every block. The true walk goes block by block until it stands on a mark, and
from there the trail is the very walk that it would take. A trail that it never meets only costs time.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...pipeline.kernels import inline, routine
from ...pipeline.simd.control import unlikely
from ...pipeline.simd.span import Span, cast, copy, stack_span
from .cursors import COUNT_SHIFT, FULL, bits_at, cursor_at, pass_block, pass_long_symbol, place_of, position_of, step
from .index_workspace import LONGEST_STRETCH, NUM_SCOUTS, ends_in, marks_in, scouts_in, trail_start
from .skips import STEPS_PER_LOAD

#: In fewer bits, such as those between close restart markers, the scouts would hardly fall into step.
_SHORTEST_STRETCH = 4096

_WALKER = np.dtype([("scout", "i8"), ("cursor", "i8"), ("stop", "i8"), ("bits", "u8"), ("is_stuck", "?")], align=True)
_WALKERS_SIZE = NUM_SCOUTS * _WALKER.itemsize


@routine
def find_ends(workspace: Span, previous_end: int, stop: int, blocks: int) -> Span:
    """The end of an MCU of `blocks` blocks, then those of the blocks after it, sound or not.

    These make one or more whole MCUs, of which at most the last few blocks start past the position `stop`.
    """
    ends, count, start = ends_in(workspace), 0, position_of(previous_end)
    ends[0] = previous_end
    if stop - start >= _SHORTEST_STRETCH:
        _scout(workspace, previous_end, min(stop - start, LONGEST_STRETCH) // NUM_SCOUTS)
        for number in range(NUM_SCOUTS):
            trail = marks_in(workspace)[trail_start(number) : scouts_in(workspace)[number].cursor >> COUNT_SHIFT]
            count = _follow(workspace, trail, count)
    while count == 0 or count % blocks:
        ends[count + 1] = pass_block(workspace, ends[count])
        count += 1
    return ends[: count + 1]


@inline
def _follow(workspace: Span, trail: Span, count: int) -> int:
    """Extend the ends as far as the trail goes. Returns the number of the last."""
    ends = ends_in(workspace)
    for mark in range(len(trail)):
        while place_of(ends[count]) < place_of(trail[mark]):
            ends[count + 1] = pass_block(workspace, ends[count])
            count += 1
        if place_of(ends[count]) == place_of(trail[mark]):
            copy(trail[mark + 1 :], ends[count + 1 :])
            return count + len(trail) - mark - 1
    return count


@inline
def _scout(workspace: Span, previous_end: int, share: int) -> None:
    scouts = scouts_in(workspace)
    for number in range(NUM_SCOUTS):
        start = place_of(previous_end) + cursor_at(number * share, 0, FULL)
        scouts[number].cursor = trail_start(number) << COUNT_SHIFT | start
        scouts[number].stop = position_of(start) + share
    for number in range(NUM_SCOUTS):
        while _is_busy(scouts[number]):
            _walk_until_one_stops(workspace, number)


@inline
def _is_busy(scout: Any) -> bool:
    return bool(position_of(scout.cursor) < scout.stop)


@routine
def _walk_until_one_stops(workspace: Span, busy: int) -> None:
    """A scout that has arrived doubles the one numbered `busy`, whose marks it only writes again."""
    scouts, walkers = scouts_in(workspace), cast(stack_span(_WALKERS_SIZE), _WALKER)
    for number in range(NUM_SCOUTS):
        walker = walkers[number]
        walker.scout = number if _is_busy(scouts[number]) else busy
        walker.cursor, walker.stop = scouts[walker.scout].cursor, scouts[walker.scout].stop
    while _walk_a_round(workspace, walkers):
        pass
    for number in range(NUM_SCOUTS):
        scouts[walkers[number].scout].cursor = walkers[number].cursor


@inline
def _walk_a_round(workspace: Span, walkers: Span) -> bool:
    """Returns whether all are still busy. The loops are unrolled, so the walkers lie in registers."""
    for number in range(NUM_SCOUTS):
        walkers[number].bits = bits_at(workspace, walkers[number].cursor)
    for _ in range(STEPS_PER_LOAD):
        for number in range(NUM_SCOUTS):
            walker = walkers[number]
            # The mark stays only if a block is over, since only then does the step raise the count.
            marks_in(workspace)[walker.cursor >> COUNT_SHIFT] = walker.cursor
            walker.cursor, walker.bits, walker.is_stuck = step(workspace, walker.cursor, walker.bits)
    are_busy = True
    for number in range(NUM_SCOUTS):
        walker = walkers[number]
        if unlikely(walker.is_stuck):
            walker.cursor = pass_long_symbol(workspace, walker.cursor)
        are_busy &= _is_busy(walker)
    return are_busy
