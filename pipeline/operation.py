"""The protocol that every decoder and transform follows (`Operation`), and `PipelineSpec`, which lists them."""

from __future__ import annotations

import inspect
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ..dataset_format.common.memory import Array
from ..dataset_format.description import FieldEntry
from ..dataset_format.read.storage import Storage
from .state import Allocation, State

if TYPE_CHECKING:
    from .moves import Move

#: A repr describes a larger array by its shape, without its values.
_MOST_SHOWN = 16


@reprlib.recursive_repr()
def constructor_repr(thing: Any) -> str:
    """A repr that reads like a call of the constructor, with the values that the object has now.

    An argument is shown if the object keeps it in an attribute of the same name. Fields use this too.
    """
    names = [name for name in inspect.signature(type(thing).__init__).parameters if hasattr(thing, name)]
    return f"{type(thing).__name__}({', '.join(f'{name}={_shown(getattr(thing, name))}' for name in names)})"


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= _MOST_SHOWN else f"<{value.dtype} array of shape {value.shape}>"
    return str(value) if isinstance(value, np.dtype) else str(getattr(value, "__name__", "")) or repr(value)


class StoredField(NamedTuple):
    """The stored field that a pipeline starts from."""

    storage: Storage
    number: int
    field: Any

    @property
    def entry(self) -> FieldEntry:
        return self.storage.description.fields[self.number]


