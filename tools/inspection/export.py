"""A dataset as plain files again."""

from __future__ import annotations

import io
import json
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from ...dataset_format.errors import UsageError
from ...dataset_format.progress import progress_bar
from ...dataset_format.sample import StoredSample
from ...fields.image import pillow
from ...fields.image.record import RAW
from .contents import Contents, as_array, plain
from .folder import ExportFolder, export_folder, safe_name, safe_path
from .table import TABLE_NAMES, open_table

_CLASS_LIST = "classes.json"
_FILE_TYPES = ("image", "mask", "bytes", "array", "tensor")
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe")


def export(contents: Contents, path: str, progress: bool) -> dict[str, Any]:
    """Write a file for each image, mask, array and bytes value, and a table of all else."""
    storage = contents.storage
    names = [contents.entries[number].name for number in contents.fields]
    key_column = next(name for name in ("_" * count + "key" for count in range(len(names) + 1)) if name not in names)
    has_keys, classes = storage.description.has_keys, storage.description.classes or []
    with export_folder(path) as folder:
        files, needs_table = _Files(contents, folder), not _are_told_by_folders(classes)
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
                needs_table = needs_table or not _is_told_by_path(contents, sample, row)
                bar.update()
        tables = list(TABLE_NAMES) if needs_table else []
        if not needs_table:  # An ImageFolder comes back as it was. Without its empty classes, labels would shift.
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


def _are_told_by_folders(classes: list[str]) -> bool:
    """Whether folders of these names would get the same labels again."""
    return classes == sorted(set(map(safe_name, classes)))


def _is_told_by_path(contents: Contents, sample: StoredSample, row: dict[int, Any]) -> bool:
    if len(contents.images) != 1 or row.keys() - {contents.label, *contents.images}:
        return False
    folders = PurePosixPath(row[contents.images[0]]).parent.parts
    return contents.label is None or folders[:1] == (contents.class_of(sample),)


class _Files:
    def __init__(self, contents: Contents, folder: ExportFolder) -> None:
        self._contents, self._folder = contents, folder
        self.numbers = contents.of_type(*_FILE_TYPES)

    def write(self, sample: StoredSample, number: int, key: str | None) -> str:
        """Returns the file's path within the folder."""
        data, suffix, is_source = self._encode(sample, number)
        home = PurePosixPath(safe_name(self._contents.entries[number].name) if len(self.numbers) > 1 else "")
        numbered = f"{sample.position:0{len(str(len(self._contents.storage)))}}{suffix}"
        path, class_name = safe_path(key or ""), self._contents.class_of(sample)
        if not path.parts:
            path = PurePosixPath(safe_name(class_name) if class_name else "", numbered)
        elif not (is_source and number == self.numbers[0] and path.suffix):
            path = self._with_suffix(path, suffix)
        twin = path.with_name(safe_name(f"{path.stem}-{numbered}"))
        path, file = self._folder.create(home / path, home / twin, PurePosixPath(numbered))
        with file:
            file.write(data)
        return str(path)

    def _with_suffix(self, path: PurePosixPath, suffix: str) -> PurePosixPath:
        if path.suffix.lower() in (_JPEG_SUFFIXES if suffix == ".jpg" else (suffix,)):
            return path
        is_image_name = path.suffix.lower() in Image.registered_extensions()
        renamed = path.with_name(safe_name((path.stem if is_image_name else path.name) + suffix))
        if is_image_name and hash(str(renamed).casefold()) in self._hashes_of_keys:
            return path.with_name(safe_name(path.name + suffix))  # That name belongs to another sample.
        return renamed

    @cached_property
    def _hashes_of_keys(self) -> set[int]:
        return {hash(str(safe_path(sample.key() or "")).casefold()) for sample in self._contents.storage.scan()}

    def _encode(self, sample: StoredSample, number: int) -> tuple[bytes, str, bool]:
        """A value as a file, that file's usual suffix, and whether it is the very file that was converted."""
        kind, record, file = self._contents.entries[number].type, sample.record(number), io.BytesIO()
        if kind == "image" and record["codec"] != RAW:
            data = sample.read(record["data_ptr"]).tobytes()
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
        np.save(file, value, allow_pickle=False)
        return file.getvalue(), ".npy", False
