import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write

from stoker import CorruptDatasetError, Dataset, Loader, PipelineError, PipelineSpec, UsageError
from stoker.fields import IntField, NDArrayField, TextField
from stoker.fields.decoders import (
    LengthDecoder,
    NDArrayDecoder,
    OffsetsDecoder,
    PackedDecoder,
    PaddedDecoder,
    RandomWindowDecoder,
)
from stoker.loader.engine.buffers import BufferPool
from stoker.pipeline import AllocationQuery, Operation
from stoker.transforms import Convert, RandomHorizontalFlip, ToTensor

LENGTHS = [3, 0, 7, 1, 0, 0, 0, 0, 12, 5, 2]
SEQUENCES = [np.arange(2 * n, dtype=np.int32).reshape(n, 2) + 100 * i + 1 for i, n in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    fields = {"label": IntField(), "x": NDArrayField(np.int32, (None, 2))}
    return write(tmp_path_factory.mktemp("ragged") / "a.stoker", fields, enumerate(SEQUENCES))


def batches(path, operations, extra=None, batch_size=4, **options):
    pipelines = {"x": operations, **({} if extra is None else {"extra": PipelineSpec("x", extra)})}
    return list(Loader(path, batch_size, pipelines=pipelines, **{"seed": 0, **options}))


def padded(sequences, width, value=0, side="right"):
    gaps = [(0, width - len(s)) if side == "right" else (width - len(s), 0) for s in sequences]
    return np.stack([np.pad(s, (gap, (0, 0)), constant_values=value) for s, gap in zip(sequences, gaps, strict=True)])


def test_an_unlisted_field_is_padded_to_each_batchs_longest(path):
    delivered = list(Loader(path, 4))
    assert [tuple(x.shape) for _, x in delivered] == [(4, 7, 2), (4, 0, 2), (3, 12, 2)]
    for labels, x in delivered:
        assert torch.equal(x, torch.from_numpy(padded([SEQUENCES[i] for i in labels], x.shape[1])))


@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_takes_a_value_a_side_a_multiple_and_a_limit(path, side):
    decoder = PaddedDecoder(-100, max_length=6, multiple_of=4, side=side)
    for labels, x, lengths in batches(path, [decoder], LengthDecoder(6), order="random"):
        sequences = [SEQUENCES[i][:6] for i in labels]
        assert lengths.tolist() == [len(sequence) for sequence in sequences]
        assert np.array_equal(x, padded(sequences, -(-max(lengths) // 4) * 4, -100, side))


@pytest.mark.parametrize("limit", [None, 4])
def test_packed_batches_are_cut_apart_by_their_offsets(path, limit):
    for labels, x, offsets in batches(path, [PackedDecoder(limit), ToTensor()], OffsetsDecoder(limit)):
        assert (offsets[0], offsets[-1], len(offsets)) == (0, len(x), len(labels) + 1)
        for row, label in enumerate(labels):
            assert np.array_equal(x[offsets[row] : offsets[row + 1]], SEQUENCES[label][:limit])


def test_one_long_sample_enlarges_only_its_own_batch(tmp_path, monkeypatch):
    buffer_sizes, take = [], BufferPool.take
    monkeypatch.setattr(BufferPool, "take", lambda pool, *rest: buffer_sizes.append(pool.nbytes) or take(pool, *rest))
    sequences = [np.full(3_000_000 if i == 5 else 4, i, np.uint8) for i in range(32)]
    path = write(tmp_path / "a.stoker", {"x": NDArrayField(np.uint8, (None,))}, sequences)
    loader = Loader(path, 4, pipelines={"x": [PaddedDecoder(255)]})
    for _ in range(2):
        for number, (x,) in enumerate(loader):
            assert x.shape == (4, 3_000_000 if number == 1 else 4)
            assert x[:, 3].tolist() == list(range(4 * number, 4 * number + 4))
            if number == 1:
                assert (x[1] == 5).all() and (x[[0, 2, 3], 4:] == 255).all()
    assert sorted(buffer_sizes) == [4096] * 14 + [1 << 24] * 2


def test_a_window_is_a_run_of_steps_and_short_sequences_are_padded(path):
    for labels, x in batches(path, [RandomWindowDecoder(4, -1)]):
        for label, window in zip(labels, x, strict=True):
            sequence = SEQUENCES[label]
            start = (window[0, 0] - sequence[0, 0]) // 2 if len(sequence) else 0
            assert 0 <= start <= max(len(sequence) - 4, 0)
            assert np.array_equal(window, padded([sequence[start : start + 4]], 4, -1)[0])


def test_every_start_of_a_window_is_equally_likely(path):
    ((_, x),) = batches(path, [RandomWindowDecoder(4)], batch_size=4000, indices=[2] * 4000)
    counts = np.bincount((x[:, 0, 0] - 201) // 2)
    assert len(counts) == 4
    assert np.abs(counts - 1000).max() < 110  # Four standard deviations.


def test_windows_depend_on_the_seed_and_not_on_threads_or_batch_size(path):
    def windows(**options):
        return np.concatenate([x for _, x in batches(path, [RandomWindowDecoder(2)], indices=[8] * 30, **options)])

    assert np.array_equal(windows(num_workers=1), windows(num_workers=3, batch_size=7))
    assert not np.array_equal(windows(), windows(seed=1))


@pytest.mark.parametrize("independent", [False, True])
def test_windows_of_two_outputs_stay_aligned_unless_one_is_independent(path, independent):
    second = RandomWindowDecoder(2, independent=independent)
    ((_, a, b),) = batches(path, [RandomWindowDecoder(2)], second, batch_size=40, indices=[8] * 40)
    assert np.array_equal(a, b) != independent


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_padded_with_the_number_and_not_its_bits(tmp_path, dtype):
    path = write(tmp_path / "a.stoker", {"x": NDArrayField(dtype, (None,))}, [([1.5, 2],), ([],)])
    for decoder in (PaddedDecoder(-1), RandomWindowDecoder(2, -1)):
        ((x,),) = batches(path, [decoder, ToTensor()])
        assert (x.dtype, x.tolist()) == (dtype, [[1.5, 2], [-1, -1]])


def test_text_is_a_list_of_strings_or_padded_bytes(tmp_path):
    texts = ["naïve ✓", "", "a\0b"]
    path = write(tmp_path / "a.stoker", {"x": TextField()}, texts)
    assert list(Loader(path, 2)) == [(texts[:2],), (texts[2:],)]
    assert [sample[0] for sample in Dataset(path)] == texts
    ((rows, lengths),) = batches(path, [PaddedDecoder(), Convert(np.float32)], LengthDecoder())
    assert [bytes(row[:n].astype(np.uint8)).decode() for row, n in zip(rows, lengths, strict=True)] == texts


class Tokenize(Operation):
    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, shape=(2,), dtype=np.dtype(np.int64)), AllocationQuery((2,), np.int64)

    def generate_code(self):
        def tokenize(texts, dst):
            for row, text in zip(dst, texts, strict=True):
                row[: len(text.split())] = [len(word) for word in text.split()]
            return dst

        return tokenize


def test_a_python_operation_can_tokenise_the_strings(tmp_path):
    path = write(tmp_path / "a.stoker", {"x": TextField()}, ["ab c", "", "def"])
    ((tokens,),) = batches(path, [Tokenize(), Doubled()])
    assert tokens.tolist() == [[4, 2], [0, 0], [6, 0]]


class Doubled(Operation):
    per_sample = True

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, dtype=np.dtype(np.int64)), AllocationQuery(previous_state.shape, np.int64)

    def generate_code(self):
        def double(batch, dst):
            values, doubled = batch.reshape(-1), dst.reshape(-1)
            for i in range(len(values)):
                doubled[i] = 2 * values[i]
            return dst

        return double


@pytest.mark.parametrize("decoder", [PaddedDecoder(), PackedDecoder()])
def test_a_users_compiled_operation_gets_a_dst_of_the_batchs_shape(path, decoder):
    for (_, plain), (_, doubled) in zip(batches(path, [decoder]), batches(path, [decoder, Doubled()]), strict=True):
        assert doubled.dtype == np.int64
        assert np.array_equal(doubled, 2 * plain)


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        ([NDArrayDecoder()], "Use PaddedDecoder, PackedDecoder or RandomWindowDecoder"),
        ([PaddedDecoder(0.5)], "pad_value must be one number that fits int32, not 0.5"),
        ([RandomWindowDecoder(2, [1, 2])], "pad_value must be one number"),
        ([PaddedDecoder(), RandomHorizontalFlip()], "RandomHorizontalFlip"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused_at_construction(path, operations, message):
    with pytest.raises(PipelineError, match=message):
        Loader(path, pipelines={"x": operations})


@pytest.mark.parametrize(
    "make",
    [lambda: PaddedDecoder(side="up"), lambda: PaddedDecoder(multiple_of=0), lambda: RandomWindowDecoder(0)],
)
def test_arguments_out_of_range_are_refused(make):
    with pytest.raises(UsageError, match="must be"):
        make()


@pytest.mark.parametrize("decoder", [PaddedDecoder(), PackedDecoder(), RandomWindowDecoder(2), LengthDecoder()])
@pytest.mark.parametrize("length", [3, 2**62 + 2])
def test_a_false_length_is_damage_even_if_the_checksums_agree(tmp_path, decoder, length):
    class Lying(NDArrayField):
        def encode(self, destination, value, malloc):
            destination[0] = malloc(8)[0], value

    path = write(tmp_path / "a.stoker", {"x": Lying(np.int32, (None,))}, [2, 2, 2, length])
    with pytest.raises(CorruptDatasetError, match="sample 3, field 'x': the value's size"):
        batches(path, [decoder], batch_size=2)


def test_text_that_is_not_utf8_is_damage(tmp_path):
    class Raw(TextField):
        def encode(self, destination, value, malloc):
            super(TextField, self).encode(destination, value, malloc)

    path = write(tmp_path / "a.stoker", {"x": Raw()}, [b"a", b"b", b"c", b"\xff"])
    for read in (lambda: list(Loader(path, 2)), lambda: Dataset(path)[3]):
        with pytest.raises(CorruptDatasetError, match="sample 3, field 'x': the value is not UTF-8"):
            read()


def test_the_token_example_learns(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tokens.py"))
    losses = example["main"](tmp_path / "tokens.stoker")
    assert losses[-1] < losses[0] / 2