class Operation(ABC):
    """A decoder or a transform.

    `generate_code` returns `f(batch, dst)`, or for a decoder `f(batch_indices, dst, metadata,
    storage_state)`. A transform whose function has `f.with_indices = True` also gets the samples'
    indices, and with `with_context` a `Context` comes last. `f` returns the batch: `dst`, its input
    (which it may change in place) or a new array. `dst` arrives zeroed and cut to the batch's length.

    An operation's random draws depend on its `stream_name`, which by default is the name of its class. To
    rename a class and keep its draws, write `class New(Operation, stream_name="Old")`.
    """

    #: Whether samples are treated independently. Then `f` may be given any slice of a batch, on any
    #: worker thread, right after the operation before it. Otherwise it sees whole batches.
    per_sample = False
    #: Whether `f` takes a `Context` as its last argument.
    with_context = False
    #: Whether `f` writes all that it uses of `dst`, so that zeroing it first would be wasted.
    fills_dst = False
    #: Whether this is a decoder. One that derives from its field's decoder class need not say so.
    is_decoder = False
    #: Whether every pixel stays in its place, so that masks and boxes can follow an image past this operation.
    keeps_geometry = False
    #: Whether `f` takes the height and width from its arrays, so that it can follow a decoder whose sizes vary. The
    #: declared state then has the largest sides. Pass them on, in a state or a query, to get each sample's own.
    takes_any_size = False
    #: Whether compiled `f` may draw from `np.random` or `random`. Both are then seeded before each call, which takes
    #: some microseconds. Set it to False if `f` draws nothing, or only through its `Context`.
    uses_global_random = True
    #: Whether `f`, once compiled, is kept on disk for later runs.
    cache_code = False
    #: The name from which the operation's random draws are derived. A subclass does not inherit it.
    stream_name: ClassVar[str]

    #: The field that the pipeline starts from.
    field: Any = None
    #: `memory_read(pointer, storage_state)` gives a decoder the bytes behind a pointer from `malloc`.
    memory_read: Callable[[int, Array], Array]

    _source: StoredField
    _metadata: Array | None = None
    #: Whether `f` gets each sample, and its `dst`, as a flat row of bytes. One compiled function then serves any dtype.
    _sees_bytes = False
    #: What to tell a user whose masks or boxes cannot follow an image past it.
    _replay_advice = (
        "If that operation leaves every pixel in its place, set its keeps_geometry to True. Otherwise give it a "
        "declare_geometry method, use Stoker's geometric transforms"
    )
    #: Whether it learns its result's shape by trying a user's function on made-up data.
    _makes_trial = False
    #: The user's function, transform or module that it calls, if any.
    _wrapped: Any = None
    #: False for a decoder that ignores its `metadata` argument, which takes time to build for a whole batch.
    _reads_metadata = True
    #: Whether this decoder checks the parts that it reads of large values, so that the loader need not check them all.
    _checks_parts: ClassVar[bool] = False
    #: What a user is told when `f` returns another shape or dtype than was declared.
    _mismatch_advice = "Make declare_state_and_memory and the function agree"
    #: Whether a whole-batch `f` goes wrong on a batch of another shape than was declared, as a torch module may give.
    _needs_declared_shape = False
    #: What a user is told when `f` does not compile.
    _python_advice = (
        "To run it as Python, declare its state with jit_mode=False, or call Compiler.set_enabled(False) "
        "to debug every operation that way"
    )

    __repr__ = constructor_repr

    def __init_subclass__(cls, stream_name: str | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.stream_name = stream_name or vars(cls).get("stream_name", cls.__name__)

    @abstractmethod
    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        """The state after this operation, and the memory for its `dst`. Called before each epoch."""

    @abstractmethod
    def generate_code(self) -> Callable[..., Any]:
        """The function to run. It is compiled if the declared state has `jit_mode`."""

    def settings(self) -> dict[str, Any] | Array | None:
        """Numbers that may change between epochs without compiling again, for `context.settings`.

        An array stays an array. A dict of numbers and arrays becomes a record: `settings["name"]`.
        """
        return None

    def declare_geometry(self) -> Move | None:
        """How `f` moves an image's pixels, so that masks, boxes and second images can repeat that.

        It is called after `declare_state_and_memory`. None means that every pixel stays in its place. Nothing can
        follow an operation that neither overrides this nor sets `keeps_geometry`.
        """
        return None

    def measure_batch(self, batch_indices: Array, metadata: Array, storage_state: Array) -> int:
        """The length that a variable-length decoder's `dst` must have for one batch.

        It is the length of the free axis (-1) or, if the declared state `is_packed`, the number of rows.
        The arguments are those that the decoder's function gets next. This method runs as Python.
        """
        raise NotImplementedError

    def describe_error(self, code: int, value: int) -> str:
        """The message for `context.fail(sample, code, value)`."""
        return f"error {code}, with the value {value}"

    @property
    def metadata(self) -> Array:
        """The field's records for all samples. The first use reads the file's whole index."""
        return self._source.storage.records(self._source.number) if self._metadata is None else self._metadata

    @metadata.setter
    def metadata(self, records: Array | None) -> None:
        self._metadata = records

    def accept_field(self, field: Any) -> None:
        """Called before `declare_state_and_memory`."""
        self.field = field

    def accept_globals(self, metadata: Array, memory_read: Callable[[int, Array], Array]) -> None:
        """Receives all samples' records and `memory_read` before `declare_state_and_memory`, if it is overridden."""
        self.metadata, self.memory_read = metadata, memory_read


def wrapping_advice(given: Any) -> str:
    """The end of a message about something in a pipeline that is not an operation."""
    if isinstance(given, type):
        return f". Give an instance: {given.__name__}(...)"
    if callable(given):
        return ". To call it on each sample, wrap it: stoker.transforms.PythonTransform(...)"
    return ". Give its operations one by one, as with *steps" if isinstance(given, list | tuple) else ""


@dataclass(repr=False)
class PipelineSpec:
    """A pipeline that names its field, so that one field can feed several outputs.

    Args:
        source: The name of the field, or an operation in another pipeline, whose result this one starts from.
        decoder: By default the first transform, if it is a decoder, or else the field's own.
        transforms: The operations after the decoder.
    """

    source: str | Operation
    decoder: Operation | None = None
    transforms: Sequence[Operation] | None = None

    __repr__ = constructor_repr
