"""The files of a folder or archive that are not images: sidecars, tables of metadata, and the rest.

A sidecar is named as its image is, such as 1.txt for 1.jpg. `metadata.jsonl` and `metadata.csv` are Hugging Face's
tables with a row for each image. `--sidecars` stores both as fields. Whatever is not stored goes in the account.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import posixpath
import re
import shlex
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

from ....dataset_format.common.account import Account, Remark
from ....dataset_format.common.errors import StokerError, UsageError
from ....dataset_format.common.limits import FIELDS
from ....fields.array.bytes_fields import BytesField, JSONField, TextField
from ....fields.base import Field
from ....fields.scalar_fields import FloatField
from ...spool import UnpackedFiles
from ..base import Source, SourceOptions, Unreadable
from ..names import BACKUP_EXTENSIONS, IMAGE_FOLDERS, Names, composed, extension_of, has_video_extension, native
from ..tables.columns import PathFinder, free_name, make_field
from ..tables.manifest import Manifest
from ..tables.manifest_rows import is_coco, open_rows, start_of
from .tree import Tree, joined, remark_on

_METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
_TABLE_EXTENSIONS = ("csv", "tsv", "jsonl", "txt", "json", "parquet")
_ARCHIVE_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".zip")
#: The number of other files that are opened to see whether they are tables of labels, and of folders tried for each.
_TABLES_OPENED, _ROOTS_TRIED = 8, 50
_KINDS = dict.fromkeys(("txt", "text", "caption", "tags", "cls", "xml", "yaml", "yml"), "text") | {"json": "json"}
#: What an image without a sidecar or a row gets, by the type of the field.
_EMPTY: dict[type[Field], Any] = {TextField: "", JSONField: None, BytesField: b"", FloatField: math.nan}

_METADATA = Remark("warning", "tables of metadata that are not stored", "--sidecars stores their columns")
_ARCHIVES = Remark("warning", "archives among the images that are not opened", "Unpack them, or convert them apart")
_COCO = "COCO annotation files that are not stored"
_COCO_NAME = re.compile(r"(?i)(coco|instances|keypoints)[^/]*\.json$")
_TABLES = Remark("warning", "tables that are not stored", "A table that names the images can be the source itself")
_SPARE_ROWS = Remark("warning", "rows of metadata for a file that is not a sample or has an earlier row, left out")
_NO_ROW = Remark("warning", "images without a row of metadata, which get empty values")


class Sidecars:
    """Call `start_tree`, `add` for each of its images in order, and `end_tree`. After the last, call `add_fields`."""

    def __init__(self, trees: Sequence[Tree], options: SourceOptions, account: Account) -> None:
        self._options, self._account = options, account
        self._num_images = 0
        #: The sidecars to store. For each extension, `_places` has each image's position in these lists, or -1.
        self._names, self._numbers = Names(), array("q")
        self._places: dict[str, array[int]] = {}
        self._table = _MetadataTable(trees, options, account) if options.sidecars else None
        #: The files that may hold the labels, for the warning about a single class.
        self.label_tables: list[str] = []

    def start_tree(self, tree: Tree) -> None:
        self._tree = tree
        self._is_used = {folder: bytearray(len(numbers)) for folder, (_, numbers) in tree.others.items()}
        self._folder: str | None = None
        self._by_stem: dict[str, dict[str, tuple[str, int]]] = {}
        # YOLO and Pascal VOC keep the sidecars of images/train/1.jpg in another folder: labels/train/1.txt.
        self._parallel = defaultdict(list)
        for folder in sorted(tree.others):
            for pattern in () if tree.count_in(folder) else folder_patterns(folder):
                self._parallel[pattern].append(folder)

    def add(self, name: str) -> None:
        folder, _, own_name = name.rpartition("/")
        if self._table is not None:
            self._table.add(self._tree, name)
        if folder != self._folder:
            self._list_candidates(folder)
        if self._by_stem:
            whole = composed(own_name)
            found = self._by_stem.get(whole.rpartition(".")[0] or whole, {}) | self._by_stem.get(whole, {})
            for extension, (home, position) in found.items():
                self._take(extension, home, position)
        self._num_images += 1

    def end_tree(self) -> None:
        """Account for the files that belong to no image."""
        tree, num_opened = self._tree, 0
        for folder in sorted(tree.others, key=lambda folder: (bool(folder) + folder.count("/"), folder)):
            for own_name, is_used in sorted(zip(tree.others[folder][0], self._is_used[folder], strict=True)):
                if is_used or (own_name in _METADATA_NAMES and self._options.sidecars):
                    continue
                name, remark = joined(folder, own_name), remark_on(own_name, tree.takes_videos)
                if own_name in _METADATA_NAMES:
                    remark = _METADATA
                elif name.lower().endswith(_ARCHIVE_ENDINGS):
                    remark = _ARCHIVES
                elif extension_of(name) in _TABLE_EXTENSIONS and (num_opened := num_opened + 1) <= _TABLES_OPENED:
                    remark = _table_remark(tree, name) or remark
                if remark.level == "warning" and extension_of(name) in _TABLE_EXTENSIONS:
                    self.label_tables.append(name)
                self._account.add(remark, name)
        del self._tree, self._is_used, self._by_stem, self._parallel

    def add_fields(self, source: Source) -> None:
        if self._table is not None:
            self._table.add_fields(source)
        self._places = dict(sorted(self._places.items()))
        FIELDS.check(len(self._places), "the sidecars' extensions make")
        for extension, places in self._places.items():
            places.extend([-1] * (self._num_images - len(places)))
            name = free_name("text" if extension == "txt" else extension, source.fields)
            source.fields[name] = make_field(_KINDS.get(extension, "bytes"), self._options)
            missing = Remark(
                "warning", f"{self._options.medium}s without a .{extension} file, which get an empty value"
            )
            self._account.add(missing, total=places.count(-1), field=name)
        if self._options.sidecars and not self._places and not (self._table and self._table.fields):
            source.warnings.append("--sidecars has no effect, since no file is named as an image is")

    @property
    def has_labels(self) -> bool:
        return self._table is not None and "label" in self._table.fields

    def values(self, index: int, tree: Tree) -> list[Any]:
        """One image's values for the fields that `add_fields` added."""
        values = [] if self._table is None else self._table.values(index)
        for extension, places in self._places.items():
            kind, place = _KINDS.get(extension, "bytes"), places[index]
            values.append(self._read(tree, place, kind))
        return values

    def _read(self, tree: Tree, place: int, kind: str) -> Any:
        name = self._names[place] if place >= 0 else ""
        try:
            data = tree.read(name, self._numbers[place]) if name else b""
        except UsageError as error:
            raise UsageError(f"its sidecar {name} cannot be read: {error}") from None
        if kind == "bytes":
            return data
        text = text_of(data, self._options.encoding, name)
        if kind != "json":
            return text.replace("\r\n", "\n").removesuffix("\n")  # Editors end a file with a line end.
        try:
            return json.loads(text) if text.strip() else None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"its sidecar {name} cannot be read: {error}") from None

    def _list_candidates(self, folder: str) -> None:
        self._folder, self._by_stem = folder, {}
        parallel = [
            home for pattern in folder_patterns(folder, IMAGE_FOLDERS) for home in self._parallel.get(pattern, ())
        ]
        for home in [folder] * (folder in self._tree.others) + parallel:
            for position, name in enumerate(self._tree.others[home][0]):
                extension = extension_of(name)
                is_backup = extension in BACKUP_EXTENSIONS or name.endswith("~")
                if extension and not is_backup and name not in _METADATA_NAMES:
                    files = self._by_stem.setdefault(composed(name.rpartition(".")[0]), {})
                    # If an archive repeats a name, the last copy counts. Otherwise the nearest folder wins.
                    if extension not in files or files[extension][0] == home:
                        files[extension] = home, position

    def _take(self, extension: str, home: str, position: int) -> None:
        names, numbers = self._tree.others[home]
        name, self._is_used[home][position] = joined(home, names[position]), 1
        if not self._options.sidecars:
            sample = "a video" if self._options.videos else "an image"
            what = f".{extension} files that are named as {sample} is, and are not stored"
            cure = "--sidecars stores them as a field"
            cure += ". If they are Pascal VOC's, --annotations voc reads their boxes" if extension == "xml" else ""
            cure += ". --videos makes them the samples" if has_video_extension(name) else ""
            self._account.add(Remark("warning", what, cure), name)
            return
        places = self._places.setdefault(extension, array("q"))
        places.extend([*[-1] * (self._num_images - len(places)), len(self._names)])
        self._names.append(name)
        self._numbers.append(numbers[position])


