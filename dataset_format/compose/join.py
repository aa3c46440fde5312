"""`Join`: the fields of several datasets, sample by sample, and the checks that they describe the same samples."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from ..common.arguments import one_of
from ..common.errors import CorruptDatasetError, UsageError
from ..common.memory import Array
from ..description import Description, FieldEntry
from ..read.storage import Storage
from ..remote.remote_storage import RemoteStorage
from ..shard import PARTNER_KEY
from .classes import CLASS_NAMES_KEY, joined_classes
from .source import ComposedSource, DatasetSource, ReadOptions, source_repr
from .storage import (
    ComposedStorage,
    SubsetStorage,
    all_within,
    composed_digest,
    different_keys_error,
    lanes_of,
    portable_name,
    subset_digest,
)

# A key lies among its sample's values, so reading all keys touches every page of a file. Up to this size that is done
# when a join is opened. Beyond it, evenly spaced samples are compared then, and every sample when it is loaded.
_SMALL_BYTES, _SMALL_LENGTH = 256 << 20, 1 << 17
_KEYS_COMPARED, _REMOTE_KEYS_COMPARED = 1024, 32


class Join(ComposedSource):
    """The fields of several datasets, sample by sample. `Loader` and `Dataset` take it in place of a path.

    The first part gives the samples and their order. The parts are checked when a loader or a dataset is built.

    Args:
        *parts: Two or more: paths, URLs, globs, lists of shards, `Dataset`s or other composed sources.
        on: "position" pairs samples by index, and refuses parts whose lengths or keys differ. "key" looks up the
            first part's keys in the others, which may be in any order and hold further samples.
        replace: The name, or the names, of fields that a later part replaces. True allows it for any field.
        check_partner: Whether a file that was written with `partner=` must be joined with that very dataset, rows
            of tokens only with rows that are cut in the same places, and a mixture only with one of the same weights.
    """

    def __init__(
        self,
        *parts: DatasetSource,
        on: Literal["position", "key"] = "position",
        replace: bool | str | Collection[str] = False,
        check_partner: bool = True,
    ) -> None:
        if len(parts) < 2:
            raise UsageError(
                f"Join needs at least two datasets, but got {len(parts)}. A list is one dataset of several shards; "
                "to join the files in a list, write Join(*files)"
            )
        names: Any = [] if isinstance(replace, bool) else [replace] if isinstance(replace, str) else replace
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"replace must be a field's name, a list of names, or True, not {replace!r}")
        super().__init__(parts)
        self._on, self._check_partner = one_of("on", on, ("position", "key")), bool(check_partner)
        self._replaces_any, self._replaced = replace is True, sorted(names)

    def __repr__(self) -> str:
        replace = self._replaces_any or self._replaced
        options = ['on="key"'] * (self._on == "key") + [f"replace={replace}"] * bool(replace)
        options += ["check_partner=False"] * (not self._check_partner)
        return f"Join({', '.join([*map(source_repr, self._parts), *options])})"

    def _compose(self, parts: list[Storage], options: ReadOptions) -> Storage:
        holders = self._holders(parts)
        by_key = self._on == "key"
        if self._check_partner:
            _check_cuts(parts)  # First, since it explains why rows of tokens differ in number.
        if not by_key:
            _check_lengths(parts)
        if self._check_partner:
            _check_pairing(parts, by_key)
        if by_key:
            keys = _all_keys(parts[0])
            return JoinedStorage(parts, holders, [None, *(_matches(keys, parts[0], part) for part in parts[1:])])
        _compare_keys([part for part in parts if part.description.has_keys])
        return JoinedStorage(parts, holders, [None] * len(parts))

    def _holders(self, parts: list[Storage]) -> dict[str, int]:
        """The part that gives each field. A replaced field keeps its place in the order."""
        holders: dict[str, int] = {}
        unused = set(self._replaced)
        for number, part in enumerate(parts):
            for name in part.description.field_names:
                if name in holders and not (self._replaces_any or name in self._replaced):
                    raise UsageError(
                        f"{parts[holders[name]].name} and {part.name} both have a field {name!r}. To use the later "
                        f"one, pass replace={name!r} to Join"
                    )
                unused -= {name} & holders.keys()
                holders[name] = number
        for name in sorted(unused):
            fields = "; ".join(f"{part.name} has {', '.join(part.description.field_names)}" for part in parts)
            raise UsageError(f"replace names {name!r}, but no two parts have such a field ({fields}). Check its name")
        return holders


class JoinedStorage(ComposedStorage):
    """Takes each field from the part that `holders` names. Sample `i` is a part's `i`, or else its `matches[n][i]`."""

    def __init__(self, parts: Sequence[Storage], holders: dict[str, int], matches: Sequence[Array | None]) -> None:
        self.matches = matches
        entries: list[FieldEntry] = []
        numbers: list[dict[int, int]] = [{} for _ in parts]
        for name, holder in holders.items():
            own = parts[holder].description.field_number(name)
            numbers[holder][own] = len(entries)
            entries.append(parts[holder].description.fields[own])
        lanes = [
            (lane if chosen is None else lane.taking(chosen)).renumbered(own_numbers)
            for part, own_numbers, chosen in zip(parts, numbers, matches, strict=True)
            for lane in lanes_of(part)
        ]
        descriptions = [part.description for part in parts]
        metadata = {key: value for each in reversed(descriptions) for key, value in each.metadata.items()}
        metadata.pop(PARTNER_KEY, None)
        classes, other_names = joined_classes(descriptions)
        if other_names:
            metadata[CLASS_NAMES_KEY] = other_names
        by_key = any(chosen is not None for chosen in matches)
        description = Description(
            tuple(entries),
            len(parts[0]),
            classes,
            metadata,
            any(each.has_keys for each in descriptions),
            composed_digest("join", [each.digest for each in descriptions], holders, by_key),
            functools.reduce(operator.or_, (each.features for each in descriptions)),
        )
        super().__init__(f"Join({', '.join(part.name for part in parts)})", description, parts, lanes)
        self.left_out = {name: why for name, why in self.left_out.items() if name not in holders}


