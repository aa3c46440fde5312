"""Threads and memory over a loader's life, and living beside other code."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import encode, picture, write_images
from support.operations import Custom

from stoker import Dataset, Loader
from stoker.dataset_format.common import threads as cores
from stoker.fields.decoders import CenterCropRGBImageDecoder, IntDecoder

needs_proc = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's /proc")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")


def private_megabytes():
    # glibc keeps freed blocks, and how many depends on what earlier tests allocated. They are not the loader's.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1000


def loader_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("stoker")}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
        gc.collect()
    return condition()


@needs_proc
def test_abandoned_epochs_leave_threads_and_memory_flat(mixed_images):
    before = loader_threads()
    pipelines = {"image": [CenterCropRGBImageDecoder((256, 256), 0.2)]}
    loader = Loader(mixed_images, 2, 2, indices=[0, 2, 3, 5] * 5, batches_ahead=2, pipelines=pipelines)
    list(loader)
    memory = private_megabytes()
    for _ in range(1000):
        next(iter(loader))
    for _ in range(100):
        for _ in loader:
            break
    assert len(loader_threads() - before) <= 2 + 3
    assert private_megabytes() - memory < 30


def test_collecting_a_loader_ends_its_threads(numbers):
    before = loader_threads()
    iterator = iter(Loader(numbers, 5, 4))
    assert next(iterator)[0].tolist() == [0, 1, 2, 3, 4] and len(list(iterator)) == 19 and loader_threads() - before
    del iterator
    assert eventually(lambda: not loader_threads() - before)


def test_leaving_an_epoch_stops_its_work(numbers):
    calls, called, gate = [], threading.Event(), threading.Event()

    def slow(batch, dst):
        calls.append(int(batch[0, 0]))
        called.set()
        gate.wait(60)
        return batch

    before = loader_threads()
    iterator = iter(Loader(numbers, 25, 1, pipelines={"n": [Custom(slow, per_sample=True, compiled=False)]}))
    called.wait()  # Not `eventually`, whose collections would starve a runner that is compiling.
    del iterator
    gate.set()
    assert eventually(lambda: not loader_threads() - before) and len(calls) == 1


@needs_proc
@pytest.mark.parametrize("options", [{"quality": 50}, {"file_format": "PNG", "compress_level": 1}], ids=["jpeg", "png"])
def test_one_huge_image_costs_one_image_a_thread(tmp_path, options):
    huge = np.zeros((4000, 6000, 3), np.uint8)
    path = write_images(tmp_path / "huge.stoker", [encode(huge, **options)] + [encode(picture(80, 80))] * 1000)
    pipelines = {"image": [CenterCropRGBImageDecoder((32, 32), 1.0)]}
    list(Loader(path, indices=[1], pipelines=pipelines))  # With a cold cache, compiling takes memory too.
    loader = Loader(path, 256, 2, pipelines=pipelines)
    memory = private_megabytes()
    peak = max(private_megabytes() for _ in loader)
    assert peak - memory < 2 * huge.nbytes / 1e6


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_loader_runs_beside_a_forking_data_loader(numbers):
    theirs = torch.utils.data.DataLoader(Dataset(numbers), 10, num_workers=2, multiprocessing_context="fork")
    ours = Loader(numbers, 10)
    for _ in range(2):
        assert all(torch.equal(one[0], other[0]) for one, other in zip(ours, theirs, strict=True))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_used_loader_works_in_a_forked_child(numbers):
    loader = Loader(numbers, 10, pipelines={"n": [IntDecoder()]})
    list(loader)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            os._exit(0 if sum(int(batch.sum()) for (batch,) in loader) == 4950 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_and_exit_in_mid_epoch_are_clean_and_global_settings_stay(numbers):
    script = f"""
import numba, signal, threading, torch
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(3)
from stoker import Loader
loader = Loader({str(numbers)!r}, 1, indices=[0] * 1_000_000)
unfinished = iter(loader)
next(unfinished)
print(torch.get_num_threads(), numba.np.ufunc.parallel._is_initialized, flush=True)
for batch in loader:
    pass
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=-1, stderr=-1, text=True) as process:
        assert process.stdout.readline() == "3 False\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert errors.rstrip().endswith("KeyboardInterrupt") and process.returncode == -signal.SIGINT


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_ctrl_c_at_any_moment_reaches_the_loop_and_the_next_epoch_works(numbers):
    script = f"""
import signal
from stoker import Loader
signal.signal(signal.SIGALRM, signal.default_int_handler)
loader = Loader({str(numbers)!r}, 1, indices=[0] * 1000)
for number in range(500):
    batches = iter(loader)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + number * 1e-5)
        for batch in batches:
            pass
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
print(len(list(loader)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "1000\n" and "KeyboardInterrupt" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "100000 100000"}, 1),
        ({"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_worker_count_follows_affinity_and_quotas(numbers, tmp_path, monkeypatch, files, expected):
    for name, text in {**files, "own": "0::/job/step\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert Loader(numbers).num_workers == expected
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert Loader(numbers).num_workers == 1
