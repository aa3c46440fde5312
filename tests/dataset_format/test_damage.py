"""A damaged file gives the right data or `CorruptDatasetError`, and nothing else."""

import numpy as np
import pytest
from support import encode, picture, write_images

from stoker import CorruptDatasetError, Dataset, DatasetWriter, Loader
from stoker.dataset_format.access.opening import open_storage
from stoker.fields import BytesField, ImageField, IntField
from stoker.fields.decoders import CenterCropRGBImageDecoder


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A small file with keys and all three kinds of image."""
    flat = picture(2, 2).repeat(40, axis=0).repeat(40, axis=1)
    images = [picture(4, 5), encode(flat, quality=10, optimize=True), encode(flat, "PNG")]
    samples = [(image, b"abc" * index, index) for index, image in enumerate(images)]
    path = tmp_path_factory.mktemp("damage") / "sound.stoker"
    fields = {"image": ImageField(), "blob": BytesField(), "label": IntField()}
    DatasetWriter(path, fields, num_workers=1, progress=False, classes=list("xyz")).from_iterable(samples, keys="abc")
    assert open_storage(path).records(0)["codec"].tolist() == [0, 1, 2]
    return path


def through_dataset(path):
    dataset = Dataset(path)
    return [[np.asarray(value).tobytes() for value in sample] for sample in dataset], [*dataset.keys], dataset.classes


def through_loader(path):
    loader = Loader(path, 3, 1, pipelines={"image": [CenterCropRGBImageDecoder(8, 1.0)]})
    return [[np.asarray(value).tobytes() for value in batch] for batch in loader], loader.classes


def replaced(path, data):
    path.unlink(missing_ok=True)  # An earlier reader may still map the old one.
    path.write_bytes(data)
    return path


def flipped(data, offset, bits=0xFF):
    return data[:offset] + bytes([data[offset] ^ bits]) + data[offset + 1 :]


@pytest.mark.parametrize("read", [through_dataset, through_loader])
def test_flipping_any_byte_gives_the_right_data_or_an_error(sound, tmp_path, read):
    data, expected, unnoticed = sound.read_bytes(), read(sound), []
    for offset in range(len(data)):
        try:
            assert read(replaced(tmp_path / "bad.stoker", flipped(data, offset))) == expected, offset
            unnoticed.append(data[offset])
        except CorruptDatasetError as error:
            assert error.path.endswith("bad.stoker")
    # Only what is never read goes unnoticed: padding and, for a loader, the keys.
    assert bytes(unnoticed).replace(b"\0", b"") == (b"abc" if read is through_loader else b"")


@pytest.mark.parametrize("read", [through_dataset, through_loader])
def test_cutting_at_any_length_gives_an_error(sound, tmp_path, read):
    data = sound.read_bytes()
    for length in range(len(data)):
        with pytest.raises(CorruptDatasetError, match=r"cut\.stoker.*(empty|cut short)"):
            read(replaced(tmp_path / "cut.stoker", data[:length]))


@pytest.mark.parametrize("read", [through_dataset, through_loader])
@pytest.mark.parametrize(("content", "field"), [(b"IDAT", "image"), (b"abcabc", "blob")])
def test_the_error_names_file_sample_and_field(sound, tmp_path, read, content, field):
    data = sound.read_bytes()
    path = replaced(tmp_path / "bad.stoker", flipped(data, data.index(content), 1))
    with pytest.raises(CorruptDatasetError, match=f"bad.stoker, sample 2, field '{field}'.*--verify") as caught:
        read(path)
    assert (caught.value.path, caught.value.sample, caught.value.field) == (str(path), 2, field)
    assert Dataset(path)[1][2] == 1


@pytest.mark.parametrize("change", ["cut", "overwritten"])
def test_without_mapping_a_file_that_changes_in_place_gives_an_error(tmp_path, change):
    path = write_images(tmp_path / "a.stoker", [picture(16, 16, seed) for seed in range(8)])
    loader, size = Loader(path, 4, os_cache=False), path.stat().st_size
    assert len(list(loader)) == 2
    with open(path, "r+b") as file:
        file.truncate(100) if change == "cut" else file.write(bytes(size // 2))
    with pytest.raises(CorruptDatasetError, match=r"a\.stoker"):
        list(loader)
