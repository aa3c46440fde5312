"""Memory from the heap, for the rare input that outgrows a kernel's scratch. Python's raw allocator needs no GIL."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .emit import I8, I64, as_index, call_llvm, primitive


@primitive
def allocate(nbytes: Any) -> Any:
    """The address of uninitialised memory, or zero if there is none."""

    def emit(context: Any, builder: Any, size: Any) -> Any:
        pointer = call_llvm(builder, "PyMem_RawMalloc", I8.as_pointer(), [as_index(context, builder, size, nbytes)])
        return builder.ptrtoint(pointer, I64)

    return types.int64, emit


@primitive
def free(address: Any) -> Any:
    def emit(context: Any, builder: Any, value: Any) -> None:
        call_llvm(builder, "PyMem_RawFree", ir.VoidType(), [builder.inttoptr(value, I8.as_pointer())])

    return types.none, emit
