"""`dump_dataset --export DIR`: writing a dataset back as ordinary files.

Images, videos, masks, arrays and bytes become files. Other values go in a table, which is written twice: as JSON lines,
which are exact, and as CSV for spreadsheets. File names come from the dataset, so they are cleaned first and can never
lead outside the folder.
"""

from __future__ import annotations

import contextlib
import csv
import errno
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
from PIL import Image

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.progress import progress_bar
from ...dataset_format.sample import StoredSample
from ...fields import MultiLabelField
from ...fields.image import pillow
from ...fields.image.record import RAW
from ..sources.names import has_video_extension
from .contents import Contents, as_array, plain
from .videos import write_mp4

_FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORBIDDEN_ON_WINDOWS = re.compile(r'[<>:"|?*]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$))', re.IGNORECASE)
_LONGEST_NAME, _DEEPEST_PATH = 255, 64  # Bytes, and folders.
_NAME_ERRORS = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)

TABLE_NAMES = ("samples.csv", "samples.jsonl")

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_READ_AS_TEXT = re.compile(r"[\s=+\-@'＝＋－＠]|(?=\D*\d)[\d.,:/\-+eE%$ ]*$|(true|false)$", re.IGNORECASE)

_CLASS_LIST = "classes.json"
_FILE_TYPES = ("image", "video", "mask", "instances", "bytes", "array", "tensor")
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}
_SPELLINGS = {".jpg": (".jpg", ".jpeg", ".jfif", ".jpe"), ".tif": (".tif", ".tiff")}


def safe_path(name: str) -> PurePosixPath:
    """Turn any name into a relative path without "..". The path is empty if nothing of `name` is left."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    return PurePosixPath(*map(safe_name, parts[-_DEEPEST_PATH:]))


def safe_name(name: str) -> str:
    """Turn any text into one file name that this system allows."""
    name = _FORBIDDEN.sub("_", name).replace("/", "_").replace("\\", "_")
    if sys.platform == "win32":
        name = _FORBIDDEN_ON_WINDOWS.sub("_", name)
    try:
        size = len(os.fsencode(name))
    except UnicodeEncodeError:
        return safe_name(name.encode("ascii", "replace").decode().replace("?", "_"))
    if size > _LONGEST_NAME:
        name = name[-(_LONGEST_NAME // 4) :]
    return name if name not in ("", ".", "..") else "_"


class ExportFolder:
    """The folder being exported to.

    It starts empty and only gets new regular files, so an export can neither follow a link nor overwrite anything.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.top_names: set[str] = set()

    def make_folder(self, name: str) -> None:
        self.top_names.add(name := safe_name(name))
        (self.root / name).mkdir(exist_ok=True)

    def create(self, *choices: PurePosixPath) -> tuple[PurePosixPath, IO[bytes]]:
        """Create the first of `choices` that does not exist. If all do, add a number to the last one's name."""
        last, number = choices[-1], 1
        while True:
            numbered = last.with_name(safe_name(f"{last.stem}-{number - len(choices) + 1}{last.suffix}"))
            path = choices[number - 1] if number <= len(choices) else numbered
            try:
                self.top_names.add(path.parts[0])
                (self.root / path).parent.mkdir(parents=True, exist_ok=True)
                return path, open(self.root / path, "xb")
            except OSError as error:
                is_taken = os.path.lexists(self.root / path)
                if error.errno not in _NAME_ERRORS or (number >= len(choices) and not is_taken):
                    raise
            number += 1


@contextlib.contextmanager
def export_folder(path: str) -> Iterator[ExportFolder]:
    """Create the folder. If the `with` block raises, everything that it wrote is removed."""
    root = Path(path)
    is_new = not os.path.lexists(root)
    if not is_new and (not root.is_dir() or any(root.iterdir())):
        raise UsageError(f"cannot export to {path}: it exists and is not an empty folder. Name a new folder")
    root.mkdir(parents=True, exist_ok=True)
    folder = ExportFolder(root)
    try:
        yield folder
    except BaseException:
        for name in folder.top_names:
            shutil.rmtree(root / name, ignore_errors=True)
            with contextlib.suppress(OSError):
                (root / name).unlink()
        if is_new:
            with contextlib.suppress(OSError):
                root.rmdir()
        raise


@contextlib.contextmanager
def open_table(folder: ExportFolder, names: list[str]) -> Iterator[Callable[[list[Any]], None]]:
    """Create the CSV and JSON lines tables, and yield a function that adds a row of JSON values to both."""
    # Excel needs the byte-order mark to read UTF-8.
    with _open(folder, TABLE_NAMES[0], "utf-8-sig") as sheet, _open(folder, TABLE_NAMES[1], "utf-8") as lines:
        writer = csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, names))

        def add_row(values: list[Any]) -> None:
            writer.writerow(map(_cell, values))
            lines.write(json.dumps(dict(zip(names, values, strict=True))) + "\n")

        yield add_row


def _open(folder: ExportFolder, name: str, encoding: str) -> io.TextIOWrapper:
    file: Any = folder.create(PurePosixPath(name))[1]
    return io.TextIOWrapper(file, encoding, errors="backslashreplace", newline="")


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _NOT_READ_AS_TEXT.match(value) else value


