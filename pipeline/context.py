"""`Context`, the last argument of an operation that sets `with_context`, and the forms that its settings take."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload_method

from ..dataset_format.common.memory import Array
from ..dataset_format.layout import align
from .jit.draws import integer, normal, uniform
from .jit.kernels import inline
from .simd.span import Span, cast, span_of

#: A decoder reports this error code to have `_prepare_sample` run in Python. It is then called again.
NEEDS_PYTHON = -1
#: A per-sample step reports this error code to make its sample skip the next `value` steps.
SKIP = -2


class Context(NamedTuple):
    """Randomness, settings and error reports for the samples of one call. It works compiled and in Python.

    `sample` is a position in the batch that the operation was given. A draw depends only on the seed,
    the epoch, the sample, the operation and the draw's number: give each decision its own number.
    """

    #: Each sample's 64-bit random key for this operation.
    keys: Array
    #: What the operation's `settings()` returned at the start of the epoch.
    settings: Any
    #: Each sample's error code and value, which `fail` sets.
    errors: Array

    def uniform(self, sample: int, draw: int) -> float:
        """A float in [0, 1)."""
        return uniform(self.keys[sample], draw)

    def integer(self, sample: int, draw: int, low: int, high: int) -> int:
        """An integer in [low, high)."""
        return integer(self.keys[sample], draw, low, high)

    def normal(self, sample: int, draw: int) -> float:
        """A float from the standard normal distribution."""
        return normal(self.keys[sample], draw)

    def fail(self, sample: int, code: int, value: int) -> None:
        """Make the batch raise `PipelineError` with `Operation.describe_error(code, value)`. `code` is positive."""
        self.errors[sample, 0] = code
        self.errors[sample, 1] = value


def _compile_method(name: str) -> None:
    """Let compiled code call a method of `Context`. numba knows a named tuple's members, but not its methods."""
    method = getattr(Context, name)

    def choose(self: Any, *arguments: Any) -> Any:
        return method if self.instance_class is Context else None

    choose.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    overload_method(types.BaseNamedTuple, name, strict=False, jit_options={"forceinline": True})(choose)


for _name in ("uniform", "integer", "normal", "fail"):
    _compile_method(_name)


def as_settings(settings: Any) -> Array | None:
    """A private copy of what `Operation.settings` returned. A dict becomes a record: an array of no axes."""
    if not isinstance(settings, dict):
        return None if settings is None else np.array(settings, order="C", ndmin=1)
    values = {name: np.asarray(value) for name, value in settings.items()}
    record_type = np.dtype([(name, value.dtype, value.shape) for name, value in values.items()], align=True)
    return np.array(tuple(values.values()), record_type)


def pack(*parts: Array) -> Array:
    """Join arrays into one array of bytes: first each one's offset and size, then their contents.

    Use it for settings whose length varies. A record's type includes the shapes of its arrays, so a kernel that
    took a record would be compiled again for each length.
    """
    header, contents, offset = [], [], 16 * len(parts)
    for part in parts:
        header += [offset, part.nbytes]
        contents.append(part.tobytes().ljust(align(part.nbytes), b"\0"))
        offset += align(part.nbytes)
    return np.frombuffer(np.array(header, np.int64).tobytes() + b"".join(contents), np.uint8)


@inline
def unpack(settings: Array, number: int, dtype: Any) -> Span:
    """The array at position `number` among those that `pack` was given, flattened."""
    packed = span_of(settings)
    header = cast(packed, np.int64)
    return cast(packed[header[2 * number] : header[2 * number] + header[2 * number + 1]], dtype)
