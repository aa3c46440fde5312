"""Object storage against a real S3 server, with a proxy in between that spoils some replies."""

import asyncio
import collections
import errno
import io
import itertools
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch
from support import write
from support.storage import epoch, fields, open_loader, payload, write_numbers

from stoker import CorruptDatasetError, Dataset, StokerError
from stoker.dataset_format.remote import objects as remote
from stoker.dataset_format.remote import remote_storage
from stoker.dataset_format.remote.disk_cache import DiskCache
from stoker.dataset_format.write.merging import merge_datasets

sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.s3_proxy import proxy
from benchmarks.s3_server import BUCKET, CLIENT_ENVIRONMENT, KEY, find_weed, s3_server, storage_options

pytestmark = pytest.mark.integration
s3fs = pytest.importorskip("s3fs")

URL, SIZE, COUNT = f"s3://{BUCKET}/data.stoker", 20_000, 400


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    if (weed := find_weed()) is None:
        pytest.skip("SeaweedFS's `weed` is neither on PATH nor in STOKER_WEED")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in CLIENT_ENVIRONMENT.items():
            patch.setenv(name, value)
        with s3_server(weed, tmp_path_factory.mktemp("s3")) as server:
            patch.setenv("AWS_ENDPOINT_URL", storage_options(server.port)["endpoint_url"])
            write_numbers(URL, range(COUNT), SIZE, storage_options=storage_options(server.port))
            yield server.port


