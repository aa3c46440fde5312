"""Writing encoded samples to their destination: one file or object, or a set of shards."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..access.opening import open_file
from ..access.stores import File, LocalStore, Store, shards_of, store_for
from ..common.errors import (
    BadSampleError,
    CorruptDatasetError,
    StokerError,
    UsageError,
    is_out_of_files,
    open_files_error,
)
from ..description import Description, Range
from ..files.locations import is_url, location_text, public_name
from ..layout import HEADER, TRAILER
from ..shard import Outline
from ..shard_sets import METADATA_KEY, Membership, marker_path, shard_number, shard_path, split_folder
from .builder import FileBuilder
from .encoder import Chunk

_log = logging.getLogger(__name__)

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION and ERROR_USER_MAPPED_FILE.
_WINDOWS_FILE_IN_USE = {5, 32, 1224}
# An upper bound on the bytes that the statistics of one field, or of one member of its record, add to a description.
_TOTALS_BYTES = 96


def output_exists(
    output: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None, sharded: bool = False
) -> bool:
    """Whether writing would replace something. An unfinished set does not count, so that a rerun finishes it."""
    output = location_text(output)
    store = store_for(output, storage_options)
    if not sharded:
        return store.exists(output)
    return bool(shards_of(store, output)) and not store.exists(marker_path(output))


def refuse_if_all_skipped(skipped: list[BadSampleError], num_items: int) -> None:
    """An empty file should not replace a good one because, say, the source's disk was not mounted."""
    if skipped and len(skipped) == num_items:
        raise StokerError(f"no sample could be written, of {num_items:,}. The first failure: {skipped[0]}")


def refuse_empty_replacement(store: Store, output: str, sharded: bool, advice: str) -> None:
    """Call this when there turn out to be no samples. That is often a mistake, such as a generator used twice."""
    for path in shards_of(store, output) if sharded else filter(store.exists, [output]):
        with contextlib.suppress(CorruptDatasetError):
            if not _open_briefly(store, path)[1].description.num_samples:
                continue
        raise UsageError(f"there are no samples to write, so {public_name(path)} was left as it is. {advice}")


def unless_empty(chunks: Iterable[Chunk], refuse: Callable[[], None]) -> Iterator[Chunk]:
    """Pass the chunks on, and call `refuse` at the end if they held no sample."""
    is_empty = True
    for chunk in chunks:
        is_empty = is_empty and not chunk.rows
        yield chunk
    if is_empty:
        refuse()


def write_chunks(
    store: Store, output: str, schema: Description, chunks: Iterable[Chunk], shard_size: int | None
) -> list[str]:
    """Write the samples, with the classes and metadata of `schema`. Returns the files."""
    if shard_size is not None:
        return _write_shards(ShardSet(store, output), schema, iter(chunks), shard_size)
    with build_file(output, schema, store) as builder:
        for chunk in chunks:
            builder.append(chunk)
        builder.finish(schema.classes, schema.metadata)
    return [output]


@contextlib.contextmanager
def build_file(path: str, schema: Description, store: Store | None = None) -> Iterator[FileBuilder]:
    """A builder whose file takes the name `path` if the `with` block ends without an error. Call `finish` within it."""
    with _explaining_failure(path), (store or LocalStore()).create(path) as file:
        # The index is spooled beside the output, since the system's temporary folder is often memory.
        folder = None if is_url(path) else os.path.dirname(file.name)
        with tempfile.TemporaryFile(dir=folder) as spool:
            yield FileBuilder(file, spool, schema, is_upload=is_url(path))
    _log.debug("wrote %s", public_name(path))


