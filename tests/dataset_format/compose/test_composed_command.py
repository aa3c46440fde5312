"""`write_dataset` with a composed source, which is written as in Python."""

import numpy as np
import pytest
from support import encode, picture, write_images
from support.composing import expected, indexed, write_columns
from support.sources import convert  # noqa: F401

from stoker.fields.image.record import COEFFICIENT_TILES

# ruff: noqa: F811 - the fixture is imported, and then named as an argument.


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_columns("a.stoker", ["data", "number"], range(6), keyed=True)
    write_columns("b.stoker", ["text", "number"], range(6)[::-1], keyed=True)


def test_sources_nest_and_take_their_options(convert):
    result = convert('Dataset(Join(["a.stoker"], "b.stoker", on="key", replace=["number"]))[1::2][[-1, 0]]')
    assert indexed(result.dataset) == expected(["data", "number", "text"], [5, 1])
    assert list(result.dataset.keys) == ["key 5", "key 1"]


def test_a_mixture_is_written_with_its_weights(convert):
    write_columns("c.stoker", ["data", "number"], range(100, 106))
    numbers = convert('Mix({Dataset("a.stoker")[:3]: 1, ("c.stoker",): 2}, num_samples=9)').dataset.column("number")
    assert sorted(numbers) == [0, 1, 2, *range(100, 106)]


def test_the_images_of_a_join_can_be_repacked(convert, tmp_path):
    write_images(tmp_path / "images.stoker", [encode(picture(24, 32, n)) for n in range(6)])
    dataset = convert("Join('b.stoker', 'images.stoker')", "--codec", "tiled").dataset
    assert (dataset.column("number") == 5 - dataset.column("label")).all()
    assert (dataset._storage.records(2)["codec"] >= COEFFICIENT_TILES).all()
    assert np.abs(dataset[3][2].astype(int) - picture(24, 32, 3)).mean() < 10


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Join(a.stoker, b.stoker)"], "a.stoker is not a name in quotes"),
        (["Join('a.stoker', 'b.stoker'"], "within the shell's quotes"),
        (["Join('a.stoker', print('b'))"], "print('b') is not a name in quotes"),
        (["Join('a.stoker', 'b.stoker', by='key')"], "unexpected keyword argument 'by'"),
        (["Join('a.stoker',", "'b.stoker')"], "must be the only SOURCE"),
        (["Dataset('a.stoker')[0]"], "it is not a dataset"),
        (["Dataset('a.stoker')[::0]"], "slice step cannot be zero"),
        (["Join('a.stoker', 'b.stoker')"], "both have a field 'number'"),
        (["Join('a.stoker', 'b.stoker')", "--max-resolution", "9"], "--max-resolution does not apply"),
    ],
)
def test_what_cannot_be_written_is_refused(convert, arguments, words):
    assert convert(*arguments).failed(2, words)


def test_files_with_different_fields_are_pointed_to_join(convert):
    write_columns("c.stoker", ["text"], range(6))
    assert convert("a.stoker", "c.stoker").failed(2, "Join(first, second)")
