"""The documented limits, which keep a small malicious or broken input from taking all memory or time.

They are adjusted by environment variables, because those also reach the commands and spawned worker processes.
"""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from .errors import LimitError, UsageError


class Limit(NamedTuple):
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if not text:
            return self.default
        if not (text.isascii() and text.replace("_", "").isdigit() and int(text.replace("_", ""))):
            raise UsageError(f"{self.variable} must be a whole number above 0, such as {self.default}, not {text!r}")
        return int(text.replace("_", ""))

    def check(self, amount: int, subject: str) -> None:
        """Refuse an amount past the limit. `subject` starts the message: "the schema has"."""
        if amount > (most := self.value):
            raise LimitError(
                f"{subject} {amount:,} {self.unit}, past the limit of {most:,}. If that is as it should be, "
                f"raise the limit with the environment variable {self.variable}={amount}"
            )


#: This is above the 200 megapixels of the largest camera sensors.
IMAGE_PIXELS = Limit("STOKER_MAX_IMAGE_PIXELS", 1 << 28, "pixels")
#: This is 38 hours at 30 frames a second.
VIDEO_FRAMES = Limit("STOKER_MAX_VIDEO_FRAMES", 1 << 22, "frames")
#: This counts the frames of all clips of one sample together.
CLIP_FRAMES = Limit("STOKER_MAX_CLIP_FRAMES", 1 << 16, "frames")
#: This is enough for the two million class names of a face recognition dataset.
SCHEMA_BYTES = Limit("STOKER_MAX_SCHEMA_BYTES", 64 << 20, "bytes")
SCHEMA_DEPTH = Limit("STOKER_MAX_SCHEMA_DEPTH", 64, "levels of nesting")
FIELDS = Limit("STOKER_MAX_FIELDS", 4096, "fields")
#: Photos hardly compress and text compresses about tenfold, while a zip bomb reaches a thousandfold.
ARCHIVE_EXPANSION = Limit("STOKER_MAX_ARCHIVE_EXPANSION", 200, "times its size")

#: libjpeg's limit on an image's sides.
LONGEST_JPEG_SIDE = 65_500

#: Up to this many unpacked bytes any ratio is allowed, because a blank bitmap compresses as well as a zip bomb.
EXPANSION_ALLOWANCE = 64 << 20

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1
_SCAN_BYTES = 1 << 20


def check_image_size(height: int, width: int, subject: str = "the image") -> None:
    if height * width > IMAGE_PIXELS.value:
        IMAGE_PIXELS.check(height * width, f"{subject} is {width}x{height}, which is")


def check_expansion(unpacked: int, packed: int, subject: str) -> None:
    """Call this with declared sizes before unpacking, or with running totals while unpacking a stream."""
    if unpacked > EXPANSION_ALLOWANCE:
        ARCHIVE_EXPANSION.check(-(-unpacked // max(packed, 1)), f"{subject} unpacks to")


def check_json_depth(text: bytes, subject: str) -> None:
    """Refuse UTF-8 JSON that is nested too deeply. It is not parsed, because the parser could overflow the stack."""
    if text.count(b"[") + text.count(b"{") <= SCHEMA_DEPTH.value:
        return
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth = quotes = 0
    for start in range(0, len(structure), _SCAN_BYTES):
        marks = np.frombuffer(structure[start : start + _SCAN_BYTES], np.uint8)
        quotes_so_far = quotes + np.cumsum(marks == ord('"'))
        depths = depth + np.cumsum(np.where(quotes_so_far & 1, 0, _STEP[marks]))
        SCHEMA_DEPTH.check(int(depths.max()), subject)
        depth, quotes = int(depths[-1]), int(quotes_so_far[-1])
