"""Entry points: wrappers that give every compiled per-sample step one signature, so that one loop can run any chain.

Steps are called by address, and not linked into one function. A new pipeline therefore compiles
nothing but its new steps, and Stoker's own come from the cache in any combination.

Each thread has a small array of "registers", which hold addresses for the sample in hand. An `Operand`
describes an argument of a step as an offset from one of them, so it is the same for every sample,
and both compiled code and Python can build the argument from it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import overload

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array, bytes_at
from ..simd.arrays import is_borrowed, make_unpacker
from ..simd.span import Span, address_of, copy, span_at, span_of
from ..sizes import actual_shape
from .draws import seed_generators
from .kernels import OPTIONS, inline, is_kernel, is_on_disk
from .linking import linked, linked_address

(
    ABSOLUTE,  # Always zero.
    SCRATCH,  # The thread's scratch memory.
    VALUE,  # What the step before returned.
    INDEX,  # The sample's index.
    ROW,  # The sample's row in the file's index.
    STORAGE_STATE,  # The sample's row of the batch's storage state.
    OWN,  # The address of the registers themselves, for operands that point at the next three, which are not addresses.
    KEY,  # The key of this step's random numbers for this sample.
    ERROR_CODE,  # Not zero if the step has failed.
    ERROR_VALUE,  # A number for the error's message.
    FIRST_BUFFER,  # From here on: the sample's place in each batch buffer.
) = range(11)


@dataclass(frozen=True)
class Operand:
    register: int
    offset: int
    shape: tuple[int, ...] | None  # None stands for a single record.
    dtype: np.dtype[Any]
    readonly: bool = False
    #: Every index along the first axis gives the same element.
    repeated: bool = False

    def words(self) -> list[int]:
        """The operand as integers, in the order that `simd.arrays.make_unpacker` reads them."""
        words = [self.register, self.offset, *(self.shape or ())]
        if self.repeated and self.shape:
            words += [0, *np.empty(self.shape[1:], self.dtype).strides]
        return words

    def view(self, registers: Array, frames: Array) -> Any:
        """The argument as Python gets it. `frames` are the sample's, which give the sides that vary."""
        shape = actual_shape(self.shape or (), frames)
        nbytes = math.prod(shape[self.repeated :]) * self.dtype.itemsize
        flat = bytes_at(int(registers[self.register]) + self.offset, nbytes).view(self.dtype)
        flat.flags.writeable = not self.readonly
        if self.shape is None:
            return flat.view(np.recarray)[0]
        return np.broadcast_to(flat.reshape(shape[1:]), shape) if self.repeated else flat.reshape(shape)


class _OperandKind(NamedTuple):
    """All that decides an operand's numba type."""

    dtype: np.dtype[Any]
    is_aligned: bool  # Record types that compare equal may differ in this.
    num_axes: int | None
    readonly: bool
    repeated: bool


def type_of(tree: Any) -> Any:
    """The numba type of an operand, None, or a tuple or named tuple of those."""
    return _type_for(_kind_of(tree))


def _kind_of(tree: Any) -> Any:
    if isinstance(tree, Operand):
        num_axes = None if tree.shape is None else len(tree.shape)
        return _OperandKind(tree.dtype, tree.dtype.isalignedstruct, num_axes, tree.readonly, tree.repeated)
    return None if tree is None else (type(tree), *map(_kind_of, tree))


@functools.lru_cache(maxsize=1024)  # Each epoch asks for the same types, which numba builds slowly.
def _type_for(kind: Any) -> Any:
    if kind is None:
        return types.none
    if not isinstance(kind, _OperandKind):
        return types.BaseTuple.from_types([_type_for(part) for part in kind[1:]], kind[0])
    element = numba.from_dtype(kind.dtype)
    if kind.num_axes is None:
        return element
    return types.Array(element, kind.num_axes, "A" if kind.repeated else "C", readonly=kind.readonly)


def words_of(tree: Any) -> list[int]:
    if isinstance(tree, tuple):
        return [word for part in tree for word in words_of(part)]
    return [] if tree is None else list(tree.words())


def view_of(tree: Any, registers: Array, frames: Array) -> Any:
    if isinstance(tree, tuple):
        parts = [view_of(part, registers, frames) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return None if tree is None else tree.view(registers, frames)


_UNKNOWN_LENGTH = 1 << 20  # The planner wrote these words and registers, so their length need not be checked.


def entry_address(function: Any, argument_types: Any, result_type: Any, *, seeds_generators: bool) -> int:
    """The address of `entry(words, registers)`, valid while `function` lives.

    The entry unpacks `(arguments, spill)` from the words, calls the function, and leaves the address
    of its result in the VALUE register. A result that would not outlast the call is copied to `spill`.
    With `seeds_generators`, it first seeds `np.random` and `random` from the sample's key.
    """
    return linked_address(_entry_for(function, argument_types, result_type, seeds_generators))


def _entry_for(function: Any, argument_types: Any, result_type: Any, seeds_generators: bool) -> Any:
    entries, key = function.__dict__.setdefault("stoker_entries", {}), (argument_types, result_type, seeds_generators)
    if key not in entries:
        if not is_kernel(function):
            _check_result_type(function, argument_types, result_type)
        entries[key] = _make_entry(function, types.Tuple([argument_types, result_type]), seeds_generators)
        entries[key].stoker_recipe = _entry_for, (function, *key)  # How parallel.py remakes it in another process.
    return entries[key]


def _check_result_type(function: Any, argument_types: Any, expected: Any) -> None:
    function.compile(tuple(argument_types))
    found = function.overloads[tuple(argument_types)].signature.return_type
    if not isinstance(found, types.Array) or (found.dtype, found.ndim) != (expected.dtype, expected.ndim):
        raise PipelineError(
            f"it returns {found}, but declared a batch of {expected.dtype} with {expected.ndim} axes. "
            "Make declare_state_and_memory and the function agree"
        )


def _make_entry(function: Any, operand_types: Any, seeds_generators: bool) -> Any:
    unpack = make_unpacker(operand_types)
    # Inlining a kernel's body saves compiling it a second time as a function of its own.
    step = inline(function.py_func) if is_kernel(function) else function
    seed = seed_generators if seeds_generators else _leave_generators

    def entry(words: int, registers_address: int) -> int:
        registers = span_at(registers_address, _UNKNOWN_LENGTH, np.int64)
        arguments, spill = unpack(span_at(words, _UNKNOWN_LENGTH, np.int64), registers)
        seed(np.uint64(registers[KEY]))
        result = step(*arguments)
        if result.shape != spill.shape:
            raise PipelineError("it returned another shape than declare_state_and_memory declared")
        registers[VALUE] = address_of(_settled(result, span_of(spill)))
        return 0

    entry.__name__ = entry.__qualname__ = f"{function.__name__}_entry"
    return linked(entry) if is_on_disk(function) else numba.njit(**OPTIONS, no_cpython_wrapper=True)(entry)


@inline
def _leave_generators(key: Any) -> None:
    """Takes the place of `seed_generators` for a step that does not use them."""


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
