"""Making numba's arrays and records from addresses, without copying or owning the memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils

from .emit import I64, primitive
from .span import SpanType, element_pointer

_WORDS = SpanType(types.int64)


def _make_array(context: Any, builder: Any, array_type: Any, address: Any, shape: Any, strides: Any) -> Any:
    item_type = context.get_data_type(array_type.dtype)
    item_size = I64(context.get_abi_sizeof(item_type))
    if strides is None:
        strides = [item_size]
        for extent in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], extent))
    array = context.make_array(array_type)(context, builder)
    data = builder.inttoptr(address, item_type.as_pointer())
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None)
    return array._getvalue()


@primitive
def readonly_array(span: Any) -> Any:
    result = types.Array(span.dtype, 1, "C", readonly=True)

    def emit(context: Any, builder: Any, value: Any) -> Any:
        data, length = cgutils.unpack_tuple(builder, value, 2)
        return _make_array(context, builder, result, builder.ptrtoint(data, I64), [length], None)

    return result, emit


@primitive
def is_borrowed(array: Any) -> Any:
    """Whether the array views memory that numba did not allocate, and so will not free."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return cgutils.is_null(builder, context.make_array(array)(context, builder, value).meminfo)

    return types.boolean, emit


def make_unpacker(value_type: Any) -> Any:
    """An intrinsic `unpack(words, registers)` that builds a value of nested tuples, arrays and records.

    Each array or record takes a register's number and an offset from `words`; their sum with that
    register is its address. An array then takes its shape and, unless it is contiguous, its strides.
    """

    def build(context: Any, builder: Any, part: Any, words: Iterator[Any], registers: Any) -> Any:
        if part == types.none:
            return context.get_dummy_value()
        if isinstance(part, types.BaseTuple):
            return context.make_tuple(builder, part, [build(context, builder, item, words, registers) for item in part])
        base = builder.load(element_pointer(context, builder, _WORDS, registers, next(words), I64(1)))
        address = builder.add(base, next(words))
        if isinstance(part, types.Record):
            return builder.inttoptr(address, context.get_value_type(part))
        shape = [next(words) for _ in range(part.ndim)]
        strides = None if part.layout == "C" else [next(words) for _ in range(part.ndim)]
        return _make_array(context, builder, part, address, shape, strides)

    def emit(context: Any, builder: Any, words: Any, registers: Any) -> Any:
        def read() -> Iterator[Any]:
            position = 0
            while True:
                yield builder.load(element_pointer(context, builder, _WORDS, words, I64(position), I64(1)))
                position += 1

        return build(context, builder, value_type, read(), registers)

    @primitive
    def unpack(words: Any, registers: Any) -> Any:
        return value_type, emit

    return unpack
