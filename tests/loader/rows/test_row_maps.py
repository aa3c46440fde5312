"""The map from rows to documents: its packing, its cache, and what damage does to it."""

import json
import struct
import warnings
import zlib

import numpy as np
import pytest
from support import forging, write
from support.documents import make_documents, model_tokens, tokens_by_index, write_documents

from stoker import CorruptDatasetError, Dataset, Loader, TokenRows, UsageError
from stoker.dataset_format.read.storage import Storage
from stoker.fields import NDArrayField
from stoker.loader.rows import lengths
from stoker.loader.rows.row_map import RESTS, RowMap, is_intact, map_parts

DOCUMENTS = make_documents([5, 40, 0, 3, 9, 21, 2, 30, 11, 6] * 3)
MODES = pytest.mark.parametrize("whole", [False, True], ids=["end to end", "whole documents"])
ROW_SIZE = 48


def map_of(slices, length, whole):
    return RowMap(np.concatenate(map_parts(slices, length, whole)), length, whole)


@pytest.mark.parametrize(("median", "sigma", "length"), [(400, 1.05, 2048), (200, 0.7, 512), (200, 0.7, 32768)])
def test_packing_holds_every_document_once_with_little_padding(median, sigma, length):
    sizes = np.random.default_rng(0).lognormal(np.log(median), sigma, 100_000).astype(np.int64)
    row_map = map_of([sizes], length, True)
    documents, bounds, starts = row_map.contents(np.arange(row_map.end // length))
    is_rest = np.repeat(starts == RESTS, np.diff(bounds))
    assert np.array_equal(np.sort(documents[is_rest]), np.flatnonzero(sizes % length))
    assert np.array_equal(np.bincount(documents[~is_rest], minlength=len(sizes)), sizes // length)
    assert np.add.reduceat(sizes[documents] % length, bounds[:-1]).max() <= length
    assert 1 - sizes.sum() / row_map.end < 0.02


@pytest.mark.parametrize(("whole", "checksum"), [(False, 1076634560), (True, 1246386767)])
def test_a_map_depends_on_the_lengths_alone_and_never_changes(whole, checksum):
    """Saved states count rows, so they depend on these checksums. The short documents fill a window by their number."""
    sizes = np.concatenate([np.arange(5000) ** 2 % 701, np.arange(140_000) % 3])
    for cuts in ([], [0, 1, 1, 777, 5001, 70_000]):
        assert map_of(np.split(sizes, cuts), 256, whole).checksum == checksum


def test_a_map_is_no_larger_than_its_rows_or_its_documents():
    assert sum(map(len, map_parts([np.full(100_000, 2)], 2000, False))) < 17 * 100
    assert sum(map(len, map_parts([np.full(100, 10**9)], 8, False))) < 17 * 100
    assert map_of([np.full(100, 10**9)], 8, False).contents(np.array([10**10 + 1])).indices.tolist() == [80]


@MODES
def test_a_large_map_is_cached_and_checked(tmp_path, monkeypatch, whole):
    monkeypatch.setattr(lengths, "_FEWEST_CACHED", 10)
    scans, scan = [], Storage.record_slices
    monkeypatch.setattr(Storage, "record_slices", lambda *arguments: scans.append(1) or scan(*arguments))
    path, cache = write_documents(tmp_path / "d.stoker", DOCUMENTS), tmp_path / "cache"

    def check(documents, length, num_scans, **options):
        rows = TokenRows(path, "tokens", length, whole_documents=whole, **options)
        expected = model_tokens(documents, length, whole_documents=whole, **options)
        assert Dataset(rows, cache_dir=cache).column("tokens").tolist() == expected
        assert len(scans) == num_scans

    check(DOCUMENTS, 16, 1)
    check(DOCUMENTS, 16, 1)
    (entry,) = cache.glob("*.block")
    for number, damaged in enumerate([b"\1" + entry.read_bytes()[1:], entry.read_bytes()[:-5], b"?"]):
        entry.unlink()
        entry.write_bytes(damaged)
        check(DOCUMENTS, 16, 2 + number)
    check(DOCUMENTS, 17, 5)
    check(DOCUMENTS, 16, 6, separator=1)
    write_documents(path, DOCUMENTS[::-1])
    check(DOCUMENTS[::-1], 16, 7)


def damaged_copy(path, values=(), rows=()):
    """Flip a bit in the tokens of some documents, and in the lengths in the index rows of others."""
    data = bytearray(path.read_bytes())
    index_offset = struct.unpack_from("<Q", data, len(data) - 32)[0]
    for number in values:
        data[data.index(np.array(DOCUMENTS[number], np.int32).tobytes())] ^= 1
    for number in rows:
        data[index_offset + (number + 1) * ROW_SIZE - 3] ^= 1
    (copy := path.with_name("damaged.stoker")).write_bytes(data)
    return copy


@MODES
@pytest.mark.parametrize("os_cache", [True, False])
@pytest.mark.parametrize("part", ["values", "rows"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damage_costs_only_the_rows_that_hold_the_document(tmp_path, whole, os_cache, part):
    path = write_documents(tmp_path / "d.stoker", DOCUMENTS)
    rows = TokenRows(damaged_copy(path, **{part: [11]}), "tokens", 16, whole_documents=whole)
    expected = model_tokens(DOCUMENTS, 16, whole_documents=whole)
    lost = {index for index, tokens in enumerate(expected) if set(tokens) & set(DOCUMENTS[11])}
    message = rf"damaged.stoker, sample {min(lost)}\b.*holds the damaged document 11: .* fails its checksum"
    with pytest.raises(CorruptDatasetError, match=message):
        list(Loader(rows, 4, os_cache=os_cache))
    with pytest.raises(CorruptDatasetError, match=message):
        Dataset(rows, os_cache=os_cache)[min(lost)]
    loader = Loader(rows, 4, os_cache=os_cache, skip_damaged=True, with_indices=True)
    loader.load_state_dict(Loader(TokenRows(path, "tokens", 16, whole_documents=whole)).state_dict())
    found = [pair for tokens, indices in loader for pair in zip(indices.tolist(), tokens.tolist(), strict=True)]
    assert len(found) == len(expected) and all(tokens == expected[index] for index, tokens in found)
    assert set(loader.damaged) == lost == set(range(len(expected))) - set(dict(found))


def test_with_several_lengths_lost_the_rows_differ_and_say_so(tmp_path):
    path = write_documents(tmp_path / "d.stoker", DOCUMENTS)
    rows = TokenRows(damaged_copy(path, rows=[3, 21]), "tokens", 16)
    with pytest.warns(RuntimeWarning, match=r"sample 3: its index row fails .* \(2 in all\) are estimated"):
        loader = Loader(rows)
    with pytest.raises(UsageError, match="digest"):
        loader.load_state_dict(Loader(TokenRows(path, "tokens", 16)).state_dict())
    with warnings.catch_warnings(action="ignore"):
        found = tokens_by_index(rows, skip_damaged=True)
    # Tokens count upwards through the file, so a row that is right has no jump.
    assert len(found) > 15 and all(np.all(np.diff(np.trim_zeros(tokens)) == 1) for tokens in found.values())


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [(-1, 2**63, "does not fit the file's description"), (-1, 4, "size does not fit"), (-2, 1 << 50, "point")],
)
def test_records_that_pass_their_checksums_are_not_trusted(tmp_path, member, value, message):
    path = write_documents(tmp_path / "d.stoker", DOCUMENTS)
    samples, index, description = forging.take_apart(path.read_bytes())
    table = np.frombuffer(index, np.uint64).reshape(len(DOCUMENTS), -1).copy()
    table[4, member] = value
    table.view(np.uint32)[4, 0] = zlib.crc32(table[4].tobytes()[4:], 4)
    path.write_bytes(forging.assemble(samples, table.tobytes(), description))
    for read in (lambda rows: list(Loader(rows)), lambda rows: Dataset(rows).column("tokens")):
        with pytest.raises(CorruptDatasetError, match=f"d.stoker, .*(sample|document) 4.*{message}"):
            read(TokenRows(path, "tokens", 16))


@pytest.mark.parametrize("os_cache", [True, False])
def test_a_long_document_is_verified_once_for_all_its_rows(tmp_path, os_cache):
    """Otherwise reading or writing all rows would take time in proportion to the square of its length."""
    path = write_documents(tmp_path / "d.stoker", DOCUMENTS[1:2])
    dataset = Dataset(TokenRows(path, "tokens", 4), os_cache=os_cache)
    assert dataset[0][0].tolist() == DOCUMENTS[1][:4]
    with open(path, "r+b") as file:
        file.write(damaged_copy(path, values=[1]).read_bytes())
    assert dataset[1][0].tolist() == DOCUMENTS[1][4:8]
    with pytest.raises(CorruptDatasetError, match="damaged document 0"):
        Dataset(TokenRows(path, "tokens", 4), os_cache=os_cache)[1]


@MODES
def test_damage_to_any_byte_of_a_cached_map_is_noticed(whole):
    data = np.concatenate(map_parts([np.array([5, 40, 0, 3])], 16, whole))
    assert is_intact(data)
    assert not any(is_intact(data ^ flip) for flip in np.eye(len(data), dtype=np.uint8))


def test_a_description_that_understates_a_fixed_shape_drops_no_tokens(tmp_path):
    path = write(tmp_path / "d.stoker", {"tokens": NDArrayField(np.int32, (4,))}, [([1, 2, 3, 4],)] * 3)
    samples, index, description = forging.take_apart(path.read_bytes())
    text = json.dumps(description, separators=(",", ":"))
    assert text.count("[16,16]") == 1
    path.write_bytes(forging.assemble(samples, index, text.replace("[16,16]", "[8,8]").encode()))
    with pytest.raises(CorruptDatasetError, match="its length does not fit the file's description"):
        Dataset(TokenRows(path, "tokens", 4))
