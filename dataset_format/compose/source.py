"""`ComposedSource`: a recipe for a dataset that is made of others. `access/opening.py` opens it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

from ..files.locations import public_name
from ..read.storage import Storage


class ReadOptions(NamedTuple):
    """How files are read. These are the arguments of the same names of `Loader` and `Dataset`."""

    os_cache: bool
    cache_size: int | None
    cache_dir: str | os.PathLike[str] | None
    storage_options: Mapping[str, Any] | None


class ComposedSource(ABC):
    """A dataset that is made of parts. It holds only their names, so it is cheap to make and can be pickled."""

    #: If not None, the URLs among its parts are opened with these options in place of the reader's.
    _storage_options: Mapping[str, Any] | None = None

    def __init__(self, parts: Iterable[DatasetSource]) -> None:
        self._parts = tuple(map(plain_source, parts))

    def __len__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} holds only the names of its parts. To count, index or iterate over its samples, "
            "open it: Dataset(source)"
        )

    def __getitem__(self, index: object) -> NoReturn:
        self.__len__()

    def __bool__(self) -> bool:
        return True

    @abstractmethod
    def _compose(self, parts: list[Storage], options: ReadOptions) -> Storage:
        """The dataset that the opened parts make. Raises `UsageError` if they do not fit together."""


class OpenDataset(Protocol):
    """A `Dataset`, which can stand wherever its files can."""

    def _as_source(self) -> ComposedSource: ...


DatasetSource: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | ComposedSource | OpenDataset


def plain_source(source: Any) -> Any:
    """The recipe of a `Dataset`, or any other source as it is."""
    return source._as_source() if hasattr(source, "_as_source") else source


def source_repr(source: Any) -> str:
    """A part as a repr shows it, without the credentials that a URL may hold."""
    if isinstance(source, str | os.PathLike):
        return repr(public_name(os.fsdecode(source)))
    return f"[{', '.join(map(source_repr, source))}]" if isinstance(source, list | tuple) else repr(source)