@pytest.fixture(autouse=True)
def options(port, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(remote_storage, "_BLOCK_BYTES", 200_000)
    return {"storage_options": storage_options(port)}


@pytest.mark.parametrize("order", ["sequential", "random", "quasi_random"])
def test_an_object_gives_the_batches_of_the_local_file(tmp_path, options, order):
    expected = epoch(open_loader(write_numbers(tmp_path / "local", range(COUNT), SIZE), order=order), SIZE)
    assert epoch(open_loader(URL, order=order, **options), SIZE) == expected


def test_a_dataset_works_in_forked_workers(options):
    dataset = Dataset(URL, **options)
    assert bytes(dataset[3][0]) == payload(3, SIZE)
    loader = torch.utils.data.DataLoader(dataset, 50, num_workers=2, collate_fn=list, timeout=60)
    assert [number for batch in loader for _, number in batch] == list(range(COUNT))


def test_shards_are_written_and_found_and_not_when_one_is_missing(options):
    paths = merge_datasets(URL, f"s3://{BUCKET}/set/train.stoker", shard_size="2MB", progress=False, **options)
    for name in ("train.stoker", "*"):
        assert epoch(open_loader(f"s3://{BUCKET}/set/{name}", **options), SIZE) == list(range(COUNT))
    s3fs.S3FileSystem(**options["storage_options"]).rm_file(paths[1])
    with pytest.raises(CorruptDatasetError, match="train-00001"):
        Dataset(f"s3://{BUCKET}/set/*", **options)


def test_the_commands_take_urls(tmp_path):
    def run(command, *arguments):
        return subprocess.run([sys.executable, "-m", f"stoker.tools.{command}", *arguments], capture_output=True)

    assert run("write_dataset", URL, f"s3://{BUCKET}/copy.stoker", "--shard-size", "3MB").returncode == 0
    assert run("write_dataset", URL, f"s3://{BUCKET}/copy.stoker", "--shard-size", "3MB").returncode != 0
    assert run("dump_dataset", f"s3://{BUCKET}/copy-*", "--verify").returncode == 0


def test_failed_slow_short_and_corrupted_replies_change_nothing(port, monkeypatch):
    monkeypatch.setenv("STOKER_REMOTE_TIMEOUT", "2")
    refusal = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    faults = itertools.cycle(
        [
            lambda data: refusal if data.startswith(b"HTTP") else None,
            lambda data: time.sleep(3) or data,
            lambda data: None,
            lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        ]
    )
    struck = set()

    def spoil(request, data):
        wanted = request.partition(b"bytes=")[2].partition(b"\r")[0]
        if not wanted or wanted in struck:
            return data
        struck.add(wanted)
        return next(faults)(data)

    with proxy(port, spoil=spoil) as spoiled:
        assert epoch(open_loader(URL, storage_options=storage_options(spoiled)), SIZE) == list(range(COUNT))
    assert len(struck) > 20


def test_long_replies_that_are_cut_midway_are_fetched_again(port, monkeypatch):
    monkeypatch.setattr(remote_storage, "_BLOCK_BYTES", 3_000_000)
    received, cut = collections.Counter(), set()

    def spoil(request, data):
        wanted = request.partition(b"bytes=")[2].partition(b"\r")[0]
        received[wanted] += len(data)
        if received[wanted] < 2_000_000 or wanted in cut:
            return data
        cut.add(wanted)
        return None

    with proxy(port, spoil=spoil) as spoiled:
        assert epoch(open_loader(URL, storage_options=storage_options(spoiled)), SIZE) == list(range(COUNT))
    assert len(cut) == 2


def test_a_disk_that_fills_during_a_reply_is_done_without(options, monkeypatch):
    class Full(io.BufferedRandom):
        def write(self, data):
            if len(data) > SIZE:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    reserve = DiskCache._reserve
    monkeypatch.setattr(DiskCache, "_reserve", lambda *arguments: Full(reserve(*arguments).detach()))
    with pytest.warns(UserWarning, match="cannot keep blocks.*No space left"):
        assert epoch(open_loader(URL, **options), SIZE) == list(range(COUNT))


def test_a_server_that_stops_answering_is_an_error_and_leaves_no_request_running(port, monkeypatch):
    answering = threading.Event()
    answering.set()
    with proxy(port, spoil=lambda request, data: answering.wait(120) and data) as spoiled:
        Dataset(URL, storage_options=storage_options(spoiled))  # Making the client may take longer than the limit.
        monkeypatch.setenv("STOKER_REMOTE_TIMEOUT", "3")
        monkeypatch.setenv("STOKER_REMOTE_ATTEMPTS", "1")
        loader = open_loader(URL, storage_options=storage_options(spoiled))
        loop = s3fs.S3FileSystem(**storage_options(spoiled)).loop
        earlier = asyncio.all_tasks(loop)
        answering.clear()
        try:
            with pytest.raises(StokerError, match=r"data\.stoker.*no reply"):
                list(loader)
            deadline = time.monotonic() + 40
            while asyncio.all_tasks(loop) - earlier:
                assert time.monotonic() < deadline
                time.sleep(0.05)
        finally:
            answering.set()


def test_an_object_that_changes_under_a_run_is_an_error(options):
    url = write(f"s3://{BUCKET}/changing.stoker", fields(), [(b"a" * SIZE, 1)] * 400, **options)
    batches = iter(open_loader(url, cache_size="2MB", batch_size=4, **options))
    next(batches)
    write(url, fields(), [(b"b" * SIZE, 1)] * 400, **options)
    with pytest.raises(StokerError, match="changed while it was in use"):
        for data, _ in batches:
            assert (data == ord("a")).all()


def test_an_upload_in_parts_arrives_whole_or_not_at_all(options, monkeypatch):
    monkeypatch.setattr(remote, "_PART_BYTES", 5 << 20)
    system, samples = s3fs.S3FileSystem(**options["storage_options"]), [(bytes(1 << 20), n) for n in range(12)]
    with pytest.raises(ValueError, match="sample 12"):
        write(f"s3://{BUCKET}/parts.stoker", fields(), [*samples, (b"", 1.5)], **options)
    assert not system.exists(f"{BUCKET}/parts.stoker") and not system.list_multipart_uploads(BUCKET)
    url = write(f"s3://{BUCKET}/parts.stoker", fields(), samples, num_workers=2, **options)
    assert [number for _, number in Dataset(url, **options)] == list(range(12))


def test_wrong_credentials_are_an_error_that_does_not_show_them(options):
    with pytest.raises(StokerError, match="cannot open") as caught:
        Dataset(URL, storage_options=options["storage_options"] | {"secret": "wrong-" + "secret"})
    assert not any(text in "".join(traceback.format_exception(caught.value)) for text in ("wrong-secret", KEY))
