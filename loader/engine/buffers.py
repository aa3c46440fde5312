"""Memory for batches: pools of buffers that are used again once the caller has dropped them, and pinned memory."""

from __future__ import annotations

import math
import mmap
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

from ...dataset_format.common.memory import CACHE_LINE, Array, array_address, reserve
from ...dataset_format.layout import align
from ...pipeline.interop.dtypes import is_torch_dtype, to_tensor, torch_dtype
from ...pipeline.planning.step import Step
from ...pipeline.sizes import sides_in
from .batch import Batch

_BYTE = np.dtype(np.uint8)
_HUGE_PAGE = 2 << 20
# A batch of varying shape gets a buffer of the next power of two, from a pool for that size. Above the largest size
# nothing is pooled, so that one rare, huge batch does not hold its memory for the rest of the run.
_SMALLEST_CLASS, _LARGEST_CLASS = 1 << 12, 1 << 26
# For images, batches of some hundred megabytes are the rule.
_LARGEST_CLASS_OF_IMAGES = 1 << 31


class BufferPool:
    """Buffers of one size. It never waits, and never lends a buffer of which a view is still alive.

    `take` returns an array whose base is a lease. Every view, tensor or DLPack capsule made from that
    array keeps the lease alive, and the lease's end returns the buffer. Beyond `keep`, returned
    buffers are freed.
    """

    def __init__(self, nbytes: int, keep: int) -> None:
        self.nbytes, self.keep = nbytes, keep
        # There is no lock, because the garbage collector can return a buffer on a thread that would already hold it.
        self._free: deque[_Receipt] = deque(maxlen=keep)

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        try:
            memory, address = self._free.pop().buffer
        except IndexError:
            memory = self._allocate()
            address = array_address(memory)
        lease = _Lease(memory, address, math.prod(shape) * dtype.itemsize, self._free)
        return np.ndarray(shape, dtype, np.asarray(lease).data)

    def _allocate(self) -> Array:
        if self.nbytes > _HUGE_PAGE:  # A part of a huge page would be mapped as small pages, each with its own fault.
            return reserve(align(self.nbytes, _HUGE_PAGE), dense=True)
        if self.nbytes >= mmap.PAGESIZE * 16:
            return reserve(self.nbytes, dense=True)
        # Small buffers come from the heap. Users keep labels by the thousand, and a process has a limit on mappings.
        memory = np.empty(self.nbytes + CACHE_LINE, np.uint8)
        return memory[-array_address(memory) % CACHE_LINE :]


class _Lease:
    """The owner of a lent buffer. When it is collected, a weak reference's callback returns the buffer to its pool.

    That callback is `deque.append`, which is written in C. A `__del__` method would swallow a Ctrl-C that struck in it.
    """

    __slots__ = ("__array_interface__", "__weakref__", "_receipt")

    def __init__(self, memory: Array, address: int, nbytes: int, free: deque[_Receipt]) -> None:
        self._receipt = _Receipt(self, free.append)
        self._receipt.buffer = memory, address
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}


class _Receipt(weakref.ref[_Lease]):
    """A weak reference to a lease that carries the lease's buffer, so that the callback is handed the buffer."""

    __slots__ = ("buffer",)
    buffer: tuple[Array, int]


class Pools:
    """A loader's pools, one for each place in its pipelines that needs batch-sized memory. They outlast epochs."""

    def __init__(self) -> None:
        #: The number of idle buffers that each pool keeps.
        self.keep = 1
        self._pools: dict[object, BufferPool] = {}

    def take(self, place: object, capacity: int, copies: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A batch of `shape`, in a buffer that would hold `capacity` such samples. `copies` is as for `Allocator`."""
        nbytes, keep = max(capacity, shape[0]) * math.prod(shape[1:]) * dtype.itemsize, self.keep * copies
        pool = self._pools.get(place)
        if pool is None or (pool.nbytes, pool.keep) != (nbytes, keep):
            pool = self._pools[place] = BufferPool(nbytes, keep)
        return pool.take(shape, dtype)


class Allocator:
    """Gives steps their batch-sized memory. `staged` has the `id` of each step whose output is copied to a GPU.

    `copies` is the number of buffers that a step takes for one group of batches.
    """

    def __init__(self, pools: Pools, batch_size: int, copies: int, staged: Collection[int]) -> None:
        self._pools, self._batch_size, self._copies, self._staged = pools, batch_size, copies, staged

    def with_rows(self, rows: int) -> Allocator:
        """The allocator for steps whose batches have this many rows for each sample."""
        return Allocator(self._pools, self._batch_size * rows, self._copies, self._staged)

    def output(self, step: Step, batch: Batch) -> Array:
        """The array for a whole batch's results of `step`, which is the last of consecutive per-sample steps."""
        return self.array(step, -1, batch.shape_for(step.state.shape), step.state.storage_dtype, batch)

    def dst(self, step: Step, batch: Batch) -> Any:
        """The memory that a step that sees whole batches has declared, which it receives as its `dst` argument."""
        buffers: list[Any] = []
        for number, query in enumerate(step.queries):
            shape = _batch_shape(step, query.shape, batch)
            device = query.device if query.device is not None else step.state.device
            wants_tensor = is_torch_dtype(query.dtype) and not step.state.jit_mode and not step.is_compiled
            if str(device).partition(":")[0] != "cpu":
                import torch

                make = torch.empty if step.operation.fills_dst else torch.zeros
                buffers.append(make(shape, dtype=torch_dtype(query.dtype), device=device))
                continue
            array = self.array(step, number, shape, step.seen_dtype(query.dtype), batch)
            if not step.operation.fills_dst:
                array.reshape(-1).view("u1").fill(0)
            buffers.append(to_tensor(array, query.dtype) if wants_tensor else array)
        return step.as_dst(buffers)

    def array(self, step: Step, number: int, shape: tuple[int, ...], dtype: Any, batch: Batch) -> Array:
        """Uninitialised memory for the step's query `number`. `shape` includes the batch axis."""
        place, nbytes = (step.output, step.stream, number), math.prod(shape) * dtype.itemsize
        has_sides = bool(sides_in(step.state.shape) or sides_in(step.input_state.shape))
        if id(step) in self._staged and number <= 0 and nbytes:
            memory = _pinned(nbytes, batch)
        elif not (step.state.is_ragged or step.input_state.is_ragged or has_sides):
            return self._pools.take(place, self._batch_size, self._copies, shape, dtype)
        elif nbytes > (_LARGEST_CLASS_OF_IMAGES if has_sides else _LARGEST_CLASS):
            memory = reserve(nbytes, dense=True)
        else:
            size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_CLASS)
            memory = self._pools.take((*place, size), size, self._copies, (nbytes,), _BYTE)
        return np.ndarray(shape, dtype, memory)


def _batch_shape(step: Step, shape: tuple[int, ...], batch: Batch) -> tuple[int, ...]:
    """The shape of a step's `dst`. If its input varies in length, a free axis (-1) takes the length of this batch."""
    if not step.input_state.is_ragged:
        return batch.shape_for(shape)
    given = batch.values[step.output]
    return (len(given), given.shape[1], *shape[1:]) if shape[:1] == (-1,) else (len(given), *shape)


def _pinned(nbytes: int, batch: Batch) -> Array:
    """Pinned memory from torch's cache.

    The batch keeps the block until its copy to the GPU has ended. torch cannot be relied on for that, because the copy
    reads a NumPy view of the block.
    """
    import torch

    pinned = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    batch.staged.append(pinned)
    memory: Array = pinned.numpy()
    return memory
