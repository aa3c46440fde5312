"""Zip and tar archives, and WebDataset shards."""

import bz2
import gzip
import io
import json
import os
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from support import encode
from support import sources as source_support
from support.sources import make_tar, make_zip, pixels, png, put

from stoker import Dataset, DatasetWriter, StokerError
from stoker.fields import ImageField, IntField

convert = source_support.convert

NAMES = [
    "dog/2.png",
    "cat/é 1.PNG",
    "dog/in/1.png",
    "dog/10.png",
    "cat/0.png",
    "cat/plain",
    "cat/" + "n" * 150 + ".png",
]
FILES = {name: png(number) for number, name in enumerate(NAMES)}
FILES |= {"bee/": b"", "cat/._0.png": b"junk", "notes.txt": b"hello", "cat/.cache/1.png": png(0)}
PACKERS = {
    "zip": make_zip,
    "zip-stored": lambda path, files: make_zip(path, files, zipfile.ZIP_STORED),
    "zip-bzip2": lambda path, files: make_zip(path, files, zipfile.ZIP_BZIP2),
    "zip-lzma": lambda path, files: make_zip(path, files, zipfile.ZIP_LZMA),
    "tar": make_tar,
    **{kind: lambda path, files, kind=kind: make_tar(path, files, kind) for kind in ("gz", "bz2", "xz")},
}


@pytest.mark.parametrize("kind", PACKERS)
@pytest.mark.parametrize(("prefix", "flags"), [("", []), ("./data/pets/", ["--shuffle", "--workers", 2])])
def test_an_archive_gives_the_same_file_as_its_folder(convert, tmp_path, kind, prefix, flags):
    files = {prefix + name: data for name, data in FILES.items()} | {"__MACOSX/cat/._0.png": b"junk"}
    result = convert(PACKERS[kind](tmp_path / "unnamed", files), *flags)
    assert result.dataset.classes == ["bee", "cat", "dog"]
    assert result.path.read_bytes() == convert(put(tmp_path / "in", FILES), *flags).path.read_bytes()


def test_zip64_records_are_read(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    archive = make_zip(tmp_path / "a.zip", FILES)
    assert b"PK\6\6" in archive.read_bytes()
    assert convert(archive).path.read_bytes() == convert(put(tmp_path / "in", FILES)).path.read_bytes()


@pytest.mark.parametrize("kind", ["zip", "gz"])
def test_root_takes_one_split_as_the_warning_says(convert, tmp_path, kind):
    names = ["set/train/cat/1.png", "set/train/dog/1.png", "set/val/dog/2.png"]
    archive = PACKERS[kind](tmp_path / "a", dict.fromkeys(names, png(0)))
    assert "--root set/val val.stoker --classes-from train.stoker" in convert(archive).err
    train = convert(archive, "--root", "set/train/")
    assert train.keys == ["cat/1.png", "dog/1.png"]
    assert convert(archive, "--root", "set/val", "--classes-from", train.path).column(1) == [1]
    val = convert(archive, "--root", "set/val")
    assert val.keys == ["dog/2.png"] and val.dataset.classes == ["dog"]
    assert convert(archive, "--root", "set/test").failed(2, "'set/train'")


def test_one_archive_a_class_keeps_the_labels(convert, tmp_path):
    archives = [make_tar(tmp_path / f"{name}.tar", {f"{name}/1.png": png(0)}) for name in ("dog", "cat")]
    assert convert(*archives).column(1) == [1, 0]


def test_members_names_stay_inside_and_the_last_copy_counts(convert, tmp_path):
    members = [("../../a/1.png", png(0)), ("/b/1.png", png(1)), ("c\\1.png", png(9)), ("c/1.png", png(2))]
    result = convert(make_tar(tmp_path / "a.tar", members))
    assert result.keys == ["a/1.png", "b/1.png", "c/1.png"] and "older copies" in result.out
    assert np.array_equal(result.column(0), [pixels(number) for number in range(3)])


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_links_lead_only_to_other_members(convert, tmp_path):
    folder = put(tmp_path / "in", {"a/1.png": png(0), "b/": b""})
    os.link(folder / "a/1.png", folder / "b/hard.png")
    (folder / "b/soft.png").symlink_to("../a/1.png")
    (folder / "b/out.png").symlink_to(folder / "a/1.png")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(folder, "in")
    assert convert(tmp_path / "a.tgz").failed(1, "b/out.png", "link")
    result = convert(tmp_path / "a.tgz", "--skip-bad")
    assert result.keys == ["a/1.png", "b/hard.png", "b/soft.png"] and np.array_equal(result.column(0)[2], pixels(0))


@pytest.mark.parametrize(("kind", "keep"), [("zip", -30), ("gz", -4), ("xz", 900), ("tar", 600), ("tar", 2048)])
def test_a_cut_archive_is_refused_even_with_skip_bad(convert, tmp_path, kind, keep):
    archive = PACKERS[kind](tmp_path / "cut", {f"a/{number}.png": png(number) for number in range(8)})
    archive.write_bytes(archive.read_bytes()[:keep])
    assert convert(archive, "--skip-bad").failed(1, "cut", "again")


@pytest.mark.parametrize("filler", [b"\0", b"x"])
def test_a_damaged_tar_header_is_not_taken_for_the_end(convert, tmp_path, filler):
    archive = make_tar(tmp_path / "a.tar", {f"a/{number}.png": png(number) for number in range(8)})
    data = archive.read_bytes()
    archive.write_bytes(data[:2048] + filler * 512 + data[2560:])
    assert convert(archive).failed(1, "damaged")


def test_a_damaged_zip_member_is_one_bad_sample(convert, tmp_path):
    archive = make_zip(tmp_path / "a.zip", {"a.png": png(0), "b.png": png(1)}, zipfile.ZIP_STORED)
    archive.write_bytes(archive.read_bytes().replace(png(1), png(2)))
    assert convert(archive).failed(1, "b.png", "damaged")
    assert convert(archive, "--skip-bad").keys == ["a.png"]


def test_any_changed_byte_of_a_zip_directory_gives_an_exit_code(convert, tmp_path):
    data = make_zip(tmp_path / "a.zip", {"a.png": png(0)}).read_bytes()
    for at in range(data.index(b"PK\1\2"), len(data)):
        (tmp_path / "b.zip").write_bytes(data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :])
        result = convert(tmp_path / "b.zip", "--quiet")
        assert result.code == 1 or np.array_equal(result.column(0), [pixels(0)])


