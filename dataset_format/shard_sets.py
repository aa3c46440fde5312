"""Naming the shards that are written together as a set, and telling whether a set is complete.

Each shard stores its number and whether it is the last, so a missing shard is noticed even after copying. While a set
is being written, a marker file lies beside it, because some of its shards may still be those of an older set.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from .common.errors import CorruptDatasetError

METADATA_KEY = "stoker.shard"
_SUFFIX = ".stoker"
_MARKER_SUFFIX = ".unfinished"


class Membership(NamedTuple):
    set: str  # The output's name without its folder, as the writer was given it.
    number: int
    last: bool
    input: str = ""  # A fingerprint of the shard's input, so that a rerun can keep a finished shard.


def take_membership(metadata: dict[str, Any], path: str) -> Membership | None:
    """Remove the reserved entry from a file's metadata, and parse it."""
    if METADATA_KEY not in metadata:
        return None
    entry = metadata.pop(METADATA_KEY)
    if isinstance(entry, dict):
        values: list[Any] = [entry.get("set"), entry.get("number"), entry.get("last"), entry.get("input", "")]
        if list(map(type, values)) == [str, int, bool, str] and values[1] >= 0 and not split_folder(values[0])[0]:
            return Membership(*values)
    raise CorruptDatasetError(f"the metadata's {METADATA_KEY!r} is invalid. Write the file again", path)


def split_folder(location: str) -> tuple[str, str]:
    """The folder, with its last separator, and the name."""
    cut = max(location.rfind("/"), location.rfind("\\")) + 1
    return location[:cut], location[cut:]


def shard_stem(output: str) -> str:
    return output.removesuffix(_SUFFIX) + "-"


def shard_path(output: str, number: int) -> str:
    return f"{shard_stem(output)}{number:05d}{_SUFFIX}"


def shard_number(output: str, path: str) -> int | None:
    """The number in the file name of `path`, or None if it is not named like a shard of `output`."""
    pattern = f"{re.escape(shard_stem(split_folder(output)[1]))}([0-9]{{5,}}){re.escape(_SUFFIX)}"
    match = re.fullmatch(pattern, split_folder(path)[1])
    return int(match[1]) if match else None


def marker_path(output: str) -> str:
    return output + _MARKER_SUFFIX


def is_marker(path: str) -> bool:
    return path.endswith(_MARKER_SUFFIX)


def unfinished_error(output: str) -> CorruptDatasetError:
    cause = "its shards are unfinished: their conversion is still running, or was stopped. Wait for it or run it again"
    return CorruptDatasetError(cause, output)


def check_complete(output: str, members: Iterable[Membership]) -> None:
    is_last = {member.number: member.last for member in members}
    missing = next(number for number in range(len(is_last) + 1) if number not in is_last)
    ends = sorted(number for number, last in is_last.items() if last)
    if not ends or missing <= ends[0]:
        raise CorruptDatasetError(
            f"the set of shards is incomplete: {split_folder(shard_path(output, missing))[1]} is missing. Copy it or "
            "finish the conversion. To use a part of a set on purpose, pass a list of its files",
            output,
        )
    if max(is_last) > ends[0]:
        raise CorruptDatasetError(f"the shards after number {ends[0]} are of another conversion. Remove them", output)
