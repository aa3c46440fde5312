"""Folders of images."""

from __future__ import annotations

import os
import stat
from functools import partial
from pathlib import Path
from typing import Any

from ...dataset_format.errors import UsageError
from ...dataset_format.progress import progress_bar
from .base import Source, SourceOptions, Unreadable
from .image_folder import ImageFolder
from .masks import MaskFinder
from .names import is_hidden_folder, is_system_file, native, portable
from .tree import HEAD_SIZE, HIDDEN_FOLDERS, Tree, joined


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    masks = scan_masks(options)
    return ImageFolder([FolderTree(path, options, options.masks) for path in paths], options, masks)


def scan_masks(options: SourceOptions) -> MaskFinder | None:
    if options.masks is None:
        return None
    if not options.masks.is_dir():
        raise UsageError(f"--masks {options.masks} is not a folder")
    return MaskFinder(FolderTree(options.masks, options))


class FolderTree(Tree):
    """A folder, with links followed. `leave_out` is a folder that may lie inside it and is no class."""

    def __init__(self, path: Path, options: SourceOptions, leave_out: Path | None = None) -> None:
        super().__init__(path)
        self._root = os.path.realpath(path)
        self._left_out = leave_out and os.path.realpath(leave_out)
        # Each folder comes with the real paths of those that led to it, which a link must not lead back to.
        self._pending: list[tuple[str, tuple[str, ...]]] = [("", (self._root,))]
        with progress_bar("scanning", None, options.progress, " files") as bar:
            while self._pending:
                self._scan(*self._pending.pop(), bar)
        self.unreadable.sort()

    def read(self, name: str, number: int) -> bytes:
        try:
            with open(os.path.join(self._root, native(name)), "rb") as file:
                return file.read()
        except OSError as error:
            raise UsageError(f"it cannot be read: {error.strerror}") from None

    def _scan(self, folder: str, trail: tuple[str, ...], bar: Any) -> None:
        self.add_folder(folder)
        try:
            with os.scandir(trail[-1]) as entries:
                for entry in entries:
                    name = portable(entry.name)
                    if cause := self._take(folder, name, entry, trail):
                        self.unreadable.append(Unreadable(str(self.path / native(folder) / entry.name), cause))
                    bar.update()
        except OSError as error:
            self.unreadable.append(Unreadable(str(self.path / native(folder)), f"cannot list it: {error.strerror}"))

    def _take(self, folder: str, name: str, entry: os.DirEntry[str], trail: tuple[str, ...]) -> str | None:
        """File an entry, or say what is wrong with it."""
        try:
            mode = entry.stat().st_mode if entry.is_symlink() else None
        except OSError as error:
            if is_hidden_folder(name) or is_system_file(name):
                self.ignored["broken hidden links"] += 1
                return None
            # Whatever its name, it may stand for a whole class on a disk that is not mounted.
            return f"it is a link to {os.readlink(entry.path)}, which is missing or a loop ({error.strerror})"
        if entry.is_dir():
            return self._take_folder(joined(folder, name), entry.path, mode is not None, trail)
        is_file = entry.is_file() if mode is None else stat.S_ISREG(mode)
        if self.wants(name, partial(_head, entry.path) if is_file else bytes):
            if not is_file:  # Reading a pipe would wait for ever.
                return "it is a pipe, a socket or a device, and not a file"
            self.add_image(folder, name)
        return None

    def _take_folder(self, folder: str, path: str, is_link: bool, trail: tuple[str, ...]) -> str | None:
        if is_hidden_folder(folder.rpartition("/")[2]):
            self.ignored[HIDDEN_FOLDERS] += 1
            return None
        real = os.path.realpath(path) if is_link else path
        if is_link and any(Path(visited).is_relative_to(real) for visited in trail):
            return f"it is a link back to {real}, which makes a loop. Remove the link"
        if real != self._left_out:
            self._pending.append((folder, (*trail, real)))
        return None


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(HEAD_SIZE)
    except OSError:
        return b""
