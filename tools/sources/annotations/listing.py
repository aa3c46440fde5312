"""What YOLO and Pascal VOC share: a folder or archive with a file of annotations for each image, and with splits."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from abc import abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ....dataset_format.common.account import Remark
from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.progress import progress_bar
from ..base import SourceError, SourceOptions, Unreadable
from ..folders.folder import key_prefixes
from ..folders.sidecars import folder_patterns, text_of
from ..folders.tree import OTHER_FILES, Tree, joined
from ..names import IMAGE_FOLDERS, SPLITS, Names, extension_of, some, without_extension
from .objects import AnnotatedImages, Pickles

_SPLIT_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}

_OTHER_SPLITS = Remark("ignored", "images that are not in this split")
_NO_SAMPLES = Remark("ignored", "images outside the folders of images")
_SHARED_FILE = Remark("warning", "images that differ from another only in their extension, and get its annotations too")
_UNANNOTATED = Remark("warning", "images without a file of annotations, which get no objects")


def stem_of(name: str) -> str:
    """A file's name without its folder and its extension."""
    return without_extension(name).rpartition("/")[2]


def split_of(name: str) -> str | None:
    """The split that a path names, such as "val" for images/val2017 and for valid/images."""
    word = next((word for word in re.findall("[a-z]+", name.lower()) if word in SPLITS), None)
    return word and _SPLIT_SYNONYMS.get(word, word)


def innermost_split(path: str) -> str | None:
    """The split that the last part of a path to name one names, such as "val" for train_data/val/images."""
    return next(filter(None, map(split_of, reversed(path.split("/")))), None)


class Listing:
    """The files of a tree by name. `top` is the folder that holds them all, such as an archive's outer one."""

    def __init__(self, tree: Tree, options: SourceOptions) -> None:
        self.tree, self._encoding = tree, options.encoding
        #: Each image and each other file, with the number by which the tree reads it.
        self.images = dict(sorted(pair for folder in tree.folders for pair in tree.images_in(folder)))
        self.others = {
            joined(folder, name): number
            for folder, listed in sorted(tree.others.items())
            for name, number in sorted(zip(*listed, strict=True))
        }
        if not self.images:
            raise SourceError(f"{tree.path} holds no images. Give the folder that has both them and their annotations")
        self.top = posixpath.commonpath({posixpath.dirname(name) for name in (*self.images, *self.others)})
        #: The files that were read, or are accounted for as annotations.
        self.used: set[str] = set()
        tree.folders.clear()
        tree.others.clear()

    def place(self, name: str) -> str:
        """A file's name in a message."""
        return f"{self.tree.path}/{name}"

    def text(self, name: str) -> str:
        self.used.add(name)
        return text_of(self.tree.read(name, self.others[name]), self._encoding, self.place(name))

    def lines(self, name: str) -> list[str]:
        return list(filter(None, map(str.strip, self.text(name).splitlines())))

    def with_extension(self, *extensions: str) -> list[str]:
        return [name for name in self.others if extension_of(name) in extensions]

    def companions(self, images: Iterable[str], files: Iterable[str], usual: Collection[str]) -> dict[str, str]:
        """Find each image's file among `files`: the one with its stem, in the folder that goes with the image's.

        `usual` has the names of such folders. For images/train that is labels/train, or else images/train itself, or
        else any other folder in the place of "images".
        """
        by_folder: dict[str, dict[str, str]] = defaultdict(dict)
        for name in files:
            by_folder[posixpath.dirname(name)][stem_of(name)] = name
        named, unnamed = defaultdict(list), defaultdict(list)
        for folder in by_folder:
            for pattern in folder_patterns(folder):
                unnamed[pattern].append(folder)
            for pattern in folder_patterns(folder, usual):
                named[pattern].append(folder)
        found: dict[str, str] = {}
        for folder, names in _by_folder(images).items():
            homes = [home for pattern in [*folder_patterns(folder), joined(folder, "*")] for home in named[pattern]]
            homes += [folder, *(home for each in folder_patterns(folder, IMAGE_FOLDERS) for home in unnamed[each])]
            for stems in (by_folder.get(home, {}) for home in homes):
                if pairs := {name: stems[stem] for name in names if (stem := stem_of(name)) in stems}:
                    found |= pairs
                    break
        return found


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for name in names:
        folders[posixpath.dirname(name)].append(name)
    return folders


class ListedImages(AnnotatedImages):
    """The images of one split of some trees. A subclass says which files annotate them, and parses those."""

    #: The extension of the files of annotations, and the usual names of their folder.
    _extension: str
    _usual_folders = ("labels", "annotations")
    #: False for a dataset that has only masks.
    _expects_annotations = True

    def __init__(self, trees: Sequence[Tree], options: SourceOptions) -> None:
        super().__init__(options)
        self._trees, self.is_shareable = trees, all(tree.is_shareable for tree in trees)
        #: For each sample: the number of its tree, its image's name and number there, and what `_parse` gave.
        self._homes, self._names, self._numbers, self._parsed = array("i"), Names(), array("q"), Pickles()

    @abstractmethod
    def _parse(self, listing: Listing, name: str) -> Any:
        """Read a file of annotations. Return None if it is some other file, and raise a `UsageError` if it is bad."""

    def close(self) -> None:
        for tree in self._trees:
            tree.close()

    def _read_image(self, index: int) -> bytes:
        return self._trees[self._homes[index]].read(self._names[index], self._numbers[index])

    def _find_annotations(self, listing: Listing, images: Sequence[str]) -> dict[str, str | None]:
        """Each image that can be a sample, with its file. Beside images/, a folder such as masks/ has no samples."""
        files = listing.with_extension(self._extension)
        usual = [name for name in images if IMAGE_FOLDERS & set(name.lower().split("/")[:-1])]
        for candidates in (usual, images):
            if found := listing.companions(candidates, files, self._usual_folders):
                return {name: found.get(name) for name in candidates}
        return dict.fromkeys(usual or images)

    def _splits_by_folder(self, images: Iterable[str]) -> dict[str, list[str]]:
        """A folder around all the images, such as train_data, names their split only if none inside it does."""
        folders = _by_folder(images)
        outer = posixpath.commonpath(folders) if folders else ""
        named = {folder: split_of(folder.removeprefix(outer)) for folder in folders}
        rest = None if any(named.values()) else innermost_split(outer)
        splits: dict[str, list[str]] = defaultdict(list)
        for folder, names in folders.items():
            splits[named[folder] or rest or "other"] += names
        return splits

    def _add_samples(
        self, listings: Sequence[Listing], files: Sequence[Mapping[str, str | None]], chosen: Sequence[list[str]]
    ) -> Iterator[tuple[Listing, str, Any]]:
        """Add the chosen images, and yield each with what `_parse` gave. `files` is from `_find_annotations`."""
        with progress_bar("reading", sum(map(len, chosen)), self._options.progress, " annotations") as bar:
            for home, prefix in enumerate(key_prefixes(self._trees)):
                listing, missing, taken = listings[home], set(), set()
                for name in dict.fromkeys(chosen[home]):
                    bar.update()
                    if name in listing.images:
                        file = files[home].get(name)
                        self.account.add(_SHARED_FILE, name, total=file is not None and file in taken)
                        taken.add(file)
                        yield listing, name, self._add(listing, home, prefix, name, file)
                    else:
                        missing.add(stem_of(name))
                        cause = f"the split lists it, but {listing.tree.path} has no such image. Add it, or unlist it"
                        self.unreadable.append(Unreadable(name, cause))
                self._find_orphans(listing, files[home], chosen[home], missing)

    def _add(self, listing: Listing, home: int, prefix: str, name: str, file: str | None) -> Any:
        key, parsed = prefix + name.removeprefix(joined(listing.top, "")), None
        try:
            parsed = None if file is None else self._parse(listing, file)
            self.account.add(_UNANNOTATED, key, total=parsed is None and self._expects_annotations)
        except UsageError as error:
            self._problems[len(self)] = str(error)
        self._keys.append(key)
        self._homes.append(home)
        self._names.append(name)
        self._numbers.append(listing.images[name])
        self._parsed.append(parsed)
        listing.used.add(name)
        return parsed

    def _find_orphans(
        self, listing: Listing, files: Mapping[str, str | None], chosen: list[str], missing: set[str]
    ) -> None:
        """Find the annotations without an image, in the folders that the split's annotations are in."""
        folders = {posixpath.dirname(file) for name in chosen if (file := files.get(name))}
        listing.used.update(filter(None, files.values()))
        for name in listing.with_extension(self._extension):
            if name in listing.used or posixpath.dirname(name) not in folders or stem_of(name) in missing:
                continue
            try:
                is_orphan = self._parse(listing, name) is not None
            except UsageError:
                is_orphan = False  # It is a text such as README.txt.
            if is_orphan:
                cause = f"there is no image named '{stem_of(name)}' for these annotations. Add it, or remove the file"
                self.unreadable.append(Unreadable(listing.place(name), cause))
            else:
                listing.used.discard(name)

    def _account_for_rest(self, listings: Sequence[Listing], files: Sequence[Mapping[str, str | None]]) -> None:
        for listing, candidates in zip(listings, files, strict=True):
            self.unreadable += listing.tree.unreadable
            self.account.merge(listing.tree.account)
            for name in (*listing.images, *listing.others):
                if name not in listing.used:
                    is_image = name in listing.images
                    self.account.add(
                        _OTHER_SPLITS if name in candidates else _NO_SAMPLES if is_image else OTHER_FILES, name
                    )


def choose_split(
    splits: Sequence[Mapping[str, list[str]]], paths: Sequence[Path], options: SourceOptions
) -> list[list[str]]:
    """Each source's files in the split that `--split` names. Splits with the same files need no choice."""
    names, wanted = list(dict.fromkeys(name for each in splits for name in each)), options.split
    if wanted is None:
        distinct = {repr([sorted(each.get(name, ())) for each in splits]) for name in names}
        if len(distinct) > 1:
            commands = " && ".join(_command_for(name, paths, options) for name in names)
            raise UsageError(f"{paths[0]} has the splits {some(names, 10)}. To convert each, run: {commands}")
        return [each.get(names[0], []) for each in splits]
    matches = [name for name in names if _plain(name) == _plain(wanted)]
    if not matches:
        raise UsageError(f"--split names '{wanted}', but the splits of {paths[0]} are {some(names, 10)}")
    return [each.get(wanted if wanted in names else matches[0], []) for each in splits]


def _command_for(split: str, paths: Sequence[Path], options: SourceOptions) -> str:
    flags = {"--annotations": options.annotations, "--root": options.root, "--split": split}
    words = [word for flag, value in flags.items() if value is not None for word in (flag, value)]
    output = f"{split.replace('/', '-').lower()}.stoker"
    return shlex.join(["write_dataset", *map(os.fspath, paths), output, *words])


def _plain(split: str) -> str:
    return _SPLIT_SYNONYMS.get(split.lower(), split.lower())
