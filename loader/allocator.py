"""Batch-sized memory for steps: pooled, pinned or on a device."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from ..dataset_format.layout import Array
from ..pipeline.interop import is_torch_dtype, to_tensor, torch_dtype
from ..pipeline.step import Step
from .batch import Batch
from .buffers import Pools


class Allocator:
    """`staged` holds the `id` of each step whose output is the last copy before a transfer to a GPU."""

    def __init__(self, pools: Pools, batch_size: int, staged: Collection[int]) -> None:
        self._pools, self._batch_size, self._staged = pools, batch_size, staged

    def output(self, step: Step, batch: Batch) -> Array:
        """The batch that a run of per-sample steps, ending with `step`, fills."""
        return self._array(step, -1, step.state.shape, step.state.storage_dtype, batch)

    def dst(self, step: Step, batch: Batch) -> Any:
        """The `dst` of a step that sees whole batches."""
        buffers: list[Any] = []
        for number, query in enumerate(step.queries):
            device = query.device if query.device is not None else step.state.device
            wants_tensor = is_torch_dtype(query.dtype) and not step.state.jit_mode and not step.is_compiled
            if str(device).partition(":")[0] != "cpu":
                import torch

                make = torch.empty if step.operation.fills_dst else torch.zeros
                buffers.append(make((len(batch), *query.shape), dtype=torch_dtype(query.dtype), device=device))
                continue
            array = self._array(step, number, query.shape, step.seen_dtype(query.dtype), batch)
            if not step.operation.fills_dst:
                array.reshape(-1).view("u1").fill(0)
            buffers.append(to_tensor(array, query.dtype) if wants_tensor else array)
        return step.as_dst(buffers)

    def _array(self, step: Step, number: int, shape: tuple[int, ...], dtype: Any, batch: Batch) -> Array:
        shape = (len(batch), *shape)
        if id(step) not in self._staged or number > 0:
            return self._pools.take((step.output, step.stream, number), self._batch_size, shape, dtype)
        import torch

        pinned = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, pin_memory=True)
        batch.staged.append(pinned)
        array: Array = pinned.numpy().view(dtype).reshape(shape)
        return array
