"""Arrays and the memory behind them: addresses, views of raw memory, and memory reserved from the system."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any, TypeAlias

import numpy as np

from .errors import PipelineError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
CACHE_LINE = 64
_HUGE_PAGES_FROM = 4 << 20


def reserve(nbytes: int, dense: bool = False) -> Array:
    """Zeroed, page-aligned bytes that cost memory only where they are touched, and go back to the system.

    `dense` says that all of it will be used, so that huge pages save faults and waste nothing.
    """
    options = {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        mapping = mmap.mmap(-1, max(nbytes, 1), **options)
    except (OSError, OverflowError) as error:
        raise PipelineError(f"cannot reserve {nbytes:,} bytes ({error}). Use smaller batches or outputs") from None
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE if dense and nbytes >= _HUGE_PAGES_FROM else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8, nbytes)


def bytes_at(address: int, size: int) -> Array:
    """A view of memory that the caller keeps alive."""
    return np.asarray(_Region({"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}))


def array_address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class _Region:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface
