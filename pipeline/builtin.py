"""The base of Stoker's own operations.

They follow the public protocol of `Operation`. `BuiltinOperation` adds what lets the planner reorder them, fuse
them into one step, and repeat their geometry on masks and boxes.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Self, TypeGuard

import numpy as np

from ..dataset_format.common.errors import UsageError
from ..dataset_format.common.memory import Array
from ..dataset_format.sample import StoredSample
from .interop.dtypes import is_tensor
from .moves import Move
from .operation import Operation, StoredField
from .sizes import FrameRequest

#: The functions that built-in operations have generated, by their `id`.
_BUILTIN_CODE: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()


class _ArgumentOrderError(UsageError, TypeError):
    """Arguments were given in another library's order. Python itself reports that as a `TypeError`."""


class Role(Enum):
    """What kind of work an operation does, which decides whether the planner may move another one ahead of it."""

    OPAQUE = auto()  # Nothing is moved past it.
    WRAPPER = auto()  # Only turns an array into a tensor.
    LAYOUT = auto()  # Moves an image's channels first.
    PIXELS = auto()  # Has the same effect on arrays and tensors, before or after a change of layout.


@dataclass(frozen=True)
class Finish:
    """The work of later operations that an image decoder does as it writes its pixels, in this order."""

    flip_probability: float | None = None
    flip_stream: int = 0
    #: Each channel becomes `level * gain + bias`.
    gain: Array | None = None
    bias: Array | None = None
    dtype: Any = np.dtype(np.uint8)  # noqa: RUF009 - a dtype is immutable.
    #: Whether the channels come first.
    planar: bool = False
    #: Whether the image is padded with zeros to the size of its batch.
    pads: bool = False


