"""Deciding when a flat drawing is stored as a PNG instead of as sample tiles.

Tiles hold a photo in fewer bytes than PNG does. They cannot refer back to a repeated shape or row, though, so masks,
plots and screenshots take two to five times the bytes. PNG decodes far more slowly, so it is used only where it saves
a lot. docs/sample-tiles.md has the measurements.
"""

from __future__ import annotations

import numpy as np

from ...dataset_format.common.memory import Array
from . import pillow

#: The PNG must be this many times smaller than the tiles, and save this many bytes.
_LEAST_RATIO, _LEAST_SAVING = 2, 4096

#: In a drawing, at least this share of the pixels equal their left neighbour. Photos on a plain background reach about
#: 0.6. This test spares photos the trial encoding, which takes tens of times as long as packing their tiles.
_FLAT_SHARE = 0.75
_SAMPLED_ROWS = 64


def png_of_drawing(pixels: Array, tiles_size: int) -> bytes | None:
    """The PNG to store instead of `tiles_size` bytes of tiles, or None to store the tiles. `pixels` is HWC uint8."""
    if tiles_size <= _LEAST_SAVING or not _is_flat(pixels):
        return None
    png = pillow.encoded(pillow.image_from(pixels), "PNG")
    return png if len(png) <= min(tiles_size // _LEAST_RATIO, tiles_size - _LEAST_SAVING) else None


def _is_flat(pixels: Array) -> bool:
    rows = pixels[:: -(-len(pixels) // _SAMPLED_ROWS)]
    changes = np.zeros((len(rows), rows.shape[1] - 1), bool)
    for channel in range(rows.shape[2]):  # NumPy's `any` is slow along so short an axis.
        changes |= rows[:, 1:, channel] != rows[:, :-1, channel]
    return bool(np.count_nonzero(changes) <= (1 - _FLAT_SHARE) * changes.size)
