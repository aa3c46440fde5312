"""Branch hints, a clock, atomic operations, locks, and calling compiled functions by address."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .emit import I1, I8, I32, I64, as_index, call_llvm, primitive
from .span import SpanType, element_pointer
from .target import IS_ARM, IS_X86

_POINTER = I8.as_pointer()


@primitive
def unlikely(condition: Any) -> Any:
    """The condition, with a hint to LLVM that it is rarely true."""
    return types.boolean, lambda context, builder, value: call_llvm(builder, "llvm.expect.i1", I1, [value, I1(0)])


@primitive
def read_clock() -> Any:
    """A counter that runs at a constant but unknown rate. It stays at zero on CPUs that offer none."""

    def emit(context: Any, builder: Any) -> Any:
        if IS_ARM:  # On Arm, only the operating system may read the cycle counter.
            name = builder.module.add_metadata(["cntvct_el0"])
            return call_llvm(builder, "llvm.read_volatile_register.i64", I64, [name])
        return call_llvm(builder, "llvm.readcyclecounter", I64, []) if IS_X86 else I64(0)

    return types.int64, emit


def _atomic(operation: str, span: Any, index: Any, operand: Any) -> Any:
    def emit(context: Any, builder: Any, words: Any, position: Any, value: Any) -> Any:
        pointer = element_pointer(context, builder, span, words, as_index(context, builder, position, index), I64(1))
        return builder.atomic_rmw(operation, pointer, as_index(context, builder, value, operand), "seq_cst")

    return (types.int64, emit) if span == SpanType(types.int64) else None


@primitive
def atomic_add(span: Any, index: Any, amount: Any) -> Any:
    """Add to `span[index]`, and return its previous value."""
    return _atomic("add", span, index, amount)


@primitive
def atomic_swap(span: Any, index: Any, value: Any) -> Any:
    """Set `span[index]`, and return its previous value."""
    return _atomic("xchg", span, index, value)


@primitive
def atomic_load(span: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, words: Any, position: Any) -> Any:
        pointer = element_pointer(context, builder, span, words, as_index(context, builder, position, index), I64(1))
        return builder.load_atomic(pointer, "seq_cst", 8)

    return (types.int64, emit) if span == SpanType(types.int64) else None


@primitive
def acquire_lock(lock: Any) -> Any:
    """Wait for a lock from `PyThread_allocate_lock`. These locks are portable and need no GIL."""

    def emit(context: Any, builder: Any, address: Any) -> None:
        call_llvm(builder, "PyThread_acquire_lock", I32, [builder.inttoptr(address, _POINTER), I32(1)])

    return types.none, emit


@primitive
def release_lock(lock: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any) -> None:
        call_llvm(builder, "PyThread_release_lock", ir.VoidType(), [builder.inttoptr(address, _POINTER)])

    return types.none, emit


@primitive
def call_c(function: Any, pointer: Any, size: Any, option: Any) -> Any:
    """Call the C function `int f(void *, size_t, int)` at an address, and drop its result.

    Calling it by name would keep the kernel from loading on a system that lacks it.
    """

    def emit(context: Any, builder: Any, address: Any, first: Any, second: Any, third: Any) -> None:
        callee = builder.inttoptr(address, ir.FunctionType(I32, [_POINTER, I64, I32]).as_pointer())
        builder.call(callee, [builder.inttoptr(first, _POINTER), second, builder.trunc(third, I32)])

    return types.none, emit


@primitive
def try_call(function: Any, first: Any, second: Any) -> Any:
    """Call the numba function `(int64, int64) -> int64` at an address.

    Returns a status, zero on success, and the exception that `rethrow` can raise later.
    """
    result = types.UniTuple(types.int64, 2)

    def emit(context: Any, builder: Any, address: Any, *arguments: Any) -> Any:
        signature = context.call_conv.get_function_type(types.int64, (types.int64, types.int64))
        returned = cgutils.alloca_once(builder, I64)
        exception = cgutils.alloca_once(builder, signature.args[1].pointee, zfill=True)
        status = builder.call(builder.inttoptr(address, signature.as_pointer()), [returned, exception, *arguments])
        outcome = builder.sext(status, I64), builder.ptrtoint(builder.load(exception), I64)
        return context.make_tuple(builder, result, outcome)

    return result, emit


@primitive
def rethrow(status: Any, exception: Any) -> Any:
    """Raise the exception that `try_call` returned, if its status is not zero."""

    def emit(context: Any, builder: Any, code: Any, address: Any) -> None:
        slot = builder.function.args[1]  # Where numba's calling convention expects the exception.
        with builder.if_then(builder.icmp_signed("!=", code, I64(0))):
            builder.store(builder.inttoptr(address, slot.type.pointee), slot)
            builder.ret(builder.trunc(code, I32))

    return types.none, emit
