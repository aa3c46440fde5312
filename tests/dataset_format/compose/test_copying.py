"""Making one file of a composed source, and copying single values, without encoding anything again."""

import pickle

import numpy as np
import pytest
from support import encode, picture, write
from support.composing import EndToEnd, damage, expected, indexed, reading, upload, write_columns  # noqa: F401
from support.pair_field import PairField
from support.storage import payload

from stoker import BadSampleError, CorruptDatasetError, Dataset, Join, UsageError, merge_datasets
from stoker.fields import ImageField, IntField, TextField

# ruff: noqa: F811 - the fixtures are imported, and then named as arguments.


class IndirectField(PairField):
    """The record leads to a value that holds the pointer to the pair."""

    def encode(self, destination, value, malloc):
        super().encode(destination, value, malloc)
        pointer, buffer = malloc(8)
        buffer.view("<u8")[0], destination[0] = destination[0], pointer

    def decode(self, record, read):
        return read(read(record).view("<u8")[0]).tolist()


def features(path):
    return int.from_bytes(path.read_bytes()[12:16], "little")


def merged(source, folder, **options):
    merge_datasets(source, folder / "merged.stoker", progress=False, **options)
    return folder / "merged.stoker"


def test_a_merged_join_is_the_file_that_has_all_fields_from_the_start(tmp_path, reading):
    place, _ = reading
    first = write_columns(tmp_path / "first.stoker", ["number", "text"], range(150), classes=["a"])
    second = write_columns(tmp_path / "second.stoker", ["data"], range(150), keyed=True, partner=first)
    names, chosen = ["number", "text", "data"], np.arange(150)[::-2]
    wanted = write_columns(tmp_path / "wanted.stoker", names, chosen, keyed=True, classes=["a"])
    source = Dataset(Join(place(first), place(second)))[chosen]
    assert merged(source, tmp_path).read_bytes() == wanted.read_bytes()
    shuffled = indexed(merged(source, tmp_path, shuffle=True))
    assert sorted(shuffled) == expected(names, sorted(chosen)) != shuffled


@pytest.mark.parametrize("codec", ["auto", "tiled"])
def test_images_keep_their_bytes_and_the_features_that_they_need(tmp_path, codec):
    noise = np.random.default_rng(0).integers(0, 256, (300, 320, 3), np.uint8)  # Its tiles have checksums in parts.
    samples = [(f"text {n}", image) for n, image in enumerate([encode(picture(40, 50)), noise])]
    fields = {"text": TextField(), "image": ImageField(codec)}
    wanted = write(tmp_path / "wanted.stoker", fields, samples)
    images = write(tmp_path / "images.stoker", {"image": fields["image"]}, [sample[1:] for sample in samples])
    texts = write(tmp_path / "texts.stoker", {"text": TextField()}, [sample[:1] for sample in samples])
    assert merged(Join(texts, images), tmp_path).read_bytes() == wanted.read_bytes()

    old = Dataset(images)
    values = [(text, pickle.loads(pickle.dumps(old.encoded("image", n)))) for n, (text, _) in enumerate(samples)]
    copy = write(tmp_path / "copy.stoker", {"text": TextField(), "image": ImageField("jpeg", quality=5)}, values)
    assert copy.read_bytes() == wanted.read_bytes()
    assert features(copy) == (codec == "tiled")
    only_text = write(tmp_path / "text.stoker", {"text": TextField()}, [Dataset(wanted).encoded("text", 0)])
    assert (features(only_text), Dataset(only_text)[0]) == (0, ("text 0",))


def test_a_custom_field_is_copied_with_the_pointers_inside_its_values(tmp_path):
    first = write_columns(tmp_path / "first.stoker", ["data"], range(3))
    pairs = write(tmp_path / "pairs.stoker", {"pair": IndirectField()}, [((n, 9),) for n in range(3)])
    dataset = Dataset(merged(Join(first, pairs), tmp_path), custom_fields={"pair": IndirectField})
    assert dataset.column("pair").tolist() == [[0, 9], [1, 9], [2, 9]]


def test_an_encoded_value_fits_only_a_field_of_its_type(tmp_path):
    old = Dataset(write(tmp_path / "old.stoker", {"image": ImageField("raw", "L")}, [picture(8, 8, channels=1)]))
    for field in (IntField(), ImageField()):
        with pytest.raises(BadSampleError, match=r"field 'x': .*type image \{'mode': 'L'\}.*dataset.fields\['image'\]"):
            write(tmp_path / "new.stoker", {"x": field}, [old.encoded("image", 0)])
    new = write(tmp_path / "new.stoker", {"x": old.fields["image"]}, [old.encoded("image", 0)])
    np.testing.assert_array_equal(Dataset(new)[0][0], old[0][0])


def test_damage_is_never_copied_under_a_new_checksum(tmp_path):
    first = write_columns(tmp_path / "first.stoker", ["text"], range(5))
    second = write_columns(tmp_path / "second.stoker", ["data"], range(5))
    damage(second, payload(3))
    for copy in (lambda: merged(Join(first, second), tmp_path), lambda: Dataset(second).encoded("data", 3)):
        with pytest.raises(CorruptDatasetError, match=r"second.stoker, sample 3, field 'data'"):
            copy()
    assert not (tmp_path / "merged.stoker").exists()


def test_renumbered_labels_are_written_and_unshared_fields_are_reported(tmp_path):
    first = write_columns(tmp_path / "first.stoker", ["text", "number"], range(2))
    second = write_columns(tmp_path / "second.stoker", ["number"], range(2))
    with pytest.warns(UserWarning, match=r"'text' is not written, since .*first.stoker has .*second.stoker does not"):
        path = merged(EndToEnd(first, second, labels=[{}, {"number": np.array([3, 2])}]), tmp_path)
    assert indexed(path) == [(0,), (1,), (3,), (2,)]


def test_shards_do_not_replace_the_parts_that_are_read(tmp_path):
    first = write_columns(tmp_path / "first.stoker", ["text"], range(5))
    write_columns(tmp_path / "merged.stoker", ["data"], range(5), shard_size=600)
    with pytest.raises(UsageError, match="would replace"):
        merged(Join(first, tmp_path / "merged.stoker"), tmp_path, shard_size=600)
