"""Operations written as a user would write them."""

from dataclasses import replace

import numpy as np

from stoker.pipeline import AllocationQuery, Operation


class Custom(Operation):
    """Runs `function`, with a `dst` like its input unless `shape` or `dtype` say otherwise."""

    def __init__(self, function, per_sample=False, compiled=True, shape=None, dtype=None, with_context=False):
        self.function, self.per_sample, self.compiled = function, per_sample, compiled
        self.shape, self.dtype, self.with_context = shape, dtype, with_context

    def declare_state_and_memory(self, previous_state):
        shape = previous_state.shape if self.shape is None else self.shape
        dtype = previous_state.dtype if self.dtype is None else np.dtype(self.dtype)
        return replace(previous_state, jit_mode=self.compiled, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)

    def generate_code(self):
        return self.function


def add_one(batch, dst):
    for i in range(len(batch)):
        dst[i, 0] = batch[i, 0] + 1
    return dst


#: Keyword arguments of `Custom` for the four ways in which an operation can run.
MODES = {
    "compiled-per-sample": {"per_sample": True, "compiled": True},
    "compiled-whole-batch": {"per_sample": False, "compiled": True},
    "python-per-sample": {"per_sample": True, "compiled": False},
    "python-whole-batch": {"per_sample": False, "compiled": False},
}
