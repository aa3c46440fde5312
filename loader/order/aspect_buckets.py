"""`AspectBucketOrder`: a shuffle in which the images of each step have nearly one aspect ratio, and get one size.

Each bucket's samples are shuffled and cut into steps, and the steps of all buckets are shuffled together. A position
counts the samples of the steps so far. The shuffle within a bucket does not depend on the size of a step, so an
epoch can be resumed with another: what is left of each bucket is then cut anew.
"""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from ...dataset_format.common.arguments import image_size, real_number, whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.limits import IMAGE_PIXELS
from ...dataset_format.common.memory import Array
from ...pipeline.jit.draws import derive_key
from .orders import Population, fingerprint, permute
from .schedule import FINISHED, LAP_BITS, RankBatch, RankSlice, RemainingBatches

_MOST_BUCKETS = 4096
# Images are compared with the buckets in groups of about this many pairs.
_PAIRS_AT_ONCE = 1 << 20
_BAD_NOTES = "the state's 'check' does not fit its position. Give load_state_dict what a Loader's state_dict() returned"


@dataclass(frozen=True)
class AspectBucketOrder:
    """A shuffle whose steps each hold images of one bucket: the one whose aspect ratio is nearest to theirs.

    `BucketRGBImageDecoder` gives a batch the size of its bucket. All ranks have the same bucket in each step. A
    bucket's last step may be short, so `drop_last` leaves out a few samples of each bucket.

    Args:
        field: The `ImageField` whose sizes decide.
        sizes: The (height, width) of each bucket. Of two with one ratio, an image gets the one nearer in area.
        area: In place of `sizes`: the most pixels in an image. The buckets are the largest sizes within it,
            and the largest square.
        multiple_of: With `area`, what the buckets' sides are multiples of.
        max_ratio: With `area`, the most that a bucket's longer side may be, as a multiple of its shorter side.
    """

    field: str = "image"
    _: KW_ONLY
    sizes: Sequence[tuple[int, int]] | None = None
    area: int | None = None
    multiple_of: int = 64
    max_ratio: float = 4.0

    def __post_init__(self) -> None:
        if (self.sizes is None) == (self.area is None):
            raise UsageError("AspectBucketOrder needs either sizes=[(height, width), ...] or area=, such as 512 * 512")
        if self.sizes is not None:
            given = list(self.sizes) if isinstance(self.sizes, Iterable) else []
            if not given or not all(isinstance(size, Iterable) for size in given):
                raise UsageError(f"sizes must be a list of pairs (height, width), not {self.sizes!r}")
            object.__setattr__(self, "sizes", tuple(image_size("each of sizes", size) for size in given))
        if len(self.buckets) > _MOST_BUCKETS:
            raise UsageError(f"there may be {_MOST_BUCKETS} buckets at most. Give fewer sizes, or a larger multiple_of")
        IMAGE_PIXELS.check(max(height * width for height, width in self.buckets), "a bucket has")

    @property
    def buckets(self) -> list[tuple[int, int]]:
        """The (height, width) of each bucket, from the tallest shape to the widest."""
        sizes = self._sizes_within_area() if self.sizes is None else self.sizes
        return sorted(set(sizes), key=lambda size: (size[1] / size[0], size))

    def _sizes_within_area(self) -> list[tuple[int, int]]:
        step, max_ratio = whole_number("multiple_of", self.multiple_of, 1), real_number("max_ratio", self.max_ratio, 1)
        IMAGE_PIXELS.check(area := whole_number("area", self.area, 1), "a bucket has")
        if area < step * step:
            raise UsageError(
                f"area={area} is less than one square of multiple_of={step}. Give the height times the width"
            )
        sizes = []
        for short in itertools.takewhile(lambda side: side * side <= area, itertools.count(step, step)):
            long = area // short // step * step
            if long <= short * max_ratio:
                sizes += [(short, long), (long, short)]
        return [*sizes, (short, short)]  # A square image would otherwise lose a strip where no size is square.

    def _schedule(self, population: Population) -> BucketSchedule:
        return BucketSchedule(population, self.field, self.buckets, self._bucket_numbers(population))

    def _bucket_numbers(self, population: Population) -> Array:
        storage = population.storage
        number = storage.description.field_number(self.field)
        records = storage.read_records(number)
        # The records of objects have a height and a width too, but those may be 0 or 1 for any image.
        has_objects = storage.description.fields[number].type in ("boxes", "keypoints", "instances")
        if has_objects or not {"height", "width"} <= set(records.dtype.names or ()):
            raise UsageError(f"{storage.name}, field {self.field!r}: AspectBucketOrder needs an ImageField")
        heights, widths = (population.select(records[side]) for side in ("height", "width"))
        return _nearest_buckets(heights, widths, self.buckets)


