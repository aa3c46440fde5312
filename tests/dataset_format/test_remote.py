"""Object storage, against a file system in this process that fails, stalls, cuts and corrupts its replies."""

import os
import statistics
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import fsspec
import numpy as np
import pytest
from support import write
from support.storage import FaultyFileSystem, epoch, fields, open_loader, payload, write_numbers

from stoker import CorruptDatasetError, Dataset, StokerError
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.files.locations import public_name
from stoker.dataset_format.read.read_ahead import whole_blocks
from stoker.dataset_format.remote import calls as remote_calls
from stoker.dataset_format.remote import fetcher, remote_storage
from stoker.dataset_format.remote.disk_cache import DiskCache
from stoker.dataset_format.write.merging import merge_datasets

URL, SIZE, COUNT = "faulty://bucket/data.stoker", 8000, 400


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("remote") / "data.stoker", range(COUNT), SIZE)


@pytest.fixture(autouse=True)
def remote(local, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(remote_calls, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(remote_storage, "_BLOCK_BYTES", 150_000)
    fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
    FaultyFileSystem.reset()
    FaultyFileSystem().pipe_file(URL, local.read_bytes())
    yield FaultyFileSystem
    wait_for_readers()  # The next test would count their requests as its own.


def wait_for_readers():
    for thread in threading.enumerate():
        if thread.name == "stoker-reader" and thread.is_alive():
            thread.join()


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.setenv("STOKER_REMOTE_TIMEOUT", "1")
    released = threading.Event()

    def fail(data):
        raise ConnectionResetError("the connection was reset")

    def corrupt(data):
        return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 16]) + data[len(data) // 2 + 1 :]

    yield {"failed": fail, "slow": lambda data: released.wait(), "short": lambda data: data[:-1], "corrupt": corrupt}
    released.set()


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.*"))


@pytest.mark.parametrize("cache_size", [None, "1MB"])
@pytest.mark.parametrize("order", ["sequential", "random", "quasi_random"])
def test_a_url_gives_the_batches_of_the_local_file_and_fetches_it_once(local, remote, tmp_path, order, cache_size):
    expected = epoch(open_loader(local, order=order), SIZE)
    assert epoch(open_loader(URL, order=order, cache_size=cache_size), SIZE) == expected
    assert sum(remote.requests) < 1.1 * local.stat().st_size
    assert cache_size is None or folder_size(tmp_path) <= 10**6


def test_long_runs_take_their_rows_in_larger_pages_than_single_samples(remote, monkeypatch):
    monkeypatch.setattr(fetcher, "_PAGE_SIZES", (1000, 4000))
    loader, dataset = open_loader(URL), Dataset(URL, cache_size="1MB")
    remote.requests.clear()
    assert bytes(dataset[300][0]) == payload(300, SIZE) and remote.requests[0] <= 1000
    remote.requests.clear()
    assert epoch(loader, SIZE) == list(range(COUNT))
    assert statistics.median(size for size in remote.requests if size <= 4000) > 3900


def test_a_second_loader_finds_the_blocks_of_the_first(remote):
    epoch(open_loader(URL, order="random"), SIZE)
    second, dataset = open_loader(URL, order="quasi_random"), Dataset(URL)
    remote.requests.clear()
    assert len(epoch(second, SIZE)) == COUNT and bytes(dataset[77][0]) == payload(77, SIZE)
    assert not remote.requests


def test_the_ranks_of_a_node_fetch_each_block_once(local, remote, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    loaders = [open_loader(URL, order="quasi_random", rank=rank, world_size=2) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(epoch, loaders, [SIZE] * 2)
    assert sorted(first + second) == list(range(COUNT))
    assert sum(remote.requests) < 1.1 * local.stat().st_size


def test_a_rank_alone_on_its_node_fetches_little_more_than_its_share(local, remote):
    assert len(epoch(open_loader(URL, order="quasi_random", rank=2, world_size=4), SIZE)) == COUNT // 4
    assert sum(remote.requests) < 1.15 * local.stat().st_size / 4


def test_a_dataset_larger_than_the_cache_is_read_in_sequence_and_at_random(remote):
    dataset = Dataset(URL, cache_size="1MB")
    remote.requests.clear()
    assert [bytes(dataset[n][0]) for n in (300, 7, 150)] == [payload(n, SIZE) for n in (300, 7, 150)]
    assert sum(remote.requests) < 10 * SIZE
    assert [number for _, number in dataset] == list(range(COUNT)) and len(remote.requests) < 30


@pytest.mark.parametrize("cache_size", [None, "1MB"])
@pytest.mark.parametrize("kind", ["failed", "slow", "short", "corrupt"])
def test_passing_faults_change_nothing(local, remote, faults, kind, cache_size):
    struck = set()

    def fault(number, start, data):
        if start in struck or len(struck) > 20:
            return data
        struck.add(start)
        return faults[kind](data)

    remote.fault = fault
    expected = epoch(open_loader(local, order="random"), SIZE)
    assert epoch(open_loader(URL, order="random", cache_size=cache_size), SIZE) == expected
    assert len(struck) > 10


@pytest.mark.parametrize(
    ("kind", "message"), [("failed", "reset"), ("slow", "no reply"), ("short", "bytes came"), ("corrupt", "checksum")]
)
def test_lasting_faults_are_clear_errors_and_poison_nothing(remote, faults, monkeypatch, kind, message):
    monkeypatch.setenv("STOKER_REMOTE_ATTEMPTS", "2")
    loader = open_loader(URL)
    remote.fault = lambda number, start, data: faults[kind](data)
    with pytest.raises(StokerError, match=rf"bucket/data\.stoker.*{message}"):
        epoch(loader, SIZE)
    remote.fault = None
    assert epoch(loader, SIZE) == list(range(COUNT))


@pytest.mark.parametrize("cache_size", [None, "1MB"])
def test_a_read_after_an_outage_is_not_failed_by_a_request_from_during_it(remote, faults, monkeypatch, cache_size):
    monkeypatch.setenv("STOKER_REMOTE_ATTEMPTS", "1")
    dataset, is_stalled = Dataset(URL, cache_size=cache_size), threading.Event()
    remote.fault = lambda number, start, data: is_stalled.set() or faults["slow"](data)
    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(dataset.__getitem__, 300)
        is_stalled.wait()
        remote.fault = None
        assert bytes(dataset[300][0]) == payload(300, SIZE)
    assert "no reply" in str(earlier.exception())


def test_readers_that_wait_for_one_page_share_its_failure(remote, faults, monkeypatch):
    monkeypatch.setenv("STOKER_REMOTE_ATTEMPTS", "1")
    loader, starts = open_loader(URL), []
    remote.fault = lambda number, start, data: starts.append(start) or faults["slow"](data)
    with pytest.raises(StokerError, match="no reply"):
        epoch(loader, SIZE)
    wait_for_readers()
    assert max(map(starts.count, starts)) < 8


def test_damage_in_the_object_is_named_and_spares_its_neighbours(local, remote):
    data = bytearray(local.read_bytes())
    data[data.index(payload(41, SIZE))] ^= 1
    remote().pipe_file(URL, bytes(data))
    with pytest.raises(CorruptDatasetError) as caught:
        epoch(open_loader(URL), SIZE)
    assert (caught.value.path, caught.value.sample, caught.value.field) == (URL, 41, "data")
    assert epoch(open_loader(URL, indices=[40, 42]), SIZE) == [40, 42]


def test_damaged_and_cut_cache_entries_are_fetched_again(tmp_path):
    epoch(open_loader(URL, cache_dir=tmp_path), SIZE)
    flipped, row_flipped, cut, emptied, *_ = sorted(tmp_path.glob("*.block"))
    for path, place in ((flipped, 50_000), (row_flipped, 9)):
        data = bytearray(path.read_bytes())
        data[place] ^= 1
        path.write_bytes(data)
    os.truncate(cut, 5000)
    os.truncate(emptied, 0)
    assert epoch(open_loader(URL, cache_dir=tmp_path), SIZE) == list(range(COUNT))


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot keep blocks"):
        assert len(epoch(open_loader(URL, cache_dir=tmp_path / "file" / "cache"), SIZE)) == COUNT


def test_an_entry_that_fails_leaves_no_file_and_one_that_is_evicted_early_is_not_lost(tmp_path):
    def fail(file):
        raise StokerError("no reply")

    def write_while_evicted(file):
        assert cache.put("second", 1000, methodcaller("write", bytes(1000))) is not None
        file.write(b"a" * 1000)

    cache = DiskCache(tmp_path, 1500)
    with pytest.raises(StokerError, match="no reply"):
        cache.put("first", 1000, fail)
    assert folder_size(tmp_path) == 0
    assert cache.put("first", 1000, write_while_evicted).tobytes() == b"a" * 1000
    assert cache.get("first") is None and not cache.is_failing


def test_the_cache_evicts_the_oldest_and_what_a_kill_left_but_no_other_file(tmp_path):
    (tmp_path / "mine.block").write_bytes(bytes(5000))
    abandoned = tmp_path / f"{'0' * 32}.{'0' * 8}.part"
    abandoned.write_bytes(bytes(900))
    os.utime(abandoned, (0, 0))
    caches = [DiskCache(tmp_path, 3500) for _ in range(2)]
    for number in range(10):
        assert caches[number % 2].put(str(number), 1000, methodcaller("write", bytes([number]) * 1000))[0] == number
        os.utime(caches[0]._path(str(number), "block"), (number + 1, number + 1))
        assert folder_size(tmp_path) <= 5000 + 3500
    assert [number for number in range(10) if caches[0].get(str(number)) is not None] == [7, 8, 9]
    assert not abandoned.exists() and (tmp_path / "mine.block").exists()


@pytest.mark.parametrize("is_cached", [False, True])
def test_an_object_that_changes_is_an_error_even_with_the_same_layout(is_cached):
    write(URL, fields(), [(b"a" * 50, 1)] * 40)
    loader = open_loader(URL)
    if is_cached:
        list(loader)
    write(URL, fields(), [(b"b" * 50, 1)] * 40)
    with pytest.raises(StokerError, match="changed while it was in use"):
        list(loader)
    assert np.asarray(next(iter(open_loader(URL)))[0])[0, 0] == ord("b")


def test_shards_are_uploaded_found_and_downloaded(local, tmp_path):
    paths = merge_datasets(local, "faulty://bucket/set.stoker", shard_size="700kB", progress=False)
    for source in (paths, "faulty://bucket/set-*.stoker"):
        assert epoch(open_loader(source), SIZE) == list(range(COUNT))
    merge_datasets("faulty://bucket/set.stoker", tmp_path / "back.stoker", progress=False)
    assert (tmp_path / "back.stoker").read_bytes() == local.read_bytes()
    FaultyFileSystem().rm(paths[-1])
    with pytest.raises(CorruptDatasetError, match="incomplete"):
        Dataset("faulty://bucket/set-*.stoker")


@pytest.mark.parametrize("shard_size", [None, 5000])
def test_a_failed_upload_leaves_no_object_and_keeps_the_old_one(local, remote, shard_size):
    def fail(path, position):
        if position > 2000 and "00000" not in path:
            raise OSError("the network is down")

    remote.write_fault = fail
    for url in (URL, "faulty://bucket/new.stoker"):
        with pytest.raises(StokerError, match=r"cannot write faulty://bucket/.*network is down"):
            write_numbers(url, range(100), shard_size=shard_size)
    assert remote().find("/") == ["/bucket/data.stoker"] and remote().cat(URL) == local.read_bytes()


def test_credentials_appear_in_no_error_and_no_state(remote):
    url, options = "faulty://me:hunter2@bucket/data.stoker", {"client": {"secret": "sesame"}}
    loader = open_loader(url, storage_options=options)

    def fail(*_):
        raise OSError(f"refused {url}?signature=abcdef with sesame and hunter2")

    remote.fault = fail
    with pytest.raises(StokerError, match="refused") as caught:
        list(loader)
    shown = "".join(traceback.format_exception(caught.value)) + repr(loader.state_dict()) + loader.explain()
    assert not any(secret in shown for secret in ("hunter2", "sesame", "abcdef"))


def test_exit_does_not_wait_for_a_store_that_has_stalled(local):
    script = f"""
import pathlib, threading, fsspec
from support.storage import FaultyFileSystem as Faulty, open_loader
fsspec.register_implementation("faulty", Faulty)
Faulty.reset()
Faulty().pipe_file({URL!r}, pathlib.Path({str(local)!r}).read_bytes())
loader, asked = open_loader({URL!r}), threading.Event()
Faulty.fault = lambda *_: asked.set() or threading.Event().wait()
batches = iter(loader)
asked.wait()
threading.Event().wait(0.2)  # For the runners to start waiting too.
"""
    environment = os.environ | {"STOKER_REMOTE_TIMEOUT": "1000"}
    folder = os.path.dirname(os.path.dirname(__file__))
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True, timeout=120)


def test_a_secret_key_with_a_slash_is_hidden_and_other_at_signs_are_kept():
    with pytest.raises(StokerError, match=r"cannot open faulty://bucket/absent\.stoker") as caught:
        Dataset("faulty://me:hunter/2+sesame@bucket/absent.stoker")
    assert "sesame" not in "".join(traceback.format_exception_only(caught.value))
    for url in ("hf://datasets/a/b@main/c", "http://host:80/a@b", "http://[::1]:80/a@b", "zip://a::s3://b/c@d"):
        assert public_name(url) == url


def test_a_missing_object_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(StokerError, match=r"bucket/absent\.stoker: it does not exist"):
        Dataset("faulty://bucket/absent.stoker")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(StokerError, match=r'pip install "stoker\[remote\]"'):
        Dataset("s3://bucket/data.stoker")


def test_closing_releases_the_cached_blocks_and_the_threads_that_wait_for_a_stalled_store(remote, faults, monkeypatch):
    monkeypatch.setenv("STOKER_REMOTE_TIMEOUT", "1000")
    storage, asked = open_storage(URL), threading.Event()
    storage.sample(0)
    block = weakref.ref(storage._block(whole_blocks(storage, np.array([0]), storage.block_length)))
    remote.fault = lambda number, start, data: asked.set() or faults["slow"](data)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(storage.read, 0, 0, 100)
        assert asked.wait(60) and block() is not None
        storage.close()
        with pytest.raises(StokerError, match="was closed"):
            waiting.result(60)
    assert block() is None
