"""Folders of images as a source, with the order and the labels of torchvision's `ImageFolder`.

`ImageFolder` works on any `Tree`, so zip and tar archives use it too. `FolderTree` scans a folder on disk.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ....dataset_format.common.account import Remark
from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.progress import progress_bar
from ....fields.scalar_fields import IntField
from ..base import IndexedSource, Source, SourceOptions, Unreadable
from ..names import (
    Names,
    archive_stem,
    has_image_extension,
    head_of,
    is_hidden_folder,
    is_system_file,
    is_video_file,
    native,
    portable,
)
from ..tables.classes import label_names, numbered_classes, warn_of_numbered_classes
from .arrangement import Arrangement
from .masks import MaskFinder, check_sizes_match, mask_field
from .sidecars import Sidecars
from .tree import HIDDEN_FOLDERS, OTHER_FILES, Tree, joined, read_file

_LOOSE_IMAGES = Remark("warning", "left-out images outside class folders", "Move them into a class folder")
_EMPTY_ARCHIVES = Remark("ignored", "empty archives")
_BROKEN_LINKS = Remark("ignored", "broken hidden links")
#: ImageNet's training set has an archive for each class, which is named by the class's WordNet ID.
_WORDNET_ID = re.compile(r"n\d{8}")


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
        super().__init__({options.medium: options.medium_field()})
        self._trees, self._masks, self._apply_orientation = trees, masks, options.apply_orientation
        for tree in [*trees, *([masks.tree] if masks else [])]:
            self.unreadable += tree.unreadable
        if self.unreadable and not options.skip_bad:
            raise self.unreadable[0].as_error(any(tree.has_images for tree in trees))
        self._trees = trees = self._without_empty(trees)
        arrangements = [Arrangement(tree, options.classes or (), len(trees) == 1) for tree in trees]
        if options.videos and (masks or options.pairs):
            raise UsageError(f"{'--masks' if masks else '--pair'} is for images, but the samples are videos")
        self._sidecars = Sidecars(trees, options, self.account)
        self._consider_class_per_source(arrangements, options)
        labels = self._number_classes(arrangements, options)
        # A folder such as train/ around all images is no label, if a table of metadata has some.
        self._has_labels = len(labels) > 1 or (bool(labels) and not self._sidecars.has_labels)
        if self._has_labels:
            self.fields["label"] = IntField()
        if masks:
            self.fields["mask"] = mask_field(options, masks.examples())
        self.is_shareable = all(tree.is_shareable for tree in trees)
        self.keys = self._keys = Names()
        self._labels, self._numbers, self._mask_numbers = array("i"), array("q"), array("q")
        self._starts: list[int] = []
        self._parts: list[_Part] = []
        for arrangement, prefix in zip(arrangements, key_prefixes(trees), strict=True):
            self._add(arrangement, prefix, labels)
        self._sidecars.add_fields(self)
        self.label_tables = self._sidecars.label_tables
        if masks:
            self.account.merge(masks.finish())
        elif len(trees) == 2 and not labels and any("mask" in tree.path.name.lower() for tree in trees):
            self.warnings.append("both folders are stored as images. To pair images with masks, pass --masks FOLDER")

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        part = self._part_of(index)
        name = joined(part.top, self._keys[index][len(part.key_prefix) :])
        image: Any = part.tree.value_of(name, self._numbers[index])
        values: list[Any] = [image, self._labels[index]] if self._has_labels else [image]
        if self._masks is not None:
            values.append(self._masks.read(self._mask_numbers[index]))
            check_sizes_match(image, values[-1], self._apply_orientation)
        return (*values, *self._sidecars.values(index, part.tree))

    def scan(self, name: str) -> Iterator[tuple[str, Any]]:
        place = list(self.fields).index(name) - (1 + self._has_labels + (self._masks is not None))
        for index, key in enumerate(self._keys):
            with contextlib.suppress(UsageError):  # The writer meets the same error, and reports it.
                yield key, self._sidecars.values(index, self._part_of(index).tree)[place]

    def close(self) -> None:
        for tree in self._trees:
            tree.close()

    def _part_of(self, index: int) -> _Part:
        return self._parts[bisect_right(self._starts, index) - 1]

    def _without_empty(self, trees: Sequence[Tree]) -> Sequence[Tree]:
        """Programs that write a set of archives leave an empty one if all of its downloads failed."""
        kept = [tree for tree in trees if not tree.is_archive or tree.has_images or tree.others]
        for tree in trees:
            if kept and tree not in kept:
                self.account.add(_EMPTY_ARCHIVES, str(tree.path))
        return kept or trees

    def _consider_class_per_source(self, arrangements: list[Arrangement], options: SourceOptions) -> None:
        names = [archive_stem(portable(os.path.basename(os.path.abspath(each.tree.path)))) for each in arrangements]
        are_unlabelled = len(names) > 1 and not any(each.classes for each in arrangements)
        if options.class_per_source or (are_unlabelled and all(map(_WORDNET_ID.fullmatch, names))):
            for arrangement, name in zip(arrangements, names, strict=True):
                arrangement.make_one_class(name)
        elif are_unlabelled and not self._sidecars.has_labels:
            self.warnings.append(
                "the sources have no class folders. If each source is a class, pass --class-per-source"
            )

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
        given = numbered_classes(found) if options.numeric_labels else options.classes
        self.classes, labels = label_names(found, given, self.warnings)
        if given is None:
            warn_of_numbered_classes(labels, self.warnings)
        return labels

    def _add(self, arrangement: Arrangement, key_prefix: str, labels: dict[str, int]) -> None:
        tree, start = arrangement.tree, arrangement.key_start()
        self._starts.append(len(self))
        self._parts.append(_Part(tree, arrangement.top, key_prefix))
        self._sidecars.start_tree(tree)
        for class_name, folders in (arrangement.classes or {"": [arrangement.top]}).items():
            for folder in folders:
                for name, number in tree.images_in(folder):
                    self._keys.append(key_prefix + name[start:])
                    self._numbers.append(number)
                    self._labels.append(labels.get(class_name, 0))
                    self._sidecars.add(name)
                    if self._masks:
                        self._mask_numbers.append(self._masks.find(name[start:]))
        self.warnings += arrangement.doubts()
        self._sidecars.end_tree()
        self.account.merge(tree.account)
        if num_loose := arrangement.num_loose_images():
            loose = _LOOSE_IMAGES._replace(what=_LOOSE_IMAGES.what.replace("image", tree.medium))
            self.account.add(loose, joined(arrangement.top, min(tree.folders[arrangement.top][0])), num_loose)
        tree.folders.clear()
        tree.others.clear()


def key_prefixes(trees: Sequence[Tree]) -> list[str]:
    """What starts the keys of each tree, so that those of several stay apart."""
    if len(trees) == 1:
        return [""]
    names = [portable(tree.path.resolve().name) for tree in trees]
    are_distinct = len(set(names)) == len(names)
    return [f"{name}/" if are_distinct else f"{name}-{number}/" for number, name in enumerate(names)]


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    masks, others = scan_masks(options), [*filter(None, [options.masks]), *options.pairs.values()]
    return ImageFolder([FolderTree(path, options, others) for path in paths], options, masks)


def scan_masks(options: SourceOptions) -> MaskFinder | None:
    if options.masks is None:
        return None
    if not options.masks.is_dir():
        raise UsageError(f"--masks {options.masks} is not a folder")
    return MaskFinder(FolderTree(options.masks, options))


class FolderTree(Tree):
    """A folder on disk, with links followed. `leave_out` has folders to skip, such as that of the masks."""

    def __init__(self, path: Path, options: SourceOptions, leave_out: Sequence[Path] = ()) -> None:
        super().__init__(path, options)
        self._root = os.path.realpath(path)
        self._left_out = set(map(os.path.realpath, leave_out))
        # The folders still to scan, each with the real paths of its ancestors, by which a loop of links is found.
        self._pending: list[tuple[str, tuple[str, ...]]] = [("", (self._root,))]
        with progress_bar("scanning", None, options.progress, " files") as bar:
            while self._pending:
                self._scan(*self._pending.pop(), bar)
        self.unreadable.sort()

    def read(self, name: str, number: int) -> bytes:
        return read_file(os.path.join(self._root, native(name)))

    def value_of(self, name: str, number: int) -> bytes | str:
        """A video is given by its path, so that it need not fit in memory."""
        return os.path.join(self._root, native(name)) if self.takes_videos else self.read(name, number)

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
                self.account.add(_BROKEN_LINKS, joined(folder, name))
                return None
            # A broken link is always reported, because it may lead to a whole class on a disk that is not mounted.
            return f"it is a link to {os.readlink(entry.path)}, which is missing or a loop ({error.strerror})"
        if entry.is_dir():
            return self._take_folder(joined(folder, name), entry.path, mode is not None, trail)
        is_file = entry.is_file() if mode is None else stat.S_ISREG(mode)
        if is_file:
            self.add_file(folder, name, 0, partial(head_of, entry.path))
        elif (is_video_file if self.takes_videos else has_image_extension)(name) and not is_system_file(
            name
        ):  # Reading a pipe would wait for ever.
            return "it is a pipe, a socket or a device, and not a file"
        else:
            self.account.add(OTHER_FILES, joined(folder, name))
        return None

    def _take_folder(self, folder: str, path: str, is_link: bool, trail: tuple[str, ...]) -> str | None:
        if is_hidden_folder(folder.rpartition("/")[2]):
            self.account.add(HIDDEN_FOLDERS, folder)
            return None
        real = os.path.realpath(path) if is_link else path
        if is_link and any(Path(visited).is_relative_to(real) for visited in trail):
            return f"it is a link back to {real}, which makes a loop. Remove the link"
        if real not in self._left_out:
            self._pending.append((folder, (*trail, real)))
        return None
