"""A quick slice of the fuzzer, and proof that its guard would see a stray vector access."""

import os
import subprocess
import sys

import pytest
from support.fuzzing import fuzz_counts


@pytest.mark.integration
def test_a_seeded_slice_finds_nothing():
    counts = fuzz_counts("--cases", "15000", "--container-share", "0.04")
    assert len(counts) == 6 and min(counts) > 50 and sum(counts) == 15000  # Each target both decodes and refuses.


def test_the_guard_sees_vector_loads_and_stores():
    script = """
import numba, numpy as np, pytest
from stoker.pipeline.simd.access import load, store
from stoker.pipeline.simd.span import span_of
move = numba.njit(lambda data, source, target: store(span_of(data), target, load(span_of(data), source, 16)))
data = np.zeros(64, np.uint8)[16:48]
move(data, 16, 16)
for offsets in ((17, 0), (0, 17), (-1, 0)):
    with pytest.raises(IndexError):
        move(data, *offsets)
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "STOKER_CHECK_BOUNDS": "1"}, check=True)
