"""`Mix` as a dataset: its length, its fields and classes, sources that differ, and what it refuses."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from support import encode, picture, write, write_images
from support.mixtures import STRIDE, Job, id_files, worst_stretch
from support.numbered import augmented, numbered_file, seen
from support.storage import FaultyFileSystem, epoch, open_loader, write_numbers

from stoker import (
    BucketedOrder,
    ClassBalancedOrder,
    CorruptDatasetError,
    Dataset,
    DatasetWriter,
    Join,
    Loader,
    Mix,
    PipelineError,
    RepeatedOrder,
    TokenRows,
    UsageError,
    WeightedOrder,
)
from stoker.dataset_format.read import mapped
from stoker.dataset_format.read.storage import Storage
from stoker.fields import BoxField, FloatField, IntField, MultiLabelField, NDArrayField, TextField
from stoker.fields.decoders import CenterCropRGBImageDecoder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return id_files(tmp_path_factory.mktemp("mix"), [37, 64, 5])


def labelled(path, classes, labels=None, name="label", **others):
    """Each sample has its label and, in `name`, the name that the label has in its own file."""
    fields = {name: IntField(), "name": TextField(), **dict.fromkeys(others, IntField())}
    labels = range(len(classes)) if labels is None else labels
    samples = [(n, classes[n] if classes and n >= 0 else "", *others.values()) for n in labels]
    return write(path, fields, samples, classes=classes)


def named_labels(mix):
    loader = Loader(mix, 100)
    labels, names = next(iter(loader))[:2]
    assert [sample[:2] for sample in Dataset(mix)] == list(zip(labels.tolist(), names, strict=True))
    return loader.classes, {name: label for label, name in zip(labels.tolist(), names, strict=True)}


@pytest.mark.parametrize(
    ("weights", "length"), [([37, 64, 5], 106), ([1, 1, 0], 128), ([0, 0, 3], 5), ([1, 2, 1], 148)]
)
def test_an_epoch_is_by_default_just_long_enough_to_use_up_every_source(files, weights, length):
    dataset = Dataset(Mix(zip(files, weights, strict=True)))
    assert len(dataset) == length
    counts = np.bincount(np.unique(dataset.column("id")) // STRIDE, minlength=3)
    assert counts.tolist() == [size * bool(weight) for size, weight in zip([37, 64, 5], weights, strict=True)]


def test_a_dataset_is_the_first_epoch_in_sequential_order(files):
    mix = Mix({files[0]: 0.7, files[2]: 0.3}, num_samples=200, source_field="source")
    dataset = Dataset(mix)
    assert list(dataset) == list(pickle.loads(pickle.dumps(dataset))) == Job(mix).samples(until_epoch=1)
    assert (dataset.column("source") == dataset.column("id") // STRIDE // 2).all()
    assert worst_stretch(dataset.column("source"), [0.7, 0.3]) < 2
    assert len(dataset) == 200 and dataset.column("source").sum() == 60


def test_only_the_ratios_of_the_weights_matter(files):
    forms = [
        [7, 2, 1],
        [0.7, 0.2, 0.1],
        np.array([70, 20, 10], np.uint8),
        torch.tensor([3.5, 1, 0.5]),
        [7e99, 2e99, 1e99],
    ]
    columns = [Dataset(Mix(zip(files, weights, strict=True))).column("id").tolist() for weights in forms]
    assert columns == columns[:1] * len(forms)


def test_indices_are_those_of_the_dataset_without_num_samples(files):
    weights = {files[0]: 1, files[1]: 1}
    ids = Dataset(Mix(weights)).column("id")
    samples = Job(Mix(weights, num_samples=10), order="random", with_indices=True).samples(until_epoch=30)
    assert all(ids[index] == id for id, index in samples)
    assert len({id for id, _ in samples}) == 37 + 64


def test_with_indices_or_a_sampler_a_mixture_is_a_plain_dataset(files):
    mix = Mix({files[0]: 1, files[2]: 1})
    ids = Dataset(mix).column("id")
    odd = np.flatnonzero(ids % 2)
    assert Job(mix, indices=odd).samples(until_epoch=2) == ids[odd].tolist() * 2
    assert Job(mix, sampler=[5, 1, 70]).samples(until_epoch=1) == ids[[5, 1, 70]].tolist()


def test_a_source_may_be_listed_twice(files):
    samples = Job(Mix([(files[0], 1), (files[0], 1)], source_field="source"), order="random").samples(until_epoch=1)
    first, second = ([id for id, source in samples if source == number] for number in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(37))


def test_a_mixture_within_a_join_goes_on_from_epoch_to_epoch_unless_it_is_cut_short(files, tmp_path):
    weights = {files[1]: 1, files[2]: 1}
    column = write(tmp_path / "column", {"twice": IntField()}, [(2 * id,) for (id,) in Dataset(Mix(weights))])
    samples = Job(Mix({Join(Mix(weights), column): 1}, num_samples=16), order="random").samples(until_epoch=8)
    assert len({id for id, twice in samples if twice == 2 * id}) == 64 + 5
    short, few = Mix(weights, num_samples=6), Dataset(column)[:6]
    with pytest.warns(RuntimeWarning, match="the same first samples of its sources in every epoch"):
        assert len(set(Job(Join(short, few), order="random").samples(until_epoch=8))) == 6
    Loader(Join(Dataset(short)[:], few))


def test_a_mixture_that_is_joined_by_key_resumes_with_other_weights(tmp_path):
    def keyed(name, field, ids):
        writer = DatasetWriter(tmp_path / name, {field: IntField()}, num_workers=1, progress=False)
        writer.from_indexed_dataset([(id,) for id in ids], keys=[str(id) for id in ids])
        return tmp_path / name

    first, second, both = keyed("a", "id", range(30)), keyed("b", "id", range(30, 50)), keyed("c", "again", range(50))
    job = Job(Join(Mix({first: 1, second: 1}), both, on="key"), 10, order="random")
    samples = job.samples(2)
    samples += Job(Join(Mix({first: 2, second: 1}), both, on="key"), 10, 1, job.state(), order="random").samples(3)
    assert sorted(samples) == [(id, id) for id in range(50)]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Two files of 120 tokens that are all different, in documents of 3 and of 12."""
    folder, fields = tmp_path_factory.mktemp("documents"), {"tokens": NDArrayField(np.int32, (None,))}
    tokens = [np.arange(120, dtype=np.int32).reshape(-1, length) + 1000 * n for n, length in enumerate((3, 12))]
    return [write(folder / str(n), fields, [(row,) for row in own]) for n, own in enumerate(tokens)]


