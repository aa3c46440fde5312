"""`Operation`: one step of a field's pipeline.

`PipelineSpec`: where an output comes from.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..dataset_format.common.memory import Array
from ..dataset_format.description import FieldEntry
from ..dataset_format.read.storage import Storage
from .state import Allocation, State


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
    """

    #: Whether samples are treated independently. Then `f` may be given any slice of a batch, on any
    #: worker, in one chain with its neighbours. Otherwise it sees whole batches.
    per_sample = False
    #: Whether `f` takes a `Context` as its last argument.
    with_context = False
    #: Whether `f` writes all that it uses of `dst`, so that zeroing it first would be wasted.
    fills_dst = False
    #: Whether this is a decoder. One that derives from its field's decoder class need not say so.
    is_decoder = False
    #: Whether every pixel stays in its place, so that masks and boxes can follow an image past this operation.
    keeps_geometry = False

    #: The field that the pipeline starts from.
    field: Any = None
    #: `memory_read(pointer, storage_state)` gives a decoder the bytes behind a pointer from `malloc`.
    memory_read: Callable[[int, Array], Array]

    _source: StoredField
    _metadata: Array | None = None
    #: Whether `f` sees each sample of its batch and `dst` as a flat row of bytes, whatever their types.
    _sees_bytes = False
    #: What a user is told when `f` does not compile.
    _python_advice = (
        "To run it as Python, declare its state with jit_mode=False, or call Compiler.set_enabled(False) "
        "to debug every operation that way"
    )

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
        """Called before `declare_state_and_memory`, if a subclass overrides it."""
        self.metadata, self.memory_read = metadata, memory_read


@dataclass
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
