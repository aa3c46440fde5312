"""`TokenRows`: its arguments, their checks against the documents, and the description of the rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import whole_number
from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.memory import Array
from ...dataset_format.compose.source import ComposedSource, DatasetSource, ReadOptions, source_repr
from ...dataset_format.compose.storage import composed_digest
from ...dataset_format.description import Description, FieldEntry, Range
from ...dataset_format.read.storage import Storage
from ...dataset_format.shard import PARTNER_KEY
from ...fields.array.elements import as_elements
from ...fields.array.field import NDArrayField, RowOffsetsField, TorchTensorField
from ...fields.registry import load_field
from ...pipeline.interop.dtypes import describe_type, to_tensor
from .gather import COUNT, RowForm
from .lengths import find_row_map
from .row_storage import RowStorage

# Packing takes eight bytes for each token of a row.
_LONGEST_ROW = 1 << 24


class TokenRows(ComposedSource):
    """Documents of any length as rows of one length. `Loader`, `Dataset`, `Join` and `Mix` take it in place of a path.

    The documents lie end to end, and one that does not fit goes on in the next row. The rows are the samples, so they
    shuffle, shard and resume as any others do. Their one field has the name and the dtype of `field`.

    Args:
        source: The documents: a path, a URL, a glob, a list of those, a `Dataset` or a composed source.
        field: The name of an array field, usually of shape (None,).
        length: The tokens in a row.
        separator: A token to put after each document, such as the tokeniser's `eos_token_id`.
        whole_documents: Whether to fit whole documents together and pad the gaps. Only those longer than a row are cut.
        pad_value: The token to pad with. By default the separator, or else 0.
        drop_last: Whether to leave out a last row that is not full, and not pad it.
        positions: Whether to add the field "positions": int32 that count from 0 in each row and document. Padding is 0.
        offsets: Whether to add the field "offsets": int32 that say where each document, and any padding, starts and
            ends. In a batch they count through all its rows, as the `cu_seqlens` of attention kernels do.
    """

    def __init__(
        self,
        source: DatasetSource,
        field: str,
        length: int,
        *,
        separator: int | None = None,
        whole_documents: bool = False,
        pad_value: float | None = None,
        drop_last: bool = False,
        positions: bool = False,
        offsets: bool = False,
    ) -> None:
        super().__init__([source])
        if not isinstance(field, str):
            raise UsageError(f'field must be a name, as in TokenRows(path, "tokens", 2048), not {field!r}')
        self._field, self._length = field, whole_number("length", length, 1, _LONGEST_ROW)
        if isinstance(separator, bool):
            raise UsageError(f"separator must be a token's number, such as tokenizer.eos_token_id, not {separator}")
        self._separator = None if separator is None else whole_number("separator, a token's number,", separator)
        self._whole_documents, self._pad_value, self._drop_last = bool(whole_documents), pad_value, bool(drop_last)
        self._positions, self._offsets = bool(positions), bool(offsets)
        if self._whole_documents and self._drop_last:
            raise UsageError("with whole_documents any row may be padded, so drop_last does not apply. Leave it out")
        if {"positions": positions, "offsets": offsets}.get(field):
            raise UsageError(f"{field}=True adds a field named {field!r}, but the tokens have that name. Leave it out")

    def __repr__(self) -> str:
        names = "separator", "whole_documents", "pad_value", "drop_last", "positions", "offsets"
        options = {name: getattr(self, f"_{name}") for name in names}
        given = "".join(
            f", {name}={value!r}" for name, value in options.items() if value is not None and value is not False
        )
        return f"TokenRows({source_repr(self._parts[0])}, {self._field!r}, {self._length}{given})"

    def _compose(self, parts: list[Storage], options: ReadOptions) -> Storage:
        (documents,) = parts
        number, field = _array_field(documents, self._field)
        place = f"{documents.name}, field {self._field!r}"
        separator = np.zeros(0, np.uint8)
        if self._separator is not None:
            separator = _token(place, field, "separator", self._separator)
        if self._pad_value is not None:
            padding = _token(place, field, "pad_value", self._pad_value)
        else:
            padding = separator if len(separator) else np.zeros(field.element_size // _steps(field), np.uint8)
        form = RowForm(self._length, separator, padding, self._positions, self._offsets)
        row_map = find_row_map(documents, number, field, form, self._whole_documents, options)
        count = row_map.end // self._length if self._drop_last else -(-row_map.end // self._length)
        if not count:
            cure = "Leave out drop_last, or choose a shorter length" if row_map.end else "Give documents with tokens"
            raise UsageError(f"{place} has {row_map.end} tokens, which make no row of {self._length}. {cure}")
        # Positions and offsets are left out of the digest, so that a run may add them when it resumes.
        terms = self._field, self._length, separator, "padding", padding, self._whole_documents, count, row_map.checksum
        description = Description(
            self._entries(field, form, count, len(documents)),
            count,
            metadata={key: value for key, value in documents.description.metadata.items() if key != PARTNER_KEY},
            digest=composed_digest("rows", documents.description.digest, *terms),
        )
        name = f"TokenRows({documents.name}, {self._field!r}, {self._length})"
        return RowStorage(name, description, documents, number, field, form, row_map)

    def _entries(self, field: NDArrayField, form: RowForm, num_rows: int, num_documents: int) -> tuple[FieldEntry, ...]:
        kind = TorchTensorField if isinstance(field, TorchTensorField) else NDArrayField
        fixed = {self._field: kind(field.dtype, (self._length, *field.shape[1:]))}
        if self._positions:
            fixed["positions"] = NDArrayField(COUNT, (self._length,))
        entries = [
            _entry(name, own, Range(size, size), size * num_rows)
            for (name, own), size in zip(fixed.items(), form.fixed_sizes, strict=True)
        ]
        if self._offsets:
            # Only making every row would give the exact range and total, so these are bounds.
            most, total = self._length + 1, min(num_documents + 2 * num_rows, num_rows * (self._length + 1))
            sizes = Range(2 * COUNT.itemsize, most * COUNT.itemsize)
            entry = _entry("offsets", RowOffsetsField(), sizes, total * COUNT.itemsize)
            entries.append(replace(entry, ranges={"length": Range(2, most)}))
        return tuple(entries)


def _array_field(documents: Storage, name: str) -> tuple[int, NDArrayField]:
    if name in documents.left_out:
        raise UsageError(f"{documents.name}: {documents.left_out[name]}. Write the parts with the same field")
    try:
        number = documents.description.field_number(name)
    except UsageError as error:
        raise UsageError(f"{documents.name}: {error}") from None
    kind = documents.description.fields[number].type
    field = load_field(documents, number, None) if kind in ("array", "tensor") else None
    if not isinstance(field, NDArrayField) or not field.shape or not field.element_size:
        found = f"the shape {field.shape}" if isinstance(field, NDArrayField) else f"the type {kind!r}"
        raise UsageError(
            f"{documents.name}, field {name!r} has {found}, but TokenRows needs sequences. Tokenise the documents, and "
            "write them to a field such as NDArrayField(np.uint16, (None,))"
        )
    return number, field


def _steps(field: NDArrayField) -> int:
    """The number of tokens in the field's `element_size`."""
    return field.shape[0] or 1


def _token(place: str, field: NDArrayField, name: str, value: Any) -> Array:
    """The bytes of one token that has this value. A token may be an array, as with several codebooks."""
    try:
        number = value.item() if hasattr(value, "item") else value
        element = as_elements(number, field.dtype).reshape(1)
        held = to_tensor(element, field.dtype) if isinstance(field.dtype, str) else element
        if isinstance(number, int) and not element.dtype.names and held.item() != number:
            raise ValueError("a type of floats has rounded it to another token")
    except (UsageError, ValueError, RuntimeError):
        cure = "To keep padding out of a loss, use positions=True. " if name == "pad_value" else ""
        raise UsageError(
            f"{place} holds {describe_type(field.dtype)}, but {name}={value!r} is not a number of that type. "
            f"{cure}Choose another token, or write the documents with a wider dtype"
        ) from None
    return np.tile(element.view(np.uint8), field.element_size // _steps(field) // element.itemsize)


def _entry(name: str, field: NDArrayField, sizes: Range, total_size: int) -> FieldEntry:
    kind, parameters = field.schema_entry()
    return FieldEntry(name, kind, parameters, field.metadata_type, size_range=sizes, total_size=total_size)
