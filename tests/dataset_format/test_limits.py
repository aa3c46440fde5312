"""Each limit holds on writing and reading, names itself, and can be raised."""

import json
import struct
import subprocess
import sys
import warnings
import zlib

import pytest
from PIL import Image
from support import encode, picture, write, write_images
from support.forging import assemble, ending, header, take_apart

from stoker import Dataset, Loader, StokerError
from stoker.dataset_format.common import limits
from stoker.dataset_format.common.errors import LimitError
from stoker.fields import ImageField, IntField

PHOTO = picture(100, 120)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def never_drawn():
    pytest.fail("the refusal must come before the first sample")
    yield


SCHEMAS = {
    "STOKER_MAX_FIELDS": (3, {"fields": {name: IntField() for name in "abcd"}}),
    "STOKER_MAX_SCHEMA_BYTES": (1000, {"fields": {"a": IntField()}, "classes": ["cat"] * 200}),
    "STOKER_MAX_SCHEMA_DEPTH": (10, {"fields": {"a": IntField()}, "metadata": {"deep": nested(9)}}),
}


@pytest.mark.parametrize("variable", SCHEMAS)
def test_a_schema_past_a_limit_is_neither_written_nor_read(tmp_path, monkeypatch, variable):
    most, options = SCHEMAS[variable]
    path = write(tmp_path / "a.stoker", samples=[], **options)
    monkeypatch.setenv(variable, str(most))
    with pytest.raises(LimitError, match=f"limit of {most:,}.*{variable}="):
        write(tmp_path / "b.stoker", samples=never_drawn(), **options)
    with pytest.raises(LimitError, match=rf"a\.stoker.*{variable}=") as caught:
        Dataset(path)
    monkeypatch.setenv(variable, str(caught.value).rpartition("=")[2])
    assert len(Dataset(path)) == 0


@pytest.mark.parametrize("image", [PHOTO, encode(PHOTO), encode(PHOTO, "PNG")], ids=["raw", "jpeg", "png"])
def test_an_image_past_the_limit_is_neither_written_nor_read(tmp_path, monkeypatch, image):
    monkeypatch.setenv("STOKER_MAX_IMAGE_PIXELS", "12_000")
    path = write_images(tmp_path / "a.stoker", [image])
    monkeypatch.setenv("STOKER_MAX_IMAGE_PIXELS", "11999")
    with pytest.raises(StokerError, match=r"sample 0, field 'image'.*120x100.*STOKER_MAX_IMAGE_PIXELS=12000"):
        write_images(tmp_path / "b.stoker", [image])
    for reader in (Dataset, Loader):
        with pytest.raises(StokerError, match="STOKER_MAX_IMAGE_PIXELS=12000"):
            list(reader(path))


def test_pillows_guard_is_neither_in_the_way_nor_changed(tmp_path, monkeypatch):
    sources, tiff = [encode(PHOTO), encode(PHOTO, "PNG")], encode(PHOTO, "TIFF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        shapes = [image.shape for image, _ in Dataset(write_images(tmp_path / "a.stoker", sources))]
    assert (shapes, Image.MAX_IMAGE_PIXELS) == ([PHOTO.shape] * 2, 100)
    with pytest.raises(StokerError, match=r"PIL\.Image\.MAX_IMAGE_PIXELS"):
        write(tmp_path / "b.stoker", {"image": ImageField()}, [tiff])


@pytest.mark.parametrize("text", ["0", "-1", "1e9", "many"])
def test_a_wrong_setting_is_named(monkeypatch, text):
    monkeypatch.setenv("STOKER_MAX_FIELDS", text)
    with pytest.raises(StokerError, match=f"STOKER_MAX_FIELDS must be a whole number.*{text}"):
        limits.FIELDS.check(1, "it has")


def test_brackets_within_text_are_not_nesting():
    text = ["\\", '"' + "[" * 2_000_000, '\\"{' * 100]
    limits.check_json_depth(json.dumps([text, nested(63)]).encode(), "it has")
    with pytest.raises(LimitError, match="65 levels"):
        limits.check_json_depth(json.dumps([text, nested(64)]).encode(), "it has")


def test_expansion_is_limited_only_where_it_is_large():
    limits.check_expansion(64 << 20, 1, "a blank bitmap")
    limits.check_expansion(200 << 30, 1 << 30, "a large archive")
    with pytest.raises(LimitError, match=r"a\.zip unpacks to 1,024 times.*STOKER_MAX_ARCHIVE_EXPANSION"):
        limits.check_expansion(1 << 30, 1 << 20, "a.zip")


CAPPED = """
import os, resource, signal, sys
from stoker import Dataset, DatasetWriter, StokerError
from stoker.fields import ImageField

def attempt(path):
    try:
        if path.endswith(".stoker"):
            Dataset(path)
        DatasetWriter("out", {"image": ImageField("raw")}, num_workers=1, progress=False).from_iterable([path])
    except StokerError as error:
        return error

attempt("missing.png")
in_use = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (in_use + (200 << 20),) * 2)
for path in sys.argv[1:]:
    signal.setitimer(signal.ITIMER_PROF, 1.0)  # Kills after a second of processor time.
    print(attempt(path))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
def test_inputs_past_the_default_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    png, jpeg = bytearray(encode(PHOTO, "PNG")), bytearray(encode(PHOTO))
    struct.pack_into(">II", png, 16, 50_000, 50_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 65_000, 65_000)
    description = take_apart(write(tmp_path / "sound", {"n": IntField()}, []).read_bytes())[2]
    fields = [description["fields"][0] | {"name": str(number)} for number in range(20_000)]
    inputs = {
        "wide.png": (png, "IMAGE_PIXELS"),
        "wide.jpg": (jpeg, "IMAGE_PIXELS"),
        "deep.stoker": (assemble(b"", b"", b"[" * 10_000_000), "SCHEMA_DEPTH"),
        "fields.stoker": (assemble(b"", b"", description | {"fields": fields}), "FIELDS"),
        "large.stoker": (header(), "SCHEMA_BYTES"),
    }
    for name, (data, _) in inputs.items():
        (tmp_path / name).write_bytes(data)
    with open(tmp_path / "large.stoker", "r+b") as file:  # A hole, which takes no room on disk.
        file.seek(4 << 30)
        file.write(ending(b"", 64, 64))
    done = subprocess.run([sys.executable, "-c", CAPPED, *inputs], cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / "large.stoker").unlink()
    assert done.returncode == 0, done.stderr
    for line, (name, (_, limit)) in zip(done.stdout.splitlines(), inputs.items(), strict=True):
        assert name in line
        assert f"STOKER_MAX_{limit}=" in line
