"""Finding where blocks end, in four parts of a scan at once.

Walking a scan is one chain of dependent loads. So a stretch is cut in four, and a scout sets out from each cut as
if an MCU began there. The guess is wrong, but Huffman codes soon fall into step. Each scout leaves a trail of
*marks*: its cursor at the end of every block. The true walk goes block by block until it stands on a mark, and
from there the trail is the very walk that it would take. A trail that it never meets only costs time.
"""

from __future__ import annotations

from typing import Any

from ...pipeline.kernels import inline, routine
from ...pipeline.simd.control import unlikely
from ...pipeline.simd.span import Span, copy
from .cursors import COUNT_SHIFT, FULL, bits_at, cursor_at, pass_block, pass_long_symbol, place_of, position_of, step
from .huffman import Bits
from .index_workspace import LONGEST_STRETCH, NUM_SCOUTS, ends_in, marks_in, scouts_in, trail_start
from .skips import STEPS_PER_LOAD

#: In fewer bits, such as those between close restart markers, the scouts would hardly fall into step.
_SHORTEST_STRETCH = 4096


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
        scouts[number].cursor, scouts[number].stop = (
            trail_start(number) << COUNT_SHIFT | start,
            position_of(start) + share,
        )
    for number in range(NUM_SCOUTS):
        while _is_busy(scouts[number], scouts[number].cursor):
            _walk_until_one_stops(workspace, number)


@inline
def _is_busy(scout: Any, cursor: int) -> bool:
    return bool(position_of(cursor) < scout.stop)


@inline
def _scout_or_double(workspace: Span, number: int, busy: int) -> Any:
    """A scout that has arrived doubles a busy one, whose marks it only writes again."""
    scouts = scouts_in(workspace)
    return scouts[number if _is_busy(scouts[number], scouts[number].cursor) else busy]


@routine
def _walk_until_one_stops(workspace: Span, busy: int) -> None:
    a, b = _scout_or_double(workspace, 0, busy), _scout_or_double(workspace, 1, busy)
    c, d = _scout_or_double(workspace, 2, busy), _scout_or_double(workspace, 3, busy)
    at_a, at_b, at_c, at_d = a.cursor, b.cursor, c.cursor, d.cursor
    while _is_busy(a, at_a) & _is_busy(b, at_b) & _is_busy(c, at_c) & _is_busy(d, at_d):
        bits_a, bits_b = bits_at(workspace, at_a), bits_at(workspace, at_b)
        bits_c, bits_d = bits_at(workspace, at_c), bits_at(workspace, at_d)
        for _ in range(STEPS_PER_LOAD):
            at_a, bits_a, is_a_stuck = _mark_and_step(workspace, at_a, bits_a)
            at_b, bits_b, is_b_stuck = _mark_and_step(workspace, at_b, bits_b)
            at_c, bits_c, is_c_stuck = _mark_and_step(workspace, at_c, bits_c)
            at_d, bits_d, is_d_stuck = _mark_and_step(workspace, at_d, bits_d)
        at_a, at_b = _freed(workspace, at_a, is_a_stuck), _freed(workspace, at_b, is_b_stuck)
        at_c, at_d = _freed(workspace, at_c, is_c_stuck), _freed(workspace, at_d, is_d_stuck)
    a.cursor, b.cursor, c.cursor, d.cursor = at_a, at_b, at_c, at_d


@inline
def _mark_and_step(workspace: Span, cursor: int, bits: Bits) -> tuple[int, Bits, bool]:
    marks_in(workspace)[cursor >> COUNT_SHIFT] = cursor  # It stays only if a block is over, as the count then moves.
    return step(workspace, cursor, bits)


@inline
def _freed(workspace: Span, cursor: int, is_stuck: bool) -> int:
    return pass_long_symbol(workspace, cursor) if unlikely(is_stuck) else cursor
