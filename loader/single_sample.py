"""Reading one sample for `Dataset`, from a custom field that has a decoder but no `decode` method.

This is a file of its own because it needs numba, which `Dataset` otherwise does without.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..dataset_format.common.memory import array_address
from ..dataset_format.read.storage import Storage
from ..fields.base import Field
from ..pipeline.jit.kernels import python_function
from ..pipeline.memory import DATA, DATA_SIZE, ROW, STATE_COLUMNS
from ..pipeline.operation import StoredField
from ..pipeline.planning.planner import Chain, Planner
from .engine.batch_stage import arguments_for, context_for, is_measured, measured_shapes


def run_decoder(storage: Storage, number: int, field: Field, index: int) -> Any:
    """Run the field's decoder as plain Python, which for one sample is faster than compiling it."""
    source, sample = StoredField(storage, number, field), storage.sample_with(index, number)
    (step,) = Planner().plan(Chain(source.entry.name, source, [field.get_decoder_class()()]))
    data, record_type = np.frombuffer(sample.data, np.uint8), source.entry.record_type
    storage_state = np.zeros((1, STATE_COLUMNS), np.int64)
    storage_state[0, DATA], storage_state[0, DATA_SIZE] = array_address(data), len(data)
    storage_state[0, ROW] = array_address(sample.row)
    metadata = np.broadcast_to(sample.record(number), (len(storage), *record_type.shape))
    indices, shapes = np.array([index], np.int64), [(1, *query.shape) for query in step.queries]
    if is_measured(step):
        shapes = measured_shapes(step, indices, metadata, storage_state)
    pairs = zip(shapes, step.queries, strict=True)
    dst = step.as_dst([np.zeros(shape, step.seen_dtype(query.dtype)) for shape, query in pairs])
    context = context_for(step, np.zeros(1, np.uint64))
    arguments = arguments_for(step, metadata, dst, indices, storage_state, context)
    function = python_function(step.function)
    try:
        result = function(*arguments)
    except Exception as error:
        raise step.failure(error, index) from error
    if context is not None and context.errors[0, 0]:
        raise step.failure(step.operation.describe_error(*context.errors[0].tolist()), index)
    batch = step.as_declared(np.array(result))
    return batch if step.state.is_packed else batch[0]
