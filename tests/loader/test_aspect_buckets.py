"""AspectBucketOrder: its buckets, its steps on several ranks, and resuming."""

import itertools
import json
import pickle

import numpy as np
import pytest
from numba.core import event
from support import write, write_images

from stoker import AspectBucketOrder, Loader, UsageError
from stoker.fields import BoxField
from stoker.fields.decoders import BucketRGBImageDecoder

BUCKETS = [(12, 4), (8, 4), (4, 4), (4, 8), (4, 12)]
COUNTS = [1, 14, 37, 22, 2]
BUCKET_OF = np.random.default_rng(0).permutation(np.repeat(np.arange(5), COUNTS))
EVERY = list(range(len(BUCKET_OF)))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    sizes = [np.multiply(BUCKETS[bucket], 3) + np.array([n % 2, 0]) for n, bucket in enumerate(BUCKET_OF)]
    images = [np.full((*size, 3), n, np.uint8) for n, size in enumerate(sizes)]
    return write_images(tmp_path_factory.mktemp("buckets") / "buckets.stoker", images)


def loaders(path, batch_size, world_size=1, **options):
    given = {"order": AspectBucketOrder(sizes=BUCKETS), "pipelines": {"image": [BucketRGBImageDecoder()]}, "seed": 1}
    return [
        Loader(path, batch_size, 1, rank=rank, world_size=world_size, **given | options) for rank in range(world_size)
    ]


def steps(ranks, count=None):
    """For each step, the samples of all ranks. This checks that they share a bucket, and have its size."""
    found = []
    for batches in itertools.zip_longest(*(itertools.islice(rank, count) for rank in ranks)):
        batches = [batch for batch in batches if batch is not None]
        found.append([index for _, labels in batches for index in labels.flatten().tolist()])
        assert (
            len({BUCKETS[BUCKET_OF[index]] for index in found[-1]} | {images.shape[1:3] for images, _ in batches}) == 1
        )
    return found


def flat(found):
    return sorted(itertools.chain(*found))


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_ranks_stay_on_one_bucket_and_lose_no_sample(path, world_size):
    padded, exact = loaders(path, 2, world_size), loaders(path, 2, world_size, pad=False)
    found = steps(padded)
    assert sorted(set(flat(found))) == EVERY and {len(rank) for rank in padded} == {len(found)}
    assert len(flat(found)) == sum(count + -count % world_size for count in COUNTS)
    assert flat(steps(exact)) == EVERY
    assert [len(rank) for rank in exact] == [len(list(rank)) for rank in exact]


