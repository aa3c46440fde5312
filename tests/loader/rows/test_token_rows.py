"""`TokenRows` beside a plain Python model, in loaders and in other composed sources."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from support import write
from support.documents import make_documents, model_rows, model_tokens, tokens_by_index, write_documents
from support.servers import Web, serving

from stoker import Dataset, Join, Loader, Mix, TokenRows, UsageError, merge_datasets
from stoker.fields import FloatField, NDArrayField, TextField, TorchTensorField

DOCUMENTS = make_documents(np.random.default_rng(0).choice([0, 1, 3, 7, 15, 16, 17, 32, 90], 120).tolist())
MODES = pytest.mark.parametrize("whole", [False, True], ids=["end to end", "whole documents"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("rows") / "documents.stoker", DOCUMENTS)


def as_lists(dataset):
    return [tuple(value.tolist() for value in dataset[index]) for index in range(len(dataset))]


def check_batches(source, expected, length, batch_size):
    with Loader(source, batch_size, order="random", seed=1, with_indices=True) as loader:
        batches = list(loader)
    assert sorted(index for batch in batches for index in batch[-1].tolist()) == list(range(len(expected)))
    for tokens, positions, offsets, indices in batches:
        rows = [expected[index] for index in indices.tolist()]
        assert (tokens.tolist(), positions.tolist()) == ([row[0] for row in rows], [row[1] for row in rows])
        assert offsets.tolist() == [0] + [n * length + end for n, row in enumerate(rows) for end in row[2][1:]]
        assert positions.dtype == offsets.dtype == torch.int32


@pytest.mark.parametrize("seed", range(24))
def test_rows_are_those_of_the_model(tmp_path, seed):
    rng = np.random.default_rng(seed)
    length = int(rng.choice([1, 2, 5, 8, 33]))
    lengths = rng.choice([0, 0, 1, 2, length - 1, length, length + 1, 2 * length, 4 * length + 3], rng.integers(1, 40))
    documents = make_documents([*lengths.tolist(), 1 + seed % 3, *[0] * (seed % 5)])
    options = {"separator": [None, 0, 7][seed % 3], "whole_documents": seed % 2, "pad_value": [None, -1][seed // 12]}
    path = write_documents(tmp_path / "d.stoker", documents, shard_size=None if seed % 4 else 2000)
    rows = TokenRows(path, "tokens", length, positions=True, offsets=True, **options)
    expected = model_rows(documents, length, **options)
    assert as_lists(Dataset(rows)) == expected
    check_batches(rows, expected, length, int(rng.integers(1, 9)))


def test_each_extra_field_comes_alone_and_the_last_row_may_be_dropped(path):
    expected = model_rows(DOCUMENTS, 50)
    assert expected[-1][0][-1] == 0
    assert as_lists(Dataset(TokenRows(path, "tokens", 50, drop_last=True))) == [row[:1] for row in expected[:-1]]
    assert as_lists(Dataset(TokenRows(path, "tokens", 50, positions=True))) == [row[:2] for row in expected]
    assert as_lists(Dataset(TokenRows(path, "tokens", 50, offsets=True))) == [row[::2] for row in expected]
    total = sum(map(len, DOCUMENTS))
    assert len(Dataset(TokenRows(path, "tokens", total, drop_last=True))) == 1


def test_other_dtypes_and_shapes(tmp_path):
    frames = [np.arange(2 * count, dtype=np.uint8).reshape(count, 2) for count in (3, 0, 2)]
    fields = {"codes": NDArrayField(np.uint8, (None, 2)), "fixed": TorchTensorField(torch.int64, (3,))}
    path = write(tmp_path / "d.stoker", fields, [(frame, [n, n, n]) for n, frame in enumerate(frames)])
    codes = Dataset(TokenRows(path, "codes", 5, separator=255, pad_value=9)).column("codes")
    assert codes.dtype == np.uint8
    assert codes.reshape(2, 10).tolist() == [[0, 1, 2, 3, 4, 5, *[255] * 4], [0, 1, 2, 3, 255, 255, *[9] * 4]]
    fixed = TokenRows(path, "fixed", 4)
    assert isinstance(Dataset(fixed)[0][0], torch.Tensor)
    assert next(iter(Loader(fixed)))[0].tolist() == [[0, 0, 0, 1], [1, 1, 2, 2], [2, 0, 0, 0]]


@MODES
@pytest.mark.parametrize("order", ["random", "quasi_random"])
def test_rows_shard_and_resume_on_other_ranks(path, whole, order):
    rows, expected = (
        TokenRows(path, "tokens", 16, whole_documents=whole),
        model_tokens(DOCUMENTS, 16, whole_documents=whole),
    )
    first = [Loader(rows, 4, order=order, seed=3, rank=rank, world_size=2, pad=False) for rank in range(2)]
    seen = [row for loader in first for (batch,) in itertools.islice(loader, 5) for row in batch.tolist()]
    assert seen[:4] != expected[:4]
    for rank in range(3):
        loader = Loader(pickle.loads(pickle.dumps(rows)), 5, order=order, rank=rank, world_size=3, pad=False)
        loader.load_state_dict(first[0].state_dict())
        seen += [row for (batch,) in loader for row in batch.tolist()]
    assert sorted(seen) == sorted(expected)


def test_a_state_fits_only_the_same_rows(path, tmp_path):
    state = Loader(TokenRows(path, "tokens", 16, separator=1)).state_dict()
    shards = merge_datasets(path, tmp_path / "shards.stoker", shard_size=3000, progress=False)
    Loader(TokenRows(shards, "tokens", 16, separator=1, positions=True)).load_state_dict(state)
    for other in ({"separator": 2}, {}, {"separator": 1, "whole_documents": True}):
        with pytest.raises(UsageError, match="digest"):
            Loader(TokenRows(path, "tokens", 16, **other)).load_state_dict(state)


@MODES
@pytest.mark.parametrize("where", ["mapped", "read", "remote"])
def test_documents_may_be_a_subset_of_a_join_and_rows_a_part_of_one(path, tmp_path, whole, where):
    labels = [[-token for token in document] for document in DOCUMENTS]
    extra = write(tmp_path / "labels.stoker", {"labels": NDArrayField(np.int32, (None,))}, [(own,) for own in labels])
    options = {"os_cache": where != "read", "cache_dir": tmp_path / "cache", "cache_size": "20kB"}
    kept = [*range(100, 10, -3), 5, 5]
    with serving(Web) as server:
        server.objects["documents.stoker"] = path.read_bytes()
        source = f"{server.url}/documents.stoker" if where == "remote" else path
        documents = Dataset(Join(extra, source), **options)[kept]
        rows = Join(*(TokenRows(documents, name, 24, whole_documents=whole) for name in ("tokens", "labels")))
        expected = model_tokens([DOCUMENTS[index] for index in kept], 24, whole_documents=whole)
        assert as_lists(Dataset(rows, **options)) == [(row, [-token for token in row]) for row in expected]
        assert tokens_by_index(rows, order="random", **options) == dict(enumerate(expected))
        assert tokens_by_index(Dataset(rows, **options)[3::2], **options) == dict(enumerate(expected[3::2]))
        plain = tokens_by_index(TokenRows(source, "tokens", 24, whole_documents=whole), order="quasi_random", **options)
        assert plain == dict(enumerate(model_tokens(DOCUMENTS, 24, whole_documents=whole)))


def test_rows_that_do_not_line_up_are_not_joined(path, tmp_path):
    longer = [([*own, 1] if number == 50 else own,) for number, own in enumerate(DOCUMENTS)]
    labels = write(tmp_path / "labels.stoker", {"labels": NDArrayField(np.int32, (None,))}, longer)
    parts = TokenRows(path, "tokens", 50), TokenRows(labels, "labels", 50)
    with pytest.raises(UsageError, match=r"documents.stoker, 'tokens', 50\) and .*labels.stoker.* different places"):
        Dataset(Join(*parts))
    assert len(Dataset(Join(*parts, check_partner=False))) == len(model_tokens(DOCUMENTS, 50))


@MODES
def test_rows_are_not_joined_if_documents_meet_elsewhere_within_a_row(tmp_path, whole):
    fields = {"tokens": NDArrayField(np.int32, (None,)), "labels": NDArrayField(np.int32, (None,))}
    path = write(tmp_path / "d.stoker", fields, [([1, 2, 3, 4], [1, 2, 3]), ([5], [4, 5])])
    with pytest.raises(UsageError, match="different places"):
        Dataset(Join(*(TokenRows(path, name, 8, whole_documents=whole) for name in fields)))


@pytest.mark.parametrize("option", ["separator", "drop_last"])
def test_an_option_that_one_part_of_a_join_lacks_is_named(path, option):
    with pytest.raises(UsageError, match=f"both or neither need .*{option}"):
        Dataset(Join(TokenRows(path, "tokens", 50), TokenRows(path, "tokens", 50, **{option: 1}), replace="tokens"))


@pytest.mark.parametrize("dtype", [np.float16, torch.bfloat16])
def test_a_separator_is_not_rounded(tmp_path, dtype):
    path = write(tmp_path / "d.stoker", {"tokens": TorchTensorField(dtype, (None,))}, [([1],)])
    assert Dataset(TokenRows(path, "tokens", 3, separator=2048, pad_value=0.5))[0][0].tolist() == [1, 2048, 0.5]
    with pytest.raises(UsageError, match="separator=2049 is not a number of that type"):
        Dataset(TokenRows(path, "tokens", 3, separator=2049))


def test_rows_can_be_written_to_a_file(tmp_path):
    path = write_documents(tmp_path / "d.stoker", DOCUMENTS, metadata={"tokeniser": "gpt2"})
    rows = TokenRows(path, "tokens", 20, separator=1, positions=True, offsets=True)
    (written,) = merge_datasets(rows, tmp_path / "rows.stoker", progress=False)
    check_batches(written, model_rows(DOCUMENTS, 20, separator=1), 20, 6)
    assert Dataset(written).metadata == {"tokeniser": "gpt2"}
    for number in range(3):
        assert np.array_equal(Dataset(rows)._storage.records(number), Dataset(written)._storage.records(number))


def test_closing_releases_the_documents(path):
    with Dataset(TokenRows(path, "tokens", 16)) as dataset:
        assert dataset[-1][0].shape == (16,)
    with pytest.raises(UsageError, match="was closed"):
        dataset[0]
    assert dataset._storage.parts[0].is_closed


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((2048, "tokens"), {}, "field must be a name"),
        (("tokens", 0), {}, "length must be from 1 to"),
        (("tokens", 8), {"separator": "<eos>"}, "separator, a token's number, must be a whole number"),
        (("tokens", 8), {"separator": True}, "eos_token_id"),
        (("tokens", 8), {"separator": 65536}, r"d.stoker, field 'tokens' holds uint16, but separator=65536 .* wider"),
        (("tokens", 8), {"separator": -1}, "separator=-1 is not a number of that type"),
        (("tokens", 8), {"pad_value": -100}, "pad_value=-100 .* use positions=True"),
        (("tokens", 8), {"pad_value": 0.5}, "pad_value=0.5 is not"),
        (("tokens", 8), {"drop_last": True}, "has 3 tokens, which make no row of 8. Leave out drop_last"),
        (("tokens", 8), {"drop_last": True, "whole_documents": True}, "drop_last does not apply"),
        (("positions", 8), {"positions": True}, "the tokens have that name"),
        (("empty", 8), {}, "field 'empty' has 0 tokens"),
        (("empty", 8), {"whole_documents": True}, "field 'empty' has 0 tokens"),
        (("ids", 8), {}, "d.stoker: there is no field 'ids'; the fields are 'tokens'"),
        (("text", 8), {}, "field 'text' has the type 'text'.* Tokenise"),
        (("score", 8), {}, "has the type 'float'"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, options, message):
    tokens = NDArrayField(np.uint16, (None,))
    fields = {"tokens": tokens, "empty": tokens, "text": TextField(), "score": FloatField()}
    path = write(tmp_path / "d.stoker", fields, [([1, 2, 3], [], "a", 0.5)])
    with pytest.raises(UsageError, match=message):
        Loader(TokenRows(path, *arguments, **options))


def test_no_documents_are_refused(path):
    with pytest.raises(UsageError, match=r"a subset of .*documents.stoker, field 'tokens' has 0 tokens"):
        Dataset(TokenRows(Dataset(path)[:0], "tokens", 8, separator=1))


@pytest.mark.parametrize("os_cache", [True, False])
def test_rows_are_mixed_and_so_are_documents(path, tmp_path, os_cache):
    others = [[-token for token in document] for document in DOCUMENTS[:40]]
    other = write_documents(tmp_path / "other.stoker", others)
    rows = Mix({TokenRows(path, "tokens", 16): 3, TokenRows(other, "tokens", 16): 1}, num_samples=80)
    found = [row for (batch,) in Loader(rows, 6, order="random", os_cache=os_cache) for row in batch.tolist()]
    for documents, count in ((DOCUMENTS, 60), (others, 20)):
        assert len({*map(tuple, found)} & {*map(tuple, model_tokens(documents, 16))}) == count
    mixture = Mix({path: 1, other: 1})
    drawn = [tokens.tolist() for tokens in Dataset(mixture).column("tokens")]
    expected = dict(enumerate(model_tokens(drawn, 16, separator=1)))
    assert tokens_by_index(TokenRows(mixture, "tokens", 16, separator=1), order="random", os_cache=os_cache) == expected
