"""Folders as people have them, alone and paired with masks."""

import io
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import encode
from support import sources as source_support
from support.sources import pixels, png, put

from stoker.tools.write_dataset import main

convert = source_support.convert

needs_links = pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")

AWKWARD = ["b/2.PNG", "b/10.png", "b/Z.Jpg", "b/in/1.png", "b/in side/1.png", "b/in/deep/0.png", "b/in-2/1.png"]
AWKWARD += ["b/zz.png", "C c/é.png", "C c/.dot.png", "猫/1.png", "b b/1.jpeg", "10/1.png", "9/1.png", "é/z.png"]


def test_order_and_labels_are_torchvisions(convert, tmp_path):
    folder = put(tmp_path / "in", {name: png(number) for number, name in enumerate(AWKWARD)} | {"empty/": b""})
    expected = pytest.importorskip("torchvision.datasets").ImageFolder(folder, allow_empty=True)
    result = convert(folder)
    assert result.keys == [os.path.relpath(path, folder).replace(os.sep, "/") for path, _ in expected.samples]
    assert result.column(1) == expected.targets and result.dataset.classes == expected.classes
    for key, image in zip(result.keys, result.column(0), strict=True):
        assert np.array_equal(image, pixels(AWKWARD.index(key)))
    assert "without images" in result.err and "'empty'" in result.err


def test_the_file_does_not_depend_on_the_locale(convert, tmp_path):
    folder = put(tmp_path / "in", {name: png(number) for number, name in enumerate(AWKWARD)})
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "stoker.tools.write_dataset", folder, tmp_path / "c.stoker", "--codec=raw"]
    subprocess.run(command, env=os.environ | ascii_locale, check=True, capture_output=True)
    assert (tmp_path / "c.stoker").read_bytes() == convert(folder).path.read_bytes()


def test_litter_is_ignored_and_counted(convert, tmp_path):
    images = {"a/1.jfif": encode(pixels(0)), "a/no_extension": png(1), "a/v1.2": png(2)}
    litter = ["a/._1.jfif", "a/Thumbs.db", "a/DESKTOP.INI", "__MACOSX/a/1.png", ".git/1.png", "a/.cache/1.png"]
    others = {"a/notes.txt": b"hello", "a/1.png.bak": png(3), "README": b"hello", "loose.png": png(4)}
    result = convert(put(tmp_path / "in", images | dict.fromkeys(litter, png(9)) | others))
    assert result.keys == list(images) and result.dataset.classes == ["a"]
    for count in ("system files: 3", "system folders: 3", "not images: 3", "outside class folders: 1"):
        assert count in result.out


def test_a_flat_folder_gives_an_unlabelled_file(convert, tmp_path):
    result = convert(put(tmp_path / "in", {"b.png": png(1), "a.png": png(0), "notes/a.txt": b""}))
    assert result.keys == ["a.png", "b.png"] and not result.dataset.classes and len(result.dataset[0]) == 1


def test_a_folder_without_images_is_refused(convert, tmp_path):
    assert convert(put(tmp_path / "in", {"a/notes.txt": b""})).failed(1, "no images")


def test_the_commands_in_the_warning_about_splits_work(convert, tmp_path, monkeypatch):
    names = ["train/cat/1.png", "train/dog/1.png", "val/dog/1.png"]
    warning = convert(put(tmp_path / "my data", dict.fromkeys(names, png(0)))).err
    monkeypatch.chdir(tmp_path)
    commands = next(line for line in warning.splitlines() if "splits" in line).partition("run: ")[2].split(" && ")
    assert [main([*shlex.split(command)[1:], "--workers=1"]) for command in commands] == [0, 0]
    assert convert(tmp_path / "val.stoker").column(1) == [1]


def test_classes_come_from_a_file_a_folder_or_a_list(convert, tmp_path):
    train = put(tmp_path / "train", dict.fromkeys(["ant/1.png", "caf\u00e9/1.png", "dog/1.png"], png(0)))
    val = put(tmp_path / "val", dict.fromkeys(["cafe\u0301/1.png", "dog/1.png", "unused/"], png(0)))
    put(
        tmp_path,
        {"names.txt": "ant\r\ncafé\r\ndog\r\n".encode("utf-16"), "names.json": '["ant","café","dog"]'.encode()},
    )
    for origin in (convert(train).path, train, tmp_path / "names.txt", tmp_path / "names.json"):
        result = convert(val, "--classes-from", origin)
        assert result.column(1) == [1, 2] and result.dataset.classes == ["ant", "café", "dog"]
    assert "--classes-from has no effect" in convert(val / "dog", "--classes-from", train).err
    put(val, {"emu/1.png": png(0)})
    assert convert(val, "--classes-from", train).failed(1, "'emu'", "--classes-from")


