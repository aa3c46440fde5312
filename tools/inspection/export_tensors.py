"""`dump_dataset --export OUT.safetensors`: each field becomes a tensor whose first axis is the samples.

The safetensors library can only save tensors that fit in memory. This module writes the same bytes in one pass.
"""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.files.atomic import atomic_write
from ...dataset_format.layout import align
from ...dataset_format.read.storage import Storage
from ...dataset_format.sample import StoredSample
from ...fields.array.bytes_fields import BytesField
from ...fields.array.field import NDArrayField
from ...fields.base import CUSTOM_TYPE, Field
from ...fields.registry import load_field
from ...fields.scalar_fields import ScalarField
from ...pipeline.interop.dtypes import array_dtype, describe_type
from ..sources.tensors import DTYPES, LENGTH_BYTES

_CODES = {name: code for code, name in DTYPES.items()}
_METADATA = "__metadata__"
_ADVICE = "Export to a folder instead"
_BUFFER_BYTES = 1 << 16


@dataclass
class _Tensor:
    name: str
    number: int
    stored: Field
    code: str
    row_shape: tuple[int, ...]
    #: The file offset of this tensor's next rows, and the rows that are buffered to be written there.
    position: int = 0
    pending: bytearray = field(default_factory=bytearray)

    def flush(self, file: IO[bytes]) -> None:
        file.seek(self.position)
        self.position += file.write(self.pending)
        self.pending.clear()


def export_safetensors(storage: Storage, path: str | os.PathLike[str]) -> None:
    """Write every field, bit for bit. Metadata that is not text is written as JSON."""
    tensors = [_describe(storage, number) for number in range(len(storage.description.fields))]
    tensors.sort(key=lambda tensor: (list(DTYPES).index(tensor.code), tensor.name))
    header = _header(storage, tensors)
    with atomic_write(path) as file:
        file.write(header)
        for sample in storage.scan():
            sample.verify()
            for tensor in tensors:
                row = _value(sample, tensor.number, tensor.stored)
                if row.shape != tensor.row_shape or row.dtype != array_dtype(DTYPES[tensor.code]):
                    raise UsageError(
                        f"{storage.name}, field {tensor.name!r} is not one tensor: sample 0 has the shape "
                        f"{tensor.row_shape}, but sample {sample.position} is {row.dtype} {row.shape}. {_ADVICE}"
                    )
                tensor.pending += row.tobytes()
                if len(tensor.pending) >= _BUFFER_BYTES:
                    tensor.flush(file)
        for tensor in tensors:
            tensor.flush(file)


def _describe(storage: Storage, number: int) -> _Tensor:
    entry = storage.description.fields[number]
    place = f"{storage.name}, field {entry.name!r}"
    if entry.type in (CUSTOM_TYPE, "text", "json"):
        raise UsageError(f"{place} has the type {entry.type!r}, and safetensors holds only numbers. {_ADVICE}")
    if entry.name == _METADATA:
        raise UsageError(f"{place} has a name that safetensors reserves. {_ADVICE}")
    stored = load_field(storage, number)
    if isinstance(stored, ScalarField):
        dtype, shape = stored.metadata_type, ()
    elif isinstance(stored, NDArrayField) and not stored._is_ragged:
        dtype, shape = stored.dtype, stored._row_shape  # type: ignore[assignment]
    elif len(storage):
        first = storage.sample(0)
        first.verify()
        row = _value(first, number, stored)
        dtype, shape = stored.dtype if isinstance(stored, NDArrayField) else row.dtype, row.shape
    else:
        raise UsageError(f"{place} has no samples, and so no shape to export")
    if describe_type(dtype) not in _CODES:
        raise UsageError(f"{place} holds {describe_type(dtype)}, which safetensors does not have. {_ADVICE}")
    return _Tensor(entry.name, number, stored, _CODES[describe_type(dtype)], shape)


def _header(storage: Storage, tensors: list[_Tensor]) -> bytes:
    """Build the file's header, and set each tensor's `position` to where its data starts."""
    metadata = storage.description.metadata
    entries: dict[str, Any] = {}
    if metadata:
        entries[_METADATA] = {
            key: text if isinstance(text, str) else json.dumps(text) for key, text in metadata.items()
        }
    offset = 0
    for tensor in tensors:
        shape = (len(storage), *tensor.row_shape)
        size = math.prod(shape) * array_dtype(DTYPES[tensor.code]).itemsize
        entries[tensor.name] = {"dtype": tensor.code, "shape": shape, "data_offsets": (offset, offset + size)}
        tensor.position, offset = offset, offset + size
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    text = text.ljust(align(len(text), LENGTH_BYTES))
    for tensor in tensors:
        tensor.position += LENGTH_BYTES + len(text)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _value(sample: StoredSample, number: int, stored: Field) -> Array:
    decode = stored._view if isinstance(stored, NDArrayField | BytesField) else stored.decode
    return np.asarray(sample.decode(number, decode))
