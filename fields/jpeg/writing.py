"""The compiled code that the writer needs for a JPEG."""

from __future__ import annotations

from ...dataset_format.layout import Array
from ...pipeline.checksum import crc32
from ...pipeline.kernels import kernel
from ...pipeline.simd.span import span_of
from .indexer import build_index
from .markers import parse_frame

__all__ = ["build_index", "crc32_of", "parse_frame"]


@kernel
def crc32_of(data: Array, initial: int) -> int:
    """As `zlib.crc32`, which would take a fifth as long as indexing does."""
    return crc32(span_of(data), initial)
