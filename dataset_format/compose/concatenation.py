"""`Concatenation`: the samples of several datasets end to end. Unlike shards, they need not have the same schema."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..common.errors import UsageError
from ..common.memory import Array
from ..description import Description, FieldEntry, Range
from ..joining import join_entries
from ..read.storage import Storage
from .lanes import Lane, Origin, Pick, bounds_of, end_to_end, relabel
from .storage import ComposedStorage, composed_digest, lanes_of


class Concatenation(ComposedStorage):
    """Has the fields that all parts store in the same way, matched by name. The others are `left_out`.

    Args:
        parts: The datasets. The samples of `parts[n]` get the indices from `bounds[n]` on.
        name: What errors call it.
        classes: Its class names.
        labels: For each part, a table for each integer field whose values are to be renumbered.
        left_out: Further fields to leave out, each with a sentence that says why.
        number_field: The name of a further integer field, which gives the number of each sample's part.
    """

    def __init__(
        self,
        parts: Sequence[Storage],
        *,
        name: str | None = None,
        classes: list[str] | None = None,
        labels: Sequence[Mapping[str, Array]] | None = None,
        left_out: Mapping[str, str] | None = None,
        number_field: str | None = None,
    ) -> None:
        tables = labels or [{}] * len(parts)
        self.bounds = bounds_of([len(part) for part in parts])
        left_out = {**_unshared_fields(parts), **(left_out or {})}
        names = [field for field in parts[0].description.field_names if field not in left_out]
        if not names:
            raise UsageError(f"these datasets have no field in common: {next(iter(left_out.values()))}")
        if number_field in (*names, *left_out):
            raise UsageError(f"the sources already have a field {number_field!r}. Choose another name for their number")
        entries = [_entry_for(field, parts, tables) for field in names]
        if number_field is not None:
            entries.append(FieldEntry(number_field, "int", {}, np.dtype("<i8"), {"": Range(0, len(parts) - 1)}))
        terms = [term for own in tables for pair in sorted(own.items()) for term in pair]
        description = Description(
            tuple(entries),
            int(self.bounds[-1]),
            classes,
            {key: value for part in reversed(parts) for key, value in part.description.metadata.items()},
            any(part.description.has_keys for part in parts),
            composed_digest("concatenation", [part.description.digest for part in parts], number_field, *terms),
            functools.reduce(operator.or_, (part.description.features for part in parts)),
        )
        lanes = _lanes(parts, names, tables, self.bounds, number_field is not None)
        super().__init__(name or f"{parts[0].name} and {len(parts) - 1} more", description, parts, lanes)
        self.left_out = {**left_out, **self.left_out}


def _unshared_fields(parts: Sequence[Storage]) -> dict[str, str]:
    """Each field that some part lacks or stores differently, with a sentence that names both sides."""
    entries = [{entry.name: entry for entry in part.description.fields} for part in parts]
    firsts: dict[str, tuple[Storage, FieldEntry]] = {}
    for part, own in zip(parts, entries, strict=True):
        for name, entry in own.items():
            firsts.setdefault(name, (part, entry))
    found: dict[str, str] = {}
    for name, (first, entry) in firsts.items():
        for part, own in zip(parts, entries, strict=True):
            if name not in own:
                found[name] = f"{first.name} has the field {name!r}, but {part.name} does not"
                break
            if own[name] != entry:
                found[name] = f"field {name!r} is {_kind(entry)} in {first.name}, but {_kind(own[name])} in {part.name}"
                break
    return found


def _kind(entry: FieldEntry) -> str:
    return f"{entry.type} {entry.parameters}" if entry.parameters else entry.type


def _entry_for(name: str, parts: Sequence[Storage], tables: Sequence[Mapping[str, Array]]) -> FieldEntry:
    entries = []
    for part, own in zip(parts, tables, strict=True):
        entry = part.description.fields[part.description.field_number(name)]
        if name in own and len(own[name]):
            ends = relabel(np.array(entry.range_of("")), own[name])
            low, high = int(min(own[name].min(), ends.min())), int(max(own[name].max(), ends.max()))
            entry = replace(entry, ranges={"": Range(low, high)})
        entries.append(entry)
    # The ranges of an empty part are zeros, which describe no sample.
    filled = [entry for entry, part in zip(entries, parts, strict=True) if len(part)]
    return functools.reduce(join_entries, filled or entries[:1])


def _lanes(
    parts: Sequence[Storage], names: list[str], tables: Sequence[Mapping[str, Array]], bounds: Array, is_numbered: bool
) -> list[Lane]:
    """Two fields share a lane if they do so in every part."""
    numbers = [[part.description.field_number(name) for name in names] for part in parts]
    holders = [{field: lane for lane in lanes_of(part) for field in lane.fields} for part in parts]
    groups: dict[tuple[Lane, ...], list[int]] = {}
    for field in range(len(names)):
        held_by = tuple(holder[own[field]] for holder, own in zip(holders, numbers, strict=True))
        groups.setdefault(held_by, []).append(field)

    def taken(part: int, origin: Origin, fields: list[int]) -> Origin:
        picks = {n: origin.picks[numbers[part][n]].relabelled(tables[part].get(names[n])) for n in fields}
        if is_numbered and 0 in fields:
            picks[len(names)] = Pick(None, constant=part)
        return Origin(origin.leaf, picks)

    return [
        end_to_end(
            [
                lane.with_origins([taken(part, each, fields) for each in lane.origins])
                for part, lane in enumerate(held_by)
            ],
            bounds,
        )
        for held_by, fields in groups.items()
    ]
