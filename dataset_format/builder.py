"""Laying chunks out as a file, in one pass and in bounded memory."""

from __future__ import annotations

import shutil
import zlib
from dataclasses import replace
from typing import IO, Any

import numpy as np

from .chunk import Chunk
from .description import Description, FieldEntry, Range
from .digest import Digest
from .layout import HEADER, Array, Trailer, pack_header, record_name, row_checksum


class FileBuilder:
    """Writes to `file` strictly forwards. The index waits in `spool` until the samples end."""

    def __init__(self, file: IO[bytes], spool: IO[bytes], schema: Description) -> None:
        self._file, self._spool, self._row_type = file, spool, schema.row_type
        self._fields = [replace(entry, ranges={}, size_range=Range(0, 0), total_size=0) for entry in schema.fields]
        self._has_keys = False
        self._digest = Digest()
        self.num_samples = 0
        self.size = HEADER.size
        file.write(pack_header())

    def append(self, chunk: Chunk) -> None:
        if not chunk.rows:
            return
        row_bytes = memoryview(bytearray(chunk.rows))
        rows, width = np.frombuffer(row_bytes, self._row_type), self._row_type.itemsize
        rows["offset"] = rows["checksum"] = 0
        self._digest.add_rows(row_bytes)
        rows["offset"] = self.size + np.cumsum(rows["size"]) - rows["size"]
        rows["checksum"] = [
            row_checksum(row_bytes[i * width : (i + 1) * width], self.num_samples + i) for i in range(len(rows))
        ]
        self._file.write(chunk.data)
        self._spool.write(row_bytes)
        self._fields = [
            self._widen(entry, rows[record_name(number)], chunk.field_sizes[:, number])
            for number, entry in enumerate(self._fields)
        ]
        self._has_keys |= bool(chunk.keyed.any())
        self.num_samples += len(rows)
        self.size += len(chunk.data)

    def finish(self, classes: list[str] | None, metadata: dict[str, Any]) -> Description:
        description = Description(tuple(self._fields), self.num_samples, classes, metadata, self._has_keys)
        description = replace(description, digest=self._digest.text(description))
        text = description.to_bytes()
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, self._file)
        description_offset = self.size + self.num_samples * self._row_type.itemsize
        self._file.write(text + Trailer(self.size, description_offset, zlib.crc32(text)).pack())
        return description

    def _widen(self, entry: FieldEntry, records: Array, sizes: Array) -> FieldEntry:
        members = {name: records[name] for name in records.dtype.names} if records.dtype.names else {"": records}
        ranges = {
            name: _range_of(values).union(entry.ranges.get(name))
            for name, values in members.items()
            if values.dtype.kind in "iu" and values.size
        }
        size_range = _range_of(sizes).union(entry.size_range if self.num_samples else None)
        return replace(entry, ranges=ranges, size_range=size_range, total_size=entry.total_size + int(sizes.sum()))


def _range_of(values: Array) -> Range:
    return Range(int(values.min()), int(values.max()))
