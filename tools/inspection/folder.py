"""A folder that names from a file cannot lead out of."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from ...dataset_format.errors import UsageError

_FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORBIDDEN_ON_WINDOWS = re.compile(r'[<>:"|?*]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$))', re.IGNORECASE)
_LONGEST_NAME, _DEEPEST_PATH = 255, 64  # Bytes, and folders.
_NAME_ERRORS = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EILSEQ, errno.EINVAL)


def safe_path(name: str) -> PurePosixPath:
    """A relative path without "..", whatever `name` holds. It has no parts if nothing of `name` is left."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    return PurePosixPath(*map(safe_name, parts[-_DEEPEST_PATH:]))


def safe_name(name: str) -> str:
    """One part of a path."""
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
    """It starts empty and only ever gets new plain files, so it holds no link to follow and nothing to overwrite."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.top_names: set[str] = set()

    def make_folder(self, name: str) -> None:
        self.top_names.add(name := safe_name(name))
        (self.root / name).mkdir(exist_ok=True)

    def create(self, *choices: PurePosixPath) -> tuple[PurePosixPath, IO[bytes]]:
        """Open the first of these safe paths that is free. The last is numbered until it is."""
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
    """If the block fails, what it wrote is removed."""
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
