"""Small files to compose, and the ways in which a source can be read."""

import fsspec
import numpy as np
import pytest

from stoker import Dataset, DatasetWriter
from stoker.dataset_format.compose.concatenation import Concatenation
from stoker.dataset_format.compose.source import ComposedSource
from stoker.fields import BytesField, IntField, TextField
from support.storage import FaultyFileSystem, open_loader, payload

FIELDS = {"data": BytesField, "number": IntField, "text": TextField, "square": IntField}


def value_of(name, number):
    return (
        payload(number) if name == "data" else {"number": number, "text": f"text {number}", "square": number**2}[name]
    )


def write_columns(path, names, numbers, keyed=False, **options):
    """A file with some of `FIELDS`, in which each value, and the key, follows from the sample's number."""
    numbers = [int(number) for number in numbers]
    writer = DatasetWriter(path, {name: FIELDS[name]() for name in names}, num_workers=1, progress=False, **options)
    samples = [tuple(value_of(name, number) for name in names) for number in numbers]
    writer.from_iterable(samples, keys=[f"key {number}" for number in numbers] if keyed else None)
    return path


def plain(value):
    return np.asarray(value).tobytes().rstrip(b"\0") if getattr(value, "ndim", 0) else np.asarray(value).item()


def expected(names, numbers):
    return [tuple(value_of(name, int(number)) for name in names) for number in numbers]


def loaded(source, **options):
    with open_loader(source, **options) as loader:
        return [tuple(map(plain, sample)) for batch in loader for sample in zip(*batch, strict=True)]


def indexed(source, **options):
    with Dataset(source, **options) as dataset:
        return [tuple(map(plain, dataset[index])) for index in range(len(dataset))]


def damage(path, data):
    """Flip a bit in the place where the file holds these bytes."""
    content = bytearray(path.read_bytes())
    content[content.index(data) + len(data) // 2] ^= 1
    path.write_bytes(content)


class EndToEnd(ComposedSource):
    """A concatenation without the weights of a mixture."""

    def __init__(self, *parts, **options):
        super().__init__(parts)
        self.options = options

    def _compose(self, parts, options):
        return Concatenation(parts, **self.options)


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """A function that copies a file to a file system in memory, and returns its URL."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
    FaultyFileSystem.reset()

    def copy(path):
        FaultyFileSystem().pipe_file(url := f"faulty://bucket/{path.name}", path.read_bytes())
        return url

    return copy


@pytest.fixture(params=["mapped", "streamed", "remote"])
def reading(request, upload):
    """A function that gives a file's location, and the options, for each kind of storage."""
    options = {"os_cache": False, "cache_size": 40_000} if request.param == "streamed" else {}
    return upload if request.param == "remote" else lambda path: path, options