def text_of(data: bytes, encoding: str | None, name: str) -> str:
    """Decode a file that goes with an image. `encoding` is that of `--encoding`."""
    try:
        return data.decode(encoding or json.detect_encoding(data))
    except UnicodeError:
        advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
        raise UsageError(f"{name} is not {encoding or 'Unicode'} text. {advice}") from None


def folder_patterns(folder: str, only: Collection[str] | None = None) -> Iterator[str]:
    """The folder's path with one part replaced by "*", for each part, or for each that is in `only`."""
    parts = folder.split("/")
    for depth, part in enumerate(parts):
        if part and (only is None or part.lower() in only):
            yield "/".join([*parts[:depth], "*", *parts[depth + 1 :]])


def _table_remark(tree: Tree, name: str) -> Remark | None:
    """Say how to convert a table that names this tree's images. A file in an archive is judged by its name."""
    extension, table = extension_of(name), tree.path / native(name)
    is_surely_a_table = extension not in ("txt", "json") or "annot" in name.lower() or "label" in name.lower()
    if tree.is_archive and _COCO_NAME.search(name):
        return Remark("warning", _COCO, "--annotations coco reads them")
    with contextlib.suppress(StokerError, OSError):
        if not tree.is_archive and extension != "parquet":
            if is_coco(start_of(table)):
                folders = [folder for folder in tree.folders if tree.count_in(folder)]
                flags = ["--root", str(tree.path / native(folders[0]))] if len(folders) == 1 else []
                command = shlex.join(["write_dataset", str(table), "OUT.stoker", *flags])
                return Remark("warning", _COCO, f"To store this one's annotations, run: {command}")
            options = SourceOptions(videos=tree.takes_videos)
            rows = [row.cells.values() for row in islice(open_rows(table, options, []), 20) if not row.problem]
            paths = [
                next((cell for cell in cells if options.names_medium(str(cell))), next(iter(cells), ""))
                for cells in rows
            ]
            homes = [folder for folder in sorted(tree.folders) if tree.count_in(folder)][:_ROOTS_TRIED]
            for root in (table.parent, tree.path, *(tree.path / native(home) for home in homes)):
                with contextlib.suppress(UsageError):
                    finder = PathFinder(table, replace(options, root=str(root)))
                    if [finder.find(path) for path in paths]:
                        command = shlex.join(["write_dataset", str(table), "OUT.stoker", "--root", str(root)])
                        return Remark("warning", _TABLES.what, f"To store this one's columns, run: {command}")
    remark = _TABLES._replace(flag_cure=f"{_TABLES.flag_cure}, once it is unpacked") if tree.is_archive else _TABLES
    return remark if is_surely_a_table else None


