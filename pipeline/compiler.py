"""`Compiler`: how users' operations are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba

from ..dataset_format.common.threads import worker_count
from .jit.kernels import cache_on_disk, is_compiled
from .memory import memcpy, memory_read

#: Compiled code can call these as they are, and their Python bodies would not compile.
_NEED_NO_COMPILING = (memcpy, memory_read)


class Compiler:
    """Compiles the functions that operations generate, and the helpers that those call."""

    #: Whether users' operations are compiled. Change it with `set_enabled`.
    is_enabled = True
    #: What `set_num_threads` was last given.
    num_threads = 1

    @classmethod
    def set_enabled(cls, b: bool) -> None:
        """With False, loaders built from now on run users' operations as plain Python, for debugging."""
        cls.is_enabled = bool(b)

    @classmethod
    def set_num_threads(cls, n: int) -> None:
        """Records `n` for FFCV's scripts and changes nothing else: each loader has its own `num_workers` threads."""
        cls.num_threads = worker_count(n if n >= 1 else -1)

    @classmethod
    def compile(cls, code: Callable[..., Any], signature: Any = None, *, cache: bool = False) -> Any:
        """Compile `code` with numba, to run without the GIL.

        Indexing is checked, so that a mistake raises IndexError and corrupts nothing. A function that
        is known to be right can set `code.boundscheck = False`, which lets its loops use vectors.
        With `cache`, the machine code is kept on disk until the function, or a value that it uses, changes.
        A function that is compiled already is returned as it is.
        """
        if not cls.is_enabled or is_compiled(code) or code in _NEED_NO_COMPILING:
            return code
        options = {"nogil": True, "error_model": "numpy", "boundscheck": getattr(code, "boundscheck", True)}
        compiled = numba.njit(signature, **options)(code)
        return cache_on_disk(compiled) if cache and signature is None else compiled

    @classmethod
    def get_iterator(cls) -> Callable[..., range]:
        """The iterator for a loop over samples: `range`, since the loader's threads supply the parallelism."""
        return range
