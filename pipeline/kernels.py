"""The ways in which Stoker's own functions are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from .helper_compiler import Helper
from .kernel_cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

# numba hands `forceinline` down to whatever is compiled on the way, unless that sets its own.
OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "forceinline": False}


def kernel(function: Function) -> Function:
    """A function that Python calls, or that an operation's `generate_code` returns. It is cached on disk."""
    return _cached(function, numba.njit(**OPTIONS)(function))


def brief_kernel(function: Function) -> Function:
    """A kernel that keeps the GIL. Beside a busy Python thread, winning it back would take 5 ms."""
    return _cached(function, numba.njit(**{**OPTIONS, "nogil": False})(function))


def inline(function: Function) -> Function:
    """A step that only compiled code calls, and that costs no call."""
    return cast(Function, Helper(function, {**OPTIONS, "forceinline": True}))


def routine(function: Function) -> Function:
    """A larger step that only compiled code calls, and that stays a function of its own."""
    return cast(Function, Helper(function, OPTIONS))


def is_cached(dispatcher: Any) -> bool:
    return isinstance(getattr(dispatcher, "_cache", None), KernelCache)


def _cached(function: Function, dispatcher: Any) -> Function:
    dispatcher._cache = KernelCache(function.__name__, (function.__module__,))
    return cast(Function, dispatcher)
