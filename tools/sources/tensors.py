"""`.npy`, `.npz` and `.safetensors` files as a source. Each tensor is a field, and its first axis is the samples.

The tensors are memory-mapped, so they may be larger than memory. Nothing is ever unpickled.
"""

from __future__ import annotations

import ast
import bisect
import contextlib
import itertools
import lzma
import math
import mmap
import shutil
import struct
import zipfile
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.lazy import import_extra
from ...dataset_format.common.limits import check_expansion
from ...dataset_format.common.memory import Array
from ...fields.array.bytes_fields import BytesField, TextField
from ...fields.array.field import NDArrayField
from ...fields.base import Field
from ...fields.scalar_fields import FloatField, IntField
from ...pipeline.interop.dtypes import array_dtype, describe_type, is_same_type
from ..spool import UnpackedFiles
from .base import IndexedSource, Source, SourceError, SourceOptions
from .names import some

#: Each mapping holds a file descriptor, and a source may have thousands of files.
_MOST_MAPPED = 128

#: The header of a member of a zip archive, which an .npz file is. Only the lengths of the name and of the extra field
#: are read, since those two come between the header and the data.
_MEMBER_HEADER = struct.Struct("<26xHH")
_BLOCK = 1 << 20

#: The type codes of safetensors, in the order in which its library stores tensors: the widest first.
DTYPES = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "C64": "complex64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
LENGTH_BYTES = 8

_SCALAR_FIELDS: dict[str, type[Field]] = {"i8": IntField, "f8": FloatField, "U": TextField, "S": BytesField}


class MappedFile:
    """A file that each process maps when it first reads it."""

    def __init__(self, path: Path, mapped: deque[MappedFile]) -> None:
        """`mapped` is shared by a source's files, and lists those that are mapped now."""
        self.path, self._mapped = path.absolute(), mapped
        self._mapping: mmap.mmap | None = None

    def bytes(self) -> mmap.mmap:
        if self._mapping is None:
            if len(self._mapped) >= _MOST_MAPPED:
                self._mapped.popleft()._mapping = None
            with open(self.path, "rb") as file:
                self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapped.append(self)
        return self._mapping

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapping": None}


class MappedTensor:
    """The place of one tensor in a file.

    `origin` is the file that the user named. `dtype` is a NumPy dtype, or the name of one that NumPy lacks.
    """

    def __init__(
        self,
        origin: Path,
        name: str,
        dtype: Any,
        shape: tuple[int, ...],
        file: MappedFile,
        offset: int,
        order: Literal["C", "F"] = "C",
    ) -> None:
        self.origin, self.name, self.dtype, self.shape = origin, name, dtype, shape
        self.file, self.offset, self.order = file, offset, order
        self.held = array_dtype(dtype)
        self.nbytes = math.prod(shape) * self.held.itemsize

    def row(self, index: int) -> Array:
        """One sample: a view of the file if it is aligned there, and otherwise a copy."""
        data = np.frombuffer(self.file.bytes(), np.uint8, self.nbytes, self.offset)
        row = np.ndarray(self.shape, self.held, data, order=self.order)[index, ...]
        return row if row.flags.aligned else row.copy()

    def __str__(self) -> str:
        return f"{self.name!r} in {self.origin}"


class Files:
    """Opens the files of one source, and owns the temporary files that its compressed arrays are unpacked to."""

    def __init__(self) -> None:
        self._mapped: deque[MappedFile] = deque()
        self.unpacked = UnpackedFiles()

    def open(self, path: Path) -> MappedFile:
        return MappedFile(path, self._mapped)


def read_npy(path: Path, files: Files) -> MappedTensor:
    return _array_at(path, path.stem, files.open(path), 0, path.stat().st_size)


def read_npz(path: Path, archive: zipfile.ZipFile, files: Files) -> list[MappedTensor]:
    """Compressed members are unpacked to temporary files, so that workers can read them in any order."""
    members, whole, tensors = archive.infolist(), files.open(path), []
    check_expansion(sum(member.file_size for member in members), path.stat().st_size, str(path))
    if len(set(archive.namelist())) < len(members):
        raise SourceError(f"{path} holds two arrays of one name. Save it again")
    for member in members:
        name = member.filename.removesuffix(".npy")
        with _unpacking(path, name), archive.open(member) as data:
            if member.compress_type == zipfile.ZIP_STORED:
                while data.read(_BLOCK):  # Reading to the end checks the member's checksum.
                    pass
                lengths = _MEMBER_HEADER.unpack_from(whole.bytes(), member.header_offset)
                file, start = whole, member.header_offset + _MEMBER_HEADER.size + sum(lengths)
            else:
                file, start = files.open(files.unpacked.create()), 0
                with open(file.path, "wb") as unpacked:
                    shutil.copyfileobj(data, unpacked, _BLOCK)
            size = data.tell()
        tensors.append(_array_at(path, name, file, start, start + size))
    return tensors


