"""Large values whose parts are checked only when they are read, and required-feature bits."""

import struct
from dataclasses import replace

import fsspec
import numpy as np
import pytest
import spec_reader
from support import write

from stoker import CorruptDatasetError, Dataset, Loader, PipelineSpec, StokerError, merge_datasets
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.layout import TILES
from stoker.dataset_format.write import builder
from stoker.dataset_format.write.encoder import require_features
from stoker.fields import BytesField, IntField
from stoker.pipeline import AllocationQuery, Operation
from stoker.pipeline.jit.kernels import kernel
from stoker.pipeline.parts import check_parts, value_in_parts
from stoker.tools.inspection.damage import verify

SIZE = 300_001
BLOBS = [np.random.default_rng(number).integers(0, 256, SIZE, np.uint8) for number in range(4)]


class InParts(BytesField):
    def encode(self, destination, value, malloc):
        destination[0] = malloc.adopt(value, in_parts=True), len(value)


@kernel
def read_window(indices, dst, metadata, storage_state, context):
    value, start = value_in_parts(metadata[indices[0]].ptr, storage_state), context.settings[0]
    check_parts(value, start - 8, start + 108)
    for place in range(100):
        dst[0, place] = value.data[start + place]
    return dst


class Window(Operation):
    is_decoder = per_sample = with_context = _checks_parts = True

    def __init__(self, start):
        self.start = start

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, shape=(100,)), AllocationQuery((100,), np.uint8)

    def settings(self):
        return np.array([self.start])

    def generate_code(self):
        return read_window


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.stoker", {"blob": InParts(), "n": IntField()}, zip(BLOBS, range(4), strict=True))


def flip(path, sample, offset):
    place = int(open_storage(path).sample(sample).row["offset"][0]) + 16 + offset
    with open(path, "r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))


def windows(path, start, **options):
    return Loader(path, 4, 1, pipelines={"blob": [Window(start)]}, **options)


def assert_right(loader, start):
    ((blobs, numbers),) = loader
    np.testing.assert_array_equal(blobs, [BLOBS[number][start : start + 100] for number in numbers.tolist()])
    return numbers.tolist()


def test_parts_follow_the_specification_and_are_left_out_of_small_values_and_of_sizes(path, tmp_path):
    description, samples = spec_reader.read_file(path.read_bytes())
    assert [sample["blob"] for sample in samples] == [blob.tobytes() for blob in BLOBS]
    assert description["fields"][0]["size_range"] == [SIZE, SIZE]
    assert [value.field_number for value in open_storage(path).sample(0).values()] == [0, spec_reader.PARTS]
    small = [write(tmp_path / kind.__name__, {"blob": kind()}, [BLOBS[0][:9999]]) for kind in (InParts, BytesField)]
    assert small[0].read_bytes() == small[1].read_bytes()
    merge_datasets(path, tmp_path / "copy", progress=False)
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("damaged", [0, 4095, 4096, 150_000, SIZE - 1])
def test_a_loader_finds_damage_in_the_parts_that_it_reads_and_no_others(path, damaged, os_cache):
    flip(path, 2, damaged)
    assert assert_right(windows(path, 50_000, os_cache=os_cache), 50_000) == [0, 1, 2, 3]
    start = min(max(damaged - 50, 0), SIZE - 100)
    with pytest.raises(CorruptDatasetError, match=r"a\.stoker, sample 2, field 'blob': a part of a value fails"):
        list(windows(path, start, os_cache=os_cache))
    with pytest.warns(RuntimeWarning, match="sample 2"):
        loader = windows(path, start, os_cache=os_cache, skip_damaged=True)
        assert 2 not in assert_right(loader, start) and list(loader.damaged) == [2]


@pytest.mark.parametrize("damaged", [150_000, SIZE + 15 + 16 + 9], ids=["data", "part checksums"])
def test_everything_else_checks_the_whole_value(path, damaged):
    flip(path, 2, damaged)
    assert [(entry["sample"], entry["field"]) for entry in verify(open_storage(path), False)] == [(2, "blob")]
    beside_another_decoder = {"window": PipelineSpec("blob", Window(0))}
    for read in (lambda: Dataset(path)[2], lambda: list(Loader(path, pipelines=beside_another_decoder))):
        with pytest.raises(CorruptDatasetError, match="sample 2, field 'blob'"):
            read()


def test_a_part_is_checked_once_and_vouches_for_no_other(path):
    window = Window(50_000)
    loader = Loader(path, 4, 1, pipelines={"blob": [window]})
    assert_right(loader, 50_000)
    flip(path, 1, 50_500)  # In a part that was checked, outside the window.
    flip(path, 1, 54_000)
    assert_right(loader, 50_000)
    window.start = 54_000
    with pytest.raises(CorruptDatasetError, match="sample 1"):
        list(loader)


@pytest.mark.parametrize("size", [0, 4 * 73, 4 * 75])
def test_a_forged_list_of_part_checksums_is_never_read_past_its_end(tmp_path, size):
    class Forging(BytesField):
        def encode(self, destination, value, malloc):
            super().encode(destination, value, malloc)
            malloc.field_number = spec_reader.PARTS
            malloc(size)

    with pytest.raises(CorruptDatasetError, match=r"sample 0, field 'blob'.*wrong number of checksums"):
        list(windows(write(tmp_path / "a.stoker", {"blob": Forging()}, BLOBS[:1]), SIZE - 100))


class Novel(BytesField):
    """Needs a feature for values that start with "new"."""

    possible_features = TILES

    def encode(self, destination, value, malloc):
        super().encode(destination, value, malloc)
        if value.startswith(b"new"):
            require_features(lambda size: malloc(size), TILES)


def features_of(location):
    with fsspec.open(str(location)) as file:
        data = file.read()
    spec_reader.read_file(data)
    return struct.unpack_from("<I", data, 12)[0]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("values", "bits"), [([], 0), ([b"old"] * 9, 0), ([b"old"] * 9 + [b"new", b"old"], TILES)])
