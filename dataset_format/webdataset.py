"""Samples from WebDataset shards through the `webdataset` package, for `DatasetWriter.from_webdataset`."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .errors import StokerError, UsageError, describe_exception
from .extras import import_extra


def webdataset_samples(
    shards: Iterable[str | os.PathLike[str]] | str | os.PathLike[str], pipeline: Callable[[Any], Iterable[Any]]
) -> Iterator[Any]:
    """What `pipeline` makes of each shard's `WebDataset`, shard after shard. The arguments are checked at once."""
    if not callable(pipeline):
        raise UsageError(
            f"pipeline must be a function such as lambda shard: shard.to_tuple('jpg', 'cls'), not {pipeline!r}"
        )
    names = [os.fspath(shard) for shard in ([shards] if isinstance(shards, str | os.PathLike) else shards)]
    if not names:
        raise UsageError("shards is empty. If it came from a glob, check the pattern")
    return _samples(import_extra("webdataset", "webdataset", "from_webdataset"), names, pipeline)


def _samples(package: Any, shards: list[str], pipeline: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    for shard in shards:
        try:
            for path in filter(os.path.isfile, package.shardlists.expand_urls(shard)):
                _check_whole(path)
            # Left to itself it would shuffle the shards of a brace pattern, and keep only this rank's share.
            dataset = package.WebDataset(
                shard, shardshuffle=False, nodesplitter=None, workersplitter=None, empty_check=False
            )
            yield from pipeline(dataset)
        except Exception as error:
            raise StokerError(f"in the shard {shard}: {describe_exception(error)}") from error


def _check_whole(path: str) -> None:
    """`tarfile`, and so the package, takes a cut or damaged header for the end, and loses the rest in silence."""
    with tarfile.open(path) as opened:
        archive: Any = opened
        while archive.next() is not None:
            archive.members.clear()
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise StokerError(f"{path} is cut short or damaged at byte {archive.offset:,}. Copy or download it again")
