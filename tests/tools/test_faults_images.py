"""A conversion says which bits, bands and frames of its images it does not keep, and its advice keeps them."""

import io
import struct
import sys
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image
from support import encode, picture, write, write_images
from support import sources as source_support
from support.sources import make_tar, pixels, png, put

from stoker import Dataset
from stoker.fields import ImageField, MaskField

convert = source_support.convert

RAMP = np.linspace(0, 1, 6 * 8).reshape(6, 8, 1)
DEEP = {
    "12 bits in a PNG": ((RAMP * 4095).astype(np.uint16), "PNG", "0 to 4095"),
    "12 bits in a TIFF": ((RAMP * 4095).astype(np.uint16), "TIFF", "0 to 4095"),
    "int32": ((RAMP * 255).astype(np.int32), "TIFF", "0 to 255"),
    "floats": (RAMP.astype(np.float32), "TIFF", "0 to 1"),
    "negative floats": ((RAMP * 8 - 5.5).astype(np.float32), "TIFF", "-5.5 to 2.5"),
}


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def deep_colour_png(values):
    """Pillow cannot write these."""
    height, width, bands = values.shape
    header = struct.pack(">2I5B", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff(values, **options):
    file = io.BytesIO()
    pytest.importorskip("tifffile").imwrite(file, values, **options)
    return file.getvalue()


def turned(values, orientation, file_format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(values, file_format, exif=exif)


@pytest.mark.parametrize("name", DEEP)
def test_deep_images_get_their_range_and_a_flag_that_keeps_them(convert, tmp_path, name):
    pytest.importorskip("tifffile")
    values, file_format, span = DEEP[name]
    folder = put(tmp_path / "in", {f"a.{file_format}": encode(values, file_format)})
    warning = convert(folder, "--quiet").err
    assert span in warning and "--column image=array" in warning
    kept = convert(folder, "--column", "image=array")
    assert kept.column(0)[0].dtype == values.dtype and np.array_equal(kept.column(0)[0], values[..., 0])
    assert "warning" not in kept.err


@pytest.mark.parametrize("bands", [2, 3, 4])
def test_16_bit_colour_is_reported_and_kept(convert, tmp_path, bands):
    values = np.random.default_rng(0).integers(0, 4096, (6, 8, bands), np.uint16)
    folder = put(tmp_path / "in", {"a.png": deep_colour_png(values)})
    assert "0 to 4095" in convert(folder).err
    for kind in ("array", "deep"):
        assert np.array_equal(convert(folder, "--column", f"image={kind}").column(0)[0], values)
    with pytest.warns(UserWarning, match=f"dtype='uint16', channels={bands}"):
        write_images(tmp_path / "a.stoker", [folder / "a.png"])


def test_eight_bits_stretched_to_sixteen_lose_nothing_but_one_bit_more_does(convert, tmp_path):
    values = pixels(0)[..., :1].astype(np.uint16) * 257
    assert "warning" not in convert(put(tmp_path / "a", {"a.png": encode(values, "PNG")})).err
    assert "more than 8 bits" in convert(put(tmp_path / "b", {"a.png": encode(values ^ 1, "PNG")})).err


def test_a_depth_map_in_parquet_is_reported_and_kept_whatever_its_size(convert, tmp_path):
    pytest.importorskip("tifffile")
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    depths = [np.full((4 + n, 5 + n, 1), 0.75 + n, np.float32) for n in range(3)]
    files = {"image": [png(n) for n in range(3)], "depth map": [encode(depth, "TIFF") for depth in depths]}
    table = {name: [{"bytes": data, "path": None} for data in column] for name, column in files.items()}
    parquet.write_table(arrow.table(table), tmp_path / "a.parquet")
    warning = convert(tmp_path / "a.parquet", "--workers", 2).err
    assert "0.75 to 2.75" in warning and "--column 'depth map'=array" in warning
    for depth, (_, flat, shape) in zip(
        depths, convert(tmp_path / "a.parquet", "--column", "depth map=array").dataset, strict=True
    ):
        assert np.array_equal(flat.reshape(shape), depth[..., 0])


def test_arrays_come_from_archives_too_and_are_turned_upright(convert, tmp_path):
    files = {f"a/{orientation}.png": turned(pixels(0, 6, 6), orientation, "PNG") for orientation in range(1, 9)}
    archive = make_tar(tmp_path / "a.tgz", files, "gz")
    assert np.array_equal(convert(archive, "--column", "image=array").column(0), convert(archive).column(0))
    assert convert(archive, "--column", "label=array").failed(2, "'label'", "'image'")


@pytest.mark.parametrize("options", [{"planarconfig": "contig"}, {"planarconfig": "contig", "bigtiff": True}], ids=str)
def test_a_tiff_of_13_bands_is_not_called_damaged(convert, tmp_path, options):
    values = np.random.default_rng(0).integers(0, 10000, (6, 8, 13), np.uint16)
    folder = put(tmp_path / "in", {f"{n}.tif": tiff(values, photometric="minisblack", **options) for n in range(2)})
    result = convert(folder)
    assert result.failed(1, "13 bands of 16 bits", "--column image=array")
    assert "damaged" not in result.err and "--skip-bad" not in result.err
    assert np.array_equal(convert(folder, "--column", "image=array").column(0), [values, values])


def test_real_satellite_tiles_are_kept(convert, real_data):
    tifffile = pytest.importorskip("tifffile")
    assert convert(real_data / "eurosat").failed(1, "13 bands", "--column image=array")
    result = convert(real_data / "eurosat", "--column", "image=array")
    assert np.array_equal(result.column(0), [tifffile.imread(real_data / "eurosat" / key) for key in result.keys])


def test_further_bands_and_pages_are_reported_and_kept(convert, tmp_path):
    values = picture(6, 8, channels=4)
    infrared = tiff(values, photometric="rgb", extrasamples=["unspecified"])
    pages = tiff(values.transpose(2, 0, 1), photometric="minisblack")
    frames, file = [Image.fromarray(values[..., band]) for band in range(4)], io.BytesIO()
    frames[0].save(file, "PNG", save_all=True, append_images=frames[1:])
    for number, (data, words) in enumerate([(infrared, "bands"), (pages, "pages"), (file.getvalue(), "frames")]):
        folder = put(tmp_path / str(number), {"a.tif": data})
        assert words in convert(folder, "--quiet").err
        for kind in ("array", "deep"):
            assert np.array_equal(convert(folder, "--column", f"image={kind}").column(0)[0], values)
        with pytest.warns(UserWarning, match="dtype='uint8', channels=4"):
            write_images(tmp_path / "a.stoker", [data])


def stroke(side):
    """A black line on transparent black."""
    values = np.zeros((side, side, 4), np.uint8)
    values[2, :, 3], values[3, :, 3] = 255, 128
    return values


@pytest.mark.parametrize("side", [8, 100])
@pytest.mark.parametrize("form", ["RGBA", "LA", "P"])
def test_transparency_is_reported_and_a_background_fills_it(convert, tmp_path, side, form):
    file = io.BytesIO()
    Image.fromarray(stroke(side)).convert(form).save(file, "PNG")
    folder = put(tmp_path / "in", {"a.png": file.getvalue()})
    result = convert(folder)
    assert "--background" in result.err and not result.column(0)[0].any()
    filled = convert(folder, "--background", "white")
    assert filled.column(0)[0][:5, 0, 0].tolist() == [255, 255, 0, 127, 255] and "warning" not in filled.err


def test_an_opaque_alpha_channel_is_no_loss_and_a_background_is_checked(convert, tmp_path):
    data = encode(np.dstack([picture(100, 100), np.full((100, 100), 255, np.uint8)]), "PNG")
    folder = put(tmp_path / "in", {"a.png": data})
    plain = convert(folder)
    assert "warning" not in plain.err
    assert convert(folder, "--background", "0,0,0").path.read_bytes() == plain.path.read_bytes()
    assert convert(folder, "--background", "whit").failed(2, "'whit'", "colour")


def test_a_background_keeps_the_orientation(tmp_path):
    path = write_images(tmp_path / "a.stoker", [turned(stroke(100), 3, "PNG"), stroke(100)], background=(0, 0, 255))
    upside_down, plain = (image for image, _ in Dataset(path))
    assert np.array_equal(upside_down[::-1], plain) and plain[0, 0].tolist() == [0, 0, 255]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_writer_gives_the_same_as_warnings(tmp_path, workers):
    deep = [encode(np.full((4, 4, 1), level, np.uint16), "PNG") for level in (5, 900)]
    images = [pixels(0), stroke(8), *deep, encode(picture(100, 100), progressive=True)]
    with pytest.warns(UserWarning) as caught:
        write(tmp_path / "a.stoker", {"photo": ImageField()}, images, num_workers=workers)
    transparent, scaled, slow = (str(warning.message) for warning in caught if "photo" in str(warning.message))
    assert "sample 1" in transparent and "background='white'" in transparent
    assert "5 to 900" in scaled and ": 2, such as sample 2" in scaled and "dtype='uint16', channels=1" in scaled
    assert "progressive" in slow and "codec=" in slow


def test_the_summary_says_why_each_image_is_slow(convert, tmp_path):
    photo, file = picture(100, 100), io.BytesIO()
    Image.fromarray(photo).convert("CMYK").save(file, "JPEG")
    files = {"p.jpg": encode(photo, progressive=True), "c.jpg": file.getvalue(), "w.webp": encode(photo, "WEBP")}
    lines = convert(put(tmp_path / "in", files | {"fast.jpg": encode(photo)})).out.splitlines()
    for name, reason in {"p.jpg": "progressive", "c.jpg": "CMYK", "w.webp": "WEBP"}.items():
        assert any(name in line and reason in line for line in lines)


@pytest.mark.parametrize(("orientation", "width"), [(2, 8), (3, 8), (4, 8), (6, 6)])
def test_a_mask_beside_a_turned_photo_gets_the_advice(convert, tmp_path, orientation, width):
    mask = encode(pixels(1, 6, width)[..., :1], "PNG")
    put(tmp_path, {"images/a.jpg": turned(pixels(0, 6, width), orientation), "masks/a.png": mask})
    put(tmp_path, {"list.csv": b"path,mask\nimages/a.jpg,masks/a.png\n"})
    for source in ([tmp_path / "images", "--masks", tmp_path / "masks"], [tmp_path / "list.csv"]):
        assert "without regard to EXIF, pass --no-orientation" in convert(*source).err
        assert "EXIF" not in convert(*source, "--no-orientation").err


def test_a_mask_that_is_evidently_upright_gets_no_warning_but_an_unturned_one_does(tmp_path):
    fields, photo = {"mask": MaskField(), "image": ImageField()}, turned(pixels(0), 6)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write(tmp_path / "a.stoker", fields, [(np.zeros((8, 6), int), photo)])
    with pytest.warns(UserWarning, match="apply_orientation=False"):
        write(tmp_path / "b.stoker", fields, [(np.zeros((6, 8), int), photo)])


@pytest.mark.parametrize(("kind", "start"), [(b"iCCP", b"name\0\0"), (b"zTXt", b"a\0\0"), (b"iTXt", b"a\0\1\0\0\0")])
@pytest.mark.parametrize("at", [33, -12])
def test_a_png_with_large_metadata_is_read(convert, tmp_path, kind, start, at):
    data = encode(picture(100, 100), "PNG")
    data = data[:at] + chunk(kind, start + zlib.compress(b"a" * 1_200_000)) + data[at:]
    result = convert(put(tmp_path / "in", {"a.png": data}))
    assert np.array_equal(result.column(0)[0], picture(100, 100)) and "over a megabyte" in result.out


def test_heic_is_read_through_its_extra_and_loads_without_it(convert, tmp_path, monkeypatch):
    heif, file = pytest.importorskip("pillow_heif"), io.BytesIO()
    heif.from_pillow(Image.fromarray(picture(96, 128))).save(file, quality=90)
    folder, expected = put(tmp_path / "in", {"a.HEIC": file.getvalue()}), np.array(heif.open_heif(file))
    result = convert(folder)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert np.array_equal(result.column(0)[0], expected)
    assert convert(folder).failed(1, 'pip install "stoker[heic]"')
