"""`BatchStage`: runs one step that sees the whole batch, on the thread that takes the batch through its stages."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array, reserve, zeros_keeping_gil
from ...dataset_format.layout import ALIGNMENT, POINTER_OFFSET_BITS, POINTER_OFFSET_MASK, POINTER_TAG
from ...pipeline.builtin import BuiltinOperation
from ...pipeline.context import Context
from ...pipeline.interop.dtypes import is_tensor, to_array
from ...pipeline.jit.draws import seed_generators
from ...pipeline.jit.kernels import COMPILE_ERRORS, brief_kernel, compile_for
from ...pipeline.memory import DATA_SIZE, ROW, STATE_COLUMNS
from ...pipeline.operation import Operation, StoredField
from ...pipeline.planning.step import Step
from ...pipeline.simd.span import copy, span_at, span_of
from .batch import Batch
from .buffers import Allocator


class BatchStage:
    def __init__(self, step: Step, allocator: Allocator) -> None:
        self.step, self._allocator = step, allocator
        self._takes_arrays = step.is_compiled or step.state.jit_mode
        self._is_measured = is_measured(step)
        if (reason := _conflict_with_shape(step)) is not None:
            raise step.failure(reason)
        if step.is_compiled:
            self._compile()

    def run(self, batch: Batch) -> None:
        step = self.step
        keys = batch.keys ^ np.uint64(step.stream) if step.operation.with_context or step.is_compiled else batch.keys
        context = context_for(step, keys)
        try:
            source = self._input(batch)
            dst = self._measured_dst(source, batch) if self._is_measured else self._allocator.dst(step, batch)
            if step.may_use_global_random:
                seed_generators(keys[0])
            state = batch.states_of(step.source)
            result = step.function(*arguments_for(step, source, dst, batch.indices, state, context))
            if result is None:
                raise PipelineError("it returned None. Its function must return the batch")
            if self._takes_arrays and isinstance(result, np.ndarray):
                # A read-only result may be a view of the file's data, which is valid only while this batch is made.
                result = step.as_declared(result if result.flags.writeable else result.copy())
        except BaseException as error:
            raise step.failure(error, batch=batch.indices) from error
        if context is not None and np.count_nonzero(context.errors):
            sample = int(np.flatnonzero(context.errors[:, 0])[0])
            message = step.operation.describe_error(*context.errors[sample].tolist())
            raise step.failure(message, int(batch.indices[sample]))
        batch.values[step.output] = result

    def _measured_dst(self, metadata: Array, batch: Batch) -> Any:
        step, buffers = self.step, []
        for number, shape in enumerate(measured_shapes(step, batch.indices, metadata, batch.states_of(step.source))):
            buffers.append(
                self._allocator.array(step, number, shape, step.seen_dtype(step.queries[number].dtype), batch)
            )
            if not step.operation.fills_dst:
                buffers[-1].reshape(-1).view(np.uint8).fill(0)
        return step.as_dst(buffers)

    def _input(self, batch: Batch) -> Any:
        """A decoder's metadata, or the batch as a transform's function takes it."""
        if self.step.is_decoder:
            return batch_records(self.step.source, batch) if self.step.operation._reads_metadata else None
        value = batch.values[self.step.output]
        expected, shape = self.step.input_state, tuple(getattr(value, "shape", ()))[1:]
        if self.step.operation._needs_declared_shape and not expected.is_ragged and shape != expected.shape:
            raise PipelineError(
                f"it was planned for samples of shape {expected.shape}, but the steps before it gave {shape}. "
                "Put it before the step whose output size varies"
            )
        if not self._takes_arrays or not (is_tensor(value) or isinstance(value, np.ndarray)):
            return value
        array = to_array(value)
        return array.view(self.step.seen_dtype(array.dtype))

    def _compile(self) -> None:
        """Compile for the declared types now, so that a mistake is reported when the loader is built."""
        step = self.step

        def empty(shape: tuple[int, ...], dtype: Any) -> Array:
            return np.empty((0, *map(abs, shape)), step.seen_dtype(dtype))

        before = step.input_state
        source = np.empty(0, step.source.entry.record_type) if step.is_decoder else empty(before.shape, before.dtype)
        dst = step.as_dst([empty(query.shape, query.dtype) for query in step.queries])
        state, context = empty((STATE_COLUMNS,), np.int64), context_for(step, empty((), np.uint64))
        arguments = arguments_for(step, source, dst, empty((), np.int64), state, context)
        try:
            compile_for(step.function, *arguments)
        except COMPILE_ERRORS as error:
            raise step.compile_failure(error) from error


def _conflict_with_shape(step: Step) -> str | None:
    """Why the step cannot work on, or make, batches whose shape varies."""
    before, operation = step.input_state, step.operation
    if before.is_ragged and operation.per_sample and isinstance(operation, BuiltinOperation):
        return "it needs samples of one shape, but these vary in length. Start with RandomWindowDecoder"
    if before.is_packed and step.is_compiled and (operation.with_context or step.with_indices):
        return "it expects a row for each sample, but a packed batch has one for each step. Start with PaddedDecoder"
    if any(-1 in query.shape for query in step.queries) and before.shape[:1] != (-1,) and not is_measured(step):
        if step.is_decoder:
            return "it asks for memory with a free axis (-1). Define measure_batch, which gives that axis's length"
        return f"it asks for memory with a free axis (-1), but its input, {before}, has none to take the length from"
    return None


def is_measured(step: Step) -> bool:
    """Whether the step is a decoder that says, for each batch, how much memory it needs."""
    return step.is_decoder and bool(step.queries) and type(step.operation).measure_batch is not Operation.measure_batch


def measured_shapes(step: Step, indices: Array, metadata: Array, storage_state: Array) -> list[tuple[int, ...]]:
    """The shape of each buffer in such a decoder's `dst`, for one batch."""
    length = step.operation.measure_batch(indices.copy(), metadata, storage_state)
    length = whole_number("the result of measure_batch", length, 0)
    rows = length if step.state.is_packed else len(indices)
    return [(rows, *(length if extent == -1 else extent for extent in query.shape)) for query in step.queries]


