"""Helpers, which are compiled only as far as LLVM IR."""

import sys
from typing import NamedTuple

import numpy as np

from stoker.pipeline.jit.kernels import inline, kernel, routine


class Pair(NamedTuple):
    array: np.ndarray
    number: int


@inline
def _pair(array, number):
    return Pair(array[1:], number)


@routine
def _last_of_many(array):
    pair = _pair(array, 0)
    for number in range(3):
        pair = _pair(pair.array, number)
    return pair.array


@kernel
def _through_helpers(array):
    return _last_of_many(array)


def test_arrays_in_tuples_keep_their_reference_counts():
    array = np.arange(6)
    before = sys.getrefcount(array)
    result = _through_helpers(array)
    assert result.tolist() == [4, 5]
    assert sys.getrefcount(array) == before + 1
    del result
    assert sys.getrefcount(array) == before