def test_a_bit_is_set_only_if_a_sample_needs_it_in_files_and_uploads_alike(tmp_path, values, bits, workers):
    local, url = tmp_path / "a.stoker", f"memory://{tmp_path.name}/a.stoker"
    for output in (local, url):
        assert features_of(write(output, {"blob": Novel()}, values, num_workers=workers)) == bits
    with fsspec.open(url) as file:
        assert file.read() == local.read_bytes()
    assert [value.tobytes() for (value,) in Dataset(local)] == values


def test_each_shard_has_its_own_bits_and_merging_and_splitting_carry_them(tmp_path):
    write(tmp_path / "a.stoker", {"blob": Novel()}, [b"old" * 999, b"new" * 999, b"old" * 999], shard_size=4500)
    shards = sorted(tmp_path.glob("a-*"))
    assert list(map(features_of, shards)) == [0, TILES, 0]
    assert list(map(features_of, merge_datasets(shards[::2], tmp_path / "old.stoker", progress=False))) == [0]
    assert list(map(features_of, merge_datasets(shards, tmp_path / "all.stoker", progress=False))) == [TILES]
    split = merge_datasets(tmp_path / "all.stoker", tmp_path / "b.stoker", shard_size=4500, progress=False)
    assert features_of(split[1]) == TILES


def test_an_upload_never_lacks_a_bit_that_turns_up_after_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "_MOST_HELD_BACK", 100)
    url, values = f"memory://{tmp_path.name}/a.stoker", [b"old" * 99, b"new"]
    assert features_of(write(url, {"blob": Novel()}, values)) == TILES
    monkeypatch.setattr(Novel, "possible_features", 0)
    assert features_of(write(tmp_path / "a.stoker", {"blob": Novel()}, values)) == TILES
    with pytest.raises(StokerError, match="possible_features = 0x1"):
        write(url, {"blob": Novel()}, values)
