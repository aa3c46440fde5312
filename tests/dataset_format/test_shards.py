"""Many files as one dataset: lists, globs, merging, splitting, and sets that are not whole."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import write
from support.storage import epoch, fields, open_loader, payload, write_numbers

from stoker import CorruptDatasetError, Dataset, DatasetWriter, StokerError
from stoker.dataset_format.access import opening
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.common.arguments import parse_size
from stoker.dataset_format.write.merging import merge_datasets
from stoker.dataset_format.write.output import output_exists
from stoker.fields import BytesField, FloatField, IntField


@pytest.fixture
def parts(tmp_path):
    cuts = [(9, range(30)), (10, ()), (11, range(30, 31)), (100, range(31, 100))]
    return [write_numbers(tmp_path / f"part-{name}.stoker", numbers) for name, numbers in cuts]


@pytest.fixture
def whole(tmp_path):
    return write_numbers(tmp_path / "whole.stoker", range(100))


def split(whole, name="out.stoker", size=6000):
    return merge_datasets(whole, whole.with_name(name), shard_size=size, progress=False)


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("order", ["sequential", "random", "quasi_random"])
def test_a_list_and_a_glob_give_the_batches_of_their_merge(parts, whole, order, os_cache):
    expected = epoch(open_loader(whole, order=order))
    assert sorted(expected) == list(range(100))
    for source in (parts, str(whole.with_name("part-*"))):
        assert epoch(open_loader(source, order=order, os_cache=os_cache)) == expected


def test_shards_have_the_description_of_their_merge(parts, whole):
    joined, single = open_storage(parts), open_storage(whole)
    assert joined.description.to_bytes() == single.description.to_bytes()
    assert (joined.records(1) == single.records(1)).all()
    assert open_storage(parts[::-1]).description.digest != single.description.digest


def test_a_dataset_of_shards_is_indexed_and_pickled_as_one(parts):
    dataset = pickle.loads(pickle.dumps(Dataset(parts)))
    assert [(bytes(data), number) for data, number in dataset] == [(payload(n), n) for n in range(100)]


def test_merging_gives_the_bytes_of_writing_at_once(parts, whole):
    merge_datasets(parts, whole.with_name("merged.stoker"), progress=False)
    assert whole.with_name("merged.stoker").read_bytes() == whole.read_bytes()


def test_splitting_and_merging_keep_keys_classes_and_metadata(tmp_path):
    source = tmp_path / "keyed.stoker"
    writer = DatasetWriter(source, fields(), num_workers=1, progress=False, classes=["a"], metadata={"by": "me"})
    writer.from_iterable([(payload(n), n) for n in range(100)], keys=map(str, range(100)))
    paths = split(source)
    assert len(paths) > 3 and all(3000 < os.path.getsize(path) <= 6000 for path in paths[:-1])
    assert Dataset(paths[0]).metadata == {"by": "me"}
    merge_datasets(tmp_path / "out.stoker", tmp_path / "again.stoker", progress=False)
    assert (tmp_path / "again.stoker").read_bytes() == source.read_bytes()


def test_a_shuffled_merge_has_every_sample_once(parts, tmp_path):
    merge_datasets(parts, tmp_path / "mixed.stoker", shuffle=True, seed=3, progress=False)
    numbers = epoch(open_loader(tmp_path / "mixed.stoker"))
    assert numbers != sorted(numbers) == list(range(100))


def test_shards_are_the_same_bytes_for_any_workers_and_from_a_split(whole, tmp_path):
    expected = [Path(path).read_bytes() for path in split(whole)]
    for workers in (1, 2):
        (tmp_path / str(workers)).mkdir()
        write_numbers(tmp_path / str(workers) / "out.stoker", range(100), shard_size="6kB", num_workers=workers)
        assert [path.read_bytes() for path in sorted((tmp_path / str(workers)).iterdir())] == expected


@pytest.mark.parametrize("count", [0, 3])
def test_an_empty_dataset_and_samples_over_the_shard_size_are_written(tmp_path, count):
    path = write_numbers(tmp_path / "out.stoker", range(count), shard_size=1)
    assert len(os.listdir(tmp_path)) == max(count, 1) and len(Dataset(path)) == count


@pytest.mark.parametrize(
    ("other_fields", "options", "message"),
    [
        ({"data": BytesField(), "id": IntField()}, {"classes": ["a", "b"]}, "'number'.*'id'"),
        ({"data": BytesField(), "number": FloatField()}, {"classes": ["a", "b"]}, "field 'number' has the type"),
        (fields(), {"classes": ["a", "c"]}, "label 1 is 'b' in the first and 'c'"),
        (fields(), {"classes": ["a"]}, "label 1 is 'b' in the first and missing"),
        (fields(), {}, "only the first has a list of classes"),
    ],
)
def test_shards_that_differ_are_named_with_their_difference(tmp_path, other_fields, options, message):
    first = write_numbers(tmp_path / "a.stoker", [0], classes=["a", "b"])
    second = write(tmp_path / "b.stoker", other_fields, [(b"x", 1)], **options)
    with pytest.raises(ValueError, match=rf"a\.stoker and .*b\.stoker.*{message}"):
        Dataset([first, second])


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("place", ["value", "row"])
def test_damage_names_the_shard_and_the_index_in_the_dataset(parts, os_cache, place):
    data = bytearray(parts[2].read_bytes())
    data[data.index(payload(30)) if place == "value" else open_storage(parts[2]).shards[0].index_offset + 9] ^= 1
    parts[2].write_bytes(data)
    for read in (lambda: epoch(open_loader(parts, os_cache=os_cache)), lambda: Dataset(parts, os_cache=os_cache)[30]):
        with pytest.raises(CorruptDatasetError) as caught:
            read()
        assert (caught.value.path, caught.value.sample) == (str(parts[2]), 30)


@pytest.mark.parametrize("lost", [0, 2, -1])
def test_a_set_without_one_shard_opens_only_as_a_list(whole, lost):
    paths = split(whole)
    missing = paths.pop(lost)
    os.remove(missing)
    for name in ("out-*.stoker", "out.stoker"):
        with pytest.raises(CorruptDatasetError, match=f"{os.path.basename(missing)} is missing"):
            Dataset(whole.with_name(name))
    assert 0 < len(Dataset(paths)) < 100


def test_a_set_does_not_open_while_it_is_written(tmp_path):
    def samples():
        for number in range(100):
            if number == 90:
                some = sorted(tmp_path.glob("out-*.stoker"))
                for source in (some, some[0], tmp_path / "*", tmp_path / "out-*.stoker", tmp_path / "out.stoker"):
                    with pytest.raises(CorruptDatasetError, match="unfinished"):
                        Dataset(source)
                assert not output_exists(tmp_path / "out.stoker", sharded=True)
            yield payload(number), number

    assert len(Dataset(write(tmp_path / "out.stoker", fields(), samples(), shard_size=6000))) == 100
    assert output_exists(tmp_path / "out.stoker", sharded=True)


@pytest.mark.parametrize("has_older_set", [False, True])
def test_a_failed_write_leaves_the_folder_as_it_was(whole, tmp_path, has_older_set):
    if has_older_set:
        split(whole)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="sample 60"):
        write(tmp_path / "out.stoker", fields(), [(payload(1), 1)] * 60 + [(b"", 1.5)], shard_size=6000)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("shard_size", [None, 6000])
def test_skipping_every_sample_is_an_error_that_replaces_nothing(tmp_path, shard_size):
    path = write_numbers(tmp_path / "out.stoker", range(50), shard_size=shard_size)
    with pytest.raises(StokerError, match=r"no sample could be written.*sample 0"):
        write(path, fields(), [(b"", 1.5)] * 3, skip_bad=True, shard_size=shard_size)
    assert len(Dataset(path)) == 50


def test_a_shorter_set_replaces_a_longer_one(whole, tmp_path):
    split(whole)
    write_numbers(tmp_path / "out.stoker", range(30), shard_size=6000)
    assert epoch(open_loader(tmp_path / "out-*")) == list(range(30))


def test_a_shard_can_be_added_to_a_set(whole, tmp_path):
    split(whole)
    write_numbers(tmp_path / "out-new.stoker", range(100, 110))
    assert epoch(open_loader(tmp_path / "out-*")) == list(range(110))


def test_shards_are_not_split_onto_themselves(whole, tmp_path):
    paths = split(whole)
    with pytest.raises(ValueError, match="while it is read"):
        merge_datasets(paths, tmp_path / "out.stoker", shard_size=9000)


def test_names_that_stand_for_no_dataset_are_refused(whole, tmp_path):
    cases = [
        ([], "empty"),
        ({whole}, "order"),
        (7, "int"),
        (tmp_path / "no-*", "no file"),
        ([whole, "s3://a/b"], "all"),
    ]
    for source, message in cases:
        with pytest.raises(StokerError, match=message):
            Dataset(source)
    with pytest.raises(FileNotFoundError):
        Dataset(tmp_path / "absent.stoker")
    assert len(Dataset(shutil.copy(whole, tmp_path / "odd[1].stoker"))) == len(Dataset(f"file://{whole}")) == 100


def test_sizes_are_numbers_or_text():
    assert [parse_size("size", value) for value in (5, 2e9, "7", "1.5 GB", "2MiB", "3k")] == [
        *(5, 2 * 10**9, 7, 15 * 10**8, 2 << 20, 3000)
    ]
    for value in (0, -1, "", "much", "1PB", True, float("nan")):
        with pytest.raises(ValueError, match="size must be"):
            parse_size("size", value)


def test_more_shards_than_can_be_mapped_are_read_instead(parts, monkeypatch):
    monkeypatch.setattr(opening, "can_map", lambda count: False)
    assert epoch(open_loader(parts)) == list(range(100))


@pytest.mark.integration
def test_ten_thousand_shards_work_with_1024_open_files(tmp_path):
    pytest.importorskip("resource")
    seeds = [write_numbers(tmp_path / f"seed{number}", [number]).read_bytes() for number in range(7)]
    for number in range(10_000):
        (tmp_path / f"part-{number}.stoker").write_bytes(seeds[number % 7])
    script = """if True:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        from stoker import Loader
        for os_cache in (True, False):
            batches = list(Loader(sys.argv[1], 500, order="random", os_cache=os_cache, with_indices=True))
            assert sum(int((numbers == indices % 7).sum()) for _, numbers, indices in batches) == 10_000
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "part-*.stoker"], check=True)


