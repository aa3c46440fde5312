"""A stage of one step that sees the whole batch. The batch's runner calls it."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from ..dataset_format.errors import CorruptDatasetError, PipelineError
from ..dataset_format.layout import Array
from ..fields.array_ragged_decoders import RaggedDecoder
from ..pipeline.builtin import BuiltinOperation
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
        if (reason := _conflict_with_shape(step)) is not None:
            raise step.failure(reason)
        if step.is_compiled:
            self._compile()

    def run(self, batch: Batch) -> None:
        is_ragged = isinstance(self.step.operation, RaggedDecoder)
        batch.values[self.step.output] = self._decode_ragged(batch) if is_ragged else self._call(batch)

    def _decode_ragged(self, batch: Batch) -> Any:
        step = self.step

        def allocate(shape: tuple[int, ...]) -> Array:
            return self._allocator.array(step, 0, shape, step.seen_dtype(step.state.dtype), batch)

        try:
            return step.function(batch.storage_state, allocate)
        except CorruptDatasetError as error:
            raise step.failure(error, None if error.sample is None else int(batch.indices[error.sample])) from None
        except Exception as error:
            raise step.failure(error, batch=batch.indices) from error

    def _call(self, batch: Batch) -> Any:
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
        return result

    def _input(self, value: Any) -> Any:
        if not self._takes_arrays or not (is_tensor(value) or isinstance(value, np.ndarray)):
            return value
        array = to_array(value)
        return array.view(self.step.seen_dtype(array.dtype))

    def _compile(self) -> None:
        """Compile for the declared types now, so that a mistake shows when the loader is built."""
        step = self.step

        def empty(shape: tuple[int, ...], dtype: Any) -> Array:
            return np.empty((0, *map(abs, shape)), step.seen_dtype(dtype))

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


def _conflict_with_shape(step: Step) -> str | None:
    """Why the step cannot work on, or make, batches whose shape varies."""
    before, operation = step.input_state, step.operation
    if before.is_ragged and operation.per_sample and isinstance(operation, BuiltinOperation):
        return "it needs samples of one shape, but these vary in length. Start with RandomWindowDecoder"
    if before.is_packed and step.is_compiled and (operation.with_context or step.with_indices):
        return "it expects a row for each sample, but a packed batch has one for each step. Start with PaddedDecoder"
    has_free_query = any(-1 in query.shape for query in step.queries)
    if has_free_query and before.shape[:1] != (-1,) and not isinstance(operation, RaggedDecoder):
        return f"it asks for memory with a free axis (-1), but its input, {before}, has none to take the length from"
    return None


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
