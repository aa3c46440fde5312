"""WebDataset shards as a source: tar archives in which adjacent members such as 7.jpg and 7.cls are one sample."""

from __future__ import annotations

import contextlib
import io
import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.limits import FIELDS
from ...dataset_format.files.tar_format import TarReader
from ...dataset_format.write.encoder import Keyed
from . import columns
from .base import SourceError, SourceOptions, StreamSource, Unreadable
from .classes import TableLabels
from .names import IMAGE_EXTENSIONS, is_hidden_folder, is_system_file
from .tree import clean_name

#: The first samples decide the fields. Reading them stops at this count or at this many bytes.
_SURVEYED_SAMPLES, _SURVEYED_BYTES = 64, 32 << 20
_KINDS = {"cls": "int", "cls2": "int", "class": "int", "index": "int", "json": "json", "npy": "array"}
_KINDS |= dict.fromkeys(("txt", "text", "transcript"), "text") | dict.fromkeys(IMAGE_EXTENSIONS, "image")
_NAMES = {"cls": "label", "class": "label", "txt": "text"}


class _Sample(NamedTuple):
    shard: Path
    stem: str
    #: Each member's suffix and bytes, by the name of its field.
    parts: dict[str, tuple[str, bytes]]
    problem: str | None


def is_shard(path: Path) -> bool:
    """Whether a tar archive is a WebDataset shard, which it is if its first members come in groups with one stem.

    An archive of class folders with a text file beside each image is not taken for one.
    """
    with contextlib.closing(TarReader(path)) as reader:
        members = list(islice(reader, 4 * _SURVEYED_SAMPLES))
    folders = {clean_name(member.name) for member in members if member.isdir()} - {""}
    names = [split for member in members if member.isfile() and (split := _split(member.name))]
    groups = [{suffix.lower() for _, suffix in group} for _, group in groupby(names, lambda split: split[0])]
    if any(stem.rpartition("/")[0] in folders for stem, _ in names) and not any("cls" in group for group in groups):
        return False
    suffixes, count = Counter(frozenset(group) for group in groups).most_common(1)[0] if groups else ((), 0)
    # A suffix that starts with a digit is probably part of a name, as in cat.1.jpg and cat.2.jpg.
    if len(suffixes) < 2 or 2 * count < len(groups) or all(suffix[0].isdigit() for suffix in suffixes):
        return False
    return count > 1 or any(suffix.rpartition(".")[2] not in IMAGE_EXTENSIONS for suffix in suffixes)


