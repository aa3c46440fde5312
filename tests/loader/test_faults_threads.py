"""Loaders that are shared between threads, and forks at any moment."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import RandomSampler

from stoker import Dataset, Loader


@pytest.fixture(autouse=True)
def eager_thread_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def on_threads(count, work):
    barrier = threading.Barrier(count)

    def together(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(together, range(count)))


def numbers_in(batches):
    return [number for (batch,) in batches for number in batch.tolist()]


@pytest.mark.parametrize("os_cache", [True, False])
def test_threads_that_share_an_iterator_get_each_sample_once(numbers, os_cache):
    loader = Loader(numbers, 7, 2, os_cache, "random")
    for run in range(100):
        batches = iter(loader)
        shares = on_threads(2 + run % 3, lambda _, batches=batches: numbers_in(batches))
        assert sorted(number for share in shares for number in share) == list(range(100))
        assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (run + 1, 0)


@pytest.mark.parametrize(
    "options",
    [{"order": "random"}, {"order": "quasi_random", "os_cache": False}, {"sampler": RandomSampler(range(100))}],
    ids=["mapped", "streamed", "sampler"],
)
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_each_thread_that_iterates_gets_an_epoch_of_its_own(numbers, options, sets_epoch):
    loader, alone = (Loader(numbers, 25, 2, seed=1, **options) for _ in range(2))
    for run in range(35):
        if sets_epoch:
            loader.set_epoch(4 * run)
        iterators = on_threads(4, lambda _: iter(loader))
        epochs = on_threads(4, lambda number, iterators=iterators: numbers_in(iterators[number]))
        assert sorted(epochs) == sorted(numbers_in(alone) for _ in range(4))


def test_two_loaders_samplers_do_not_draw_each_others_numbers(numbers):
    def epochs(seed):
        loader = Loader(numbers, 100, 1, seed=seed, sampler=RandomSampler(range(100)))
        return [numbers_in(loader) for _ in range(30)]

    assert on_threads(2, epochs) == [epochs(0), epochs(1)]


@pytest.mark.parametrize("os_cache", [True, False])
def test_threads_share_a_dataset(numbers, os_cache):
    dataset = Dataset(numbers, os_cache=os_cache)
    assert on_threads(4, lambda _: [dataset[index][0] for index in range(100)]) == [list(range(100))] * 4


FORKS = """
import faulthandler, os, random, signal, sys, threading, time
from stoker import Loader

path, count = sys.argv[1], int(sys.argv[2])
loaders = [Loader(path, 7, 2, os_cache, "random", skip_damaged=True) for os_cache in (True, False)]
moments = random.Random(0)


def keep_iterating():
    while True:
        for loader in loaders:
            list(loader)
            loader.set_epoch(loader.next_epoch)


for number in range(count):
    loader = loaders[number % 2]
    if number == count // 4:
        threading.Thread(target=keep_iterating, daemon=True).start()
    in_progress = iter(loader)
    time.sleep(moments.uniform(0, 0.01))
    if (child := os.fork()) == 0:
        faulthandler.register(signal.SIGALRM, chain=True)  # A child that hangs shows where, and dies.
        signal.alarm(120)
        try:
            os._exit(sorted(n for (batch,) in loader for n in batch.tolist()) != list(range(100)))
        finally:
            os._exit(2)
    if status := os.waitpid(child, 0)[1]:
        print(f"fork {number} ended with the status {status}", flush=True)
        os._exit(1)
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.parametrize("count", [16, pytest.param(200, marks=pytest.mark.integration)])
def test_a_child_that_is_forked_at_any_moment_gets_each_sample_once(numbers, count):
    done = subprocess.run([sys.executable, "-c", FORKS, numbers, str(count)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
