"""`Compiler`: how users' operations are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba.core.dispatcher import Dispatcher


class Compiler:
    """Compiles the functions that operations generate, and the helpers that those call."""

    #: Whether users' operations are compiled. Change it with `set_enabled`.
    is_enabled = True

    @classmethod
    def set_enabled(cls, b: bool) -> None:
        """With False, loaders built from now on run users' operations as plain Python, for debugging."""
        cls.is_enabled = bool(b)

    @classmethod
    def compile(cls, code: Callable[..., Any], signature: Any = None) -> Any:
        """Compile `code` with numba, to run without the GIL.

        Indexing is checked, so that a mistake raises IndexError and corrupts nothing. A function that
        is known to be right can set `code.boundscheck = False`, which lets its loops use vectors.
        """
        if not cls.is_enabled or isinstance(code, Dispatcher):
            return code
        return numba.njit(signature, nogil=True, error_model="numpy", boundscheck=getattr(code, "boundscheck", True))(
            code
        )

    @classmethod
    def get_iterator(cls) -> Callable[..., range]:
        """The iterator for a loop over samples: `range`, since the loader's threads supply the parallelism."""
        return range