def test_a_mixture_of_rows_weights_tokens_and_resumes_with_other_weights(documents):
    first, second = (TokenRows(path, "tokens", 8) for path in documents)
    job = Job(Mix({first: 3, second: 1}), 4, order="quasi_random")
    rows = job.samples(3)
    assert sum(row[0] < 1000 for row in rows) == 9
    rows += Job(Mix({first: 1, second: 2}), 3, 2, job.state(), order="quasi_random").samples(3)
    assert sorted(np.ravel(rows)) == [*range(120), *range(1000, 1120)]


def test_rows_of_a_mixture_weight_documents(documents):
    mix = Mix(dict.fromkeys(documents, 1))
    tokens = np.concatenate([document for (document,) in Dataset(mix)])
    assert np.ravel(Job(TokenRows(mix, "tokens", 8)).samples(until_epoch=1)).tolist() == tokens.tolist()
    assert np.bincount(tokens // 1000).tolist() == [120, 480]


def test_each_pass_is_augmented_afresh_and_alike_on_any_ranks(tmp_path):
    mix = Mix({numbered_file(tmp_path, 2): 1, numbered_file(tmp_path, 1, "one"): 1}, num_samples=12)
    samples = seen(loader := augmented(mix, order="random")) + seen(loader)
    assert len(set(samples)) == 24
    ranks = [seen(augmented(mix, 1, order="random", rank=rank, world_size=3)) for rank in range(3)]
    assert [sample for step in zip(*ranks, strict=True) for sample in step] == samples[:12]


def test_sources_may_differ_in_codec_and_size(tmp_path):
    codecs = {"auto": (40, 50), "raw": (24, 24), "tiled": (90, 70)}
    paths = [
        write_images(tmp_path / codec, [encode(picture(*size, n)) for n in range(3)], codec=codec)
        for codec, size in codecs.items()
    ]
    options = {"pipelines": {"image": [CenterCropRGBImageDecoder((16, 16), 1)]}}
    alone = [next(iter(Loader(path, **options)))[0] for path in paths]
    images, labels, sources = next(iter(Loader(Mix(dict.fromkeys(paths, 1), source_field="source"), **options)))
    assert len(images) == 9
    assert all((image == alone[source][n]).all() for image, n, source in zip(images, labels, sources, strict=True))


def test_fields_that_differ_must_be_dropped(tmp_path):
    web = write(tmp_path / "web", {"id": IntField(), "score": FloatField(), "url": TextField()}, [(1, 0.5, "u")])
    art = write(tmp_path / "art", {"score": IntField(), "id": IntField()}, [(7, 2)])
    with pytest.raises(
        PipelineError, match=r"'score' is float.* in .*web, but int in .*art.*{'score': None, 'url': None}"
    ):
        Loader(Mix({web: 1, art: 1}))
    with pytest.raises(PipelineError, match=r"web has the field 'url', but .*art does not"):
        Loader(Mix({web: 1, art: 1}), pipelines={"score": None})
    with pytest.raises(UsageError, match=r"web has the field 'url', but .*art does not. Bucket by"):
        Loader(Mix({web: 1, art: 1}), order=BucketedOrder("url"))
    assert sorted(Job(Mix({web: 1, art: 1}), pipelines={"score": None, "url": None}).samples(1)) == [1, 2]


def test_classes_are_matched_by_name_and_new_ones_come_last(tmp_path):
    pets = labelled(tmp_path / "pets", ["dog", "cat", "caf\u00e9"])
    farm = labelled(tmp_path / "farm", ["cafe\u0301", "cow", "dog"], [0, 1, 2, -1])
    wild = labelled(tmp_path / "wild", ["wolf", "cow"])
    unlabelled = labelled(tmp_path / "unlabelled", None, [-1])
    classes, labels = named_labels(Mix({pets: 1, Mix({wild: 1, farm: 1}): 1, unlabelled: 1}))
    assert classes == ["dog", "cat", "caf\u00e9", "wolf", "cow"]
    assert labels == {name: label for label, name in enumerate(classes)} | {"cafe\u0301": 2, "": -1}


def test_the_label_field_is_told_by_its_name_or_its_values(tmp_path):
    first, second = (labelled(tmp_path / n, [n, "c"], name="kind", width=640) for n in "ab")
    assert named_labels(Mix({first: 1, second: 1})) == (["a", "c", "b"], {"a": 0, "c": 1, "b": 2})
    assert set(Dataset(Mix({first: 1, second: 1})).column("width")) == {640}


def test_a_list_with_a_name_twice_mixes_with_itself(tmp_path):
    first, second = (labelled(tmp_path / name, ["crane", "crane"], [n]) for n, name in enumerate("ab"))
    assert sorted(Dataset(Mix({first: 1, second: 1})).column("label")) == [0, 1]


def with_field(field, value, name="label"):
    return lambda path, classes: write(path, {name: field, "n": FloatField()}, [(value, 0.5)], classes=classes)


@pytest.mark.parametrize(
    ("make", "other_classes", "cause"),
    [
        (lambda path, classes: labelled(path, classes, [0]), None, "a names the classes in 'label', but .*b does not"),
        (labelled, ["x", "x"], "has . classes named 'x' and .* has ."),
        (lambda path, classes: labelled(path, classes, target=0), ["y", "x"], "not clear which of the fields"),
        (with_field(MultiLabelField(2), [0]), ["y", "x"], "a and .*b number their classes differently"),
        (with_field(NDArrayField(np.float32, (2,)), np.ones(2, np.float32)), ["y", "x"], "cannot be renumbered"),
        (with_field(BoxField(), [[0, 0, 1, 1]]), ["y", "x"], "a and .*b number their classes differently"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(tmp_path, make, other_classes, cause):
    first = make(tmp_path / "a", ["x", "y"])
    with pytest.raises(PipelineError, match=f"{cause}.*one list of class names"):
        Loader(Mix({first: 1, make(tmp_path / "b", other_classes): 1}))
    assert "label" in Dataset(Mix({first: 1, make(tmp_path / "b", ["x", "y"]): 1})).fields


def test_an_id_is_not_renumbered_for_being_the_only_integer(tmp_path):
    fields = {"id": IntField(), "kind": TextField()}
    first, second = (write(tmp_path / n, fields, [(0, n), (1, n), (2, n)], classes=[n]) for n in "ab")
    with pytest.raises(PipelineError, match="not clear whether 'id' holds the labels"):
        Loader(Mix({first: 1, second: 1}))


def test_other_categories_whose_names_differ_are_refused(tmp_path):
    paths = [
        write(tmp_path / n, {"id": IntField(), "style": IntField()}, [(1, 0)], metadata={"class_names": {"style": [n]}})
        for n in "ab"
    ]
    with pytest.raises(PipelineError, match=r"the numbers in 'style' stand for other names in .*b than in .*a"):
        Loader(Mix(dict.fromkeys(paths, 1)))


def test_a_state_is_refused_if_labels_would_change_their_meaning(tmp_path):
    first, second, third = (labelled(tmp_path / name, [name]) for name in "abc")
    state = Loader(Mix({first: 1, second: 1})).state_dict()
    with pytest.raises(UsageError, match="numbered its 2 classes in another order"):
        Loader(Mix({third: 1, first: 1, second: 1})).load_state_dict(state)
    Loader(Mix({first: 1, second: 1, third: 1})).load_state_dict(state)


def test_a_mixture_streams_from_object_storage_in_blocks(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
    FaultyFileSystem.reset()
    local = [write_numbers(tmp_path / str(n), range(n * 1000, n * 1000 + 300), 3000) for n in range(2)]
    for path in local:
        FaultyFileSystem().pipe_file(f"faulty://data/{path.name}", path.read_bytes())
    options = {"order": "quasi_random", "cache_dir": tmp_path / "cache"}
    expected = epoch(open_loader(Mix({local[0]: 1, local[1]: 1}), **options), 3000)
    assert epoch(open_loader(Mix({"faulty://data/0": 1, "faulty://data/1": 1}), **options), 3000) == expected
    assert len(FaultyFileSystem.requests) < 20
    assert epoch(open_loader(Mix({local[0]: 1, "faulty://data/1": 1}), os_cache=False, **options), 3000) == expected


def test_a_damaged_sample_is_named_by_its_file_and_can_be_skipped(tmp_path):
    good, bad = (write_numbers(tmp_path / name, range(6), 2000) for name in ("good", "bad"))
    data = bytearray(bad.read_bytes())
    data[500] ^= 1
    bad.write_bytes(data)
    with pytest.raises(CorruptDatasetError, match="bad"):
        epoch(open_loader(Mix([(good, 1), (bad, 1)])), 2000)
    with pytest.warns(RuntimeWarning, match="Skipping a damaged sample"):
        assert len(epoch(open_loader(Mix([(good, 1), (bad, 1)]), skip_damaged=True), 2000)) == 12


def test_a_preview_draws_samples_of_a_mixture(tmp_path):
    assert augmented(Mix({numbered_file(tmp_path, 9): 1}, num_samples=2)).preview(count=4).width > 8


@pytest.mark.parametrize("order", ["quasi_random", BucketedOrder("id")])
def test_a_dropped_loader_releases_its_files_without_the_garbage_collector(files, order):
    gc.disable()
    try:
        loader = Loader(Mix({files[0]: 1, files[1]: 1}, num_samples=9), order=order)
        storage = weakref.ref(loader._storage)
        del loader
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ({"a": 1, "b": -0.5}, {}, "the weight of 'b' must be at least 0, not -0.5"),
        ({"a": float("nan")}, {}, "the weight of 'a' must be a finite number"),
        ({"a": "0.7"}, {}, "the weight of 'a' must be a finite number, not '0.7'"),
        ([(0.7, "a")], {}, "must be a finite number, not 'a'"),
        ({"a": 0, "b": 0}, {}, "the weights of 'a', 'b' are all 0"),
        ({"a": 1, "b": 1e-12}, {}, "the weight of 'b' is 1e-12 of 1 in all"),
        ({"a": 1e308, "b": 1e308}, {}, "the sum of the weights must be a finite number"),
        ({}, {}, "got no sources"),
        (["ab", "cd"], {}, r"\(source, weight\), but its list holds 'ab'"),
        ("a.stoker", {}, "or a list of pairs, not 'a.stoker'"),
        ({("a", 1)}, {}, "no lasting order"),
        ({"a": 1}, {"num_samples": 0}, "num_samples must be from 1"),
        ({"a": 1}, {"source_field": True}, "source_field must be the name of a new field"),
    ],
)
def test_bad_arguments_are_refused_at_once(sources, options, message):
    with pytest.raises(UsageError, match=message):
        Mix(sources, **options)


def test_sources_that_cannot_be_mixed_are_refused(files):
    with pytest.raises(UsageError, match=r"source 1 of Mix\(.*0.stoker, a subset of .*\), a subset.*has no samples"):
        Loader(Mix({files[0]: 1, Dataset(files[1])[:0]: 1}))
    with pytest.raises(UsageError, match="already have a field 'id'"):
        Loader(Mix({files[0]: 1}, source_field="id"))
    with pytest.raises(UsageError, match=r"1.stoker has 64 samples and a share of 4e-18.*larger weight"):
        Loader(Mix({files[0]: 1, Mix({files[2]: 1, files[1]: 2e-9}): 2e-9}))


@pytest.mark.parametrize("order", [WeightedOrder(np.ones(74)), ClassBalancedOrder("id"), RepeatedOrder()])
def test_orders_that_choose_how_often_a_sample_comes_need_a_plain_dataset(files, order):
    mix = Mix({files[0]: 1, files[2]: 1})
    with pytest.raises(UsageError, match=r"weights already decide.*Dataset\(mix\)\[:\]"):
        Loader(mix, order=order)
    assert len(Job(Dataset(mix)[:], order=order).samples(until_epoch=1)) == 74


def test_a_mixture_is_filtered_source_by_source(files):
    with pytest.raises(UsageError, match=r"Filter each source"):
        Loader(Mix({files[0]: 1})).filter("id", lambda id: id < 3)
    kept = Loader(files[0]).filter("id", lambda id: id < 3).indices
    assert Job(Mix({Dataset(files[0])[kept]: 1})).samples(until_epoch=1) == [0, 1, 2]


def test_a_mixture_is_not_taken_for_a_dataset_nor_a_dict_for_a_mixture(files, tmp_path):
    writer = DatasetWriter(tmp_path / "copy", {"id": IntField()}, num_workers=1, progress=False)
    mix = Mix({files[2]: 1})
    assert mix
    for use in (len, list, lambda mix: mix[0], writer.from_indexed_dataset, writer.from_iterable):
        with pytest.raises(TypeError, match=r"a Mix holds only the names.*Dataset\(source\)"):
            use(mix)
    with pytest.raises(UsageError, match=r"not by a dict.*pass Mix\("):
        Loader({files[0]: 1})


def test_a_column_reads_a_file_once_for_all_subsets_of_it(files, monkeypatch):
    whole, scans, scan = Dataset(files[1]), [], Storage.record_slices
    monkeypatch.setattr(Storage, "record_slices", lambda *arguments: scans.append(1) or scan(*arguments))
    mix = Mix([*((whole[n::4], 1) for n in range(4)), (files[0], 0)], source_field="source")
    ids, sources = (Dataset(mix).column(name) for name in ("id", "source"))
    assert sorted(ids - STRIDE) == list(range(64)) and (ids % 4 == sources).all() and len(scans) == 1


def test_the_sources_of_a_mixture_share_one_mapping_for_their_flags(files, monkeypatch):
    """One for each would use up the mappings that the system allows a process."""
    sizes, reserve = [], mapped.reserve
    monkeypatch.setattr(mapped, "reserve", lambda size: sizes.append(size) or reserve(size))
    assert len(Job(Mix(dict.fromkeys(files, 1), num_samples=8)).samples(2)) == 8 and len(sizes) == 1


def test_a_copy_finds_its_sources_after_their_links_have_gone(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    links = {tmp_path / "folder": files[0].parent, tmp_path / "file": files[2]}
    for link, target in links.items():
        link.symlink_to(target)
    dataset = Dataset(Mix({"folder/0.stoker": 1, "folder/1.stoker": 1, "file": 1}, num_samples=6))
    for link in links:
        link.unlink()
    assert list(pickle.loads(pickle.dumps(dataset))) == list(dataset)


def test_a_repr_is_short_and_has_no_credentials():
    mix = Mix([("https://name:secret@example.com/a", 0.5), *((f"{n}", 1) for n in range(999))], num_samples=7)
    assert "secret" not in repr(mix) and repr(mix).endswith("('2', 1) and 996 more], num_samples=7)")
