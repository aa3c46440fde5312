"""WebDataset shards as a source: tar archives in which adjacent members such as 7.jpg and 7.cls are one sample."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....dataset_format.common.account import Account, Remark
from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.limits import FIELDS, check_expansion
from ....dataset_format.files.tar_format import TarReader
from ....dataset_format.write.encoder import Keyed
from ....fields import NDArrayField
from ..base import SourceError, SourceOptions, StreamSource, Unreadable
from ..folders.tree import clean_name
from ..names import (
    IMAGE_EXTENSIONS,
    VIDEO_EXTENSIONS,
    composed,
    has_image_extension,
    has_video_extension,
    is_hidden_folder,
    is_system_file,
    some,
)
from . import columns
from .classes import TableLabels

#: The first samples decide the fields. Reading them stops at this count or at this many bytes.
_SURVEYED_SAMPLES, _SURVEYED_BYTES = 64, 32 << 20
_KINDS = {"cls": "int", "cls2": "int", "class": "int", "index": "int", "json": "json", "npy": "array"}
_KINDS |= dict.fromkeys(("txt", "text", "transcript"), "text") | dict.fromkeys(IMAGE_EXTENSIONS, "image")
_NAMES = {"cls": "label", "class": "label", "txt": "text"}
#: What a sample gets for a member that only some samples have.
_EMPTY = {"text": "", "json": None, "bytes": b""}
#: Ways to split a file name into a sample's stem and a suffix. The first is WebDataset's, at the first dot. The others
#: are for stems with dots of their own: before the last extension, or after the last part that has a digit.
_AT_FIRST_DOT = re.compile(r"([^.]+)\.(.+)", re.DOTALL)
_AT_LAST_DOT = re.compile(r"([^.].*?)\.([^.]+(?:\.gz)?)", re.DOTALL)
_AFTER_DIGITS = re.compile(r"([^.]+(?:.*\.\d[^.]*)?)\.(.+)", re.DOTALL)
_NO_SAMPLE = Remark("ignored", "hidden members, or members without an extension")


class _Sample(NamedTuple):
    shard: Path
    stem: str
    #: Each member's suffix and bytes, by the name of its field.
    parts: dict[str, tuple[str, bytes]]
    problem: str | None


class ShardLayout(NamedTuple):
    """What the names of an archive's first members show."""

    #: The pattern that splits a member's file name into its sample's stem and its suffix.
    pattern: re.Pattern[str]
    #: Whether the members come in groups with one stem, as a shard's do.
    has_groups: bool
    #: Whether that is reason enough. Class folders with a text file beside each image have groups too.
    is_shard: bool


def survey_shards(paths: list[Path]) -> ShardLayout:
    """Look at the first archive that is not empty."""
    for path in paths:
        with contextlib.closing(TarReader(path)) as reader:
            members = list(islice(reader, 4 * _SURVEYED_SAMPLES))
        if names := [member.name for member in members if member.isfile()]:
            break
    folders = {clean_name(member.name) for member in members if member.isdir()} - {""}
    groups = _groups(names, _AT_FIRST_DOT)
    suffixes, count = _commonest(groups)
    # A suffix that starts with a digit is probably part of a name, as in cat.1.jpg and cat.2.jpg.
    has_numbers = any(re.search(r"(^|\.)\d[^.]*\.", suffix) for _, group in groups for suffix in group)
    is_regular = len(suffixes) > 1 and 2 * count >= len(groups) and not all(suffix[0].isdigit() for suffix in suffixes)
    if has_numbers or not is_regular or (len(groups) > 1 and count == 1):
        for pattern in (_AT_LAST_DOT, _AFTER_DIGITS):
            others = _groups(names, pattern)
            common, common_count = _commonest(others)
            if common_count > count and len(common) > 1 and common_count >= max(0.9 * (len(others) - 1), 2):
                return ShardLayout(pattern, True, is_regular and not _are_in_folders(others, folders))
    has_groups = is_regular and (count > 1 or any(name.rpartition(".")[2] not in IMAGE_EXTENSIONS for name in suffixes))
    return ShardLayout(_AT_FIRST_DOT, has_groups, has_groups and not _are_in_folders(groups, folders))


def _groups(names: list[str], pattern: re.Pattern[str]) -> list[tuple[str, frozenset[str]]]:
    """The stem and the suffixes of each run of members with one stem."""
    splits = [split for name in names if (split := _split(name, pattern))]
    runs = groupby(splits, lambda split: split[0])
    return [(stem, frozenset(suffix.lower() for _, suffix in run)) for stem, run in runs]


def _commonest(groups: list[tuple[str, frozenset[str]]]) -> tuple[frozenset[str], int]:
    return Counter(suffixes for _, suffixes in groups).most_common(1)[0] if groups else (frozenset(), 0)


