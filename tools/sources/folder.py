"""Folders of images as a source, with the order and the labels of torchvision's `ImageFolder`.

`ImageFolder` works on any `Tree`, so zip and tar archives use it too. `FolderTree` scans a folder on disk.
"""

from __future__ import annotations

import os
import stat
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.progress import progress_bar
from ...fields.scalar_fields import IntField
from .base import IndexedSource, Source, SourceOptions, Unreadable
from .classes import label_names
from .masks import MaskFinder, check_sizes_match, mask_field
from .names import Names, is_hidden_folder, is_system_file, native, portable
from .tree import HEAD_SIZE, HIDDEN_FOLDERS, Arrangement, Tree, joined


class _Part(NamedTuple):
    """One of the trees of an `ImageFolder`: the folder in it that holds the classes, and the start of its keys."""

    tree: Tree
    top: str
    key_prefix: str


class ImageFolder(IndexedSource):
    """The images of one or more trees, each with its relative path as its key.

    Several trees are stored one after the other and share their classes. Each key then starts with its tree's name.
    """

    def __init__(self, trees: Sequence[Tree], options: SourceOptions, masks: MaskFinder | None = None) -> None:
        super().__init__({"image": options.image_field()})
        self._trees, self._masks, self._apply_orientation = trees, masks, options.apply_orientation
        for tree in [*trees, *([masks.tree] if masks else [])]:
            self.unreadable += tree.unreadable
        if self.unreadable and not options.skip_bad:
            raise self.unreadable[0].as_error(any(tree.count_in(folder) for tree in trees for folder in tree.folders))
        arrangements = [Arrangement(tree, options.classes or (), len(trees) == 1) for tree in trees]
        labels = self._number_classes(arrangements, options)
        if labels:
            self.fields["label"] = IntField()
        if masks:
            self.fields["mask"] = mask_field(options, masks.examples())
        self.is_shareable = all(tree.is_shareable for tree in trees)
        self.keys = self._keys = Names()
        self._labels, self._numbers, self._mask_numbers = array("i"), array("q"), array("q")
        self._starts: list[int] = []
        self._parts: list[_Part] = []
        for arrangement, prefix in zip(arrangements, _key_prefixes(trees), strict=True):
            self._add(arrangement, prefix, labels)
        if masks:
            self.ignored += masks.finish()
        elif len(trees) == 2 and not labels and any("mask" in tree.path.name.lower() for tree in trees):
            self.warnings.append("both folders are stored as images. To pair images with masks, pass --masks FOLDER")

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        part = self._parts[bisect_right(self._starts, index) - 1]
        name = joined(part.top, self._keys[index][len(part.key_prefix) :])
        image = part.tree.read(name, self._numbers[index])
        values = (image, self._labels[index]) if "label" in self.fields else (image,)
        if self._masks is None:
            return values
        mask = self._masks.read(self._mask_numbers[index])
        check_sizes_match(image, mask, self._apply_orientation)
        return (*values, mask)

    def close(self) -> None:
        for tree in self._trees:
            tree.close()

    def _number_classes(self, arrangements: list[Arrangement], options: SourceOptions) -> dict[str, int]:
        flat = [each.tree.path for each in arrangements if not each.classes]
        if len(flat) == len(arrangements):
            return {}
        if flat:
            raise UsageError(f"{flat[0]} has no class folders, but other sources have. Convert it on its own")
        # An empty class folder gets a label, as in torchvision, but `--classes-from` need not list it.
        found = {
            name
            for each in arrangements
            for name in each.classes.keys() - (each.empty_classes if options.classes is not None else ())
        }
        self.classes, labels = label_names(found, options.classes, self.warnings)
        return labels

    def _add(self, arrangement: Arrangement, key_prefix: str, labels: dict[str, int]) -> None:
        tree, start = arrangement.tree, arrangement.key_start()
        self._starts.append(len(self))
        self._parts.append(_Part(tree, arrangement.top, key_prefix))
        for class_name, folders in (arrangement.classes or {"": [arrangement.top]}).items():
            for folder in folders:
                for name, number in tree.images_in(folder):
                    self._keys.append(key_prefix + name[start:])
                    self._numbers.append(number)
                    self._labels.append(labels.get(class_name, 0))
                    if self._masks:
                        self._mask_numbers.append(self._masks.find(name[start:]))
        self.warnings += arrangement.doubts()
        self.ignored += tree.ignored
        if arrangement.classes:
            self.ignored["images outside class folders"] += tree.count_in(arrangement.top)
        tree.folders.clear()


def _key_prefixes(trees: Sequence[Tree]) -> list[str]:
    if len(trees) == 1:
        return [""]
    names = [portable(tree.path.resolve().name) for tree in trees]
    are_distinct = len(set(names)) == len(names)
    return [f"{name}/" if are_distinct else f"{name}-{number}/" for number, name in enumerate(names)]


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
    """A folder on disk, with links followed. `leave_out` is a folder to skip, such as that of the masks."""

    def __init__(self, path: Path, options: SourceOptions, leave_out: Path | None = None) -> None:
        super().__init__(path)
        self._root = os.path.realpath(path)
        self._left_out = leave_out and os.path.realpath(leave_out)
        # The folders still to scan, each with the real paths of its ancestors, by which a loop of links is found.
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
        """Record one entry of a folder. Return what is wrong with it, or None."""
        try:
            mode = entry.stat().st_mode if entry.is_symlink() else None
        except OSError as error:
            if is_hidden_folder(name) or is_system_file(name):
                self.ignored["broken hidden links"] += 1
                return None
            # A broken link is always reported, because it may lead to a whole class on a disk that is not mounted.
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
