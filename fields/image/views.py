"""Several views of one JPEG: the first decodes all of it, and the others resize from the same planes.

Their decoders share each thread's scratch, which has a note of whose planes it holds.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...pipeline.imaging.bands import Layer
from ...pipeline.imaging.reduction import ALL
from ...pipeline.kernels import inline
from ...pipeline.simd.span import Span, address_of, cast, span_at

NOTE_SIZE = 128

_NOTE = np.dtype([(name, "i8") for name in ("sample", "arena_used", "has_chroma")])
_LAYER = np.dtype([(name, "i8") for name in ("address", "size", "stride", "subsampling_x", "subsampling_y")])
_LAYERS_START = _NOTE.itemsize


@inline
def holds(note: Span, index: int) -> bool:
    """Scratch starts as zeros, so samples count from one."""
    return bool(cast(note, _NOTE)[0].sample == index + 1)


@inline
def forget(note: Span) -> None:
    cast(note, _NOTE)[0].sample = 0


@inline
def remember(note: Span, index: int, luma: Layer, chroma: Layer, has_chroma: bool, arena: Span) -> None:
    head, layers = cast(note, _NOTE)[0], cast(note[_LAYERS_START:], _LAYER)
    head.sample, head.arena_used, head.has_chroma = index + 1, cast(arena, np.int64)[0], has_chroma
    _write(layers[0], luma)
    _write(layers[1], chroma)


@inline
def recall(note: Span, arena: Span) -> tuple[Layer, Layer, bool]:
    """The luma, the chroma and whether there is any. The arena goes on after them."""
    head, layers = cast(note, _NOTE)[0], cast(note[_LAYERS_START:], _LAYER)
    cast(arena, np.int64)[0] = head.arena_used
    return _read(layers[0], 1), _read(layers[1], 2), head.has_chroma != 0


@inline
def _write(entry: Any, layer: Layer) -> None:
    entry.address, entry.size, entry.stride = address_of(layer.data), len(layer.data), layer.stride
    entry.subsampling_x, entry.subsampling_y = layer.subsampling_x, layer.subsampling_y


@inline
def _read(entry: Any, channels: int) -> Layer:
    data = span_at(entry.address, entry.size, np.uint8)
    return Layer(data, True, entry.stride, channels, 0, 0, entry.subsampling_x, entry.subsampling_y, ALL)
