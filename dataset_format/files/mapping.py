"""Mapping many files. Python's own `mmap` keeps a descriptor open for each, and a process has about a thousand."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np

from ..common.memory import Array

# Linux allows a process 65,530 mappings by default, and libraries, threads and the allocator need their share.
_MOST_MAPPINGS = 40_000
_addresses: set[int] = set()


def can_map(num_files: int) -> bool:
    return len(_addresses) + num_files <= _MOST_MAPPINGS


def map_file(descriptor: int, size: int) -> Array:
    """A file's bytes, read-only. The mapping lasts as long as any view of it, and needs no descriptor."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_Mapping(descriptor, size))


def allocate(size: int) -> Array:
    """Memory that returns to the system when it is dropped. The C allocator would keep some for each thread."""
    if size < 1 << 18 or sys.platform == "win32":
        return np.empty(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)), np.uint8)


def untouched_zeros(size: int) -> Array:
    """Zeros that take memory a small page at a time. NumPy's huge pages would all be filled by one random batch."""
    if size < 1 << 22 or sys.platform == "win32":
        return np.zeros(size, np.uint8)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _c_library().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _addresses.add(address)
        # Not at exit, when a worker thread may still be reading.
        weakref.finalize(self, _unmap, address, size).atexit = False
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}


def _unmap(address: int, size: int) -> None:
    _addresses.discard(address)
    _c_library().munmap(address, size)


@functools.cache
def _c_library() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    library.mmap.restype, library.munmap.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_size_t]
    return library
