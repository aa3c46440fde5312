"""Memory for batches and for workers' scratch."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import deque
from typing import Any

import numpy as np

from ..dataset_format.errors import PipelineError
from ..dataset_format.layout import Array
from ..pipeline.memory import array_address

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


class BufferPool:
    """Buffers of one size. It never waits, and never lends a buffer of which a view is still alive.

    `take` returns an array whose base is a lease. Every view, tensor or DLPack capsule made from that
    array keeps the lease alive, and the lease's end returns the buffer. Beyond `keep`, returned
    buffers are freed.
    """

    def __init__(self, nbytes: int, keep: int) -> None:
        self.nbytes, self.keep = nbytes, keep
        # No lock: a lease may end within any allocation, on a thread that would already hold it.
        self._free: deque[_Receipt] = deque(maxlen=keep)

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        try:
            memory, address = self._free.pop().buffer
        except IndexError:
            memory = self._allocate()
            address = array_address(memory)
        lease = _Lease(memory, address, math.prod(shape) * dtype.itemsize, self._free)
        return np.ndarray(shape, dtype, np.asarray(lease).data)

    @property
    def has_spare(self) -> bool:
        return bool(self._free)

    def _allocate(self) -> Array:
        if self.nbytes >= mmap.PAGESIZE * 16:
            return reserve(self.nbytes, dense=True)
        # Users keep small batches, such as labels, by the thousand, and the system limits mappings.
        memory = np.empty(self.nbytes + CACHE_LINE, np.uint8)
        return memory[-array_address(memory) % CACHE_LINE :]


class _Lease:
    """Its end runs no Python code, in which Ctrl-C would be lost: a weak reference's callback returns the buffer."""

    __slots__ = ("__array_interface__", "__weakref__", "_receipt")

    def __init__(self, memory: Array, address: int, nbytes: int, free: deque[_Receipt]) -> None:
        self._receipt = _Receipt(self, free.append)
        self._receipt.buffer = memory, address
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


class _Receipt(weakref.ref[_Lease]):
    __slots__ = ("buffer",)
    buffer: tuple[Array, int]


class Pools:
    """A loader's pools, one for each place in its pipelines that needs batch-sized memory. They outlast epochs."""

    def __init__(self) -> None:
        self.keep = 1
        self._pools: dict[object, BufferPool] = {}

    def take(self, place: object, capacity: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A batch of `shape`, in a buffer that would hold `capacity` such samples."""
        nbytes = max(capacity, shape[0]) * math.prod(shape[1:]) * dtype.itemsize
        pool = self._pools.get(place)
        if pool is None or (pool.nbytes, pool.keep) != (nbytes, self.keep):
            pool = self._pools[place] = BufferPool(nbytes, self.keep)
        return pool.take(shape, dtype)

    def has_spare(self) -> bool:
        """Whether the largest buffer could be taken without allocating."""
        pools = list(self._pools.values())
        return not pools or max(pools, key=lambda pool: pool.nbytes).has_spare