@pytest.mark.parametrize("name", ["set-00000.stoker", "set-*.stoker", "set.stoker"])
def test_copies_find_their_files_from_another_working_directory(tmp_path, monkeypatch, name):
    write_numbers(tmp_path / "set.stoker", range(40), shard_size=6000)
    monkeypatch.chdir(tmp_path)
    loader, dataset = open_loader(name), Dataset(name)
    monkeypatch.chdir(tmp_path.parent)
    assert epoch(pickle.loads(pickle.dumps(loader))) == list(range(len(dataset)))
    assert epoch(loader.filter("number", lambda number: number < 2)) == [0, 1]
    assert pickle.loads(pickle.dumps(dataset))[1][1] == 1


def test_shards_in_the_order_of_a_folders_listing_are_refused(parts, tmp_path):
    with pytest.raises(StokerError, match=r"an iterator does not have\. Pass sorted"):
        Dataset(tmp_path.glob("*.stoker"))


def test_a_wrong_buffer_is_named_with_the_samples_shard(parts):
    with pytest.raises(StokerError, match=r"part-100\.stoker, sample 50, field 'data'"):
        Dataset(parts).read_into("data", 50, np.empty(1, np.uint8))


def test_shuffling_from_a_url_evicts_no_blocks_that_the_cache_has_room_for(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("stoker.dataset_format.write.merging._READ_AHEAD_BYTES", 3_000_000)
    trained, merged = (f"memory://{tmp_path.name}/{name}.stoker" for name in ("trained", "merged"))
    write_numbers(trained, range(100), 20_000)
    write_numbers(merged, range(100), 20_000)
    assert len(epoch(open_loader(trained), 20_000)) == 100
    blocks = set(tmp_path.rglob("*.block"))
    merge_datasets(merged, tmp_path / "copy.stoker", shuffle=True, progress=False)
    assert set() < blocks <= set(tmp_path.rglob("*.block"))
