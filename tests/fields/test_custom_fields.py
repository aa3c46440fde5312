"""Users' own fields and decoders."""

from dataclasses import replace

import numpy as np
import pytest
from support import write

from stoker import Dataset, Loader, PipelineError, StokerError
from stoker.fields import Field
from stoker.pipeline import AllocationQuery, Compiler, Operation, memcpy

WORDS = [("stoker" * (n % 4), str(n)) for n in range(50)]


class PairDecoder(Operation):
    def declare_state_and_memory(self, previous_state):
        shape = (2, int(self.metadata["longest"].max()) + self.field.margin)
        return replace(previous_state, shape=shape, dtype=np.uint8), AllocationQuery(shape, np.uint8)

    def generate_code(self):
        memory_read, samples = self.memory_read, Compiler.get_iterator()

        def decode(batch_indices, dst, metadata, storage_state):
            for i in samples(len(batch_indices)):
                for part in range(2):
                    memcpy(memory_read(metadata[batch_indices[i]]["parts"][part], storage_state), dst[i, part])
            return dst

        return decode


class PairField(Field):
    """Two strings, so that one record holds several pointers."""

    def __init__(self, margin):
        self.margin = margin

    @property
    def metadata_type(self):
        return np.dtype([("parts", "<u8", 2), ("longest", "<u4")])

    @staticmethod
    def from_binary(binary):
        return PairField(int(binary[0]))

    def to_binary(self):
        return bytes([self.margin])

    def encode(self, destination, value, malloc):
        for part, word in enumerate(value):
            destination["parts"][0, part], buffer = malloc(len(word))
            buffer[:] = list(word.encode())
        destination["longest"] = max(map(len, value))

    def get_decoder_class(self):
        return PairDecoder


def words_in(rows):
    return tuple(bytes(row).rstrip(b"\0").decode() for row in np.asarray(rows))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.stoker"
    return write(path, {"pair": PairField(3)}, [(pair,) for pair in WORDS], num_workers=2)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("per_sample", [True, False])
def test_a_custom_field_round_trips(pairs, per_sample, compiled, monkeypatch):
    monkeypatch.setattr(Compiler, "is_enabled", compiled)
    monkeypatch.setattr(PairDecoder, "per_sample", per_sample)
    indices = [*range(50), 7, 7]
    loader = Loader(pairs, 8, order="random", indices=indices, custom_fields={"pair": PairField}, with_indices=True)
    found = [
        (int(index), rows) for batch, batch_indices in loader for rows, index in zip(batch, batch_indices, strict=True)
    ]
    assert sorted(index for index, _ in found) == sorted(indices)
    assert all(words_in(rows) == WORDS[index] and rows.shape == (2, 21) for index, rows in found)


def test_dataset_runs_the_decoder_of_a_field_without_decode(pairs):
    assert words_in(Dataset(pairs, custom_fields={"pair": PairField})[7][0]) == WORDS[7]


def test_a_custom_field_must_be_named_unless_it_is_dropped(pairs):
    with pytest.raises(StokerError, match=r"'pair' has the custom type 'PairField'.*custom_fields"):
        Loader(pairs)
    assert len(list(Loader(pairs, 25, pipelines={"pair": None}, with_indices=True))) == 2


def test_a_made_up_pointer_is_an_error(pairs):
    class Stray(PairDecoder):
        def generate_code(self):
            memory_read = self.memory_read

            def decode(batch_indices, dst, metadata, storage_state):
                memory_read(metadata[batch_indices[0]]["parts"][0] + np.uint64(1 << 20), storage_state)
                return dst

            return decode

    with pytest.raises(StokerError, match="pointer leads outside"):
        next(iter(Loader(pairs, pipelines={"pair": [Stray()]}, custom_fields={"pair": PairField})))


def test_a_decoder_cannot_write_to_the_file(pairs):
    class Vandal(PairDecoder):
        def generate_code(self):
            memory_read = self.memory_read

            def decode(batch_indices, dst, metadata, storage_state):
                memory_read(metadata[batch_indices[0]]["parts"][1], storage_state)[0] = 1
                return dst

            return decode

    with pytest.raises(PipelineError, match="Vandal"):
        Loader(pairs, pipelines={"pair": [Vandal()]}, custom_fields={"pair": PairField})
