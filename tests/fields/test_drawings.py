"""Which images are stored as PNG instead of as sample tiles."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import picture

from stoker.fields.image import drawings, pillow
from stoker.fields.tiles.sample_packer import pack_samples


def chosen_png(pixels):
    return drawings.png_of_drawing(pixels, len(pack_samples(pixels)))


def page_of_text(mode, lines=30):
    page = Image.new(mode, (400, 12 * lines), "white")
    for line in range(lines):
        ImageDraw.Draw(page).text((4, 12 * line), "the same words on each line " * 2, fill="black")
    return pillow.pixels_of(page.point(lambda level: 255 * (level > 127)))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_a_drawing_becomes_a_png_of_the_same_pixels(mode):
    pixels = page_of_text(mode)
    png = chosen_png(pixels)
    assert 2 * len(png) <= len(pack_samples(pixels))
    assert np.array_equal(pillow.pixels_of(Image.open(io.BytesIO(png))), pixels)


def test_a_small_saving_is_not_worth_the_slower_decoding():
    pixels = page_of_text("L", lines=3)
    assert 2 * len(pillow.encoded(pillow.image_from(pixels), "PNG")) < len(pack_samples(pixels))
    assert chosen_png(pixels) is None


def test_a_photo_on_a_large_plain_background_stays_tiled():
    pixels = np.full((400, 400, 3), 255, np.uint8)
    pixels[100:250, 100:250] = picture(150, 150)
    assert drawings._is_flat(pixels) and chosen_png(pixels) is None


def test_photos_are_not_even_encoded(monkeypatch, photo_paths):
    monkeypatch.delattr(pillow, "encoded")
    for path in photo_paths[::5]:
        assert chosen_png(pillow.pixels_of(Image.open(path).convert("RGB"))) is None


def test_real_masks_become_pngs(real_data):
    masks = [pillow.pixels_of(Image.open(path)) for path in (real_data / "coco" / "masks").iterdir()]
    assert len(masks) == 20 and all(map(chosen_png, masks))


@pytest.mark.parametrize("shape", [(20000, 1, 1), (1, 20000, 3)])
def test_a_single_row_or_column_of_noise_stays_tiled(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert chosen_png(pixels) is None
