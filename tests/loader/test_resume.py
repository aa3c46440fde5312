"""Saving a loader's position, and going on from it."""

import copy
import itertools
import json
import pickle

import numpy as np
import pytest
from support.numbered import ORDERS, augmented, numbered_file, seen

from stoker import ClassBalancedOrder, Loader, RepeatedOrder, StokerError, UsageError
from stoker.dataset_format.read.mapped import MappedStorage


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return numbered_file(tmp_path_factory.mktemp("resume"), 22)


def restored(path, state, **options):
    loader = augmented(path, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def state_after(loader, steps):
    list(itertools.islice(loader, steps))
    return loader.state_dict()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("order", [*ORDERS, ClassBalancedOrder(), RepeatedOrder()])
def test_a_state_from_any_step_continues_the_unbroken_stream(path, order, drop_last):
    loader, stream = augmented(path, order=order, drop_last=drop_last), []
    states = [(0, loader.state_dict())]
    for _ in range(2):
        for batch in loader:
            stream += seen([batch])
            states.append((len(stream), loader.state_dict()))
        states.append((len(stream), loader.state_dict()))
    stream += seen(loader)
    for count, state in states:
        resumed = restored(path, state, order=order, drop_last=drop_last, seed=None)
        assert [sample for _ in range(resumed.next_epoch, 3) for sample in seen(resumed)] == stream[count:]


@pytest.mark.parametrize("order", ORDERS)
def test_other_ranks_batch_sizes_and_threads_go_on_with_the_same_pixels(path, order):
    unbroken, samples, state = seen(augmented(path, order=order)), [], None
    for world_size, batch_size, num_workers, steps in [(2, 2, 1, 2), (3, 1, 3, 1), (4, 2, 2, None)]:
        states = []
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size, "num_workers": num_workers, "pad": False}
            loader = augmented(path, batch_size, order=order, **options)
            if state:
                loader.load_state_dict(state)
            samples += seen(itertools.islice(loader, steps))
            states.append(loader.state_dict())
        state = states[0]
        assert states == [state] * world_size
    assert sorted(samples) == sorted(unbroken)
    assert (state["epoch"], state["position"]) == (1, 0)


def test_a_rank_that_lacks_the_last_step_reports_the_same_position(path):
    states = [state_after(augmented(path, 7, rank=rank, world_size=3, pad=False), 1) for rank in range(3)]
    assert [(state["epoch"], state["position"]) for state in states] == [(0, 21)] * 3


def test_padding_is_augmented_afresh(path):
    samples = [seen(augmented(path, indices=[3], rank=rank, world_size=4))[0] for rank in range(4)]
    assert {label for label, _ in samples} == {3}
    assert len(set(samples)) == 4


def test_the_position_counts_batches_consumed_not_those_prefetched(path):
    loader = augmented(path, batches_ahead=5)
    batches = iter(loader)
    assert loader.state_dict()["position"] == 0
    next(batches)
    batches.close()
    assert list(batches) == []
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 4)


@pytest.mark.parametrize("steps", [2, 6])
def test_set_epoch_with_the_restored_epoch_keeps_the_position(path, steps):
    unbroken = augmented(path, order="random")
    unbroken.set_epoch(3)
    expected = [seen(unbroken)[4 * steps :], seen(unbroken)]
    unbroken.set_epoch(3)
    resumed, epochs = restored(path, state_after(unbroken, steps), order="random"), []
    for epoch in (3, 4):
        resumed.set_epoch(epoch)
        epochs.append(seen(resumed))
    assert epochs == expected


def test_set_epoch_with_another_epoch_starts_it_whole(path):
    resumed = restored(path, state_after(augmented(path), 2))
    resumed.set_epoch(1)
    assert len(seen(resumed)) == 22


def test_a_restored_loader_saves_the_same_state_and_keeps_its_len(path):
    state = state_after(augmented(path), 2)
    resumed = restored(path, state)
    assert resumed.state_dict() == state
    assert (len(iter(resumed)), len(resumed)) == (4, 6)
    assert resumed.state_dict() == state
    assert len(json.dumps(state)) < 400


@pytest.mark.parametrize(("steps", "left"), [(2, 14), (6, 22)])
def test_an_iterator_that_is_never_used_does_not_cost_the_restored_position(path, steps, left):
    state = state_after(augmented(path), steps)
    resumed = restored(path, state)
    unused = iter(resumed)
    assert seen(resumed) == seen(restored(path, state))
    assert (len(seen(unused)), resumed.next_epoch) == (left, state["epoch"] + 1)


def test_an_iterator_that_is_never_used_costs_an_epoch_unless_that_was_chosen(path):
    loader = augmented(path)
    iter(loader)
    assert loader.next_epoch == 1
    loader.set_epoch(5)
    iter(loader)
    assert loader.next_epoch == 5
    next(iter(loader))
    assert loader.next_epoch == 6


def test_a_glance_at_a_batch_does_not_lose_the_running_epochs_position(path):
    loader = augmented(path)
    batches = iter(loader)
    next(batches), next(iter(loader)), next(batches)
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 8)


def test_skipped_samples_are_not_read(path, monkeypatch):
    resumed, read, acquire = restored(path, state_after(augmented(path, batches_ahead=0), 4)), [], MappedStorage.acquire
    monkeypatch.setattr(MappedStorage, "acquire", lambda self, some: read.extend(some.tolist()) or acquire(self, some))
    list(resumed)
    assert sorted(read) == list(range(16, 22))


def test_a_state_from_another_dataset_is_refused(path, tmp_path):
    with pytest.raises(UsageError, match="another dataset, of 22 samples"):
        restored(numbered_file(tmp_path, 21), augmented(path).state_dict())


@pytest.mark.parametrize("options", [{"order": "random", "indices": [1, 2]}, {"indices": [2, 1]}, {}])
def test_a_state_from_another_order_or_subset_is_refused(path, options):
    with pytest.raises(UsageError, match="the state's order is sequential, of 2 indices"):
        restored(path, augmented(path, indices=[1, 2]).state_dict(), **options)


@pytest.mark.parametrize("change", [{"position": -3}, {"epoch": "1"}, {"seed": None}, {"version": 2}])
def test_a_malformed_state_is_refused(path, change):
    with pytest.raises(UsageError, match=next(iter(change))):
        restored(path, augmented(path).state_dict() | change)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_does_what_the_original_would(path, duplicate):
    original = augmented(path, order="random", seed=None, indices=np.arange(3, 20), rank=1, world_size=2)
    original.load_state_dict(state_after(original, 1))
    for _ in range(2):
        other = duplicate(original)
        assert other.state_dict() == original.state_dict()
        assert seen(other) == seen(original)


def test_a_pickled_loader_refuses_a_replaced_file(tmp_path):
    pickled = pickle.dumps(augmented(numbered_file(tmp_path, 3)))
    numbered_file(tmp_path, 4)
    with pytest.raises(StokerError, match="was replaced"):
        pickle.loads(pickled)


class Tagged(Loader):
    def __init__(self, path, tag):
        super().__init__(path)
        self.tag = tag


def test_a_pickled_loader_keeps_a_subclasss_attributes(path):
    assert pickle.loads(pickle.dumps(Tagged(path, "train"))).tag == "train"
