"""Running an image decoder's kernel on one value, without a file and so without its checksums."""

import struct

import numpy as np

from stoker import CorruptDatasetError
from stoker.dataset_format.layout import POINTER_OFFSET_BITS, POINTER_TAG
from stoker.fields.image.record import IMAGE_RECORD
from stoker.loader.engine.batch_stage import context_for
from stoker.pipeline.memory import STATE_COLUMNS


def decode_value(step, dst, value, members, rng):
    """`members` are those of the image's record, from its height on. The result is "decoded" or "refused"."""
    sample = np.frombuffer(struct.pack("<Q8x", len(value)) + value + bytes(-len(value) % 16), np.uint8)
    state = np.zeros((1, STATE_COLUMNS), np.int64)
    state[0, :2] = sample.ctypes.data, len(sample)
    records = np.array([(POINTER_TAG << POINTER_OFFSET_BITS, 0, *members)], IMAGE_RECORD)
    context = context_for(step, np.array([rng.getrandbits(64)], np.uint64))
    try:
        step.function(np.zeros(1, np.int64), dst, records, state, context)
    except CorruptDatasetError:
        return "refused"
    return "decoded"
