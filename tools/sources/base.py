"""The interface that `write_dataset` reads every source through.

To add a kind of source, write a module with `open_source(paths, options) -> Source`, and list it in `detection.py`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...dataset_format.common.account import Account
from ...dataset_format.common.errors import SourceError as SourceError
from ...dataset_format.common.errors import UsageError
from ...dataset_format.write.encoder import Keyed
from ...fields.base import Field
from ...fields.image.field import ImageField
from ...fields.video.field import CODECS, VideoField
from .names import has_image_extension, is_video_file


@dataclass(frozen=True)
class SourceOptions:
    """The command's flags, as far as they concern sources."""

    codec: str = "auto"
    mode: str = "RGB"
    max_resolution: int | None = None
    quality: int = 90
    apply_orientation: bool = True
    background: str | None = None
    #: Whether the samples are videos, in place of images.
    videos: bool = False
    fps: float | None = None
    #: The class names of `--classes-from`, in label order.
    classes: Sequence[str] | None = None
    #: Whether the number that a class folder is named by is its label.
    numeric_labels: bool = False
    #: Whether each of several folders or archives is one class.
    class_per_source: bool = False
    #: Whether the files that go with images, such as 1.txt and metadata.jsonl, become fields.
    sidecars: bool = False
    masks: Path | None = None
    mask_dtype: str | None = None
    #: The folders or archives of `--pair`, by the names of their fields.
    pairs: Mapping[str, Path] = field(default_factory=dict)
    #: The format of a folder's annotations, "coco", "yolo" or "voc", and the split to take from it.
    annotations: str | None = None
    split: str | None = None
    #: The folder that a table's paths start from, or the folder to take from an archive.
    root: str | None = None
    #: Whether a tar archive is a WebDataset shard. With None, the names of its first members decide.
    webdataset: bool | None = None
    image_column: str | None = None
    label_column: str | None = None
    #: What stands between the labels in a cell, if a sample can have several.
    label_separator: str | None = None
    #: The types that `--column` gives to fields, by lower-case name.
    column_types: Mapping[str, str] = field(default_factory=dict)
    #: The fields of images that `--column NAME=array` stores as arrays, by lower-case name.
    array_columns: Sequence[str] = ()
    #: Likewise those that `--column NAME=deep` stores as deep images, and their dtype if it is not the files' own.
    deep_columns: Sequence[str] = ()
    deep_dtype: str | None = None
    #: The JSON fields that `--column NAME=columns` splits, and what `--column` and `--label-column` say of their keys.
    json_columns: Sequence[str] = ()
    key_types: Mapping[str, str] = field(default_factory=dict)
    label_key: str | None = None
    #: The decimal mark, "." or ",". With None, a number such as "1,234" that could be read either way is an error.
    decimal: str | None = None
    encoding: str | None = None
    skip_bad: bool = False
    progress: bool = True
    #: The folder for large temporary files. It is the output's folder, because /tmp is often held in memory.
    scratch: str | None = None

    def image_field(self) -> ImageField:
        return ImageField(
            self.codec,
            self.mode,
            self.max_resolution,
            self.quality,
            apply_orientation=self.apply_orientation,
            background=self.background,
        )

    def video_field(self, is_of_frames: bool = False) -> VideoField:
        """`is_of_frames` says that it is given images, whose rate `fps` then is."""
        if self.codec not in CODECS:
            raise UsageError(f"--codec {self.codec} is for images. For videos, choose one of {', '.join(CODECS)}")
        if self.codec == "auto" and (self.max_resolution or (self.fps and not is_of_frames)):
            flag = "--max-resolution" if self.max_resolution else "--fps"
            raise UsageError(f"videos are kept as they are by default, so {flag} needs --codec tiled-jpeg or tiled")
        return VideoField(self.codec, self.max_resolution, self.fps, self.quality)

    @property
    def medium(self) -> str:
        """What a sample's file is, which is also the name of its field."""
        return "video" if self.videos else "image"

    def medium_field(self) -> Field:
        return self.video_field() if self.videos else self.image_field()

    def names_medium(self, name: str) -> bool:
        return is_video_file(name) if self.videos else has_image_extension(name)


class OnlyVideosError(SourceError):
    """A source has videos where images were expected. It is then opened again, for those."""


class Unreadable(NamedTuple):
    """A sample that a source could not read. It ends the conversion, or with `--skip-bad` is listed and left out."""

    key: str
    cause: str
    #: The field whose value is bad, if that is known.
    field: str | None = None

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}"

    def as_error(self, others_are_good: bool) -> SourceError:
        """`--skip-bad` is only advised if it would leave a sample to store."""
        return SourceError(f"{self}. --skip-bad goes on without it" if others_are_good else str(self))


class Source:
    """The fields, classes and metadata of the data to convert. Subclass `IndexedSource` or `StreamSource`."""

    def __init__(
        self, fields: dict[str, Field], classes: Sequence[str] | None = None, metadata: dict[str, Any] | None = None
    ) -> None:
        self.fields, self.classes, self.metadata = fields, classes, metadata or {}
        #: Printed before writing starts. Those that a stream adds while it is read are printed at the end.
        self.warnings: list[str] = []
        #: The files, columns and rows that are not stored. For a stream, it is complete once that has been read.
        self.account = Account()
        #: Files that may hold the real labels. They are named if all samples turn out to have one class.
        self.label_tables: list[str] = []
        #: The bad samples that were found while the source was opened.
        self.unreadable: list[Unreadable] = []
        #: For a table or a shard, the name of the column that each field comes from.
        self.columns: dict[str, str] = {}

    def scan(self, name: str) -> Iterator[tuple[str, Any]] | None:
        """Each sample's key and its value in a JSON field, if the source can read those without reading the images."""
        return None

    def close(self) -> None:
        """Release what the source holds open."""


class IndexedSource(Source, ABC):
    """A source whose samples can be read in any order.

    The writer's worker processes read the samples themselves, so it must be picklable and work after a fork.
    """

    #: A name for each sample, such as its relative path.
    keys: Sequence[str] | None = None
    #: If False, the main process reads the samples, because the source cannot be sent to a worker.
    is_shareable = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any:
        """A tuple or dict of the fields' values. An exception marks this one sample as bad."""


class StreamSource(Source, ABC):
    """A source that can only be read from start to end. The main process reads it, and the workers encode."""

    #: The number of samples, if known, for the progress bar.
    total: int | None = None

    @abstractmethod
    def __iter__(self) -> Iterator[Keyed | Unreadable | tuple[Any, ...] | dict[str, Any]]:
        """Yield picklable samples, and an `Unreadable` for each bad one.

        An exception ends the conversion, even with `--skip-bad`.
        """
