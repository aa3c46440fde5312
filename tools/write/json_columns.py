"""`--column NAME=columns`: a field for each key of the objects in a JSON field, such as a shard's or a sidecar's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...dataset_format.common.errors import UsageError
from ...dataset_format.common.limits import FIELDS
from ...dataset_format.common.progress import progress_bar
from ...fields.array.bytes_fields import JSONField
from ..sources.base import Source, SourceOptions
from ..sources.names import some
from ..sources.tables import columns
from ..sources.tables.classes import TableLabels
from ..sources.tables.column_types import Column

_KINDS = ("int", "float", "text", "json", "drop")


class JsonColumns:
    """Appends the fields to a source. Types are found as for a manifest, from the values of all samples.

    The flags name a key as NAME.KEY. The JSON field itself stays, so nothing that the types cannot hold is lost.
    """

    def __init__(self, source: Source, name: str, options: SourceOptions) -> None:
        """`name` is as `--column` gives it. `survey` must be called next."""
        fields = [field for field in source.fields if isinstance(source.fields[field], JSONField)]
        named = [field for field in fields if name in (columns.field_name(field), source.columns.get(field))]
        if not named:
            raise UsageError(f"--column splits '{name}' into columns, but the JSON is in {some(fields) or 'no field'}")
        self._source, self._name, self.field = source, name, named[0]
        self.position = list(source.fields).index(self.field)
        self._options = replace(options, column_types=options.key_types, label_column=options.label_key)
        self._columns: dict[str, Column] = {}
        self._label: str | None = None
        self._labels = TableLabels(options.classes)

    def survey(self, values: Iterable[tuple[str, Any]]) -> None:
        """Add the fields, given each sample's key and its value in the JSON field."""
        count = 0
        with progress_bar("scanning", None, self._options.progress) as bar:
            for place, value in values:
                count += 1
                bar.update()
                for key, item in value.items() if isinstance(value, dict) else ():
                    self._observe(key, item, place)
        if not self._columns:
            raise UsageError(f"the values of '{self.field}' are not JSON objects, so they have no keys to be columns")
        self._add_fields(count)

    def values(self, sample: Sequence[Any]) -> list[Any]:
        """A sample's values for the added fields. A `UsageError` marks it as bad."""
        value = sample[self.position] if isinstance(sample[self.position], dict) else {}
        return [self._value(key, column, value.get(key)) for key, column in self._columns.items()]

    def _observe(self, key: str, item: Any, place: str) -> None:
        if key not in self._columns:
            name, wanted = f"{self._name}.{key}", self._options.label_column
            is_usual = key == "label" and "label" not in self._source.fields
            is_label = columns.field_name(name) == columns.field_name(wanted) if wanted else is_usual
            self._label = key if is_label else self._label
            self._columns[key] = Column(name, is_typed=True, is_label=is_label)
            FIELDS.check(len(self._columns), f"the keys in '{self.field}' make")
        self._columns[key].observe(item, place)
        if key == self._label and item is not None:
            self._labels.observe(str(item).strip())

    def _add_fields(self, num_samples: int) -> None:
        source, options, names = self._source, self._options, [column.name for column in self._columns.values()]
        for flag, wanted in [
            *(("--column", name) for name in options.column_types),
            ("--label-column", options.label_column),
        ]:
            if wanted and wanted.lower().startswith(f"{self._name}."):
                columns.named_column(flag, wanted, names, f"'{self.field}'")
        for key, column in list(self._columns.items()):
            forced = columns.forced_type(column.name, options)
            if forced not in (None, *_KINDS):
                raise UsageError(f"a key of JSON can be {', '.join(_KINDS)}, but '{column.name}' is to be {forced}")
            if forced == "drop":
                del self._columns[key]
                continue
            column.settle(num_samples, forced, ".", source.warnings)
            column.kind = "text" if column.kind == "mask" else column.kind
            field = (column.shape.field() if column.kind == "array" else None) or columns.make_field(
                column.kind, options
            )
            name = columns.free_name(columns.field_name(key) or "_", source.fields)
            if key == self._label and column.kind in ("int", "text"):
                if "label" in source.fields:
                    raise UsageError(f"'{column.name}' cannot be the label, since the source has labels already")
                name, field = "label", columns.make_field("int", options)
                source.classes = self._labels.settle(column.kind == "text", source.warnings)
            source.fields[name], source.columns[name] = field, column.name

    def _value(self, key: str, column: Column, item: Any) -> Any:
        if key != self._label or column.kind not in ("int", "text"):
            return column.convert(item)
        is_name = self._labels.are_names and item is not None
        return self._labels.label_of(str(item).strip() if is_name else column.convert(item))
