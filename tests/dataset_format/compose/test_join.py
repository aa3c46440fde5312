"""`Join`: what it pairs, and what it refuses."""

import re
import shutil

import numpy as np
import pytest
from support import write
from support.composing import damage, expected, indexed, loaded, reading, upload, write_columns  # noqa: F401

from stoker import (
    CorruptDatasetError,
    Dataset,
    DatasetWriter,
    Join,
    Loader,
    Mix,
    PipelineError,
    UsageError,
    merge_datasets,
)
from stoker.dataset_format.compose import join
from stoker.fields import IntField, TextField

# ruff: noqa: F811 - the fixtures are imported, and then named as arguments.

COUNT, SHUFFLED = 40, np.random.default_rng(0).permutation(40)


@pytest.fixture
def columns(tmp_path):
    def write_file(name, fields, numbers=range(COUNT), **options):
        return write_columns(tmp_path / f"{name}.stoker", fields.split(), numbers, **options)

    return write_file


def refused(source, pattern):
    for reader in (Dataset, Loader):
        with pytest.raises(UsageError, match=pattern):
            reader(source)


def test_adding_a_column_leaves_the_first_file_untouched(columns):
    first = columns("first", "data", keyed=True)
    before = first.read_bytes(), first.stat().st_mtime_ns
    source = Join(first, columns("column", "square", partner=first))
    assert loaded(source) == expected(["data", "square"], range(COUNT))
    assert (first.read_bytes(), first.stat().st_mtime_ns) == before


def test_lengths_must_agree(columns):
    first = columns("first", "data", keyed=True)
    refused(Join(first, columns("short", "text", range(39))), "first.stoker has 40 .*short.stoker has 39.* Write one")
    refused(Join(first, columns("keyed", "text", range(41), keyed=True)), 'has 41.*on="key"')


def test_keys_must_agree_unless_the_join_is_by_key(columns, reading):
    place, options = reading
    first, second = place(columns("first", "data", keyed=True)), place(columns("second", "text", SHUFFLED, keyed=True))
    refused(Join(first, second), f"sample 0 .*'key 0' in .*first.stoker but 'key {SHUFFLED[0]}' in .*second.stoker")
    source = Join(first, second, on="key")
    assert loaded(source, **options) == indexed(source, **options) == expected(["data", "text"], range(COUNT))


@pytest.mark.parametrize("field", ["text", "square"])
def test_keys_that_were_not_compared_at_first_are_compared_when_loaded(columns, reading, monkeypatch, field):
    place, options = reading
    for name in ("_SMALL_LENGTH", "_KEYS_COMPARED", "_REMOTE_KEYS_COMPARED"):
        monkeypatch.setattr(join, name, 2)
    swapped = columns("second", field, [*range(20), 21, 20, *range(22, COUNT)], keyed=True)
    source = Join(place(columns("first", "data", keyed=True)), place(swapped))
    assert len(Dataset(source)) == COUNT
    for read, more in ((indexed, {}), (loaded, {}), (loaded, {"skip_damaged": True})):
        with pytest.raises(UsageError, match=r"sample 20 has the key 'key 20' in .*first.stoker but 'key 21' in .*sec"):
            read(source, **options, **more)


def test_a_damaged_key_costs_only_its_sample(columns):
    first, second = columns("first", "data", keyed=True), columns("second", "text", keyed=True)
    damage(second, b"key 17")
    dataset = Dataset(Join(first, second))
    assert dataset[16][1] == "text 16"
    with pytest.raises(CorruptDatasetError, match=r"second.stoker, sample 17: the key fails"):
        dataset[17]
    with pytest.raises(CorruptDatasetError, match=r"second.stoker, sample 17: the key fails"):
        Dataset(Join(first, second, on="key"))


def test_the_keys_of_any_part_are_the_joins(columns):
    dataset = Dataset(Join(columns("first", "data"), columns("second", "text", keyed=True)))
    assert list(dataset.keys) == [f"key {n}" for n in range(COUNT)]
    assert (dataset.keys[-1], dataset[::-10].keys[1:3]) == ("key 39", ["key 29", "key 19"])


