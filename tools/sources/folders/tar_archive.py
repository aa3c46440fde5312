"""Tar archives as a source. One holds a folder of images, a tar for each class, or a WebDataset shard's samples."""

from __future__ import annotations

import contextlib
import os
import tarfile
from array import array
from functools import cache, partial
from pathlib import Path
from typing import Any

from ....dataset_format.common.errors import UsageError
from ....dataset_format.common.progress import progress_bar
from ....dataset_format.files.tar_format import TarReader
from ...spool import Spool
from ..base import Source, SourceOptions
from ..names import HEAD_SIZE, archive_stem, is_system_file
from ..tables.webdataset import WebDatasetShards, survey_shards
from .folder import ImageFolder, scan_masks
from .tree import OTHER_FILES, ArchiveTree, clean_name, joined


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    given = {name: getattr(options, name) for name in ("masks", "root", "class_per_source", "numeric_labels")}
    folder_flags = [f"--{name.replace('_', '-')}" for name, value in given.items() if value not in (None, False)]
    folder_flags += ["--pair"] if options.pairs else []
    is_folder = options.webdataset is False or bool(folder_flags)
    if options.webdataset and is_folder:
        raise UsageError(f"{folder_flags[0]} is for archives of folders, and does not go with --webdataset")
    layout = None if is_folder else survey_shards(paths)
    if layout is not None and (options.webdataset or layout.is_shard):
        return WebDatasetShards(paths, options, layout)
    if options.column_types and not options.sidecars:
        advice = ". --webdataset overrules that" if layout is not None and layout.has_groups else ""
        raise UsageError(f"--column is for shards and tables, but {paths[0]} looks like a folder{advice}")
    masks = scan_masks(options)
    with contextlib.ExitStack() as stack:
        spool = Spool(options.scratch)
        stack.callback(spool.close)
        source = ImageFolder([tar_tree(path, options, spool) for path in paths], options, masks)
        stack.pop_all()
    if layout is not None and layout.has_groups and not options.sidecars:
        source.warnings.append(f"{paths[0]} was read as a folder of images. If it is a shard, pass --webdataset")
    return source


def tar_tree(path: Path, options: SourceOptions, spool: Spool) -> TarTree:
    """Inner archives are opened only if there is no image beside them, since they would change the classes."""
    tree = TarTree(path, options, spool, opens_inner=False)
    if tree.has_inner_archives and not tree.has_images:
        tree = TarTree(path, options, spool, opens_inner=True)
    tree.finish()
    return tree


class TarTree(ArchiveTree):
    """The images of a tar archive.

    A plain archive is read in place. A compressed one can only be read in order, so its images are copied to `spool`.
    """

    def __init__(self, path: Path, options: SourceOptions, spool: Spool, opens_inner: bool) -> None:
        """With `opens_inner`, a member such as cat.tar is listed as if it were the folder cat."""
        super().__init__(path, options)
        self._absolute_path, self._spool = os.path.abspath(path), spool
        #: For each file, its offset in the archive and its size, or its number in the spool and -1.
        self._offsets, self._sizes = array("q"), array("q")
        self._opens_inner, self.has_inner_archives = opens_inner, False
        with (
            contextlib.closing(TarReader(path)) as reader,
            progress_bar("scanning", None, options.progress, " files") as bar,
        ):
            self._scan(reader, "", 0, bar)

    def read(self, name: str, number: int) -> bytes:
        if self._sizes[number] < 0:
            return self._spool[self._offsets[number]]
        with open(self._absolute_path, "rb") as file:  # Forked workers would share the position of one handle.
            file.seek(self._offsets[number])
            return file.read(self._sizes[number])

    def close(self) -> None:
        self._spool.close()

    def _scan(self, reader: TarReader, folder: str, start: int | None, bar: Any) -> None:
        """List an archive's members in `folder`. `start` is its offset in the file, or None inside compressed data."""
        start = None if reader.is_compressed else start
        for member in reader:
            name = joined(folder, clean_name(member.name))
            is_archive = not folder and member.isfile() and archive_stem(name) != name and name[-4:].lower() != ".zip"
            self.has_inner_archives |= is_archive
            if is_archive and self._opens_inner and not is_system_file(name.rpartition("/")[2]):
                self.take_folder(archive_stem(name))
                with contextlib.closing(reader.open_member(member)) as inner:
                    self._scan(inner, archive_stem(name), None if start is None else member.offset_data, bar)
            elif member.isdir():
                self.take_folder(name.removesuffix("/"))
            elif member.issym() or member.islnk():
                target = member.linkname if member.issym() else joined(folder, clean_name(member.linkname))
                self.take_link(name, target, member.issym())
            elif member.issparse():
                self.refuse(name, "it is stored as a sparse file. Pack it again, not as a sparse file")
            elif member.isfile():
                self._take_file(name, member, reader, start)
            else:
                self.account.add(OTHER_FILES, name)
            bar.update()

    def _take_file(self, name: str, member: tarfile.TarInfo, reader: TarReader, start: int | None) -> None:
        head = cache(partial(reader.read, member, HEAD_SIZE))
        if not self.take_file(name, len(self._sizes), head):
            return
        self._offsets.append(len(self._spool) if start is None else start + member.offset_data)
        self._sizes.append(-1 if start is None else member.size)
        if start is None:
            self._spool.append(head() + reader.read(member, start=HEAD_SIZE))
            self.is_shareable = False
