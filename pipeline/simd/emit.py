"""Helpers for writing intrinsics: functions whose body is LLVM IR that is inserted where they are called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I1, I8, I32, I64 = ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64)


def primitive(define: Callable[..., Any]) -> Any:
    """Make an intrinsic from `define(*argument_types)`.

    `define` returns the result's type and `emit(context, builder, *arguments)`, or None if the types
    do not fit. Integer arguments keep a literal type where they are constants.
    """

    def type_call(_: Any, *argument_types: Any) -> Any:
        definition = define(*argument_types)
        if definition is None:
            return None
        result_type, emit = definition

        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(context, builder, *arguments)
            return context.get_dummy_value() if result_type == types.none else result

        return result_type(*argument_types), generate

    own = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    type_call.__signature__ = inspect.Signature([own, *inspect.signature(define).parameters.values()])  # type: ignore[attr-defined]
    type_call.__name__, type_call.__doc__ = define.__name__, define.__doc__
    return intrinsic(prefer_literal=True)(type_call)


def as_index(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    return context.cast(builder, value, value_type, types.int64)


def element_type(spec: Any) -> Any:
    """The numba type that an argument such as `np.uint8`, or a structured dtype, names."""
    return spec.dtype


def call_llvm(builder: Any, name: str, result_type: Any, arguments: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def lane_list(lanes: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