def test_a_join_by_key_says_what_is_missing(columns):
    first, second = columns("first", "data", keyed=True), columns("second", "text", [99, *range(7, 40)], keyed=True)
    refused(Join(first, second, on="key"), r"second.stoker lacks 7 of the 40 keys of .*first.stoker: 'key 0', .*\.\.\.")
    assert loaded(Join(Dataset(first)[7:], second, on="key")) == expected(["data", "text"], range(7, COUNT))
    refused(Join(first, columns("bare", "text"), on="key"), "bare.stoker cannot be joined by key, since it has no keys")
    partly = [second, columns("rest", "text", range(7))]
    refused(Join(first, partly, on="key"), "since sample 34 has no key")


def test_a_repeated_key_is_refused_only_where_it_is_ambiguous(columns):
    first, twice = columns("first", "data", keyed=True), columns("twice", "text", [*range(COUNT), 3], keyed=True)
    refused(Join(first, twice, on="key"), "twice.stoker .*first.stoker .*samples 3 and 40 both have the key 'key 3'")
    assert indexed(Join(twice, first, on="key")) == expected(["text", "data"], [*range(COUNT), 3])
    assert len(Dataset(Join(Dataset(first)[4:], twice, on="key"))) == 36


def test_a_field_is_replaced_only_when_asked(columns):
    first, later = columns("first", "number data text"), columns("later", "square number", range(100, 140))
    refused(Join(first, later), "first.stoker and .*later.stoker both have a field 'number'.*replace='number'")
    wanted = [(n + 100, *sample, (n + 100) ** 2) for n, sample in enumerate(expected(["data", "text"], range(COUNT)))]
    for replace in ("number", ["number"], True):
        assert loaded(Join(first, later, replace=replace)) == wanted
    refused(Join(first, later, replace=["number", "txet"]), "replace names 'txet', but no two parts have")
    refused(Join(first, later, first, replace="number"), "both have a field 'data'")


def test_a_replacing_field_brings_its_type_and_classes(columns, tmp_path):
    first = columns("first", "number text", classes=["a"], metadata={"by": "first"})
    texts = write(tmp_path / "texts.stoker", {"number": TextField()}, ["x"] * COUNT, metadata={"by": "b", "more": 1})
    dataset = Dataset(Join(first, texts, replace=True))
    assert (dataset[2], dataset.classes, dataset.metadata) == (("x", "text 2"), ["a"], {"by": "first", "more": 1})
    assert Dataset(Join(first, columns("labels", "number", classes=["b"]), replace=True)).classes == ["b"]
    both = Dataset(Join(first, columns("other", "square", classes=["b"])))
    assert (both.classes, both.metadata["class_names"]) == (["a"], {"square": ["b"]})


def test_the_classes_of_later_parts_are_compared_in_a_mixture(columns):
    def styled(name, classes, styles):
        labels = columns(name, "number", [0] * COUNT, classes=classes)
        return Join(labels, columns(f"{name}-style", "square", classes=styles))

    first, same, other = styled("a", ["a"], ["x", "y"]), styled("b", ["b"], ["x", "y"]), styled("c", ["a"], ["y", "x"])
    assert list(Dataset(Mix({first: 1, same: 1})).fields) == ["number", "square"]
    with pytest.raises(PipelineError, match=r"the numbers in 'square' stand for other names in Join\(.*c-style"):
        Loader(Mix({first: 1, other: 1}))


def test_a_column_has_the_same_bytes_wherever_its_partner_lies(columns, tmp_path):
    first = columns("first", "data")
    (tmp_path / "my data").mkdir()
    paths = first, shutil.copy(first, tmp_path / "my data")
    assert len({columns("texts", "text", partner=Dataset(path)[::-1]).read_bytes() for path in paths}) == 1


