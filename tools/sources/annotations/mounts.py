"""Reading files by their paths, whether they are on disk or in an archive, as in val2017.zip/val2017/1.jpg."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from ..base import SourceOptions
from ..folders.opening import open_tree
from ..folders.tree import Tree, joined, read_file
from ..names import native


class Mounts:
    """The file system, with some archives standing in it as if they were folders."""

    def __init__(self, options: SourceOptions) -> None:
        self._options = replace(options, root=None)
        self.trees: list[Tree] = []
        #: By absolute path: each listed file with what its tree needs to read it, and the names in each listed folder.
        self._files: dict[str, tuple[Tree, str, int]] = {}
        self._folders: dict[str, list[str]] = {}

    def mount(self, path: Path, reads_others: bool = False) -> list[str]:
        """List an archive or a folder. Return the names in it of the files that are not images."""
        self.trees.append(tree := open_tree(path, self._options, reads_others))
        others = {
            joined(folder, name): number
            for folder, listed in tree.others.items()
            for name, number in zip(*listed, strict=True)
        }
        if tree.is_archive:
            self._folders |= {os.path.abspath(path / native(folder)): [] for folder in tree.folders}
            images = dict(pair for folder in tree.folders for pair in tree.images_in(folder))
            for name, number in (images | (others if reads_others else {})).items():
                place = os.path.abspath(path / native(name))
                self._files[place] = tree, name, number
                self._folders[os.path.dirname(place)].append(os.path.basename(place))
        return sorted(others)

    def is_file(self, path: str) -> bool:
        return path in self._files or os.path.isfile(path)

    def is_folder(self, path: Path) -> bool:
        return os.path.abspath(path) in self._folders or os.path.isdir(path)

    def names_in(self, folder: str) -> list[str]:
        return sorted(self._folders[folder] if folder in self._folders else os.listdir(folder))

    def folders_in(self, archive: Path) -> list[str]:
        top = os.path.abspath(archive)
        return sorted(os.path.basename(folder) for folder in self._folders if os.path.dirname(folder) == top)

    def read(self, path: str | Path) -> bytes:
        if (member := self._files.get(os.path.abspath(path))) is None:
            return read_file(str(path))
        return member[0].read(*member[1:])

    def close(self) -> None:
        for tree in self.trees:
            tree.close()
