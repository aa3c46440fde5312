import zlib

import numba
import numpy as np

from stoker.pipeline.jit.checksum import crc32
from stoker.pipeline.simd.span import span_of


def test_the_compiled_crc_is_zlibs():
    compiled = numba.njit(lambda data, initial: crc32(span_of(data), initial))
    data = np.random.default_rng(0).integers(0, 256, 5000, np.uint8)
    for length in [*range(300), 4096, 4990]:
        for start, initial in ((0, 0), (3, 0xDEADBEEF)):
            piece = data[start : start + length]
            assert compiled(piece, initial) == zlib.crc32(piece, initial)