def test_a_recorded_partner_must_be_the_one_that_is_joined(columns, tmp_path):
    right, wrong = columns("right", "data", keyed=True), columns("wrong", "data", range(40, 80))
    texts, squares = columns("texts", "text", partner=right), columns("squares", "square", partner=Dataset(right))
    message = r"texts.stoker was written for right.stoker \(digest \w+\), and not for .*wrong.stoker.*check_partner"
    for parts in ((wrong, texts), (texts, wrong), (wrong, texts, squares), (Join(texts, squares), wrong)):
        refused(Join(*parts), message.replace("texts.stoker", "texts.stoker.*"))
    assert len(Dataset(Join(wrong, texts, check_partner=False))) == COUNT
    merge_datasets(right, tmp_path / "shards.stoker", shard_size=3000, progress=False)
    moved = shutil.copy(right, tmp_path / "moved.stoker")
    numbers = columns("numbers", "number", partner=Join(right, texts))
    for parts in ((tmp_path / "shards.stoker", texts), (moved, Join(texts, squares)), (texts, squares, numbers)):
        assert len(Dataset(Join(*parts))) == COUNT


def test_each_shard_of_a_column_may_have_its_own_partner(columns, tmp_path):
    halves = range(20), range(20, 40)
    shards = [columns(f"data{n}", "data", numbers) for n, numbers in enumerate(halves)]
    texts = [columns(f"text{n}", "text", numbers, partner=shards[n]) for n, numbers in enumerate(halves)]
    merge_datasets(texts, tmp_path / "merged.stoker", progress=False)
    for column in (texts, tmp_path / "merged.stoker"):
        assert indexed(Join(shards, column)) == expected(["data", "text"], range(COUNT))
    refused(Join(shards, texts[::-1]), "was written for data1.stoker and others")
    stale = columns("stale", "text", halves[1], partner=shards[0])
    refused(Join(shards, [columns("fresh", "text", halves[0], partner=shards), stale]), "was written for")


def test_each_shard_of_a_column_may_have_a_slice_as_its_partner(columns):
    whole, cuts = Dataset(columns("whole", "data")), [slice(0, 20), slice(20, 20), slice(20, 40)]
    texts = [columns(f"text{n}", "text", range(COUNT)[cut], partner=whole[cut]) for n, cut in enumerate(cuts)]
    assert indexed(Join(whole, texts)) == expected(["data", "text"], range(COUNT))
    assert indexed(Join(whole[5:30], Dataset(texts)[5:30])) == expected(["data", "text"], range(5, 30))
    for number in (0, 2):
        assert len(Dataset(Join(whole[cuts[number]], texts[number]))) == 20
    refused(Join(whole, texts[::-1]), "was written for a subset of whole.stoker and others")
    refused(Join(columns("wrong", "data", range(40, 80)), texts), "was written for a subset of whole.stoker")


def test_a_column_does_not_replace_its_partner(columns, tmp_path):
    first = columns("first", "data")
    merge_datasets(first, shards := tmp_path / "shards.stoker", shard_size=3000, progress=False)
    for partner, output, size in ((Dataset(first)[:5], first, None), (shards, shards, "1MB")):
        with pytest.raises(UsageError, match=r"would replace its partner, .*stoker\. .*another name"):
            DatasetWriter(output, {"text": TextField()}, partner=partner, shard_size=size)


def test_an_invalid_record_of_a_partner_is_refused(columns):
    with pytest.raises(CorruptDatasetError, match=r"odd.stoker: the metadata's 'stoker.partner' is invalid"):
        Dataset(Join(columns("first", "data"), columns("odd", "text", metadata={"stoker.partner": {"digest": 1}})))


