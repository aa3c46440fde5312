"""The mechanism under composed sources: each field comes from its own file, however the files are read."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest
from support import encode, write
from support.composing import EndToEnd, damage, expected, indexed, loaded, reading, upload, write_columns  # noqa: F401
from support.pair_field import PairField
from support.storage import FaultyFileSystem, open_loader, payload, write_numbers
from support.targets import ATTRIBUTES, load_objects, objects, write_objects

from stoker import CorruptDatasetError, Dataset, Join, PipelineError, UsageError
from stoker import transforms as T
from stoker.dataset_format.access.opening import open_storage
from stoker.dataset_format.read.storage import IndexBatch
from stoker.dataset_format.remote import calls, remote_storage
from stoker.fields import decoders as D

# ruff: noqa: F811 - the fixtures are imported, and then named as arguments.

ALL, COUNT = ["data", "number", "text", "square"], 90


@pytest.fixture
def pair(tmp_path):
    first = write_columns(tmp_path / "first.stoker", ALL[:2], range(COUNT))
    write_columns(tmp_path / "second.stoker", ALL[2:], range(COUNT), shard_size=3000)
    return first, sorted(tmp_path.glob("second-*.stoker"))


def joined(pair, place):
    return Join(place(pair[0]), list(map(place, pair[1])))


@pytest.mark.parametrize("order", ["sequential", "random", "quasi_random"])
def test_a_join_gives_the_batches_of_one_file_with_all_fields(pair, reading, tmp_path, order):
    place, options = reading
    whole = write_columns(tmp_path / "whole.stoker", ALL, range(COUNT))
    assert len(pair[1]) > 1
    assert loaded(joined(pair, place), order=order, **options) == loaded(whole, order=order)
    assert indexed(joined(pair, place), **options) == expected(ALL, range(COUNT))


def test_files_of_other_row_types_nest(pair, reading, tmp_path):
    place, options = reading
    other = place(write_columns(tmp_path / "other.stoker", ALL[::-1], range(100, 130)))
    chosen = np.random.default_rng(0).integers(0, 60, 150)
    both = Dataset(EndToEnd(Dataset(joined(pair, place))[::-3], other))
    numbers = np.array([*range(COUNT - 1, -1, -3), *range(100, 130)])[chosen]
    assert loaded(both[chosen], **options) == indexed(both[chosen], **options) == expected(ALL, numbers)
    assert both[chosen].column("square").tolist() == (numbers**2).tolist()


def test_local_and_remote_parts_go_together(pair, upload):
    assert loaded(Join(upload(pair[0]), pair[1])) == expected(ALL, range(COUNT))


def test_labels_are_renumbered_and_parts_are_numbered(tmp_path, reading):
    place, options = reading
    parts = [place(write_columns(tmp_path / f"{n}.stoker", ["number"], [0, 1, 2, -1, 7])) for n in range(2)]
    inner = EndToEnd(*parts, labels=[{}, {"number": np.array([2, 0, 1])}], number_field="part")
    source = EndToEnd(inner, labels=[{"number": np.array([10, 11]), "part": np.array([5, 6])}])
    wanted = list(zip([10, 11, 2, -1, 7, 2, 10, 11, -1, 7], [5] * 5 + [6] * 5, strict=True))
    assert loaded(source, **options) == indexed(source, **options) == wanted
    assert list(zip(*map(Dataset(source).column, ["number", "part"]), strict=True)) == wanted


def test_a_field_that_only_some_parts_have_must_be_dropped(pair, tmp_path):
    source = EndToEnd(pair[0], write_columns(tmp_path / "bare.stoker", ["number"], [500]))
    with pytest.raises(PipelineError, match=r"first.stoker has the field 'data', but .*bare.stoker does not.*None"):
        open_loader(source)
    assert loaded(source, pipelines={"data": None}) == expected(["number"], [*range(COUNT), 500])
    large = open_loader(source, pipelines={"data": None}).filter("number", lambda number: number > 88)
    assert large.indices.tolist() == [89, 90]


def test_a_custom_decoder_of_whole_batches_reads_its_own_file(pair, tmp_path):
    pairs = write(tmp_path / "pairs.stoker", {"pair": PairField()}, [((n + 1, 7),) for n in range(COUNT)])
    options = {"custom_fields": {"pair": PairField}}
    wanted = [(payload(n), n, bytes([n + 1, 7])) for n in range(COUNT)]
    assert loaded(Join(pair[0], pairs), **options) == wanted
    assert Dataset(Join(pair[0], pairs), **options)[4][2].tolist() == [5, 7]


@pytest.mark.parametrize("is_framed", [False, True])
def test_targets_in_other_files_follow_their_image(tmp_path, is_framed):
    samples = [objects(40 + 3 * n, 70 - 2 * n, n) for n in range(6)]
    samples[2]["image"] = encode(samples[2]["image"], "PNG")  # Pillow decodes this one.
    whole = write_objects(tmp_path / "whole.stoker", samples)
    fields = Dataset(whole).fields
    parts = [
        write(tmp_path / f"{name}.stoker", {name: field}, [(sample[name],) for sample in samples])
        for name, field in fields.items()
    ]
    framed = [D.PaddedRGBImageDecoder(), T.RandomIoUCrop(), T.Resize((32, 32))]
    steps = framed if is_framed else [D.RandomResizedCropRGBImageDecoder((32, 32)), T.RandomHorizontalFlip()]
    found, wanted = (load_objects(source, steps, batch_size=4) for source in (Join(*parts[::-1]), whole))
    assert set(found[0]) >= {*fields, *ATTRIBUTES}
    np.testing.assert_equal(found, wanted)


def test_damage_names_the_file_and_both_indices_and_can_be_skipped(pair, reading, monkeypatch):
    place, options = reading
    monkeypatch.setattr(calls, "_FIRST_PAUSE_SECONDS", 0)
    damage(pair[0], payload(80))
    source = Dataset(Join(list(map(place, pair[1])), place(pair[0])))[70:]
    for read in (loaded, indexed):
        with pytest.raises(CorruptDatasetError, match=r"first.stoker, sample 10, field 'data'.*stored as sample 80"):
            read(source, **options)
    assert len(loaded(source, pipelines={"data": None}, **options)) == 20
    loader = open_loader(source, skip_damaged=True, **options)
    with pytest.warns(RuntimeWarning, match="Skipping a damaged sample"):
        squares, numbers = (np.concatenate(each) for each in zip(*[batch[1::2] for batch in loader], strict=True))
    assert list(loader.damaged) == [10]
    assert (len(numbers), 80 in numbers) == (20, False)
    assert (squares == numbers**2).all()


def test_a_part_without_a_wanted_field_is_not_fetched(pair, upload):
    with open_loader(Join(upload(pair[0]), pair[1]), pipelines={"data": None, "number": None}) as loader:
        FaultyFileSystem.requests.clear()
        assert sum(len(batch[0]) for batch in loader) == COUNT
        assert FaultyFileSystem.requests == []


@pytest.mark.parametrize("cache_size", [None, 1_500_000])
def test_remote_parts_are_fetched_in_blocks_and_about_once(tmp_path, upload, monkeypatch, cache_size):
    monkeypatch.setattr(remote_storage, "_BLOCK_BYTES", 150_000)
    monkeypatch.setattr(remote_storage, "_SMALLEST_BLOCK_BYTES", 30_000)
    paths = [write_numbers(tmp_path / f"{n}.stoker", range(200 * n, 200 * n + 200), 8000) for n in range(2)]
    taking_turns = Dataset(EndToEnd(*map(upload, paths)))[np.arange(400).reshape(2, 200).T.ravel()]
    with open_loader(taking_turns, cache_size=cache_size) as loader:
        FaultyFileSystem.requests.clear()
        assert sorted(number for batch in loader for number in batch[1].tolist()) == list(range(400))
    assert len(FaultyFileSystem.requests) < 80
    assert sum(FaultyFileSystem.requests) < 1.2 * sum(path.stat().st_size for path in paths)


def test_a_seldom_drawn_part_does_not_make_the_reader_look_far_ahead(pair):
    storage = open_storage(EndToEnd(pair[0], pair[0]), os_cache=False, cache_size=40_000)
    drawn = []

    def batches():
        for step in range(10_000):
            drawn.append(step)
            yield IndexBatch(np.array([step % COUNT, 1 if step else COUNT]))

    claims = storage.read_ahead(batches())
    for _ in range(3):
        assert len(next(claims)[1]().segment_of) == 2
    assert len(drawn) < 60


def test_a_loader_is_copied_and_pickled_with_its_place(pair, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    loader = open_loader(Dataset(Join("first.stoker", "second.stoker"))[5:], order="random")
    next(iter(loader))
    dataset = Dataset(Join("first.stoker", "second.stoker"))[5:][[3, 1]]
    monkeypatch.chdir("/")
    copies = [pickle.loads(pickle.dumps(loader)), copy.copy(loader), loader]
    assert len({str([batch[3].tolist() for batch in each]) for each in copies}) == 1
    assert pickle.loads(pickle.dumps(dataset)).column("number").tolist() == [8, 6]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_its_own_epoch(pair):
    loader = open_loader(Join(*pair), os_cache=False)
    next(iter(loader))
    if (child := os.fork()) == 0:
        try:
            os._exit(sum(int((batch[1].numpy() ** 2 == batch[3].numpy()).sum()) for batch in loader))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == COUNT


def test_closing_releases_every_part(pair, reading):
    place, options = reading
    before = set(threading.enumerate())
    loader = open_loader(joined(pair, place), **options)
    batches = iter(loader)
    first = next(batches)
    loader.close()
    assert all(part.is_closed for part in loader._storage.parts)
    assert not [each for each in set(threading.enumerate()) - before if each.name.startswith("stoker-worker")]
    with pytest.raises(UsageError, match="closed"):
        next(batches)
    assert first[3].tolist() == [n**2 for n in range(16)]
