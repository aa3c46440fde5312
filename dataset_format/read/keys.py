"""Reading the keys of many samples of a mapped file at once.

A key is one of its sample's values, so finding it means following the values' headers. Here all samples take each of
those steps together, which is some twenty times as fast as `StoredSample.key` on each.
"""

from __future__ import annotations

import zlib

import numpy as np

from ..common.memory import Array
from ..layout import ALIGNMENT, HEADER, KEY_FIELD, VALUE_CHECKED_BYTES, VALUE_HEADER_SIZE

_VALUE_HEADER = np.dtype([("size", "<i8"), ("field_number", "<u4"), ("checksum", "<u4")])


def find_keys(samples: Array, rows: Array) -> list[str | None]:
    """The key of each row's sample, or None if no intact one is found. `samples` is the file up to its index."""
    headers = samples.view(_VALUE_HEADER)  # Values are aligned to the size of a header.
    places, sizes = rows["offset"].astype(np.int64), rows["size"].astype(np.int64)
    ends, found = places + sizes, np.zeros(len(rows), np.int64)
    is_inside = (places >= HEADER.size) & (sizes > 0) & (places <= len(samples) - sizes)
    searching = np.flatnonzero(is_inside & ((places | sizes) % ALIGNMENT == 0))
    while len(searching):
        header = headers[places[searching] // ALIGNMENT]
        fits = (header["size"] >= 0) & (header["size"] <= ends[searching] - places[searching] - VALUE_HEADER_SIZE)
        is_key = fits & (header["field_number"] == KEY_FIELD)
        found[searching[is_key]] = places[searching[is_key]]
        places[searching] += VALUE_HEADER_SIZE + header["size"] + -header["size"] % ALIGNMENT
        searching = searching[fits & ~is_key & (places[searching] < ends[searching])]
    data = samples.data

    def key_at(place: int, size: int, checksum: int) -> str | None:
        text = data[place + VALUE_HEADER_SIZE : place + VALUE_HEADER_SIZE + size]
        is_intact = zlib.crc32(text, zlib.crc32(data[place : place + VALUE_CHECKED_BYTES])) == checksum
        return str(text, "utf-8", "surrogateescape") if is_intact else None

    header = headers[found // ALIGNMENT]
    terms = zip(found.tolist(), header["size"].tolist(), header["checksum"].tolist(), strict=True)
    return [key_at(place, size, checksum) if place else None for place, size, checksum in terms]
