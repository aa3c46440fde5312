"""Listing a folder or an archive, whichever a path leads to."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ....dataset_format.common.errors import UsageError
from ...spool import Spool
from ..base import SourceOptions
from ..detection import FOLDER, TAR, ZIP, kind_of
from .folder import FolderTree
from .tar_archive import tar_tree
from .tree import Tree
from .zip_archive import ZipTree


def open_tree(path: Path, options: SourceOptions, reads_others: bool = False) -> Tree:
    """`reads_others` is needed to read an archive's files that are not images."""
    kind, options = kind_of(path), replace(options, sidecars=reads_others)
    if kind == FOLDER:
        return FolderTree(path, options)
    if kind == ZIP:
        return ZipTree(path, options)
    if kind == TAR:
        return tar_tree(path, options, Spool(options.scratch))
    raise UsageError(f"{path} is a {kind.name}, but must be a folder, or a zip or tar archive of one")
