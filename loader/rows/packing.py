"""Packing whole documents into rows, with little padding.

A document that is longer than a row first fills as many rows as it can. What is left of each document, its *rest*, is
packed by first-fit decreasing: a row takes the longest rest that fits, again and again, until none does.

That is done within *windows* of consecutive documents, so that neighbouring rows come from neighbouring parts of the
file, and can be read in blocks. Saved loader states count rows, so the result must never change between versions.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.simd.span import Span, span_of

# A window's last row is half empty on average, which is 0.1% of this many rows.
_WINDOW_ROWS = 512
# A document's number within its window is kept in 16 bits.
_MOST_WINDOW_DOCUMENTS = 1 << 16
_NONE = -1


def pack_documents(slices: Iterable[Array], length: int) -> Iterator[tuple[Array, Array]]:
    """The entries and the members of a packed `RowMap`, a part at a time, from the documents' sizes in tokens.

    The result does not depend on how the sizes are cut into `slices`, since an unfinished window waits for the next.
    """
    waiting, following = np.zeros(0, np.int64), iter(slices)
    work = np.empty(2 * (length + 1) + _MOST_WINDOW_DOCUMENTS, np.int32)
    totals = np.zeros(3, np.int64)  # The position, the document and the member at which the next part starts.
    is_last = False
    while not is_last:
        more = next(following, None)
        is_last, sizes = more is None, waiting if more is None else np.concatenate([waiting, more])
        entries, members = np.empty((2 * len(sizes) + 1, 3), np.int64), np.empty(len(sizes), np.uint16)
        count = _pack_windows(sizes, length, is_last, work, entries, members)
        _, num_packed, num_members = entries[count]
        # The entry after the last one closes the map, so only the final part keeps it.
        yield entries[: count + is_last] + totals, members[:num_members].copy()
        totals, waiting = totals + entries[count], sizes[num_packed:]


@kernel
def _pack_windows(sizes: Array, length: int, is_last: bool, work: Array, entries: Array, members: Array) -> int:
    """Pack the windows that are complete. Returns the number of entries, after which one more has the totals."""
    all_sizes, table, listed, scratch = span_of(sizes), span_of(entries), span_of(members), span_of(work)
    # The unpacked rests of each size form a list: `heads[size]` is its first document, and `links` has the next.
    heads, smaller, links = scratch[: length + 1], scratch[length + 1 : 2 * length + 2], scratch[2 * length + 2 :]
    count = position = first = member = 0
    while first < len(all_sizes):
        window = _window_at(all_sizes[first:], length, is_last)
        if not len(window):
            break
        for document in range(len(window)):
            if window[document] >= length:
                _set_entry(table, count, position, first + document, member)
                count, position = count + 1, position + window[document] // length * length
        _list_by_size(window, length, heads, smaller, links)
        size = _longest_within(smaller, length)
        while size:
            _set_entry(table, count, position, first, member)
            count, position, room = count + 1, position + length, length
            while size:
                listed[member], heads[size] = heads[size], links[heads[size]]
                if heads[size] == _NONE:
                    smaller[size] = size - 1
                member, room = member + 1, room - size
                size = _longest_within(smaller, room)
            size = _longest_within(smaller, length)
        first += len(window)
    _set_entry(table, count, position, first, member)
    return count


@inline
def _window_at(sizes: Span, length: int, is_last: bool) -> Span:
    """The window that starts with these documents. It is empty if it needs documents that are yet to come."""
    tokens = 0
    for count in range(1, len(sizes) + 1):
        tokens += sizes[count - 1] % length
        if tokens >= _WINDOW_ROWS * length or count == _MOST_WINDOW_DOCUMENTS:
            return sizes[:count]
    return sizes[: len(sizes) if is_last else 0]


@inline
def _list_by_size(window: Span, length: int, heads: Span, smaller: Span, links: Span) -> None:
    for size in range(length + 1):
        heads[size] = _NONE
    for document in range(len(window) - 1, -1, -1):
        size = window[document] % length
        links[document], heads[size] = heads[size], document
    smaller[0] = 0
    for size in range(1, length + 1):
        smaller[size] = smaller[size - 1] if heads[size] == _NONE else size


@inline
def _longest_within(smaller: Span, room: int) -> int:
    """The longest unpacked rest that fits, or 0. `smaller[size]` is `size` if there is such a rest, and else less."""
    size = room
    while smaller[size] != size:
        smaller[size] = smaller[smaller[size]]  # This shortens the way for later searches.
        size = smaller[size]
    return size


@inline
def _set_entry(table: Span, number: int, position: int, document: int, member: int) -> None:
    table[3 * number], table[3 * number + 1], table[3 * number + 2] = position, document, member
