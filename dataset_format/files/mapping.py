"""Mapping files into memory without keeping them open.

Before Python 3.13, `mmap.mmap` holds a descriptor for each mapping. A process may often have only 1,024 descriptors,
and a dataset may have ten thousand shards, so this module calls the C library's `mmap` itself.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np

from ..common.memory import Array, MemoryRegion

# Linux allows a process 65,530 mappings by default, and libraries, threads and the allocator need their share.
_MOST_MAPPINGS = 40_000
_addresses: set[int] = set()


def can_map(num_files: int) -> bool:
    return len(_addresses) + num_files <= _MOST_MAPPINGS


def map_file(descriptor: int, size: int) -> Array:
    """A file's bytes, read-only. The mapping lasts as long as any view of it, and needs no descriptor."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    address = _c_library().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _addresses.add(address)
    region = MemoryRegion(address, size, readonly=True)
    # It is not unmapped when Python exits, because a worker thread may still be reading it.
    weakref.finalize(region, _unmap, address, size).atexit = False
    return np.asarray(region)


def _unmap(address: int, size: int) -> None:
    _addresses.discard(address)
    _c_library().munmap(address, size)


@functools.cache
def _c_library() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    library.mmap.restype, library.munmap.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_size_t]
    return library
