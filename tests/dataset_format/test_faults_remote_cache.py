"""What a remote dataset fetches and keeps: nothing of large dropped values, and a rank's part of the disk cache."""

import os
import subprocess
import sys

import fsspec
import numpy as np
import pytest
from support import write
from support.storage import FaultyFileSystem, epoch, open_loader, payload

from stoker import CorruptDatasetError, StokerError
from stoker.fields import BytesField, IntField

URL, COUNT, SIZE, LARGE = "faulty://bucket/data.stoker", 40, 3000, 600_000
DROPPED = {"video": None}


def write_with_video(path, position=1, letter=b"v", sizes=(LARGE,) * COUNT):
    def arranged(items):
        return [*items[:position], items[2], *items[position:2]]

    fields = dict(arranged([("data", BytesField()), ("number", IntField()), ("video", BytesField())]))
    return write(path, fields, [arranged([payload(n, SIZE), n, letter * size]) for n, size in enumerate(sizes)])


@pytest.fixture(autouse=True)
def remote(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
    FaultyFileSystem.reset()
    write_with_video(URL)
    yield FaultyFileSystem
    FaultyFileSystem.reset()


def entries(tmp_path):
    return sorted((tmp_path / "cache").rglob("*.block"))


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("cache_size", [None, "100kB"])
@pytest.mark.parametrize("order", ["sequential", "random"])
def test_large_dropped_values_are_neither_fetched_nor_cached(remote, tmp_path, order, cache_size, position):
    write_with_video(URL, position)
    expected = epoch(open_loader(write_with_video(tmp_path / "local", position), order=order, pipelines=DROPPED), SIZE)
    assert epoch(open_loader(URL, order=order, pipelines=DROPPED, cache_size=cache_size), SIZE) == expected
    assert sum(remote.requests) < LARGE and len(remote.requests) < 2 * COUNT + 10
    assert sum(path.stat().st_size for path in entries(tmp_path)) < (100_000 if cache_size else LARGE)


def test_labels_need_only_the_index_and_only_once(remote):
    loader = open_loader(URL, order="random", pipelines={"video": None, "data": None})
    assert sorted(np.concatenate([labels for (labels,) in loader])) == list(range(COUNT))
    assert sum(remote.requests) < 50_000
    remote.requests.clear()
    assert sorted(np.concatenate([labels for (labels,) in loader])) == list(range(COUNT)) and not remote.requests


def test_another_order_finds_the_cached_samples_and_another_selection_does_not_take_them(remote):
    epoch(open_loader(URL, pipelines=DROPPED), SIZE)
    second = open_loader(URL, order="random", pipelines=DROPPED)
    remote.requests.clear()
    assert len(epoch(second, SIZE)) == COUNT and len(remote.requests) == 1  # The index.
    assert all((np.asarray(video) == ord("v")).all() for _, video, _ in open_loader(URL, batch_size=4))


def test_damaged_entries_and_damaged_replies_are_fetched_again(remote, tmp_path):
    loader, struck = open_loader(URL, pipelines=DROPPED), set()
    remote.fault = lambda number, start, data: data if start in struck else struck.add(start) or bytes(len(data))
    assert epoch(loader, SIZE) == list(range(COUNT))
    flipped, cut, *_ = entries(tmp_path)
    flipped.write_bytes(bytes(byte ^ 1 for byte in flipped.read_bytes()))
    os.truncate(cut, 100)
    assert epoch(loader, SIZE) == list(range(COUNT))


def test_damage_is_named_in_a_wanted_value_and_not_noticed_in_a_dropped_one(remote):
    data = bytearray(remote().cat(URL))
    data[data.index(payload(7, SIZE))] ^= 1
    data[data.index(b"v" * 1000) + 5000] ^= 1
    remote().pipe_file(URL, bytes(data))
    assert epoch(open_loader(URL, pipelines=DROPPED, indices=[0, 6, 8]), SIZE) == [0, 6, 8]
    with pytest.raises(CorruptDatasetError) as caught:
        epoch(open_loader(URL, pipelines=DROPPED), SIZE)
    assert (caught.value.sample, caught.value.field) == (7, "data")


def test_a_replaced_object_is_noticed_while_values_are_skipped():
    loader = open_loader(URL, pipelines=DROPPED)
    write_with_video(URL, letter=b"w")
    with pytest.raises(StokerError, match="changed while it was in use"):
        list(loader)


def test_one_large_value_among_small_ones_does_not_cost_a_request_for_each_sample(remote):
    write_with_video(URL, sizes=[LARGE] + [100] * 199)
    assert sorted(epoch(open_loader(URL, order="random", pipelines=DROPPED), SIZE)) == list(range(200))
    assert len(remote.requests) < 20


def test_one_field_of_one_sample_is_fetched_without_the_large_one(remote):
    from stoker.dataset_format.access.opening import open_storage

    assert payload(5, SIZE) in bytes(open_storage(URL).verified_sample(5, [0]).data)
    assert sum(remote.requests) < 50_000


RANKS = """
import os, sys
import torch.distributed as dist
import torch.multiprocessing as mp
from support.storage import open_loader, write_numbers

def run(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    url = write_numbers("memory://data.stoker", range(50))
    loader = open_loader(url, distributed=True, cache_size=10**6, pipelines={"data": None})
    assert loader._storage._share == 10**6 // 2
    dist.destroy_process_group()

mp.start_processes(run, (sys.argv[1],), 2, start_method="fork")
"""


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names Linux's loopback interface")
def test_ranks_that_no_launcher_announced_each_plan_on_their_part_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    folder = os.path.dirname(os.path.dirname(__file__))
    subprocess.run([sys.executable, "-c", RANKS, tmp_path / "meeting"], cwd=folder, check=True, timeout=600)
