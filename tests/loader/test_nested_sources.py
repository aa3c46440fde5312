"""Random nestings of Join, Mix, subsets and shards, against a model that is made of Python lists."""

import itertools
import random
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

import pytest
from support.mixtures import Job, assert_whole_passes
from support.numbered import ORDERS

from stoker import Dataset, DatasetWriter, Join, Mix
from stoker.fields import IntField
from stoker.pipeline.jit.draws import derive_key

pytestmark = pytest.mark.filterwarnings("ignore:.*is a part of another source")


class Model(NamedTuple):
    source: object
    #: Each sample's (id, tag).
    rows: list
    #: For a mixture, (weight, model) for each part.
    parts: list | None = None
    #: Whether `num_samples` cuts the mixture short.
    is_abridged: bool = False
    #: For a `Mix`, the same with other weights and its parts in reverse.
    reweighted: object = None


def split_mix(key, number):
    bits = (key + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def dealt(lighter, heavier, share, node):
    """Interleave two endless iterators. The lighter has one random place in each stratum."""
    key = split_mix(derive_key("listing"), node)
    for stratum in itertools.count():
        length = (stratum + 1) // share - stratum // share
        taken = (split_mix(key, stratum) >> 33) * length >> 31
        yield from (next(lighter if place == taken else heavier) for place in range(length))


def leaves_of(model, share=Fraction(1)):
    """The sources of a mixture and of the mixtures within it, each with its share."""
    if model.parts is None:
        return [(share, model)]
    total = sum(weight for weight, _ in model.parts)
    return [leaf for weight, part in model.parts for leaf in leaves_of(part, share * weight / total)]


def endless(model):
    """A mixture in sequential order, as (number of the source, row)."""
    sources, nodes = itertools.count(), itertools.count(len(leaves_of(model)))

    def grow(model):
        if model.parts is None:
            number = next(sources)
            return number, ((number, row) for row in itertools.cycle(model.rows))
        trees = [(weight, *grow(part)) for weight, part in model.parts]
        trees = [tree for tree in trees if tree[0]]
        while len(trees) > 1:
            (light, _, lighter), (heavy, _, heavier), *trees = sorted(trees, key=lambda tree: tree[:2])
            node = next(nodes)
            trees.append((light + heavy, node, dealt(lighter, heavier, Fraction(light, light + heavy), node)))
        return trees[0][1:]

    return grow(model)[1]


def covering_length(model):
    leaves = leaves_of(model)
    left = {number: len(leaf.rows) for number, (share, leaf) in enumerate(leaves) if share}
    expected = round(max(len(leaf.rows) / share for share, leaf in leaves if share))
    for length, (number, _) in enumerate(endless(model), 1):
        left[number] -= 1
        if max(left.values()) <= 0:
            return max(length, expected)


class Nester:
    def __init__(self, folder, seed):
        self.folder, self.rng, self.numbers = folder, random.Random(seed), itertools.count()

    def any(self, depth):
        kinds = [self.mix, self.mix, self.join, self.subset] if depth else [self.shards]
        return self.rng.choice(kinds)(depth)

    def shards(self, depth):
        pieces = [
            [(next(self.numbers), 0) for _ in range(self.rng.randint(1, 4))] for _ in range(self.rng.randint(1, 2))
        ]
        paths = [self._write({"id": IntField(), "tag": IntField()}, rows, [id for id, _ in rows]) for rows in pieces]
        return Model(paths if paths[1:] else paths[0], [row for rows in pieces for row in rows])

    def subset(self, depth):
        part = self.any(depth - 1)
        if self.rng.random() < 0.3:
            cut = slice(self.rng.randrange(len(part.rows)), None, self.rng.choice([1, 2, -1]))
            return Model(Dataset(part.source)[cut], part.rows[cut])
        indices = self.rng.choices(range(len(part.rows)), k=self.rng.randint(1, 6))
        return Model(Dataset(part.source)[indices], [part.rows[index] for index in indices])

    def join(self, depth):
        part, salt, on = self.any(depth - 1), self.rng.randint(1, 999), self.rng.choice(["position", "key"])
        ids = [id for id, _ in part.rows]
        if on == "key":
            ids = self.rng.sample(sorted({*ids, -1}), len({*ids, -1}))
        column = self._write({"tag": IntField()}, [(salt * id + 1,) for id in ids], ids)

        def tagged(model):
            parts = model.parts and [(weight, tagged(each)) for weight, each in model.parts]
            return Model(None, [(id, salt * id + 1) for id, _ in model.rows], parts)

        joined = tagged(part._replace(parts=None) if part.is_abridged else part)
        return joined._replace(source=Join(part.source, column, on=on, replace="tag"))

    def mix(self, depth):
        parts = [self.any(self.rng.randrange(depth)) for _ in range(self.rng.randint(1, 3))]
        # These add up to a power of two, so that floats hold the shares exactly, and ties fall as in the model.
        weights = self.rng.choice(
            {1: [[1]], 2: [[1, 1], [3, 5], [1, 3], [0, 2]], 3: [[1, 1, 2], [3, 2, 3]]}[len(parts)]
        )
        model = Model(None, [], list(zip(weights, parts, strict=True)))
        covering, num_samples = covering_length(model), self.rng.choice([None, None, self.rng.randint(1, 25)])
        rows = [row for _, row in itertools.islice(endless(model), num_samples or covering)]
        source = Mix([(part.source, weight) for weight, part in model.parts], num_samples=num_samples)
        reweighted = Mix([(part.source, 1 + 2 * n) for n, part in enumerate(parts[::-1])])
        return Model(source, rows, model.parts, len(rows) < covering, reweighted)

    def _write(self, fields, rows, ids):
        path = self.folder / f"{next(self.numbers)}.stoker"
        writer = DatasetWriter(path, fields, num_workers=1, progress=False)
        writer.from_indexed_dataset(rows, keys=[str(id) for id in ids])
        return path


@pytest.fixture(params=range(30))
def case(request, tmp_path):
    """A model of at most a few dozen samples, and an order."""
    nester = Nester(tmp_path, request.param)
    model = next(model for model in iter(lambda: nester.any(3), None) if 3 <= len(model.rows) <= 40)
    return model, ORDERS[request.param % 3]


def test_a_nesting_agrees_with_the_model_and_resumes_at_every_step(case):
    model, order = case
    with Dataset(model.source) as dataset:
        assert list(dataset) == model.rows
        assert dataset.column("tag").tolist() == [tag for _, tag in model.rows]

    job, stream = Job(model.source, 2, 2, order=order, pad=False, with_indices=True), []
    states = [(0, job.state())]
    for step in job.steps(until_epoch=2):
        stream += step
        states.append((len(stream), job.state()))
    rows = [(id, tag) for id, tag, _ in stream]
    assert len(rows) == 2 * len(model.rows)
    assert all(model.rows[index] == (id, tag) for id, tag, index in stream if index < len(model.rows))
    if model.parts is None:
        for epoch in (rows[: len(model.rows)], rows[len(model.rows) :]):
            assert epoch == model.rows if order == "sequential" else sorted(epoch) == sorted(model.rows)
    elif order == "sequential":
        assert rows == [row for _, row in itertools.islice(endless(model), len(rows))]
        assert [index for _, _, index in stream[: len(model.rows)]] == list(range(len(model.rows)))
    else:
        check_shuffled_mixture(model, rows)

    options = {"order": order, "pad": False, "with_indices": True, "seed": 99}
    others = [Job(model.source, 7, 1, os_cache=False, **options), Job(model.source, 3, 3, **options)]
    for (count, state), other in zip(states, itertools.cycle(others)):
        assert other.load(state).samples(until_epoch=2) == stream[count:]

    if model.reweighted is not None:
        count, state = states[len(states) // 3]
        changed = Job(model.reweighted, 5, 1, state=state, **options).samples(6)
        check_passes(model, [(id, tag) for id, tag, _ in stream[:count] + changed])


def check_shuffled_mixture(model, rows):
    for share, leaf in leaves_of(model):
        assert abs(sum(row in leaf.rows for row in rows) - share * len(rows)) < 3.4
    check_passes(model, rows)


def check_passes(model, rows):
    seen = Counter(rows)
    for _, leaf in leaves_of(model):
        drawn = [row for row in rows if row in leaf.rows]
        assert_whole_passes(drawn, leaf.rows)
        seen -= Counter(drawn)
    assert not seen