def _check_lengths(parts: list[Storage]) -> None:
    first = parts[0]
    for part in parts[1:]:
        if len(part) != len(first):
            have_keys = first.description.has_keys and part.description.has_keys
            advice = 'Pass on="key" to Join' if have_keys else "Write one sample for each of the first's, in its order"
            raise UsageError(
                f"{first.name} has {len(first):,} samples and {part.name} has {len(part):,}, so they cannot be joined "
                f"by position. {advice}"
            )


def _check_pairing(parts: list[Storage], by_key: bool) -> None:
    """Two mixtures pair their sources one by one, so those are checked too."""
    _check_partners(parts, by_key)
    firsts = [] if by_key else map(first_of_joins, parts)
    blends = [(each.name, each.blend) for each in firsts if isinstance(each, ComposedStorage) and each.blend]
    if len(blends) < 2:
        return
    for (name, blend), (other_name, other) in itertools.pairwise(blends):
        if blend.listing != other.listing:
            raise UsageError(
                f"{name} and {other_name} differ in their weights or in their sources' lengths, so their samples would "
                "not line up. Join each source with its column, and mix the joins. If the samples are unrelated, pass "
                "check_partner=False to Join"
            )
    for sources in zip(*(blend.sources for _, blend in blends), strict=True):
        _check_cuts(list(sources))
        _check_pairing(list(sources), by_key)


def _check_cuts(parts: list[Storage]) -> None:
    """One token too many in a document would shift all later labels, and seldom change the number of rows."""
    firsts: dict[int, Storage] = {}
    for part in parts:
        if part.cuts is not None and (first := firsts.setdefault(part.cuts[0], part)).cuts != part.cuts:
            raise UsageError(
                f"{first.name} and {part.name} are cut in different places, so their tokens would not line up. Their "
                "documents must have the same lengths, and both or neither need a separator, whole_documents and "
                "drop_last. If the rows are unrelated, pass check_partner=False to Join"
            )


def partner_entry(partner: Storage) -> dict[str, str]:
    """What a file that is computed from `partner` stores of it. It still fits when that gains or loses columns."""
    return {"name": portable_name(first_of_joins(partner)), "digest": without_columns(partner)[0]}


def first_of_joins(storage: Storage) -> Storage:
    """A join has the samples of its first part, in their order."""
    while isinstance(storage, JoinedStorage):
        storage = storage.parts[0]
    return storage


def without_columns(storage: Storage) -> tuple[str, Storage]:
    """The digest that a source would have if each join were only its first part, and the dataset it is taken from."""
    first = first_of_joins(storage)
    if not isinstance(first, SubsetStorage):
        return first.description.digest, first
    digest, whole = without_columns(first.parts[0])
    if digest == first.parts[0].description.digest:  # This saves going through a long list of indices again.
        return first.description.digest, whole
    return subset_digest(digest, first.indices), whole


def _check_partners(parts: list[Storage], by_key: bool) -> None:
    """A recorded partner must be among the parts, unless they are all linked without it, as two columns of it are."""
    known = {without_columns(each)[0] for part in parts for each in all_within(part)}
    found = [list(_identities(part, by_key, known)) for part in parts]
    digests = [{digest for digest, _ in own} for own in found]
    present = {digest for own in found for digest, partner in own if partner is None}
    for part, own, own_digests in zip(parts, found, digests, strict=True):
        strangers = [other for other, theirs in zip(parts, digests, strict=True) if own_digests.isdisjoint(theirs)]
        for digest, partner in own:
            if strangers and digest not in present:
                raise UsageError(
                    f"{part.name} was written for {partner} (digest {digest[:12]}), and not for "
                    f"{' or '.join(map(_with_digest, strangers))}. Join it with that dataset, or write it again. "
                    "If you know that the samples are the same, pass check_partner=False to Join"
                )


def _with_digest(part: Storage) -> str:
    return f"{part.name} (digest {part.description.digest[:12]})"