def _nearest_buckets(heights: Array, widths: Array, buckets: Sequence[tuple[int, int]]) -> Array:
    """The number of each image's bucket.

    No logarithm is taken, since its last bit can differ between machines, and all ranks must break a tie alike.
    """
    bucket_heights, bucket_widths = np.array(buckets, np.float64).T
    nearest, at_once = np.empty(len(heights), np.int16), max(_PAIRS_AT_ONCE // len(buckets), 1)

    def distance(first: Array, second: Array) -> Array:
        return np.asarray(np.maximum(first, second) / np.minimum(first, second))

    sizes, size_of = np.unique(heights.astype(np.uint64) << np.uint64(32) | widths, return_inverse=True)
    for start in range(0, len(sizes), at_once):
        some = sizes[start : start + at_once, None]
        height, width = (np.maximum(side, 1).astype(np.float64) for side in np.divmod(some, np.uint64(1 << 32)))
        by_ratio = distance(width * bucket_heights, height * bucket_widths)
        by_area = distance(height * width, bucket_heights * bucket_widths)
        by_area[by_ratio > by_ratio.min(axis=1, keepdims=True)] = np.inf
        nearest[start : start + len(some)] = by_area.argmin(axis=1)
    return np.asarray(nearest[size_of])


class _Cut(NamedTuple):
    """How an epoch is cut into steps from the position `start` on."""

    start: int
    step_size: int
    #: Steps with fewer samples come last. Some ranks have no batch in them, and would otherwise fall out of step.
    least: int

    @classmethod
    def of(cls, start: int, rank_slice: RankSlice) -> _Cut:
        return cls(start, rank_slice.step_size, 1 if rank_slice.pad else rank_slice.world_size)

    def __str__(self) -> str:
        return f"{self.start}:{self.step_size}:{self.least};"


class _Steps(NamedTuple):
    """Steps in their order. Each takes `counts` samples of a bucket's shuffle, from `firsts` on."""

    buckets: Array
    firsts: Array
    counts: Array
    #: The position after each step.
    ends: Array

    def at(self, where: Array) -> _Steps:
        return _Steps(*(column[where] for column in self))


class BucketSchedule:
    """Gives each rank its batches, given the number of the bucket that each member of the population is in."""

    keeps_to_blocks = False

    def __init__(
        self, population: Population, field: str, buckets: Sequence[tuple[int, int]], bucket_of: Array
    ) -> None:
        self._population, self.buckets = population, buckets
        self._members, self._sizes = (
            np.argsort(bucket_of, kind="stable"),
            np.bincount(bucket_of, minlength=len(buckets)),
        )
        self._starts = np.cumsum(self._sizes) - self._sizes
        digest = fingerprint(np.array(buckets, "<i8"))
        self.name = f"{len(buckets)} aspect buckets ({digest}) by {field!r}, of {population}"

    def terms(self) -> dict[str, str]:
        return {"order": self.name}

    def position_after(self, seed: int, epoch: int, steps: int, rank_slice: RankSlice) -> int:
        every = self._steps_after(derive_key("order", seed, epoch), 0, [_Cut.of(0, rank_slice)])
        ends = _taken(every, rank_slice._replace(rank=0)).ends
        return int(ends[steps - 1]) if steps <= len(ends) else len(self._population)

    def num_steps(self, rank_slice: RankSlice) -> int:
        whole, rests = np.divmod(self._sizes, rank_slice.step_size)
        return int(whole.sum() + np.count_nonzero(rests >= fewest_taken(rank_slice)))

    def remaining(self, seed: int, epoch: int, start: int, rank_slice: RankSlice, check: str = "") -> RemainingBatches:
        """`check` lists the cuts that the epoch has had so far."""
        warn_of_small_buckets(self.buckets, self._sizes, rank_slice, "the same {:,} samples out of every epoch")
        key, cut = derive_key("order", seed, epoch), _Cut.of(start, rank_slice)
        found = re.findall(r"(\d{1,18}):([1-9]\d{0,17}):(\d{1,18});", check if start else "")
        cuts = [_Cut(*map(int, numbers)) for numbers in found] or [cut._replace(start=0)]
        if cuts[-1][1:] != cut[1:]:
            cuts.append(cut)
        steps = self._steps_after(key, start, cuts)
        own, all_ends = _taken(steps, rank_slice), _taken(steps, rank_slice._replace(rank=0)).ends
        return RemainingBatches(
            batches=self._batches(key, own, int(all_ends.max(initial=0)), rank_slice),
            num_steps=len(own.ends),
            largest_batch=min(rank_slice.batch_size, len(self._population)),
            spare=lambda number: int(self._population.draw(np.array([number % len(self._population)])).indices[0]),
            check="".join(map(str, cuts)),
        )

    def _steps_after(self, key: int, position: int, cuts: Sequence[_Cut]) -> _Steps:
        used = np.zeros_like(self._sizes)
        for cut, stop in zip(cuts, [*(later.start for later in cuts[1:]), position], strict=True):
            if cut.start != used.sum():
                raise UsageError(_BAD_NOTES)
            steps = self._cut(key, used, cut)
            np.add.at(used, steps.buckets[steps.ends <= stop], steps.counts[steps.ends <= stop])
        if position != used.sum():
            raise UsageError(_BAD_NOTES)
        return steps.at(steps.ends > position)

    def _cut(self, key: int, used: Array, cut: _Cut) -> _Steps:
        """Cut what is left of each bucket, after the first `used` samples of its shuffle, into steps."""
        whole, rests = np.divmod(self._sizes - used, cut.step_size)
        steps_in = whole + (rests > 0)
        buckets = np.repeat(np.arange(len(used)), steps_in)
        numbers = np.arange(len(buckets)) - (np.cumsum(steps_in) - steps_in)[buckets]
        counts = np.where(numbers < whole[buckets], cut.step_size, rests[buckets])
        order = permute(np.arange(len(buckets)), len(buckets), derive_key(key, "steps", cut.start))
        order = order[np.argsort(-np.minimum(counts[order], cut.least), kind="stable")]
        buckets, counts = buckets[order], counts[order]
        # Each step takes the next samples of its bucket, so that those used so far are always the first of its shuffle.
        by_bucket, firsts = np.argsort(buckets, kind="stable"), np.empty_like(counts)
        firsts[by_bucket] = np.cumsum(counts[by_bucket]) - counts[by_bucket]
        left = self._sizes - used
        firsts += (used - (np.cumsum(left) - left))[buckets]
        return _Steps(buckets, firsts, counts, cut.start + np.cumsum(counts))

    def _batches(self, key: int, steps: _Steps, last_end: int, rank_slice: RankSlice) -> Iterator[RankBatch]:
        for bucket, first, count, end in (map(int, step) for step in zip(*steps, strict=True)):
            laps, places = np.divmod(np.array(rank_slice._replace(drop_last=False).positions(0, count)), count)
            shuffled = permute(first + places, int(self._sizes[bucket]), derive_key(key, "bucket", bucket))
            indices, occurrences = self._population.draw(self._members[self._starts[bucket] + shuffled])
            reached = FINISHED if end == last_end else end
            yield RankBatch(indices, occurrences + (laps << LAP_BITS), reached, self.buckets[bucket])


def warn_of_small_buckets(buckets: Sequence[tuple[int, int]], sizes: Array, rank_slice: RankSlice, loss: str) -> None:
    """`drop_last` leaves out other samples in each epoch, except in a bucket that has no full step at all.

    `loss` says which are left out, and is formatted with their number.
    """
    small = np.flatnonzero((sizes > 0) & (sizes < fewest_taken(rank_slice))).tolist()
    if rank_slice.drop_last and len(small):
        warnings.warn(
            f"drop_last=True leaves {loss.format(sizes[small].sum())}, since their buckets do not fill one step of "
            f"{rank_slice.step_size}: {[buckets[n] for n in small]!s:.200}. Pass drop_last=False, or give "
            "AspectBucketOrder sizes= without those",
            stacklevel=1,
        )


def fewest_taken(rank_slice: RankSlice) -> int:
    """The fewest samples that a step must have for this rank to get a batch in it."""
    if rank_slice.drop_last:
        return rank_slice.step_size - (rank_slice.world_size - 1) * rank_slice.pad
    return 1 if rank_slice.pad else rank_slice.rank + 1


def _taken(steps: _Steps, rank_slice: RankSlice) -> _Steps:
    return steps.at(steps.counts >= fewest_taken(rank_slice))
