"""The tiled codecs in `write_dataset` and `dump_dataset`, and repacking a file with them."""

import io

import numpy as np
import pytest
from PIL import Image
from support import encode, picture, write
from support import sources as source_support
from support.sources import make_tar, put

from stoker import Dataset
from stoker.fields import BoxField, BytesField, Field, ImageField, IntField, MaskField, NDArrayField, TextField
from stoker.tools.dump_dataset import main as dump_dataset

convert = source_support.convert

PHOTO = picture(100, 120)


def turned(pixels, orientation, file_format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(pixels, file_format, exif=exif)


FILES = {
    "a/baseline.jpg": encode(PHOTO),
    "a/progressive.jpg": encode(PHOTO, progressive=True),
    "a/turned.jpg": turned(PHOTO, 6),
    "b/photo.png": encode(PHOTO, "PNG"),
    "b/tiny.png": encode(PHOTO[:9, :7], "PNG"),
    "b/turned.png": turned(PHOTO, 8, "PNG"),
}


@pytest.fixture
def folder(tmp_path):
    return put(tmp_path / "in", FILES)


def assert_same_images(first, second):
    for key, one, other in zip(first.keys, first.column(0), second.column(0), strict=True):
        assert one.shape == other.shape
        assert np.abs(one.astype(int) - other).mean() <= (0.75 if key.endswith(".jpg") else 0), key


def test_every_kind_of_source_gives_tiles_of_the_same_images(convert, folder, tmp_path):
    plain, tiled = convert(folder), convert(folder, "--codec", "tiled")
    assert_same_images(plain, tiled)
    assert "--codec tiled" in plain.out and "older Stoker" in plain.out
    assert "tiles" in tiled.out and "Pillow" not in tiled.out and "--codec" not in tiled.out
    put(folder, {"list.csv": "".join(f"{name},{name[0]}\n" for name in FILES).encode()})
    for source in (make_tar(tmp_path / "a.tgz", FILES, "gz"), folder / "list.csv"):
        assert convert(source, "--codec", "tiled", "--workers", 2).path.read_bytes() == tiled.path.read_bytes()
    assert convert(folder, "--codec", "tiled-jpeg", "--quality", 50).path.stat().st_size < tiled.path.stat().st_size
    assert convert(folder, "--codec", "tiled-jpeg", "--mode", "RGBA").failed(2, "alpha", "--mode RGBA")


@pytest.mark.parametrize("flags", [[], ["--no-orientation"], ["--mode", "L"], ["--shard-size", "20kB"]], ids=str)
def test_repacking_gives_the_file_that_converting_the_sources_gives(convert, folder, flags):
    old = convert(folder, *flags)
    direct = convert(folder, "--codec", "tiled", *(flags if "--shard-size" not in flags else []))
    assert convert(old.path, "--codec", "tiled", "--workers", 2).path.read_bytes() == direct.path.read_bytes()
    assert convert(direct.path, "--codec", "tiled").path.read_bytes() == direct.path.read_bytes()


def test_a_file_is_repacked_in_place_and_shuffled_as_a_merge_is(convert, folder):
    old = convert(folder)
    keys, expected = convert(old.path, "--shuffle").keys, convert(old.path, "--codec", "tiled", "--shuffle").path
    assert convert(old.path, "--codec", "tiled", output=old.path).code == 2
    assert convert(old.path, "--codec", "tiled", "--shuffle", "--overwrite", output=old.path).keys == keys
    assert old.path.read_bytes() == expected.read_bytes()


class ChainField(Field):
    """Its record points at a value that points at the data."""

    metadata_type = np.dtype([("flag", "u1"), ("ptr", "<u8")])

    @staticmethod
    def from_binary(binary):
        return ChainField()

    def to_binary(self):
        return b"settings"

    def get_decoder_class(self):
        raise NotImplementedError

    def encode(self, destination, value, malloc):
        (outer, link), (inner, data) = malloc(8), malloc(len(value))
        link.view("<u8")[0], data[:], destination[0] = inner, list(value), (1, outer)

    def decode(self, record, read):
        return read(read(record["ptr"]).view("<u8")[0]).tobytes()


def test_repacking_copies_all_other_fields_unchanged(convert, tmp_path):
    def fields(codec):
        others = {
            "n": IntField(),
            "chain": ChainField(),
            "mask": MaskField(),
            "boxes": BoxField(),
            "none": BytesField(),
        }
        return {
            "text": TextField(),
            "image": ImageField(codec),
            **others,
            "second": ImageField(codec, "L"),
            "array": NDArrayField("f4", (None,)),
        }

    mask, boxes = PHOTO[..., 0] // 64, [[1.0, 2, 3, 4]]
    samples = [
        (f"é{n}", data, n, b"abc" * n, mask, boxes, b"", PHOTO, [0.5] * n) for n, data in enumerate(FILES.values())
    ]
    options = {"classes": ["x", "y"], "metadata": {"version": [1]}}
    old, direct = (
        write(tmp_path / f"{codec}.stoker", fields(codec), samples, **options) for codec in ("auto", "tiled")
    )
    new = convert(old, "--codec", "tiled", "--workers", 2).path
    assert new.read_bytes() == direct.read_bytes()
    assert Dataset(new, custom_fields={"chain": ChainField})[2][3] == b"abcabc"


def test_what_repacking_cannot_do_is_refused(convert, folder, tmp_path, numbers):
    old = convert(folder, "--shard-size", "20kB", output=tmp_path / "set.stoker").path
    assert convert(old, "--codec", "tiled", "--max-resolution", 9).failed(2, "--max-resolution")
    assert convert(old, "--codec", "tiled", "--shard-size", "20kB", "--overwrite", output=old).failed(2, "another name")
    assert convert(numbers, "--codec", "tiled").failed(2, "no image field")


def test_damage_stops_repacking_unless_it_is_skipped(convert, folder):
    path = convert(folder).path
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)
    assert convert(path, "--codec", "tiled").failed(1, "sample 0", "checksum", "--skip-bad")
    assert convert(path, "--codec", "tiled", "--skip-bad").keys == list(FILES)[1:]


def test_repacking_names_what_only_the_old_file_holds(convert, tmp_path):
    old = convert(put(tmp_path / "in", {"a.png": encode(picture(100, 100, channels=4), "PNG")}))
    warning = convert(old.path, "--codec", "tiled", "--quiet").err
    assert "transparent" in warning and "--background" not in warning


def test_tiles_are_shown_verified_previewed_and_exported(convert, folder, tmp_path, capsys):
    tiled = convert(folder, "--codec", "tiled")
    for flags in ([], ["--sample", "2"], ["--sample", "3"]):
        assert dump_dataset([tiled.path, *flags]) == 0 and "tiles" in capsys.readouterr().out
    flags = ["--verify", "--stats", "--preview", tmp_path / "sheet.png", "--export", tmp_path / "back"]
    assert dump_dataset([tiled.path, *flags]) == 0 and (tmp_path / "sheet.png").exists()
    for name in ("a/baseline.jpg", "a/progressive.jpg", "a/turned.jpg", "b/photo.png"):
        assert np.array_equal(Image.open(tmp_path / "back" / name), Image.open(io.BytesIO(FILES[name])))
    assert convert(tmp_path / "back", "--codec", "tiled").path.read_bytes() == tiled.path.read_bytes()
