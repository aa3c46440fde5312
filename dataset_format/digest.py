"""The digest that identifies a dataset. It guards against mistakes, and not against forgery.

It is a hash of the schema, followed by every index row without its checksum and offset, read as one long number
modulo a prime. So a set of shards has the same digest as the file made by merging them, and that digest can be
computed from the shards' digests without reading samples.
"""

from __future__ import annotations

import hashlib
import json
import re

from .common.errors import CorruptDatasetError
from .description import Description
from .layout import Buffer

_PRIME = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


class Digest:
    """Computes a digest from rows, or from whole files, that are added in order."""

    def __init__(self) -> None:
        self._rows = 0
        self._scale = 1  # 256 to the power of the number of bytes in the rows so far.

    def add_rows(self, rows: Buffer) -> None:
        self._append(int.from_bytes(rows, "big"), pow(256, len(rows), _PRIME))

    def add_file(self, description: Description, path: str) -> None:
        if not re.fullmatch("[0-9a-f]{64}", description.digest):
            raise CorruptDatasetError("the description's digest is invalid. Write the file again", path)
        scale = pow(256, description.num_samples * description.row_type.itemsize, _PRIME)
        self._append(int(description.digest, 16) - _schema_number(description) * scale, scale)

    def text(self, description: Description) -> str:
        return f"{(_schema_number(description) * self._scale + self._rows) % _PRIME:064x}"

    def _append(self, rows: int, scale: int) -> None:
        self._rows, self._scale = (self._rows * scale + rows) % _PRIME, self._scale * scale % _PRIME


def _schema_number(description: Description) -> int:
    schema = [[[entry.name, entry.type] for entry in description.fields], description.classes]
    return int.from_bytes(hashlib.sha256(json.dumps(schema, separators=(",", ":")).encode()).digest(), "big")