@dataclass
class _TableFile:
    """A table's file on disk, which prints as the name that the user knows it by."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return self.name


@dataclass
class _RowKeys:
    """Stands in for a `PathFinder`. It gives each row the key under which `_MetadataTable.add` looks for it."""

    tree: Tree
    folder: str

    def find(self, written: Any) -> tuple[str, str]:
        if not isinstance(written, str | int) or written == "":
            raise UsageError("it names no image")
        name = posixpath.normpath(joined(self.folder, str(written).replace("\\", "/")))
        return f"{self.tree.path}/{composed(name)}", name


class _MetadataTable:
    """The rows of all tables of metadata. They are read as one manifest, so that each column has one type."""

    def __init__(self, trees: Sequence[Tree], options: SourceOptions, account: Account) -> None:
        self._account = account
        self.fields: dict[str, Field] = {}
        self._by_key: dict[str, bytes] = {}
        #: Each image's values, pickled, or None for an image without a row.
        self._rows: list[bytes | None] = []
        unpacked, files, finders = UnpackedFiles(), [], []
        for tree in trees:
            for folder, listing in sorted(tree.others.items()):
                for own_name, number in dict(zip(*listing, strict=True)).items():
                    if own_name in _METADATA_NAMES:
                        name = joined(folder, own_name)
                        files.append(_TableFile(unpacked.create(), f"{tree.path}/{name}"))
                        files[-1].path.write_bytes(tree.read(name, number))
                        finders.append(_RowKeys(tree, folder))
        self._described = Source({})
        if files:
            self._read(Manifest(cast(list[Path], files), replace(options, progress=False), finders), options)

    def _read(self, manifest: Manifest, options: SourceOptions) -> None:
        for sample in manifest:
            if isinstance(sample, Unreadable):
                if not options.skip_bad:
                    raise sample.as_error(bool(self._by_key))
                self._described.unreadable.append(sample)
            elif sample.key in self._by_key:
                self._account.add(_SPARE_ROWS, sample.key)
            else:
                self._by_key[sample.key] = pickle.dumps(sample.values[1:])
        self.fields = dict(list(manifest.fields.items())[1:])
        self._account.merge(manifest.account)
        for name in ("classes", "metadata", "warnings", "columns"):
            setattr(self._described, name, getattr(manifest, name))

    def add(self, tree: Tree, name: str) -> None:
        if self.fields:
            key = f"{tree.path}/{composed(name)}"
            self._rows.append(self._by_key.pop(key, None) or self._by_key.pop(key.rpartition(".")[0], None))
            if self._rows[-1] is None and all(type(field) in _EMPTY for field in self.fields.values()):
                self._account.add(_NO_ROW, name)

    def add_fields(self, source: Source) -> None:
        self._account.add(_SPARE_ROWS, next(iter(self._by_key), None), len(self._by_key))
        self._by_key = {}
        table = self._described
        source.warnings += table.warnings
        source.unreadable += table.unreadable
        source.metadata |= table.metadata
        for name, field in self.fields.items():
            own_name = free_name(name, source.fields)
            source.fields[own_name], source.columns[own_name] = field, table.columns[name]
            if own_name == "label":
                source.classes = table.classes
            elif name == "label" and table.classes:
                source.metadata.setdefault("class_names", {})[own_name] = table.classes

    def values(self, index: int) -> list[Any]:
        if self.fields and (row := self._rows[index]) is not None:
            return list(pickle.loads(row))
        if needed := [name for name, field in self.fields.items() if type(field) not in _EMPTY]:
            raise UsageError(f"the table of metadata has no row for it, so its '{needed[0]}' is unknown")
        return [_EMPTY[type(field)] for field in self.fields.values()]