def declare_size(archive, size):
    data = bytearray(archive.read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, size)
    archive.write_bytes(data)
    return archive


def test_expansion_past_the_limit_is_refused_from_the_declared_sizes(convert, tmp_path):
    """Neither archive holds the bytes that it declares, so nothing can have been unpacked."""
    member = tarfile.TarInfo("a/1.png")
    member.size = 1 << 32
    put(tmp_path, {"a.tar.bz2": bz2.compress(member.tobuf() + bytes(4096))})
    for archive in (declare_size(make_zip(tmp_path / "a.zip", {"a/1.png": png(0)}), 1 << 31), tmp_path / "a.tar.bz2"):
        assert convert(archive, "--skip-bad").failed(1, "limit of 200", "ARCHIVE_EXPANSION")


def test_expansion_is_also_measured_as_a_stream_unpacks(convert, tmp_path):
    """Against the whole file's size, which the noise at its end makes up, the ratio would pass."""
    member = tarfile.TarInfo("blank.txt")
    member.size = 1 << 20
    noise = make_tar(tmp_path / "end", {"1.png": png(0, 600, 600)}, "gz").read_bytes()
    put(tmp_path, {"a.tgz": gzip.compress(member.tobuf() + bytes(member.size)) * 70 + noise})
    assert convert(tmp_path / "a.tgz").failed(1, "limit of 200")


def test_the_limit_on_expansion_can_be_raised(convert, tmp_path):
    archive = make_zip(tmp_path / "a.zip", {"1.png": png(0), "blank.txt": bytes(65 << 20)})
    assert convert(archive).failed(1, "blank.txt", "limit")
    assert convert(archive, "--max-archive-expansion", 2000).keys == ["1.png"]


def test_false_sizes_do_not_get_round_the_limit(convert, tmp_path):
    assert convert(declare_size(make_zip(tmp_path / "a.zip", {"1.png": bytes(1 << 20)}), 10)).failed(1, "damaged")
    member = tarfile.TarInfo("name")
    member.type, member.size = tarfile.GNUTYPE_LONGNAME, 1 << 32
    put(tmp_path, {"a.tgz": gzip.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(4096))})
    assert convert(tmp_path / "a.tgz").failed(1, "header claims")


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def shard(numbers):
    for n in numbers:
        yield f"s/{n}.json", json.dumps({"id": n}).encode()
        yield f"s/{n}.{'png' if n % 2 else 'JPG'}", png(n)
        yield f"s/{n}.cls", b"%d\n" % (n % 3)
        yield f"s/{n}.txt", f"é{n}".encode()
        yield f"s/{n}.seg.png", encode(pixels(n)[..., :1], "PNG")
        yield f"s/{n}.boxes.npy", npy(np.full((n, 4), n, np.float32))
        yield f"s/{n}.pyd", b"never unpickled"


def test_webdataset_shards_round_trip(convert, tmp_path):
    make_tar(tmp_path / "s-08.tar", shard([3, 0, 1]))
    make_tar(tmp_path / "s-09.tar", shard([4, 2]), "gz")
    result = convert(tmp_path / "s-{08..09}.tar", "--workers", 2)
    assert result.keys == ["s/3.png", "s/0.JPG", "s/1.png", "s/4.JPG", "s/2.JPG"]
    assert "image (image), label (int), boxes (array), json (json), pyd (bytes), seg (mask), text (text)" in result.out
    for n, (image, label, boxes, record, blob, mask, text) in zip([3, 0, 1, 4, 2], result.dataset, strict=True):
        assert np.array_equal(image, pixels(n)) and np.array_equal(mask, pixels(n)[..., 0])
        assert (label, record, bytes(blob), text) == (n % 3, {"id": n}, b"never unpickled", f"é{n}")
        assert np.array_equal(boxes, np.full((n, 4), n))
    shuffled = convert(tmp_path / "s-*.tar", "--shuffle", "--column", "pyd=drop")
    assert sorted(shuffled.keys) == sorted(result.keys) and shuffled.keys != result.keys and "pyd (" not in shuffled.out


