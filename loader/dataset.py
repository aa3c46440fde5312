"""`Dataset`: single samples by index, whole columns, and subsets."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, SupportsIndex, TypeVar, overload

import numpy as np

from ..dataset_format.access.opening import DatasetSource, anchored, open_storage
from ..dataset_format.common.arguments import checked_indices
from ..dataset_format.common.errors import StokerError, UsageError
from ..dataset_format.common.memory import Array
from ..dataset_format.compose.source import ComposedSource
from ..dataset_format.compose.storage import Subset, SubsetStorage, windows_of
from ..dataset_format.read.storage import Storage
from ..dataset_format.sample import StoredSample
from ..dataset_format.write.copying import EncodedValue, encoded_value
from ..fields.array.bytes_fields import BytesField
from ..fields.array.field import NDArrayField
from ..fields.base import Field
from ..fields.registry import load_field
from ..fields.scalar_fields import ScalarField
from ..fields.video.video import Video
from ..pipeline.interop.convert import copy_into

Out = TypeVar("Out")

# Iterating over keys reads this many at a time.
_KEYS_AT_ONCE = 4096


class Dataset:
    """Random access to a file's samples, each a tuple of plain values such as an HWC array and an int.

    It is map-style and picklable, so it also works under torch's `DataLoader`. Every read is checked.

    A slice, an array of indices or a boolean mask gives a subset: a `Dataset` that shares this one's open files.
    `Loader`, `Join` and `Mix` take a `Dataset` wherever they take a path.

    Args:
        fname: The dataset: a path, a URL, a glob, a list of those, or a composed source such as a `Join`.
        custom_fields: The `Field` class of each field that is not one of Stoker's.
        os_cache: Whether to map local files and let the system cache them.
        cache_size: Bytes, or text such as "8GB": memory with `os_cache=False`, disk for URLs.
        cache_dir: Where fetched blocks of URLs are kept.
        storage_options: For the URL's fsspec filesystem. A pickled `Dataset` contains them.
    """

    def __init__(
        self,
        fname: DatasetSource,
        *,
        custom_fields: Mapping[str, type[Field]] | None = None,
        os_cache: bool = True,
        cache_size: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "os_cache": os_cache,
            "cache_size": cache_size,
            "cache_dir": cache_dir,
            "storage_options": storage_options,
        }
        self._storage = storage = open_storage(fname, **options)
        self._arguments: dict[str, Any] = {"fname": anchored(fname), "custom_fields": custom_fields, **options}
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

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Self: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: SupportsIndex) -> tuple[Any, ...]: ...
    def __getitem__(self, index: Any) -> Any:
        if (chosen := _chosen_by(index, self._storage)) is not None:
            return self._subset(chosen)
        samples = self._storage.checked_samples(_position(index, self._storage), range(len(self.fields)))
        return tuple(self._decode(samples[number], number, field) for number, field in enumerate(self.fields.values()))

    def column(self, field: str) -> Array:
        """One field of all samples, as a new array. The values of other fields are not decoded.

        Numbers come from the file's index alone, which is quick. Arrays of a fixed shape are stacked, with bfloat16 and
        float8 as their bits. Any other field gives an array of objects, each as `dataset[i]` would give it.
        """
        number = self._number_of(field)
        stored = self.fields[field]
        if isinstance(stored, ScalarField) and type(stored).decode is ScalarField.decode:
            return self._storage.copy_records(number)
        if isinstance(stored, NDArrayField) and not stored._is_ragged:
            column = np.empty((len(self), *stored._row_shape), stored._held)
            for index in range(len(self)):
                column[index] = self.view(field, index)
            return column
        column = np.empty(len(self), object)
        for index in range(len(self)):
            column[index] = self._decode(*self._checked_sample(field, index), stored)
        return column

    def encoded(self, field: str, index: int) -> EncodedValue:
        """One value as it is stored. `DatasetWriter` writes it unchanged to a field of the same type.

        The options of that field that only affect encoding, such as `codec` or `max_resolution`, do not apply to it.
        """
        return encoded_value(*self._checked_sample(field, index))

    def view(self, field: str, index: int) -> Array:
        """One value of an array, bytes, text or JSON field, as a read-only array over the stored bytes.

        Nothing is copied. bfloat16 and float8 come as their bits, in uint16 and uint8.
        """
        sample, number = self._checked_sample(field, index)
        stored = self.fields[field]
        if not isinstance(stored, NDArrayField | BytesField):
            raise UsageError(f"field {field!r}, {type(stored).__name__}, is not stored as an array. Use read_into")
        return sample.decode(number, stored._view)

    def read_into(self, field: str, index: int, out: Out) -> Out:
        """Fill `out`, an array or a tensor on any device, with one value, and return it. No other field is read.

        `out` must have the value's shape and dtype. Bytes, text and JSON are their stored uint8.
        """
        sample, number = self._checked_sample(field, index)
        stored = self.fields[field]
        if isinstance(stored, NDArrayField | BytesField):
            value = sample.decode(number, stored._view)
        else:
            value = self._decode(sample, number, stored)
        try:
            copy_into(out, value, stored.dtype if isinstance(stored, NDArrayField) else None)
        except UsageError as error:
            raise UsageError(f"{sample.path}, sample {index}, field {field!r}: {error}") from None
        return out

    def _checked_sample(self, field: str, index: int) -> tuple[StoredSample, int]:
        number = self._number_of(field)
        return self._storage.verified_sample(_position(index, self._storage), [number]), number

    def _number_of(self, field: str) -> int:
        if field in self._storage.left_out:
            raise UsageError(f"{self._storage.name}: {self._storage.left_out[field]}. Read it from a part that has it")
        return self._storage.description.field_number(field)

    def _subset(self, chosen: Array | range) -> Self:
        self._storage.check_open()
        subset = object.__new__(type(self))
        vars(subset).update(vars(self))  # This carries a subclass's own attributes over.
        subset._storage = SubsetStorage(self._storage, chosen, owns_part=False)
        subset._arguments = self._arguments | {"fname": self._recipe(chosen)}
        return subset

    def _recipe(self, chosen: Array | range | None) -> Subset:
        given = self._arguments
        return Subset(given["fname"], chosen, self._storage.description.digest, given["storage_options"])

    def _as_source(self) -> ComposedSource:
        """What a loader or a composed source opens in this dataset's place."""
        if type(self).__getitem__ is not Dataset.__getitem__:
            raise UsageError(
                f"{type(self).__name__} has its own __getitem__, which would not be called, since only its files are "
                "read. Give the path or a plain Dataset, and put that work in a pipeline"
            )
        return self._recipe(None)

    def _decode(self, sample: StoredSample, number: int, field: Field) -> Any:
        try:
            value = sample.decode(number, field.decode)
        except NotImplementedError:
            from .single_sample import run_decoder

            return run_decoder(self._storage, number, field, sample.position)
        if isinstance(value, Video):
            first, stop = windows_of(self._storage, number, np.array([sample.position]))[0].tolist()
            value.window = slice(first, min(stop, len(value)))
        return value

    def close(self) -> None:
        """Release the dataset's files. Values and views that were read earlier stay valid."""
        self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._storage.name}: {len(self)} samples of {', '.join(self.fields)}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the files again. All other attributes, such as a subclass's transform, are pickled."""
        attributes = {name: value for name, value in vars(self).items() if name not in ("_storage", "fields")}
        return {"attributes": attributes, "digest": self._storage.description.digest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Dataset.__init__(self, **state["attributes"]["_arguments"])
        vars(self).update(state["attributes"])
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
            return self._storage.read_keys(np.arange(*index.indices(len(self))))
        return self._storage.verified_sample(_position(index, self._storage), []).key()

    def __iter__(self) -> Iterator[str | None]:
        for start in range(0, len(self), _KEYS_AT_ONCE):
            yield from self[start : start + _KEYS_AT_ONCE]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and list(other) == list(self)


def _chosen_by(index: Any, storage: Storage) -> Array | range | None:
    """The samples of the subset that an index asks for, or None if it is not that of a subset."""
    if isinstance(index, tuple) and len(index) == 1 and np.ndim(index[0]) == 1:  # As `np.where` gives it.
        (index,) = index
    if isinstance(index, slice):
        return range(len(storage))[index]
    if isinstance(index, str):
        raise TypeError(f"a Dataset is indexed by sample. For one field of all samples, use column({index!r})")
    # torch counts a tensor of one element as an integer, and samplers give such tensors.
    is_one = hasattr(index, "numel") and index.numel() == 1 and np.asarray(index.cpu()).dtype.kind in "iu"
    if is_one or not (isinstance(index, list | range) or int(getattr(index, "ndim", 0)) > 0):
        return None
    chosen = np.asarray(index.cpu() if hasattr(index, "cpu") else index)
    if chosen.dtype == bool:
        if chosen.shape != (len(storage),):
            raise UsageError(f"{storage.name} has {len(storage)} samples, but the mask has the shape {chosen.shape}")
        return np.flatnonzero(chosen).astype(np.int64, copy=False)
    if chosen.dtype.kind == "i" and chosen.size and chosen.min() < 0:
        chosen = chosen.astype(np.int64)
        chosen[(chosen < 0) & (chosen >= -len(storage))] += len(storage)
    return checked_indices(chosen, len(storage))


def _position(index: int, storage: Storage) -> int:
    position = operator.index(index)
    if not -len(storage) <= position < len(storage):
        raise IndexError(f"{storage.name} has {len(storage)} samples, so there is no sample {position}")
    return position % len(storage)
