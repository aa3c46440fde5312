"""`Vector`: a fixed number of values of one type, called lanes, on which one instruction works at once.

Python's operators work on vectors, and LLVM turns them into AVX-512, AVX2, NEON or SSE instructions.
A scalar on either side of an operator is broadcast. Comparisons give vectors of booleans.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from .emit import I1, I32, element_type, lane_list, primitive

Vector: TypeAlias = Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}x{lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, types.Float)

    @property
    def is_signed(self) -> bool:
        return bool(getattr(self.dtype, "signed", False))

    @property
    def llvm(self) -> Any:
        if self.is_float:
            return ir.VectorType(ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)
        return ir.VectorType(I1 if self.dtype == types.boolean else ir.IntType(self.dtype.bitwidth), self.lanes)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm)


def broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: VectorType) -> Any:
    """`value` as a vector, if it is a scalar."""
    if isinstance(value_type, VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    first = builder.insert_element(ir.Constant(vector_type.llvm, None), scalar, I32(0))
    return builder.shuffle_vector(first, first, lane_list([0] * vector_type.lanes))


def common_vector(*operands: Any) -> VectorType | None:
    """The operands' vector type, or None unless they are vectors of one type and, perhaps, scalars."""
    vectors = {operand for operand in operands if isinstance(operand, VectorType)}
    others_fit = all(isinstance(operand, VectorType | types.Number | types.Boolean) for operand in operands)
    return vectors.pop() if len(vectors) == 1 and others_fit else None


def compare(builder: Any, vector: VectorType, symbol: str, left: Any, right: Any) -> Any:
    if vector.is_float:
        return builder.fcmp_ordered(symbol, left, right)
    return (builder.icmp_signed if vector.is_signed else builder.icmp_unsigned)(symbol, left, right)


@primitive
def splat(value: Any, dtype: Any, lanes: Any) -> Any:
    """A vector with `value` in every lane."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = VectorType(element_type(dtype), lanes.literal_value)
    return vector, lambda context, builder, scalar, *_: broadcast(context, builder, scalar, value, vector)


@primitive
def ramp(dtype: Any, lanes: Any) -> Any:
    """A vector of 0, 1, 2 and so on."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = VectorType(element_type(dtype), lanes.literal_value)
    return vector, lambda *_: ir.Constant(vector.llvm, list(range(vector.lanes)))


def _define(functions: tuple[Any, ...], emit: Callable[..., Any], gives_mask: bool = False) -> None:
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, operands: Any, _: Any) -> Any:
            vector = common_vector(*operands) if len(operands) == 2 else None
            if vector is None:
                return None
            return (VectorType(types.boolean, vector.lanes) if gives_mask else vector)(*map(types.unliteral, operands))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = common_vector(*signature.args)
        assert vector is not None
        left, right = (broadcast(context, builder, *pair, vector) for pair in zip(values, signature.args, strict=True))
        return emit(builder, vector, left, right)

    for function in functions:
        infer_global(function)(Typing)
        for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(function, *operands)(lower)


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        if vector.is_float:  # "contract" allows fused multiply-add, and no other reordering.
            return getattr(builder, f"f{name}")(left, right, flags=("contract",))
        return getattr(builder, name)(left, right)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, vector, left, right: compare(builder, vector, symbol, left, right)


_define((operator.add, operator.iadd), _arithmetic("add"))
_define((operator.sub, operator.isub), _arithmetic("sub"))
_define((operator.mul, operator.imul), _arithmetic("mul"))
_define((operator.truediv,), _arithmetic("div"))
_define((operator.and_,), lambda builder, _, left, right: builder.and_(left, right))
_define((operator.or_,), lambda builder, _, left, right: builder.or_(left, right))
_define((operator.xor, operator.ixor), lambda builder, _, left, right: builder.xor(left, right))
_define((operator.lshift,), lambda builder, _, left, right: builder.shl(left, right))
_define((operator.rshift,), lambda builder, vector, *pair: (builder.ashr if vector.is_signed else builder.lshr)(*pair))
_define((operator.lt,), _comparison("<"), gives_mask=True)
_define((operator.le,), _comparison("<="), gives_mask=True)
_define((operator.gt,), _comparison(">"), gives_mask=True)
_define((operator.ge,), _comparison(">="), gives_mask=True)
_define((operator.eq,), _comparison("=="), gives_mask=True)
_define((operator.ne,), _comparison("!="), gives_mask=True)