@contextlib.contextmanager
def _unpacking(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise SourceError(f"{name!r} in {path} cannot be unpacked ({error}). Copy or save the file again") from None
    except OSError as error:
        raise SourceError(f"{name!r} in {path} cannot be unpacked ({error}). TMPDIR says where that is done") from None


def _array_at(origin: Path, name: str, file: MappedFile, start: int, stop: int) -> MappedTensor:
    """Parse the header of the .npy data that lies between `start` and `stop` in `file`.

    NumPy's public functions cannot do this: `np.load` does not map part of a file, and the header readers in
    `np.lib.format` lack version 3.
    """
    try:
        with open(file.path, "rb") as stream:
            stream.seek(start)
            major, _ = np.lib.format.read_magic(stream)
            size = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
            if major not in (1, 2, 3) or size > min(stop - stream.tell(), _BLOCK):
                raise ValueError(f"version {major}, {size} bytes")
            header = ast.literal_eval(stream.read(size).decode("utf-8" if major == 3 else "latin-1"))
            offset = stream.tell()
        dtype, shape = np.lib.format.descr_to_dtype(header["descr"]), tuple(header["shape"])
        if any(type(extent) is not int or not 0 <= extent < 2**63 for extent in shape) or dtype.shape:
            raise ValueError(f"the shape is {shape}")
        tensor = MappedTensor(origin, name, dtype, shape, file, offset, "F" if header["fortran_order"] else "C")
    except (ValueError, TypeError, KeyError, IndexError, SyntaxError, MemoryError, RecursionError) as error:
        raise SourceError(f"{name!r} in {origin} has a damaged header ({error}). Copy or save it again") from None
    if dtype.hasobject:
        raise SourceError(
            f"{tensor} holds pickled Python objects, and loading a pickle can run code. "
            "For arrays of unequal length, use DatasetWriter with NDArrayField(dtype, (None, ...))"
        )
    if tensor.nbytes != stop - offset:
        raise SourceError(
            f"{tensor} has {stop - offset:,} bytes of data, but {dtype} {shape} takes {tensor.nbytes:,}. "
            "Copy or save it again, one array to a file"
        )
    return tensor


def read_safetensors(path: Path, files: Files) -> tuple[list[MappedTensor], dict[str, str]]:
    """The tensors by name, and the file's metadata."""
    safetensors = import_extra("safetensors", "safetensors", f"reading {path}")
    try:
        with safetensors.safe_open(path, framework="np") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            entries = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()]
            metadata = dict(sorted((opened.metadata() or {}).items()))
    except safetensors.SafetensorError as error:
        raise SourceError(f"{path} is damaged ({error}). Copy or save it again") from None
    file, tensors = files.open(path), []
    # The library has checked that the tensors follow the header and each other without a gap.
    offset = LENGTH_BYTES + int.from_bytes(file.bytes()[:LENGTH_BYTES], "little")
    for name, code, shape in entries:
        if code not in DTYPES:
            raise SourceError(f"{name!r} in {path} has the type {code}, which no field holds. Save its bytes as uint8")
        tensors.append(MappedTensor(path, name, DTYPES[code], shape, file, offset))
        offset += tensors[-1].nbytes
    return sorted(tensors, key=lambda tensor: tensor.name), metadata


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
    """One field's tensors from all files, joined along the first axis."""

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
    """An array field that takes rows as their file stores them, so that converting bfloat16 does not need torch."""

    def _as_array(self, value: Any) -> Array:
        return np.asarray(value)


def _check_first_axes(tensors: Collection[MappedTensor | _Column]) -> None:
    """Check that all tensors have the same number of samples.

    This is done for each file as well as for the totals, because differences that cancel out between two files would
    pair the rows of different samples.
    """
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