def _are_in_folders(groups: list[tuple[str, frozenset[str]]], folders: set[str]) -> bool:
    """Shard writers add no entries for folders, while `tar` on class folders does."""
    has_labels = any("cls" in suffixes for _, suffixes in groups)
    return not has_labels and any(stem.rpartition("/")[0] in folders for stem, _ in groups)


class WebDatasetShards(StreamSource):
    """The fields are `image` and `label`, and then the others by name. Nothing is ever unpickled."""

    def __init__(self, paths: list[Path], options: SourceOptions, layout: ShardLayout) -> None:
        super().__init__({}, options.classes)
        self._paths, self._labels, self._pattern = paths, TableLabels(options.classes), layout.pattern
        self._medium, self._encoding = options.medium, options.encoding or "utf-8"
        self._label_of_name = {composed(name): label for label, name in enumerate(options.classes or ())}
        if options.label_separator is not None or "multilabel" in options.column_types.values():
            raise UsageError("several labels for each sample are read from manifests and Parquet, and not from shards")
        samples = self._first_samples()
        counts = Counter(name for sample in samples for name in sample.parts)
        FIELDS.check(len(counts), f"{paths[0]} has")
        names = [name for name, count in counts.items() if 2 * count >= len(samples)]
        #: The members that `--column` asks for although few of the first samples have them, or none.
        self._optional = {name for name, kind in options.column_types.items() if name not in names and kind in _EMPTY}
        self._dropped = {name for name, kind in options.column_types.items() if kind == "drop"}
        columns.check_forced_types([*counts, *self._optional], options, paths[0])
        names += self._optional
        self._warn_of_dots(samples, names)
        self._kinds: dict[str, str] = {}
        for name in sorted(names, key=lambda name: (name != self._medium, name != "image", name != "label", name)):
            parts = [sample.parts[name] for sample in samples if name in sample.parts]
            kind = columns.forced_type(name, options) or columns.chosen_type(name, _kind_of(parts[0][0]), options)
            if has_video_extension(f".{parts[0][0]}") and not columns.forced_type(name, options):
                kind = "video" if options.videos else kind
                self.warnings += [] if options.videos else [columns.videos_warning(name, "bytes")]
            if kind == "array" and (field := _array_field([data for _, data in parts])):
                self._kinds[name], self.fields[name] = kind, field
            elif kind != "drop":
                self._kinds[name] = kind = "bytes" if kind == "array" else kind
                self.fields[name] = columns.make_field(kind, options, (data for _, data in parts))
        self.columns = {name: name for name in self.fields}
        if not self.fields:
            raise SourceError(f"{paths[0]} holds no WebDataset samples: its members need names such as 7.jpg and 7.cls")

    def __iter__(self) -> Iterator[Keyed | Unreadable]:
        self.account = Account()  # Each pass counts anew.
        for sample in self._samples(lambda name: self.account.add(_NO_SAMPLE, name)):
            self._account_for(sample)
            values, name = [], None
            try:
                if sample.problem:
                    raise UsageError(sample.problem)
                for name in self._kinds:
                    values.append(self._value(name, sample))
            except UsageError as error:
                yield Unreadable(f"{sample.shard}: {sample.stem}", str(error), name)
            else:
                main = sample.parts.get(self._medium) if self._medium in self._kinds else None
                yield Keyed(sample.stem if main is None else f"{sample.stem}.{main[0]}", tuple(values))

    def scan(self, name: str) -> Iterator[tuple[str, Any]]:
        for sample in self._samples(lambda name: None, skips_images=True):
            with contextlib.suppress(UsageError):  # The writer meets the same error, and reports it.
                yield f"{sample.shard}: {sample.stem}", self._value(name, sample)

    def _account_for(self, sample: _Sample) -> None:
        for name in sorted(sample.parts.keys() - self._kinds):
            suffix = sample.parts[name][0]
            if name in self._dropped:
                remark = Remark("ignored", f"members that were to be dropped (.{suffix})")
            else:
                kind = _kind_of(suffix) if _kind_of(suffix) in _EMPTY else "bytes"
                cure = f"Few of the first samples have one. {columns.column_flag(name, kind)} stores them"
                remark = Remark("warning", f"members of no field (.{suffix})", cure)
            self.account.add(remark, f"{sample.stem}.{suffix}")
        for name in sorted(self._optional - sample.parts.keys()):
            self.account.add(
                Remark("warning", "samples without this member, which get an empty value"), sample.stem, field=name
            )

    def _warn_of_dots(self, samples: list[_Sample], names: list[str]) -> None:
        if self._pattern is not _AT_FIRST_DOT:
            self.warnings.append(f"the members' names have dots of their own, so '{samples[0].stem}' is one sample")
        elif numbered := sorted(name for name in names if name[0].isdigit()):
            self.warnings.append(
                f"a sample's name ends at the first dot, so '{samples[0].stem}' is one sample with the fields "
                f"{some(numbered)}. If those are samples of their own, replace the dots in their names"
            )

    def _value(self, name: str, sample: _Sample) -> Any:
        if name in self._optional and name not in sample.parts:
            return _EMPTY[self._kinds[name]]
        if name not in sample.parts:
            raise UsageError(f"it has no member for the field '{name}'. A sample's members must be neighbours")
        (suffix, data), kind = sample.parts[name], self._kinds[name]
        is_label = (name, kind) == ("label", "int")
        try:
            value: Any = data.decode(self._encoding) if kind == "text" else _PARSERS.get(kind, bytes)(data)
            if kind == "array" and isinstance(field := self.fields[name], NDArrayField):
                value = value.astype(field.dtype, casting="safe", copy=False)
        except (ValueError, TypeError, EOFError, RecursionError, MemoryError) as error:
            if is_label and (text := composed(data.decode(errors="replace").strip())) in self._label_of_name:
                return self._label_of_name[text]
            advice = f"{columns.column_flag(name, 'bytes')} keeps it as it is"
            if kind == "text":
                advice += ". Or name its encoding, as in --encoding cp1252"
            if is_label:
                advice += ". If it is a class's name, give --classes-from a file that lists all the names"
            raise UsageError(f"its .{suffix} member cannot be read as {kind} ({error!s:.100}); {advice}") from None
        return self._labels.label_of(value) if is_label else value

    def _first_samples(self) -> list[_Sample]:
        samples, size = [], 0
        for sample in islice(self._samples(lambda name: None), _SURVEYED_SAMPLES):
            samples.append(sample)
            size += sum(len(data) for _, data in sample.parts.values())
            if size > _SURVEYED_BYTES:
                break
        return samples

    def _samples(self, leave_out: Callable[[str], None], skips_images: bool = False) -> Iterator[_Sample]:
        """`leave_out` is told the name of each member that is no part of a sample."""
        for path in self._paths:
            with contextlib.closing(TarReader(path)) as reader:
                for stem, group in groupby(self._members(reader, leave_out, skips_images), lambda member: member[0]):
                    members = [member[1:] for member in islice(group, FIELDS.value + 1)]
                    yield _gather(path, stem, members, self._medium == "video")

    def _members(
        self, reader: TarReader, leave_out: Callable[[str], None], skips_images: bool
    ) -> Iterator[tuple[str, str, bytes | None]]:
        for member in reader:
            if not member.isdir() and (split := _split(member.name, self._pattern)):
                yield *split, b"" if skips_images and has_image_extension(member.name) else _data(member, reader)
            elif not member.isdir():
                leave_out(member.name)


