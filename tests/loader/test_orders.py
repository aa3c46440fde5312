"""Orders, and how ranks cut them."""

import types
from collections import Counter

import numpy as np
import pytest
from support.numbered import ORDERS, epoch, numbered_file, rank_epochs

from stoker import Loader, UsageError
from stoker.dataset_format.description import Description, FieldEntry
from stoker.dataset_format.read.blocks import interleaving
from stoker.dataset_format.read.storage import Storage
from stoker.loader.order import ranks
from stoker.loader.order.options import make_schedule
from stoker.loader.order.orders import Population
from stoker.loader.order.schedule import RankSlice


class Imagined(types.SimpleNamespace):
    """All that an order reads of a dataset."""

    def __init__(self, length, sample_bytes=100_000):
        entry = FieldEntry("image", "bytes", {}, np.dtype("<u8"), total_size=length * sample_bytes)
        super().__init__(name="imagined", description=Description((entry,), length))

    def __len__(self):
        return self.description.num_samples


def batches_of(length, order, batch_size=256, rank=0, world_size=1, start=0, indices=None, epoch=0):
    cut = RankSlice(batch_size, rank, world_size, False, False)
    schedule = make_schedule(Population(Imagined(length), indices), order, None, None, cut)
    return (share.indices for share in schedule.remaining(0, epoch, start, cut).batches)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return numbered_file(tmp_path_factory.mktemp("orders"), 50)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("length", [1, 2, 383, 385, 12_289, 50_001, 200_003])
def test_an_epoch_has_each_sample_once(order, length):
    assert np.array_equal(np.sort(np.concatenate(list(batches_of(length, order)))), np.arange(length))


@pytest.mark.parametrize("order", ORDERS)
def test_a_subset_keeps_its_repeats(order):
    indices = np.random.default_rng(0).integers(0, 50_000, 9_000)
    assert np.array_equal(np.sort(np.concatenate(list(batches_of(50_000, order, indices=indices)))), np.sort(indices))


def test_orders_never_change_since_saved_states_hold_positions_in_them():
    assert next(batches_of(1_000_000, "random", 4)).tolist() == [577664, 165507, 515991, 659343]
    assert next(batches_of(1_000_000, "quasi_random", 4, start=500_000)).tolist() == [829556, 370955, 106628, 843540]


@pytest.mark.parametrize("order", ["random", "quasi_random"])
def test_seed_and_epoch_do_not_add_up(path, order):
    first, second = Loader(path, order=order, seed=0), Loader(path, order=order, seed=1)
    first.set_epoch(1)
    assert epoch(first) != epoch(second)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 7), (3, 4), (7, 1)])
def test_ranks_take_turns_at_one_order(path, order, world_size, batch_size):
    whole = epoch(Loader(path, order=order, seed=3))
    shares = rank_epochs(path, world_size, batch_size=batch_size, order=order, seed=3, pad=False)
    assert shares == [whole[rank::world_size] for rank in range(world_size)]


def test_validation_of_ten_samples_on_three_ranks_sees_each_once(path):
    assert rank_epochs(path, 3, indices=range(10), batch_size=2, pad=False) == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("length", [1, 3])
def test_fewer_samples_than_ranks_give_equal_steps(path, order, length):
    shares = rank_epochs(path, 4, indices=range(length), order=order)
    assert [len(share) for share in shares] == [1, 1, 1, 1]
    assert {share[0] for share in shares} == set(range(length))


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [[4, 4, 4, 1]] * 4),
        ({"pad": False}, [[4, 4, 4, 1]] * 2 + [[4, 4, 4]] * 2),
        ({"drop_last": True}, [[4, 4, 4]] * 4),
        ({"indices": range(31), "drop_last": True}, [[4, 4]] * 4),
        ({"indices": range(31), "drop_last": True, "pad": False}, [[4]] * 4),
        ({"indices": []}, [[]] * 4),
    ],
)
def test_len_counts_this_ranks_batches(path, options, sizes):
    for rank in range(4):
        loader = Loader(path, 4, rank=rank, world_size=4, **options)
        assert [len(batch[0]) for batch in loader] == sizes[rank]
        assert len(loader) == len(sizes[rank])


def test_ranks_without_a_seed_still_share_one_order(path):
    shares = rank_epochs(path, 2, order="random")
    assert sorted(shares[0] + shares[1]) == list(range(50))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1}, "go together"),
        ({"rank": 2, "world_size": 2}, "rank must be from 0 to 1, not 2"),
        ({"distributed": True}, "init_process_group"),
        ({"order": "shuffled"}, "QUASI_RANDOM"),
    ],
)
def test_bad_arguments_are_named(path, options, message):
    with pytest.raises(UsageError, match=message):
        Loader(path, **options)


