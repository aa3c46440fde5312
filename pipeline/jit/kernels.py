"""The ways in which Stoker's own functions are compiled.

Compiling functions that only other compiled functions call.

numba optimises and assembles every function on its own, and then again within each caller. A kernel
written as many small steps would take several times as long to compile as one long function. These
helpers stop at LLVM IR, and the kernel that links them is optimised and assembled once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from .kernel_cache import KernelCache


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, module: Any) -> None:
        # Inlined into a large caller, a hot loop would lose its registers to the code around it.
        for function in module.functions:
            if function.blocks and "alwaysinline" not in function.attributes and "stoker" in function.name:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _LinkOnlyCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context = self.state.targetctx
        self.state.library = _LinkOnlyLibrary(context.codegen(), function.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        handle = object()  # Callers find a function by its entry point, of which there is none.
        context.insert_user_function(handle, result.fndesc, [result.library])
        return result._replace(entry_point=handle)


class Helper(CPUDispatcher):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        options = {**options, "nopython": True, "no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options, pipeline_class=_LinkOnlyCompiler)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """One version for all constant arguments; LLVM folds them when it inlines."""
        return super().get_call_template([types.unliteral(argument) for argument in arguments], keywords)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(f"{self.py_func.__name__} can only be called from compiled code")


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
