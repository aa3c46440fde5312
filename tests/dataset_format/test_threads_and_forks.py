"""Storages and memos shared by threads, and inherited by a child that is forked at any moment."""

import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.storage import payload, write_numbers

from stoker import UsageError
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.common.threads import Memo, ranks_on_node
from stoker.dataset_format.files.local_file import LocalFile

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
COUNT = 300


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """More shards than a dataset keeps open."""
    return write_numbers(tmp_path_factory.mktemp("forks") / "a.stoker", range(COUNT), shard_size=2000)


def numbers_of(samples):
    numbers = []
    for sample in samples:
        numbers.append(int(sample.record(1)))
        assert sample.read(sample.record(0)["ptr"]).tobytes() == payload(numbers[-1])
    return numbers


def passes_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def test_a_child_computes_a_result_that_a_thread_of_its_parent_was_computing():
    memo, started, finish = Memo(1), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        parents = pool.submit(memo.get, "key", lambda: started.set() or finish.wait())
        started.wait()
        passed = passes_in_a_child(lambda: memo.get("key", int))
        finish.set()
    assert passed and parents.result()


def test_a_child_finishes_a_pass_whose_reader_threads_were_in_the_middle_of_reads(shards, monkeypatch):
    parent, read_into, stalled, go_on = os.getpid(), LocalFile.read_into, threading.Event(), threading.Event()
    storage = open_storage(shards, os_cache=False, cache_size="1MB")
    late = storage.path_of(100)

    def stalling(file, *arguments):
        if os.getpid() == parent and threading.current_thread().name == "stoker-reader" and file.name > late:
            stalled.set()
            go_on.wait()
        read_into(file, *arguments)

    monkeypatch.setattr(LocalFile, "read_into", stalling)
    monkeypatch.setattr(storage, "block_length", 16)
    samples = storage.scan()
    seen = numbers_of([next(samples)])

    def finish():
        assert seen + numbers_of(samples) == list(range(COUNT))

    try:
        assert stalled.wait(60) and passes_in_a_child(finish)
    finally:
        go_on.set()
    finish()


@pytest.mark.parametrize("os_cache", [True, False])
def test_forks_at_random_moments_and_threads_share_a_storage(shards, os_cache):
    storage, is_done = open_storage(shards, os_cache=os_cache, cache_size="30kB"), threading.Event()

    def read_all():
        assert numbers_of(storage.scan()) == storage.records(1).tolist() == list(range(COUNT))
        assert storage.read_records(1).tolist() == list(range(COUNT))

    def keep_reading():
        while not is_done.is_set():
            read_all()

    rng = random.Random(0)
    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(keep_reading) for _ in range(3)]
        passed = [time.sleep(rng.random() / 100) or passes_in_a_child(read_all) for _ in range(3)]
        is_done.set()
    assert all(passed) and [thread.result() for thread in threads] == [None] * 3


@pytest.mark.parametrize("os_cache", [True, False])
def test_threads_that_read_while_a_storage_closes_get_right_samples_and_then_an_error(shards, os_cache):
    storage, running = open_storage(shards, os_cache=os_cache, cache_size="30kB"), threading.Barrier(4)

    def read_until_closed():
        running.wait()
        with pytest.raises(UsageError, match="was closed"):
            while True:
                assert numbers_of(storage.scan()) == list(range(COUNT))

    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(read_until_closed) for _ in range(3)]
        running.wait()
        time.sleep(0.02)
        storage.close()
    assert [thread.result() for thread in threads] == [None] * 3


@pytest.mark.parametrize(
    ("name", "text"), [("OMPI_COMM_WORLD_LOCAL_SIZE", "8"), ("SLURM_STEP_TASKS_PER_NODE", "8(x2)")]
)
def test_other_launchers_than_torchrun_announce_the_ranks_of_a_node(monkeypatch, name, text):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setenv(name, text)
    assert ranks_on_node() == 8
