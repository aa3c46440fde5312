"""The listing of a folder or an archive: its images and its other files, by the folder that each is in."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

from ....dataset_format.common.account import Account, Remark
from ....dataset_format.common.errors import UsageError
from ..base import SourceOptions, Unreadable
from ..names import (
    Names,
    extension_of,
    has_image_extension,
    has_video_extension,
    is_hidden_folder,
    is_image_file,
    is_system_file,
    is_video_file,
    portable,
    some,
)

HIDDEN_FOLDERS = Remark("ignored", "hidden or system folders")
OTHER_FILES = Remark("ignored", "files that are not images")
NOT_VIDEOS = Remark("ignored", "files that are not videos")
_VIDEOS = Remark("warning", "videos that are not stored", "--videos makes them the samples")
_IMAGES = Remark("warning", "images that are not stored", "Convert them on their own, without --videos")
_SYSTEM_FILES = Remark("ignored", "system files")
_OLDER_COPIES = Remark("ignored", "older copies in the archive")
_LINKS = Remark("ignored", "links")
_OUTSIDE_ROOT = Remark("ignored", "files outside the chosen root")
_UNREAD_FORMATS = ("dcm", "dicom", "nii", "exr", "hdr", "fits", "psd", "svg", "ico", "dds", "svs", "ndpi", "czi")
_CAMERA_FORMATS = ("cr2", "cr3", "nef", "arw", "dng", "orf", "raf", "rw2")
#: The files that are probably samples, by their extensions.
_UNREAD_FILES = dict.fromkeys(
    _UNREAD_FORMATS + _CAMERA_FORMATS,
    Remark("warning", "images in a format that is not read", "Save them as PNG or TIFF, or use DatasetWriter"),
) | {"icloud": Remark("warning", "placeholders of files that are only in iCloud", "Download them first")}

_MOST_LINKS_IN_A_ROW = 40


class Tree(ABC):
    """The images of one folder or archive, grouped by the folder that each is in.

    Names are relative and use "/" on every system. The top folder's name is "". With `options.videos`, its videos take
    the place of the images.
    """

    is_archive = False
    is_shareable = True
    #: The folder of an archive that names are relative to.
    root = ""

    def __init__(self, path: Path, options: SourceOptions) -> None:
        self.path, self.medium, self.takes_videos = path, options.medium, options.videos
        #: Every folder, and for each of its images the name and the number by which `read` finds it.
        self.folders: dict[str, tuple[Names, array[int]]] = {"": (Names(), array("q"))}
        #: The same for the other regular files, in the folders that have some. An archive reads them only for sidecars.
        self.others: dict[str, tuple[Names, array[int]]] = {}
        self.account = Account()
        self.unreadable: list[Unreadable] = []

    @abstractmethod
    def read(self, name: str, number: int) -> bytes:
        """One image's bytes. An exception marks that one sample as bad."""

    def value_of(self, name: str, number: int) -> bytes | str:
        """What the sample's field is given."""
        return self.read(name, number)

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

    def add_file(self, folder: str, name: str, number: int, read_head: Callable[[], bytes]) -> bool:
        """List a regular file as an image or as another file. Return whether it is an image."""
        if is_system_file(name):
            self.account.add(_SYSTEM_FILES, joined(folder, name))
        elif (is_video_file if self.takes_videos else is_image_file)(name, read_head):
            self.add_image(folder, name, number)
            return True
        else:
            if folder not in self.others:
                self.others[folder] = Names(), array("q")
            self.others[folder][0].append(name)
            self.others[folder][1].append(number)
        return False

    @property
    def has_images(self) -> bool:
        return any(map(self.count_in, self.folders))

    def count_in(self, folder: str) -> int:
        return len(self.folders[folder][1])

    def images_in(self, folder: str) -> Iterator[tuple[str, int]]:
        """Yield each image's full name and number, sorted. If an archive repeats a name, the last copy counts."""
        numbers = dict(zip(*self.folders[folder], strict=True))
        self.account.add(_OLDER_COPIES, total=self.count_in(folder) - len(numbers))
        for name in sorted(numbers):
            yield joined(folder, name), numbers[name]


def remark_on(name: str, takes_videos: bool = False) -> Remark:
    """What the account says of a file that is not used."""
    if takes_videos:
        return _IMAGES if has_image_extension(name) else NOT_VIDEOS
    if has_video_extension(name):
        return _VIDEOS
    return _UNREAD_FILES.get(extension_of(name), OTHER_FILES)


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UsageError(f"it cannot be read: {error.strerror}") from None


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
        super().__init__(path, options)
        self.root = clean_name(portable(options.root or ""))
        self._prefix = joined(self.root, "")
        self._reads_others = options.sidecars
        self._hidden: set[str] = set()
        self._other_roots: set[str] = set()
        self._links: dict[str, str] = {}

    def take_folder(self, name: str) -> None:
        if self._is_visible(name):
            self.add_folder(name[len(self._prefix) :])

    def take_file(self, name: str, number: int, read_head: Callable[[], bytes]) -> bool:
        """Record a member. Return whether it may be needed, in which case `read` must later find by `number`."""
        folder, _, own_name = name.rpartition("/")
        if not self._is_visible(folder):
            if not (folder + "/").startswith(self._prefix):
                self.account.add(_OUTSIDE_ROOT, name)
            return False
        self.add_folder(folder[len(self._prefix) :])
        return self.add_file(folder[len(self._prefix) :], own_name, number, read_head) or self._reads_others

    def take_link(self, name: str, target: str, is_relative: bool) -> None:
        """Record a link. It can only lead to another member, never to a file outside the archive."""
        folder, _, own_name = name.rpartition("/")
        if self._is_visible(folder) and not is_system_file(own_name):
            self._links[name] = posixpath.normpath(posixpath.join(folder, target)) if is_relative else target

    def refuse(self, name: str, cause: str) -> None:
        self.unreadable.append(Unreadable(f"{self.path}: {name}", cause))

    def finish(self) -> None:
        self.account.add(HIDDEN_FOLDERS, min(self._hidden, default=None), len(self._hidden))
        has_videos = any(has_video_extension(name) for names, _ in self.others.values() for name in names)
        if self.root and len(self.folders) == 1 and not (self.count_in("") or self._links or has_videos):
            raise UsageError(
                f"{self.path} has no images under --root {self.root}. It has {some(sorted(self._other_roots))}"
            )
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
            elif (is_video_file if self.takes_videos else has_image_extension)(name) or "." not in name:
                self.refuse(link, f"it is a link to {target}, which is no image in the archive. Pack what it leads to")
            else:
                self.account.add(_LINKS, link)

    def _is_visible(self, folder: str) -> bool:
        """Whether a folder is under `--root` and is not hidden. Other folders are remembered for messages."""
        if not (folder + "/").startswith(self._prefix):
            if folder and len(self._other_roots) < 100:
                self._other_roots.add("/".join(folder.split("/")[: self.root.count("/") + 1]))
            return False
        inner = folder[len(self._prefix) :]
        if inner in self.folders:
            return True
        parts = inner.split("/")
        hidden = next((depth for depth, part in enumerate(parts) if is_hidden_folder(part)), None)
        if hidden is not None:
            self._hidden.add("/".join(parts[: hidden + 1]))
        return hidden is None
