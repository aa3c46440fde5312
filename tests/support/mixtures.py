"""Files whose samples can be told apart in a mixture, and ways to run and check a job of several ranks."""

import itertools
import json

import numpy as np

from stoker import Loader
from stoker.fields import IntField
from support import write

#: A sample's id is its source's number times this, plus its index.
STRIDE = 1_000_000


def id_files(folder, lengths):
    return [
        write(folder / f"{number}.stoker", {"id": IntField()}, [(number * STRIDE + n,) for n in range(length)])
        for number, length in enumerate(lengths)
    ]


class Job:
    """One loader for each rank. It gives the samples of each step in the order of their positions."""

    def __init__(self, source, batch_size=4, world_size=1, state=None, **options):
        options = {"seed": 3, "num_workers": 1, "batches_ahead": 0, "world_size": world_size, **options}
        self.loaders = [Loader(source, batch_size, rank=rank, **options) for rank in range(world_size)]
        if state is not None:
            self.load(state)

    def load(self, state):
        for loader in self.loaders:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return self

    def state(self):
        states = [loader.state_dict() for loader in self.loaders]
        assert states == states[:1] * len(states)
        return states[0]

    def steps(self, until_epoch=None):
        """Each step's samples, from epoch to epoch. A sample is the tuple of its outputs, or its only output."""
        while until_epoch is None or self.loaders[0].next_epoch < until_epoch:
            for batches in itertools.zip_longest(*self.loaders):
                shares = [_samples(batch) for batch in batches if batch is not None]
                yield [sample for turn in itertools.zip_longest(*shares) for sample in turn if sample is not None]

    def samples(self, steps=None, until_epoch=None):
        return [sample for step in itertools.islice(self.steps(until_epoch), steps) for sample in step]


def _samples(batch):
    columns = [output.tolist() for output in batch]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def assert_whole_passes(drawn, members):
    """A source's draws must go through all of its members before they repeat one."""
    for first in range(0, len(drawn), len(members)):
        left = list(members)
        for sample in drawn[first : first + len(members)]:
            assert sample in left, f"{sample} came again in pass {first // len(members)}"
            left.remove(sample)


def assert_no_repeats_or_skips(ids, lengths):
    ids = np.asarray(ids)
    for number, length in enumerate(lengths):
        own = ids[ids // STRIDE == number] % STRIDE
        for first in range(0, len(own), length):
            one_pass = own[first : first + length]
            assert len(np.unique(one_pass)) == len(one_pass), f"source {number} repeats in pass {first // length}"


def worst_stretch(sources, weights):
    """The most by which a source's count in any stretch differs from its share."""
    shares = np.array(weights) / sum(weights)
    ahead = np.cumsum((np.asarray(sources)[:, None] == np.arange(len(shares))) - shares, axis=0)
    return (ahead.max(axis=0, initial=0) - ahead.min(axis=0, initial=0)).max()