class ShardSet:
    """The shards of one output. From `begin` until `finish`, a marker file makes readers refuse them all."""

    def __init__(self, store: Store, output: str) -> None:
        self.store, self.output = store, output

    def begin(self) -> None:
        with _explaining_failure(self.output), self.store.create(marker_path(self.output)) as file:
            file.write(b"These shards are being written, or their conversion was stopped. Run it again to finish.\n")

    def seal(self, builder: FileBuilder, schema: Description, number: int, is_last: bool, made_from: str = "") -> None:
        membership = Membership(split_folder(self.output)[1], number, is_last, made_from)
        builder.finish(schema.classes, {**schema.metadata, METADATA_KEY: membership._asdict()})

    def open(self, path: str) -> tuple[File, Outline]:
        return _open_briefly(self.store, path)

    def membership(self, path: str) -> Membership | None:
        """What a file says of its place in this set, if it is intact and belongs to this set."""
        with contextlib.suppress(CorruptDatasetError):
            found = self.open(path)[1].membership if self.store.exists(path) else None
            if found is not None and found.set == split_folder(self.output)[1]:
                return found
        return None

    def finish(self, count: int) -> list[str]:
        with _explaining_failure(self.output):
            for path in shards_of(self.store, self.output):  # An older set may have been longer.
                if (shard_number(self.output, path) or 0) >= count and self.membership(path) is not None:
                    self.store.remove(path)
            self.store.remove(marker_path(self.output))
        with contextlib.suppress(StokerError):  # A user who may write need not have the right to look.
            if self.store.exists(self.output):
                warnings.warn(
                    f"the shards are written, but the name {public_name(self.output)} still opens the older file "
                    "that has it. Remove or rename that file",
                    stacklevel=1,
                )
        return [shard_path(self.output, number) for number in range(count)]


def _open_briefly(store: Store, path: str) -> tuple[File, Outline]:
    """A local file closes when the result is dropped, since Windows cannot replace or delete an open file."""
    return open_file(store if is_url(path) else LocalStore(), path)


def _write_shards(shards: ShardSet, schema: Description, chunks: Iterator[Chunk], shard_size: int) -> list[str]:
    store, output = shards.store, shards.output
    replaces = bool(shards_of(store, output))
    # New shards are written under hidden names, so that an older set stays usable until the new one is complete.
    # Object stores cannot rename, so there the old shards are overwritten one by one.
    is_staged = replaces and not is_url(output)
    filled = (chunk for chunk in chunks if chunk.rows)
    # An older set is not touched until there is a sample to replace it with.
    waiting = next(filled, None) if replaces else None
    if not is_staged:
        shards.begin()
    written: list[str] = []
    try:
        room = max(shard_size - _overhead(schema, output), shard_size // 2)
        waiting = waiting or next(filled, None)
        while waiting is not None or not written:
            path = shard_path(output, len(written))
            path = "{}.{}.new".format(*split_folder(path)) if is_staged else path
            with build_file(path, schema, store) as builder:
                waiting = _fill(builder, schema, waiting, filled, room)
                shards.seal(builder, schema, len(written), waiting is None)
            written.append(path)
    except BaseException:
        with contextlib.suppress(StokerError, OSError):
            for path in written if replaces else [*written, marker_path(output)]:
                store.remove(path)
        raise
    if is_staged:
        shards.begin()
        with _explaining_failure(output):
            for number, path in enumerate(written):
                os.replace(path, shard_path(output, number))
    return shards.finish(len(written))


def _fill(
    builder: FileBuilder, schema: Description, chunk: Chunk | None, rest: Iterator[Chunk], room: int
) -> Chunk | None:
    """Append the samples that fit, and at least one. Returns what did not fit of the last chunk."""
    while chunk is not None:
        used = builder.size - HEADER.size + builder.num_samples * schema.row_type.itemsize
        taken, left = chunk.split(room - used, schema, least=0 if builder.num_samples else 1)
        builder.append(taken)
        if left.rows:
            return left
        chunk = next(rest, None)
    return None


def _overhead(schema: Description, output: str) -> int:
    """An upper bound on the bytes of a shard's header, description and trailer."""
    bare = tuple(replace(entry, ranges={}, size_range=Range(0, 0), total_size=0) for entry in schema.fields)
    text = replace(schema, fields=bare, num_samples=0, digest="0" * 64).to_bytes()
    members = sum(1 + len(entry.record_type.names or ()) for entry in bare)
    return HEADER.size + TRAILER.size + len(text) + _TOTALS_BYTES * (members + 1) + len(split_folder(output)[1])


@contextlib.contextmanager
def _explaining_failure(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_out_of_files(error):
            raise open_files_error(f"cannot write {public_name(path)}") from error
        advice = "Free some space or write elsewhere" if error.errno in _NO_ROOM else "Check the folder and its rights"
        if getattr(error, "winerror", None) in _WINDOWS_FILE_IN_USE:
            advice = "Windows cannot replace an open file, so close every Loader, Dataset and program that has it open"
        raise StokerError(f"cannot write {public_name(path)}: {error.strerror or error}. {advice}") from error
