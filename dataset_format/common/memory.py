"""Arrays and the memory behind them: addresses, views of raw memory, and memory reserved from the system."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from typing import Any, TypeAlias

import numpy as np

from .errors import PipelineError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
CACHE_LINE = 64
_HUGE_PAGES_FROM = 4 << 20
# With this flag Linux grants more address space than it has memory. Python 3.11 has no name for it.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def reserve(nbytes: int, dense: bool = False) -> Array:
    """Zeroed, page-aligned bytes. A page takes memory once it is written, and is freed with the array's last view.

    `dense` says that every byte will be used. Large arrays then get huge pages, which cause fewer page faults.
    """
    options = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        mapping = mmap.mmap(-1, max(nbytes, 1), **options)
    except (OSError, OverflowError) as error:
        raise PipelineError(f"cannot reserve {nbytes:,} bytes ({error}). Use smaller batches or outputs") from None
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE if dense and nbytes >= _HUGE_PAGES_FROM else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8, nbytes)


def bytes_at(address: int, size: int) -> Array:
    """A view of memory that the caller keeps alive."""
    return np.asarray(MemoryRegion(address, size, readonly=False))


def zeros_keeping_gil(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.zeros`, which releases the GIL. Winning it back from a busy training loop takes 5 ms."""
    return np.ndarray(shape, dtype, bytearray(math.prod(shape) * dtype.itemsize))


def array_address(array: Array) -> int:
    return array.ctypes.data  # `__array_interface__` would also describe the dtype, which is slow for records.


class MemoryRegion:
    """Bytes at an address, for `np.asarray`. The array and all its views keep this object alive."""

    def __init__(self, address: int, size: int, readonly: bool) -> None:
        self.__array_interface__ = {"data": (address, readonly), "shape": (size,), "typestr": "|u1", "version": 3}
