"""However a write ends, the old file stays whole, and no process or temporary file is left."""

import contextlib
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import write, write_images

from stoker import CorruptDatasetError, Dataset, Loader, StokerError
from stoker.fields import BytesField, IntField

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and resource limits")

SCRIPT = """
import resource, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
from stoker import DatasetWriter, StokerError
from stoker.fields import BytesField

def samples():
    yield from [bytes(100_000)] * 40
    print("midway", flush=True)
    time.sleep(200)

if sys.argv[2] != "none":
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
try:
    DatasetWriter(sys.argv[1], {"blob": BytesField()}, num_workers=2, progress=False).from_iterable(samples())
except (StokerError, KeyboardInterrupt) as error:
    sys.exit(repr(error))
"""


class FatalField(IntField):
    def encode(self, destination, value, malloc):
        if value == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        super().encode(destination, value, malloc)


@pytest.fixture
def old(tmp_path):
    return write(tmp_path / "data.stoker", {"n": IntField()}, [1, 2, 3])


def assert_untouched(old):
    assert list(old.parent.iterdir()) == [old]
    assert list(Dataset(old)) == [(1,), (2,), (3,)]


@contextlib.contextmanager
def writing(path, room="none"):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, path, room], start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def last_words(process):
    """The workers share the pipes, so this returns only once every one of them has ended."""
    return process.communicate(timeout=100)[1]


def test_a_killed_writer_leaves_a_file_that_never_opens_and_that_the_next_write_clears(old):
    with writing(old) as process:
        assert process.stdout.readline() == "midway\n"
        process.kill()
        last_words(process)
    (partial,) = set(old.parent.iterdir()) - {old}
    with pytest.raises(CorruptDatasetError, match="never finished"):
        Dataset(partial)
    assert len(Dataset(old)) == 3
    assert_untouched(write(old, {"n": IntField()}, [1, 2, 3]))


def test_ctrl_c_ends_all_processes_quietly(old):
    with writing(old) as process:
        assert process.stdout.readline() == "midway\n"
        write(old, {"n": IntField()}, [1, 2, 3])
        assert len(list(old.parent.iterdir())) == 2, "a second writer must leave a live one's file alone"
        os.killpg(process.pid, signal.SIGINT)
        assert last_words(process) == "KeyboardInterrupt()\n"
    assert_untouched(old)


def test_a_disk_that_fills_midway_is_named(old):
    with writing(old, room="250000") as process:
        assert "Free some space" in last_words(process)
    assert_untouched(old)


def test_a_disk_that_is_found_full_at_the_last_sync_is_named(old, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(StokerError, match=r"data\.stoker: No space left"):
        write(old, {"n": IntField()}, [4, 5])
    assert_untouched(old)


def test_a_sync_that_fails_midway_fails_the_write_though_the_last_one_passes(old, monkeypatch):
    failures = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def fail_once(descriptor):
        if threading.current_thread().name == "stoker-sync" and failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(StokerError, match=r"data\.stoker: Input/output error"):
        write(old, {"blob": BytesField()}, [bytes(1 << 20)] * 20)
    assert "stoker-sync" not in [thread.name for thread in threading.enumerate()]
    assert_untouched(old)


@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_killed_worker_is_named_by_sample_and_field(old, skip_bad):
    fields, samples = {"n": IntField(), "fatal": FatalField()}, [(number, number) for number in range(30)]
    with pytest.raises(StokerError, match=r"sample 7, field 'fatal'.*signal 9"):
        write(old, fields, samples, num_workers=3, skip_bad=skip_bad)
    assert not multiprocessing.active_children()
    assert_untouched(old)


def test_a_source_that_fails_midway_harms_nothing(old):
    with pytest.raises(StokerError, match=r"sample 5.*ZeroDivisionError"):
        write(old, {"n": IntField()}, (60 // (5 - number) for number in range(9)), num_workers=2)
    assert not multiprocessing.active_children()
    assert_untouched(old)


@pytest.mark.parametrize("os_cache", [True, False])
def test_replacing_a_file_changes_nothing_for_a_loader_that_has_it_open(tmp_path, os_cache):
    images = [np.full((8, 8, 3), index, np.uint8) for index in range(64)]
    path = write_images(tmp_path / "a.stoker", images)
    loader, dataset = Loader(path, 4, os_cache=os_cache, batches_ahead=1), Dataset(path)
    batches = iter(loader)
    seen = [next(batches)]
    write_images(path, [255 - image for image in images[:3]])
    seen += [*batches, *loader]
    np.testing.assert_array_equal(np.concatenate([batch[0] for batch in seen]), images * 2)
    assert (dataset[63][1], len(Dataset(path))) == (63, 3)
