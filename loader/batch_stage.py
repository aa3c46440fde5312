"""A stage of one step that sees the whole batch. The batch's runner calls it."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from ..dataset_format.errors import PipelineError
from ..dataset_format.layout import Array
from ..pipeline.context import Context
from ..pipeline.global_random import seed_generators
from ..pipeline.interop import is_tensor, to_array
from ..pipeline.memory import STATE_COLUMNS
from ..pipeline.step import Step
from .allocator import Allocator
from .batch import Batch
from .batch_records import batch_records


class BatchStage:
    def __init__(self, step: Step, allocator: Allocator) -> None:
        self.step, self._allocator = step, allocator
        self._takes_arrays = step.is_compiled or step.state.jit_mode
        if step.is_compiled:
            self._compile()

    def run(self, batch: Batch) -> None:
        step = self.step
        keys = batch.keys ^ np.uint64(step.stream) if step.operation.with_context or step.is_compiled else batch.keys
        context = context_for(step, keys)
        try:
            source = batch_records(step.source, batch) if step.is_decoder else self._input(batch.values[step.output])
            dst = self._allocator.dst(step, batch)
            if step.may_use_global_random:
                seed_generators(keys[0])
            result = step.function(*arguments_for(step, source, dst, batch.indices, batch.storage_state, context))
            if result is None:
                raise PipelineError("it returned None. Its function must return the batch")
            if self._takes_arrays and isinstance(result, np.ndarray):
                # What is read-only may be the file's own memory, which is held only for this batch.
                result = step.as_declared(result if result.flags.writeable else result.copy())
        except BaseException as error:
            raise step.failure(error, batch=batch.indices) from error
        if context is not None and context.errors.any():
            sample = int(np.flatnonzero(context.errors[:, 0])[0])
            message = step.operation.describe_error(*context.errors[sample].tolist())
            raise step.failure(message, int(batch.indices[sample]))
        batch.values[step.output] = result

    def _input(self, value: Any) -> Any:
        if not self._takes_arrays or not (is_tensor(value) or isinstance(value, np.ndarray)):
            return value
        array = to_array(value)
        return array.view(self.step.seen_dtype(array.dtype))

    def _compile(self) -> None:
        """Compile for the declared types now, so that a mistake shows when the loader is built."""
        step = self.step

        def empty(shape: tuple[int, ...], dtype: Any) -> Array:
            return np.empty((0, *shape), step.seen_dtype(dtype))

        before = step.input_state
        source = np.empty(0, step.source.entry.record_type) if step.is_decoder else empty(before.shape, before.dtype)
        dst = step.as_dst([empty(query.shape, query.dtype) for query in step.queries])
        state, context = empty((STATE_COLUMNS,), np.int64), context_for(step, empty((), np.uint64))
        arguments = arguments_for(step, source, dst, empty((), np.int64), state, context)
        try:
            if step.function._can_compile:  # Not if the user gave numba a signature.
                step.function.compile(tuple(numba.typeof(argument) for argument in arguments))
        except (NumbaError, UnsupportedBytecodeError, TypeError) as error:
            raise step.compile_failure(error) from error


def context_for(step: Step, keys: Array) -> Context | None:
    if not step.operation.with_context:
        return None
    settings = step.settings
    if settings is not None and not settings.ndim:
        settings = settings.reshape(1).view(np.recarray)[0]
    return Context(keys, settings, np.zeros((len(keys), 2), np.int64))


def arguments_for(
    step: Step, source: Any, dst: Any, indices: Array, state: Array, context: Context | None
) -> list[Any]:
    """`source` is a decoder's metadata, or a transform's input."""
    if step.is_decoder:
        arguments = [indices.copy(), dst, source, state]
    else:
        arguments = [source, dst, indices.copy()] if step.with_indices else [source, dst]
    return arguments if context is None else [*arguments, context]
