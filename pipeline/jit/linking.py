"""Kernels that other kernels call through an address, which they receive as data.

An ordinary call compiles the callee into its caller. A linked kernel is compiled and cached on its own, and only if
someone asks for its address, so a caller that can reach several of them costs only those that a dataset needs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import types

from .kernels import compile_signature, linked_kernel

_SIGNATURE = (types.int64, types.int64)


def linked(function: Callable[[int, int], int]) -> Any:
    """Declare a kernel that compiled code calls with `simd.control.try_call`. Python cannot call it."""
    return linked_kernel(function)


def linked_address(function: Any) -> int:
    """Compile or load a linked kernel, and return its address. That is 0 while `compile_together` postpones it."""
    compile_signature(function, _SIGNATURE)
    if (compiled := function.overloads.get(_SIGNATURE)) is None:
        return 0
    return address_of_compiled(compiled)


def address_of_compiled(compiled: Any) -> int:
    """The address of one of a numba function's `overloads`."""
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))
