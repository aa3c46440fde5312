"""The real clients of S3, Google Cloud Storage, Azure and the Hugging Face Hub, against imitations of those stores."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import write
from support.servers import R2, Azure, Google, Hub, serving
from support.storage import epoch, fields, open_loader, payload, write_numbers

from stoker import CorruptDatasetError, Dataset, StokerError

pytestmark = pytest.mark.integration

SIZE, COUNT = 2000, 200


def on(*stores):
    return pytest.mark.parametrize("server", stores, indirect=True)


everywhere = on(R2, Google, Azure, Hub)


@pytest.fixture
def server(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving(request.param) as server:
        server.root, server.given = request.param.root, {"storage_options": server.options}
        yield server


def put_shards(server, folder, count=COUNT, shard_size="100kB"):
    write_numbers(folder / "set.stoker", range(count), SIZE, shard_size=shard_size)
    server.objects |= {path.name: path.read_bytes() for path in sorted(folder.glob("set-*"))}
    return [server.root + name for name in server.objects]


def put_letters(server, folder, letter):
    server.objects["data.stoker"] = write(folder / "a.stoker", fields(), [(letter * 50, 1)] * 5000).read_bytes()


@everywhere
def test_shards_are_written_and_open_by_list_glob_and_name(server):
    write_numbers(server.root + "set.stoker", range(COUNT), SIZE, shard_size="100kB", **server.given)
    assert sorted(server.objects) == [f"set-0000{number}.stoker" for number in range(5)]
    listed = [server.root + name for name in sorted(server.objects)]
    for source in (listed, server.root + "set-*.stoker", server.root + "set.stoker"):
        assert epoch(open_loader(source, **server.given), SIZE) == list(range(COUNT))
    server.objects["set.stoker.unfinished"] = b"being written"
    with pytest.raises(CorruptDatasetError, match="unfinished"):
        Dataset(listed, **server.given)


@everywhere
@pytest.mark.parametrize("name", ["data.stoker", "*.stoker"])
def test_a_replaced_object_is_an_error_and_opens_again(server, tmp_path, name):
    put_letters(server, tmp_path, b"a")
    dataset = Dataset(server.root + name, cache_size="100kB", **server.given)
    assert bytes(dataset[7][0]) == b"a" * 50
    put_letters(server, tmp_path, b"b")
    with pytest.raises(StokerError, match=r"changed while it was in use\. Open it again"):
        dataset[4000]
    assert bytes(Dataset(server.root + name, **server.given)[4000][0]) == b"b" * 50


@everywhere
def test_a_failed_write_keeps_the_old_object(server):
    server.objects["data.stoker"] = b"old"
    with pytest.raises(ValueError, match="sample 3"):
        write(server.root + "data.stoker", fields(), [*[(bytes(1 << 20), 1)] * 3, (b"", 1.5)], **server.given)
    assert server.objects == {"data.stoker": b"old"} and not server.parts


@everywhere
def test_a_missing_object_is_called_missing(server):
    with pytest.raises(StokerError, match=r"absent\.stoker: it does not exist"):
        Dataset(server.root + "absent.stoker", **server.given)
    with pytest.raises(StokerError, match="no file matches"):
        Dataset(server.root + "absent/*.stoker", **server.given)


@on(R2, Google, Azure)
def test_a_folder_is_refused_with_a_glob_that_opens_it(server, tmp_path):
    put_shards(server, tmp_path)
    server.objects = {f"train/{name}": data for name, data in server.objects.items()}
    with pytest.raises(StokerError, match="is a folder") as caught:
        Dataset(server.root + "train", **server.given)
    assert len(Dataset(str(caught.value).split()[-1], **server.given)) == COUNT


@on(R2, Google, Azure)
@pytest.mark.parametrize("name", ["*.stoker", "set-*.stoker", "set.stoker"])
def test_a_reader_who_may_not_list_is_told_to_pass_a_list_and_that_works(server, tmp_path, name):
    listed, server.may_list = put_shards(server, tmp_path), False
    assert epoch(open_loader(listed, **server.given), SIZE) == list(range(COUNT))
    with pytest.raises(StokerError, match="only as a list of their URLs"):
        Dataset(server.root + name, **server.given)


@on(R2, Google, Azure)
def test_an_upload_of_several_parts_arrives_whole(server):
    sizes = [(9 << 20) + 100_000 * number for number in range(15)]
    url = write(server.root + "large.stoker", fields(), [(bytes(size), 1) for size in sizes], **server.given)
    assert len(server.objects["large.stoker"]) > 2 * (64 << 20)
    assert bytes(Dataset(url, cache_size="1MB", **server.given)[14][0]) == bytes(sizes[14])


@on(Azure)
def test_an_azure_container_is_part_of_the_name_and_a_password_is_not(server):
    with pytest.raises(StokerError, match=r"abfss://container@account\.dfs\.core\.windows\.net/absent"):
        Dataset(server.root + "absent.stoker", **server.given)
    with pytest.raises(StokerError) as caught:
        Dataset(server.root.replace("container@", "container:hunter2@") + "absent.stoker", **server.given)
    assert "hunter2" not in str(caught.value)


@on(Azure)
@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_a_forked_child_of_an_azure_reader_can_exit(server, tmp_path):
    script = """
import json, os, signal, sys
from stoker import Dataset
dataset = Dataset(sys.argv[1], storage_options=json.loads(sys.argv[2]))
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    signal.alarm(60)
assert dataset[3][1] == 3
"""
    arguments = put_shards(server, tmp_path)[0], json.dumps(server.options)
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, timeout=300)


@on(Hub)
def test_threads_read_unchanged_shards_from_the_hub_without_listing_their_folder(server, tmp_path):
    urls = put_shards(server, tmp_path, shard_size="12kB")
    dataset = Dataset(urls, cache_size="100kB", **server.given)
    with ThreadPoolExecutor(16) as pool:
        assert [bytes(data) for data, _ in pool.map(dataset.__getitem__, range(COUNT))] == [
            payload(number, SIZE) for number in range(COUNT)
        ]
    assert len(urls) > 32 and not [reply for reply in server.log if "/tree/" in reply.path]


@on(Hub)
def test_small_samples_fetch_little_from_the_hub(server, tmp_path):
    server.objects["data.stoker"] = write_numbers(tmp_path / "data.stoker", range(4000), SIZE).read_bytes()
    dataset = Dataset(server.root + "data.stoker", cache_size="1MB", **server.given)
    for number in range(5, 4000, 400):
        assert bytes(dataset[number][0]) == payload(number, SIZE)
    assert sum(reply.size for reply in server.log) < 300_000


@on(Hub)
def test_an_upload_to_the_hub_gets_time_for_its_whole_size(server, monkeypatch):
    clock, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(skipped))

    def take_160_seconds(request):  # An empty file is allowed 150 s, and this one 240 s.
        if "/commit/" in request.route:
            skipped.append(160)
            time.sleep(1.5)  # The writer looks at the clock meanwhile.

    server.fault = take_160_seconds
    write(server.root + "large.stoker", fields(), [(bytes(1 << 20), 1)] * 48, **server.given)
    assert list(server.objects) == ["large.stoker"] and skipped == [160]
