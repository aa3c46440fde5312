"""The listing of a folder or an archive, and the rules that say which of its folders are classes."""

from __future__ import annotations

import posixpath
import shlex
from abc import ABC, abstractmethod
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ...dataset_format.common.errors import UsageError
from .base import SourceError, SourceOptions, Unreadable
from .names import (
    IMAGE_EXTENSIONS,
    OTHER_EXTENSIONS,
    Names,
    extension_of,
    has_image_extension,
    is_hidden_folder,
    is_system_file,
    portable,
    some,
    starts_as_image,
)

HIDDEN_FOLDERS = "hidden or system folders"
SYSTEM_FILES = "system files"
OTHER_FILES = "files that are not images"

#: The number of bytes at the start of a file that show whether it is an image.
HEAD_SIZE = 16

_MOST_LINKS_IN_A_ROW = 40

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_MASK_FOLDERS = {"masks", "mask", "annotations", "labels", "segmentationclass"}


class Tree(ABC):
    """The images of one folder or archive, grouped by the folder that each is in.

    Names are relative and use "/" on every system. The top folder's name is "".
    """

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
        """Whether a file is an image. Any other file is counted in `ignored`.

        `read_head` is called only if the extension does not tell.
        """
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
        """Yield each image's full name and number, sorted. If an archive repeats a name, the last copy counts."""
        numbers = dict(zip(*self.folders[folder], strict=True))
        if repeats := self.count_in(folder) - len(numbers):
            self.ignored["older copies in the archive"] += repeats
        for name in sorted(numbers):
            yield joined(folder, name), numbers[name]


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def clean_name(name: str) -> str:
    """A member's name without "./", "..", a leading "/" or Windows' backslashes."""
    return posixpath.normpath("/" + name.replace("\\", "/").lstrip("/"))[1:]


class ArchiveTree(Tree):
    """What zip and tar archives share: `--root`, hidden folders and links.

    A subclass calls `take_folder`, `take_file` or `take_link` for each member, and then `finish`.
    """

    is_archive = True

    def __init__(self, path: Path, options: SourceOptions) -> None:
        super().__init__(path)
        self.root = clean_name(portable(options.root or ""))
        self._prefix = joined(self.root, "")
        self._hidden: set[str] = set()
        self._others: set[str] = set()
        self._links: dict[str, str] = {}

    def take_folder(self, name: str) -> None:
        if self._is_visible(name):
            self.add_folder(name[len(self._prefix) :])

    def take_file(self, name: str, number: int, read_head: Callable[[], bytes]) -> bool:
        """Record a member. Return whether it is an image, which `read` must later find by `number`."""
        folder, _, own_name = name.rpartition("/")
        if not self._is_visible(folder):
            return False
        self.add_folder(folder[len(self._prefix) :])
        if is_wanted := self.wants(own_name, read_head):
            self.add_image(folder[len(self._prefix) :], own_name, number)
        return is_wanted

    def take_link(self, name: str, target: str, is_relative: bool) -> None:
        """Record a link. It can only lead to another member, never to a file outside the archive."""
        folder, _, own_name = name.rpartition("/")
        if self._is_visible(folder) and not is_system_file(own_name):
            self._links[name] = posixpath.normpath(posixpath.join(folder, target)) if is_relative else target

    def refuse(self, name: str, cause: str) -> None:
        self.unreadable.append(Unreadable(f"{self.path}: {name}", cause))

    def finish(self) -> None:
        if self._hidden:
            self.ignored[HIDDEN_FOLDERS] += len(self._hidden)
        if self.root and len(self.folders) == 1 and not self.count_in("") and not self._links:
            raise UsageError(f"{self.path} has no images under --root {self.root}. It has {some(sorted(self._others))}")
        if self._links:
            self._resolve_links()

    def _resolve_links(self) -> None:
        targets = set(self._links.values())
        numbers = {
            full_name: number
            for folder, images in self.folders.items()
            for name, number in zip(*images, strict=True)
            if (full_name := self._prefix + joined(folder, name)) in targets
        }
        for link, target in self._links.items():
            for _ in range(_MOST_LINKS_IN_A_ROW):
                target = self._links.get(target, target)
            folder, _, name = link[len(self._prefix) :].rpartition("/")
            if target in numbers:
                self.add_image(folder, name, numbers[target])
            elif has_image_extension(name) or "." not in name:
                self.refuse(link, f"it is a link to {target}, which is no image in the archive. Pack what it leads to")
            else:
                self.ignored["links"] += 1

    def _is_visible(self, folder: str) -> bool:
        """Whether a folder is under `--root` and is not hidden. Other folders are remembered for messages."""
        if not (folder + "/").startswith(self._prefix):
            if folder and len(self._others) < 100:
                self._others.add("/".join(folder.split("/")[: self.root.count("/") + 1]))
            return False
        inner = folder[len(self._prefix) :]
        if inner in self.folders:
            return True
        parts = inner.split("/")
        hidden = next((depth for depth, part in enumerate(parts) if is_hidden_folder(part)), None)
        if hidden is not None:
            self._hidden.add("/".join(parts[: hidden + 1]))
        return hidden is None


