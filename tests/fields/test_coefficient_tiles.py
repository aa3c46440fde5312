"""Crops of coefficient tiles through the loader, against Pillow and against the specification."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from spec_tiles import read_pixels
from support import encode, load, picture, write_images
from support.coefficients import coefficients_in, generated, transformed, write_sampled_jpeg, write_tiles
from support.fuzzing import fuzz_counts
from support.jpeg import centre_box, drawn_boxes, errors

from stoker import CorruptDatasetError, Loader, PipelineSpec
from stoker.dataset_format.access.opening import open_storage
from stoker.fields.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizeRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from stoker.fields.image import decoders, kinds
from stoker.fields.image.record import COEFFICIENT_TILES
from stoker.fields.tiles.coefficient_packing import pack_coefficients
from stoker.fields.tiles.coefficients import ZIGZAG, Coefficients
from stoker.transforms import RandomHorizontalFlip

SAMPLINGS = {
    "4:4:4": ((1, 1), (1, 1), (1, 1)),
    "4:2:2": ((2, 1), (1, 1), (1, 1)),
    "4:2:0": ((2, 2), (1, 1), (1, 1)),
    "4:4:0": ((1, 2), (1, 1), (1, 1)),
    "4:1:1": ((4, 1), (1, 1), (1, 1)),
    "4:1:0": ((4, 2), (1, 1), (1, 1)),
    "thirds": ((3, 1), (1, 1), (1, 1)),
    "tall": ((1, 4), (1, 1), (1, 1)),
    "ffmpeg 4:4:4": ((1, 2), (1, 2), (1, 2)),
    "ffmpeg 4:2:2": ((2, 2), (1, 2), (1, 2)),
    "gray": None,
}


def jpeg_file(folder, name, size, seed=0, quality=92):
    path = folder / f"{seed}.jpg"
    if name != "gray":
        return write_sampled_jpeg(path, picture(*size, seed), SAMPLINGS[name], quality)
    path.write_bytes(encode(picture(*size, seed, channels=1), quality=quality))
    return path


def upright(path, orientation=1, mode="RGB"):
    with Image.open(path) as source:
        image = source.convert(mode)
    image.getexif()[0x0112] = orientation
    return ImageOps.exif_transpose(image)


def every_kind(folder, sides, count):
    """A file of JPEGs with every sampling and orientation, and the same images by Pillow."""
    rng, names = np.random.default_rng(1), list(SAMPLINGS)
    paths = [jpeg_file(folder, names[n % len(names)], rng.integers(*sides, 2), n) for n in range(count)]
    orientations = [n % 8 + 1 for n in range(count)]
    return write_tiles(folder / "a.stoker", [*map(coefficients_in, paths)], orientations), [
        *map(upright, paths, orientations)
    ]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return every_kind(tmp_path_factory.mktemp("small"), (9, 330), 88)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return every_kind(tmp_path_factory.mktemp("large"), (680, 790), 22)


@pytest.mark.parametrize("name", SAMPLINGS)
@pytest.mark.parametrize("size", [(1, 5), (8, 8), (17, 33), (64, 48), (131, 517), (300, 7)])
def test_whole_images_match_libjpeg_to_rounding(tmp_path, name, size):
    paths = [jpeg_file(tmp_path, name, size, seed, quality) for seed, quality in enumerate([75, 100, 5])]
    found = load(write_tiles(tmp_path / "a.stoker", [*map(coefficients_in, paths)]), [SimpleRGBImageDecoder()])
    assert np.abs(found.astype(int) - np.stack([*map(upright, paths)])).max() <= 4


@pytest.mark.parametrize("subsampling", [None, (1, 1), (2, 2), (1, 2), (4, 2)])
def test_pixels_are_those_of_the_specification(tmp_path, subsampling):
    sources = [generated(35, 35, subsampling, seed, coarseness=1 + 9 * seed, noise=seed < 2) for seed in range(8)]
    found = load(write_tiles(tmp_path / "a.stoker", sources, range(1, 9)), [SimpleRGBImageDecoder()])
    wanted = [read_pixels(pack_coefficients(source, n).tobytes(), n) for n, source in enumerate(sources, 1)]
    difference = np.abs(found - np.array(wanted))
    assert difference.max() <= (3 if subsampling else 1) and difference.mean() <= 0.25


def test_the_most_energy_that_the_packer_allows_does_not_overflow(tmp_path):
    """Each block has all its energy in one pixel, one row, one column or one frequency, with either sign."""
    shapes = [np.outer(np.eye(9)[y][:8] + (y == 8), np.eye(9)[x][:8] + (x == 8)) for y in range(9) for x in range(9)]
    blocks = np.vstack([transformed(np.hstack(shapes) * 1000 + 128, 1)[0], np.eye(64)])
    blocks = np.trunc(blocks / np.linalg.norm(blocks, axis=1, keepdims=True) * 1904).astype(np.int16)
    source = Coefficients(16, 8 * len(blocks), ((1, 1),), np.ones((1, 64), np.uint16), (np.stack([blocks, -blocks]),))
    found = load(write_tiles(tmp_path / "a.stoker", [source], mode="L"), [SimpleRGBImageDecoder()])[0]
    assert np.abs(found - np.array(read_pixels(pack_coefficients(source, 1).tobytes(), 1))).max() <= 1


@pytest.mark.parametrize("size", [(64, 64), (23, 150), (1, 1)])
def test_random_crops_of_every_sampling_and_orientation(small, size):
    path, images = small
    found = load(path, [RandomResizedCropRGBImageDecoder(size), RandomHorizontalFlip(1.0)])[:, :, ::-1]
    assert np.abs(errors(found, images, drawn_boxes(images))).max() <= 4


@pytest.mark.parametrize("size", [(100, 128), (40, 64), (3, 2)])
def test_large_crops_that_shrink_in_every_sampling_and_orientation(large, size):
    path, images = large
    found = load(path, [RandomResizedCropRGBImageDecoder(size, (0.8, 1))])
    difference = np.abs(errors(found, images, drawn_boxes(images, scale=(0.8, 1.0))))
    assert difference.mean(axis=(1, 2, 3)).max() <= 0.75 and difference.max() <= 8


@pytest.mark.parametrize(("side", "unread_from"), [(128, 4), (64, 2)])
def test_a_large_crop_that_shrinks_reads_only_the_low_frequencies(tmp_path, side, unread_from):
    source = generated(512, 512, noise=True)
    low = source._replace(
        blocks=tuple(own * (np.maximum(ZIGZAG // 8, ZIGZAG % 8) < unread_from) for own in source.blocks)
    )
    path = write_tiles(tmp_path / "a.stoker", [source, low])
    np.testing.assert_array_equal(*load(path, [ResizeRGBImageDecoder(side)]))
    assert not np.array_equal(*load(path, [ResizeRGBImageDecoder(side + 1)]))


def test_black_and_white_strokes_keep_their_weight(tmp_path):
    pixels = np.full((1024, 1024, 1), 255, np.uint8)
    pixels[:, np.arange(1024) % 13 < 2] = pixels[np.arange(1024) % 37 < 9] = 0
    (source := tmp_path / "a.jpg").write_bytes(encode(pixels, quality=95))
    path = write_tiles(tmp_path / "a.stoker", [coefficients_in(source)])
    for side in (250, 125):
        difference = errors(load(path, [CenterCropRGBImageDecoder(side, 1.0)]), [upright(source)], [None])
        assert abs(difference.mean()) <= 0.5 and np.abs(difference).mean() <= 4.0


@pytest.mark.parametrize("name", ["gray", "4:2:0"])
@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_tiles_fill_one_or_four_channels(tmp_path, name, mode):
    source = jpeg_file(tmp_path, name, (150, 200))
    path, image = write_tiles(tmp_path / "a.stoker", [coefficients_in(source)], mode=mode), upright(source, mode=mode)
    found = load(path, [CenterCropRGBImageDecoder((50, 70), 0.9)])
    assert np.abs(errors(found, [image], [centre_box(image, 0.9)])).max() <= 2


def views(path):
    crops = {name: RandomResizedCropRGBImageDecoder(48, (0.5, 1)) for name in ("a", "b", "c")}
    pipelines = {name: PipelineSpec("image", crop) for name, crop in crops.items()}
    loader = Loader(path, 8, seed=0, drop_last=False, pipelines={**pipelines, "image": None, "label": None})
    return "shared planes" in str(loader.explain()), np.concatenate([np.stack(batch, 1) for batch in loader])


def test_views_that_share_planes_get_the_pixels_that_each_would_decode(small, monkeypatch):
    shares, shared = views(small[0])
    monkeypatch.setattr(decoders, "_SHARE_FROM", 99)
    still_shares, separate = views(small[0])
    assert shares and not still_shares
    np.testing.assert_array_equal(shared, separate)


@pytest.mark.parametrize("codec", ["tiled", "auto"])
def test_planes_that_outgrow_the_scratch_give_the_same_pixels_from_the_heap(small, tmp_path, monkeypatch, codec):
    jpegs = [encode(picture(side, 200, side)) for side in (50, 300, 40, 200)]
    path = small[0] if codec == "tiled" else write_images(tmp_path / "a.stoker", jpegs)
    in_scratch = views(path)[1]
    for size in (0, 8 << 10, 80 << 10):  # Room for no plane, for some strips, and for the whole of some images.
        monkeypatch.setattr(decoders, "_MOST_PLANES_SIZE", size)
        np.testing.assert_array_equal(views(path)[1], in_scratch)


def test_a_file_loads_only_the_decoders_of_its_own_kinds(small, tmp_path, monkeypatch):
    loaded, linked_address = set(), kinds.linked_address
    monkeypatch.setattr(kinds, "linked_address", lambda kernel: loaded.add(kernel.__name__) or linked_address(kernel))
    for path, wanted in [
        (small[0], {"decode_coefficient_tiles"}),
        (write_images(tmp_path / "jpeg.stoker", [encode(picture(99, 99))]), {"decode_indexed_jpeg"}),
        (write_images(tmp_path / "raw.stoker", [picture(99, 99)]), set()),
    ]:
        loaded.clear()
        load(path, [CenterCropRGBImageDecoder(8)])
        assert loaded == wanted


def test_a_crop_of_a_large_image_checks_its_own_tiles_and_no_others(tmp_path):
    source = generated(1024, 1024, None, noise=True)
    path = write_tiles(tmp_path / "a.stoker", [source], mode="L")
    sound, value = path.read_bytes(), pack_coefficients(source, 1)
    start, offsets = sound.index(value.tobytes()), value[16 + 128 :][: 4 * 1025].view(np.uint32)
    wanted = load(path, [CenterCropRGBImageDecoder(64, 1 / 16)])

    def crop_with_damage(place):
        damaged = bytearray(sound)
        damaged[start + place] ^= 1
        (changed := tmp_path / f"{place}.stoker").write_bytes(damaged)
        return load(changed, [CenterCropRGBImageDecoder(64, 1 / 16)])

    for tile in (32 * 3, 32 * 15 + 2, 32 * 30):
        np.testing.assert_array_equal(crop_with_damage(int(offsets[tile]) + 100), wanted)
    for place in (20, 16 + 128 + 4 * (32 * 15 + 15), int(offsets[32 * 15 + 15]) + 100, int(offsets[32 * 16 + 17]) - 1):
        with pytest.raises(CorruptDatasetError, match="checksum"):
            crop_with_damage(place)


@pytest.mark.integration
def test_a_seeded_slice_of_the_fuzzer_finds_nothing():
    counts = fuzz_counts("--module", "coefficient_tiles", "--cases", "9000")
    assert len(counts) == 6 and min(counts) > 200 and sum(counts) == 9000  # Each target both decodes and refuses.


@pytest.fixture(scope="module")
def photos(photo_paths, tmp_path_factory):
    path = tmp_path_factory.mktemp("photos") / "a.stoker"
    return write_tiles(path, [*map(coefficients_in, photo_paths)]), [*map(upright, photo_paths)]


@pytest.mark.parametrize("crop", ["centre", "random"])
def test_real_photos_meet_the_accuracy_figures(photos, crop):
    path, images = photos
    if crop == "centre":
        decoder, boxes = CenterCropRGBImageDecoder(224, 224 / 256), [centre_box(i, 224 / 256) for i in images]
    else:
        decoder, boxes = RandomResizedCropRGBImageDecoder(224), drawn_boxes(images)
    difference = errors(load(path, [decoder]), images, boxes)
    per_image = np.abs(difference).mean(axis=(1, 2, 3))
    print(f"mean {per_image.mean():.3f}, worst {per_image.max():.3f}, bias {difference.mean():.4f}")
    assert len(per_image) == 250 and per_image.mean() <= 0.75 and abs(difference.mean()) <= 0.1
    assert np.quantile(per_image, 0.99) <= 2.0 and per_image.max() <= 4.0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_jpegs_match_libjpeg_to_rounding(real_data, tmp_path):
    tiled = set()
    for source in sorted((real_data / "odd").glob("*/*.jp*g")):
        path = write_images(tmp_path / f"{source.name}.stoker", [source], codec="tiled")
        if open_storage(path).records(0)["codec"][0] == COEFFICIENT_TILES:
            tiled.add(source.stem)
            with Image.open(source) as image:
                wanted = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
            difference = np.abs(load(path, [SimpleRGBImageDecoder()])[0].astype(int) - wanted)
            assert difference.max() <= 4 and difference.mean() <= 0.75, source.name
    assert tiled >= {"sampling_1x2_1x2_1x2", "sampling_2x2_1x2_1x2", "progressive_411", "baseline_440", "dqt16_420"}
    assert tiled >= {f"landscape_orientation_{number}" for number in range(9)}


def test_twelve_megapixels_meet_the_accuracy_figures(photo_paths, tmp_path):
    rng, mosaic = np.random.default_rng(0), Image.new("RGB", (4000, 3000))
    for row, column in np.ndindex(12, 13):  # Photos at their own resolution have more detail than a camera's picture.
        mosaic.paste(Image.open(rng.choice(photo_paths)).convert("RGB"), (333 * column, 250 * row))
    mosaic.save(source := tmp_path / "a.jpg", quality=90)
    path, images = write_tiles(tmp_path / "a.stoker", [coefficients_in(source)] * 12), [upright(source)] * 12
    difference = errors(load(path, [RandomResizedCropRGBImageDecoder(224)]), images, drawn_boxes(images))
    per_image = np.abs(difference).mean(axis=(1, 2, 3))
    print(f"mean {per_image.mean():.3f}, worst {per_image.max():.3f}, bias {difference.mean():.4f}")
    assert per_image.max() <= 0.75 and abs(difference.mean()) <= 0.1
