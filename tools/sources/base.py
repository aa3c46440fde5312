"""The one interface behind every source.

A source's module has `open_source(paths, options) -> Source`, and a line in `detection.py`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...dataset_format.common.errors import StokerError
from ...dataset_format.write.encoder import Keyed
from ...fields.base import Field
from ...fields.image.field import ImageField


class SourceError(StokerError):
    """A source is damaged, or cannot be read without guessing."""


@dataclass(frozen=True)
class SourceOptions:
    """The command's flags, as far as they concern sources."""

    codec: str = "auto"
    mode: str = "RGB"
    max_resolution: int | None = None
    quality: int = 90
    apply_orientation: bool = True
    #: The class names of `--classes-from`, in label order.
    classes: Sequence[str] | None = None
    masks: Path | None = None
    mask_dtype: str | None = None
    #: The folder that a table's paths start from, or the folder to take from an archive.
    root: str | None = None
    #: Whether a tar archive is a WebDataset shard. None goes by its content.
    webdataset: bool | None = None
    image_column: str | None = None
    label_column: str | None = None
    #: The types that `--column` gives to fields, by lower-case name.
    column_types: Mapping[str, str] = field(default_factory=dict)
    #: Whether "1,234" is a fraction (","), or a thousand ("."). None refuses to guess.
    decimal: str | None = None
    encoding: str | None = None
    skip_bad: bool = False
    progress: bool = True
    #: Where large temporary data goes: beside the output, since the system's folder for it is often memory.
    scratch: str | None = None

    def image_field(self) -> ImageField:
        return ImageField(
            self.codec, self.mode, self.max_resolution, self.quality, apply_orientation=self.apply_orientation
        )


class Unreadable(NamedTuple):
    """The stand-in for one bad sample. It ends the conversion, unless `--skip-bad` lists it."""

    key: str
    cause: str

    def as_error(self) -> SourceError:
        return SourceError(f"{self.key}: {self.cause}. --skip-bad goes on without it")


class Source:
    """What `write_dataset` needs to know before the first sample. Subclass one of the two kinds below."""

    def __init__(
        self, fields: dict[str, Field], classes: Sequence[str] | None = None, metadata: dict[str, Any] | None = None
    ) -> None:
        self.fields, self.classes, self.metadata = fields, classes, metadata or {}
        #: Shown before writing starts, or afterwards if a stream adds them.
        self.warnings: list[str] = []
        #: How many entries were passed over, by what they are. The summary shows it.
        self.ignored: Counter[str] = Counter()
        #: What was found to be bad before writing starts.
        self.unreadable: list[Unreadable] = []

    def close(self) -> None:
        """Release what the source holds open."""


class IndexedSource(Source, ABC):
    """Samples by number. The workers read them, so it must be picklable, and usable in a forked process."""

    #: A name for each sample, such as its relative path.
    keys: Sequence[str] | None = None
    #: False has the main process read the samples, for a source that cannot be sent to a worker.
    is_shareable = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any:
        """A tuple or dict of the fields' values. An exception marks this one sample as bad."""


class StreamSource(Source, ABC):
    """Samples in one pass, read by the main process."""

    #: The number of samples, if known, for the progress bar.
    total: int | None = None

    @abstractmethod
    def __iter__(self) -> Iterator[Keyed | Unreadable | tuple[Any, ...] | dict[str, Any]]:
        """Picklable samples. An exception ends the conversion, even with `--skip-bad`."""
