"""Settings of any length. A record's type would follow its arrays' shapes, and so compile once for each."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..dataset_format.layout import Array, align
from .kernels import inline
from .simd.span import Span, cast, span_of


def pack(*parts: Array) -> Array:
    """Arrays as one array of bytes: each one's offset and size, then their contents."""
    header, contents, offset = [], [], 16 * len(parts)
    for part in parts:
        header += [offset, part.nbytes]
        contents.append(part.tobytes().ljust(align(part.nbytes), b"\0"))
        offset += align(part.nbytes)
    return np.frombuffer(np.array(header, np.int64).tobytes() + b"".join(contents), np.uint8)


@inline
def unpack(settings: Array, number: int, dtype: Any) -> Span:
    """One of the arrays that `pack` was given, flat."""
    packed = span_of(settings)
    header = cast(packed, np.int64)
    return cast(packed[header[2 * number] : header[2 * number] + header[2 * number + 1]], dtype)
