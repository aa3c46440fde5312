"""The index that is stored beside a JPEG: one header, then entries, row of MCUs by row."""

from __future__ import annotations

import numpy as np

#: Offsets are into the JPEG, which is stored unchanged. Cb and Cr share their Huffman tables.
HEADER = np.dtype(
    [
        ("height", "<u2"),
        ("width", "<u2"),
        ("components", "u1"),  # 1 or 3.
        ("sampling_x", "u1"),  # Luma blocks in an MCU, 1 or 2 each way; chroma has one.
        ("sampling_y", "u1"),
        ("step", "u1"),  # MCUs from one entry to the next, within a row.
        ("restart_interval", "<u4"),
        ("scan_end", "<u4"),
        ("quantisers", "<u4", 3),  # For each component, the byte that gives its table's precision.
        ("huffman_tables", "<u4", 4),  # The code counts of luma DC, luma AC, chroma DC and chroma AC.
    ]
)
HEADER_SIZE = HEADER.itemsize

#: Where an MCU starts, in bits from the JPEG's start, and each component's DC predictor there.
ENTRY = np.dtype([("position", "<u4"), ("predictors", "<i2", 3)])
ENTRY_SIZE = ENTRY.itemsize

MOST_BLOCKS_PER_STEP = 48
MOST_JPEG_BYTES = 1 << 29
