"""Describing several shards as one dataset, exactly as the file made by merging them would be described."""

from __future__ import annotations

from dataclasses import replace
from itertools import zip_longest

from .common.errors import UsageError
from .description import Description, FieldEntry
from .digest import Digest
from .shard import Outline, Shard

_NOTHING = Description(())


class Joiner:
    """Checks that files fit together. It takes one at a time, since thousands of class lists would fill the memory."""

    def __init__(self) -> None:
        self.shards: list[Shard] = []
        self._digest = Digest()
        self._joined = _NOTHING

    def add(self, name: str, outline: Outline) -> None:
        added, joined = outline.description, self._joined
        if self.shards:
            if difference := _difference(joined, added):
                raise UsageError(f"{self.shards[0].name} and {name} cannot be one dataset: {difference}")
            if len(self.shards) == 1:
                self._digest.add_file(joined, self.shards[0].name)
            self._digest.add_file(added, name)
            added = _join(joined, added)
        self.shards.append(outline.shard(name, joined.num_samples))
        self._joined = added

    def description(self) -> Description:
        return replace(self._joined, digest=self._digest.text(self._joined)) if len(self.shards) > 1 else self._joined


def _join(first: Description, second: Description) -> Description:
    if first.num_samples and second.num_samples:
        fields = tuple(map(join_entries, first.fields, second.fields))
    else:
        fields = first.fields if first.num_samples else second.fields
    metadata = first.metadata | {key: value for key, value in second.metadata.items() if key not in first.metadata}
    num_samples, has_keys = first.num_samples + second.num_samples, first.has_keys or second.has_keys
    features = first.features | second.features
    return replace(
        first, fields=fields, num_samples=num_samples, metadata=metadata, has_keys=has_keys, features=features
    )


def join_entries(first: FieldEntry, second: FieldEntry) -> FieldEntry:
    ranges = first.ranges | {name: bounds.union(first.ranges.get(name)) for name, bounds in second.ranges.items()}
    size_range, total_size = first.size_range.union(second.size_range), first.total_size + second.total_size
    return replace(first, ranges=ranges, size_range=size_range, total_size=total_size)


def _difference(first: Description, second: Description) -> str | None:
    advice = "Write them with the same fields and options"
    if set(first.field_names).isdisjoint(second.field_names):
        advice += ", or use Join(first, second) to put the fields of the same samples side by side"
    if first.field_names != second.field_names:
        return f"the first has the fields {first.field_names} and the second {second.field_names}. {advice}"
    for ours, theirs in zip(first.fields, second.fields, strict=True):
        for what in ("type", "parameters", "record_type"):
            one, other = getattr(ours, what), getattr(theirs, what)
            if one != other:
                return f"field {ours.name!r} has the {what} {one} in the first and {other} in the second. {advice}"
    if first.classes == second.classes:
        return None
    advice = "Write the second with the first's classes: `write_dataset --classes-from FIRST`, or `classes=`"
    if first.classes is None or second.classes is None:
        return f"only the {'second' if first.classes is None else 'first'} has a list of classes. {advice}"
    if not set(second.classes) <= set(first.classes):
        advice = "Write both again with one list of all their class names, in --classes-from or `classes=`"
    pairs = enumerate(zip_longest(first.classes, second.classes))
    label, names = next((label, names) for label, names in pairs if names[0] != names[1])
    one, other = ("missing" if name is None else repr(name) for name in names)
    return f"their classes differ: label {label} is {one} in the first and {other} in the second. {advice}"
