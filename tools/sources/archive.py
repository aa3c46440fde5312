"""What zip and tar archives of an ImageFolder share: members' names, `--root` and links."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from pathlib import Path

from ...dataset_format.common.errors import UsageError
from .base import SourceOptions, Unreadable
from .names import has_image_extension, is_hidden_folder, is_system_file, portable, some
from .tree import HIDDEN_FOLDERS, Tree, joined

_MOST_LINKS_IN_A_ROW = 40


def clean_name(name: str) -> str:
    """A member's name without "./", "..", a leading "/" or Windows' backslashes."""
    return posixpath.normpath("/" + name.replace("\\", "/").lstrip("/"))[1:]


class ArchiveTree(Tree):
    """A subclass calls `take_folder`, `take_file` or `take_link` for each member, and then `finish`."""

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
        """Whether the member is an image that `read` will be asked for."""
        folder, _, own_name = name.rpartition("/")
        if not self._is_visible(folder):
            return False
        self.add_folder(folder[len(self._prefix) :])
        if is_wanted := self.wants(own_name, read_head):
            self.add_image(folder[len(self._prefix) :], own_name, number)
        return is_wanted

    def take_link(self, name: str, target: str, is_relative: bool) -> None:
        """Links lead only to other members, never to files on this machine."""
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
