"""The orders of a mixture: its weights, its passes through each source, and resuming with other settings."""

import copy
import hashlib
import itertools
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import write
from support.mixtures import STRIDE, Job, assert_no_repeats_or_skips, id_files, worst_stretch
from support.numbered import ORDERS

from stoker import AspectBucketOrder, BucketedOrder, Dataset, Join, Loader, Mix, UsageError
from stoker.fields import BytesField, ImageField, IntField
from stoker.loader.order.mix_schedule import MixSchedule
from stoker.loader.order.mix_stream import QuasiRandomStream, RandomStream, SequentialStream
from stoker.loader.order.mixture import Ingredient, SourceMixture
from stoker.loader.order.schedule import RankSlice
from stoker.loader.order.turns import Turns

FROZEN = Path(__file__).parents[1] / "frozen"
LENGTHS = [23, 7, 60, 11]
BY_LENGTH = BucketedOrder("length", pool=3)
BY_ASPECT = AspectBucketOrder(sizes=[(8, 16), (8, 8), (16, 8)])
ONLY_IDS = {"pipelines": {"image": None, "length": None}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return id_files(tmp_path_factory.mktemp("mix"), LENGTHS)


def length_of(id):
    return id * 37 % 101


def shape_of(id):
    return [(2, 4), (2, 2), (4, 2), (2, 2)][id * 7 % 11 % 4]


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    folder, fields = (
        tmp_path_factory.mktemp("shaped"),
        {"id": IntField(), "length": IntField(), "image": ImageField("raw")},
    )
    ids = [range(number * STRIDE, number * STRIDE + length) for number, length in enumerate(LENGTHS)]
    samples = [[(id, length_of(id), np.zeros((*shape_of(id), 3), np.uint8)) for id in own] for own in ids]
    return [write(folder / f"{number}.stoker", fields, own) for number, own in enumerate(samples)]


def mix(files, weights, **options):
    return Mix(list(zip(files, weights, strict=False)), **options)


def sources_of(ids):
    return np.array(ids) // STRIDE


@pytest.mark.parametrize("seed", range(20))
def test_turns_keep_to_the_weights_and_can_be_counted_and_inverted(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(rng.integers(1, 40)) ** rng.choice([1, 8]) + 1e-7
    turns, start = Turns(tuple((weight, None) for weight in weights)), int(rng.choice([0, 10**6, 10**17]))
    sources, numbers = turns.at(positions := start + np.arange(3000), seed)
    assert worst_stretch(sources, weights) < 6.8
    assert np.array_equal(turns.between(start, start + 3000, seed), sources)
    assert (turns.position_of(sources, numbers, seed) == positions).all()
    for source, before in enumerate(turns.counts_before(start, seed)):
        assert numbers[sources == source].tolist() == list(range(before, before + (sources == source).sum()))


@pytest.mark.parametrize("order", ORDERS)
def test_weights_hold_in_every_stretch_and_over_the_ends_of_epochs(files, order):
    sources = sources_of(Job(mix(files, [0.7, 0.3], num_samples=37), 8, order=order).samples(until_epoch=10))
    assert worst_stretch(sources, [0.7, 0.3]) < 2
    assert sources.reshape(-1, 10).sum(axis=1).tolist() == [3] * 37


@pytest.mark.parametrize("order", ORDERS)
def test_every_rank_sees_every_source(files, order):
    for rank in range(2):
        loader = Loader(mix(files, [1, 1], num_samples=800), 400, order=order, rank=rank, world_size=2)
        assert 160 < sources_of(next(iter(loader))[0].tolist()).sum() < 240


@pytest.mark.parametrize("options", [{}, {"pad": False}, {"drop_last": True}, {"drop_last": True, "pad": False}])
@pytest.mark.parametrize("order", ORDERS)
def test_epochs_are_pieces_of_one_stream_whatever_is_padded_or_dropped(files, order, options):
    source = mix(files, [3, 2, 1], num_samples=29)
    job = Job(source, 4, 3, order=order, **options)
    ids = job.samples(until_epoch=8)
    assert len(ids) == 8 * (24 if "drop_last" in options else 29 if options else 30)
    assert ids == Job(source, 29, order=order).samples(until_epoch=9)[: len(ids)]
    assert_no_repeats_or_skips(ids, LENGTHS)
    for loader in job.loaders:
        loader.set_epoch(7)
    fresh = Job(source, 4, 3, order=order, **options)
    for loader in fresh.loaders:
        loader.set_epoch(7)
    assert job.samples(until_epoch=8) == fresh.samples(until_epoch=8) == ids[len(ids) // 8 * 7 :]


def test_a_batch_size_may_change_between_epochs(files):
    loader, ids = Loader(mix(files, [1, 2], num_samples=20), order="random", drop_last=True), []
    for loader.batch_size in (3, 7, 20, 6):
        ids += [id for (batch,) in loader for id in batch.tolist()]
    assert len(ids) == 18 + 14 + 20 + 18
    assert_no_repeats_or_skips(ids, LENGTHS)


@pytest.mark.parametrize("order", ["random", "quasi_random"])
def test_each_pass_and_each_seed_is_another_shuffle(files, order):
    passes = [Job(mix(files, [1]), 23, order=order, seed=seed).samples(3) for seed in range(3)]
    assert len({tuple(one) for one in np.reshape(passes, (9, 23))}) == 9


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("seed", range(4))
def test_each_source_goes_on_through_new_weights_sources_ranks_and_epoch_lengths(files, order, seed):
    rng, state, ids = np.random.default_rng(seed), None, []
    for count in (2, 2, 3, 3, 4, 4):
        weights = rng.permutation([1, *rng.integers(0, 5, count - 1)])
        listed = rng.permutation(count)
        source = Mix([(files[n], weights[n]) for n in listed], num_samples=int(rng.integers(20, 60)))
        job = Job(source, rng.integers(1, 6), rng.integers(1, 4), state, order=order, drop_last=rng.random() < 0.5)
        new = job.samples(int(rng.integers(1, 15)))
        assert worst_stretch(sources_of(new), weights) < 4
        assert weights[sources_of(new)].all()
        ids, state = ids + new, job.state()
    assert_no_repeats_or_skips(ids, LENGTHS)


def test_new_weights_leave_each_sources_own_order_as_it_was(files):
    job = Job(mix(files, [1, 1], num_samples=200), order="random")
    ids = job.samples(5) + Job(mix(files, [1, 4, 2]), state=job.state(), order="random").samples(30)
    for number in range(3):
        own = [id for id in ids if id // STRIDE == number]
        assert own == Job(Mix({files[number]: 1}), 200, order="random").samples(until_epoch=20)[: len(own)]


@pytest.mark.parametrize("order", ["random", BY_LENGTH, BY_ASPECT])
def test_an_interrupted_epoch_keeps_its_length_unless_num_samples_gives_another(shaped, order):
    options = {"order": order, **ONLY_IDS}
    job = Job(mix(shaped, [1, 3]), 10, **options)
    assert len(job.samples(6)) == 60  # Of 92.
    resumed = Job(mix(shaped, [23, 7]), state=job.state(), **options)
    assert [len(resumed.samples(until_epoch=epoch)) for epoch in (1, 2)] == [32, 30]
    for num_samples, left in [(100, 40), (50, 0)]:
        resumed = Job(mix(shaped, [1, 3], num_samples=num_samples), state=job.state(), **options)
        assert [len(resumed.samples(until_epoch=epoch)) for epoch in (1, 2)] == [left, num_samples]


@pytest.mark.parametrize("steps", [6, 7])
def test_a_stage_with_new_weights_may_count_its_epochs_from_zero(files, steps):
    job = Job(mix(files, [1, 1], num_samples=8), order="random")
    ids = job.samples(steps)
    (loader,) = Job(mix(files, [3, 0, 4], num_samples=8), state=job.state(), order="random").loaders
    for epoch in range(5):
        loader.set_epoch(epoch)
        ids += [id for (batch,) in loader for id in batch.tolist()]
    assert len(ids) == 4 * steps + 40
    assert_no_repeats_or_skips(ids, LENGTHS)


def test_a_rare_source_gets_its_share_when_the_weights_change_at_every_step(files):
    jobs, ids = [Job(mix(files, [19 + n / 100, 1], num_samples=10**6), 2) for n in range(2)], []
    for job, other in itertools.islice(itertools.cycle([jobs, jobs[::-1]]), 120):
        ids += job.samples(1)
        other.load(job.state())
    assert 5 < sources_of(ids).sum() < 21


@pytest.mark.parametrize("order", [BY_LENGTH, BY_ASPECT])
def test_buckets_group_a_mixture_and_keep_its_epochs(shaped, order):
    source = mix(shaped, [2, 1, 3], num_samples=100)
    job, plain = Job(source, 3, 2, order=order, pad=False, **ONLY_IDS), Job(source, 100, order="random", **ONLY_IDS)
    for epoch in (1, 2):
        length, steps = len(job.loaders[0]), list(job.steps(epoch))
        assert len(steps) == length
        assert Counter(itertools.chain(*steps)) == Counter(plain.samples(1))
        if order is BY_ASPECT:
            assert all(len(set(map(shape_of, step))) == 1 for step in steps)
            assert sum(len(step) < 6 for step in steps) <= 3
        else:
            assert np.mean([np.ptp([length_of(id) for id in step]) for step in steps]) < 40  # Unsorted, it is 70.
        # No more samples wait than a pool, or a step for each bucket, has.
        assert worst_stretch(sources_of(list(itertools.chain(*steps))), [2, 1, 3]) < 18


@pytest.mark.parametrize("order", [BY_LENGTH, BY_ASPECT])
def test_buckets_resume_at_every_step_and_with_steps_of_other_sizes(shaped, order):
    source, options = mix(shaped, [2, 1, 3], num_samples=50), {"order": order, **ONLY_IDS}
    job, stream, states = Job(source, 5, **options), [], []
    for step in job.steps(2):
        stream += step
        states.append((len(stream), job.state()))
    same, smaller, larger = (
        Job(source, 1, 5, pad=False, **options),
        Job(source, 3, **options),
        Job(source, 8, **options),
    )
    for count, state in states[:-1]:
        assert same.load(state).samples(until_epoch=2) == stream[count:]
        ids = smaller.load(state).samples(1)
        ids += larger.load(smaller.state()).samples(1 if count < 90 else 0)
        ids += job.load(larger.state()).samples(until_epoch=2)
        assert Counter(ids) == Counter(stream[count:])


@pytest.mark.parametrize("order", [BY_LENGTH, BY_ASPECT])
@pytest.mark.parametrize("steps", [1, 4, 8])
def test_samples_that_wait_in_buckets_are_not_lost_to_new_weights(shaped, order, steps):
    options = {"order": order, **ONLY_IDS}
    job = Job(mix(shaped, [2, 1, 3], num_samples=50), 5, **options)
    ids = job.samples(steps)
    job = Job(mix(shaped, [5, 0, 1, 1], num_samples=60), 3, state=job.state(), **options)
    ids += job.samples(3)
    job = Job(mix(shaped, [1, 1, 1, 1], num_samples=150), 4, state=job.state(), **options)
    counts = Counter(ids + job.samples(until_epoch=2))
    for number, length in enumerate(LENGTHS):
        assert np.ptp([counts[number * STRIDE + n] for n in range(length)]) <= 1


def test_a_short_step_of_an_aspect_bucket_is_padded_or_dropped(shaped):
    source, options = mix(shaped, [2, 1, 3], num_samples=50), {"order": BY_ASPECT, **ONLY_IDS}
    assert {len(step) % 3 for step in Job(source, 2, 3, **options).steps(2)} == {0}
    assert {len(step) for step in Job(source, 2, 3, drop_last=True, **options).steps(2)} == {6}
    with pytest.warns(UserWarning, match=r"all samples of some shapes .* step of 20: \[\(16, 8\), \(8, 16\)\]"):
        assert {shape_of(id) for id in Job(source, 20, drop_last=True, **options).samples(1)} == {(2, 2)}


def test_an_epoch_too_long_for_aspect_buckets_is_refused(shaped):
    with pytest.raises(UsageError, match=r"3,500,000,0.. samples.*140.0 GB.*num_samples="):
        Loader(mix(shaped, [1, 2e-9]), order=BY_ASPECT)
    assert len(Job(mix(shaped, [1, 2e-9], num_samples=9), order=BY_ASPECT, **ONLY_IDS).samples(until_epoch=1)) == 9


@pytest.mark.parametrize("order", ["random", BY_LENGTH, BY_ASPECT])
def test_a_trainer_that_skips_steps_gets_the_rest_of_the_epoch(shaped, order):
    loader = Loader(mix(shaped, [2, 1, 3], num_samples=50), 4, order=order, **ONLY_IDS)
    loader.set_epoch(2)
    whole = [batch.tolist() for (batch,) in loader]
    loader.set_epoch(2)
    assert [batch.tolist() for (batch,) in loader._start_epoch(skip=3)] == whole[3:]


def simulated(lengths, weights, stream_type, block_length=32):
    sources = [Ingredient(str(n), length, str(n), block_length) for n, length in enumerate(lengths)]
    mixture = SourceMixture(sources, weights)
    return MixSchedule(mixture, mixture.length, stream_type)


def ids_of(schedule, steps, rank_slice, seed=0):
    batches = itertools.islice(schedule.remaining(seed, 0, 0, rank_slice).batches, steps)
    sources, samples = schedule.mixture.in_parts(np.concatenate([batch.indices for batch in batches]))
    return sources * STRIDE + samples


@pytest.mark.parametrize("world_size", [1, 6, 8])
def test_a_rank_reads_whole_blocks_of_its_own_in_quasi_random_order(world_size):
    schedule = simulated([900_000, 500_000, 200_000], [5, 3, 2], QuasiRandomStream)
    ids = ids_of(schedule, 2 * 3072 * 64 // (256 * world_size), RankSlice(256, world_size - 1, world_size, True, False))
    assert len(np.unique(ids // 32)) * 32 < 1.03 * len(ids)
    assert np.mean([len(np.unique(batch // 32)) for batch in ids.reshape(-1, 256)]) > 0.9 * 256


def test_quasi_random_passes_are_whole_when_runs_and_windows_do_not_divide_them():
    lengths = [9001, 2500, 5]
    ids = ids_of(simulated(lengths, [5, 4, 1], QuasiRandomStream), 1, RankSlice(18_002, 0, 1, True, False))
    assert_no_repeats_or_skips(ids, lengths)


def test_a_shuffled_subset_is_read_in_blocks_too(tmp_path):
    (path,) = id_files(tmp_path, [16_384])
    subset = Dataset(path)[np.random.default_rng(0).permutation(16_384)]
    ids = np.array(Job(Mix({subset: 1}), 384 * 32, order="quasi_random").samples(1))
    assert len(np.unique(ids // 16)) * 16 <= len(ids) + 32


@pytest.mark.parametrize(
    ("stream_type", "digest"),
    [
        (SequentialStream, "d6e4777b4dd97f5c"),
        (RandomStream, "57d90d50f3d518e4"),
        (QuasiRandomStream, "4a73026684a2ec37"),
    ],
)
def test_a_seeds_order_stays_what_it_is(stream_type, digest):
    """Saved states hold places in these orders, so they may never change."""
    ids = ids_of(simulated([300_000, 5000, 17], [0.6, 0.3, 0.1], stream_type), 40, RankSlice(999, 1, 2, True, False), 7)
    assert hashlib.sha256(ids.astype("<i8").data).hexdigest()[:16] == digest


@pytest.mark.parametrize("order", [*ORDERS, BY_LENGTH, BY_ASPECT])
def test_a_restored_or_copied_loader_does_what_the_original_would(shaped, order):
    first = Job(mix(shaped, [1, 1], num_samples=40), order=order, **ONLY_IDS)
    first.samples(2)
    job = Job(mix(shaped, [1, 2, 1], num_samples=40), state=first.state(), order=order, **ONLY_IDS)
    job.samples(1)
    (original,) = job.load(state := job.state()).loaders
    assert original.state_dict() == state
    assert len(json.dumps(state)) < 2500
    copies = [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    epochs = [[batch.tolist() for _ in range(2) for (batch,) in loader] for loader in (original, *copies)]
    assert epochs == epochs[:1] * 3


def kinds_of_source(shaped, weights):
    sources = [
        shaped[0],
        Dataset(shaped[1])[[5, 1, 2]],
        Dataset(shaped[2])[3::2],
        Join(shaped[3], shaped[3], replace=True),
    ]
    return mix(sources, weights, num_samples=45)


@pytest.mark.parametrize("order", [*ORDERS, BY_LENGTH, BY_ASPECT], ids=[*ORDERS, "length", "aspect"])
def test_a_state_that_an_earlier_version_saved_goes_on_as_it_did(shaped, order, request):
    """Each state was saved after a change of weights. The record is never to be changed."""
    record = json.loads((FROZEN / "mixture_states.json").read_text())[request.node.callspec.id]
    for weights, expected in zip([[1, 2, 3, 4], [4, 0, 1, 1]], record["samples"], strict=True):
        job = Job(kinds_of_source(shaped, weights), 4, state=record["state"], order=order, **ONLY_IDS)
        assert job.samples(12) == expected


def test_a_source_may_gain_a_column_during_a_run(files, tmp_path):
    job = Job(mix(files, [1, 1]), order="random")
    job.samples(3)
    columns = [write(tmp_path / str(n), {"new": IntField()}, [(7,)] * LENGTHS[n]) for n in range(2)]
    resumed = Job(mix(map(Join, files, columns), [1, 1]), state=job.state(), order="random")
    assert resumed.samples(4) == [(id, 7) for id in Job(mix(files, [1, 1]), order="random").samples(7)[12:]]


def test_a_filtered_join_may_gain_a_column_too(tmp_path):
    """The column makes samples larger, which must not change the runs of the quasi-random order."""
    (ids,), chosen = id_files(tmp_path, [20]), np.arange(3, 20)
    column = write(tmp_path / "column", {"wide": BytesField()}, [(bytes(1000),)] * 20)
    job = Job(Mix({Dataset(ids)[chosen]: 1}), order="quasi_random")
    job.samples(2)
    state = job.state()
    rest = job.load(state).samples(5)
    for source in (Dataset(Join(ids, column))[chosen], Join(Dataset(ids)[chosen], Dataset(column)[3:])):
        resumed = Job(Mix({source: 1}), state=state, order="quasi_random", pipelines={"wide": None})
        blocks = [each.loaders[0]._schedule.mixture.sources[0].block_length for each in (job, resumed)]
        assert resumed.samples(until_epoch=2)[: len(rest)] == rest and blocks[0] == blocks[1]


def test_a_replaced_column_of_lengths_repeats_and_skips_nothing(shaped, tmp_path):
    job = Job(Mix({shaped[2]: 1}), order=BY_LENGTH, **ONLY_IDS)
    ids, column = job.samples(1), write(tmp_path / "column", {"length": IntField()}, [(n,) for n in range(60)])
    resumed = Job(Mix({Join(shaped[2], column, replace=True): 1}), state=job.state(), order=BY_LENGTH, **ONLY_IDS)
    assert sorted(ids + resumed.samples(until_epoch=1)) == Dataset(shaped[2]).column("id").tolist()


def test_an_iterator_that_is_dropped_unused_skips_no_samples(files):
    """Lightning makes one, and names its epoch only after it has made the next."""
    source = mix(files, [1, 1], num_samples=4)
    epochs = list(Job(source, order="random").steps(4))
    for trainer_epoch in (0, 2):
        (loader,) = Job(source, order="random").loaders
        iter(loader)
        batches = iter(loader)
        loader.batch_sampler.sampler.set_epoch(trainer_epoch)
        assert [ids.tolist() for (ids,) in (*batches, *loader)] == epochs[trainer_epoch : trainer_epoch + 2]
    (loader,) = Job(source, order="random").loaders
    assert [ids.tolist() for pair in zip(loader, loader, strict=True) for (ids,) in pair] == epochs[:2]


def test_a_glance_at_a_batch_does_not_lose_the_running_epochs_place(files):
    job, (loader,) = Job(mix(files, [1, 1])), Job(mix(files, [1, 1])).loaders
    batches = iter(loader)
    next(batches), next(iter(loader)), next(batches), job.samples(2)
    assert loader.state_dict() == job.state()


def test_a_state_from_another_mixture_or_dataset_is_refused_and_changes_nothing(files):
    job = Job(mix(files, [1, 1]))
    before = job.state()
    with pytest.raises(
        UsageError, match=r"another mixture: its source 2, 2.stoker, of 60 samples.*not in Mix\(.*weight 0"
    ):
        job.load(Job(mix(files, [1, 1, 1])).state())
    with pytest.raises(UsageError, match=r"a dataset of 23 samples.*not read as a mixture, as Mix\("):
        job.load(Job(files[0]).state())
    with pytest.raises(UsageError, match="the state's order is random, of a mixture, but this loader's is sequential"):
        job.load(Job(mix(files, [1, 1]), order="random").state())
    with pytest.raises(UsageError, match="another dataset"):
        Job(files[0], state=before)
    for change in [{"position": 4}, {"mixture": None}, {"mixture": before["mixture"] | {"origin": -5}}]:
        with pytest.raises(UsageError, match="was changed after it was saved"):
            job.load(before | change)
    assert job.state() == before
