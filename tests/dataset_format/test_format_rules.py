"""The exact bytes of a file, and a refusal for each rule that a file with sound checksums can break."""

import copy
import struct
import sys

import pytest
from support.forging import TAG, assemble, ending, header, row, value

from stoker import CorruptDatasetError, Dataset, DatasetWriter, Loader, StokerError
from stoker.fields import BytesField, IntField

VALUES = [value(b"hello"), value(b"k", 0xFFFFFFFF)]
SAMPLE, RECORDS = b"".join(VALUES), struct.pack("<QQq", TAG, 5, -2)
ROW = row(VALUES, RECORDS)
DESCRIPTION = {
    "fields": [
        {
            "name": "blob",
            "type": "bytes",
            "parameters": {},
            "record": {"size": 16, "members": [["ptr", 0, "<u8"], ["size", 8, "<u8"]]},
            "ranges": {"ptr": [TAG, TAG], "size": [5, 5]},
            "size_range": [5, 5],
            "total_size": 5,
        },
        {
            "name": "n",
            "type": "int",
            "parameters": {},
            "record": "<i8",
            "ranges": {"": [-2, -2]},
            "size_range": [0, 0],
            "total_size": 0,
        },
    ],
    "num_samples": 1,
    "classes": ["a"],
    "metadata": {"b": 1},
    "has_keys": True,
    "digest": "31e4c070a7b532538acc366faa86a781366ce68b5a1ebb3d4199a24393e3a1f1",
}
SOUND = assemble(SAMPLE, ROW, DESCRIPTION)
TEXT = SOUND[64 + len(SAMPLE + ROW) : -32]


def described(**changes):
    return assemble(SAMPLE, ROW, DESCRIPTION | changes)


def with_field(**changes):
    fields = copy.deepcopy(DESCRIPTION["fields"])
    fields[1].update(changes)
    return described(fields=fields)


def with_row(records=RECORDS, **changes):
    return assemble(SAMPLE, row(VALUES, records, **changes), DESCRIPTION)


def with_values(*values):
    return assemble(b"".join(values), row(values, RECORDS), DESCRIPTION)


def with_offsets(index_offset, description_offset):
    return SOUND[:-32] + ending(TEXT, index_offset, description_offset)


BROKEN = {
    "magic": (b"PK" + SOUND[2:], "not a Stoker file"),
    "bytes after the end": (SOUND + b"\n", "end marker"),
    "index within the header": (with_offsets(48, 176), "trailer"),
    "index not aligned": (with_offsets(120, 176), "trailer"),
    "index after the description": (with_offsets(192, 176), "trailer"),
    "description past the end": (with_offsets(128, 2**63), "trailer"),
    "description not JSON": (assemble(SAMPLE, ROW, b"{"), "description is invalid"),
    "description not UTF-8": (assemble(SAMPLE, ROW, TEXT.decode().encode("utf-16")), "description is invalid"),
    "description not an object": (assemble(SAMPLE, ROW, []), "description is invalid"),
    "a member missing": (assemble(SAMPLE, ROW, {"fields": DESCRIPTION["fields"]}), "description is invalid"),
    "no fields": (described(fields=[]), "at least one field"),
    "equal names": (with_field(name="blob"), "distinct names"),
    "count not an integer": (described(num_samples=1.0), "expected int"),
    "count too high": (described(num_samples=2), "cannot hold 2 samples"),
    "count negative": (described(num_samples=-1), "cannot hold -1 samples"),
    "class not text": (described(classes=[1]), "expected str"),
    "range reversed": (with_field(ranges={"": [1, 0]}), "reversed"),
    "record of objects": (with_field(record="|O8"), "little-endian number"),
    "record big-endian": (with_field(record=">i8"), "little-endian number"),
    "member outside its record": (with_field(record={"size": 8, "members": [["a", 4, "<i8"]]}), "invalid"),
    "record of another type": (with_field(record="<f8"), "does not fit its type"),
    "unknown parameter": (with_field(parameters={"bits": 3}), "does not fit its type"),
    "row in another place": (with_row(position=1), "row fails its checksum"),
    "sample within the header": (with_row(offset=48), "outside the samples"),
    "sample within the index": (with_row(size=80), "outside the samples"),
    "sample's end overflows": (with_row(size=2**64 - 16), "outside the samples"),
    "sample not aligned": (with_row(offset=72, size=32), "outside the samples"),
    "value longer than its sample": (with_values(value(b"hello", size=100)), "size is damaged"),
    "value's end overflows": (with_values(value(b"hello", size=2**64 - 16)), "size is damaged"),
    "another sample's values": (assemble(value(b"other") + VALUES[1], ROW, DESCRIPTION), "index describes"),
    "pointer without its tag": (with_row(struct.pack("<QQq", 0, 5, -2)), "point"),
    "pointer past its sample": (with_row(struct.pack("<QQq", TAG + 64, 5, -2)), "point"),
    "pointer not aligned": (with_row(struct.pack("<QQq", TAG + 4, 5, -2)), "point"),
    "size not the value's": (with_row(struct.pack("<QQq", TAG, 4, -2)), "size"),
}


def test_the_writer_gives_exactly_these_bytes(tmp_path):
    fields, options = {"blob": BytesField(), "n": IntField()}, {"classes": ["a"], "metadata": {"b": 1}}
    DatasetWriter(tmp_path / "a", fields, progress=False, **options).from_iterable([(b"hello", -2)], keys=["k"])
    assert (tmp_path / "a").read_bytes() == SOUND


@pytest.mark.parametrize("reader", [Dataset, Loader])
@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_refused(tmp_path, rule, reader):
    data, words = BROKEN[rule]
    (tmp_path / "a.stoker").write_bytes(data)
    with pytest.raises(CorruptDatasetError, match=rf"a\.stoker[,:].*{words}"):
        list(reader(tmp_path / "a.stoker"))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (assemble(SAMPLE, ROW, DESCRIPTION, header(version=2)), "format version 2"),
        (assemble(SAMPLE, ROW, DESCRIPTION, header(features=4)), "feature flags 0x4"),
        (with_field(type="hologram"), "'hologram'"),
    ],
    ids=["version", "feature", "type"],
)
def test_a_newer_file_is_refused_by_name(tmp_path, data, words):
    (tmp_path / "a.stoker").write_bytes(data)
    with pytest.raises(StokerError, match=f"{words}.*Upgrade Stoker"):
        Dataset(tmp_path / "a.stoker")


def test_unknown_members_of_the_description_are_ignored(tmp_path):
    (tmp_path / "a.stoker").write_bytes(described(added_later=[1]))
    assert Dataset(tmp_path / "a.stoker")[0][1] == -2


def test_a_class_that_a_file_names_is_never_imported(tmp_path):
    (tmp_path / "a.stoker").write_bytes(with_field(type="custom", parameters={"class": "this.s", "binary": ""}))
    with pytest.raises(StokerError, match="custom_fields"):
        Dataset(tmp_path / "a.stoker")
    assert "this" not in sys.modules
