"""What `ImageField` accepts, and how it stores it."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import encode, load, picture, write, write_images

from stoker import Dataset, StokerError
from stoker.dataset_format.access.opening import open_storage
from stoker.fields import ImageField, RGBImageField
from stoker.fields.decoders import SimpleRGBImageDecoder
from stoker.fields.image.record import ENCODED, INDEXED_JPEG, RAW

PHOTO, TINY = picture(140, 180), picture(32, 32)
MODES = {"L": 1, "RGB": 3, "RGBA": 4}


def stored(path):
    """Each image's codec and bytes."""
    storage = open_storage(path)
    samples = [storage.sample(index) for index in range(len(storage))]
    return [(int(s.record(0)["codec"]), s.read(s.record(0)["data_ptr"]).tobytes()) for s in samples]


def codecs(path):
    return [codec for codec, _ in stored(path)]


def by_pillow(data, mode="RGB"):
    return np.atleast_3d(np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)))


def turned(pixels, orientation, file_format="JPEG", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(pixels, file_format, exif=exif, **options)


def error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("mode", MODES)
def test_one_file_mixes_all_three_kinds_of_storage(tmp_path, mode):
    see_through = picture(140, 180, channels=4)
    sources = [
        PHOTO,
        encode(PHOTO),
        encode(PHOTO[..., :1]),
        encode(PHOTO, progressive=True),
        encode(see_through, "PNG"),
    ]
    path = write_images(tmp_path / "a.stoker", sources, mode=mode)
    assert codecs(path) == [RAW, INDEXED_JPEG, INDEXED_JPEG, ENCODED, ENCODED]
    assert [data for _, data in stored(path)[1:]] == sources[1:]
    batch = load(path, [SimpleRGBImageDecoder()])
    for index, source in enumerate([encode(PHOTO, "PNG"), *sources[1:]]):
        np.testing.assert_array_equal(Dataset(path)[index][0], by_pillow(source, mode))
        assert error(batch[index], by_pillow(source, mode)) <= (0.75 if index in (1, 2) else 0)


def test_images_of_up_to_16_kib_are_stored_as_pixels(tmp_path):
    sources = [encode(picture(128, width, channels=1)) for width in (128, 129)]
    assert codecs(write_images(tmp_path / "a.stoker", sources, mode="L")) == [RAW, INDEXED_JPEG]


def test_every_form_of_input_gives_the_same_pixels(tmp_path):
    data = encode(TINY, "PNG")
    (tmp_path / "é x.png").write_bytes(data)
    forms = [data, bytearray(data), memoryview(data), tmp_path / "é x.png", str(tmp_path / "é x.png")]
    forms += [Image.open(io.BytesIO(data)), Image.fromarray(TINY), TINY, TINY.tolist(), torch.from_numpy(TINY)]
    forms += [np.asfortranarray(TINY), TINY[::-1].copy()[::-1], np.repeat(TINY, 2, axis=1)[:, ::2]]
    for image, _ in Dataset(write_images(tmp_path / "a.stoker", forms)):
        np.testing.assert_array_equal(image, TINY)


def test_channels_may_come_first(tmp_path):
    planes = torch.from_numpy(PHOTO).permute(2, 0, 1)
    np.testing.assert_array_equal(Dataset(write_images(tmp_path / "a.stoker", [planes], layout="chw"))[0][0], PHOTO)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 1), (9, 7, 3), (9, 7, 4)])
