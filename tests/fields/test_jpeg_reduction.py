"""Large JPEGs that shrink by four or more, whose blocks are decoded at a half or a quarter of their size."""

import numpy as np
import pytest
from PIL import Image
from support import encode, load
from support.jpeg import SAMPLINGS, drawn_boxes, errors, jpeg, on_fast_path, opened

from stoker.fields.decoders import CenterCropRGBImageDecoder, RandomResizedCropRGBImageDecoder


def mosaic(photo_paths, seed, size=(4000, 3000)):
    """Photos at their own resolution, so that it has more fine detail than a camera's picture of this size."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", size)
    for top in range(0, image.height, 250):
        for left in range(0, image.width, 333):
            image.paste(Image.open(photo_paths[rng.integers(len(photo_paths))]).convert("RGB"), (left, top))
    return encode(np.asarray(image), quality=90)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_twelve_megapixels_meet_the_accuracy_figures(photo_paths, tmp_path, interpolation):
    source = mosaic(photo_paths, 0)
    path, images = on_fast_path(tmp_path / "a.stoker", [source] * 16), [opened(source)] * 16
    found = load(path, [RandomResizedCropRGBImageDecoder((224, 224), interpolation=interpolation)])
    method = Image.Resampling[interpolation.upper()]
    wanted = [
        image.crop(box).resize((224, 224), method) for image, box in zip(images, drawn_boxes(images), strict=True)
    ]
    difference = found.astype(np.int16) - np.stack(wanted)
    per_image = np.abs(difference).mean(axis=(1, 2, 3))
    print(f"mean {per_image.mean():.3f}, worst {per_image.max():.3f}, bias {difference.mean():.4f}")
    assert per_image.max() <= 0.75 and abs(difference.mean()) <= 0.1


@pytest.mark.parametrize("size", [(100, 128), (40, 64), (3, 2)])
def test_every_kind_of_jpeg_and_orientation(tmp_path, size):
    rng, sources = np.random.default_rng(1), []
    for number in range(32):
        exif = Image.Exif()
        exif[0x0112] = number % 8 + 1
        options = {"restart_marker_blocks": int(rng.choice([0, 0, 1, 5])), "optimize": number % 3 == 0, "exif": exif}
        sources.append(jpeg(*rng.integers(680, 790, 2), SAMPLINGS[number // 8], number, quality=92, **options))
    images = [opened(source) for source in sources]
    found = load(on_fast_path(tmp_path / "a.stoker", sources), [RandomResizedCropRGBImageDecoder(size, (0.8, 1))])
    difference = np.abs(errors(found, images, drawn_boxes(images, scale=(0.8, 1.0))))
    assert difference.mean(axis=(1, 2, 3)).max() <= 0.75 and difference.max() <= 8


@pytest.mark.parametrize("side", [128, 64])
@pytest.mark.parametrize("quality", [100, 90, 50])
def test_leaping_over_noise_keeps_every_block_in_step(tmp_path, side, quality):
    """At quality 100 blocks are full and so have no end marker. One misread symbol would spoil the rest of its run."""
    rng = np.random.default_rng(0)
    levels = rng.integers(60, 196, (64, 64, 3)).repeat(8, 0).repeat(8, 1)
    strengths = rng.choice([0, 1, 2, 4, 50], (64, 64, 1)).repeat(8, 0).repeat(8, 1)
    pixels = (levels + strengths * rng.uniform(-1, 1, levels.shape)).astype(np.uint8)
    sources = [encode(pixels, quality=quality, subsampling="4:4:4", optimize=optimize) for optimize in (False, True)]
    found = load(on_fast_path(tmp_path / "a.stoker", sources), [CenterCropRGBImageDecoder((side, side), 1.0)])
    assert np.abs(errors(found, [opened(source) for source in sources], [(0, 0, 512, 512)] * 2)).max() <= 4


def test_black_and_white_strokes_keep_their_weight(tmp_path):
    pixels = np.full((1024, 1024, 1), 255, np.uint8)
    pixels[:, np.arange(1024) % 13 < 2] = pixels[np.arange(1024) % 37 < 9] = 0
    source = encode(pixels, quality=95)
    path = on_fast_path(tmp_path / "a.stoker", [source])
    for side in (250, 125):
        difference = errors(load(path, [CenterCropRGBImageDecoder((side, side), 1.0)]), [opened(source)], [None])
        assert abs(difference.mean()) <= 0.5 and np.abs(difference).mean() <= 4.0
