"""Empty writes, low limits on open files, and the rules of Windows."""

import errno
import multiprocessing.connection
import os
import subprocess
import sys

import pytest
from support import write

from stoker import Dataset, DatasetWriter, StokerError, merge_datasets
from stoker.fields import IntField

FIELDS = {"n": IntField()}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits and /proc")


def numbers_in(source):
    return [number for (number,) in Dataset(source)]


@pytest.mark.parametrize("shard_size", [None, 1500])
@pytest.mark.parametrize("place", ["local", "url"])
def test_an_empty_write_replaces_samples_only_when_asked_to(tmp_path, monkeypatch, place, shard_size):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    output = tmp_path / "a.stoker" if place == "local" else f"memory://{tmp_path.name}/a.stoker"
    writer, samples = (
        DatasetWriter(output, FIELDS, num_workers=1, progress=False, shard_size=shard_size),
        iter(range(100)),
    )
    writer.from_iterable(samples)
    for write_nothing in (lambda: writer.from_iterable(samples), lambda: writer.from_indexed_dataset([1], indices=[])):
        with pytest.raises(StokerError, match=r"no samples.*a(-00000)?\.stoker was left.*allow_empty=True"):
            write_nothing()
        assert numbers_in(output) == list(range(100))
    assert numbers_in(write(output, FIELDS, [], shard_size=shard_size, allow_empty=True)) == []
    writer.from_iterable([])  # Now there is nothing to lose.


def test_merging_empty_files_does_not_replace_samples(tmp_path):
    empty, full = write(tmp_path / "empty", FIELDS, []), write(tmp_path / "full", FIELDS, [1])
    with pytest.raises(StokerError, match=r"full was left.*Remove it first"):
        merge_datasets(empty, full, progress=False)
    assert numbers_in(full) == [1]
    full.unlink()
    assert numbers_in(merge_datasets(empty, full, progress=False)) == []


def run_with_open_files(limit, script, *arguments):
    start = f"import os, resource, sys\nresource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))\n"
    imports = (
        "from stoker import Dataset, DatasetWriter, StokerError, merge_datasets\nfrom stoker.fields import IntField\n"
    )
    command = [sys.executable, "-c", start + imports + "if True:" + script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("many") / "a.stoker", FIELDS, range(200), shard_size=1)
    assert len(list(path.parent.iterdir())) == 200
    return path


@on_linux
def test_200_shards_are_read_and_merged_with_64_open_files(many_shards, tmp_path):
    script = """
        datasets = [Dataset(sys.argv[1], os_cache=os_cache) for os_cache in (True, False, False)]
        assert all([n for (n,) in dataset] == list(range(200)) for dataset in datasets)
        merge_datasets(sys.argv[1], sys.argv[2], shuffle=True, progress=False)
    """
    run_with_open_files(64, script, many_shards, tmp_path / "b.stoker")
    assert sorted(numbers_in(tmp_path / "b.stoker")) == list(range(200))


@on_linux
def test_with_no_file_left_to_open_the_limit_is_named_and_nothing_leaks(many_shards, tmp_path):
    script = """
        import contextlib
        write = lambda: DatasetWriter(sys.argv[3], {"n": IntField()}, num_workers=1, progress=False).from_iterable([1])
        attempts, taken = [lambda: Dataset(sys.argv[1]), lambda: Dataset(sys.argv[2]), write], []
        for attempt in attempts:
            attempt()
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for attempt in attempts:
            try:
                attempt()
            except StokerError as error:
                print(error)
        os.close(taken.pop())
        assert len(Dataset(sys.argv[1])) == 200
        os.open(os.devnull, os.O_RDONLY)
    """
    done = run_with_open_files(64, script, many_shards, many_shards.with_name("a-00007.stoker"), tmp_path / "b")
    assert done.stdout.count("limit of open files") == done.stdout.count("ulimit -n") == 3


