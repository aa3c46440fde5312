"""The images of one folder or archive, by the folder that each lies in.

Which of a tree's folders are classes, and what to say of an arrangement that is probably not the intended one.
"""

from __future__ import annotations

import shlex
from abc import ABC, abstractmethod
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from .base import SourceError, Unreadable
from .names import IMAGE_EXTENSIONS, OTHER_EXTENSIONS, Names, extension_of, is_system_file, some, starts_as_image

HIDDEN_FOLDERS = "hidden or system folders"
SYSTEM_FILES = "system files"
OTHER_FILES = "files that are not images"

#: Enough of a file's start to tell an image by.
HEAD_SIZE = 16


class Tree(ABC):
    """Names are relative, with "/" between their parts. The top folder is ""."""

    is_archive = False
    is_shareable = True
    #: The folder of an archive that names are relative to.
    root = ""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Every folder, and for each of its images the name and the number by which `read` finds it.
        self.folders: dict[str, tuple[Names, array[int]]] = {"": (Names(), array("q"))}
        self.ignored: Counter[str] = Counter()
        self.unreadable: list[Unreadable] = []

    @abstractmethod
    def read(self, name: str, number: int) -> bytes:
        """One image's bytes. An exception marks that one sample as bad."""

    def close(self) -> None:  # noqa: B027 - optional.
        """Release what the tree holds open."""

    def add_folder(self, folder: str) -> None:
        while folder not in self.folders:
            self.folders[folder] = Names(), array("q")
            folder = folder.rpartition("/")[0]

    def add_image(self, folder: str, name: str, number: int = 0) -> None:
        self.add_folder(folder)
        names, numbers = self.folders[folder]
        names.append(name)
        numbers.append(number)

    def wants(self, name: str, read_head: Callable[[], bytes]) -> bool:
        """Whether a file is meant as an image; one that is not is counted. Only an unknown extension costs a read."""
        if is_system_file(name):
            self.ignored[SYSTEM_FILES] += 1
            return False
        extension = extension_of(name)
        if extension in IMAGE_EXTENSIONS:
            return True
        if extension not in OTHER_EXTENSIONS and not name.endswith("~") and starts_as_image(read_head()):
            return True
        self.ignored[OTHER_FILES] += 1
        return False

    def count_in(self, folder: str) -> int:
        return len(self.folders[folder][1])

    def images_in(self, folder: str) -> Iterator[tuple[str, int]]:
        """Full names and numbers, sorted. Of a name that an archive repeats the last counts, as in unpacking."""
        numbers = dict(zip(*self.folders[folder], strict=True))
        if repeats := self.count_in(folder) - len(numbers):
            self.ignored["older copies in the archive"] += repeats
        for name in sorted(numbers):
            yield joined(folder, name), numbers[name]


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_MASK_FOLDERS = {"masks", "mask", "annotations", "labels", "segmentationclass"}


class Arrangement:
    """A tree's classes, each with its folders in torchvision's order. A flat folder has no classes."""

    def __init__(self, tree: Tree, known_classes: Collection[str], is_alone: bool) -> None:
        self.tree = tree
        self.top = ""
        self.classes = self._folders_by_class()
        if not any(map(tree.count_in, tree.folders)):
            seen = ", ".join(f"{what}: {count:,}" for what, count in tree.ignored.items())
            raise SourceError(f"{tree.path} holds no images" + (f" (it has {seen})" if seen else ""))
        # An archive of a folder usually holds that folder, and not just what is in it.
        while tree.is_archive and not tree.root and len(self.classes) == 1 and not tree.count_in(self.top):
            [name] = self.classes
            holds_images = tree.count_in(joined(self.top, name)) == self._count(name)
            if name in known_classes or (holds_images and not is_alone):
                break
            self.top = joined(self.top, name)
            self.classes = self._folders_by_class()
        self.empty_classes = [name for name in self.classes if not self._count(name)]
        if len(self.empty_classes) == len(self.classes):
            self.classes, self.empty_classes = {}, []

    def key_start(self) -> int:
        """Where the key begins in an image's full name."""
        return len(self.top) + bool(self.top)

    def doubts(self) -> list[str]:
        path, doubts = self.tree.path, []
        by_lower_case = {name.lower(): name for name in self.classes}
        splits = [name for name in self.classes if name.lower() in _SPLITS]
        images, masks = by_lower_case.keys() & _IMAGE_FOLDERS, by_lower_case.keys() & _MASK_FOLDERS
        if len(splits) > 1 or (splits and len(self.classes) == 1):
            first, *others = sorted(splits, key=lambda name: (not name.lower().startswith("train"), name))
            commands = [f"write_dataset {self._naming(first)} {first}.stoker"]
            commands += [f"write_dataset {self._naming(n)} {n}.stoker --classes-from {first}.stoker" for n in others]
            doubts.append(
                f"{path} holds {some(splits)}, which look like splits but become classes. "
                f"To convert each on its own, run: {' && '.join(commands)}"
            )
        elif images and masks and not self.tree.is_archive:
            image_folder, mask_folder = by_lower_case[min(images)], by_lower_case[min(masks)]
            doubts.append(
                f"{path} holds {some([image_folder, mask_folder])}, which become classes. To pair images with "
                f"masks, run: write_dataset {self._naming(image_folder)} OUT.stoker --masks {self._naming(mask_folder)}"
            )
        elif len(self.classes) == 1 and len(folders := next(iter(self.classes.values()))) > 2:
            doubts.append(
                f"{path} has the one class {some(self.classes)}. If the folders in that are the classes, "
                f"run: write_dataset {self._naming(folders[0][self.key_start() :])} OUT.stoker"
            )
        if self.classes and (loose := self.tree.count_in(self.top)):
            doubts.append(f"{path} has images outside its class folders ({loose:,}), which are left out")
        if self.empty_classes:
            doubts.append(f"{path} has classes without images, which keep their labels: {some(self.empty_classes)}")
        return doubts

    def _naming(self, name: str) -> str:
        """The arguments that name one of the top folders as the source."""
        if self.tree.is_archive:
            root = joined(self.tree.root, joined(self.top, name))
            return f"{shlex.quote(str(self.tree.path))} --root {shlex.quote(root)}"
        return shlex.quote(str(self.tree.path / name))

    def _count(self, name: str) -> int:
        return sum(map(self.tree.count_in, self.classes[name]))

    def _folders_by_class(self) -> dict[str, list[str]]:
        classes, prefix = defaultdict(list), joined(self.top, "")
        for folder in sorted(self.tree.folders):
            if folder and folder.startswith(prefix):
                classes[folder[len(prefix) :].partition("/")[0]].append(folder)
        return dict(sorted(classes.items()))
