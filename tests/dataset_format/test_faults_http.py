"""Datasets on web servers, read through fsspec's real HTTP client."""

import subprocess
import sys
import time
import urllib.request
import warnings
from pathlib import Path

import pytest
from support import write
from support.servers import Web, serving
from support.storage import epoch, fields, open_loader, payload, write_numbers

from stoker import CorruptDatasetError, Dataset, StokerError

pytest.importorskip("aiohttp")

SIZE, COUNT = 2000, 100


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("http") / "data.stoker", range(COUNT), SIZE)


@pytest.fixture
def server(local, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving(Web) as server:
        server.objects["data.stoker"] = local.read_bytes()
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}/data.stoker"


def failing(*statuses, when=lambda request: True):
    left = list(statuses)
    return lambda request: left.pop(0) if left and when(request) else None


def filled_with(letter, folder, count=5000):
    return write(folder / "filled.stoker", fields(), [(letter * 50, 1)] * count).read_bytes()


@pytest.mark.parametrize("version", ["date", "weak", None])
def test_a_replaced_file_of_the_same_size_is_not_mixed_with_the_old_one(server, url, tmp_path, version):
    server.version_header, server.objects["data.stoker"] = version, filled_with(b"a", tmp_path)
    dataset = Dataset(url, cache_size="100kB")
    assert bytes(dataset[7][0]) == b"a" * 50
    server.objects["data.stoker"] = filled_with(b"b", tmp_path)
    with pytest.raises(StokerError, match=r"changed while it was in use\. Open it again"):
        dataset[4000]
    assert bytes(Dataset(url, cache_size="100kB")[4000][0]) == b"b" * 50


@pytest.mark.parametrize("count", [10, 39, 41])
@pytest.mark.parametrize("version", ["ETag", None])
def test_a_cached_epoch_notices_a_shorter_or_longer_file(server, url, tmp_path, version, count):
    server.version_header, server.objects["data.stoker"] = version, filled_with(b"a", tmp_path, 40)
    loader = open_loader(url)
    list(loader)
    server.objects["data.stoker"] = filled_with(b"a", tmp_path, count)
    with pytest.raises(StokerError, match="changed while it was in use"):
        list(loader)


@pytest.mark.parametrize("status", [503, 429, 500])
def test_two_failures_of_the_version_check_are_tried_again(server, url, status):
    dataset = Dataset(url)
    # A check is a HEAD request and, if that fails, a GET without a range.
    server.fault = failing(status, status, when=lambda request: "Range" not in request.headers)
    assert bytes(dataset[3][0]) == payload(3, SIZE)
    assert [reply.status for reply in server.log].count(status) == 2


def test_a_server_that_stays_down_is_not_called_a_missing_file_and_more_attempts_outlast_it(server, url, monkeypatch):
    monkeypatch.setenv("STOKER_REMOTE_ATTEMPTS", "2")
    server.fault = failing(*[503] * 4)
    with pytest.raises(StokerError, match=r"503.*2 attempts; STOKER_REMOTE_ATTEMPTS"):
        Dataset(url)
    monkeypatch.setenv("STOKER_REMOTE_ATTEMPTS", "3")
    server.fault = failing(*[503] * 4)
    assert len(Dataset(url)) == COUNT


def test_a_refusal_asks_for_credentials_once_and_they_work(server, url):
    server.fault = lambda request: None if request.headers.get("Authorization") == "Bearer sesame" else 401
    with pytest.raises(StokerError, match=r"401.*credentials in storage_options"):
        Dataset(url)
    assert len(server.log) <= 2
    dataset = Dataset(url, storage_options={"headers": {"Authorization": "Bearer sesame"}})
    assert bytes(dataset[3][0]) == payload(3, SIZE)


def test_a_missing_file_is_called_missing(server):
    with pytest.raises(StokerError, match=r"absent\.stoker: it does not exist"):
        Dataset(f"{server.url}/absent.stoker")


def test_a_server_that_ignores_ranges_is_named_at_once_and_a_download_works(server, url, tmp_path):
    server.has_ranges = False
    with pytest.raises(StokerError, match=r"ignores range requests.*Download the file"):
        Dataset(url)
    assert [reply.method for reply in server.log].count("GET") == 1
    urllib.request.urlretrieve(url, tmp_path / "copy.stoker")
    assert len(Dataset(tmp_path / "copy.stoker")) == COUNT