def test_partners_are_followed_through_subsets(columns):
    right = columns("right", "data", keyed=True)
    whole, chosen = Dataset(right), SHUFFLED[:9]
    texts = Dataset(columns("texts", "text", partner=right))
    assert loaded(Join(whole[chosen], texts[chosen])) == expected(["data", "text"], chosen)
    refused(Join(whole[chosen], texts[:9]), "was written for a subset of right.stoker")
    squares = columns("squares", "square", chosen, partner=whole[chosen])
    assert loaded(Join(whole[chosen], squares)) == expected(["data", "square"], chosen)
    keyed = columns("keyed", "text", SHUFFLED, keyed=True, partner=right)
    assert loaded(Join(whole[chosen], keyed, on="key")) == expected(["data", "text"], chosen)
    refused(Join(columns("like", "number", keyed=True), keyed, on="key"), "was written for right.stoker")


def test_a_column_of_a_filtered_join_fits_that_subset_with_any_other_columns(columns):
    right, chosen = columns("right", "data"), SHUFFLED[:9]
    numbers, texts = columns("numbers", "number", partner=right), columns("texts", "text", partner=right)
    good = Dataset(Join(right, numbers))[chosen]
    whole = columns("whole", "square", chosen, partner=good)
    shards = [columns(f"shard{n}", "square", chosen[n : n + 5], partner=good[n : n + 5]) for n in (0, 5)]
    for source in (right, Join(right, numbers), Join(right, numbers, texts)):
        for squares in (whole, shards):
            assert Dataset(Join(Dataset(source)[chosen], squares)).column("square").tolist() == list(chosen**2)
            refused(Join(Dataset(source)[chosen[::-1]], squares), "was written for a subset of")


def test_two_mixtures_join_only_if_their_sources_line_up(columns):
    web, art = columns("web", "number"), columns("art", "number", range(40, 80))
    of_web, of_art = columns("of-web", "square", partner=web), columns("of-art", "square", range(40, 80), partner=art)
    joined = Dataset(Join(Mix({web: 0.7, art: 0.3}), Mix({of_web: 7, of_art: 3})))
    assert (joined.column("number") ** 2 == joined.column("square")).all()
    refused(Join(Mix({web: 1, art: 1}), Mix({of_art: 1, of_web: 1})), "of-art.stoker was written for art.stoker")
    unrelated = Mix({web: 3, art: 1}), Mix({of_web: 1, of_art: 3})
    refused(Join(*unrelated), r"Mix\(.*web.* and Mix\(.*of-web.* differ in their weights")
    assert len(Dataset(Join(*unrelated, check_partner=False))) == 160


def test_a_state_fits_only_the_join_that_saved_it(columns):
    first, second = columns("first", "data"), columns("second", "text")
    loader = Loader(Join(first, second), 8, order="random")
    batches = iter(loader)
    next(batches)
    resumed = Loader(Join(str(first), str(second)), 8, order="random")
    resumed.load_state_dict(loader.state_dict())
    assert [batch[1] for batch in resumed] == [batch[1] for batch in batches]
    with pytest.raises(UsageError, match="digest"):
        Loader(Join(first, columns("other", "square")), 8, order="random").load_state_dict(loader.state_dict())


def test_empty_files_join(tmp_path):
    paths = [tmp_path / f"{name}.stoker" for name in "ab"]
    for path in paths:
        DatasetWriter(path, {path.stem: IntField()}, num_workers=1, progress=False).from_iterable([], keys=[])
    assert [len(Dataset(Join(*paths, on=on)).column("b")) for on in ("position", "key")] == [0, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Join(["a.stoker", "b.stoker"]), "Join(*files)"),
        (lambda: Join("a", "b", on="index"), "on must be one of 'position', 'key'"),
        (lambda: Join("a", "b", replace=1), "replace must be a field's name"),
        (lambda: Dataset([Join("a", "b"), "c"]), "cannot hold a Join"),
        (lambda: Dataset(Join(3, "b")), "not by a int"),
    ],
)
def test_wrong_arguments_are_refused(make, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        make()


def test_the_repr_hides_credentials():
    source = Join("s3://user:secret@bucket/a.stoker", ["b.stoker"], on="key")
    assert repr(source) == """Join('s3://bucket/a.stoker', ['b.stoker'], on="key")"""
