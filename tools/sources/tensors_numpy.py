"""Finding the arrays in `.npy` and `.npz` files without loading them, and without unpickling anything."""

from __future__ import annotations

import ast
import contextlib
import lzma
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...dataset_format.limits import check_expansion
from .base import SourceError
from .tensors_mapped import Files, MappedFile, MappedTensor

#: The lengths of the name and of the extra field, which come between a member's header and its data.
_MEMBER_HEADER = struct.Struct("<26xHH")
_BLOCK = 1 << 20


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
