"""What `DatasetWriter` takes, refuses and writes."""

import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import encode, load, picture, write

from stoker import Dataset, DatasetWriter, StokerError
from stoker.dataset_format.write.processes import SLOT_BYTES, ordered_map
from stoker.fields import BytesField, ImageField, IntField
from stoker.fields.decoders import BytesDecoder

FIELDS = {"image": ImageField(), "blob": BytesField(), "label": IntField()}


class Mixed:
    """Samples with every kind of image storage."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        pixels = picture(80 + index, 90, index)
        return [pixels, encode(pixels), encode(pixels, "PNG")][index % 3], bytes(range(index)), index


class FailsAtSeven:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {number: (number,) for number in range(20) if number != 7}[index]


def writer(path, fields=FIELDS, **options):
    return DatasetWriter(path, fields, **{"num_workers": 1, "progress": False, **options})


def test_any_number_of_workers_and_either_way_of_reading_give_the_same_bytes(tmp_path):
    writer(tmp_path / "one").from_indexed_dataset(Mixed())
    writer(tmp_path / "four", num_workers=4).from_indexed_dataset(Mixed())
    writer(tmp_path / "chunks", num_workers=2).from_indexed_dataset(Mixed(), chunksize=2)
    writer(tmp_path / "stream", num_workers=4).from_iterable(Mixed()[index] for index in range(24))
    writer(tmp_path / "dicts").from_iterable(dict(reversed([*zip(FIELDS, Mixed()[i], strict=True)])) for i in range(24))
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_spawned_workers_give_the_same_bytes(tmp_path):
    samples = [Mixed()[index] for index in range(6)]
    writer(tmp_path / "here").from_indexed_dataset(samples)
    np.save(tmp_path / "samples.npy", np.array(samples, object))
    script = """
import multiprocessing, numpy, stoker
from stoker.fields import BytesField, ImageField, IntField
multiprocessing.set_start_method("spawn")
samples = numpy.load("samples.npy", allow_pickle=True).tolist()
fields = {"image": ImageField(), "blob": BytesField(), "label": IntField()}
stoker.DatasetWriter("spawned", fields, num_workers=2, progress=False).from_indexed_dataset(samples)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "spawned").read_bytes() == (tmp_path / "here").read_bytes()


@pytest.mark.parametrize("workers", [1, 3])
def test_a_sample_that_raises_is_named_and_leaves_nothing(tmp_path, workers):
    with pytest.raises(StokerError, match="sample 7: KeyError") as caught:
        writer(tmp_path / "a", {"n": IntField()}, num_workers=workers).from_indexed_dataset(FailsAtSeven())
    assert isinstance(caught.value.__cause__, KeyError)
    assert not list(tmp_path.iterdir())
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", [1, 3])
def test_bad_samples_can_be_skipped_and_are_listed(tmp_path, workers):
    skipping = writer(tmp_path / "a", {"n": IntField()}, num_workers=workers, skip_bad=True)
    skipping.from_indexed_dataset(FailsAtSeven(), keys=[f"key {index}" for index in range(20)])
    assert [(error.index, error.key) for error in skipping.skipped] == [(7, "key 7")]
    assert [number for (number,) in Dataset(tmp_path / "a")] == [*range(7), *range(8, 20)]


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ((picture(4, 4), b""), "2 values for the 3 fields.*'label' has none"),
        ((picture(4, 4), b"", 1, 2), "4 values for the 3 fields"),
        ({"image": picture(4, 4), "blob": b"", "lable": 1}, "lable.*label"),
        ((picture(4, 4), np.zeros(3, np.float32), 1), "field 'blob'.*float32"),
        ((picture(4, 4), np.zeros((2, 2), np.uint8), 1), r"field 'blob'.*\(2, 2\)"),
        ((np.zeros((4, 4, 5), np.uint8), b"", 1), r"field 'image'.*\(4, 4, 5\)"),
        ((picture(4, 4), b"", 1.5), r"field 'label'.*1\.5"),
        ((picture(4, 4), b"", 2**63), "field 'label'.*64-bit"),
        ((picture(4, 4), b"", "cat"), "field 'label'.*'cat'"),
    ],
)
def test_a_wrong_value_is_named_by_sample_and_field(tmp_path, sample, words):
    with pytest.raises(StokerError, match=f"sample 1.*{words}"):
        write(tmp_path / "a", FIELDS, [Mixed()[0], sample])


def test_tensors_lists_and_strided_arrays_are_accepted(tmp_path):
    blobs = [torch.tensor([0, 2, 4], dtype=torch.uint8), [0, 2, 4], np.arange(6, dtype=np.uint8)[::2]]
    labels = [torch.tensor(3), np.int8(3), 3.0]
    path = write(tmp_path / "a", {"blob": BytesField(), "label": IntField()}, zip(blobs, labels, strict=True))
    assert [(blob.tolist(), label) for blob, label in Dataset(path)] == [([0, 2, 4], 3)] * 3


