"""Hints for LLVM's treatment of loops."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .emit import call_llvm, primitive


@primitive
def keep_rolled() -> Any:
    """Keep the loop whose body calls this from being unrolled. It generates no instruction.

    LLVM unrolls a small loop up to eight times if it does not know the count. For a loop that runs only a few times,
    the tests before and after the unrolled body cost more than the work, and the copies take time to compile.
    """

    def emit(context: Any, builder: Any) -> None:
        call_llvm(builder, "llvm.sideeffect", ir.VoidType(), []).attributes.add("convergent")

    return types.none, emit
