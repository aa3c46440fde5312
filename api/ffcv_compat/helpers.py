"""The helper functions of `ffcv.utils` and `ffcv.libffcv`, and the constant of `ffcv.fields.base`."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ..dataset_format.common.memory import Array
from ..dataset_format.layout import align
from ..pipeline import memory

__all__ = [
    "ARG_TYPE",
    "align_to_page",
    "chunks",
    "decode_null_terminated_string",
    "is_power_of_2",
    "memcpy",
    "read",
    "s_print",
]

#: What `Field.to_binary` returns.
ARG_TYPE = np.dtype([("f0", np.uint8, (1024,))])

_printing = threading.Lock()


@register_jitable  # type: ignore[untyped-decorator]
def memcpy(source: Array, dest: Array) -> None:
    """`stoker.pipeline.memcpy`."""
    memory.memcpy(source, dest)


def read(fileno: int, destination: Array, offset: int) -> int:
    """Fill an array with a file's bytes from `offset` on. Returns how many there were."""
    if hasattr(os, "pread"):
        data = os.pread(fileno, destination.nbytes, offset)
    else:
        os.lseek(fileno, offset, os.SEEK_SET)
        data = os.read(fileno, destination.nbytes)
    memory.memcpy(np.frombuffer(data, np.uint8), destination)
    return len(data)


def chunks(lst: Any, n: int) -> Iterator[Any]:
    """Consecutive slices of length `n`; the last may be shorter."""
    return (lst[start : start + n] for start in range(0, len(lst), n))


def is_power_of_2(n: int) -> bool:
    return n > 0 and int(n).bit_count() == 1


def align_to_page(ptr: int, page_size: int) -> int:
    """Round up to a multiple of `page_size`."""
    return align(int(ptr), int(page_size))


def decode_null_terminated_string(bytes: Array) -> str:
    return bytes.tobytes().partition(b"\0")[0].decode()


def s_print(*a: Any, **b: Any) -> None:
    """`print`, one thread at a time."""
    with _printing:
        print(*a, **b)
