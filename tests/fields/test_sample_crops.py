"""Sample tiles through the loader. Raw pixels go through the same resize, so they must give the same batches."""

import numpy as np
import pytest
from PIL import Image
from support import encode, load, picture, write_images
from support.fuzzing import fuzz_counts

from stoker import CorruptDatasetError, Dataset, Loader, PipelineSpec
from stoker.fields import decoders as D
from stoker.fields.tiles.sample_layout import HEADER_SIZE, count_tiles
from stoker.fields.tiles.sample_packer import pack_samples
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTorchImage

SIZES = [(1, 1), (1, 70), (70, 1), (15, 31), (16, 32), (17, 33), (48, 96), (101, 257), (300, 190)]

PIPELINES = {
    "random crop": lambda: [D.RandomResizedCropRGBImageDecoder(24, (0.01, 1)), RandomHorizontalFlip()],
    "normalised": lambda: [D.RandomResizedCropRGBImageDecoder((40, 9)), ToTorchImage(False), NormalizeImage(128, 64)],
    "bicubic": lambda: [D.ResizeCenterCropRGBImageDecoder(20, 33, interpolation="bicubic")],
    "nearest": lambda: [D.CenterCropRGBImageDecoder(50, 0.4, interpolation="nearest")],
    "letterbox": lambda: [D.ResizeRGBImageDecoder((30, 50), letterbox=True, fill=9)],
}


@pytest.fixture(scope="module", params=["L", "RGB", "RGBA"])
def tiled_and_raw(request, tmp_path_factory):
    folder, mode = tmp_path_factory.mktemp("tiles"), request.param
    images = [picture(*size, seed, len(mode)) for seed, size in enumerate(SIZES * 3)]
    images[-1][40:200, 20:150] = 77  # Flat tiles, and tiles that end in flat columns.
    return [write_images(folder / f"{codec}.stoker", images, codec=codec, mode=mode) for codec in ("tiled", "raw")]


@pytest.mark.parametrize("name", PIPELINES)
def test_crops_equal_those_of_raw_pixels(tiled_and_raw, name):
    tiled, raw = (load(path, PIPELINES[name]()) for path in tiled_and_raw)
    assert len(tiled) == 3 * len(SIZES) and np.array_equal(tiled, raw)


def test_views_equal_those_of_raw_pixels(tiled_and_raw):
    def views(path):
        pipelines = {name: PipelineSpec("image", D.RandomResizedCropRGBImageDecoder(16, (0.5, 1))) for name in "abc"}
        loader = Loader(path, seed=0, pipelines={"image": None, "label": None, **pipelines})
        return np.concatenate([np.stack(batch, axis=1) for batch in loader])

    tiled, raw = map(views, tiled_and_raw)
    assert np.array_equal(tiled, raw) and not np.array_equal(tiled[:, 0], tiled[:, 1])


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_whole_images_are_exact(tmp_path, mode):
    images = np.stack([picture(37, 75, seed, len(mode)) for seed in range(3)])
    path = write_images(tmp_path / "a.stoker", [encode(image, "PNG") for image in images], codec="tiled", mode=mode)
    assert np.array_equal(load(path, [D.SimpleRGBImageDecoder()]), images)
    assert np.array_equal([image for image, _ in Dataset(path)], images)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.filterwarnings("ignore")  # Some of these images lose bits or transparency, whatever the codec.
def test_odd_images_are_exact(tmp_path, real_data, mode):
    paths = sorted(path for kind in ("png", "other") for path in (real_data / "odd" / kind).iterdir())
    tiled, raw = (
        write_images(tmp_path / f"{codec}.stoker", paths, codec=codec, mode=mode) for codec in ("tiled", "raw")
    )
    for path, found, expected in zip(paths, Dataset(tiled), Dataset(raw), strict=True):
        assert np.array_equal(found[0], expected[0]), path.name
    assert np.array_equal(*(load(path, PIPELINES["random crop"]()) for path in (tiled, raw)))


def test_photos_take_fewer_bytes_than_their_pngs(tmp_path, photo_paths):
    pngs = []
    for path in photo_paths[::10]:
        image = Image.open(path).convert("RGB")
        image.thumbnail((512, 512))
        pngs.append(encode(np.asarray(image), "PNG"))
    assert write_images(tmp_path / "a.stoker", pngs, codec="tiled").stat().st_size < sum(map(len, pngs))


# The central 128 pixels of an image of 1024×4096 lie in these rows and columns of tiles.
ROWS, COLUMNS, ACROSS = range(28, 36), range(62, 66), 128


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    pixels = np.tile(picture(256, 512), (4, 8, 1))
    data = write_images(tmp_path_factory.mktemp("large") / "a.stoker", [pixels], codec="tiled").read_bytes()
    value = pack_samples(pixels)
    offsets = value[HEADER_SIZE:].tobytes()[: 8 * count_tiles(1024, 4096) + 8]
    return pixels, data, data.index(value.tobytes()), len(value), np.frombuffer(offsets, "<i8")


def needed(offsets):
    """The ranges of the value that hold the header, and the offsets and the tiles under the crop."""
    yield 0, HEADER_SIZE
    for row in ROWS:
        first, last = row * ACROSS + COLUMNS.start, row * ACROSS + COLUMNS.stop
        yield HEADER_SIZE + 8 * first, HEADER_SIZE + 8 * last + 8
        yield offsets[first], offsets[last]


def central_crop(path):
    return load(path, [D.CenterCropRGBImageDecoder(128, 1 / 8)])[0]


def test_a_crop_of_a_large_image_neither_reads_nor_checks_the_rest(large, tmp_path):
    pixels, data, start, size, offsets = large
    is_damaged = np.ones(size, bool)
    for low, high in needed(offsets):
        is_damaged[low // 4096 * 4096 : -(-high // 4096) * 4096] = False  # Each checksum covers 4096 bytes.
    assert is_damaged.mean() > 0.98
    damaged = np.frombuffer(data, np.uint8).copy()
    damaged[start : start + size][is_damaged] ^= 255
    damaged.tofile(tmp_path / "a.stoker")
    assert np.array_equal(central_crop(tmp_path / "a.stoker"), pixels[448:576, 1984:2112])
    with pytest.raises(CorruptDatasetError):
        Dataset(tmp_path / "a.stoker")[0]


def test_a_crop_of_a_large_image_checks_all_that_it_reads(large, tmp_path):
    _, data, start, _, offsets = large
    ranges = list(needed(offsets))
    for low, high in ranges[:3] + ranges[-2:]:
        for place in (low, high - 1):
            damaged = bytearray(data)
            damaged[start + place] ^= 1
            (path := tmp_path / f"{place}.stoker").write_bytes(damaged)
            with pytest.raises(CorruptDatasetError, match="checksum"):
                central_crop(path)
            path.unlink()


@pytest.mark.integration
def test_a_seeded_slice_of_the_fuzzer_finds_nothing():
    counts = fuzz_counts("--module", "sample_tiles", "--cases", "15000")
    assert len(counts) == 6 and min(counts) > 500  # Each target both decodes and refuses.
