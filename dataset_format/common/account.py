"""The account of a conversion: whatever was in the input and is not stored as it came, and how to keep it.

Sources add to an `Account` directly. Code that encodes a sample calls `report`, and the writer's `Recorder` adds the
field and the sample. `DatasetWriter` turns the account into warnings, and `write_dataset` prints it.
"""

from __future__ import annotations

import contextlib
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Self

#: Images that Pillow decodes take several times as long as the others, so even this share of them slows an epoch.
SLOW_SHARE = 0.05


class ConversionWarning(UserWarning):
    """A write succeeded, but did not keep everything in its input, or will be slow to load."""


class Remark(NamedTuple):
    """One kind of thing that a conversion ignored, changed or made slow to load, with advice on avoiding it."""

    #: "ignored" is input that is hardly ever data. "warning" is data that is lost or changed. "slow" loses nothing.
    level: Literal["ignored", "warning", "slow"]
    #: A plural noun phrase, which is followed by a count: "system files".
    what: str
    #: The advice for a user of `write_dataset`. In it, "<field>" stands for the field's name.
    flag_cure: str = ""
    #: The same advice for a user of `DatasetWriter`.
    python_cure: str = ""


class Entry(NamedTuple):
    remark: Remark
    field: str | None
    total: int
    #: The first file or sample that the remark applied to.
    example: str | None
    #: The lowest and the highest of the values concerned, if the remark is about values.
    span: tuple[float, float] | None

    def title(self) -> str:
        """What happened and how often, such as "system files: 3, such as cat/Thumbs.db"."""
        field = "" if self.field is None else f"in '{self.field}', "
        example = "" if self.example is None else f", such as {self.example}" if self.total > 1 else f", {self.example}"
        return f"{field}{self.remark.what}: {self.total:,}{example}"

    def text(self, cure: str) -> str:
        span = "" if self.span is None else "The values range from {:g} to {:g}".format(*self.span)
        return ". ".join(
            filter(None, [self.title(), span, cure.replace("<field>", shlex.quote(self.field or "image"))])
        )


class Account:
    """Counts remarks by field. Its size depends on the kinds of remarks, and not on the number of samples."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str | None, Remark], Entry] = {}
        #: The number of samples written, which the writer keeps up to date.
        self.num_samples = 0

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def add(self, remark: Remark, example: str | None = None, total: int = 1, field: str | None = None) -> None:
        if total:
            self.add_entry(Entry(remark, field, total, example, None))

    def add_entry(self, entry: Entry) -> None:
        if known := self._entries.get((entry.field, entry.remark)):
            bounds = [*(known.span or ()), *(entry.span or ())]
            entry = known._replace(total=known.total + entry.total, span=(min(bounds), max(bounds)) if bounds else None)
        self._entries[entry.field, entry.remark] = entry

    def merge(self, other: Account) -> None:
        for entry in other:
            self.add_entry(entry)

    def warn(self, name: str, stacklevel: int) -> None:
        """Give a `ConversionWarning` for each loss, and for the slow images if there are enough of them to matter."""
        is_slow = sum(entry.total for entry in self if entry.remark.level == "slow") >= SLOW_SHARE * self.num_samples
        for entry in self:
            if entry.remark.level != "slow" or is_slow:
                warnings.warn(f"{name}: {entry.text(entry.remark.python_cure)}", ConversionWarning, stacklevel + 1)


class Recorder:
    """Receives the calls to `report` inside its `with` block, and enters them in `account` sample by sample.

    `progress[1]` is the number of the field that is being encoded, or -1 while the sample is being read.
    """

    def __init__(self, field_names: Sequence[str], progress: Any) -> None:
        self.account = Account()
        self.facts: dict[str, Any] = {}
        self._field_names, self._progress = field_names, progress
        self._pending: list[Entry] = []

    def __enter__(self) -> Self:
        self._token = _recorder.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _recorder.reset(self._token)

    def add(self, remark: Remark, span: tuple[float, float] | None) -> None:
        field = None if self._progress[1] < 0 else self._field_names[self._progress[1]]
        self._pending.append(Entry(remark, field, 1, None, span))

    def end_sample(self, number: int, key: str | None, is_stored: bool) -> None:
        """Remarks on a sample that was left out are dropped, since the sample is reported as a whole."""
        for entry in self._pending if is_stored else ():
            self.account.add_entry(entry._replace(example=f"sample {number}" if key is None else str(key)))
        self._pending.clear()
        self.facts.clear()


_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def report(remark: Remark, span: tuple[float, float] | None = None) -> None:
    """Note something about the sample that is being written. Outside a write, this does nothing."""
    if recorder := _recorder.get():
        recorder.add(remark, span)


@contextlib.contextmanager
def borrowing_remarks() -> Iterator[None]:
    """For a field that uses the encoder of another, whose cures do not apply to it. Each remark counts once."""
    pending = recorder._pending if (recorder := _recorder.get()) else []
    start = len(pending)
    yield
    bare = {Remark(*entry.remark[:2]): entry for entry in pending[start:]}
    pending[start:] = [entry._replace(remark=remark) for remark, entry in bare.items()]


def sample_facts() -> dict[str, Any]:
    """A dict that lasts for the sample that is being written, through which its fields can compare notes."""
    recorder = _recorder.get()
    return recorder.facts if recorder else {}
