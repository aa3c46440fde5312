"""The seekable decoder and the resize, against Pillow."""

import numpy as np
import pytest
from PIL import Image
from support import encode, load, picture, write_images
from support.jpeg import SAMPLINGS, centre_box, drawn_boxes, errors, jpeg, on_fast_path, opened

from stoker import Dataset
from stoker.dataset_format.access.opening import open_storage
from stoker.fields.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder, SimpleRGBImageDecoder
from stoker.fields.image.record import INDEXED_JPEG
from stoker.fields.jpeg.indexer import build_index
from stoker.transforms import RandomHorizontalFlip


@pytest.mark.parametrize("crop", ["centre", "random"])
def test_real_photos_meet_the_accuracy_figures(photo_paths, tmp_path, crop):
    path = on_fast_path(tmp_path / "photos.stoker", photo_paths)
    images = [Image.open(photo).convert("RGB") for photo in photo_paths]
    if crop == "centre":
        decoder, boxes = CenterCropRGBImageDecoder((224, 224), 224 / 256), [centre_box(i, 224 / 256) for i in images]
    else:
        decoder, boxes = RandomResizedCropRGBImageDecoder((224, 224)), drawn_boxes(images)
    difference = errors(load(path, [decoder]), images, boxes)
    per_image = np.abs(difference).mean(axis=(1, 2, 3))
    print(f"mean {per_image.mean():.3f}, worst {per_image.max():.3f}, bias {difference.mean():.4f}")
    assert len(per_image) == 250 and per_image.mean() <= 0.75 and abs(difference.mean()) <= 0.1
    assert np.quantile(per_image, 0.99) <= 2.0 and per_image.max() <= 4.0


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("size", [(1, 5), (8, 8), (17, 33), (64, 48), (131, 517), (300, 7)])
def test_whole_images_of_any_size_match_libjpeg_to_rounding(tmp_path, sampling, size):
    sources = [
        jpeg(*size, sampling, quality=75),
        jpeg(*size, sampling, quality=100, optimize=True),
        jpeg(*size, sampling, quality=5, optimize=True),
        jpeg(*size, sampling, restart_marker_rows=1),
        jpeg(*size, sampling, restart_marker_blocks=1),
        jpeg(*size, sampling, restart_marker_blocks=7, optimize=True),
    ]
    found = load(on_fast_path(tmp_path / "a.stoker", sources), [SimpleRGBImageDecoder()])
    assert np.abs(found.astype(int) - np.stack([opened(source) for source in sources])).max() <= 4


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_noise_at_full_quality_exercises_the_longest_codes(tmp_path, sampling):
    noise = np.random.default_rng(0).integers(0, 2, (96, 200, 1 if sampling == "gray" else 3), np.uint8) * 255
    options = {} if sampling == "gray" else {"subsampling": sampling}
    sources = [encode(noise, quality=100, optimize=optimize, **options) for optimize in (False, True)]
    found = load(on_fast_path(tmp_path / "a.stoker", sources), [SimpleRGBImageDecoder()])
    assert np.abs(found.astype(int) - np.stack([opened(source) for source in sources])).max() <= 4


@pytest.mark.parametrize("size", [(64, 64), (23, 150), (1, 1)])
def test_random_crops_of_every_kind_of_jpeg_and_orientation(tmp_path, size):
    rng, sources = np.random.default_rng(1), []
    for number in range(96):
        exif = Image.Exif()
        exif[0x0112] = number % 8 + 1
        options = {"restart_marker_blocks": int(rng.choice([0, 0, 1, 5])), "quality": 92, "exif": exif}
        sources.append(jpeg(*rng.integers(9, 330, 2), SAMPLINGS[number // 8 % 4], number, **options))
    images = [opened(source) for source in sources]
    operations = [RandomResizedCropRGBImageDecoder(size), RandomHorizontalFlip(1.0)]
    found = load(on_fast_path(tmp_path / "a.stoker", sources), operations)[:, :, ::-1]
    assert np.abs(errors(found, images, drawn_boxes(images))).max() <= 4


@pytest.mark.parametrize("sampling", ["gray", "4:2:0"])
@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_a_jpeg_fills_one_or_four_channels(tmp_path, sampling, mode):
    source = jpeg(150, 200, sampling)
    path = write_images(tmp_path / "a.stoker", [source], mode=mode)
    found, image = load(path, [CenterCropRGBImageDecoder((50, 70), 0.9)]), opened(source, mode)
    assert open_storage(path).records(0)["codec"][0] == INDEXED_JPEG
    assert np.abs(errors(found, [image], [centre_box(image, 0.9)])).max() <= 2


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("RGB", 3), ("RGBA", 4)])
@pytest.mark.parametrize("size", [(40, 40), (3, 170)])
def test_raw_images_resize_as_pillow_does(tmp_path, mode, channels, size):
    rng = np.random.default_rng(2)
    shapes = [(1, 1), (2, 90), (90, 2), (900, 700), *rng.integers(3, 120, (30, 2))]
    arrays = [rng.integers(0, 256, (*shape, channels), np.uint8) for shape in shapes]
    found = load(write_images(tmp_path / "a.stoker", arrays, mode=mode), [RandomResizedCropRGBImageDecoder(size)])
    for channel in range(channels):  # One at a time, since Pillow would weight colours by their alpha.
        planes = [Image.fromarray(array[..., channel]) for array in arrays]
        assert np.abs(errors(found[..., channel], planes, drawn_boxes(planes))).max() <= 1


def test_one_file_mixes_all_three_kinds_of_storage(mixed_images):
    assert set(open_storage(mixed_images).records(0)["codec"]) == {0, 1, 2}
    images = [Image.fromarray(pixels) for pixels, _ in Dataset(mixed_images)]
    found = load(mixed_images, [RandomResizedCropRGBImageDecoder((40, 56))], batch_size=7)
    assert np.abs(errors(found, images, drawn_boxes(images))).max() <= 3


def test_unresized_raw_and_lossless_images_are_exact(tmp_path):
    pixels = picture(120, 90)
    found = load(write_images(tmp_path / "a.stoker", [pixels, encode(pixels, "PNG"), encode(pixels)]), [])
    np.testing.assert_array_equal(found[:2], [pixels, pixels])


def test_boxes_have_torchvisions_distribution():
    import torch
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    for size in ((400, 300), (500, 40)):
        image = Image.new("L", size)
        ours = np.array(drawn_boxes([image] * 3000))
        theirs = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (0.75, 4 / 3)) for _ in range(3000)])
        ours = np.column_stack([ours[:, 1], ours[:, 0], ours[:, 3] - ours[:, 1], ours[:, 2] - ours[:, 0]])
        for one, other in zip(np.sort(ours.T), np.sort(theirs.T), strict=True):
            grid = np.arange(501)
            assert np.abs(np.searchsorted(one, grid) - np.searchsorted(other, grid)).max() / 3000 < 0.05


def test_what_the_decoder_cannot_prove_gets_no_index():
    sound = jpeg(80, 80, "4:2:0", restart_marker_rows=1)
    assert build_index(sound) is not None and build_index(sound + b"trailing bytes") is not None
    assert build_index(jpeg(80, 80, "4:2:0", progressive=True)) is None
    assert build_index(encode(picture(80, 80), keep_rgb=True)) is None
    assert build_index(sound.replace(b"\xff\xd1", b"\xff\xd5")) is None
    assert all(build_index(sound[:length]) is None for length in range(len(sound)))
