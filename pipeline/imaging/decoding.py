"""How the decoder of a compressed image hands its pixels to the image kernel.

Each kind of stored image has a *plane decoder*: a linked kernel (jit/linking.py) that takes the address of a `DECODING`
record and a step. A plane is the image's channels, or a JPEG's luma, or its Cb and Cr.

1. At step `OPEN` it checks the stored header, and calls `add_plane` for each plane with the area that covers the crop.
2. A step that is a plane's number asks for one *strip* of that plane: `strip_rows` rows from `plane.row` on, written as
   bands (bands.py) to `strip_of(plane)`. The kernel asks for each strip when the resize needs it, so that it is still
   in cache when it is resized.

A decoder that cannot work in strips decodes everything at `OPEN`, into `plane_memory`, and calls `add_decoded_plane`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..parts import ValueInParts
from ..simd.heap import allocate, free
from ..simd.span import Span, address_of, span_at
from .arena import OVERHEAD, round_up
from .bands import BAND_ROWS, Layer
from .filters import Axis, whole_axis

OPEN = -1
MOST_PLANES = 2
#: Any plane decoder may use this many bytes from the start of `scratch_of`. They last until the next image is opened.
SCRATCH_SIZE = 64 << 10


def _integers(*names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names]


PLANE = np.dtype(
    [
        *_integers("top", "left", "rows", "columns"),  # Its `Area`.
        *_integers("channels", "subsampling_x", "subsampling_y", "kept", "repeats", "stride"),  # As in its `Layer`.
        *_integers("strip_rows"),
        *_integers("address", "size"),  # Its memory, which holds one strip or all of them.
        *_integers("first_held"),  # The row at the start of that memory.
        *_integers("row", "decoded"),  # The first row of the latest strip, and the row after that strip.
    ]
)

DECODING = np.dtype(
    [
        # The image as it is stored: transposed if its EXIF orientation says so, and not mirrored.
        *_integers("height", "width", "transposed"),
        *_integers("channels"),  # Those that are wanted. With one, a JPEG's chroma is not.
        *_integers("top", "bottom", "left", "right"),  # The crop, in pixels.
        *_integers("kept"),  # The samples on each side of an 8×8 block of luma that the resize needs.
        *_integers("data", "data_size", "checksums", "checksum_count", "seed", "flags", "first_flag"),  # The value.
        *_integers("index", "index_size"),  # A JPEG's index, or what Python has prepared.
        *_integers("scratch", "scratch_size"),
        *_integers("keeps_all"),  # Whether a plane's memory holds all of its strips, for other views to read.
        *_integers("free_start", "free_stop"),  # The addresses of the scratch memory that is left for planes.
        *_integers("num_planes"),
        ("heap", "i8", MOST_PLANES),  # For each plane, the memory that it took from the heap, or zero.
        ("planes", PLANE, MOST_PLANES),
        *_integers("shared_sample"),  # One more than the index of the sample whose whole planes are held, or zero.
    ]
)


class Area(NamedTuple):
    """A rectangle of a plane, in the plane's own samples."""

    top: int
    left: int
    rows: int
    columns: int


@inline
def decoding_at(address: int) -> Any:
    return span_at(address, 1, DECODING)[0]


@inline
def set_stored_value(job: Any, value: ValueInParts) -> None:
    job.data, job.data_size = address_of(value.data), len(value.data)
    job.checksums, job.checksum_count = address_of(value.checksums), len(value.checksums)
    job.seed, job.flags, job.first_flag = value.seed, value.flags, value.first_flag


@inline
def stored_value(job: Any) -> ValueInParts:
    """The image's bytes. Pass each range of them to `check_parts` before using it."""
    data, checksums = span_at(job.data, job.data_size, np.uint8), span_at(job.checksums, job.checksum_count, np.uint32)
    return ValueInParts(data, checksums, job.seed, job.flags, job.first_flag)


@inline
def scratch_of(job: Any) -> Span:
    return span_at(job.scratch, job.scratch_size, np.uint8)


@inline
def crop_axes(job: Any) -> tuple[Axis, Axis]:
    """The crop's rows and columns, in the form that `filters.sample_range` takes."""
    return whole_axis(job.top, job.bottom - job.top, 1, False), whole_axis(job.left, job.right - job.left, 1, False)


@routine
def plane_memory(job: Any, nbytes: int) -> Span:
    """Memory for the plane that is added next.

    An image that is too large for the scratch gets memory from the heap for as long as it is in hand. So the scratch
    need not be as large as the largest image that a file might hold.
    """
    start = job.free_start
    if nbytes <= job.free_stop - start:
        job.free_start += round_up(nbytes, OVERHEAD)
    else:
        job.heap[job.num_planes] = start = allocate(nbytes + OVERHEAD)
        if start == 0:
            raise MemoryError("there is not enough memory to decode the image")
    return span_at(round_up(start, OVERHEAD), nbytes, np.uint8)


@routine
def free_heap(job: Any) -> None:
    for number in range(MOST_PLANES):
        if job.heap[number]:
            free(job.heap[number])
            job.heap[number] = job.shared_sample = 0


@routine
def add_plane(job: Any, area: Area, channels: int, strip_rows: int, across: int, down: int, kept: int) -> None:
    """Declare the next plane. `across` and `down` are its subsampling. `strip_rows` must be whole bands."""
    stride, strips = area.columns * channels * BAND_ROWS, -(-area.rows // strip_rows) if job.keeps_all else 1
    memory, plane = plane_memory(job, strips * strip_rows // BAND_ROWS * stride), job.planes[job.num_planes]
    add_decoded_plane(job, Layer(memory, True, stride, channels, area.left, area.top, across, down, kept, 0))
    plane.rows, plane.columns, plane.strip_rows, plane.decoded = area.rows, area.columns, strip_rows, area.top


@routine
def add_decoded_plane(job: Any, layer: Layer) -> None:
    """Declare the next plane, all of whose bands are in `layer` already."""
    plane = job.planes[job.num_planes]
    plane.address, plane.size, plane.stride = address_of(layer.data), len(layer.data), layer.stride
    plane.channels, plane.kept, plane.repeats = layer.channels, layer.kept, layer.repeats
    plane.subsampling_x, plane.subsampling_y = layer.subsampling_x, layer.subsampling_y
    plane.top, plane.left, plane.first_held = layer.top, layer.left, layer.top
    plane.rows = len(layer.data) // layer.stride * BAND_ROWS
    plane.decoded = plane.top + plane.rows
    job.num_planes += 1


@inline
def layer_of(plane: Any) -> Layer:
    data, across, down = span_at(plane.address, plane.size, np.uint8), plane.subsampling_x, plane.subsampling_y
    kept, repeats = plane.kept, plane.repeats
    return Layer(data, True, plane.stride, plane.channels, plane.left, plane.top, across, down, kept, repeats)


@inline
def band_of(plane: Any, row: int) -> Span:
    """The plane's memory, from the band that starts at `row` on."""
    return span_at(plane.address, plane.size, np.uint8)[(row - plane.first_held) // BAND_ROWS * plane.stride :]


@inline
def strip_of(plane: Any) -> Span:
    """Where the strip that is asked for goes."""
    return band_of(plane, plane.row)
