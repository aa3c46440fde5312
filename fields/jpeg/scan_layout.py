"""Where the blocks of a JPEG's scans lie in one flat array of coefficients, for reading and for writing them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array

#: The JPEG standard's limit on the blocks in one MCU.
MOST_BLOCKS_PER_MCU = 10
#: The columns of `ScanLayout.blocks`. The first three count coefficients.
LAYOUT_WIDTH = 4
FIRST, ROW_STEP, COLUMN_STEP, COMPONENT = range(LAYOUT_WIDTH)


class ScanLayout(NamedTuple):
    """A scan's grid of MCUs, and a row of `blocks` for each block of an MCU.

    In the MCU at (row, column), that block starts at `FIRST + row * ROW_STEP + column * COLUMN_STEP`.
    """

    rows: int
    columns: int
    blocks: Array


class CoefficientBuffer:
    """Zeroed coefficients for every block of an image, padded to whole MCUs."""

    def __init__(self, height: int, width: int, sampling: Sequence[tuple[int, int]]) -> None:
        self._height, self._width, self._sampling = height, width, sampling
        self._most_across, self._most_down = (max(factors) for factors in zip(*sampling, strict=True))
        self._rows, self._columns = -(-height // (8 * self._most_down)), -(-width // (8 * self._most_across))
        sizes = [self._rows * self._columns * across * down * 64 for across, down in sampling]
        self._starts = [sum(sizes[:number]) for number in range(len(sizes))]
        self.flat = np.zeros(sum(sizes), np.int16)
        #: For each component, a view of shape (rows, columns, 64).
        self.planes = tuple(
            self.flat[start : start + size].reshape(self._rows * down, self._columns * across, 64)
            for start, size, (across, down) in zip(self._starts, sizes, sampling, strict=True)
        )

    def layout(self, components: Sequence[int]) -> ScanLayout:
        """The order in which a scan of these components holds their blocks."""
        if len(components) == 1:  # Such a scan goes block by block, and leaves out the padding.
            (number,) = components
            across, down = self._sampling[number]
            rows = -(-self._height * down // (8 * self._most_down))
            columns = -(-self._width * across // (8 * self._most_across))
            return ScanLayout(rows, columns, np.array([(self._starts[number], self._row_size(number), 64, number)]))
        blocks = [
            (
                self._starts[number] + y * self._row_size(number) + x * 64,
                down * self._row_size(number),
                across * 64,
                number,
            )
            for number in components
            for across, down in [self._sampling[number]]
            for y in range(down)
            for x in range(across)
        ]
        return ScanLayout(self._rows, self._columns, np.array(blocks))

    def _row_size(self, number: int) -> int:
        return int(self._columns * self._sampling[number][0] * 64)
