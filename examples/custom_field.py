"""A field of your own: sparse vectors, stored as (position, value) pairs and decoded to dense rows."""

import struct
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from stoker import DatasetWriter, Loader
from stoker.fields import Field
from stoker.pipeline import AllocationQuery, Operation, State


class SparseDecoder(Operation):
    per_sample = True

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, AllocationQuery]:
        shape = (self.field.length,)
        return replace(previous_state, shape=shape, dtype=np.float32), AllocationQuery(shape, np.float32)

    def generate_code(self) -> Callable:
        memory_read = self.memory_read

        def decode(indices: np.ndarray, dst: np.ndarray, metadata: np.ndarray, storage_state: object) -> np.ndarray:
            for sample, index in enumerate(indices):
                positions = memory_read(metadata[index]["positions"], storage_state).view(np.int32)
                values = memory_read(metadata[index]["values"], storage_state).view(np.float32)
                for n in range(len(positions)):
                    dst[sample, positions[n]] = values[n]  # The rest stays zero, as it arrived.
            return dst

        return decode


class SparseField(Field):
    def __init__(self, length: int) -> None:
        self.length = length

    @property
    def metadata_type(self) -> np.dtype:
        return np.dtype([("positions", "<u8"), ("values", "<u8")])

    def to_binary(self) -> bytes:
        return struct.pack("<q", self.length)

    @staticmethod
    def from_binary(binary: np.ndarray) -> Field:
        return SparseField(*struct.unpack_from("<q", binary))

    def encode(self, destination: np.ndarray, value: np.ndarray, malloc: Callable) -> None:
        positions = np.flatnonzero(value)
        for member, array in (("positions", positions.astype("<i4")), ("values", value[positions].astype("<f4"))):
            destination[member], buffer = malloc(array.nbytes)
            buffer[:] = array.view(np.uint8)

    def get_decoder_class(self) -> type[Operation]:
        return SparseDecoder


def main() -> None:
    rng = np.random.default_rng(0)
    vectors = rng.random((100, 5000), np.float32) * (rng.random((100, 5000)) < 0.01)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sparse.stoker"
        DatasetWriter(path, {"vector": SparseField(5000)}).from_indexed_dataset(vectors)
        loaded = np.concatenate([batch.numpy() for (batch,) in Loader(path, custom_fields={"vector": SparseField})])
        print(f"{path.stat().st_size / vectors.nbytes:.0%} of the dense size; equal: {(loaded == vectors).all()}")


if __name__ == "__main__":
    main()
