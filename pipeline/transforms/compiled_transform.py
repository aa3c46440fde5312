"""`compiled_transform`: a decorator that turns a function of one sample into a compiled operation."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, overload

import numpy as np

from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array
from ..compiler import Compiler
from ..interop.dtypes import dtype_name, torch_dtype
from ..operation import Operation
from ..state import Allocation, AllocationQuery, State, checked_layout
from .base import leaving_no_draws, require_cpu, require_fixed_shape, trial_batch


class CompiledTransform(Operation):
    """The operation that `compiled_transform` makes.

    Calling it with arguments gives a copy that passes them to the function.
    """

    per_sample = True
    fills_dst = True
    takes_any_size = True
    layout: str | None = None
    _makes_trial = True
    _python_advice = (
        "To run it as Python, wrap the plain function in PythonTransform, or call Compiler.set_enabled(False) "
        "to debug every operation that way"
    )

    def __init__(self, function: Callable[..., Any], keeps_geometry: bool, *args: Any, **kwargs: Any) -> None:
        self._function, self.keeps_geometry, self._given = function, keeps_geometry, (args, kwargs)
        self._trials: dict[str, Array | None] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Self:
        configured = type(self)(self._function, self.keeps_geometry, *args, **kwargs)
        configured.layout = self.layout
        configured._arguments()
        return configured

    def __repr__(self) -> str:
        given = [*map(repr, self._given[0]), *(f"{name}={value!r}" for name, value in self._given[1].items())]
        return f"{type(self).__name__}({', '.join(given)})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle finds a function by its name, but a decorated function's name refers to the operation instead."""
        named = getattr(sys.modules.get(self._function.__module__), self._function.__qualname__, None)
        if named is self:
            return str(self._function.__qualname__)
        is_decorated = isinstance(named, CompiledTransform) and named._function is self._function
        return _restore, (named if is_decorated else self._function, self.keeps_geometry, self.layout, *self._given)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        require_fixed_shape(previous_state)
        if str(previous_state) not in self._trials:
            with leaving_no_draws(), np.errstate(all="ignore"):
                result = self._function(trial_batch(previous_state, 1)[0], *self._arguments())
            self._trials[str(previous_state)] = None if result is None else np.asarray(result)
        result = self._trials[str(previous_state)]
        self._in_place = result is None
        if result is not None and result.dtype.kind not in "biufc":
            raise PipelineError(f"it must return an array, a number or None, not {result!r:.80}")
        dtype = previous_state.dtype if result is None else result.dtype
        if {dtype_name(previous_state.dtype), dtype_name(dtype)} & {"float16", "bfloat16"}:
            raise PipelineError("numba has no 16-bit floats on the CPU. Work in float32, and Convert afterwards")
        state = replace(previous_state, jit_mode=True, layout=self.layout or previous_state.layout)
        if result is None:
            return state, None
        dtype = torch_dtype(dtype) if previous_state.is_tensor else dtype
        return replace(state, shape=result.shape, dtype=dtype), AllocationQuery(result.shape, result.dtype)

    def generate_code(self) -> Callable[..., Any]:
        function, arguments = Compiler.compile(self._function), self._arguments()

        def change_samples(batch: Array, dst: None) -> Array:
            for sample in range(len(batch)):
                function(batch[sample], *arguments)
            return batch

        def map_samples(batch: Array, dst: Array) -> Array:
            for sample in range(len(batch)):
                result = function(batch[sample], *arguments)
                if np.shape(result) != dst.shape[1:]:  # Assigning would silently broadcast a smaller result.
                    raise PipelineError("it must return the same shape for every sample")
                dst[sample] = result
            return dst

        return change_samples if self._in_place else map_samples

    def _arguments(self) -> tuple[Any, ...]:
        try:
            bound = inspect.signature(self._function).bind(None, *self._given[0], **self._given[1])
        except TypeError as error:
            raise UsageError(f"{type(self).__name__}(...) takes the arguments after the sample: {error}") from None
        bound.apply_defaults()
        if bound.kwargs:
            raise UsageError(f"numba cannot pass the keyword-only arguments {list(bound.kwargs)}. Make them plain")
        return tuple(tuple(value) if isinstance(value, list) else value for value in bound.args[1:])


@overload
def compiled_transform(function: Callable[..., Any], /) -> CompiledTransform: ...
@overload
def compiled_transform(
    *, keeps_geometry: bool = False, layout: str | None = None
) -> Callable[[Callable[..., Any]], CompiledTransform]: ...
def compiled_transform(
    function: Callable[..., Any] | None = None, /, *, keeps_geometry: bool = False, layout: str | None = None
) -> Any:
    """Turns a function of one sample, which numba can compile, into an operation.

    The function returns an array or a number, or changes its sample in place and returns None. It is
    first run as Python on a made-up sample, and the shape and dtype that NumPy gives it then are kept.
    Its draws from `np.random` and `random` follow the loader's seed. To pass it further arguments,
    call the operation with them.

    Args:
        function: The function.
        keeps_geometry: Whether every pixel stays in its place, so that masks and boxes can follow the image.
        layout: The order of the axes of the images that it returns, "hwc" or "chw", if their shape does not show it.
    """
    if function is None:
        return functools.partial(compiled_transform, keeps_geometry=keeps_geometry, layout=layout)
    plain = getattr(function, "py_func", function)
    if not inspect.isfunction(plain):
        raise UsageError(f"compiled_transform takes a plain function, not {function!r}. Use PythonTransform for it")
    # The class is named after the function, since errors, `explain` and the random stream all use the class's name.
    kind = type(plain.__name__, (CompiledTransform,), {"__doc__": plain.__doc__, "__module__": plain.__module__})
    operation = kind(plain, keeps_geometry)
    operation.layout = checked_layout(layout)
    return operation


def _restore(function: Any, keeps_geometry: bool, layout: str | None, args: Any, kwargs: Any) -> CompiledTransform:
    plain = function._function if isinstance(function, CompiledTransform) else function
    operation = compiled_transform(keeps_geometry=keeps_geometry, layout=layout)(plain)
    operation._given = args, kwargs
    return operation