def context_for(step: Step, keys: Array) -> Context | None:
    if not step.operation.with_context:
        return None
    settings = step.settings
    if settings is not None and not settings.ndim:
        settings = settings.reshape(1).view(np.recarray)[0]
    return Context(keys, settings, zeros_keeping_gil((len(keys), 2), np.dtype(np.int64)))


def arguments_for(
    step: Step, source: Any, dst: Any, indices: Array, state: Array, context: Context | None
) -> list[Any]:
    """The arguments of the step's function. `source` is a decoder's metadata, or a transform's input."""
    if step.is_decoder:
        arguments = [indices.copy(), dst, source, state]
    else:
        arguments = [source, dst, indices.copy()] if step.with_indices else [source, dst]
    return arguments if context is None else [*arguments, context]


def batch_records(source: StoredField, batch: Batch) -> Array:
    """The `metadata` argument of a decoder that sees a whole batch.

    Decoders index it by dataset index, so it is as long as the dataset. Only the batch's records are filled in, and
    the rest takes address space but no memory. Each pointer is changed to name its sample, as `pipeline.memory` says.
    """
    record_type, count = source.entry.record_type, len(source.storage)
    states = batch.states_of(source)
    gathered = _record_bytes(states, source.storage.description.record_offset(source.number), record_type.itemsize)
    _retag(np.ndarray(len(batch), record_type, gathered.data), states[:, DATA_SIZE])
    memory = reserve(count * record_type.itemsize)
    memory.reshape(count, record_type.itemsize)[batch.indices] = gathered
    return np.ndarray(count, record_type, memory.data)


def gathered_records(storage_state: Array, offset: int, record_type: np.dtype[Any]) -> Array:
    """A copy of the record at `offset` of each located sample's row."""
    return np.ndarray(len(storage_state), record_type, _record_bytes(storage_state, offset, record_type.itemsize).data)


def _record_bytes(storage_state: Array, offset: int, size: int) -> Array:
    gathered = np.empty((len(storage_state), size), np.uint8)
    _gather(storage_state, offset, gathered)
    return gathered


@brief_kernel
def _gather(storage_state: Array, offset: int, records: Array) -> None:
    for sample in range(len(records)):
        copy(span_at(storage_state[sample, ROW] + offset, records.shape[1], np.uint8), span_of(records[sample]))


def _retag(records: Array, sample_sizes: Array) -> None:
    """Replace the tag of each pointer in the records with its sample's position in the batch, plus one.

    Records do not say which members are pointers, so a pointer is taken to be any eight-byte integer that has the tag
    and an aligned offset within its sample. For samples under 16 MB, fewer than one in 2**44 other numbers
    look like that.
    """
    for name in records.dtype.names or ():
        _retag(records[name], sample_sizes)
    if records.dtype.kind in "iu" and records.dtype.itemsize == 8:
        words = np.moveaxis(records.view(np.int64), 0, -1)
        offsets = words & POINTER_OFFSET_MASK
        is_pointer = (
            (words >> POINTER_OFFSET_BITS == POINTER_TAG) & (offsets < sample_sizes) & (offsets % ALIGNMENT == 0)
        )
        np.copyto(words, np.arange(1, len(sample_sizes) + 1) << POINTER_OFFSET_BITS | offsets, where=is_pointer)