def test_several_folders_share_their_classes(convert, tmp_path):
    first = put(tmp_path / "one", {"dog/1.png": png(0)})
    second = put(tmp_path / "two", {"cat/1.png": png(1), "dog/1.png": png(2)})
    result = convert(first, second)
    assert result.keys == ["one/dog/1.png", "two/cat/1.png", "two/dog/1.png"] and result.column(1) == [1, 0, 1]
    assert all(np.array_equal(image, pixels(number)) for number, image in enumerate(result.column(0)))
    assert convert(first, second / "cat").failed(2, "no class folders")


@needs_links
def test_links_are_followed(convert, tmp_path):
    elsewhere, folder = put(tmp_path / "elsewhere", {"1.png": png(1)}), put(tmp_path / "in", {"a/": b""})
    (folder / "a/1.png").symlink_to(elsewhere / "1.png")
    (folder / "b").symlink_to(elsewhere)
    (folder / "c").symlink_to(elsewhere)
    assert convert(folder).keys == ["a/1.png", "b/1.png", "c/1.png"]


@needs_links
@pytest.mark.parametrize(("target", "cause"), [("..", "loop"), ("../..", "loop"), ("link", "loop"), ("x", "missing")])
def test_a_loop_or_a_broken_link_is_named(convert, tmp_path, target, cause):
    folder = put(tmp_path / "in", {"a/1.png": png(0)})
    (folder / "a/link").symlink_to(target)
    assert convert(folder).failed(1, "a/link", cause)
    result = convert(folder, "--skip-bad")
    assert result.keys == ["a/1.png"] and "a/link" in result.err


@needs_links
def test_a_pipe_is_never_opened(convert, tmp_path):
    folder = put(tmp_path / "in", {"a/1.png": png(0)})
    os.mkfifo(folder / "a/other")
    assert convert(folder).keys == ["a/1.png"]
    os.mkfifo(folder / "a/2.png")
    assert convert(folder).failed(1, "2.png", "pipe")


def mask(number, dtype=np.uint8, shape=(6, 8)):
    return np.random.default_rng(number).integers(0, np.iinfo(dtype).max, shape, dtype)


def mask_png(labels, palette=False):
    image, file = Image.fromarray(labels), io.BytesIO()
    if palette:
        image.putpalette(pixels(0, 16, 16).tobytes())
    image.save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_masks_are_paired_by_stem_and_kept_exact(convert, tmp_path, dtype):
    images = put(tmp_path / "images", {"a.jpg": png(0), "b.v2.png": png(1), "c.png": png(2)})
    names = ["a.png", "b.v2.PNG", "c_mask.png", "spare.png"]
    files = {name: mask_png(mask(n, dtype), n == 1 and dtype is np.uint8) for n, name in enumerate(names)}
    result = convert(images, "--masks", put(tmp_path / "masks", files), "--codec", "jpeg")
    assert [labels.tolist() for labels in result.column(1)] == [mask(n, dtype).tolist() for n in range(3)]
    assert "masks without an image: 1" in result.out


def test_masks_follow_class_folders(convert, tmp_path):
    images = put(tmp_path / "in", {"cat/1.png": png(0), "dog/1.png": png(1), "emu/1.png": png(2)})
    masks = put(images / "masks", {"cat/1.png": mask_png(mask(0)), "dog/1.png": mask_png(mask(1))})
    assert convert(images, "--masks", masks).failed(1, "emu/1.png", "no mask")
    result = convert(images, "--masks", masks, "--skip-bad")
    assert result.dataset.classes == ["cat", "dog", "emu"] and np.array_equal(result.column(2), [mask(0), mask(1)])


@pytest.mark.parametrize(
    ("masks", "words"),
    [
        ({"a.png": (6, 8)}, ["b.png", "no mask"]),
        ({"a.png": (6, 8), "b.png": (8, 6)}, ["b.png", "8x6", "6x8"]),
        ({"a.png": (6, 8), "b.png": (6, 8), "b.tif": (6, 8)}, ["b.png", "several masks"]),
        ({"gt-a.png": (6, 8)}, ["gt-a.png"]),
    ],
)
def test_a_mask_that_does_not_fit_is_named(convert, tmp_path, masks, words):
    images = put(tmp_path / "images", {"a.png": png(0), "b.png": png(1)})
    folder = put(tmp_path / "masks", {name: mask_png(mask(0, shape=shape)) for name, shape in masks.items()})
    assert convert(images, "--masks", folder).failed(1, *words)


def test_real_masks_are_exact(convert, real_data):
    result = convert(real_data / "coco/images", "--masks", real_data / "coco/masks")
    assert len(result.keys) == 20
    for key, labels in zip(result.keys, result.column(1), strict=True):
        assert np.array_equal(labels, Image.open((real_data / "coco/masks" / key).with_suffix(".png")))