def test_a_page_about_a_file_is_not_taken_for_a_server_without_ranges(server, url, monkeypatch):
    monkeypatch.setattr(Web, "names", lambda request, prefix: ["data.stoker"] * 5000)
    with pytest.raises(StokerError, match=r"is a web page\. Use the URL that downloads the file"):
        Dataset(f"{server.url}/about/")
    assert len(Dataset(url)) == COUNT


def test_a_server_that_tells_no_size_is_named_and_a_download_works(server, url, tmp_path, monkeypatch):
    def send_until_closed(request):
        request.send_response(200)
        request.send_header("Connection", "close")
        request.end_headers()
        request.wfile.write(server.objects["data.stoker"] if request.command == "GET" else b"")

    monkeypatch.setattr(Web, "answer", send_until_closed)
    with pytest.raises(StokerError, match=r"does not tell the size.*download the file"):
        Dataset(url)
    urllib.request.urlretrieve(url, tmp_path / "copy.stoker")
    assert len(Dataset(tmp_path / "copy.stoker")) == COUNT


def test_a_longer_time_limit_outlasts_a_slow_server(server, url, monkeypatch):
    Dataset(url)  # Making the client may take longer than the limit.
    server.fault = lambda request: time.sleep(0.3)
    with monkeypatch.context() as patch, pytest.raises(StokerError, match=r"no reply.*STOKER_REMOTE_TIMEOUT"):
        patch.setenv("STOKER_REMOTE_ATTEMPTS", "2")
        patch.setenv("STOKER_REMOTE_TIMEOUT", "0.1")
        Dataset(url)
    monkeypatch.setenv("STOKER_REMOTE_TIMEOUT", "60")
    assert len(Dataset(url)) == COUNT


def test_another_cache_dir_ends_the_warning_about_the_cache(server, url, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="set cache_dir"):
        Dataset(url, cache_dir=tmp_path / "file" / "cache")[0]
    with warnings.catch_warnings(action="error", category=UserWarning):
        Dataset(url, cache_dir=tmp_path / "folder")[0]
    assert list((tmp_path / "folder").glob("*.block"))


def test_writing_to_a_web_server_is_refused_with_the_way_to_do_it(server, tmp_path):
    with pytest.raises(StokerError, match=r"cannot be written to\. Write a local file"):
        write_numbers(f"{server.url}/new.stoker", range(5))
    server.objects["new.stoker"] = write_numbers(tmp_path / "new.stoker", range(5)).read_bytes()
    assert len(Dataset(f"{server.url}/new.stoker")) == 5


def test_shards_behind_a_password_are_checked_for_an_unfinished_marker(server, tmp_path):
    write_numbers(tmp_path / "set.stoker", range(COUNT), SIZE, shard_size="100kB")
    server.objects = {path.name: path.read_bytes() for path in sorted(tmp_path.glob("set-*"))}
    urls = [f"{server.url.replace('//', '//me:hunter2@')}/{name}" for name in server.objects]
    assert (
        epoch(open_loader(urls), SIZE) == epoch(open_loader(f"{server.url}/set-*.stoker"), SIZE) == list(range(COUNT))
    )
    server.objects["set.stoker.unfinished"] = b"being written"
    with pytest.raises(CorruptDatasetError, match="unfinished") as caught:
        Dataset(urls)
    assert "hunter2" not in str(caught.value)


FORKS = """
import atexit, os, random, sys, threading, time
from support.storage import payload
from stoker import Dataset

def read(number):
    assert bytes(dataset[number][0]) == payload(number, 2000)

def keep_reading():
    while not done.is_set():
        read(rng.randrange(0, 100, 2))

dataset, done, rng = Dataset(sys.argv[1], cache_size="10kB"), threading.Event(), random.Random(0)
readers = [threading.Thread(target=keep_reading) for _ in range(2)]
threading.excepthook = lambda failure: (print(failure.exc_value, flush=True), os._exit(1))
for reader in readers:
    reader.start()
for number in range(int(sys.argv[2])):
    time.sleep(rng.random() / 100)
    if not (child := os.fork()):
        read(number % 100)
        atexit._run_exitfuncs()  # As a normal exit does, this runs the finalizers of all that the child inherited.
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
done.set()
"""


@pytest.mark.integration
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_forks_during_requests_stall_neither_the_child_nor_the_parent(url, monkeypatch):
    monkeypatch.setenv("STOKER_REMOTE_ATTEMPTS", "1")
    subprocess.run([sys.executable, "-c", FORKS, url, "20"], cwd=Path(__file__).parents[1], check=True, timeout=300)