@pytest.mark.filterwarnings("ignore:drop_last")
def test_drop_last_leaves_out_only_short_steps(path):
    (loader,) = loaders(path, 5, drop_last=True)
    found = steps([loader])
    assert [len(step) for step in found] == [5] * len(loader) == [5] * sum(count // 5 for count in COUNTS)
    assert loader.state_dict()["just_finished"] and flat(found) != flat(steps([loader]))


@pytest.mark.filterwarnings("error:drop_last")
def test_samples_that_drop_last_would_never_give_are_reported_with_a_cure(path):
    with pytest.warns(UserWarning, match=r"same 3 samples.*step of 6: \[\(12, 4\), \(4, 12\)\].*sizes= without those"):
        iter(loaders(path, 3, 2, drop_last=True)[0])
    (loader,) = loaders(path, 6, drop_last=True, order=AspectBucketOrder(sizes=BUCKETS[1:-1]))
    assert {int(label) for _ in range(6) for _, labels in loader for label in labels.flatten()} == set(EVERY)


def test_the_order_depends_on_the_seed_and_the_epoch(path):
    first = loaders(path, 4)
    epochs = steps(first), steps(first)
    assert epochs[0] == steps(loaders(path, 4)) != epochs[1]
    assert epochs[0] != steps(loaders(path, 4, seed=2))
    buckets = [BUCKET_OF[step[0]] for step in epochs[0]]
    assert np.count_nonzero(np.diff(buckets)) > 8


@pytest.mark.parametrize("done", [0, 1, 7, 21, 22])
def test_resuming_gives_the_same_steps(path, done):
    whole, ranks, resumed = steps(loaders(path, 2, 2)), loaders(path, 2, 2), loaders(path, 2, 2)
    before = steps(ranks, done)
    assert len(whole) == 22 and ranks[0].state_dict() == ranks[1].state_dict()
    for rank in resumed:
        rank.load_state_dict(json.loads(json.dumps(ranks[0].state_dict())))
        rank.set_epoch(0)
    assert before + steps(resumed) == whole
    assert steps([rank._start_epoch(skip=done) for rank in loaders(path, 2, 2)]) == whole[done:]


def test_resuming_with_other_ranks_and_batch_sizes_gives_each_sample_once(path):
    seen, state = [], None
    for batch_size, world_size, count in (4, 1, 3), (3, 2, 2), (3, 2, 1), (1, 3, 4), (7, 1, None):
        ranks = loaders(path, batch_size, world_size, pad=False)
        for rank in ranks if state else ():
            rank.load_state_dict(state)
        seen += steps(ranks, count)
        state = ranks[0].state_dict()
    assert flat(seen) == EVERY


def test_a_state_of_other_buckets_or_with_a_wrong_position_is_refused(path):
    (loader,) = loaders(path, 8)
    steps([loader], 2)
    state = loader.state_dict()
    with pytest.raises(UsageError, match="the state's order is 5 aspect buckets"):
        loaders(path, 8, order=AspectBucketOrder(sizes=BUCKETS[1:]))[0].load_state_dict(state)
    loader.load_state_dict(state | {"position": 1000})
    with pytest.raises(UsageError, match="does not fit its position"):
        iter(loader)


def test_subsets_filters_and_copies(path):
    assert flat(steps(loaders(path, 4, indices=[5, 5, 9, 70]))) == [5, 5, 9, 70]
    assert steps(loaders(path, 4, indices=[])) == []
    (loader,) = loaders(path, 4)
    assert flat(steps([loader.filter("image", lambda image: image.max() < 10)])) == EVERY[:10]
    assert steps([pickle.loads(pickle.dumps(loader))]) == steps([loader])


def test_forty_sizes_share_a_few_buffers_and_compile_nothing(tmp_path):
    sizes = [(20 + step, 60 - step) for step in range(40)]
    file = write_images(tmp_path / "forty.stoker", [np.zeros((*size, 3), np.uint8) for size in sizes])
    (loader,) = loaders(file, 1, order=AspectBucketOrder(sizes=sizes), batches_ahead=1)
    next(iter(loader))
    with event.install_recorder("numba:compile") as compiled:
        seen = [(images.shape[1:3], images.ctypes.data) for _ in range(20) for images, _ in loader]
    assert {size for size, _ in seen} == set(sizes) and not compiled.buffer
    assert len({address for _, address in seen}) < 12


def test_a_damaged_samples_stand_in_gets_the_batchs_bucket(path, tmp_path):
    data = bytearray(path.read_bytes())
    data[data.index(bytes([7]) * 300) + 50] ^= 1
    (damaged := tmp_path / "damaged.stoker").write_bytes(data)
    with pytest.warns(RuntimeWarning, match="sample 7"):
        shapes = [images.shape for images, _ in loaders(damaged, 1, skip_damaged=True)[0]]
    assert shapes == [images.shape for images, _ in loaders(path, 1)[0]]


def test_an_area_gives_the_largest_sizes_within_it():
    assert AspectBucketOrder(area=256 * 256).buckets == [(512, 128), (320, 192), (256, 256), (192, 320), (128, 512)]
    assert AspectBucketOrder(area=256 * 256, max_ratio=2).buckets == [(320, 192), (256, 256), (192, 320)]
    assert AspectBucketOrder(area=224 * 224, max_ratio=2).buckets == [(256, 192), (192, 192), (192, 256)]


def test_of_two_buckets_with_one_ratio_an_image_gets_the_nearer_in_area(tmp_path):
    file = write_images(tmp_path / "squares.stoker", [np.zeros((side, side, 3), np.uint8) for side in (9, 30)])
    (loader,) = loaders(file, 2, order=AspectBucketOrder(sizes=[(8, 8), (32, 32)]))
    assert {int(label): images.shape[1] for images, label in loader} == {0: 8, 1: 32}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either sizes"),
        ({"sizes": [(8, 8)], "area": 64}, "either sizes"),
        ({"sizes": (512, 512)}, "list of pairs"),
        ({"sizes": [(8, 0)]}, "at least 1"),
        ({"area": 512}, "Give the height times the width"),
        ({"area": 1 << 26, "multiple_of": 1}, "4096 buckets at most"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        AspectBucketOrder(**arguments)


def test_a_field_without_sizes_is_refused(path):
    with pytest.raises(UsageError, match="field 'label': AspectBucketOrder needs an ImageField"):
        loaders(path, 4, order=AspectBucketOrder("label", sizes=BUCKETS))


def test_the_canvas_of_boxes_is_not_taken_for_a_size(tmp_path):
    file = write(tmp_path / "a.stoker", {"boxes": BoxField(normalized=True)}, [([[0, 0, 1, 1]],)])
    with pytest.raises(UsageError, match="field 'boxes': AspectBucketOrder needs an ImageField"):
        Loader(file, order=AspectBucketOrder("boxes", sizes=BUCKETS))
