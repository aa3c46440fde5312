"""Reading the keys of many samples at once.

A key is one of its sample's values, so finding it means following the values' headers. Here all samples take each of
those steps together, which is many times as fast as `StoredSample.key` on each, and makes the same checks.
"""

from __future__ import annotations

import zlib
from itertools import pairwise

import numpy as np

from ..common.memory import Array
from ..layout import ALIGNMENT, KEY_FIELD, ROW_PREFIX, VALUE_CHECKED_BYTES, VALUE_HEADER_SIZE, row_checksum

_VALUE_HEADER = np.dtype([("size", "<i8"), ("field_number", "<u4"), ("checksum", "<u4")])


def find_keys(data: Array, rows: Array, positions: Array, shifts: Array | int = 0) -> list[str | None]:
    """The key of each sample, or None if it has none or fails a check.

    `rows` has the bytes of each sample's index row, and `positions` its position in its file. Its values lie in `data`,
    at the row's offset plus its shift.
    """
    prefixes = np.ascontiguousarray(rows[:, : ROW_PREFIX.itemsize]).view(ROW_PREFIX)[:, 0]
    places, sizes = prefixes["offset"].astype(np.int64) + shifts, prefixes["size"].astype(np.int64)
    is_inside = (places >= 0) & (sizes > 0) & (places <= len(data) - sizes) & ((places | sizes) % ALIGNMENT == 0)
    headers = data[: len(data) // ALIGNMENT * ALIGNMENT].view(_VALUE_HEADER)  # Values are aligned to a header's size.
    owners, places = _follow_headers(headers, np.flatnonzero(is_inside), places, places + sizes)
    found = headers[places // ALIGNMENT]
    bounds = (VALUE_HEADER_SIZE * np.searchsorted(owners, np.arange(len(rows) + 1))).tolist()
    header_bytes, row_bytes, width, view = found.tobytes(), rows.tobytes(), rows.shape[1], data.data
    is_intact = prefixes["headers_checksum"] == [zlib.crc32(header_bytes[a:b]) for a, b in pairwise(bounds)]
    is_intact &= prefixes["checksum"] == [
        row_checksum(row_bytes[n * width : (n + 1) * width], position) for n, position in enumerate(positions.tolist())
    ]
    keys: list[str | None] = [None] * len(rows)
    is_key = (found["field_number"] == KEY_FIELD) & is_intact[owners]
    for owner, place, (size, _, checksum) in zip(
        owners[is_key].tolist(), places[is_key].tolist(), found[is_key].tolist(), strict=True
    ):
        text = view[place + VALUE_HEADER_SIZE : place + VALUE_HEADER_SIZE + size]
        if zlib.crc32(text, zlib.crc32(view[place : place + VALUE_CHECKED_BYTES])) == checksum:
            keys[owner] = str(text, "utf-8", "surrogateescape")
    return keys


def _follow_headers(headers: Array, samples: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """For each value of these samples, in order: the number of its sample, and the place of its header."""
    places, steps = starts[samples], [np.zeros((2, 0), np.int64)]
    while len(samples):
        sizes = headers["size"][places // ALIGNMENT]
        fits = (sizes >= 0) & (sizes <= ends[samples] - places - VALUE_HEADER_SIZE)
        steps.append(np.stack([samples[fits], places[fits]]))
        places = places + VALUE_HEADER_SIZE + sizes + -sizes % ALIGNMENT
        goes_on = fits & (places < ends[samples])
        samples, places = samples[goes_on], places[goes_on]
    owners, places = np.concatenate(steps, axis=1)
    order = np.argsort(owners, kind="stable")
    return owners[order], places[order]
