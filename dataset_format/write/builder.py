"""Writing chunks of encoded samples as one file, in one pass and in bounded memory."""

from __future__ import annotations

import shutil
import zlib
from dataclasses import replace
from typing import IO, Any

import numpy as np

from ..common.errors import StokerError
from ..common.memory import Array
from ..description import Description, FieldEntry, Range
from ..digest import Digest
from ..layout import HEADER, Trailer, pack_header, record_name, row_checksum
from .encoder import Chunk
from .spool import blocks_of

# Rows are collected up to this many bytes and then processed together, since NumPy's cost is mostly for each call.
_WAITING_BYTES = 64 << 10
# Past this many bytes an upload starts, and claims every feature that its fields may need.
_MOST_HELD_BACK = 64 << 20


class FileBuilder:
    """Writes `file` from start to end. The index rows wait in the temporary file `spool` until the last sample.

    The header's required features are known only at the end, when a local file's header is rewritten. An upload cannot
    go back, so its header and first samples wait in memory until they show that they need all of `schema.features`.
    """

    def __init__(self, file: IO[bytes], spool: IO[bytes], schema: Description, is_upload: bool = False) -> None:
        self._file, self._spool, self._row_type = file, spool, schema.row_type
        self._fields = [replace(entry, ranges={}, size_range=Range(0, 0), total_size=0) for entry in schema.fields]
        self._has_keys = False
        self._digest = Digest()
        self._waiting_rows = bytearray()
        self._waiting_sizes: list[Array] = []
        self.num_samples = 0
        self.size = HEADER.size
        self._is_upload, self._possible_features = is_upload, schema.features
        self._features = int(np.bitwise_or.reduce([entry.required_features for entry in schema.fields]))
        self._header_features = 0
        self._held_back = bytearray() if is_upload else None
        if not is_upload:
            file.write(pack_header())

    def append(self, chunk: Chunk) -> None:
        if not chunk.rows:
            return
        self._features |= int(np.bitwise_or.reduce(chunk.features))
        for block in blocks_of(chunk.data):
            if self._held_back is None:
                self._file.write(block)
                continue
            self._held_back += block
            if not self._possible_features & ~self._features or len(self._held_back) > _MOST_HELD_BACK:
                self._start_upload(self._features | self._possible_features)
        self._waiting_rows += chunk.rows
        self._waiting_sizes.append(chunk.field_sizes)
        self._has_keys = self._has_keys or bool(chunk.keyed.any())
        self.num_samples += len(chunk.field_sizes)
        self.size += len(chunk.data)
        if len(self._waiting_rows) >= _WAITING_BYTES:
            self._spool_rows()

    def finish(self, classes: list[str] | None, metadata: dict[str, Any]) -> Description:
        if self._waiting_rows:
            self._spool_rows()
        self._finish_header()
        fields, features = tuple(self._fields), self._header_features
        description = Description(fields, self.num_samples, classes, metadata, self._has_keys, features=features)
        description = replace(description, digest=self._digest.text(description))
        text = description.to_bytes()
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, self._file)
        description_offset = self.size + self.num_samples * self._row_type.itemsize
        self._file.write(text + Trailer(self.size, description_offset, zlib.crc32(text)).pack())
        return description

    def _start_upload(self, features: int) -> None:
        self._file.write(pack_header(features))
        self._file.write(self._held_back or b"")
        self._header_features, self._held_back = features, None

    def _finish_header(self) -> None:
        if self._held_back is not None:
            self._start_upload(self._features)
        elif missing := self._features & ~self._header_features:
            if self._is_upload:
                raise StokerError(
                    f"a field stored values that need the feature flags {missing:#x} after the upload's header was "
                    f"sent. Give its class the attribute `possible_features = {missing:#x}`, or write a local file"
                )
            self._file.seek(0)
            self._file.write(pack_header(self._features))
            self._file.seek(self.size)
            self._header_features = self._features

    def _spool_rows(self) -> None:
        """Give the waiting rows their offsets and checksums, and count them in the digest and the ranges."""
        row_bytes, field_sizes = memoryview(self._waiting_rows), np.concatenate(self._waiting_sizes)
        self._waiting_rows, self._waiting_sizes = bytearray(), []
        rows, width = np.frombuffer(row_bytes, self._row_type), self._row_type.itemsize
        first = self.num_samples - len(rows)
        rows["offset"] = rows["checksum"] = 0
        self._digest.add_rows(row_bytes)
        rows["offset"] = self.size - np.cumsum(rows["size"][::-1])[::-1]
        rows["checksum"] = [row_checksum(row_bytes[i * width : (i + 1) * width], first + i) for i in range(len(rows))]
        self._spool.write(row_bytes)
        self._fields = [
            _widened(entry, rows[record_name(number)], field_sizes[:, number], first == 0)
            for number, entry in enumerate(self._fields)
        ]


def _widened(entry: FieldEntry, records: Array, sizes: Array, are_first: bool) -> FieldEntry:
    """The entry with its ranges and totals extended to cover these samples."""
    members = {name: records[name] for name in records.dtype.names} if records.dtype.names else {"": records}
    ranges = {
        name: _range_of(values).union(entry.ranges.get(name))
        for name, values in members.items()
        if values.dtype.kind in "iu" and values.size
    }
    size_range = _range_of(sizes).union(None if are_first else entry.size_range)
    return replace(entry, ranges=ranges, size_range=size_range, total_size=entry.total_size + int(sizes.sum()))


def _range_of(values: Array) -> Range:
    return Range(int(values.min()), int(values.max()))
