"""What the planner knows about Stoker's own operations, beyond the public protocol."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from ..dataset_format.common.errors import UsageError
from ..dataset_format.common.memory import Array
from ..dataset_format.sample import StoredSample
from .moves import Move
from .operation import Operation
from .state import State

_BYTE = np.dtype(np.uint8)


class Role(Enum):
    """What an operation does, as far as reordering goes."""

    OPAQUE = auto()
    WRAPPER = auto()  # Changes only the kind of object that holds the data.
    LAYOUT = auto()  # Moves an image's channels first.
    PIXELS = auto()  # Has the same effect on arrays and tensors, before or after a change of layout.


@dataclass(frozen=True)
class Finish:
    """What an image decoder does to its pixels as it writes them, in this order."""

    flip_probability: float | None = None
    flip_stream: int = 0
    gain: Array | None = None
    bias: Array | None = None
    dtype: Any = _BYTE
    planar: bool = False


class BuiltinOperation(Operation):
    """Each plan works on its own copy of these, so they may keep what `declare_state_and_memory` learns."""

    fills_dst = True
    _role = Role.OPAQUE
    #: This operation's random stream; see `draws`.
    _stream = 0
    #: The decoders of all outputs that read this field.
    _views: Sequence[Operation] = ()
    #: False if `dst` is scratch that a later step reads, and so should stay in the cache. Known to `settings`.
    _writes_batch = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A refused argument is reported with its operation, since a pipeline builds many in one statement."""
        super().__init_subclass__(**keywords)
        if "__init__" not in vars(cls) or not cls.__module__.startswith("stoker."):
            return
        initialise = cls.__init__

        @functools.wraps(initialise)
        def named(self: BuiltinOperation, *arguments: Any, **keywords: Any) -> None:
            try:
                initialise(self, *arguments, **keywords)
            except UsageError as error:
                if not str(error).startswith(name := type(self).__name__):
                    error.args = (f"{name}: {error}",)
                raise

        cls.__init__ = named  # type: ignore[method-assign,assignment]

    def _move(self) -> Move | None:
        """What it does to an image's geometry, for masks and boxes to replay. Asked after declaring."""
        return None

    def _extend_finish(self, finish: Finish) -> Finish | None:
        """`finish` with this operation added, if a decoder could do its work."""
        return None

    def _absorb(self, following: BuiltinOperation, state: State) -> bool:
        """Take over the next operation, which would give `state`, if possible."""
        return False

    def _prepare_sample(self, sample: StoredSample) -> Array:
        """Bytes for a decoder that reported `NEEDS_PYTHON`. They may depend on the sample and the field only."""
        raise NotImplementedError

    def _describe(self) -> str:
        return type(self).__name__