def test_arrays_are_converted_to_the_mode_as_pillow_converts(tmp_path, mode, shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    image, _ = Dataset(write_images(tmp_path / "a.stoker", [pixels], mode=mode))[0]
    np.testing.assert_array_equal(image, by_pillow(encode(np.atleast_3d(pixels), "PNG"), mode))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (TINY / 255, "dtype='float32', channels=3"),
        (torch.zeros(4, 4, 3, dtype=torch.bfloat16), "dtype='float32', channels=3"),
        (TINY.astype(np.int64), "uint8, not int64"),
        (TINY.transpose(2, 0, 1), "layout='chw'"),
        (TINY[:0], r"\(0, 32, 3\)"),
        (np.frombuffer(encode(TINY), np.uint8), r"bytes\(array\)"),
        (None, "NoneType"),
        ("missing.jpg", "cannot read missing.jpg"),
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode(PHOTO)[:40], "cut short"),
        (encode(PHOTO)[:-500], "cut short"),
        (encode(PHOTO, progressive=True)[:-500], "cut short"),
        (encode(PHOTO, "PNG")[:-500], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_sample_and_field(tmp_path, value, words):
    with pytest.raises(StokerError, match=f"sample 1, field 'image'.*{words}"):
        write_images(tmp_path / "a.stoker", [TINY, value])
    assert not list(tmp_path.iterdir())


def test_the_type_is_told_by_content_and_a_cut_file_by_its_path(tmp_path):
    (tmp_path / "really_png.jpg").write_bytes(encode(PHOTO, "PNG"))
    (tmp_path / "cut.jpg").write_bytes(encode(PHOTO)[:2000])
    path = write_images(tmp_path / "a.stoker", [tmp_path / "really_png.jpg"])
    np.testing.assert_array_equal(Dataset(path)[0][0], PHOTO)
    with pytest.raises(StokerError, match=r"cut\.jpg.*cut short"):
        write_images(tmp_path / "b.stoker", [tmp_path / "cut.jpg"])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_baseline_jpeg_comes_out_upright_on_the_fast_path(tmp_path, orientation):
    source = turned(picture(141, 179), orientation)
    path = write_images(tmp_path / "a.stoker", [source])
    assert stored(path) == [(INDEXED_JPEG, source)]
    np.testing.assert_array_equal(Dataset(path)[0][0], by_pillow(source))
    assert error(load(path, [SimpleRGBImageDecoder()])[0], by_pillow(source)) <= 0.75


@pytest.mark.parametrize("options", [{}, {"codec": "raw"}, {"codec": "jpeg"}, {"max_resolution": 90}], ids=str)
@pytest.mark.parametrize("apply", [True, False])
def test_orientation_is_applied_once_or_not_at_all(tmp_path, options, apply):
    sources = [turned(PHOTO, 6), turned(PHOTO, 6, "PNG"), turned(PHOTO, 6, progressive=True), turned(PHOTO, 6, "WEBP")]
    sources.append(Image.open(io.BytesIO(sources[0])))
    expected = Image.fromarray(np.rot90(PHOTO, -1) if apply else PHOTO).reduce(2 if "max_resolution" in options else 1)
    for image, _ in Dataset(write_images(tmp_path / "a.stoker", sources, apply_orientation=apply, **options)):
        assert error(image, np.asarray(expected)) < 8


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("side", [16, 256])
def test_16_bit_gray_is_scaled_and_not_clipped(tmp_path, file_format, side):
    levels = np.linspace(0, 65535, side * side).astype(np.uint16).reshape(side, side, 1)
    path = write_images(tmp_path / "a.stoker", [encode(levels, file_format)])
    expected = np.rint(levels / 257).repeat(3, axis=2)
    np.testing.assert_array_equal(Dataset(path)[0][0], expected)
    np.testing.assert_array_equal(load(path, [SimpleRGBImageDecoder()])[0], expected)


def test_a_shrunk_image_is_lossy_only_if_its_source_was(tmp_path):
    large, small = picture(200, 300), encode(picture(100, 150))
    lossless = [encode(large, "PNG"), encode(large, "WEBP", lossless=True), large]
    path = write_images(
        tmp_path / "a.stoker", [*lossless, encode(large), encode(large, "WEBP"), small], max_resolution=150
    )
    assert codecs(path) == [ENCODED, ENCODED, RAW, INDEXED_JPEG, INDEXED_JPEG, INDEXED_JPEG]
    assert stored(path)[5][1] == small
    expected = np.asarray(Image.fromarray(large).resize((150, 100), Image.Resampling.LANCZOS))
    errors = [error(Dataset(path)[index][0], expected) for index in range(5)]
    assert errors[:3] == [0, 0, 0]
    assert max(errors) < 6


def test_a_huge_jpeg_shrinks_as_if_decoded_whole(tmp_path):
    source = turned(np.asarray(Image.fromarray(PHOTO).resize((1203, 901))), 8)
    image, _ = Dataset(write_images(tmp_path / "a.stoker", [source], codec="raw", max_resolution=80))[0]
    expected = Image.fromarray(by_pillow(source)).resize((60, 80), Image.Resampling.LANCZOS)
    assert error(image, np.asarray(expected)) <= 0.75


def test_the_jpeg_codec_keeps_baseline_files_and_puts_all_else_on_the_fast_path(tmp_path):
    sources = [encode(PHOTO), encode(PHOTO, progressive=True), encode(PHOTO, "PNG"), PHOTO, TINY, TINY[:1, :1]]
    path = write_images(tmp_path / "a.stoker", sources, codec="jpeg")
    assert codecs(path) == [INDEXED_JPEG] * 6
    assert stored(path)[0][1] == sources[0]
    poor = write_images(tmp_path / "b.stoker", [PHOTO], codec="jpeg", quality=20)
    assert error(Dataset(path)[3][0], PHOTO) < error(Dataset(poor)[0][0], PHOTO)


@pytest.mark.parametrize(
    "options",
    [{"codec": "png"}, {"mode": "CMYK"}, {"quality": 0}, {"max_resolution": 0}, {"codec": "jpeg", "mode": "RGBA"}],
)
def test_wrong_options_are_named(options):
    with pytest.raises(StokerError, match=next(iter(options))):
        ImageField(**options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [RAW, RAW]),
        ({"write_mode": "jpg"}, [INDEXED_JPEG, INDEXED_JPEG]),
        ({"write_mode": "smart"}, [RAW, RAW]),
        ({"write_mode": "smart", "smart_threshold": TINY.nbytes}, [RAW, INDEXED_JPEG]),
        ({"write_mode": "smart", "smart_threshold": TINY.nbytes, "max_resolution": 32}, [RAW, RAW]),
        ({"write_mode": "proportion", "compress_probability": 0}, [RAW, RAW]),
        ({"write_mode": "proportion", "compress_probability": 1}, [INDEXED_JPEG, INDEXED_JPEG]),
    ],
)
def test_ffcv_write_modes(tmp_path, options, expected):
    assert codecs(write(tmp_path / "a.stoker", {"image": RGBImageField(**options)}, [TINY, PHOTO])) == expected


def test_a_proportion_is_compressed_whatever_the_workers(tmp_path):
    images = [np.full((8, 8, 3), (level % 256, level // 256, 0), np.uint8) for level in range(400)]
    fields = {"image": RGBImageField("proportion", compress_probability=0.25)}
    one, three = (write(tmp_path / f"{count}.stoker", fields, images, num_workers=count) for count in (1, 3))
    assert one.read_bytes() == three.read_bytes()
    assert abs(codecs(one).count(INDEXED_JPEG) - 100) < 3 * np.sqrt(400 * 0.25 * 0.75)


def test_ffcv_field_rounds_sizes_down_and_leaves_pil_images_unturned(tmp_path):
    image = Image.open(io.BytesIO(turned(PHOTO, 6)))
    path = write(tmp_path / "a.stoker", {"image": RGBImageField(max_resolution=100)}, [image])
    assert Dataset(path)[0][0].shape == (77, 100, 3)
