"""Video files as a source, such as one long recording. Each is a sample without a label."""

from __future__ import annotations

import os
from pathlib import Path

from .base import IndexedSource, Source, SourceOptions
from .names import portable


def open_source(paths: list[Path], options: SourceOptions) -> Source:
    return VideoFiles(paths, options)


class VideoFiles(IndexedSource):
    """A key is the file's path from the folder that holds them all."""

    def __init__(self, paths: list[Path], options: SourceOptions) -> None:
        super().__init__({"video": options.video_field()})
        self._paths = [path.absolute() for path in paths]
        root = os.path.commonpath([path.parent for path in self._paths])
        self.keys = [portable(path.relative_to(root).as_posix()) for path in self._paths]
        if len({path.parent for path in self._paths}) > 1:
            self.warnings.append(f"files that are named one by one get no labels. For class folders, give {root}")

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Path]:
        return (self._paths[index],)
