"""Tar archives as a source. One holds either a folder of images, or the samples of a WebDataset shard."""

from __future__ import annotations

import contextlib
import os
import tarfile
from array import array
from functools import cache, partial
from pathlib import Path

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.progress import progress_bar
from ...dataset_format.files.tar_format import TarReader
from .base import Source, SourceOptions
from .folder import ImageFolder, scan_masks
from .spool import Spool
from .tree import HEAD_SIZE, OTHER_FILES, ArchiveTree, clean_name
from .webdataset import WebDatasetShards, is_shard


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    is_folder = options.webdataset is False or options.masks is not None or options.root is not None
    if options.webdataset and is_folder:
        raise UsageError("--masks and --root are for archives of folders, and do not go with --webdataset")
    if options.webdataset or (not is_folder and is_shard(paths[0])):
        return WebDatasetShards(paths, options)
    if options.column_types:
        raise UsageError(f"--column is for shards, but {paths[0]} looks like a folder. --webdataset overrules that")
    masks = scan_masks(options)
    with contextlib.ExitStack() as stack:
        spool = Spool(options.scratch)
        stack.callback(spool.close)
        source = ImageFolder([TarTree(path, options, spool) for path in paths], options, masks)
        stack.pop_all()
    if not is_folder and source.ignored[OTHER_FILES] >= len(source):
        source.warnings.append(
            f"{paths[0]} was read as a folder of images, without its other files. If those hold labels or captions, "
            "pack it with `tar --sort=name` and pass --webdataset"
        )
    return source


class TarTree(ArchiveTree):
    """The images of a tar archive.

    A plain archive is read in place. A compressed one can only be read in order, so its images are copied to `spool`.
    """

    def __init__(self, path: Path, options: SourceOptions, spool: Spool) -> None:
        super().__init__(path, options)
        self._absolute_path = os.path.abspath(path)
        self._offsets, self._sizes = array("q"), array("q")
        with (
            contextlib.closing(TarReader(path)) as reader,
            progress_bar("scanning", None, options.progress, " files") as bar,
        ):
            self._spool = spool if reader.is_compressed else None
            self.is_shareable = not reader.is_compressed
            for member in reader:
                self._take(member, reader)
                bar.update()
        self.finish()

    def read(self, name: str, number: int) -> bytes:
        if self._spool is not None:
            return self._spool[number]
        with open(self._absolute_path, "rb") as file:  # Forked workers would share the position of one handle.
            file.seek(self._offsets[number])
            return file.read(self._sizes[number])

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()

    def _take(self, member: tarfile.TarInfo, reader: TarReader) -> None:
        name = clean_name(member.name)
        if member.isdir():
            self.take_folder(name)
        elif member.issym() or member.islnk():
            self.take_link(name, member.linkname if member.issym() else clean_name(member.linkname), member.issym())
        elif member.issparse():
            self.refuse(name, "it is stored as a sparse file. Pack it without --sparse")
        elif not member.isfile():
            self.ignored[OTHER_FILES] += 1
        elif self._spool is None:
            if self.take_file(name, len(self._sizes), partial(reader.read, member, HEAD_SIZE)):
                self._offsets.append(member.offset_data)
                self._sizes.append(member.size)
        else:
            head = cache(partial(reader.read, member, HEAD_SIZE))
            if self.take_file(name, len(self._spool), head):
                self._spool.append(head() + reader.read(member, start=HEAD_SIZE))
