"""Zip archives of an ImageFolder. Each worker reads its members from the archive itself."""

from __future__ import annotations

import os
import stat
from array import array
from functools import partial
from pathlib import Path

from ...dataset_format.errors import UsageError
from ...dataset_format.limits import check_expansion
from ...dataset_format.progress import progress_bar
from .archive import ArchiveTree, clean_name
from .base import Source, SourceError, SourceOptions
from .folder import scan_masks
from .image_folder import ImageFolder
from .zip_format import Entry, Place, read_directory, read_member

_PLACE_LENGTH = len(Place._fields)
_SPREADSHEET_PARTS = {"xl/workbook.xml", "META-INF/manifest.xml"}


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    masks = scan_masks(options)
    return ImageFolder([ZipTree(path, options) for path in paths], options, masks)


class ZipTree(ArchiveTree):
    def __init__(self, path: Path, options: SourceOptions) -> None:
        super().__init__(path, options)
        self._absolute_path = os.path.abspath(path)
        self._places = array("q")
        archive_size, unpacked = os.path.getsize(path), 0
        with open(path, "rb") as file, progress_bar("scanning", None, options.progress, " files") as bar:
            try:
                for entry in read_directory(file):
                    # The sum also catches members that overlap, each of which looks harmless.
                    unpacked += entry.place.size
                    check_expansion(entry.place.size, entry.place.packed_size, f"{path}: {entry.name}")
                    check_expansion(unpacked, archive_size, str(path))
                    self._take(entry)
                    bar.update()
            except UsageError:
                raise
            except ValueError as error:
                raise SourceError(f"{path} is not a whole zip archive: {error}. Copy or download it again") from None
        self.finish()

    def read(self, name: str, number: int) -> bytes:
        return self._read(Place(*self._places[number * _PLACE_LENGTH : (number + 1) * _PLACE_LENGTH]))

    def _read(self, place: Place) -> bytes:
        with open(self._absolute_path, "rb") as file:  # Forked workers would share the position of one handle.
            return read_member(file, place)

    def _take(self, entry: Entry) -> None:
        name = clean_name(entry.name)
        if name in _SPREADSHEET_PARTS:
            raise SourceError(f"{self.path} is a spreadsheet. Save it as CSV to use it as a manifest")
        if entry.name.endswith(("/", "\\")):
            self.take_folder(name)
        elif stat.S_ISLNK(entry.mode):
            self.take_link(name, self._peek(entry.place).decode(errors="surrogateescape"), is_relative=True)
        elif self.take_file(name, len(self._places) // _PLACE_LENGTH, partial(self._peek, entry.place)):
            self._places.extend(entry.place)

    def _peek(self, place: Place) -> bytes:
        """The bytes of a member that may well be no image, unless it is too large to be read on the chance."""
        try:
            return self._read(place) if place.size <= 64 << 20 else b""
        except UsageError:
            return b""
