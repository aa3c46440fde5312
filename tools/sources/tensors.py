"""`.npy`, `.npz` and `.safetensors` files: each tensor is a field, and its first axis the samples."""

from __future__ import annotations

import bisect
import itertools
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...dataset_format.errors import UsageError
from ...dataset_format.layout import Array
from ...fields.array_fields import NDArrayField
from ...fields.base import Field
from ...fields.bytes_field import BytesField
from ...fields.scalar_fields import FloatField, IntField
from ...fields.text_field import TextField
from ...pipeline.interop import describe_type, is_same_type
from .base import IndexedSource, Source, SourceError, SourceOptions
from .names import some
from .tensors_mapped import Files, MappedTensor
from .tensors_numpy import read_npy, read_npz
from .tensors_safetensors import read_safetensors

_SCALAR_FIELDS: dict[str, type[Field]] = {"i8": IntField, "f8": FloatField, "U": TextField, "S": BytesField}


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    """Tensors of one name are joined in the order of their files. Other names become other fields."""
    parts: dict[str, list[MappedTensor]] = {}
    metadata: dict[str, str] = {}
    files, warnings = Files(), []
    for path in paths:
        tensors, own_metadata = _read(path, files)
        if not tensors:
            raise SourceError(f"{path} holds no tensors")
        _check_first_axes(tensors)
        for tensor in tensors:
            parts.setdefault(tensor.name, []).append(tensor)
        for key, value in own_metadata.items():
            if metadata.setdefault(key, value) != value:
                warnings.append(f"{path} has another value for the metadata {key!r}; the first file's is kept")
    source = TensorSource({name: _Column(tensors) for name, tensors in parts.items()}, options.classes, metadata, files)
    source.warnings += warnings
    return source


class TensorSource(IndexedSource):
    def __init__(
        self, columns: dict[str, _Column], classes: Sequence[str] | None, metadata: dict[str, str], files: Files
    ) -> None:
        _check_first_axes(columns.values())
        super().__init__({name: _field_for(column.parts[0]) for name, column in columns.items()}, classes, metadata)
        self._columns, self._files = list(columns.values()), files

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(column[index] for column in self._columns)


class _Column:
    def __init__(self, parts: list[MappedTensor]) -> None:
        first = parts[0]
        for part in parts:
            are_strings = part.held.kind == first.held.kind and part.held.kind in "US"
            if part.shape[1:] != first.shape[1:] or not (are_strings or is_same_type(part.dtype, first.dtype)):
                raise SourceError(
                    f"{first} is {describe_type(first.dtype)} {first.shape}, but {part} is "
                    f"{describe_type(part.dtype)} {part.shape}. To be joined they may differ only in the first axis"
                )
        self.parts = parts
        self._starts = list(itertools.accumulate((part.shape[0] for part in parts), initial=0))
        self.shape = (len(self), *first.shape[1:])

    def __len__(self) -> int:
        return self._starts[-1]

    def __str__(self) -> str:
        return str(self.parts[0])

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self._starts, index) - 1
        row = self.parts[number].row(index - self._starts[number])
        return row.item() if row.dtype.kind in "US" else row


class _StoredArrayField(NDArrayField):
    """Takes rows as their file holds them, so that bfloat16 needs no torch."""

    def _as_array(self, value: Any) -> Array:
        return np.asarray(value)


def _check_first_axes(tensors: Collection[MappedTensor | _Column]) -> None:
    """Within each file too: two files whose differences cancel out would pair rows of different samples."""
    for tensor in tensors:
        if not tensor.shape:
            raise SourceError(f"{tensor} is one number, with no axis of samples. Save the file without it")
    if len({tensor.shape[0] for tensor in tensors}) > 1:
        shapes = ", ".join(f"{tensor} has {tensor.shape}" for tensor in tensors)
        raise SourceError(
            f"the first axis counts the samples, so it must be equal in all tensors, but {shapes}. "
            "Save the tensors of one split together, and convert each split alone"
        )


def _field_for(tensor: MappedTensor) -> Field:
    scalar = _SCALAR_FIELDS.get(tensor.held.str[1:]) or _SCALAR_FIELDS.get(tensor.held.kind)
    if scalar is not None and len(tensor.shape) == 1:
        return scalar()
    try:
        return _StoredArrayField(tensor.dtype, tensor.shape[1:])
    except UsageError:
        raise SourceError(
            f"{tensor} is {tensor.held} {tensor.shape}, which no field holds. Save numbers, or one string a sample"
        ) from None


def _read(path: Path, files: Files) -> tuple[list[MappedTensor], dict[str, str]]:
    with open(path, "rb") as file:
        head = file.read(9)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return [read_npy(path, files)], {}
    if head[4:] == b"\0\0\0\0{":
        return read_safetensors(path, files)
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as archive:
                others = [name for name in archive.namelist() if not name.endswith(".npy")]
                if not others:
                    return read_npz(path, archive, files), {}
                if not any(name.endswith("/data.pkl") for name in others):
                    raise SourceError(f"{path} holds {some(others)} beside its arrays. Unpack it, and give the arrays")
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise SourceError(f"{path} is cut short or damaged ({error}). Copy or download it again") from None
    raise SourceError(
        f"{path} was saved by torch.save, as a pickle, and loading a pickle can run code. If you trust it, convert "
        "it first: safetensors.torch.save_file(torch.load(path, weights_only=True), 'data.safetensors')"
    )
