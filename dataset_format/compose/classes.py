"""Matching the classes of several datasets by name, so that a label means the same in all of them."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.memory import Array
from ..description import Description, FieldEntry
from ..read.storage import Storage

# These types keep class numbers among their stored values, which are handed over as they are.
_TYPES_WITH_LABELS = ("boxes", "mask", "instances")
_INTEGER_LABEL_NAMES = ("label", "labels", "cls", "target")
# Under one of these names, these types hold class numbers or a value for each class.
_OTHER_LABEL_NAMES, _OTHER_LABEL_TYPES = ("label", "labels"), ("array", "tensor", "float")
#: The entry of a file's metadata that lists, by field, the names of categories other than its classes.
CLASS_NAMES_KEY = "class_names"
_ONE_LIST = "To keep it, write the sources with one list of class names: `--classes-from`, or `classes=`"


class MatchedClasses(NamedTuple):
    #: The first dataset's classes, and then those that each later one adds. So adding a dataset changes no label.
    classes: list[str] | None
    #: For each dataset, and each of its fields that must be renumbered, the new number of each label.
    labels: list[dict[str, Array]]
    #: The fields whose labels cannot be made to agree, each with a sentence that says why.
    unmatched: dict[str, str]


def match_classes(parts: Sequence[Storage]) -> MatchedClasses:
    named = [part for part in parts if part.description.classes]
    # Many parts often share one long list, which is then matched only once.
    lists = {tuple(part.description.classes or ()): part for part in reversed(named)}
    numbers: dict[tuple[str, int], int] = {}
    classes: list[str] = []
    tables: dict[tuple[str, ...], Array] = {}
    for names in dict.fromkeys(tuple(part.description.classes or ()) for part in named):
        keys = list(_keys_of(names))
        for name, key in zip(names, keys, strict=True):
            if numbers.setdefault(key, len(classes)) == len(classes):
                classes.append(name)
        tables[names] = np.array([numbers[key] for key in keys], np.int64)
    labels: list[dict[str, Array]] = [{} for _ in parts]
    unmatched = dict(_differing_names(parts)) | dict(_unnamed_labels(parts, named))
    ambiguity = _ambiguous_name(lists)
    for part, own in zip(parts, labels, strict=True):
        if (table := tables.get(tuple(part.description.classes or ()))) is None:
            continue
        fields, is_renumbered = label_fields(part.description), (table != np.arange(len(table))).any()
        for entry in fields:
            if ambiguity:
                unmatched[entry.name] = f"the labels in {entry.name!r} cannot be matched, since {ambiguity}"
            elif is_renumbered and (obstacle := _obstacle(entry, fields, part.description)):
                unmatched.setdefault(
                    entry.name, f"{named[0].name} and {part.name} number their classes differently, and {obstacle}"
                )
            elif is_renumbered:
                own[entry.name] = table
    return MatchedClasses(classes or None, labels, unmatched)


def label_fields(description: Description) -> list[FieldEntry]:
    """The fields that the class names may belong to. A file does not record that, so it is told by name and type."""
    others = {field for field, names in names_by_field(description).items() if names != description.classes}
    fields = [entry for entry in description.fields if entry.name not in others]
    integers = [entry for entry in fields if entry.type == "int"]
    lists = [entry for entry in fields if "num_classes" in entry.parameters]
    if named := [entry for entry in integers if entry.name.lower() in _INTEGER_LABEL_NAMES]:
        return named + [entry for entry in lists if entry.parameters["num_classes"] == len(description.classes or ())]
    within_values = [entry for entry in fields if entry in lists or _has_labels_within(entry)]
    return within_values or [entry for entry in integers if _fits_classes(entry, description)] or integers


def _has_labels_within(entry: FieldEntry) -> bool:
    is_named = entry.name.lower() in _OTHER_LABEL_NAMES and entry.type in _OTHER_LABEL_TYPES
    return is_named or entry.type in _TYPES_WITH_LABELS


def _fits_classes(entry: FieldEntry, description: Description) -> bool:
    """Values beyond the classes suggest something else, such as an id or a width, unless the field's name is clear."""
    return entry.name.lower() in _INTEGER_LABEL_NAMES or entry.range_of("").high < len(description.classes or ())


