"""Closing a storage releases what it holds, and nothing that is still in use."""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.storage import payload, write_numbers

from stoker import UsageError
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.common.memory import bytes_at
from stoker.dataset_format.description import FieldEntry, Range

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def uses_of(path):
    links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return links.count(str(path)) + Path("/proc/self/maps").read_text().count(str(path))


@pytest.mark.parametrize("os_cache", [True, False])
def test_closing_releases_the_file_and_the_threads_and_refuses_later_reads(tmp_path, os_cache):
    path = write_numbers(tmp_path / "a.stoker", range(300))
    earlier, storage = set(threading.enumerate()), open_storage(path, os_cache=os_cache, cache_size="20kB")
    samples = storage.scan()
    next(samples), storage.records(1)
    assert uses_of(path)
    storage.close()
    storage.close()
    assert not uses_of(path) and set(threading.enumerate()) <= earlier
    for read in (lambda: storage.sample(0), lambda: storage.acquire(np.arange(3)), lambda: list(samples)):
        with pytest.raises(UsageError, match=r"a\.stoker was closed"):
            read()
    assert not uses_of(path)


@pytest.mark.parametrize("os_cache", [True, False])
def test_views_and_batches_in_progress_outlive_closing(tmp_path, os_cache):
    path = write_numbers(tmp_path / "a.stoker", range(5))
    storage = open_storage(path, os_cache=os_cache)
    sample, resident = storage.sample(3), storage.acquire(np.arange(5))
    view = sample.read(sample.record(0)["ptr"])
    del sample
    storage.close()
    assert view.tobytes() == payload(3)
    del view
    assert bytes_at(int(resident.segments["data"][0]) + 16, len(payload(0))).tobytes() == payload(0)
    del resident
    assert not uses_of(path)


def test_a_codec_from_a_later_version_is_no_damage():
    entry = FieldEntry("image", "image", {}, np.dtype([("codec", "u1")]), {"codec": Range(0, 9)})
    entry.check_codecs(9, "a.stoker")
    with pytest.raises(Exception, match=r"a\.stoker, field 'image'.*codec 9.*needs a newer Stoker") as caught:
        entry.check_codecs(8, "a.stoker")
    assert type(caught.value).__name__ == "StokerError"
