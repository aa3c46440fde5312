"""Documents of tokens, and plain Python models of the rows that they make."""

import itertools

import numpy as np

from stoker import Loader
from stoker.fields import IntField, NDArrayField

from . import write


def make_documents(lengths):
    """No two tokens are equal, and none is below 10, so that each shows where it came from."""
    ends = np.cumsum([10, *lengths]).tolist()
    return [list(range(start, stop)) for start, stop in itertools.pairwise(ends)]


def write_documents(path, documents, dtype=np.int32, **options):
    fields = {"number": IntField(), "tokens": NDArrayField(dtype, (None,))}
    return write(path, fields, list(enumerate(documents)), **options)


def cut_pieces(documents, length, separator=None):
    """For each row, the pieces of documents that it holds when they lie end to end."""
    rows, room = [], 0
    for document in documents:
        tokens = document + [separator] * (separator is not None)
        while tokens:
            if not room:
                rows.append([])
                room = length
            rows[-1].append(tokens[:room])
            tokens, room = tokens[room:], room - len(rows[-1][-1])
    return rows


def packed_pieces(documents, length, separator=None):
    """The same by first-fit decreasing, for as few documents as make one window."""
    whole = [document + [separator] * (separator is not None) for document in documents]
    pieces = [tokens[start : start + length] for tokens in whole for start in range(0, len(tokens), length)]
    rows = []
    for piece in sorted(pieces, key=len, reverse=True):
        row = next((row for row in rows if sum(map(len, row)) + len(piece) <= length), None)
        rows.append([piece]) if row is None else row.append(piece)
    return rows


def model_rows(documents, length, separator=None, whole_documents=False, pad_value=None):
    """The tokens, positions and offsets of each row."""
    rows = []
    for pieces in (packed_pieces if whole_documents else cut_pieces)(documents, length, separator):
        gap = length - sum(map(len, pieces))
        padding = [(separator or 0) if pad_value is None else pad_value] * gap
        tokens = [token for piece in pieces for token in piece] + padding
        positions = [step for piece in pieces for step in range(len(piece))] + [0] * gap
        rows.append((tokens, positions, np.cumsum([0, *map(len, pieces), *[gap] * (gap > 0)]).tolist()))
    return rows


def model_tokens(documents, length, **options):
    return [tokens for tokens, _, _ in model_rows(documents, length, **options)]


def tokens_by_index(source, batch_size=7, **options):
    """One epoch, as the tokens of each row by its index."""
    with Loader(source, batch_size, **{"seed": 0, "with_indices": True, "as_dict": True, **options}) as loader:
        pairs = (zip(batch["indices"].tolist(), batch["tokens"].tolist(), strict=True) for batch in loader)
        return {index: tokens for batch in pairs for index, tokens in batch}
