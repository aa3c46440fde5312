"""Temporary files for compressed sources that workers must read in any order."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class UnpackedFiles:
    """They have names, so that any worker can open them, and last as long as this object does in this process."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def create(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="stoker-"))
            weakref.finalize(self, _remove, self._folder, os.getpid())
        descriptor, name = tempfile.mkstemp(dir=self._folder)
        os.close(descriptor)
        return Path(name)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker that ends must leave it to the others.
        shutil.rmtree(folder, ignore_errors=True)