def test_a_nodes_ranks_share_the_default_threads(path, monkeypatch):
    monkeypatch.setattr("stoker.loader.order.ranks.available_cores", lambda: 32)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert Loader(path, rank=0, world_size=16).num_workers == 4
    assert Loader(path, num_workers=5, rank=0, world_size=16).num_workers == 5


def class_mix(batches, length, classes):
    """The mean number of classes in a batch, and the mean share of its commonest, on a class-sorted file."""
    counts = [np.bincount(batch * classes // length) for batch in batches if len(batch) == 256]
    return np.mean([np.count_nonzero(count) for count in counts]), np.mean([count.max() for count in counts])


@pytest.mark.parametrize(
    ("length", "classes", "world_size"), [(5_000, 10, 1), (50_000, 10, 1), (50_000, 1000, 1), (1_281_167, 1000, 8)]
)
def test_quasi_random_batches_mix_sorted_classes_like_a_true_shuffle(length, classes, world_size):
    quasi, true = (
        class_mix(batches_of(length, order, world_size=world_size), length, classes)
        for order in ("quasi_random", "random")
    )
    assert quasi[0] > 0.97 * true[0]
    assert quasi[1] < 1.1 * true[1]


def test_quasi_random_batches_mix_a_small_stretch_of_a_large_file():
    batch = next(batches_of(1_281_167, "quasi_random", 16, indices=np.arange(640)))
    assert len(set(batch // 64)) >= 6


@pytest.mark.parametrize("world_size", [2, 6, 8, 48, 1024])
@pytest.mark.parametrize("start", [0, 100_001])
def test_a_rank_touches_little_more_than_its_share_of_runs(world_size, start):
    length = 1_281_167
    run_length = interleaving(Imagined(length).description).run_length
    indices = np.concatenate(list(batches_of(length, "quasi_random", rank=1, world_size=world_size, start=start)))
    assert run_length == 16
    assert len(np.unique(indices // run_length)) * run_length <= 1.1 * len(indices)


@pytest.mark.parametrize("indices", [None, np.arange(0, 200_000, 3)])
def test_a_stream_finishes_a_run_before_it_begins_the_next(indices):
    streams, run_length = interleaving(Imagined(200_000).description)
    runs = np.concatenate(list(batches_of(200_000, "quasi_random", indices=indices))) // run_length
    visits = Counter(runs[:streams].tolist() + runs[streams:][runs[streams:] != runs[:-streams]].tolist())
    assert sum(visits.values()) <= len(visits) + streams + 1


def test_no_sample_is_always_among_the_last():
    tails = [set(list(batches_of(25_603, "quasi_random", 25_000, epoch=number))[1].tolist()) for number in range(4)]
    assert not set.intersection(*tails)


@pytest.mark.parametrize("order", ORDERS)
def test_any_position_of_a_trillion_samples_is_in_reach(order):
    length = 10**12
    last = [next(batches_of(length, order, 2, rank, 1024, start=length - 2048)) for rank in (0, 1023)]
    assert len(set(np.concatenate(last).tolist())) == 4
    assert 0 <= np.min(last) <= np.max(last) < length


@pytest.fixture
def other_rank(monkeypatch):
    """Makes this process rank 0 of two. The other has the same arguments, but for what a test sets here."""
    other = types.SimpleNamespace(host=None, terms={})

    def gather(gathered, own):
        terms, fresh, (host, cores) = own
        gathered[:] = own, (terms | other.terms, fresh, (other.host or host, cores))

    group = {"is_available": lambda: True, "is_initialized": lambda: True, "get_rank": lambda: 0}
    group |= {"get_world_size": lambda: 2, "all_gather_object": gather}
    monkeypatch.setattr(ranks, "dist", types.SimpleNamespace(**group))
    return other


@pytest.mark.parametrize(
    ("order", "host", "expected"),
    [("quasi_random", "another", True), ("quasi_random", None, False), ("random", "another", False)],
)
def test_a_rank_keeps_to_its_share_only_if_it_has_blocks_that_no_neighbour_needs(
    numbers, other_rank, monkeypatch, order, host, expected
):
    asked, other_rank.host = [], host
    monkeypatch.setattr(Storage, "read_ahead", lambda self, batches, own_share: asked.append(own_share) or iter(()))
    iter(Loader(numbers, order=order, distributed=True))
    assert asked == [expected]


def test_ranks_with_different_seeds_are_refused(numbers, other_rank):
    other_rank.terms = {"seed": 2}
    with pytest.raises(UsageError, match="disagree on the seed: rank 0 has 1 and rank 1 has 2"):
        Loader(numbers, distributed=True, seed=1)
