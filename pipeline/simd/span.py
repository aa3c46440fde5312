"""`Span`: an address and a length, for kernels.

Unlike a numba array it has no reference count, no negative indices and no clamping of slices, so an
access is one instruction. Narrow integers are read as int64, because numba's arithmetic on a mix of
signed and unsigned integers gives surprising types.
A span does not keep its memory alive, and checks its bounds only under `CHECK_BOUNDS`.
"""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from .emit import I8, I64, as_index, element_type, primitive
from .target import CHECK_BOUNDS

Span: TypeAlias = Any


class SpanType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Span({dtype})")

    @property
    def read_type(self) -> Any:
        is_narrow = isinstance(self.dtype, types.Integer) and self.dtype.bitwidth < 64
        return types.int64 if is_narrow else self.dtype


@register_model(SpanType)
class _SpanModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, span_type: SpanType) -> None:
        super().__init__(manager, span_type, [("data", types.CPointer(types.uint8)), ("length", types.int64)])


def _item_size(context: Any, dtype: Any) -> Any:
    is_number = isinstance(dtype, types.Number)  # Asking LLVM is slow.
    return I64(dtype.bitwidth // 8 if is_number else context.get_abi_sizeof(context.get_data_type(dtype)))


def _make(context: Any, builder: Any, dtype: Any, data: Any, length: Any) -> Any:
    made = cgutils.create_struct_proxy(SpanType(dtype))(context, builder)
    made.data, made.length = builder.bitcast(data, I8.as_pointer()), length
    return made._getvalue()


def element_pointer(context: Any, builder: Any, span_type: Any, span: Any, start: Any, count: Any) -> Any:
    """A pointer to `count` elements from `start`. Every access goes through here."""
    data, length = cgutils.unpack_tuple(builder, span, 2)
    if CHECK_BOUNDS:
        starts_outside = builder.icmp_unsigned(">", start, length)
        ends_outside = builder.icmp_unsigned(">", count, builder.sub(length, start))
        with cgutils.if_unlikely(builder, builder.or_(starts_outside, ends_outside)):
            context.call_conv.return_user_exc(builder, IndexError, ("access outside a span",))
    return builder.gep(builder.bitcast(data, context.get_data_type(span_type.dtype).as_pointer()), [start])


@primitive
def span_of(array: Any) -> Any:
    """All the elements of a contiguous array, flat."""
    if not (isinstance(array, types.Array) and array.layout == "C"):
        return None

    def emit(context: Any, builder: Any, value: Any) -> Any:
        parts = context.make_array(array)(context, builder, value)
        return _make(context, builder, array.dtype, parts.data, parts.nitems)

    return SpanType(array.dtype), emit


@primitive
def span_at(address: Any, length: Any, dtype: Any) -> Any:
    """`length` elements at an address. Nothing checks that the memory is there."""

    def emit(context: Any, builder: Any, where: Any, count: Any, _: Any) -> Any:
        data = builder.inttoptr(as_index(context, builder, where, address), I8.as_pointer())
        return _make(context, builder, element_type(dtype), data, as_index(context, builder, count, length))

    return SpanType(element_type(dtype)), emit


@primitive
def stack_span(nbytes: Any) -> Any:
    """A constant number of zeroed bytes that last until the calling function returns."""
    if not isinstance(nbytes, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, length: Any) -> Any:
        data = cgutils.alloca_once(builder, I64, size=-(-nbytes.literal_value // 8))
        cgutils.memset(builder, data, length, 0)
        return _make(context, builder, types.uint8, data, length)

    return SpanType(types.uint8), emit


@primitive
def cast(span: Any, dtype: Any) -> Any:
    """The same bytes as elements of another type."""

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        data, length = cgutils.unpack_tuple(builder, value, 2)
        size = builder.mul(length, _item_size(context, span.dtype))
        count = builder.udiv(size, _item_size(context, element_type(dtype)))
        return _make(context, builder, element_type(dtype), data, count)

    return SpanType(element_type(dtype)), emit


@primitive
def address_of(span: Any) -> Any:
    if not isinstance(span, SpanType):
        return None
    return types.int64, lambda context, builder, value: builder.ptrtoint(builder.extract_value(value, 0), I64)


@primitive
def copy(source: Any, destination: Any) -> Any:
    """Copy all of `source` to the start of `destination`. They may overlap."""
    if source != destination:
        return None

    def emit(context: Any, builder: Any, from_span: Any, to_span: Any) -> None:
        data, length = cgutils.unpack_tuple(builder, from_span, 2)
        target = element_pointer(context, builder, destination, to_span, I64(0), length)
        cgutils.raw_memmove(
            builder, builder.bitcast(target, data.type), data, length, _item_size(context, source.dtype)
        )

    return types.none, emit


@primitive
def clear(span: Any) -> Any:
    """Set all its bytes to zero."""

    def emit(context: Any, builder: Any, value: Any) -> None:
        data, length = cgutils.unpack_tuple(builder, value, 2)
        cgutils.memset(builder, data, builder.mul(length, _item_size(context, span.dtype)), 0)

    return types.none, emit


@infer_global(len)
class _Length(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: Any, _: Any) -> Any:
        return types.int64(*arguments) if isinstance(arguments[0], SpanType) else None


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: Any, _: Any) -> Any:
        span, index = arguments
        if isinstance(span, SpanType) and isinstance(index, types.Integer):
            return span.read_type(span, types.int64)
        return span(span, index) if isinstance(span, SpanType) and index == types.slice2_type else None


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: Any, _: Any) -> Any:
        span, index, value = arguments
        fits = isinstance(span, SpanType) and isinstance(index, types.Integer)
        return types.none(span, types.int64, types.unliteral(value)) if fits else None


@lower_builtin(len, SpanType)  # type: ignore[untyped-decorator]
def _length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)


@lower_builtin(operator.getitem, SpanType, types.Integer)  # type: ignore[untyped-decorator]
def _get_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span = signature.args[0]
    pointer = element_pointer(context, builder, span, arguments[0], arguments[1], I64(1))
    return context.cast(builder, context.unpack_value(builder, span.dtype, pointer, 1), span.dtype, span.read_type)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)  # type: ignore[untyped-decorator]
def _set_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span, _, value_type = signature.args
    pointer = element_pointer(context, builder, span, arguments[0], arguments[1], I64(1))
    context.pack_value(builder, span.dtype, context.cast(builder, arguments[2], value_type, span.dtype), pointer, 1)
    return context.get_dummy_value()


@lower_builtin(operator.getitem, SpanType, types.SliceType)  # type: ignore[untyped-decorator]
def _get_slice(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span, slice_type = signature.args
    bounds = context.make_helper(builder, slice_type, arguments[1])
    is_open = builder.icmp_signed("==", bounds.stop, I64(2**63 - 1))  # How numba writes a missing stop.
    count = builder.sub(builder.select(is_open, builder.extract_value(arguments[0], 1), bounds.stop), bounds.start)
    pointer = element_pointer(context, builder, span, arguments[0], bounds.start, count)
    return _make(context, builder, span.dtype, pointer, count)