def export(contents: Contents, path: str, progress: bool) -> dict[str, Any]:
    """Write a file for each image, mask, array and bytes value, and a table of the other values. Return a report."""
    storage = contents.storage
    names = [contents.entries[number].name for number in contents.fields]
    key_column = next(name for name in ("_" * count + "key" for count in range(len(names) + 1)) if name not in names)
    has_keys, classes = storage.description.has_keys, storage.description.classes or []
    with export_folder(path) as folder:
        files, needs_table = _Files(contents, folder), not _folders_keep_labels(classes)
        with (
            open_table(folder, names + [key_column] * has_keys) as add_row,
            progress_bar("exporting", len(storage), progress) as bar,
        ):
            for sample in storage.scan():
                sample.verify()
                key = sample.key() if has_keys else None
                row = {
                    number: files.write(sample, number, key)
                    if number in files.numbers
                    else plain(contents.value(sample, number))
                    for number in contents.fields
                }
                add_row([*row.values(), *[key] * has_keys])
                needs_table = needs_table or not _path_gives_all_values(contents, sample, row)
                bar.update()
        tables = list(TABLE_NAMES) if needs_table else []
        # The paths give the labels. Empty classes get folders too, or converting again would change the labels.
        if not needs_table:
            for name in TABLE_NAMES:
                (folder.root / name).unlink()
            for name in classes if contents.label is not None else ():
                folder.make_folder(name)
        elif classes:
            list_path, file = folder.create(PurePosixPath(_CLASS_LIST))
            with file:
                file.write(json.dumps(classes, indent=0).encode())
            tables.append(str(list_path))
    return {
        "path": path,
        "files": len(files.numbers) * len(storage),
        "tables": tables,
        "left_out": [entry.name for number, entry in enumerate(contents.entries) if number not in contents.fields],
    }


def _folders_keep_labels(classes: list[str]) -> bool:
    """Whether converting folders with these names would give each class the same label again."""
    return classes == sorted(set(map(safe_name, classes)))


def _path_gives_all_values(contents: Contents, sample: StoredSample, row: dict[int, Any]) -> bool:
    """Whether a sample is one image or video, and perhaps a label that its folder gives. It then needs no table."""
    media = contents.images + contents.videos
    if len(media) != 1 or row.keys() - {contents.label, *media}:
        return False
    folders = PurePosixPath(row[media[0]]).parent.parts
    return contents.label is None or folders[:1] == (contents.class_of(sample),)


class _Files:
    """Writes the values that become files, and chooses their names."""

    def __init__(self, contents: Contents, folder: ExportFolder) -> None:
        self._contents, self._folder = contents, folder
        files = contents.of_type(*_FILE_TYPES)
        self.numbers = [number for number in files if not isinstance(contents.fields[number], MultiLabelField)]

    def write(self, sample: StoredSample, number: int, key: str | None) -> str:
        """Write one value, and return the file's path within the folder."""
        is_video = number in self._contents.videos  # It is encoded straight into its file, since it may be large.
        data, suffix, is_source = (b"", ".mp4", False) if is_video else self._encode(sample, number)
        home = PurePosixPath(safe_name(self._contents.entries[number].name) if len(self.numbers) > 1 else "")
        numbered = f"{sample.position:0{len(str(len(self._contents.storage)))}}{suffix}"
        path, class_name = (
            safe_path(key or ""),
            None if self._contents.label is None else self._contents.class_of(sample),
        )
        if not path.parts:
            path = PurePosixPath(safe_name(class_name) if class_name else "", numbered)
        elif not (is_source and number == self.numbers[0] and path.suffix):
            path = self._with_suffix(path, suffix)
        twin = path.with_name(safe_name(f"{path.stem}-{numbered}"))
        path, file = self._folder.create(home / path, home / twin, PurePosixPath(numbered))
        with file:
            if is_video:
                field: Any = self._contents.fields[number]
                sample.decode(number, lambda record, read: write_mp4(field.decode(record, read), file))
            file.write(data)
        return str(path)

    def _with_suffix(self, path: PurePosixPath, suffix: str) -> PurePosixPath:
        if path.suffix.lower() in _SPELLINGS.get(suffix, (suffix,)):
            return path
        is_image_name = path.suffix.lower() in Image.registered_extensions() or (
            suffix == ".mp4" and has_video_extension(path.name)
        )
        renamed = path.with_name(safe_name((path.stem if is_image_name else path.name) + suffix))
        if is_image_name and hash(str(renamed).casefold()) in self._hashes_of_keys:
            return path.with_name(safe_name(path.name + suffix))  # That name belongs to another sample.
        return renamed

    @cached_property
    def _hashes_of_keys(self) -> set[int]:
        return {hash(str(safe_path(sample.key() or "")).casefold()) for sample in self._contents.storage.scan()}

    def _encode(self, sample: StoredSample, number: int) -> tuple[bytes, str, bool]:
        """Return the file's bytes, its usual suffix, and whether these are the unchanged bytes of the source file."""
        kind, record, file = self._contents.entries[number].type, sample.record(number), io.BytesIO()
        if kind == "image" and record["codec"] != RAW:
            field: Any = self._contents.fields[number]
            data = sample.decode(number, field.as_file)
            if field.is_deep:
                return data, ".tif", False
            try:
                image = pillow.open_image(data)
            except UsageError as error:
                raise sample.damage(str(error), number) from None
            suffix = _SUFFIXES.get(str(image.format), f".{image.format}".lower())
            return data, suffix, not pillow.is_own_encoding(image)
        value = as_array(self._contents.value(sample, number))
        if kind == "bytes":
            return value.tobytes(), ".bin", False
        if kind in ("image", "mask"):
            pillow.image_from(np.atleast_3d(value)).save(file, "PNG", compress_level=1)
            return file.getvalue(), ".png", False
        if kind == "instances":  # Uncompressed, a dataset's masks would take many times the room of its images.
            np.savez_compressed(file, masks=value)
            return file.getvalue(), ".npz", False
        np.save(file, value, allow_pickle=False)
        return file.getvalue(), ".npy", False