def names_by_field(description: Description) -> dict[str, Any]:
    stored = description.metadata.get(CLASS_NAMES_KEY)
    return stored if isinstance(stored, dict) else {}


def joined_classes(descriptions: Sequence[Description]) -> tuple[list[str] | None, dict[str, Any]]:
    """A join's classes, and by field the names of its other categories, which a mixture must compare too.

    The classes are those of the first part that has any, unless a later part's labels replace that part's.
    """
    classes: list[str] | None = None
    labels: set[str] = set()
    names: dict[str, Any] = {}
    for each in descriptions:
        own = {entry.name for entry in label_fields(each)} if each.classes is not None else set()
        if each.classes is not None and (classes is None or own & labels):
            classes, labels = each.classes, own
        names |= dict.fromkeys(sorted(own), each.classes) | names_by_field(each)
    listed = {field for each in descriptions for field in names_by_field(each)}
    return classes, {field: own for field, own in names.items() if own != classes or field in listed}


def _keys_of(names: Sequence[str]) -> Iterator[tuple[str, int]]:
    """macOS and Linux store a folder's accents differently, and a list may have a name twice, as ImageNet has crane."""
    seen: Counter[str] = Counter()
    for name in (unicodedata.normalize("NFC", name) for name in names):
        yield name, seen[name]
        seen[name] += 1


def _obstacle(entry: FieldEntry, fields: Sequence[FieldEntry], description: Description) -> str | None:
    """Why a field cannot be renumbered, given all that may hold its dataset's labels."""
    if entry.type != "int":
        return f"the labels within the field {entry.name!r} cannot be renumbered. {_ONE_LIST}"
    integers = [each.name for each in fields if each.type == "int"]
    if len(integers) > 1:
        return f"it is not clear which of the fields {integers} holds the labels. {_ONE_LIST}"
    if not _fits_classes(entry, description):
        return f"it is not clear whether {entry.name!r} holds the labels, as it has values beyond them. {_ONE_LIST}"
    return None


def _ambiguous_name(lists: dict[tuple[str, ...], Storage]) -> str | None:
    first_seen: dict[str, tuple[int, Storage]] = {}
    for names, part in lists.items():
        for name, count in Counter(name for name, _ in _keys_of(names)).items():
            other_count, other = first_seen.setdefault(name, (count, part))
            if count != other_count:
                return f"{part.name} has {count} classes named {name!r} and {other.name} has {other_count}. {_ONE_LIST}"
    return None


def _unnamed_labels(parts: Sequence[Storage], named: Sequence[Storage]) -> Iterator[tuple[str, str]]:
    """Labels without names cannot be matched, unless they are all negative, which marks samples without a label."""
    holders = {entry.name: part for part in reversed(named) for entry in label_fields(part.description)}
    for part in (part for part in parts if not part.description.classes):
        for entry in part.description.fields:
            if entry.name in holders and not (entry.type == "int" and entry.range_of("").high < 0):
                sides = f"{holders[entry.name].name} names the classes in {entry.name!r}, but {part.name} does not"
                yield entry.name, f"{sides}. {_ONE_LIST}"


def _differing_names(parts: Sequence[Storage]) -> Iterator[tuple[str, str]]:
    """A converted table or a join keeps the names of its other categories by field. Those are not renumbered."""
    first_seen: dict[str, tuple[object, Storage]] = {}
    for part in parts:
        for field, names in names_by_field(part.description).items():
            other_names, other = first_seen.setdefault(field, (names, part))
            if names != other_names:
                sides = f"the numbers in {field!r} stand for other names in {part.name} than in {other.name}"
                yield field, f"{sides}. To keep it, write them with one list of names"
