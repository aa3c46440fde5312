"""`Dataset`: single samples, by index."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, overload

from ..dataset_format.errors import CorruptDatasetError, StokerError
from ..dataset_format.opening import DatasetSource, open_storage
from ..dataset_format.storage import Storage
from ..fields.base import Field
from ..fields.registry import load_field


class Dataset:
    """Random access to a file's samples, each a tuple of plain values such as an HWC array and an int.

    It is map-style and picklable, so it also works under torch's `DataLoader`. Every read is checked.

    Args:
        fname: The dataset.
        custom_fields: The `Field` class of each field that is not one of Stoker's.
    """

    def __init__(self, fname: DatasetSource, custom_fields: Mapping[str, type[Field]] | None = None) -> None:
        self._arguments = {"fname": fname, "custom_fields": custom_fields}
        self._storage = storage = open_storage(fname)
        names = storage.description.field_names
        #: The file's fields, by name.
        self.fields = {name: load_field(storage, number, custom_fields) for number, name in enumerate(names)}

    @property
    def classes(self) -> list[str] | None:
        """The class names, in the order of their labels."""
        return self._storage.description.classes

    @property
    def keys(self) -> Sequence[str | None] | None:
        """Each sample's key, such as its path in the source folder, read on demand. None if there are none."""
        return _Keys(self._storage) if self._storage.description.has_keys else None

    @property
    def metadata(self) -> dict[str, Any]:
        """What was given to `DatasetWriter` as `metadata`."""
        return self._storage.description.metadata

    def __len__(self) -> int:
        return len(self._storage)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        sample = self._storage.sample(_position(index, self._storage))
        sample.verify(range(len(self.fields)))
        values = []
        for number, field in enumerate(self.fields.values()):
            try:
                values.append(field.decode(sample.record(number), sample.read))
            except NotImplementedError:
                from .single_sample import run_decoder

                values.append(run_decoder(self._storage, number, field, sample.position))
            except CorruptDatasetError as error:
                raise sample.damage(error.cause, number) from error.__cause__
        return tuple(values)

    def __getstate__(self) -> dict[str, Any]:
        return {"arguments": self._arguments, "digest": self._storage.description.digest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Dataset.__init__(self, **state["arguments"])
        if self._storage.description.digest != state["digest"]:
            raise StokerError(f"{self._storage.name} was replaced after this Dataset was made. Open it again")


class _Keys(Sequence[str | None]):
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __len__(self) -> int:
        return len(self._storage)

    @overload
    def __getitem__(self, index: int) -> str | None: ...
    @overload
    def __getitem__(self, index: slice) -> list[str | None]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._storage.sample(_position(index, self._storage)).key()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and list(other) == list(self)


def _position(index: int, storage: Storage) -> int:
    position = operator.index(index)
    if not -len(storage) <= position < len(storage):
        raise IndexError(f"{storage.name} has {len(storage)} samples, so there is no sample {position}")
    return position % len(storage)
