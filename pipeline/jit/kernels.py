"""The decorators that compile Stoker's own functions, and what the rest of Stoker may ask of a compiled function.

numba optimises and assembles every function on its own, and then again within each caller. A kernel
written as many small steps would take several times as long to compile as one long function. So the
helpers made by `inline` and `routine` stop at LLVM IR, and the kernel that links them is optimised once.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin, get_type_hints

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core import errors
from numba.extending import is_jitted

from ..simd.span import Span, SpanType

try:
    from . import parallel
    from .internals import Helper, has_cache
    from .kernel_cache import KernelCache
except ImportError as error:
    HAS_HOOKS = False
    warnings.warn(
        f"Stoker cannot use the internals of numba {numba.__version__} ({error}). Its kernels will compile slowly, "
        "and again in each process. Run `pip install stoker` again, which installs a version of numba that fits.",
        RuntimeWarning,
        stacklevel=1,
    )
else:
    HAS_HOOKS = True

#: What numba raises for a function that it cannot compile.
COMPILE_ERRORS = (errors.NumbaError, getattr(errors, "UnsupportedBytecodeError", errors.NumbaError), TypeError)

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

# numba hands `forceinline` and `fastmath` down to whatever is compiled on the way, unless that sets its own.
OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "forceinline": False, "fastmath": False}


def kernel(function: Function) -> Function:
    """A function that Python calls, or that an operation's `generate_code` returns. It is cached on disk."""
    return _kernel(function, OPTIONS)


def brief_kernel(function: Function) -> Function:
    """A short kernel, which keeps the GIL. Taking the GIL back from a busy Python thread would take 5 ms."""
    return _kernel(function, {**OPTIONS, "nogil": False})


def inline(function: Function) -> Function:
    """A helper that only compiled code can call. Its code is copied into each caller."""
    return _helper(function, {**OPTIONS, "forceinline": True})


def routine(function: Function) -> Function:
    """A larger helper that only compiled code can call. It stays a function of its own."""
    return _helper(function, OPTIONS)


def early_routine(function: Function) -> Function:
    """A routine that another process can compile while its caller is being compiled. See `parallel`.

    Its annotations must give the types that it is called with: numbers, spans, and named tuples of those. A span holds
    bytes, unless it is `Annotated` with a dtype. Wrong annotations only waste the other process's work.
    """
    helper: Any = routine(function)
    hints = get_type_hints(function, include_extras=True)
    helper.stoker_types = tuple(_type_of_hint(hint) for name, hint in hints.items() if name != "return")
    return cast(Function, helper)


def _type_of_hint(hint: Any) -> Any:
    if hint is Span or get_origin(hint) is Annotated:
        return SpanType(numba.from_dtype(np.dtype(np.uint8 if hint is Span else get_args(hint)[1])))
    if issubclass(hint, tuple):
        members = get_type_hints(hint, include_extras=True).values()
        return numba.types.BaseTuple.from_types([_type_of_hint(member) for member in members], hint)
    return numba.typeof(hint())


def linked_kernel(function: Function) -> Function:
    """A kernel that only compiled code calls, through its address. See `linking`."""
    return _kernel(function, {**OPTIONS, "no_cpython_wrapper": True})


def _kernel(function: Function, options: dict[str, Any]) -> Function:
    dispatcher = cache_on_disk(numba.njit(**options)(function))
    dispatcher.is_stoker_kernel = True
    return cast(Function, dispatcher)


def _helper(function: Function, options: dict[str, Any]) -> Function:
    return cast(Function, cache_on_disk(Helper(function, options)) if HAS_HOOKS else numba.njit(**options)(function))


def cache_on_disk(dispatcher: Any) -> Any:
    if HAS_HOOKS:
        KernelCache(dispatcher)
    return dispatcher


def is_on_disk(dispatcher: Any) -> bool:
    return HAS_HOOKS and has_cache(dispatcher)


def is_compiled(function: Any) -> bool:
    return bool(is_jitted(function))


def is_kernel(function: Any) -> bool:
    """Whether `kernel` or `brief_kernel` made it. Its body then uses spans, and cannot run as Python."""
    return hasattr(function, "is_stoker_kernel")


def python_function(function: Any) -> Any:
    """The Python function behind a user's compiled one. Anything else is returned as it is."""
    return function.py_func if is_compiled(function) and not is_kernel(function) else function


def compile_for(function: Any, *arguments: Any) -> None:
    """Compile or load `function` for arguments of these types, without calling it."""
    if getattr(function, "_can_compile", True):  # Not if the user gave numba a signature.
        compile_signature(function, tuple(numba.typeof(argument) for argument in arguments))


def compile_signature(function: Any, signature: tuple[Any, ...]) -> None:
    if signature not in function.overloads and not (HAS_HOOKS and parallel.postpone(function, signature)):
        function.compile(signature)


def compile_together(prepare: Callable[[], Result]) -> Result:
    """Call `prepare`, and only then compile the kernels that it asked for, on all cores. See `parallel`."""
    return parallel.compile_together(prepare) if HAS_HOOKS else prepare()


def _make_forks_safe() -> None:
    """A forked child has only the thread that forked, so it would wait for ever for a lock that another one held.

    A fork therefore waits until no other thread is compiling or loading a kernel.
    """
    with contextlib.suppress(ImportError, AttributeError):
        from numba.core.compiler_lock import global_compiler_lock

        # Handlers run before a fork in reverse order. The compiler's lock must be taken first, as numba does.
        for lock in (llvm.ffi.lib._lock._lock, global_compiler_lock._lock):
            os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    os.register_at_fork(after_in_child=_forget_unfinished_imports)


def _forget_unfinished_imports() -> None:
    """numba and Pillow import modules on first use, and Python leaves their locks held in a forked child."""
    locks = getattr(importlib._bootstrap, "_module_locks", {})
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


if hasattr(os, "register_at_fork"):
    _make_forks_safe()