class Arrangement:
    """Decides which folders of a tree are classes. `classes` lists each one's subfolders in torchvision's order.

    A folder whose images are all at the top has no classes.
    """

    def __init__(self, tree: Tree, known_classes: Collection[str], is_alone: bool) -> None:
        self.tree = tree
        self.top = ""
        self.classes = self._folders_by_class()
        if not any(map(tree.count_in, tree.folders)):
            seen = ", ".join(f"{what}: {count:,}" for what, count in tree.ignored.items())
            raise SourceError(f"{tree.path} holds no images" + (f" (it has {seen})" if seen else ""))
        # An archive usually has one outer folder around everything, which is not a class. Descend past it.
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
        """Warnings for a layout that the user probably did not mean as classes, with the commands to use instead."""
        path, doubts = self.tree.path, []
        by_lower_case = {name.lower(): name for name in self.classes}
        splits = [name for name in self.classes if name.lower() in _SPLITS]
        images, masks = by_lower_case.keys() & _IMAGE_FOLDERS, by_lower_case.keys() & _MASK_FOLDERS
        if len(splits) > 1 or (splits and len(self.classes) == 1):
            first, *others = sorted(splits, key=lambda name: (not name.lower().startswith("train"), name))
            commands = [f"write_dataset {self._source(first)} {first}.stoker"]
            commands += [f"write_dataset {self._source(n)} {n}.stoker --classes-from {first}.stoker" for n in others]
            doubts.append(
                f"{path} holds {some(splits)}, which look like splits but become classes. "
                f"To convert each on its own, run: {' && '.join(commands)}"
            )
        elif images and masks and not self.tree.is_archive:
            image_folder, mask_folder = by_lower_case[min(images)], by_lower_case[min(masks)]
            doubts.append(
                f"{path} holds {some([image_folder, mask_folder])}, which become classes. To pair images with "
                f"masks, run: write_dataset {self._source(image_folder)} OUT.stoker --masks {self._source(mask_folder)}"
            )
        elif len(self.classes) == 1 and len(folders := next(iter(self.classes.values()))) > 2:
            doubts.append(
                f"{path} has the one class {some(self.classes)}. If the folders in that are the classes, "
                f"run: write_dataset {self._source(folders[0][self.key_start() :])} OUT.stoker"
            )
        if self.classes and (loose := self.tree.count_in(self.top)):
            doubts.append(f"{path} has images outside its class folders ({loose:,}), which are left out")
        if self.empty_classes:
            doubts.append(f"{path} has classes without images, which keep their labels: {some(self.empty_classes)}")
        return doubts

    def _source(self, name: str) -> str:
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
