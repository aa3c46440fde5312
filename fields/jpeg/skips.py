"""Tables that pass over several AC symbols in one look-up. The indexer needs their lengths but not their values."""

from __future__ import annotations

from ...pipeline.kernels import inline, routine
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span

#: Wider tables take longer to build than they save on a photo of 100 kB.
SKIP_BITS = 12
#: The table for `n` bits lies at `2**n`, since each is built from the narrower ones.
SKIPS_LENGTH = 2 << SKIP_BITS

# An entry is a uint16: the bits that its symbols take, and above them the coefficients that they advance by.
# So the entry of several symbols is the sum of theirs.
_LENGTH_BITS = 6
#: Added to the advance of an end of block, which counts as one coefficient. Twelve symbols advance by less.
ENDS_BLOCK = 256
_CODE_TOO_LONG = 2 * ENDS_BLOCK << _LENGTH_BITS
_SIXTEEN_ZEROS = 0xF0


@inline
def look_up(skips: Span, top_bits: int) -> tuple[int, int]:
    """The length and the advance of the symbols whose codes lie within the next `SKIP_BITS` bits."""
    entry = i64(skips[(1 << SKIP_BITS) + top_bits])
    return entry & (1 << _LENGTH_BITS) - 1, entry >> _LENGTH_BITS


@routine
def build_skips(definition: Span, skips: Span) -> None:
    """`definition` starts at the code counts of an AC table that `build_tables` has accepted."""
    for width in range(SKIP_BITS + 1):
        at, count = 1 << width, 0
        for length in range(1, width + 1):
            for _ in range(definition[length - 1]):
                stop = at + (1 << width - length)
                _fill_code(skips[at:stop], i64(definition[16 + count]), length, width, skips)
                at, count = stop, count + 1
        for position in range(at, 2 << width):
            skips[position] = _CODE_TOO_LONG if width == SKIP_BITS else 0


@inline
def _fill_code(entries: Span, symbol: int, length: int, width: int, skips: Span) -> None:
    size = symbol & 15
    ends_block = size == 0 and symbol != _SIXTEEN_ZEROS
    entry = length + size | (1 + (ENDS_BLOCK if ends_block else symbol >> 4)) << _LENGTH_BITS
    rest = 1 << (0 if ends_block else max(width - length - size, 0))  # The table for the bits that are left.
    for position in range(len(entries)):
        entries[position] = entry + skips[rest + (position & rest - 1)]