def test_an_incomplete_sample_is_bad_and_a_cut_shard_is_fatal(convert, tmp_path):
    members = [member for member in shard(range(5)) if member[0] != "s/1.cls"]
    path = make_tar(tmp_path / "a.tar", [(name, b"cat" if name == "s/3.cls" else data) for name, data in members])
    assert convert(path).failed(1, "s/1", "'label'")
    result = convert(path, "--skip-bad")
    assert result.column(1) == [0, 2, 1] and "s/3: its .cls member" in result.err
    whole = make_tar(
        tmp_path / "b.tar", [(f"{n}.{e}", d) for n in range(200) for e, d in (("png", png(0)), ("cls", b"1"))]
    )
    whole.write_bytes(whole.read_bytes()[: 350 * 1024])
    assert convert(whole, "--skip-bad").failed(1, "b.tar is cut short")


def test_folders_are_not_mistaken_for_shards(convert, tmp_path):
    dotted = {f"{name}/{name}.{n}.png": png(n) for name in ("cat", "dog") for n in range(3)}
    assert convert(make_tar(tmp_path / "a.tar", dotted)).dataset.classes == ["cat", "dog"]
    noted = {"cat/": b"", "cat/1.png": png(0), "cat/1.txt": b"a", "dog/": b"", "dog/1.png": png(0), "dog/1.txt": b"b"}
    result = convert(make_tar(tmp_path / "b.tar", noted))
    assert result.column(1) == [0, 1] and "--webdataset" in result.err
    assert convert(tmp_path / "b.tar", "--webdataset").column(1) == ["a", "b"]
    assert convert(tmp_path / "b.tar", "--webdataset", "--root", "cat").failed(2, "--root")
    assert convert(tmp_path / "b.tar", "--column", "text=drop").failed(2, "--webdataset")


def test_from_webdataset_runs_the_pipeline_on_each_shard(tmp_path):
    pytest.importorskip("webdataset")
    shards = [
        make_tar(
            tmp_path / f"{name}.tar", [m for n in numbers for m in ((f"{n}.png", png(n)), (f"{n}.cls", b"%d" % n))]
        )
        for name, numbers in (("b", [0, 1]), ("a", [2, 3, 4]))
    ]
    writer = DatasetWriter(tmp_path / "x.stoker", {"image": ImageField(), "label": IntField()}, num_workers=2)
    writer.from_webdataset(shards, lambda shard: shard.decode("rgb8").to_tuple("png", "cls"))
    samples = list(Dataset(tmp_path / "x.stoker"))
    assert [label for _, label in samples] == [0, 1, 2, 3, 4]
    assert all(np.array_equal(image, pixels(label)) for image, label in samples)
    with pytest.raises(StokerError, match=r"b\.tar.*jpg"):
        writer.from_webdataset(shards, lambda shard: shard.to_tuple("jpg", "cls"))
    with pytest.raises(StokerError, match="shards is empty"):
        writer.from_webdataset([], list)
    shards[1].write_bytes(shards[1].read_bytes()[:2100])
    with pytest.raises(StokerError, match=r"a\.tar is cut short"):
        writer.from_webdataset(shards, lambda shard: shard.decode("rgb8").to_tuple("png", "cls"))


def test_a_sample_of_links_in_a_shard_is_not_lost_in_silence(convert, tmp_path):
    path = make_tar(tmp_path / "a.tar", {"0.cls": b"0", "0.png": png(0), "1.cls": b"1", "1.png": png(1)})
    with tarfile.open(path, "a") as archive:
        for suffix in ("cls", "png"):
            link = tarfile.TarInfo(f"2.{suffix}")
            link.type, link.linkname = tarfile.LNKTYPE, f"0.{suffix}"
            archive.addfile(link)
    assert convert(path).failed(1, "a.tar: 2", "link")
    assert convert(path, "--skip-bad").keys == ["0.png", "1.png"]


def test_a_cut_npz_is_named_and_tensors_take_no_image_flags(convert, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.zeros((500, 3)))
    assert convert(path, "--max-resolution", 5).failed(2, "--max-resolution", "tensors")
    path.write_bytes(path.read_bytes()[:3000])
    assert convert(path).failed(1, "a.npz", "cut short")


def test_a_compressed_beton_is_held_to_the_limit_on_expansion(convert, tmp_path):
    with gzip.open(path := tmp_path / "a.beton.gz", "wb") as file:
        file.write(b"\2\0\1\0\0\0\x80\0" + bytes(70 << 20))
    assert convert(path).failed(1, "STOKER_MAX_ARCHIVE_EXPANSION")
