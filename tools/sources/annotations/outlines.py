"""Turning COCO's polygons and run lengths into instance masks, with pycocotools.

pycocotools trusts its input: run lengths that do not add up leave memory unwritten, and a polygon takes memory in
proportion to its length. So both are checked here first.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ....dataset_format.common.account import Remark, report
from ....dataset_format.common.errors import StokerError, UsageError
from ....dataset_format.common.lazy import import_extra
from ....dataset_format.common.limits import check_image_size
from ....dataset_format.common.memory import Array

#: A polygon may have points this many times the image's longer side away from its corner.
_FARTHEST = 16
#: One run in compressed counts. Each character holds five bits, and one from "P" to "o" says that another follows.
_RUN = re.compile(r"[P-o]{0,6}[0-O]")

_EMPTY = Remark("warning", "outlines that cover no pixel of their image, and give an empty instance mask")


def mask_tools(extra: str = "coco") -> Any:
    try:
        return import_extra("pycocotools.mask", extra, "turning outlines into instance masks")
    except StokerError as error:
        raise StokerError(f"{error}. Or pass --column instances=drop") from error


@dataclass
class OutlineMasks:
    """The masks of an image's objects, drawn one at a time, since an image can have hundreds.

    An outline is a list of polygons, a dict of run lengths, a mask, or None. Its coordinates refer to a `canvas` that
    is stretched over an image of `size`. Both are (height, width).
    """

    outlines: Sequence[Any]
    canvas: tuple[int, int]
    size: tuple[int, int]

    def __iter__(self) -> Iterator[Array]:
        for number, outline in enumerate(self.outlines):
            try:
                mask = self._mask(outline)
            except UsageError as error:
                raise UsageError(f"the outline of object {number} {error}. Correct it") from None
            if outline is not None and not mask.any():
                report(_EMPTY)
            yield mask

    def _mask(self, outline: Any) -> Array:
        if outline is None:
            return np.zeros(self.size, bool)
        if isinstance(outline, list):
            return self._filled(polygons_of(outline))
        mask: Array = outline if isinstance(outline, np.ndarray) else mask_of_runs(outline)
        if mask.shape == self.size:
            return mask
        if mask.shape != self.canvas:
            raise UsageError(f"is {mask.shape[1]}x{mask.shape[0]}, but the image is {self.size[1]}x{self.size[0]}")
        return np.asarray(Image.fromarray(mask).resize(self.size[::-1], Image.Resampling.NEAREST)).view(np.uint8) > 0

    def _filled(self, polygons: list[Array]) -> Array:
        scale = [self.size[1] / self.canvas[1], self.size[0] / self.canvas[0]]
        # Fewer than three points cover no pixel, and pycocotools would take two points for a box.
        scaled = [points * scale for points in polygons if len(points) > 2]
        if not scaled:
            return np.zeros(self.size, bool)
        if (farthest := max(np.abs(each).max() for each in scaled)) > _FARTHEST * max(self.size):
            raise UsageError(f"has a point at {farthest:g}, far outside the image")
        length = sum(np.abs(np.diff(each, axis=0)).sum() for each in scaled)
        if length > _FARTHEST * (self.size[0] + _FARTHEST) * (self.size[1] + _FARTHEST):
            raise UsageError(f"is {length:.0f} pixels long, which is enough to cover the image many times")
        tools = mask_tools()
        return _decoded(tools.merge(tools.frPyObjects([each.reshape(-1).tolist() for each in scaled], *self.size)))


def polygons_of(outline: list[Any]) -> list[Array]:
    """Each polygon as (x, y) rows. Some exporters give an object's one polygon bare, as numbers or as points."""
    try:
        is_bare = not isinstance(outline[0], list | np.ndarray) or all(np.shape(each) == (2,) for each in outline)
        nested = [outline] if is_bare else outline
        polygons = [np.array(polygon, np.float64).reshape(-1, 2) for polygon in nested]
    except (TypeError, ValueError, OverflowError):
        polygons = [np.array(np.nan)]
    if not all(np.isfinite(points).all() for points in polygons):
        raise UsageError(f"must be lists of x and y, not {outline!r:.80}")
    return polygons


def mask_of_runs(outline: Any) -> Array:
    """Decode run lengths, which are a list of numbers or COCO's compressed text."""
    try:
        height, width = map(int, outline["size"])
        counts = outline["counts"]
        runs = _run_lengths(counts) if isinstance(counts, str) else [int(run) for run in counts]
    except (TypeError, ValueError, KeyError, OverflowError):
        raise UsageError(f"must be polygons, or run lengths with 'size' and 'counts', not {outline!r:.80}") from None
    if min(height, width) < 1 or min(runs, default=0) < 0 or sum(runs) != height * width:
        raise UsageError(f"has run lengths that do not cover its size of {width}x{height}")
    check_image_size(height, width, "the mask")
    return _decoded(mask_tools().frPyObjects({"size": [height, width], "counts": runs}, height, width))


def _run_lengths(counts: str) -> list[int]:
    """Unpack compressed counts. pycocotools has no call that gives them, and they must be checked."""
    codes, runs = _RUN.findall(counts), list[int]()
    if sum(map(len, codes)) != len(counts):
        raise ValueError
    for code in codes:
        run = sum(((ord(character) - 48) & 31) << 5 * place for place, character in enumerate(code))
        run -= (run >> (5 * len(code) - 1)) << 5 * len(code)  # The highest bit is the sign.
        runs.append(run + runs[-2] if len(runs) > 2 else run)
    return runs


def _decoded(runs: Any) -> Array:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools uses a call that NumPy 2 warns of.
        mask: Array = mask_tools().decode(runs).view(bool)
    return mask
