"""With `os_cache=False`, large values of dropped fields are neither read nor held, and the rest is still checked."""

import os
import re
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import write
from support.pair_field import PairField

from stoker import CorruptDatasetError, Dataset, DatasetWriter, Loader
from stoker.fields import BytesField, IntField, TextField
from stoker.pipeline import AllocationQuery, Operation

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts calls of preadv and looks into /proc")

COUNT, LARGE = 60, 500_000
FIELDS = {"first": BytesField(), "text": TextField(), "middle": BytesField(), "n": IntField(), "last": BytesField()}
DROPPED = {"first": None, "middle": None, "last": None}


def text_of(number):
    return f"<caption {number}>" * 20


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Every fifth sample is small, and one has a key of several kilobytes."""
    path, blobs = tmp_path_factory.mktemp("dropped") / "a.stoker", [b"\1" * 50, *[b"\1" * LARGE] * 4]
    samples = ((blobs[n % 5], text_of(n), blobs[n % 5], n, blobs[n % 5]) for n in range(COUNT))
    keys = [f"key {n}" * (900 if n == 7 else 1) for n in range(COUNT)]
    DatasetWriter(path, FIELDS, num_workers=1, progress=False).from_iterable(samples, keys=keys)
    return path


@pytest.fixture
def reads(monkeypatch):
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: sizes.append(len(call[1][0])) or preadv(*call))
    return sizes


def captions(source, **options):
    return Loader(source, 8, 2, False, **{"pipelines": DROPPED, "seed": 0, "cache_size": "5MB", **options})


def checked_numbers(loader):
    pairs = [pair for texts, numbers in loader for pair in zip(texts, numbers.tolist(), strict=True)]
    assert all(text == text_of(number) for text, number in pairs)
    return [number for _, number in pairs]


@pytest.mark.parametrize("order", ["sequential", "random", "quasi_random"])
def test_large_dropped_values_are_not_read(path, reads, order):
    expected = checked_numbers(Loader(path, 8, pipelines=DROPPED, seed=0, order=order))
    reads.clear()
    assert checked_numbers(captions(path, order=order)) == expected
    assert sum(reads) < 0.005 * path.stat().st_size and len(reads) < 5.2 * COUNT


def test_labels_alone_are_read_from_the_index(path, reads):
    loader = captions(path, pipelines=DROPPED | {"text": None})
    reads.clear()
    assert np.concatenate([numbers for (numbers,) in loader]).tolist() == list(range(COUNT))
    assert sum(reads) == COUNT * (24 + 4 * 16 + 8)


def test_labels_alone_touch_no_sample_of_a_mapped_file(path, tmp_path):
    path = shutil.copy(path, tmp_path / "not mapped yet")
    loader = Loader(path, pipelines=DROPPED | {"text": None})
    assert np.concatenate([numbers for (numbers,) in loader]).tolist() == list(range(COUNT))
    mapping = Path("/proc/self/smaps").read_text().partition(f"{path}\n")[2]
    assert 0 < int(re.search(r"Rss:\s*(\d+)", mapping)[1]) <= 2048


def test_filtering_by_a_label_reads_no_values(path, reads):
    assert Loader(path, os_cache=False).filter("n", lambda n: n < 3).indices.tolist() == [0, 1, 2]
    assert sum(reads) < LARGE


def test_dropped_values_take_no_memory_even_in_batches_far_larger_than_the_cache(path):
    def anonymous_bytes():
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def small_cache():
        return Loader(path, 20, 1, False, pipelines=DROPPED, cache_size="1MB", batches_ahead=2)

    list(small_cache())
    loader = small_cache()
    before = peak = anonymous_bytes()
    batches = iter(loader)
    for _ in range(200):
        peak = max(peak, anonymous_bytes())
        time.sleep(0.001)
    assert len(list(batches)) == 3 and peak - before < 10_000_000


@pytest.mark.parametrize("place", ["wanted value", "its header", "a dropped value's header", "a dropped value", "row"])
def test_damage_is_found_wherever_it_matters_and_costs_only_its_sample(path, tmp_path, reads, place):
    data = bytearray(path.read_bytes())
    text = data.index(text_of(11).encode())
    row = int.from_bytes(data[-32:-24], "little") + 11 * 96
    places = {"wanted value": text, "its header": text - 14, "a dropped value": text - 99_999, "row": row + 24 + 17}
    data[places.get(place, text - 16 - LARGE - 4)] ^= 0x40
    (tmp_path / "b.stoker").write_bytes(data)
    if place == "a dropped value":
        assert checked_numbers(captions(tmp_path / "b.stoker")) == list(range(COUNT))
    else:
        with pytest.raises(CorruptDatasetError, match="sample 11"):
            list(captions(tmp_path / "b.stoker"))
        with pytest.warns(RuntimeWarning, match="sample 11"):
            loader = captions(tmp_path / "b.stoker", skip_damaged=True)
            assert len(checked_numbers(loader)) == COUNT and list(loader.damaged) == [11]
    assert sum(reads) < 0.1 * len(data)


class IndirectDecoder(Operation):
    per_sample = True

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, shape=(5000,), jit_mode=False), AllocationQuery((5000,), np.uint8)

    def generate_code(self):
        def decode(indices, dst, metadata, storage_state):
            pointers = self.memory_read(metadata[indices[0]], storage_state).view(np.uint64)
            dst[0] = self.memory_read(pointers[-1], storage_state)
            return dst

        return decode


class IndirectField(PairField):
    """Its record points at a list of pointers, which is stored after the values that it points at."""

    def encode(self, destination, value, malloc):
        values = [malloc(5000) for _ in range(3)]
        values[-1][1][:] = value
        destination[0], pointers = malloc(24)
        pointers.view(np.uint64)[:] = [pointer for pointer, _ in values]

    def get_decoder_class(self):
        return IndirectDecoder


@pytest.mark.parametrize("cache_size", [1, "5MB"])
def test_values_that_no_record_points_at_and_numbers_that_look_like_pointers_change_nothing(
    tmp_path, reads, cache_size
):
    fields = {"large": BytesField(), "indirect": IndirectField(), "decoy": IntField(), "n": IntField()}
    samples = [(bytes(LARGE), n, (0x53544B << 40) + LARGE + 16 * 700, n) for n in range(1, 21)]
    options = {"custom_fields": {"indirect": IndirectField}, "pipelines": {"large": None, "decoy": None}}
    loader = Loader(write(tmp_path / "a", fields, samples), 20, 1, False, cache_size=cache_size, **options)
    ((values, numbers),) = loader
    assert (np.asarray(values) == np.asarray(numbers)[:, None]).all() and sum(reads) < 2 * LARGE


def test_a_dataset_reads_one_field_or_a_key_without_the_large_values_beside_it(path, reads):
    dataset = Dataset(path, os_cache=False)
    for number in (0, 7, 13):
        assert dataset.view("text", number).tobytes().decode() == text_of(number)
        assert dataset.keys[number] == f"key {number}" * (900 if number == 7 else 1)
    assert sum(reads) < LARGE / 5
    assert (dataset.read_into("middle", 13, np.empty(LARGE, np.uint8)) == 1).all() and sum(reads) < 1.2 * LARGE