@on_linux
def test_64_writers_with_40_open_files_write_the_same_file_and_name_the_limit(tmp_path):
    script = """
        import time
        class Slow(IntField):
            def encode(self, *arguments):
                time.sleep(0.01)
                super().encode(*arguments)
        DatasetWriter(sys.argv[1], {"n": Slow()}, num_workers=64, progress=False).from_indexed_dataset(range(200))
    """
    advice = run_with_open_files(40, script, tmp_path / "a").stderr.partition("`ulimit -n ")[2]
    assert (tmp_path / "a").read_bytes() == write(tmp_path / "b", FIELDS, range(200)).read_bytes()
    assert run_with_open_files(int(advice.partition("`")[0]), script, tmp_path / "a").stderr == ""


@on_linux
def test_a_limit_on_processes_is_named_with_a_number_of_workers_that_fits(tmp_path, monkeypatch):
    def fork():
        if multiprocessing.active_children():
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return real_fork()

    real_fork = os.fork
    monkeypatch.setattr(os, "fork", fork)
    with pytest.raises(StokerError, match=r"worker process number 2.*ulimit -u.*such as 1"):
        write(tmp_path / "a", FIELDS, range(50), num_workers=4)
    assert numbers_in(write(tmp_path / "a", FIELDS, range(50), num_workers=1)) == list(range(50))


@pytest.fixture
def open_files_stay(monkeypatch):
    """As on Windows, a file that is open or mapped cannot be removed or replaced."""

    def guarded(function):
        def call(*paths, **options):
            opened = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
            with open("/proc/self/maps") as maps:
                if str(paths[-1]) in opened or f"{paths[-1]}\n" in maps.read():
                    error = PermissionError(errno.EACCES, "The file is being used by another process")
                    error.winerror = 32
                    raise error
            return function(*paths, **options)

        return call

    for name in ("remove", "replace"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


@on_linux
def test_a_shorter_set_closes_the_surplus_shards_before_it_removes_them(tmp_path, open_files_stay):
    write(tmp_path / "a.stoker", FIELDS, range(5), shard_size=1)
    assert numbers_in(write(tmp_path / "a.stoker", FIELDS, range(2), shard_size=1)) == [0, 1]
    assert len(list(tmp_path.iterdir())) == 2


@on_linux
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_merge_closes_its_input_before_it_replaces_it(tmp_path, open_files_stay, shuffle):
    first, second = write(tmp_path / "a", FIELDS, [0, 1]), write(tmp_path / "b", FIELDS, [2])
    assert sorted(numbers_in(merge_datasets([first, second], first, shuffle=shuffle, progress=False))) == [0, 1, 2]


@on_linux
def test_replacing_a_file_that_a_dataset_has_open_advises_closing_it(tmp_path, open_files_stay):
    dataset = Dataset(path := write(tmp_path / "a", FIELDS, [0]))
    with pytest.raises(StokerError, match="close every Loader, Dataset"):
        write(path, FIELDS, [1])
    dataset.close()
    assert numbers_in(write(path, FIELDS, [1])) == [1]


@on_linux
def test_70_writers_never_wait_for_more_handles_than_windows_can(tmp_path, monkeypatch):
    class Blocking(IntField):
        def encode(self, destination, value, malloc):
            if value < 70:
                everyone_started.wait(60)
            super().encode(destination, value, malloc)

    class Selector(multiprocessing.connection._WaitSelector):
        def select(self, timeout=None):
            awaited.append(len(self.get_map()))
            return super().select(timeout)

    awaited, everyone_started = [], multiprocessing.get_context("fork").Barrier(70)
    monkeypatch.setattr(multiprocessing.connection, "_WaitSelector", Selector)
    DatasetWriter(tmp_path / "a", {"n": Blocking()}, num_workers=70, progress=False).from_indexed_dataset(range(100))
    assert numbers_in(tmp_path / "a") == list(range(100)) and 32 <= max(awaited) <= 63
