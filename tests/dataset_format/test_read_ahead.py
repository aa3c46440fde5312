"""`os_cache=False`: any order, read once, within the cache's size."""

import multiprocessing
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import encode, load, picture, write, write_images
from support.storage import epoch, fields, open_loader, write_numbers

from stoker import CorruptDatasetError
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.files.local_file import LocalFile
from stoker.dataset_format.read import piece, streamed
from stoker.dataset_format.read.read_ahead import ReadAhead
from stoker.fields.decoders import SimpleRGBImageDecoder

SIZE, COUNT = 2000, 1500


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("read_ahead") / "data.stoker", range(COUNT), SIZE)


@pytest.fixture
def reads(monkeypatch):
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *call: sizes.append(len(call[1])) or read_into(*call))
    return sizes


@pytest.fixture
def buffers(monkeypatch):
    """The bytes of all live buffers, noted at each allocation."""
    live, totals, allocate = {}, [], piece.allocate

    def counted(size):
        buffer = allocate(size)
        live[id(buffer)] = size
        weakref.finalize(buffer, live.pop, id(buffer))
        totals.append(sum(live.copy().values()))
        return buffer

    monkeypatch.setattr(piece, "allocate", counted)
    return live, totals


@pytest.mark.parametrize("order", ["sequential", "random", "quasi_random"])
def test_a_file_ten_times_the_cache_is_read_once_within_it(path, order, reads, buffers):
    expected, cache_size = epoch(open_loader(path, order=order, batch_size=4), SIZE), path.stat().st_size // 10
    assert epoch(open_loader(path, order=order, batch_size=4, os_cache=False, cache_size=cache_size), SIZE) == expected
    assert 0.99 < sum(reads) / path.stat().st_size < 1.01
    assert cache_size / 4 < max(buffers[1]) <= cache_size


@pytest.mark.parametrize("batches_held", [0.1, 1.4, 3, 7])
def test_a_cache_too_small_for_the_batches_in_flight_still_reads_each_byte_once(path, reads, batches_held):
    loader = open_loader(path, order="quasi_random", os_cache=False, batch_size=64, cache_size=batches_held * 64 * SIZE)
    assert len(epoch(loader, SIZE)) == COUNT and sum(reads) < 1.01 * path.stat().st_size


def test_a_rank_reads_only_its_share(path, reads):
    seen = epoch(open_loader(path, order="quasi_random", os_cache=False, rank=1, world_size=4), SIZE)
    assert len(seen) == COUNT // 4 and sum(reads) < 0.27 * path.stat().st_size


def test_neighbours_are_read_together(path, reads):
    epoch(open_loader(path, order="quasi_random", os_cache=False), SIZE)
    assert len(reads) < 20


def test_repeats_subsets_and_a_cache_smaller_than_a_sample_work(path):
    indices = [5, 5, 900, 6, 5, 0, COUNT - 1] * 9
    for cache_size in (1, "1MB"):
        assert epoch(open_loader(path, indices=indices, os_cache=False, cache_size=cache_size), SIZE) == indices


def test_samples_far_above_the_mean_size_stay_within_the_cache_and_the_batches_in_flight(tmp_path, buffers):
    samples = [(bytes([1]) * (20_000 if number >= 900 else 10), number) for number in range(1000)]
    loader = open_loader(write(tmp_path / "f", fields(), samples), os_cache=False, cache_size=300_000, batch_size=2)
    assert np.concatenate([numbers for _, numbers in loader]).tolist() == list(range(1000))
    assert max(buffers[1]) <= 300_000 + 16 * 2 * 2100 + 4 * 2 * 20_100


def test_images_that_pillow_decodes_are_not_read_twice(tmp_path, reads):
    pictures = [picture(90, 90, seed) for seed in range(12)]
    path = write_images(tmp_path / "png.stoker", [encode(pixels, "PNG") for pixels in pictures])
    assert (load(path, [SimpleRGBImageDecoder()], os_cache=False, batch_size=5) == pictures).all()
    assert sum(reads) <= path.stat().st_size


def test_abandoned_epochs_leave_no_thread_and_no_memory(path, buffers):
    earlier = set(threading.enumerate())
    loader = open_loader(path, order="random", os_cache=False, cache_size="500kB")
    for _ in range(20):
        next(iter(loader))
    deadline = time.monotonic() + 20
    while buffers[0] or any(thread.name == "stoker-reader" for thread in set(threading.enumerate()) - earlier):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(epoch(loader, SIZE)) == COUNT


def test_a_file_cut_in_place_is_an_error_and_no_crash(tmp_path):
    path = write_numbers(tmp_path / "cut.stoker", range(500))
    batches = iter(open_loader(path, os_cache=False, cache_size="20kB"))
    next(batches)
    os.truncate(path, 1000)
    with pytest.raises(CorruptDatasetError, match=r"cut\.stoker.*cut short"):
        list(batches)


def test_a_file_rewritten_in_place_is_an_error_and_one_replaced_is_read_on(tmp_path):
    paths = [write_numbers(tmp_path / name, range(50)) for name in "ab"]
    rewritten, replaced = (open_loader(path, os_cache=False) for path in paths)
    paths[0].write_bytes(write_numbers(paths[1], range(50, 150)).read_bytes())
    assert epoch(replaced) == list(range(50))
    with pytest.raises(CorruptDatasetError, match="changed while it was in use"):
        epoch(rewritten)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_drop_batches_while_a_reader_held_the_lock(path):
    storage = open_storage(path, os_cache=False)
    reader = ReadAhead(storage, storage.exact_policy(), weakref.WeakValueDictionary())
    claims = list(reader.claims(iter([streamed.IndexBatch(np.arange(4))])))
    claims[0][1]()
    child = multiprocessing.get_context("fork").Process(target=claims.clear, daemon=True)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(reader._lock.acquire).result()
        child.start()
        other_thread.submit(reader._lock.release).result()
    child.join(20)
    assert child.exitcode == 0
