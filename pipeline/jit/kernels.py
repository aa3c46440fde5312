"""The decorators that compile Stoker's own functions, and what the rest of Stoker may ask of a compiled function.

numba optimises and assembles every function on its own, and then again within each caller. A kernel
written as many small steps would take several times as long to compile as one long function. So the
helpers made by `inline` and `routine` stop at LLVM IR, and the kernel that links them is optimised once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from .internals import COMPILE_ERRORS as COMPILE_ERRORS
from .internals import Helper
from .internals import is_compiled as is_compiled
from .kernel_cache import HelperWatcher, KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

# numba hands `forceinline` down to whatever is compiled on the way, unless that sets its own.
OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "forceinline": False}


def kernel(function: Function) -> Function:
    """A function that Python calls, or that an operation's `generate_code` returns. It is cached on disk."""
    return _kernel(function, OPTIONS)


def brief_kernel(function: Function) -> Function:
    """A kernel that keeps the GIL. Beside a busy Python thread, winning it back would take 5 ms."""
    return _kernel(function, {**OPTIONS, "nogil": False})


def inline(function: Function) -> Function:
    """A step that only compiled code calls, and that costs no call."""
    return _helper(function, {**OPTIONS, "forceinline": True})


def routine(function: Function) -> Function:
    """A larger step that only compiled code calls, and that stays a function of its own."""
    return _helper(function, OPTIONS)


def _kernel(function: Function, options: dict[str, Any]) -> Function:
    dispatcher = cache_on_disk(numba.njit(**options)(function))
    dispatcher.is_stoker_kernel = True
    return cast(Function, dispatcher)


def _helper(function: Function, options: dict[str, Any]) -> Function:
    dispatcher = Helper(function, options)
    dispatcher._cache = HelperWatcher(dispatcher)
    return cast(Function, dispatcher)


def cache_on_disk(dispatcher: Any) -> Any:
    dispatcher._cache = KernelCache(dispatcher)
    return dispatcher


def is_on_disk(dispatcher: Any) -> bool:
    return isinstance(dispatcher._cache, KernelCache)


def is_kernel(function: Any) -> bool:
    """Whether `kernel` or `brief_kernel` made it. Its body then uses spans, and cannot run as Python."""
    return hasattr(function, "is_stoker_kernel")


is_cached = is_kernel


def python_function(function: Any) -> Any:
    """The Python function behind a user's compiled one. Anything else is returned as it is."""
    return function.py_func if is_compiled(function) and not is_kernel(function) else function


def compile_for(function: Any, *arguments: Any) -> None:
    """Compile or load `function` for arguments of these types, without calling it."""
    if function._can_compile:  # Not if the user gave numba a signature.
        function.compile(tuple(numba.typeof(argument) for argument in arguments))