def _data(member: tarfile.TarInfo, reader: TarReader) -> bytes | None:
    """A member's bytes, or None for a link or a sparse file, which cannot be read in one pass over the archive."""
    return reader.read(member) if member.isfile() and not member.issparse() else None


def _split(name: str, pattern: re.Pattern[str]) -> tuple[str, str] | None:
    """Split a member's path into its sample's stem and its suffix. Return None for what is no part of a sample."""
    *folders, own_name = clean_name(name).split("/")
    match = pattern.fullmatch(own_name)
    if match is None or is_system_file(own_name) or any(map(is_hidden_folder, folders)):
        return None
    return "/".join([*folders, match[1]]), match[2]


def _unzipped(data: bytes, name: str) -> bytes:
    blocks, size = [], 0
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while block := file.read(4 << 20):
            blocks.append(block)
            check_expansion(size := size + len(block), len(data), name)
    return b"".join(blocks)


def _gather(shard: Path, stem: str, members: list[tuple[str, bytes | None]], takes_videos: bool) -> _Sample:
    """Name the field of each of a sample's members.

    An image goes to `image` whatever its format is. If there are two, such as 7.jpg and 7.png, the second goes to
    `png`. With `takes_videos`, a video goes to `video` likewise.
    """
    parts: dict[str, tuple[str, bytes]] = {}
    problem = None
    for suffix, data in sorted(members, key=lambda member: member[0].lower()):
        if data is not None and suffix.lower().endswith(".gz"):  # The webdataset package unpacks these too.
            suffix = suffix[:-3]
            try:
                data = _unzipped(data, f"{shard}: {stem}.{suffix}.gz")
            except (OSError, EOFError, zlib.error) as error:
                problem = f"its .{suffix}.gz member cannot be unpacked ({error})"
        role, _, extension = suffix.lower().rpartition(".")
        name = role or ("image" if extension in IMAGE_EXTENSIONS else _NAMES.get(extension, extension))
        name = "video" if takes_videos and not role and extension in VIDEO_EXTENSIONS else name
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


_PARSERS: dict[str, Any] = {"int": int, "float": float, "json": json.loads, "array": _load_array}