def _identities(storage: Storage, in_any_order: bool, known: set[str]) -> Iterator[tuple[str, str | None]]:
    """The digests of the datasets whose samples these are, each with its name if it is only a recorded partner."""
    yield storage.description.digest, None
    if isinstance(storage, SubsetStorage) and not in_any_order:
        for digest, partner in itertools.islice(_identities(storage.parts[0], False, known), 1, None):
            yield subset_digest(digest, storage.indices), partner and f"a subset of {partner}"
    elif isinstance(storage, JoinedStorage) or (storage.parts and in_any_order):
        is_aligned = isinstance(storage, JoinedStorage) and storage.matches[-1] is None
        for part in storage.parts if in_any_order or is_aligned else storage.parts[:1]:
            yield from _identities(part, in_any_order, known)
    elif not storage.parts:
        yield " ".join(shard.digest for shard in storage.shards), None
        if partners := recorded_partners(storage):
            digests = [digest for digest, _ in partners]
            if not known.issuperset(digests):
                digests = [whole for whole in known if _has_slices_as_partners(storage, whole)] or digests
            yield " ".join(digests), partners[0][1] + " and others" * (len(partners) > 1)


def _has_slices_as_partners(storage: Storage, whole: str) -> bool:
    """Whether each file was computed from the slice of the dataset `whole` that it now lies beside."""
    for partner, group in itertools.groupby(storage.shards, lambda shard: shard.partner):
        shards = list(group)
        beside = range(shards[0].first_index, shards[-1].first_index + shards[-1].num_samples)
        if partner is None or partner["digest"] != subset_digest(whole, beside):
            return False
    return True


def recorded_partners(storage: Storage) -> list[tuple[str, str]]:
    """The digest and the name of the files' partner. There are several if each shard was computed from a shard."""
    partners: list[tuple[str, str]] = []
    for shard in storage.shards:
        match shard.partner:
            case {"digest": str(digest), "name": str(name)}:
                if not partners or partners[-1][0] != digest:
                    partners.append((digest, name))
            case invalid if invalid is not None:
                raise CorruptDatasetError(
                    f"the metadata's {PARTNER_KEY!r} is invalid. Write the file again", shard.name
                )
    return partners


def _compare_keys(parts: list[Storage]) -> None:
    if len(parts) < 2:
        return
    length = count = len(parts[0])
    if any(isinstance(each, RemoteStorage) for part in parts for each in all_within(part)):
        count = _REMOTE_KEYS_COMPARED
    elif length > _SMALL_LENGTH or sum(part.size for part in parts) > _SMALL_BYTES:
        count = _KEYS_COMPARED
    indices = np.linspace(0, length - 1, min(count, length)).round().astype(np.int64)
    for (first, ours), (second, theirs) in itertools.combinations([(p, _keys_at(p, indices)) for p in parts], 2):
        for index, keys in zip(indices.tolist(), zip(ours, theirs, strict=True), strict=True):
            if None not in keys and keys[0] != keys[1]:
                raise different_keys_error(index, (first.name, second.name), keys)


def _keys_at(part: Storage, indices: Array) -> list[str | None]:
    """A damaged sample counts as one without a key. It is reported when it is loaded, where it can be skipped."""
    try:
        return part.read_keys(indices)
    except CorruptDatasetError as error:
        if error.sample is None:
            raise
    if len(indices) == 1:
        return [None]
    return [key for half in np.array_split(indices, 2) for key in _keys_at(part, half)]


def _all_keys(part: Storage) -> list[str | None]:
    # Without keys, the first sample is enough to refuse the part. An empty part has no keys and needs none.
    keys = part.read_keys(np.arange(len(part) if part.description.has_keys else min(len(part), 1)))
    if None in keys:
        what = f"sample {keys.index(None)} has no key" if part.description.has_keys else "it has no keys"
        raise UsageError(f"{part.name} cannot be joined by key, since {what}. Write it with keys=, or join by position")
    return keys


def _matches(keys: list[str | None], first: Storage, part: Storage) -> Array:
    """For each of the first part's keys, the index of the sample that has it in `part`."""
    own = _all_keys(part)
    index_of = dict(zip(own, range(len(own)), strict=True))
    matches = np.array([index_of.get(key, -1) for key in keys], np.int64)
    if len(missing := np.flatnonzero(matches < 0)):
        shown = ", ".join(repr(keys[index]) for index in missing[:5]) + ", ..." * (len(missing) > 5)
        example = f" Its own keys are like {own[0]!r}." if len(missing) == len(keys) and own else ""
        raise UsageError(
            f"{part.name} lacks {len(missing):,} of the {len(keys):,} keys of {first.name}: {shown}.{example} "
            "Add those samples to it, or give Join a subset of the first dataset, as in Dataset(path)[indices]"
        )
    if len(index_of) < len(own):
        is_used = np.zeros(len(own), bool)
        is_used[matches] = True
        for index, key in enumerate(own):
            if index_of[key] != index and is_used[index_of[key]]:
                raise UsageError(
                    f"{part.name} cannot be joined with {first.name} by key, since its samples {index} and "
                    f"{index_of[key]} both have the key {key!r}. Give each sample its own key, or join by position"
                )
    return matches
