"""`write_dataset --column NAME=deep`, and what `dump_dataset` shows of deep images."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from support import encode, picture, write
from support import sources as source_support
from support.deep import bands, interleaved_tiff, tiff, write_deep
from support.sources import make_tar, make_zip, png, put

from stoker import Dataset, Loader
from stoker.dataset_format.layout import DEEP_IMAGES, TILES, check_header
from stoker.fields import ImageField, NDArrayField
from stoker.tools.dump_dataset import main as dump_dataset

convert = source_support.convert

SCENES = [bands(6 + number, 8, number) for number in range(3)]


def are_equal(found, expected):
    pairs = zip(found, expected, strict=True)
    return all(first.dtype == second.dtype and np.array_equal(first, second, equal_nan=True) for first, second in pairs)


def scene_files():
    return {f"{name}/{number}.tif": interleaved_tiff(SCENES[number]) for number, name in enumerate("abb")}


def test_folders_and_archives_keep_every_value(convert, tmp_path):
    files = scene_files()
    folder = put(tmp_path / "in", files)
    assert convert(folder).failed(1, "13 bands of 16 bits", "--column image=deep")
    for source in (folder, make_zip(tmp_path / "a.zip", files), make_tar(tmp_path / "a.tgz", files, "gz")):
        result = convert(source, "--column", "image=deep", "--workers", 2)
        assert are_equal(result.column(0), SCENES) and result.column(1) == [0, 1, 1]
        assert "13 bands of uint16" in result.out and "warning" not in result.err


@pytest.mark.parametrize(("saved", "stored"), [("uint8", "uint8"), ("int16", "float32"), ("float64", "float32")])
def test_the_dtype_is_the_smallest_that_holds_the_files(convert, tmp_path, saved, stored):
    values = SCENES[0].astype(saved)
    result = convert(put(tmp_path / "in", {"a.tif": interleaved_tiff(values)}), "--column", "image=deep")
    assert are_equal(result.column(0), [values.astype(stored)])


def test_a_scene_with_other_bands_is_named(convert, tmp_path):
    folder = put(tmp_path / "in", scene_files() | {"a/odd.tif": interleaved_tiff(SCENES[0][..., :12])})
    result = convert(folder, "--column", "image=deep")
    assert result.failed(1, "odd.tif", "12 bands, but the field has 13", "--skip-bad") and "channels=" not in result.err
    assert are_equal(convert(folder, "--column", "image=deep", "--skip-bad").column(0), SCENES)


def test_masks_go_beside_them_and_their_sizes_are_checked(convert, tmp_path):
    masks = [(scene[..., :1] > 30000).astype(np.uint8) for scene in SCENES]
    images = put(tmp_path / "i", {f"{number}.tif": interleaved_tiff(scene) for number, scene in enumerate(SCENES)})
    labels = put(tmp_path / "m", {f"{number}.tif": tiff(mask[..., 0]) for number, mask in enumerate(masks)})
    result = convert(images, "--masks", labels, "--column", "image=deep")
    assert are_equal(result.column(0), SCENES) and are_equal(result.column(1), [mask[..., 0] for mask in masks])
    put(labels, {"2.tif": tiff(masks[0][..., 0])})
    assert convert(images, "--masks", labels, "--column", "image=deep").failed(1, "2.tif", "is 8x8", "mask is 8x6")


def test_a_column_of_depth_maps_goes_beside_photos(convert, tmp_path):
    depth = bands(6, 8, 0, 1, "float32")
    put(tmp_path, {"a.png": png(0), "a.tif": tiff(depth[..., 0]), "t.csv": b"path,depth\na.png,a.tif\n"})
    photo, found = convert(tmp_path / "t.csv", "--column", "depth=deep").dataset[0]
    assert photo.dtype == np.uint8 and are_equal([found], [depth])


def test_a_paired_folder_can_be_deep(convert, tmp_path):
    images, targets = (
        put(tmp_path / "i", {"a.png": png(0)}),
        put(tmp_path / "t", {"a.tif": interleaved_tiff(SCENES[0])}),
    )
    assert are_equal(convert(images, "--pair", f"target={targets}", "--column", "target=deep").column(1), SCENES[:1])


def test_looking_at_a_stream_first_does_not_count_anything_twice(convert, tmp_path):
    files = {"0.tif": interleaved_tiff(SCENES[0]), "0.cls": b"1", ".DS_Store": b"x"}
    shard = make_tar(tmp_path / "a.tar", files)
    result = convert(shard, "--webdataset", "--column", "image=deep")
    assert are_equal(result.column(0), SCENES[:1]) and ": 1, .DS_Store" in result.out


def test_arrays_in_a_shard_become_images(convert, tmp_path):
    np.save(file := io.BytesIO(), SCENES[2].transpose(2, 0, 1))
    shard = make_tar(tmp_path / "a.tar", {"0.npy": file.getvalue(), "0.cls": b"1"})
    result = convert(shard, "--webdataset", "--column", "npy=deep")
    assert "first axis is taken for bands" in result.err
    assert are_equal(result.column(list(result.dataset.fields).index("npy")), SCENES[2:])


def test_repacking_turns_arrays_into_deep_images_and_copies_the_rest(convert, tmp_path):
    fields = {"photo": ImageField("tiled"), "image": NDArrayField(np.uint16, (None, 8, 13))}
    old = write(tmp_path / "old.stoker", fields, [(picture(9, 9), scene) for scene in SCENES])
    new = convert(old, "--column", "image=deep")
    assert isinstance(new.dataset.fields["image"], ImageField) and are_equal(new.column(1), SCENES)
    again = convert(new.path, "--codec", "tiled-jpeg")
    assert are_equal(again.column(1), SCENES) and are_equal(new.column(0), [picture(9, 9)] * 3)
    assert check_header(again.path.read_bytes()[:64], "again")[1] == TILES | DEEP_IMAGES
    wider = convert(new.path, "--column", "image=deep", "--deep-dtype", "float32")
    assert are_equal(wider.column(1), list(map(np.float32, SCENES)))


def test_repacking_recovers_the_bits_of_files_that_were_kept_and_of_no_others(convert, tmp_path):
    gray = bands(80, 80, 0, 1)
    folder = put(tmp_path / "in", {"a.png": encode(gray, "PNG")})
    assert are_equal(convert(convert(folder).path, "--column", "image=deep").column(0), [gray])
    for flags in (["--codec", "tiled"], ["--max-resolution", 79]):
        assert convert(convert(folder, *flags).path, "--column", "image=deep").failed(1, "Convert the source files")


def test_statistics_are_given_for_each_band(tmp_path, capsys):
    images = [bands(300, 300 + number, number, 4, "float32") + np.float32(1e6 * (number > 0)) for number in range(2)]
    images[0][0, :3, 1], images[1][..., 2] = (np.nan, np.inf, -np.inf), np.nan
    for image in images:
        image[..., 3] = np.nan
    path = str(write_deep(tmp_path / "a.stoker", images))
    assert dump_dataset([path, "--stats", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["stats"]["image"]
    values = np.ma.masked_invalid(np.concatenate([image.reshape(-1, 4) for image in images]).astype(np.float64))
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(report[name][:3], getattr(values, name)(axis=0)[:3], 1e-9)
        assert report[name][3] == "nan"
    assert report["not_finite"] == values.mask.sum(axis=0).tolist()
    assert dump_dataset([path, "--stats", "--sample", "1"]) == dump_dataset([path]) == 0
    text = capsys.readouterr().out
    for words in ("not finite", f"mean = [{values[:, 0].mean():.6g}, ", "4) of float32", "dtype float32, channels 4"):
        assert words in text


@pytest.mark.parametrize("drawer", ["loader", "dump_dataset"])
def test_previews_stretch_the_first_three_bands(tmp_path, drawer):
    image = np.full((32, 32, 5), 100, np.float32)
    image[:16, :, 0], image[:, :16, 2], image[31, 31], image[31, 30] = 101, 900, 1e9, np.nan
    path = write_deep(tmp_path / "a.stoker", [image])
    if drawer == "loader":
        Loader(path).preview(tmp_path / "a.png")
    else:
        assert dump_dataset([str(path), "--preview", str(tmp_path / "a.png")]) == 0
    sheet = Image.open(tmp_path / "a.png")
    near, far = sheet.width // 4, 3 * sheet.width // 4
    corners = [sheet.getpixel(place) for place in [(near, near), (far, near), (near, far), (far, far)]]
    assert corners == [(255, 0, 255), (255, 0, 0), (0, 0, 255), (0, 0, 0)]


@pytest.mark.parametrize(("dtype", "channels"), [("uint16", 13), ("uint16", 3), ("float32", 1), ("uint8", 2)])
def test_an_export_converts_back_to_the_same_values(convert, tmp_path, dtype, channels):
    pytest.importorskip("tifffile")
    images = [bands(height, 5, 0, channels, dtype) for height in (1, 4)]
    assert dump_dataset([str(write_deep(tmp_path / "a.stoker", images)), "--export", str(tmp_path / "out")]) == 0
    again = convert(tmp_path / "out", "--column", "image=deep")
    assert again.keys == ["0.tif", "1.tif"] and are_equal(again.column(0), images)


def test_real_satellite_tiles_are_converted(convert, real_data):
    result = convert(real_data / "eurosat", "--column", "image=deep")
    expected = [pytest.importorskip("tifffile").imread(real_data / "eurosat" / key) for key in result.keys]
    assert are_equal(result.column(0), expected) and Dataset(result.path).classes == [
        "AnnualCrop",
        "Pasture",
        "SeaLake",
    ]


@pytest.mark.parametrize("scene", [bands(20, 16), bands(8, 8), bands(6, 8, channels=2).astype(np.float64)])
def test_a_tiff_that_was_saved_from_an_array_with_its_bands_last(convert, tmp_path, scene):
    put(tmp_path, {"in/a.tif": tiff(scene), "masks/a.png": encode(np.zeros(scene.shape[:2], np.uint8), "PNG")})
    result = convert(tmp_path / "in", "--masks", tmp_path / "masks", "--column", "image=deep")
    assert np.array_equal(result.column(0)[0], scene) and "metadata={'axes': 'CYX'}" in result.err
    stack = np.moveaxis(scene, 0, 2)  # Both cures give the pages as the bands.
    put(tmp_path, {"named/a.tif": tiff(scene, metadata={"axes": "CYX"})})
    assert np.array_equal(convert(tmp_path / "named", "--column", "image=deep").column(0)[0], stack)
    field = ImageField(dtype="float32", channels=len(scene), layout="chw")
    assert np.array_equal(Dataset(write(tmp_path / "a.stoker", {"image": field}, [(tiff(scene),)]))[0][0], stack)