def test_one_value_of_100_mb_in_a_single_field(tmp_path):
    value = np.resize(np.arange(251, dtype=np.uint8), 100_000_000)
    path = write(tmp_path / "a", {"blob": BytesField()}, [value], num_workers=2)
    assert np.array_equal(Dataset(path)[0][0], value)
    assert np.array_equal(load(path, [BytesDecoder()], "blob", batch_size=1)[0], value)
    path.unlink()


def test_an_empty_dataset_round_trips(tmp_path):
    dataset = Dataset(write(tmp_path / "a", FIELDS, [], num_workers=2))
    assert (len(dataset), list(dataset.fields)) == (0, list(FIELDS))


def test_long_non_ascii_names_round_trip(tmp_path):
    name = "ラベル_größe_😀" * 4
    writer(tmp_path / name, {name: IntField()}, classes=[name]).from_iterable([5, 6], keys=[name, Path("a", "b")])
    dataset = Dataset(tmp_path / name)
    assert (list(dataset.fields), dataset.classes, list(dataset.keys)) == ([name], [name], [name, "a/b"])
    assert len(name) >= 40


def test_a_key_that_is_not_text_is_refused(tmp_path):
    with pytest.raises(StokerError, match=r"sample 0.*key must be valid text"):
        writer(tmp_path / "a", {"n": IntField()}).from_iterable([5], keys=[17])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_source_may_reuse_its_buffer(tmp_path, workers):
    def refill():
        buffer = np.zeros(4, np.uint8)
        for number in range(50):
            buffer[:] = number
            yield (buffer,)

    path = write(tmp_path / "a", {"blob": BytesField()}, refill(), num_workers=workers)
    assert [blob[0] for (blob,) in Dataset(path)] == list(range(50))


def test_the_bar_is_drawn_before_the_first_sample_arrives(tmp_path, capsys):
    def source():
        yield len(capsys.readouterr().err)

    assert Dataset(write(tmp_path / "a", {"drawn": IntField()}, source(), progress=True))[0][0] > 0


def double(task, progress, room):
    return 2 * task


def test_a_slow_source_yields_results_before_it_has_fed_every_worker():
    drawn = []

    def slow():
        for number in range(64):
            time.sleep(0.12)
            drawn.append(number)
            yield number

    results = ordered_map(double, slow(), 64)
    assert [next(results)[0], next(results)[0]] == [0, 2]
    results.close()
    assert len(drawn) < 64


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers have rooms")
def test_a_room_keeps_its_bytes_while_its_result_waits_for_an_earlier_one():
    others_done = multiprocessing.get_context("fork").Semaphore(0)

    def leave_number(task, progress, room):
        if task == 0:
            for _ in range(5):  # All that may run ahead of it, which is more than a worker has rooms for.
                others_done.acquire()
        if room:
            room[0] = task
        others_done.release()
        return task

    found = [(task, bytes(room[:1])) for task, room in ordered_map(leave_number, range(40), 2)]
    assert [task for task, _ in found] == list(range(40))
    assert all(left in (bytes([task]), b"") for task, left in found)
    assert [task for task, left in found[:6] if not left] == [4, 5]


@pytest.mark.parametrize("workers", [1, 2])
def test_samples_that_outgrow_a_tasks_room_keep_their_order(tmp_path, workers):
    sizes = [9] * 200 + [SLOT_BYTES // 2, 9, SLOT_BYTES // 2, 9, SLOT_BYTES + 1, 9] + [9] * 50
    blobs = [bytes([number]) * size for number, size in enumerate(sizes)]
    writer(tmp_path / "a", {"blob": BytesField()}, num_workers=workers).from_indexed_dataset(blobs)
    assert [blob.tobytes() for (blob,) in Dataset(tmp_path / "a")] == blobs


def test_a_field_that_wraps_malloc_stores_a_jpeg_in_the_same_bytes(tmp_path):
    class Wrapping(ImageField):
        def encode(self, destination, value, malloc):
            super().encode(destination, value, lambda size: malloc(size))

    jpegs = [encode(picture(200, 300))]
    plain, wrapped = (write(tmp_path / kind.__name__, {"image": kind()}, jpegs) for kind in (ImageField, Wrapping))
    assert plain.read_bytes() == wrapped.read_bytes()


def test_many_small_samples_with_many_fields_cross_between_processes(tmp_path):
    fields, samples = {str(number): IntField() for number in range(40)}, [(index,) * 40 for index in range(1500)]
    assert list(Dataset(write(tmp_path / "a", fields, samples, num_workers=2))) == samples


def test_a_writer_shows_its_output_without_credentials_and_its_fields():
    text = repr(writer("s3://me:secret@bucket/a.stoker", {"n": IntField()}, shard_size="1GB"))
    assert text.startswith("<DatasetWriter s3://bucket/a.stoker, in shards of 1.0 GB: n=") and "IntField" in text
