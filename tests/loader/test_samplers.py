"""Torch's samplers, and the weighted, repeated and bucketed orders."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from support import write
from support.numbered import augmented, epoch, numbered_file, rank_epochs, seen
from torch.utils import data

from stoker import BucketedOrder, ClassBalancedOrder, Loader, RepeatedOrder, UsageError, WeightedOrder
from stoker.fields import BytesField, IntField

LENGTH = 24


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return numbered_file(tmp_path_factory.mktemp("samplers"), LENGTH)


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield (random.randrange(LENGTH) + np.random.randint(LENGTH) + int(torch.randint(LENGTH, ()))) % LENGTH


def labels(batches):
    return [batch[1].tolist() for batch in batches]


def test_a_sampler_decides_the_order_and_its_repeats_are_augmented_afresh(path):
    samples, plain = seen(augmented(path, sampler=[5, 2, 5, torch.tensor(9)])), seen(augmented(path))
    assert [label for label, _ in samples] == [5, 2, 5, 9]
    assert [samples[0], samples[1], samples[3]] == [plain[5], plain[2], plain[9]]
    assert samples[2] != samples[0]


def test_a_batch_sampler_decides_each_batch_and_ranks_take_turns(path):
    batches = [[3], [1, 2, 4, 5, 6], [0, 0]]
    assert labels(Loader(path, 2, batch_sampler=batches)) == batches
    for pad, last in [(True, [[3]]), (False, [])]:
        loaders = [Loader(path, batch_sampler=batches, rank=rank, world_size=2, pad=pad) for rank in (0, 1)]
        assert [labels(loader) for loader in loaders] == [[[3], [0, 0]], [[1, 2, 4, 5, 6], *last]]
        assert [len(loader) for loader in loaders] == [2, 1 + pad]


def test_a_random_sampler_follows_the_loaders_seed_and_leaves_torchs_alone(path):
    before = torch.get_rng_state()
    loader = Loader(path, sampler=data.RandomSampler(range(LENGTH)), seed=1)
    first, second = epoch(loader), epoch(loader)
    assert torch.equal(torch.get_rng_state(), before)
    assert first != second
    torch.rand(1)
    shares = rank_epochs(path, 3, sampler=data.RandomSampler(range(LENGTH)), seed=1)
    assert shares == [first[rank::3] for rank in range(3)]


def test_a_samplers_own_generator_gives_torchs_order(path):
    def sampler():
        return data.WeightedRandomSampler(range(LENGTH), 40, generator=torch.Generator().manual_seed(4))

    loader, reference = Loader(path, sampler=sampler()), sampler()
    assert [epoch(loader), epoch(loader)] == [list(reference), list(reference)]
    next(iter(loader))
    resumed = Loader(path, sampler=sampler())
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(UsageError, match="gives epoch 2 another order"):
        iter(resumed)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.RandomSampler(range(LENGTH), replacement=True)},
        {"sampler": Endless()},
        {"batch_sampler": data.BatchSampler(data.RandomSampler(range(LENGTH)), 5, False)},
        {"batch_sampler": data.BatchSampler(Endless(), 2, False)},
    ],
)
def test_a_sampled_epoch_resumes_with_the_same_pixels(path, options):
    loader, resumed = augmented(path, **options), augmented(path, **options)
    batches = iter(loader)
    next(batches), next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert seen(itertools.islice(resumed, 4)) == seen(itertools.islice(batches, 4))


def test_an_endless_sampler_is_read_as_far_as_needed_and_cut_alike_by_any_ranks(path):
    loader = augmented(path, 300, sampler=Endless())
    whole = seen(itertools.islice(loader, 8))
    share = seen(itertools.islice(augmented(path, 100, sampler=Endless(), rank=1, world_size=3), 8))
    assert share == whole[1::3]
    assert loader.state_dict()["position"] == 2400
    with pytest.raises(TypeError):
        len(loader)


def test_a_sampler_without_a_length_can_end(path):
    loader = Loader(path, 2, sampler=iter(range(5)))
    assert labels(loader) == [[0, 1], [2, 3], [4]]
    assert loader.state_dict()["epoch"] == 1


def test_a_sampler_is_told_the_epoch_unless_the_caller_has_told_it(path):
    sampler, reference = (data.DistributedSampler(range(LENGTH), 2, 1) for _ in range(2))
    loader = Loader(path, sampler=sampler)
    for number in (0, 1, 7, 8):
        if number >= 7:
            sampler.set_epoch(number)
        reference.set_epoch(number)
        assert epoch(loader) == list(reference)


def test_a_sampler_that_gives_ranks_the_same_sample_gets_other_pixels_on_each(path):
    class Repeating(data.DistributedSampler):
        def __iter__(self):
            return iter([3])

    first, second = (seen(augmented(path, sampler=Repeating(range(2), 2, rank))) for rank in (0, 1))
    assert first[0][0] == second[0][0] == 3
    assert first != second


SHARDING = data.DistributedSampler(range(LENGTH), 2, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": SHARDING, "rank": 0, "world_size": 2}, "split it twice"),
        ({"batch_sampler": data.BatchSampler(SHARDING, 2, False), "rank": 0, "world_size": 2}, "split it twice"),
        ({"sampler": [0], "order": "random"}, "`order`"),
        ({"sampler": [0], "indices": [0]}, "`indices`"),
        ({"sampler": [0], "batch_sampler": [[0]]}, "`sampler`"),
        ({"batch_sampler": [[0]], "drop_last": True}, "`drop_last`"),
        ({"sampler": 3}, "must be iterable"),
        ({"sampler": [0, LENGTH]}, "sampler must yield sample indices.*24"),
        ({"sampler": [[0, 1]]}, "sampler must yield sample indices"),
        ({"batch_sampler": [0, 1]}, "must yield lists"),
        ({"batch_sampler": [[0], []]}, "empty batch"),
        ({"order": WeightedOrder([1, 2])}, "24 samples, each of which needs a weight"),
        ({"order": WeightedOrder([1, -1] * 12)}, "that of sample 1 is -1"),
        ({"order": WeightedOrder([1, 0] * 12), "indices": [1]}, "nothing can be drawn"),
        ({"order": ClassBalancedOrder("image")}, "needs an IntField"),
        ({"order": ClassBalancedOrder("class")}, "the fields are 'image', 'label'"),
        ({"order": RepeatedOrder(2, num_samples=49)}, "num_samples must be from 1 to 48"),
    ],
)
def test_bad_sampling_is_named(path, options, message):
    with pytest.raises(UsageError, match=message):
        list(Loader(path, **options))


def test_weighted_draws_follow_the_weights(path):
    weights = np.arange(LENGTH) % 4
    loader = augmented(path, 100, order=WeightedOrder(torch.tensor(weights), num_samples=1000))
    samples = seen(loader)
    counts = np.bincount([label for label, _ in samples], minlength=LENGTH)
    assert np.abs(counts - 1000 * weights / weights.sum()).max() < 2
    assert not counts[weights == 0].any()
    assert len(set(samples)) > 900
    assert len({label for label, _ in samples[:50]}) > 12
    assert set(epoch(Loader(path, order=WeightedOrder(weights, num_samples=20), indices=[4, 5, 6]))) == {5, 6}


def test_a_tiny_weight_is_drawn_in_some_epochs(path):
    loader = Loader(path, order=WeightedOrder([1, 0.25, 0.75] + [0] * 21, num_samples=2), seed=0)
    assert 10 <= sum(1 in epoch(loader) for _ in range(80)) <= 30


def test_classes_are_balanced_and_their_samples_take_turns(tmp_path):
    path = write(tmp_path / "skewed.stoker", {"kind": IntField()}, [(-7,)] * 90 + [(3,)] * 9 + [(10**12,)])
    loader = Loader(path, 90, order=ClassBalancedOrder("kind", num_samples=90), seed=0, with_indices=True)
    epochs = [next(iter(loader)) for _ in range(30)]
    assert all(Counter(kinds.tolist()) == {-7: 30, 3: 30, 10**12: 30} for kinds, _ in epochs)
    assert len({index for _, indices in epochs for index in indices.tolist()}) == 100


def test_repeated_augmentation_gives_each_copy_its_own_rank_and_pixels(path):
    shares = [seen(augmented(path, order=RepeatedOrder(3), rank=rank, world_size=3)) for rank in range(3)]
    first, second, third = ([label for label, _ in share] for share in shares)
    assert first == second == third
    assert len(set(first)) == LENGTH // 3
    assert len({sample for share in shares for sample in share}) == LENGTH


@pytest.mark.parametrize("field", ["data", "length"])
def test_bucketing_cuts_the_padding_and_keeps_every_sample(tmp_path, field):
    lengths = np.random.default_rng(0).integers(0, 200, 403)
    fields = {"length": IntField(), "data": BytesField()}
    path = write(tmp_path / "ragged.stoker", fields, [(length, bytes(length)) for length in lengths.tolist()])
    options = {"order": BucketedOrder(field, pool=25), "seed": 0, "pipelines": {"data": None}, "with_indices": True}
    loaders = [Loader(path, 4, rank=rank, world_size=2, pad=False, **options) for rank in (0, 1)]
    shares = [labels(loader) for loader in loaders]
    assert sorted(index for share in shares for batch in share for index in batch) == list(range(403))
    longest = np.array([[lengths[batch].max() for batch in share] for share in shares])
    assert 4 * longest.sum() < 1.1 * lengths.sum()
    assert abs(np.corrcoef(longest[0], np.arange(51))[0, 1]) < 0.4
    assert np.corrcoef(longest[0], longest[1])[0, 1] > 0.95
    assert labels(loaders[0]) != shares[0]
    with pytest.raises(UsageError, match="steps of 8 samples"):
        Loader(path, 5, **options).load_state_dict(loaders[0].state_dict())


def test_a_sampler_that_cannot_start_again_does_not_give_empty_epochs(path):
    class Restarting:
        def __iter__(self):
            self.rest = iter(range(3))
            return self

        def __next__(self):
            return next(self.rest)

    spent, restarting = Loader(path, sampler=(n for n in range(3))), Loader(path, sampler=Restarting())
    assert epoch(spent) == epoch(restarting) == epoch(restarting) == [0, 1, 2]
    with pytest.raises(UsageError, match="sampler is an iterator, which an earlier"):
        iter(spent)
