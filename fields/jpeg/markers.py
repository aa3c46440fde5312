"""The layout of a JPEG's index, and the parser that fills in its header from the JPEG's marker segments.

The index is stored beside the JPEG: one `HEADER`, then an `ENTRY` every few MCUs along each row of MCUs.

The parser runs when a dataset is written. It accepts only the JPEGs for which Stoker's decoder gives what libjpeg
would. It is compiled because in Python it would add a quarter to the time of indexing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, span_of, stack_span

#: The last three members are byte offsets into the JPEG, which is stored unchanged. Cb and Cr share Huffman tables.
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


_BASELINE, _EXTENDED, _HUFFMAN, _SCAN, _QUANTISERS, _RESTART = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_JFIF, _PROFILE, _ADOBE, _LAST_APPLICATION, _COMMENT = 0xE0, 0xE2, 0xEE, 0xEF, 0xFE
_JFIF_NAME, _PROFILE_NAME, _ADOBE_NAME, _RGB = (
    int.from_bytes(name) for name in (b"JFIF\0", b"ICC_P", b"Adobe", b"RGB")
)

# libjpeg upsamples chroma in another way for images of up to four columns.
_NARROWEST_SUBSAMPLED = 5

#: What the parser has found so far. The first three members are offsets into the JPEG, or zero if not yet found.
_SEEN = np.dtype(
    [
        ("components", "u4"),  # Three bytes each: identifier, sampling and quantiser.
        ("quantisers", "u4", 4),
        ("huffman_tables", "u4", 0x14),  # Indexed by the byte that gives a table's class and number.
        ("has_jfif", "?"),
        ("has_adobe", "?"),
        ("adobe_transform", "u1"),
        ("has_metadata", "?"),
    ]
)
_SEEN_SIZE = _SEEN.itemsize


class Frame(NamedTuple):
    header: Array  # The bytes of a HEADER, in which the indexer has yet to set `step` and `scan_end`.
    scan_start: int
    size: tuple[int, int]  # Width and height.
    #: Whether it has segments, such as EXIF, in which Pillow could find an orientation or a fault.
    has_metadata: bool


def parse_frame(jpeg: bytes) -> Frame | None:
    """Parse the header. Returns None unless the JPEG is gray or common YCbCr, in one 8-bit Huffman-coded scan."""
    if not jpeg.startswith(b"\xff\xd8") or len(jpeg) >= MOST_JPEG_BYTES:
        return None
    header = np.zeros(HEADER_SIZE, np.uint8)
    scan_start, width, height, has_metadata = _read_segments(np.frombuffer(jpeg, np.uint8), header)
    return Frame(header, scan_start, (width, height), has_metadata) if scan_start else None


@kernel
def _read_segments(jpeg_bytes: Array, header_bytes: Array) -> tuple[int, int, int, bool]:
    """Returns where the scan starts (zero if the JPEG is refused), the width, the height and `has_metadata`."""
    jpeg, header = span_of(jpeg_bytes), cast(span_of(header_bytes), HEADER)[0]
    seen, at = cast(stack_span(_SEEN_SIZE), _SEEN)[0], 2
    while at + 4 <= len(jpeg) and jpeg[at] == 0xFF:
        marker, start, stop = jpeg[at + 1], at + 4, at + 2 + _number(jpeg, at + 2, 2)
        if marker == 0xFF:  # Padding.
            at += 1
        elif start <= stop <= len(jpeg) and _read_segment(marker, jpeg, start, stop, header, seen):
            if marker == _SCAN:
                return stop, i64(header.width), i64(header.height), seen.has_metadata
            at = stop
        else:
            break
    return 0, 0, 0, False


@inline
def _read_segment(marker: int, jpeg: Span, start: int, stop: int, header: Any, seen: Any) -> bool:
    body = jpeg[start:stop]
    if _BASELINE <= marker <= _EXTENDED:
        is_first, seen.components = seen.components == 0, start + 6
        return is_first and _read_frame(body, header)
    if marker == _QUANTISERS:
        return _read_quantisers(jpeg, start, stop, seen)
    if marker == _HUFFMAN:
        return _read_huffman_tables(jpeg, start, stop, seen)
    if marker == _SCAN:
        return seen.components != 0 and _read_scan(body, jpeg[i64(seen.components) :], header, seen)
    if marker == _RESTART and len(body) == 2:
        header.restart_interval = _number(body, 0, 2)
        return True
    if _JFIF <= marker <= _LAST_APPLICATION:
        _read_application(marker, body, seen)
        return True
    return marker == _COMMENT


@routine
def _number(data: Span, start: int, size: int) -> int:
    """The big-endian integer in `size` bytes from `start`."""
    number = 0
    for at in range(start, start + size):
        number = number << 8 | data[at]
    return number


@inline
def _read_application(marker: int, body: Span, seen: Any) -> None:
    name = _number(body, 0, 5) if len(body) >= 12 else 0
    if marker == _JFIF and name == _JFIF_NAME and len(body) >= 14:
        seen.has_jfif = True
    elif marker == _ADOBE and name == _ADOBE_NAME:
        seen.has_adobe, seen.adobe_transform = True, body[11]
    elif marker != _PROFILE or name != _PROFILE_NAME or len(body) < 14:
        seen.has_metadata = True


@inline
def _read_frame(body: Span, header: Any) -> bool:
    count = body[5] if len(body) > 5 else 0
    if (count != 1 and count != 3) or len(body) != 6 + 3 * count or body[0] != 8:
        return False
    height, width, across, down = _number(body, 1, 2), _number(body, 3, 2), body[7] >> 4, body[7] & 15
    if not (0 < height <= 65500 and 0 < width <= 65500 and 1 <= across <= 2 and 1 <= down <= 2):  # libjpeg's limit.
        return False
    header.height, header.width, header.components = height, width, count
    if count == 1:  # With one component, an MCU is one block whatever the sampling factors say.
        header.sampling_x = header.sampling_y = 1
        return True
    header.sampling_x, header.sampling_y = across, down
    are_distinct = body[6] != body[9] != body[12] != body[6]
    return bool(are_distinct and body[10] == body[13] == 0x11 and (across == 1 or width >= _NARROWEST_SUBSAMPLED))


@inline
def _read_quantisers(jpeg: Span, at: int, stop: int, seen: Any) -> bool:
    while at < stop and jpeg[at] & ~0x13 == 0:
        seen.quantisers[jpeg[at] & 3] = at
        at += 1 + (64 << (jpeg[at] >> 4))
    return at == stop


@inline
def _read_huffman_tables(jpeg: Span, at: int, stop: int, seen: Any) -> bool:
    while at + 17 <= stop and jpeg[at] & ~0x13 == 0:
        seen.huffman_tables[jpeg[at]], count = at + 1, 0
        for length in range(1, 17):
            count += jpeg[at + length]
        if count > 256:
            return False
        at += 17 + count
    return at == stop


@inline
def _read_scan(body: Span, components: Span, header: Any, seen: Any) -> bool:
    count = i64(header.components)
    if len(body) != 4 + 2 * count or body[0] != count or _number(body, 1 + 2 * count, 3) != 0x003F00:
        return False
    identifiers = 0
    for slot in range(3):  # A gray image's only component fills all three slots of the header.
        number = slot if count == 3 else 0
        identifier, quantiser, tables = components[3 * number], components[3 * number + 2], body[2 + 2 * number]
        if body[1 + 2 * number] != identifier or quantiser > 3 or tables & ~0x33:
            return False
        dc, ac = seen.huffman_tables[tables >> 4], seen.huffman_tables[0x10 | tables & 3]
        if dc == 0 or ac == 0 or seen.quantisers[quantiser] == 0:
            return False
        first, identifiers = 2 if slot else 0, identifiers << 8 | identifier
        header.quantisers[slot] = seen.quantisers[quantiser]
        header.huffman_tables[first], header.huffman_tables[first + 1] = dc, ac
    return count == 1 or (body[4] == body[6] and _is_ycbcr(identifiers, seen))


@inline
def _is_ycbcr(identifiers: int, seen: Any) -> bool:
    """Whether libjpeg takes three components for YCbCr. JPEG has no field that says so."""
    return bool(seen.has_jfif or (seen.adobe_transform == 1 if seen.has_adobe else identifiers != _RGB))
