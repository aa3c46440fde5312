"""The arguments of a per-sample step, described so that compiled code and Python can both build them.

Each thread has a few registers that hold addresses for the sample in hand. An operand is an array or
a record at an offset from one of them, so nothing about it changes from sample to sample.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba import types

from ..dataset_format.layout import Array
from .memory import bytes_at

(
    ABSOLUTE,  # Always zero.
    SCRATCH,  # The thread's scratch memory.
    VALUE,  # What the step before returned.
    INDEX,  # The sample's index,
    ROW,  # its index row
    STORAGE_STATE,  # and its row of the batch's storage state.
    OWN,  # The registers themselves, for the three below, which hold values.
    KEY,
    ERROR_CODE,
    ERROR_VALUE,
    FIRST_BUFFER,  # From here on: the sample's place in each batch buffer.
) = range(11)


@dataclass(frozen=True)
class Operand:
    register: int
    offset: int
    shape: tuple[int, ...] | None  # None is one record.
    dtype: np.dtype[Any]
    readonly: bool = False
    #: Every index along the first axis gives the same element.
    repeated: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod((self.shape or ())[self.repeated :]) * self.dtype.itemsize

    def numba_type(self) -> Any:
        element = numba.from_dtype(self.dtype)
        if self.shape is None:
            return element
        return types.Array(element, len(self.shape), "A" if self.repeated else "C", readonly=self.readonly)

    def words(self) -> list[int]:
        """The form that `simd.arrays.make_unpacker` reads."""
        words = [self.register, self.offset, *(self.shape or ())]
        if self.repeated and self.shape:
            words += [0, *np.empty(self.shape[1:], self.dtype).strides]
        return words

    def view(self, registers: Array) -> Any:
        flat = bytes_at(int(registers[self.register]) + self.offset, self.nbytes).view(self.dtype)
        flat.flags.writeable = not self.readonly
        if self.shape is None:
            return flat.view(np.recarray)[0]
        return np.broadcast_to(flat.reshape(self.shape[1:]), self.shape) if self.repeated else flat.reshape(self.shape)


def type_of(tree: Any) -> Any:
    """The numba type of an operand, None, or a tuple or named tuple of those."""
    if isinstance(tree, tuple):
        return types.BaseTuple.from_types([type_of(part) for part in tree], type(tree))
    return types.none if tree is None else tree.numba_type()


def words_of(tree: Any) -> list[int]:
    if isinstance(tree, tuple):
        return [word for part in tree for word in words_of(part)]
    return [] if tree is None else list(tree.words())


def view_of(tree: Any, registers: Array) -> Any:
    if isinstance(tree, tuple):
        parts = [view_of(part, registers) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return None if tree is None else tree.view(registers)
