"""`ImageField` with the codecs "tiled" and "tiled-jpeg": what each source becomes, and that nothing of it is lost."""

import io

import numpy as np
import pytest
from PIL import Image
from support import encode, picture, write, write_images
from support.jpeg import jpeg, opened

from stoker import BadSampleError, Dataset, UsageError
from stoker.dataset_format.access.opening import open_storage
from stoker.fields import ImageField
from stoker.fields.image.record import COEFFICIENT_TILES, ENCODED, SAMPLE_TILES
from stoker.fields.jpeg.reading import read_coefficients

PHOTO = picture(90, 120)


def turned(orientation, file_format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(PHOTO, file_format, exif=exif)


def kinds(path):
    return open_storage(path).records(0)["codec"].tolist()


def as_file(path, index):
    return open_storage(path).sample(index).decode(0, Dataset(path).fields["image"].as_file)


SOURCES = {
    "baseline": (encode(PHOTO), COEFFICIENT_TILES),
    "progressive": (encode(PHOTO, progressive=True), COEFFICIENT_TILES),
    "gray": (jpeg(90, 120, "gray"), COEFFICIENT_TILES),
    **{f"orientation {number}": (turned(number), COEFFICIENT_TILES) for number in range(2, 9)},
    "RGB JPEG": (encode(PHOTO, keep_rgb=True), SAMPLE_TILES),
    "tiny JPEG": (jpeg(32, 32, "4:2:0"), SAMPLE_TILES),
    "turned PNG": (turned(6, "PNG"), SAMPLE_TILES),
    **{name: (encode(PHOTO, name), SAMPLE_TILES) for name in ("PNG", "WEBP", "TIFF", "BMP")},
}


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_tiled_gives_pillows_pixels_of_every_source(tmp_path, mode):
    path = write_images(tmp_path / "a.stoker", [data for data, _ in SOURCES.values()], codec="tiled", mode=mode)
    for (name, (data, _)), (image, _) in zip(SOURCES.items(), Dataset(path), strict=True):
        np.testing.assert_array_equal(image, np.atleast_3d(opened(data, mode)), name)
    if mode == "RGB":  # With one channel, these images count as tiny.
        assert kinds(path) == [kind for _, kind in SOURCES.values()]


def test_arrays_and_pil_images_become_sample_tiles_or_jpegs(tmp_path):
    sources = [PHOTO, Image.fromarray(PHOTO), encode(PHOTO, "PNG"), kept := encode(PHOTO, quality=60)]
    lossless = write_images(tmp_path / "a.stoker", sources[:3], codec="tiled")
    assert kinds(lossless) == [SAMPLE_TILES] * 3 and all(np.array_equal(image, PHOTO) for image, _ in Dataset(lossless))
    lossy = write_images(tmp_path / "b.stoker", sources, codec="tiled-jpeg", quality=80)
    assert kinds(lossy) == [COEFFICIENT_TILES] * 4
    for (image, _), expected in zip(Dataset(lossy), [encode(PHOTO, quality=80)] * 3 + [kept], strict=True):
        np.testing.assert_array_equal(image, opened(expected))


def test_a_shrunk_image_is_lossy_only_if_its_source_was(tmp_path):
    sources = [encode(large := picture(300, 400)), encode(large, "PNG"), large]
    tiled, auto = (
        write_images(tmp_path / f"{name}.stoker", sources, codec=name, max_resolution=200) for name in ("tiled", "auto")
    )
    assert kinds(tiled) == [COEFFICIENT_TILES, SAMPLE_TILES, SAMPLE_TILES]
    assert all(np.array_equal(one[0], other[0]) for one, other in zip(Dataset(tiled), Dataset(auto), strict=True))


def test_a_flat_drawing_stays_a_png_and_the_writer_says_so(tmp_path):
    drawing = np.tile(np.repeat(np.random.default_rng(0).integers(0, 256, (1, 50, 3), np.uint8), 10, 1), (400, 1, 1))
    with pytest.warns(UserWarning, match="flat drawings"):
        path = write_images(tmp_path / "a.stoker", [drawing], codec="tiled")
    assert kinds(path) == [ENCODED] and np.array_equal(Dataset(path)[0][0], drawing)


def test_the_exported_jpeg_has_the_sources_coefficients_and_orientation(tmp_path):
    sources = [encode(PHOTO, progressive=True), turned(6)]
    path = write_images(tmp_path / "a.stoker", sources, codec="tiled")
    for index, source in enumerate(sources):
        before, after = read_coefficients(source), read_coefficients(exported := as_file(path, index))
        np.testing.assert_array_equal(before.quantisers, after.quantisers)
        for old, new in zip(before.blocks, after.blocks, strict=True):  # The last column of luma is padding.
            np.testing.assert_array_equal(old[:, :15], new[:, :15])
        assert dict(Image.open(io.BytesIO(exported)).getexif()) == dict(Image.open(io.BytesIO(source)).getexif())


def test_the_bytes_do_not_depend_on_the_number_of_workers(tmp_path):
    samples, fields = [(data,) for data, _ in SOURCES.values()] * 5, {"image": ImageField("tiled")}
    one, two = (write(tmp_path / f"{count}.stoker", fields, samples, num_workers=count) for count in (1, 2))
    assert one.read_bytes() == two.read_bytes()


def test_bad_input_is_named(tmp_path):
    with pytest.raises(BadSampleError, match=r"sample 1.*cut short"):
        write_images(tmp_path / "a.stoker", [encode(PHOTO), encode(PHOTO)[:-900]], codec="tiled")
    with pytest.raises(UsageError, match="JPEG has no alpha channel"):
        ImageField("tiled-jpeg", "RGBA")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_images_give_what_they_give_with_auto(tmp_path, real_data):
    files = [path for path in sorted((real_data / "odd").rglob("*")) if path.is_file() and path.suffix != ".tsv"]
    tiled, auto = (Dataset(write_images(tmp_path / f"{name}.stoker", files, codec=name)) for name in ("tiled", "auto"))
    assert [
        path.name for path, one, other in zip(files, tiled, auto, strict=True) if not np.array_equal(one[0], other[0])
    ] == []
