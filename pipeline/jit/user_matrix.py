"""Calling the function with which a user's operation describes its geometry (`Move.matrix`).

Kernels call it through an address, so a new function compiles only itself and none of the decoders that follow it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from ...dataset_format.common.errors import PipelineError, describe_exception
from ..simd.control import rethrow, try_call
from ..simd.span import Span, address_of, span_at
from .draws import Key, uniform
from .kernels import COMPILE_ERRORS, OPTIONS, inline, is_compiled
from .linking import address_of_compiled

#: With numbers within this limit, and a determinant above its inverse, warps compute finite coordinates.
_LARGEST = 2.0**30
#: The compiled functions, which must outlive every kernel that has their addresses.
_ENTRIES: list[Any] = []


@functools.cache
def matrix_address(function: Callable[..., Any], count: int) -> int:
    """Compile `function(draws, parameters)` for `count` of each, and return the address that `call_matrix` takes."""
    compiled = function if is_compiled(function) else numba.njit(boundscheck=True)(function)

    def call(address: int, key: int) -> int:
        numbers, draws, parameters = span_at(address, count, np.float64), np.empty(count), np.empty(count)
        for n in range(count):
            draws[n], parameters[n] = uniform(np.uint64(key), n), numbers[n]
        numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5] = compiled(draws, parameters)
        is_usable = math.fabs(numbers[0] * numbers[4] - numbers[1] * numbers[3]) > 1 / _LARGEST
        for n in range(6):
            is_usable = is_usable and math.fabs(numbers[n]) < _LARGEST
        if not is_usable:
            raise PipelineError("the function of Move.matrix must return finite numbers, of a matrix with an inverse")
        return 0

    try:
        entry = numba.njit("int64(int64, int64)", **OPTIONS)(call)
    except COMPILE_ERRORS as error:
        raise PipelineError(
            "numba cannot compile the function of Move.matrix, which takes (draws, parameters) and returns six "
            f"numbers: {describe_exception(error)}"
        ) from error
    _ENTRIES.append(entry)
    return address_of_compiled(next(iter(entry.overloads.values())))


@inline
def call_matrix(address: int, key: Key, numbers: Span) -> None:
    """`numbers` holds the parameters before the call, and starts with the matrix after it."""
    status, exception = try_call(address, address_of(numbers), np.int64(key))
    rethrow(status, exception)
