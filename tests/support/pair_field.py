"""A field written as a user would write it: two bytes behind a bare pointer, read through its decoder."""

from dataclasses import replace

import numpy as np

from stoker.fields import Field
from stoker.pipeline import AllocationQuery, Operation


class PairDecoder(Operation):
    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, shape=(2,)), AllocationQuery((2,), np.uint8)

    def generate_code(self):
        read = self.memory_read

        def decode(indices, dst, metadata, storage_state):
            for row, index in enumerate(indices):
                dst[row] = read(metadata[index], storage_state)
            return dst

        return decode


class PairField(Field):
    metadata_type = np.dtype("<u8")

    @classmethod
    def from_binary(cls, binary):
        return cls()

    def to_binary(self):
        return b""

    def encode(self, destination, value, malloc):
        destination[0], buffer = malloc(2)
        buffer[:] = value

    def get_decoder_class(self):
        return PairDecoder
