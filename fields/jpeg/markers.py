"""Reading a JPEG's header at write time, and deciding whether our decoder gives what libjpeg would."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...dataset_format.layout import Array
from .index_layout import HEADER, MOST_JPEG_BYTES

_BASELINE, _EXTENDED, _HUFFMAN, _SCAN, _QUANTISERS, _RESTART = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
_JFIF, _ADOBE, _LAST_APPLICATION, _COMMENT = 0xE0, 0xEE, 0xEF, 0xFE

# libjpeg upsamples chroma in another way for images of up to four columns.
_NARROWEST_SUBSAMPLED = 5


class Frame(NamedTuple):
    header: Array  # One HEADER record, all but `step` and `scan_end`.
    scan_start: int


class _Component(NamedTuple):
    identifier: int
    sampling: int
    quantiser: int


class _UnsupportedError(Exception):
    pass


def parse_frame(jpeg: bytes) -> Frame | None:
    """None for anything but one interleaved, 8-bit, Huffman-coded scan of gray or common YCbCr."""
    if not jpeg.startswith(b"\xff\xd8") or len(jpeg) >= MOST_JPEG_BYTES:
        return None
    try:
        return _Parser(jpeg).parse()
    except (_UnsupportedError, IndexError, KeyError, struct.error):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _UnsupportedError


class _Parser:
    def __init__(self, jpeg: bytes) -> None:
        self._jpeg, self._header = jpeg, np.zeros(1, HEADER)
        self._components: list[_Component] = []
        self._quantisers: dict[int, int] = {}
        self._huffman_tables: dict[int, int] = {}
        self._has_jfif = False
        self._adobe_transform: int | None = None

    def parse(self) -> Frame:
        for marker, start, stop in self._segments():
            if marker in (_BASELINE, _EXTENDED):
                self._read_frame(self._jpeg[start:stop])
            elif marker == _QUANTISERS:
                self._read_quantisers(start, stop)
            elif marker == _HUFFMAN:
                self._read_huffman_tables(start, stop)
            elif marker == _RESTART:
                (self._header["restart_interval"],) = struct.unpack(">H", self._jpeg[start:stop])
            elif marker == _SCAN:
                self._read_scan(self._jpeg[start:stop])
                break
            elif marker == _JFIF:
                self._has_jfif |= self._jpeg.startswith(b"JFIF\0", start) and stop - start >= 14
            elif marker == _ADOBE and self._jpeg.startswith(b"Adobe", start) and stop - start >= 12:
                self._adobe_transform = self._jpeg[start + 11]
            else:
                _require(_JFIF <= marker <= _LAST_APPLICATION or marker == _COMMENT)
        return Frame(self._header, stop)

    def _segments(self) -> Iterator[tuple[int, int, int]]:
        at = 2
        while True:
            _require(self._jpeg[at] == 0xFF)
            while self._jpeg[at] == 0xFF:
                at += 1
            marker, length = struct.unpack_from(">BH", self._jpeg, at)
            _require(2 <= length < len(self._jpeg) - at)
            yield marker, at + 3, at + 1 + length
            at += 1 + length

    def _read_frame(self, body: bytes) -> None:
        precision, height, width, count = struct.unpack_from(">BHHB", body)
        _require(not self._components and precision == 8 and count in (1, 3) and len(body) == 6 + 3 * count)
        _require(0 < height <= 65500 and 0 < width <= 65500)  # libjpeg's own limit.
        self._components = [_Component(*fields) for fields in struct.iter_unpack("BBB", body[6:])]
        _require(len({component.identifier for component in self._components}) == count)
        luma, *chroma = (component.sampling for component in self._components)
        _require(luma in (0x11, 0x12, 0x21, 0x22) and all(sampling == 0x11 for sampling in chroma))
        sampling_x, sampling_y = divmod(luma, 16) if chroma else (1, 1)  # A lone component has no MCUs to fill.
        _require(sampling_x == 1 or width >= _NARROWEST_SUBSAMPLED)
        self._header[["height", "width", "components", "sampling_x", "sampling_y"]] = (
            height,
            width,
            count,
            sampling_x,
            sampling_y,
        )

    def _read_quantisers(self, at: int, stop: int) -> None:
        while at < stop:
            is_wide, number = divmod(self._jpeg[at], 16)
            _require(is_wide <= 1 and number <= 3)
            self._quantisers[number], at = at, at + 1 + 64 * (1 + is_wide)
        _require(at == stop)

    def _read_huffman_tables(self, at: int, stop: int) -> None:
        while at < stop:
            name, count = self._jpeg[at], sum(self._jpeg[at + 1 : at + 17])
            _require(name & ~0x13 == 0 and count <= 256)
            self._huffman_tables[name], at = at + 1, at + 17 + count
        _require(at == stop)

    def _read_scan(self, body: bytes) -> None:
        identifiers = [component.identifier for component in self._components]
        _require(identifiers and body[0] == len(identifiers) and list(body[1:-3:2]) == identifiers)
        _require(body[-3:] == bytes([0, 63, 0]) and len(body) == 4 + 2 * len(identifiers))
        selectors = body[2:-3:2]
        _require(len(identifiers) == 1 or (selectors[1] == selectors[2] and self._is_ycbcr(identifiers)))
        quantisers = [self._quantisers[component.quantiser] for component in self._components]
        self._header["quantisers"] = quantisers * (3 // len(quantisers))
        names = [name for selector in (selectors[0], selectors[-1]) for name in (selector >> 4, 0x10 | selector & 15)]
        _require(max(names[::2]) <= 3)
        self._header["huffman_tables"] = [self._huffman_tables[name] for name in names]

    def _is_ycbcr(self, identifiers: list[int]) -> bool:
        """How libjpeg guesses the colour space of three components."""
        if self._has_jfif:
            return True
        return bytes(identifiers) != b"RGB" if self._adobe_transform is None else self._adobe_transform == 1
