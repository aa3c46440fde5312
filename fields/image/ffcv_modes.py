"""How FFCV's write modes choose between pixels and JPEG."""

from __future__ import annotations

import hashlib
import zlib
from dataclasses import dataclass

from .encoding import ImageEncoder, Size
from .inputs import ImageSource

WRITE_MODES = ("raw", "jpg", "smart", "proportion")


@dataclass
class FfcvEncoder(ImageEncoder):
    write_mode: str
    smart_threshold: float | None
    proportion: float

    def _codec_for(self, source: ImageSource, size: Size) -> str:
        if self.write_mode == "smart":
            is_jpeg = self.smart_threshold is not None and self._raw_bytes(size) > self.smart_threshold
        elif self.write_mode == "proportion":
            is_jpeg = _lot(source) < self.proportion
        else:
            is_jpeg = self.write_mode == "jpg"
        return "jpeg" if is_jpeg else "raw"

    def _scaled(self, side: int, ratio: float) -> int:
        return int(side * ratio)  # FFCV rounds down, and scripts rely on the sizes that result.

    def _turns_pil_images(self) -> bool:
        return False


def _lot(source: ImageSource) -> float:
    """A uniform number from the image's content. A generator's draws would depend on which worker took it."""
    checksum = zlib.crc32(source if isinstance(source, bytes) else source.tobytes())
    mixed = hashlib.blake2b(checksum.to_bytes(4, "little"), digest_size=4).digest()
    return int.from_bytes(mixed, "little") / 2**32
