"""The images of one folder or archive, by the folder that each lies in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from .base import Unreadable
from .names import IMAGE_EXTENSIONS, OTHER_EXTENSIONS, Names, extension_of, is_system_file, starts_as_image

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
