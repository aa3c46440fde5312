"""Running a user's function once on a made-up sample, to learn the shape and the type of its results."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np

from ..dataset_format.layout import Array
from .interop import array_dtype
from .state import State


def trial_batch(state: State, count: int) -> Array:
    """Zeros, which suit any index or label; but 8-bit images get detail, since some transforms divide by it."""
    shape, dtype = (count, *state.shape), array_dtype(state.dtype)
    if dtype == np.uint8 and len(state.shape) == 3:
        return np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return np.zeros(shape, dtype)


@contextlib.contextmanager
def leaving_no_draws() -> Iterator[list[str]]:
    """Undo draws from the global generators. The list names those that were drawn from, once the block has ended."""
    import torch

    python, numpy, tensor = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    used: list[str] = []
    try:
        yield used
    finally:
        if random.getstate() != python:
            random.setstate(python)
            used.append("random")
        if not _equal(np.random.get_state(legacy=False), numpy):
            np.random.set_state(numpy)
            used.append("np.random")
        if not torch.equal(torch.get_rng_state(), tensor):
            torch.set_rng_state(tensor)
            used.append("torch")


def _equal(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(first[name], second[name]) for name in first)
    return np.array_equal(np.asarray(first), np.asarray(second))
