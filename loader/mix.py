"""`Mix`: several datasets as one, each drawn in proportion to its weight."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..dataset_format.common.arguments import real_number, whole_number
from ..dataset_format.common.errors import UsageError
from ..dataset_format.compose.classes import match_classes
from ..dataset_format.compose.concatenation import Concatenation
from ..dataset_format.compose.source import ComposedSource, DatasetSource, ReadOptions, plain_source, source_repr
from ..dataset_format.read.storage import Storage
from .order.mix_storage import MixedStorage, mixture_of, unabridged
from .order.mixture import MOST_POSITIONS
from .order.turns import LEAST_SHARE

# A repr or an error lists this many of a mixture's sources.
_MOST_SHOWN = 4


class Mix(ComposedSource):
    """Several datasets, each drawn in proportion to its weight. `Loader` and `Dataset` take it in place of a path.

    The weights hold in every stretch of a loader's order. Each source is drawn without repeats until it is used up,
    however many epochs that takes, and then starts again. A saved state also fits the mixture with other weights, or
    with further sources. As a `Dataset`, a mixture is its first epoch in sequential order.

    Args:
        sources: A dict from source to weight, or a list of (source, weight). A source is a path, a URL, a glob, a list
            of shards, a `Dataset` or another composed source. Only the ratios of the weights matter, and 0 is allowed.
        num_samples: The length of an epoch. By default, just enough to use up every source that has a weight.
        source_field: A name for a further integer field, which gives the place of each sample's source in `sources`.
    """

    def __init__(
        self,
        sources: Mapping[Any, float] | Iterable[tuple[DatasetSource, float]],
        *,
        num_samples: int | None = None,
        source_field: str | None = None,
    ) -> None:
        pairs = _pairs(sources)
        super().__init__(source for source, _ in pairs)
        self._weights = _checked_weights(pairs)
        self._num_samples = None if num_samples is None else whole_number("num_samples", num_samples, 1, MOST_POSITIONS)
        if source_field is not None and not (isinstance(source_field, str) and source_field):
            raise UsageError(f'source_field must be the name of a new field, such as "source", not {source_field!r}')
        self._source_field = source_field

    def __repr__(self) -> str:
        pairs = [f"({source_repr(part)}, {weight:g})" for part, weight in zip(self._parts, self._weights, strict=True)]
        options = {"num_samples": self._num_samples, "source_field": self._source_field}
        given = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
        return f"Mix([{_listed(pairs)}]{given})"

    def _compose(self, parts: list[Storage], options: ReadOptions) -> Storage:
        name = f"Mix({_listed([part.name for part in parts])})"
        for number, part in enumerate(parts):
            if not len(part):
                raise UsageError(
                    f"source {number} of {name}, {part.name}, has no samples to draw. Leave it out, or if it is a "
                    "subset, check the condition that chose its samples"
                )
        parts = [unabridged(part) for part in parts]
        classes, labels, unmatched = match_classes(parts)
        samples = Concatenation(
            parts, name=name, classes=classes, labels=labels, left_out=unmatched, number_field=self._source_field
        )
        mixture = mixture_of(parts, self._weights, self._num_samples or 0)
        return MixedStorage(samples, mixture, self._num_samples or mixture.length, self._num_samples)


def _pairs(sources: Any) -> list[tuple[Any, Any]]:
    rule = 'Mix takes a dict from source to weight, such as {"web.stoker": 0.7, "art.stoker": 0.3}, or a list of pairs'
    if isinstance(sources, set | frozenset):
        raise UsageError(f"{rule}, not a set, which has no lasting order")
    if isinstance(sources, str | bytes) or not isinstance(sources, Iterable):
        raise UsageError(f"{rule}, not {_shown(sources)}")
    pairs = list(sources.items() if isinstance(sources, Mapping) else sources)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError(f"{rule} (source, weight), but its list holds {_shown(pair)}")
    if not pairs:
        raise UsageError(f"{rule}, but got no sources")
    return [(source, weight) for source, weight in pairs]


def _checked_weights(pairs: list[tuple[Any, Any]]) -> list[float]:
    """The weights as floats. An array's or a tensor's element counts as its number."""
    weights = [
        real_number(f"the weight of {_shown(source)}", weight.item() if _is_element(weight) else weight, 0)
        for source, weight in pairs
    ]
    total = real_number("the sum of the weights", sum(weights))
    if not total:
        raise UsageError(f"the weights of {_listed([_shown(source) for source, _ in pairs])} are all 0. Raise one")
    for (source, _), weight in zip(pairs, weights, strict=True):
        if weight and weight / total < LEAST_SHARE:
            raise UsageError(
                f"the weight of {_shown(source)} is {weight:g} of {total:g} in all, and the least share is "
                f"{LEAST_SHARE:g}. Give it a larger weight, or 0"
            )
    return weights


def _is_element(value: Any) -> bool:
    return getattr(value, "shape", None) == ()


def _shown(source: Any) -> str:
    return source_repr(plain_source(source))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_SHOWN]) + f" and {len(names) - _MOST_SHOWN} more" * (len(names) > _MOST_SHOWN)
