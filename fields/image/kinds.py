"""Which plane decoder reads each kind of stored image, and which of them a file needs.

The image kernel calls them by address (see `imaging/decoding.py`), so a file compiles only those of its own kinds.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array
from ...dataset_format.description import Range
from ...pipeline.jit.linking import linked_address
from ..jpeg.decoder import decode_indexed_jpeg
from ..tiles.coefficient_decoder import decode_coefficient_tiles
from ..tiles.sample_crops import decode_sample_tiles
from .record import COEFFICIENT_TILES, INDEXED_JPEG, SAMPLE_TILES, STORAGE_KINDS

_PLANE_DECODERS = {
    INDEXED_JPEG: decode_indexed_jpeg,
    COEFFICIENT_TILES: decode_coefficient_tiles,
    SAMPLE_TILES: decode_sample_tiles,
}


def plane_decoders(codecs: Range) -> dict[int, Any]:
    """The plane decoders for a file whose records have codecs in this range."""
    return {codec: decoder for codec, decoder in _PLANE_DECODERS.items() if codecs.low <= codec <= codecs.high}


def decoder_addresses(decoders: dict[int, Any]) -> Array:
    """For each codec, the address of its plane decoder, or zero if it has none among these."""
    addresses = np.zeros(len(STORAGE_KINDS), np.int64)
    for codec, decoder in decoders.items():
        addresses[codec] = linked_address(decoder)
    return addresses