class WebDatasetShards(StreamSource):
    """The fields are `image` and `label`, and then the others by name. Nothing is ever unpickled."""

    def __init__(self, paths: list[Path], options: SourceOptions) -> None:
        super().__init__({}, options.classes)
        self._paths, self._labels = paths, TableLabels(options.classes)
        samples = self._first_samples()
        counts = Counter(name for sample in samples for name in sample.parts)
        FIELDS.check(len(counts), f"{paths[0]} has")
        columns.check_forced_types(list(counts), options, paths[0])
        names = [name for name, count in counts.items() if 2 * count >= len(samples)]
        self._kinds: dict[str, str] = {}
        for name in sorted(names, key=lambda name: (name != "image", name != "label", name)):
            parts = [sample.parts[name] for sample in samples if name in sample.parts]
            kind = columns.forced_type(name, options) or _kind_of(parts[0][0])
            if kind == "array" and (field := _array_field([data for _, data in parts])):
                self._kinds[name], self.fields[name] = kind, field
            elif kind != "drop":
                self._kinds[name] = kind = "bytes" if kind == "array" else kind
                self.fields[name] = columns.make_field(kind, options, (data for _, data in parts))
        if not self.fields:
            raise SourceError(f"{paths[0]} holds no WebDataset samples: its members need names such as 7.jpg and 7.cls")

    def __iter__(self) -> Iterator[Keyed | Unreadable]:
        for sample in self._samples():
            self.ignored.update(
                f"members of no field (.{sample.parts[name][0]})" for name in sample.parts.keys() - self._kinds
            )
            try:
                if sample.problem:
                    raise UsageError(sample.problem)
                values = tuple(self._value(name, sample) for name in self._kinds)
            except UsageError as error:
                yield Unreadable(f"{sample.shard}: {sample.stem}", str(error))
            else:
                yield Keyed(
                    f"{sample.stem}.{sample.parts['image'][0]}" if "image" in self._kinds else sample.stem, values
                )

    def _value(self, name: str, sample: _Sample) -> Any:
        if name not in sample.parts:
            raise UsageError(f"it has no member for the field '{name}'. A sample's members must be neighbours")
        (suffix, data), kind = sample.parts[name], self._kinds[name]
        try:
            value = _PARSERS.get(kind, bytes)(data)
        except (ValueError, EOFError, RecursionError, MemoryError) as error:
            advice = f"--column {name}=bytes keeps it as it is"
            raise UsageError(f"its .{suffix} member cannot be read as {kind} ({error!s:.100}); {advice}") from None
        return self._labels.label_of(value) if (name, kind) == ("label", "int") else value

    def _first_samples(self) -> list[_Sample]:
        samples, size = [], 0
        for sample in islice(self._samples(), _SURVEYED_SAMPLES):
            samples.append(sample)
            size += sum(len(data) for _, data in sample.parts.values())
            if size > _SURVEYED_BYTES:
                break
        return samples

    def _samples(self) -> Iterator[_Sample]:
        for path in self._paths:
            with contextlib.closing(TarReader(path)) as reader:
                files = (member for member in reader if not member.isdir())
                members = ((*split, _data(member, reader)) for member in files if (split := _split(member.name)))
                for stem, group in groupby(members, lambda member: member[0]):
                    yield _gather(path, stem, [member[1:] for member in islice(group, FIELDS.value + 1)])


def _data(member: tarfile.TarInfo, reader: TarReader) -> bytes | None:
    """A member's bytes, or None for a link or a sparse file, which cannot be read in one pass over the archive."""
    return reader.read(member) if member.isfile() and not member.issparse() else None


def _split(name: str) -> tuple[str, str] | None:
    """Split a member's path at the first dot of its file name. Return None for hidden and system files."""
    *folders, own_name = clean_name(name).split("/")
    stem, _, suffix = own_name.partition(".")
    is_hidden = is_system_file(own_name) or any(map(is_hidden_folder, folders))
    return ("/".join([*folders, stem]), suffix) if stem and suffix and not is_hidden else None


def _gather(shard: Path, stem: str, members: list[tuple[str, bytes | None]]) -> _Sample:
    """Name the field of each of a sample's members.

    An image goes to `image` whatever its format is. If there are two, such as 7.jpg and 7.png, the second goes to
    `png`.
    """
    parts: dict[str, tuple[str, bytes]] = {}
    problem = None
    for suffix, data in sorted(members, key=lambda member: member[0].lower()):
        role, _, extension = suffix.lower().rpartition(".")
        name = role or ("image" if extension in IMAGE_EXTENSIONS else _NAMES.get(extension, extension))
        name = suffix.lower() if name in parts else name
        if name in parts or any(suffix == other for other, _ in parts.values()):
            problem = f"it has two .{suffix} members"
        if data is None:
            problem = f"its .{suffix} member is a link or a sparse file. Pack it with `tar -h --hard-dereference`"
        parts[name or "_"] = suffix, data or b""
    return _Sample(shard, stem, parts, problem)


def _kind_of(suffix: str) -> str:
    role, _, extension = suffix.lower().rpartition(".")
    kind = _KINDS.get(extension, "bytes")
    return "mask" if kind == "image" and columns.is_mask_name(role) else kind


def _load_array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _array_field(members: list[bytes]) -> Any:
    shape = columns.ArrayShape()
    for data in members:
        with contextlib.suppress(ValueError, EOFError, MemoryError):
            shape.observe(_load_array(data))
    return shape.field()


_PARSERS: dict[str, Any] = {"int": int, "float": float, "text": bytes.decode, "json": json.loads, "array": _load_array}
