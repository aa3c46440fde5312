"""Storing frames as tiles. This module imports numba, so `VideoField` imports it only once it meets such a frame."""

from __future__ import annotations

from ...dataset_format.common.memory import Array
from ..image.encoding import StoredImage
from ..image.record import SAMPLE_TILES
from ..image.tiling import TileEncoder, pack_samples


class FrameEncoder(TileEncoder):
    """Unlike an image, a flat drawing becomes tiles too, since a clip is read without Pillow."""

    def _store_array(self, pixels: Array) -> StoredImage:
        return StoredImage(SAMPLE_TILES, pack_samples(pixels), *pixels.shape[:2])
