"""Looking up a vector of bytes in a table of 256."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .emit import I8, I32, I64, call_llvm, lane_list, primitive
from .shuffles import joined
from .span import SpanType, element_pointer
from .target import FEATURES, IS_ARM
from .vector import VectorType


def _bytes(value: int, lanes: int) -> Any:
    return ir.Constant(ir.VectorType(I8, lanes), [value] * lanes)


def _part(builder: Any, table: Any, start: int, lanes: int) -> Any:
    pointer = builder.bitcast(builder.gep(table, [I64(start)]), ir.VectorType(I8, lanes).as_pointer())
    return builder.load(pointer, align=1)


def _by_permutes(builder: Any, table: Any, indices: Any) -> Any:
    """With AVX-512 VBMI, one instruction looks up in 128 entries. An index's top bit chooses the half."""
    quarters = [_part(builder, table, start, 64) for start in range(0, 256, 64)]
    low, high = (
        call_llvm(builder, "llvm.x86.avx512.vpermi2var.qi.512", indices.type, [first, indices, second])
        for first, second in (quarters[:2], quarters[2:])
    )
    return builder.select(builder.icmp_signed("<", indices, _bytes(0, 64)), high, low)


def _by_shuffles(builder: Any, table: Any, indices: Any) -> Any:
    """One instruction covers 16 entries, chosen by an index's low four bits, and gives zero if its top bit is set."""
    lanes = indices.type.count
    name = "llvm.x86.avx512.pshuf.b.512" if lanes == 64 else "llvm.x86.avx2.pshuf.b"

    def shuffled(start: int, picks: Any) -> Any:
        entries = _part(builder, table, start, 16)
        repeated = builder.shuffle_vector(entries, entries, lane_list([n % 16 for n in range(lanes)]))
        return call_llvm(builder, name, indices.type, [repeated, picks])

    flipped = builder.xor(indices, _bytes(0x80, lanes))
    found = [builder.or_(shuffled(start, indices), shuffled(start + 128, flipped)) for start in range(0, 128, 16)]
    for bit in (4, 5, 6):  # Each of the other bits halves the candidates.
        is_set = builder.icmp_signed("<", builder.shl(indices, _bytes(7 - bit, lanes)), _bytes(0, lanes))
        found = [builder.select(is_set, high, low) for low, high in zip(found[::2], found[1::2], strict=True)]
    return found[0]


def _by_neon(builder: Any, table: Any, indices: Any) -> Any:
    """`tbl` looks up 16 lanes in 64 entries. `tbx` does too, and keeps the lanes whose index lies outside them."""
    found = []
    for first in range(0, indices.type.count, 16):
        picks = builder.shuffle_vector(indices, indices, lane_list(range(first, first + 16)))
        name, so_far = "tbl4", list[Any]()
        for start in range(0, 256, 64):
            entries = [_part(builder, table, start + offset, 16) for offset in range(0, 64, 16)]
            arguments = [*so_far, *entries, builder.sub(picks, _bytes(start, 16))]
            name, so_far = "tbx4", [call_llvm(builder, f"llvm.aarch64.neon.{name}.v16i8", picks.type, arguments)]
        found += so_far
    whole = joined(builder, found)
    return builder.shuffle_vector(whole, whole, lane_list(range(indices.type.count)))


def _by_loads(builder: Any, table: Any, indices: Any) -> Any:
    found = indices
    for lane in map(I32, range(indices.type.count)):
        entry = builder.load(builder.gep(table, [builder.zext(builder.extract_element(indices, lane), I64)]))
        found = builder.insert_element(found, entry, lane)
    return found


@primitive
def look_up(table: Any, indices: Any) -> Any:
    """`table[index]` for each lane. It is fastest on a whole register: `4 * LANES` bytes."""
    if not (table == SpanType(types.uint8) and isinstance(indices, VectorType) and indices.dtype == types.uint8):
        return None
    if indices.lanes == 64 and "avx512vbmi" in FEATURES:
        method = _by_permutes
    elif {64: "avx512bw", 32: "avx2"}.get(indices.lanes) in FEATURES:
        method = _by_shuffles
    elif IS_ARM and indices.lanes % 16 == 0:
        method = _by_neon
    else:
        method = _by_loads

    def emit(context: Any, builder: Any, entries: Any, lanes: Any) -> Any:
        return method(builder, element_pointer(context, builder, table, entries, I64(0), I64(256)), lanes)

    return indices, emit
