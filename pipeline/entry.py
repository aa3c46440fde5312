"""Entry points: every compiled per-sample step behind one signature, so that one loop can run any chain.

Linking steps by address, and not into one function, means that a new pipeline compiles nothing but
its new steps, and that Stoker's own come from the cache in any combination.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from ..dataset_format.errors import PipelineError
from ..dataset_format.layout import Array
from .global_random import seed_generators
from .kernel_cache import KernelCache, short_digest
from .kernels import OPTIONS, inline, is_cached
from .operands import KEY, VALUE
from .simd.arrays import is_borrowed, make_unpacker
from .simd.span import Span, address_of, copy, span_at, span_of

_SIGNATURE = (types.int64, types.int64)
_UNKNOWN_LENGTH = 1 << 20  # The planner wrote these words and registers, so they need no guard.


def entry_address(function: Any, argument_types: Any, result_type: Any) -> int:
    """The address of `entry(words, registers)`, valid while `function` lives.

    The entry unpacks `(arguments, spill)` from the words, calls the function, and leaves the address
    of its result in the VALUE register. A result that would not outlast the call is copied to `spill`.
    """
    entries = function.__dict__.setdefault("stoker_entries", {})
    operand_types = types.Tuple([argument_types, result_type])
    if operand_types not in entries:
        if not is_cached(function):
            _check_result_type(function, argument_types, result_type)
        entries[operand_types] = _compile_entry(function, operand_types)
    compiled = entries[operand_types].overloads[_SIGNATURE]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def _check_result_type(function: Any, argument_types: Any, expected: Any) -> None:
    function.compile(tuple(argument_types))
    found = function.overloads[tuple(argument_types)].signature.return_type
    if not isinstance(found, types.Array) or (found.dtype, found.ndim) != (expected.dtype, expected.ndim):
        raise PipelineError(
            f"it returns {found}, but declared a batch of {expected.dtype} with {expected.ndim} axes. "
            "Make declare_state_and_memory and the function agree"
        )


def _compile_entry(function: Any, operand_types: Any) -> Any:
    unpack = make_unpacker(operand_types)
    # Our kernels need no version of their own beside the entry's, and draw only keyed numbers.
    step, seed = (inline(function.py_func), _leave_generators) if is_cached(function) else (function, seed_generators)

    def entry(words: int, registers_address: int) -> int:
        registers = span_at(registers_address, _UNKNOWN_LENGTH, np.int64)
        arguments, spill = unpack(span_at(words, _UNKNOWN_LENGTH, np.int64), registers)
        seed(np.uint64(registers[KEY]))
        result = step(*arguments)
        if result.shape != spill.shape:
            raise PipelineError("it returned another shape than declare_state_and_memory declared")
        registers[VALUE] = address_of(_settled(result, span_of(spill)))
        return 0

    # Entries share a signature, so the linker can tell them apart only by name.
    variant = f"{function.py_func.__qualname__} {operand_types}"
    name = f"{function.py_func.__name__}_entry"
    entry.__qualname__ = f"{name}_{short_digest(function.py_func.__module__ + variant)}"
    dispatcher = numba.njit(**OPTIONS, no_cpython_wrapper=True)(entry)
    if is_cached(function):
        dispatcher._cache = KernelCache(name, (function.py_func.__module__, __name__), variant)
    dispatcher.compile(_SIGNATURE)
    return dispatcher


@inline
def _leave_generators(key: Any) -> None:
    pass


def _settled(result: Array, spill: Span) -> Span:
    """The result's elements in order, in memory that lasts for the rest of the chain and may be changed."""
    raise NotImplementedError


@overload(_settled, strict=False, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _compiled_settled(result: Any, spill: Any) -> Any:
    may_stay = result.mutable

    def contiguous(result: Array, spill: Span) -> Span:
        if may_stay and is_borrowed(result):
            return span_of(result)
        copy(span_of(result), spill)
        return spill

    def strided(result: Array, spill: Span) -> Span:
        for position, element in enumerate(result.flat):
            spill[position] = element
        return spill

    return contiguous if result.layout == "C" else strided
