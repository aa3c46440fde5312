"""Finding the files that a table names."""

from __future__ import annotations

import os
import posixpath
import unicodedata
from pathlib import Path
from typing import Any

from ...dataset_format.errors import UsageError
from .base import SourceOptions
from .names import composed, has_image_extension, native

_USUAL_EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".tif", ".webp")


class PathFinder:
    """Paths start from `--root`, or else from the table's own folder."""

    def __init__(self, table: Path, options: SourceOptions) -> None:
        if options.root is not None and not os.path.isdir(options.root):
            raise UsageError(f"--root {options.root} is not a folder")
        self._root = os.path.abspath(table.parent if options.root is None else options.root)

    def find(self, written: Any) -> tuple[str, str]:
        """The sample's key, and the file's path on this machine."""
        if not isinstance(written, str | int) or written == "":
            raise UsageError("it names no image")
        written = str(written)
        if "://" in written:
            raise UsageError(f"{written} is a URL. Download the images, and list their paths")
        name = posixpath.normpath(written.replace("\\", "/"))
        spellings = dict.fromkeys([name, composed(name), unicodedata.normalize("NFD", name), written])
        for extension in ("", *(() if has_image_extension(name) else _USUAL_EXTENSIONS)):
            for spelling in spellings:
                if os.path.isfile(path := os.path.join(self._root, native(spelling + extension))):
                    return spelling + extension, path
        raise UsageError(f"there is no file '{name}' in {self._root}. --root names the folder that paths start from")
