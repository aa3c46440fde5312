"""Finding the tensors in a `.safetensors` file. The official library parses and validates it."""

from __future__ import annotations

from pathlib import Path

from ...dataset_format.extras import import_extra
from .base import SourceError
from .tensors_mapped import Files, MappedTensor

#: The format's type codes, in the order in which the official library lays tensors out: the widest first.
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
