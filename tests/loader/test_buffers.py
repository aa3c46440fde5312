"""A batch belongs to whoever holds it, and its memory is reused once nobody does."""

import mmap
from collections import defaultdict

import numpy as np
import pytest
import torch
from support import MEAN, STD, load

from stoker import Loader
from stoker.fields.decoders import CenterCropRGBImageDecoder, IntDecoder, RandomResizedCropRGBImageDecoder
from stoker.loader.engine import buffers
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage


@pytest.mark.parametrize("batches_ahead", [0, 1, 5])
def test_batches_that_are_kept_stay_intact(numbers, batches_ahead):
    loader = Loader(numbers, 3, batches_ahead=batches_ahead)
    kept = [list(loader), list(loader)]
    assert [[int(n) for (batch,) in batches for n in batch] for batches in kept] == [list(range(100))] * 2


@pytest.mark.parametrize("view", [np.asarray, torch.from_dlpack, torch.from_numpy, memoryview, lambda batch: batch[:]])
def test_views_copy_nothing_and_keep_the_buffer_alive(numbers, view):
    views = []
    for (batch,) in Loader(numbers, 2, pipelines={"n": [IntDecoder()]}):
        views.append(view(batch))
        assert np.asarray(views[-1]).ctypes.data == batch.ctypes.data
    assert np.concatenate([np.asarray(kept) for kept in views])[:, 0].tolist() == list(range(100))


@pytest.fixture
def allocated(monkeypatch):
    """Gives the buffers that a loader's pools have allocated. Other loaders' threads may still be at work."""
    by_pool, allocate = defaultdict(list), buffers.BufferPool._allocate

    def noting(pool):
        by_pool[pool].append(memory := allocate(pool))
        return memory

    monkeypatch.setattr(buffers.BufferPool, "_allocate", noting)
    return lambda pools: [memory for pool in list(pools._pools.values()) for memory in by_pool[pool]]


def test_buffers_are_reused_and_to_tensor_views_them(numbers, allocated):
    loader = Loader(numbers, 1, batches_ahead=2, pipelines={"n": [IntDecoder(), ToTensor()]})
    addresses = {batch.data_ptr() for _ in range(3) for (batch,) in loader}
    own = allocated(loader._batch_maker._pools)
    assert addresses <= {memory.ctypes.data for memory in own} and len(own) < 12


def test_a_pool_never_waits_and_keeps_a_bounded_number():
    pool = buffers.BufferPool(64, keep=2)
    held = [pool.take((8,), np.dtype(np.int64)) for _ in range(10)]
    assert len({array.ctypes.data for array in held}) == 10
    held.clear()
    assert len(pool._free) == 2


@pytest.mark.parametrize(
    "operations",
    [
        [RandomResizedCropRGBImageDecoder((33, 47)), NormalizeImage(MEAN, STD, np.float16), ToTorchImage(False)],
        [CenterCropRGBImageDecoder((35, 35), 1.0), RandomHorizontalFlip(), RandomHorizontalFlip()],
    ],
)
def test_what_buffers_held_before_changes_nothing(mixed_images, operations, monkeypatch):
    expected = load(mixed_images, operations, batch_size=5)
    frombuffer, take = np.frombuffer, buffers.BufferPool.take

    def dirty_mapping(source, *arguments, **options):
        memory = frombuffer(source, *arguments, **options)
        if isinstance(source, mmap.mmap) and memory.flags.writeable:
            memory[4096:] = memory[256:4096] = 0xAB  # All but the registers at the start of a thread's scratch.
        return memory

    def dirty_batch(*arguments):
        batch = take(*arguments)
        batch.reshape(-1).view(np.uint8)[:] = 0xAB
        return batch

    monkeypatch.setattr(np, "frombuffer", dirty_mapping)
    monkeypatch.setattr(buffers.BufferPool, "take", dirty_batch)
    np.testing.assert_array_equal(load(mixed_images, operations, batch_size=5), expected)