class BuiltinOperation(Operation):
    """An operation of Stoker's own. Each plan works on a copy, which may keep what it learns of its input.

    A concrete class declares itself with `class Pad(..., builtin="Pad")`. The keyword fixes its `stream_name`, and
    says that the class's attributes and hooks describe the code that it has now. They are not trusted for a
    user's subclass that replaces that code.
    """

    fills_dst = True
    uses_global_random = False
    _mismatch_advice = (
        "A step before it, such as a module whose output size varies, gave another shape or dtype than was planned. "
        "Put the operations that follow before that step"
    )
    _role = Role.OPAQUE
    #: The random stream of this copy, which the planner sets. `jit.draws` explains streams.
    _stream = 0
    #: The decoders of all outputs that read the same field as this operation.
    _views: Sequence[Operation] = ()
    #: The number of its output, and the sizes that the loader's order gives to batches, if it has buckets.
    _slot = 0
    _buckets: Sequence[tuple[int, int]] = ()
    #: Whether it can be given a batch that is a list of strings or a dict.
    _takes_text_or_dict = False
    #: Whether it is a decoder with `_choose_frames`.
    _chooses_frames = False
    #: What a decoder's output is padded with, if its size differs within a batch.
    _padding_value: float = 0
    #: Whether `dst` is the final batch. If not, a later step reads it, so it should stay in the CPU's cache.
    #: The planner sets this just before it calls `settings`.
    _writes_batch = True
    #: What `settings` returns, for a class that works it out in `declare_state_and_memory`.
    _settings: dict[str, Any] | Array | None = None

    #: What to tell a user whose call does not fit the constructor, where one mistake is likely.
    _argument_advice = ""

    #: The nearest class that has the `builtin` keyword, and the methods of the protocol as it defined them.
    _builtin_class: ClassVar[type] = Operation
    _builtin_methods: ClassVar[dict[str, Any]] = {"generate_code": Operation.generate_code}

    def __init_subclass__(cls, builtin: str | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "__init__" in vars(cls):
            cls.__init__ = _naming_errors(cls.__init__)  # type: ignore[method-assign]
        if builtin is not None:
            cls.generate_code = _recording_code(cls.generate_code)  # type: ignore[method-assign]
            methods = ("declare_state_and_memory", "generate_code", "settings")
            cls.stream_name, cls._builtin_class = builtin, cls
            cls._builtin_methods = {name: getattr(cls, name) for name in methods}

    def settings(self) -> dict[str, Any] | Array | None:
        return self._settings

    def declare_geometry(self) -> Move | None:
        return self._move()

    def _planned_copy(self) -> Self:
        """A copy for one plan.

        Users may assign to any of the constructor's arguments between epochs. The constructor is therefore run
        again on the current values, so that they are checked and converted as the first ones were.
        """
        planned, kind = copy.copy(self), self._builtin_class
        if not is_unmodified(self) or inspect.isabstract(kind):
            return planned
        arguments, keywords = [], {}
        for name, parameter in _parameters(kind).items():
            if not hasattr(self, name):
                if parameter.default is parameter.empty:
                    return planned
            elif parameter.kind == parameter.VAR_POSITIONAL:
                arguments = np.ravel(getattr(self, name)).tolist()
            else:
                value = getattr(self, name)
                keywords[name] = value.item() if is_tensor(value) and not value.ndim else value
        vars(planned).update(vars(kind(*arguments, **keywords)))
        return planned

    def _is_overridden(self, name: str) -> bool:
        """Whether a user's subclass, and not the built-in class, defines the attribute."""
        definer = next((kind for kind in type(self).__mro__ if name in vars(kind)), Operation)
        return definer not in self._builtin_class.__mro__

    def _pipeline_for(self, source: StoredField, operations: list[Operation]) -> list[Operation]:
        """The operations to run on this field. A decoder may replace some of the pipeline that it starts."""
        return operations

    def _accept_moves(self, moves: Sequence[Move]) -> None:
        """Called before declaring, with the moves of the steps before this one."""

    def _move(self) -> Move | None:
        """What it does to an image's geometry, which masks and boxes repeat. It is called after declaring."""
        return None

    def _choose_frames(self, request: FrameRequest) -> tuple[int, str | BaseException] | None:
        """Fill in the frames of a batch. If a sample cannot have one, return its position and the cause."""
        raise NotImplementedError

    def _extend_finish(self, finish: Finish) -> Finish | None:
        """Fuse this operation into an image decoder: return `finish` with its work added, or None if it cannot be."""
        return None

    def _absorb(self, following: BuiltinOperation) -> bool:
        """Take over the work of the next operation if possible, and return whether it was."""
        return False

    def _prepare_sample(self, sample: StoredSample) -> Array:
        """Decode in Python a sample for which the decoder's function reported `NEEDS_PYTHON`.

        The result is shared by all decoders of the field, so it must not depend on this one's settings.
        """
        raise NotImplementedError

    def _describe(self) -> str:
        """The step's name in `Loader.explain` and in errors."""
        return type(self).__name__


def is_unmodified(operation: Operation) -> TypeGuard[BuiltinOperation]:
    """Whether this is a built-in operation in which no method of the protocol has been replaced."""
    return isinstance(operation, BuiltinOperation) and all(
        getattr(getattr(operation, name), "__func__", None) is method
        for name, method in operation._builtin_methods.items()
    )


def is_builtin_code(function: Any) -> bool:
    """Whether a built-in `generate_code` returned this. If so, it is compiled already or meant to run as Python."""
    return id(function) in _BUILTIN_CODE


@functools.cache
def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters


def _recording_code(generate_code: Callable[..., Any]) -> Any:
    """Record what `generate_code` returns, since a subclass's override may pass it on unchanged."""

    @functools.wraps(generate_code)
    def generate(self: BuiltinOperation) -> Callable[..., Any]:
        function: Callable[..., Any] = generate_code(self)
        return _BUILTIN_CODE.setdefault(id(function), function)

    return generate


def _naming_errors(initialise: Callable[..., None]) -> Any:
    """Add the class's name to an error about an argument, since one statement often builds many operations."""

    @functools.wraps(initialise)
    def named(self: BuiltinOperation, *arguments: Any, **keywords: Any) -> None:
        try:
            initialise(self, *arguments, **keywords)
        except UsageError as error:
            if not str(error).startswith(name := type(self).__name__):
                error.args = (f"{name}: {error}",)
            raise
        except TypeError as error:
            if self._argument_advice and "multiple values" in str(error):
                raise _ArgumentOrderError(f"{error}. {self._argument_advice}") from None
            raise

    return named
