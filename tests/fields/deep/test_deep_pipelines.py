"""Decoders and transforms on deep images: against NumPy, against Pillow's floats, and against the 8-bit kernels."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import load, picture, write, write_images
from support.deep import bands, by_band, write_deep
from support.geometry import IGNORE, load_scenes, scene, write_scenes
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from stoker import AspectBucketOrder, CorruptDatasetError, Dataset, Loader, Mix, PipelineError, PipelineSpec
from stoker import transforms as T
from stoker.fields import ImageField, IntField, NDArrayField
from stoker.fields import decoders as D

KINDS = [("uint16", 13), ("float32", 1), ("float32", 9), ("uint8", 5), ("uint16", 300)]
MEAN, STD = np.arange(13) * 1000.0, np.arange(1, 14) * 500.0
kinds = pytest.mark.parametrize(("dtype", "channels"), KINDS)


def bits(values):
    return np.ascontiguousarray(values).view(np.uint8)


def assert_close(found, expected):
    """Sums of float32 in another order may round an integer the other way."""
    assert found.dtype == expected.dtype and found.shape == expected.shape
    errors = np.abs(found.astype(np.float64) - expected)
    assert errors.max() <= (1e-3 if found.dtype.kind == "f" else 1)
    assert errors.sum() <= 1 + 0.03 * errors.size


def quarter_turn(interpolation="nearest"):
    return T.RandomRotation((90, 90), interpolation, expand=True)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    images = [bands(40 + 9 * number, 100 - 7 * number, number) for number in range(7)]
    return write_deep(tmp_path_factory.mktemp("deep") / "scenes.stoker", images)


@kinds
def test_crops_flips_and_quarter_turns_keep_every_bit(tmp_path, dtype, channels):
    """Random bits include infinities, negative zeros and NaNs with payloads."""
    size = 37 * 70 * channels * np.dtype(dtype).itemsize
    image = np.random.default_rng(0).integers(0, 256, size, np.uint8).view(dtype).reshape(37, 70, channels)
    path, flip = write_deep(tmp_path / "a.stoker", [image]), T.RandomHorizontalFlip(1)
    for operations, expected in [
        ([], image),
        ([flip], image[:, ::-1]),
        ([T.RandomVerticalFlip(1), flip], image[::-1, ::-1]),
        ([T.CenterCrop((21, 30))], image[8:29, 20:50]),
        ([quarter_turn()], np.rot90(image)),
        ([quarter_turn("bicubic")], np.rot90(image)),
        ([T.RandomRotation((180, 180), "bilinear")], image[::-1, ::-1]),
        ([flip, T.ToTorchImage(channels_last=False)], image[:, ::-1].transpose(2, 0, 1)),
    ]:
        found = load(path, [D.SimpleRGBImageDecoder(), *operations])[0]
        assert found.shape == expected.shape and np.array_equal(bits(found), bits(expected)), operations
    for top, left, height, width in [(0, 0, 1, 1), (15, 31, 2, 2), (17, 33, 20, 37), (36, 69, 1, 1)]:
        padding = T.Pad((-left, -top, left + width - 70, top + height - 37))
        assert np.array_equal(bits(load(path, [padding])[0]), bits(image[top : top + height, left : left + width]))


def test_a_random_crop_is_where_the_geometry_says(scenes):
    pipelines = {"image": [D.RandomCropRGBImageDecoder((20, 33))], "box": [D.GeometryDecoder(values="crop_box")]}
    ((crops, boxes),) = Loader(scenes, 7, seed=0, pipelines=pipelines)
    assert len({tuple(box) for box in boxes.tolist()}) == 7
    for (image,), crop, (top, left, _, _) in zip(Dataset(scenes), crops, boxes.astype(int), strict=True):
        assert np.array_equal(crop, image[top : top + 20, left : left + 33])


@kinds
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_resizes_and_rotations_are_pillows(tmp_path, dtype, channels, interpolation):
    image, method = bands(45, 70, 1, min(channels, 20), dtype), Image.Resampling[interpolation.upper()]
    path = write_deep(tmp_path / "a.stoker", [image])
    for size in [(17, 23), (90, 101), (45, 12), (2, 70), (1, 1)]:
        expected = by_band(lambda band, size=size: band.resize(size[::-1], method), image)
        found = load(path, [D.ResizeRGBImageDecoder(size, interpolation=interpolation)])[0]
        assert_close(found, expected)
        assert np.array_equal(load(path, [T.Resize(size, interpolation)])[0], found)
    expected = by_band(lambda band: functional.rotate(band, 25, method, fill=7), image)
    found = load(path, [T.RandomRotation((25, 25), interpolation, fill=7)])[0]
    if interpolation == "nearest":  # Pillow adds up rounded steps, which moves a few points over a pixel's edge.
        assert (found != expected).any(axis=2).mean() < 0.002
    else:
        assert_close(found, expected)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_nan_spreads_only_to_the_outputs_that_weigh_it(tmp_path, interpolation):
    image, marked = bands(30, 40, 0, 2, "float32"), np.zeros((30, 40, 2), np.float32)
    image[11, 17, 1], marked[11, 17, 1] = np.nan, 1
    path = write_deep(tmp_path / "a.stoker", [image, marked])
    for step in [T.Resize((13, 17), interpolation), T.Resize((61, 83), interpolation)]:
        found, weights = load(path, [step])
        assert np.array_equal(np.isnan(found), weights != 0) and weights.any()
    found, weights = load(path, [T.RandomRotation((33, 33), interpolation)])
    assert np.array_equal(np.isnan(found), weights != 0) and weights.any()


@pytest.mark.parametrize(
    "operations",
    [
        [D.RandomResizedCropRGBImageDecoder(24, interpolation="random"), T.RandomHorizontalFlip()],
        [D.CenterCropRGBImageDecoder(24), T.RandomResizedCrop(size=20)],
        [D.ResizeCenterCropRGBImageDecoder(24, 30, interpolation="nearest"), T.RandomHorizontalFlip()],
        [D.ResizeRGBImageDecoder(32, letterbox=True, fill=99), T.RandomHorizontalFlip()],
        [D.RandomCropRGBImageDecoder(64, pad_if_needed=True, fill=99), T.RandomHorizontalFlip()],
        [D.RandomCropRGBImageDecoder(20, resize_size=27), T.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 5, "bilinear", 9)],
        [D.PaddedRGBImageDecoder(multiple_of=8), T.RandomHorizontalFlip(), T.ToTorchImage(channels_last=False)],
        [D.ShortestSideRGBImageDecoder((20, 30), 50), T.RandomVerticalFlip(), T.RandomHorizontalFlip()],
        [D.PaddedRGBImageDecoder(), T.ScaleJitter(48, (0.3, 2)), T.FixedSizeCrop(40, fill=99)],
        [D.BucketRGBImageDecoder(random_crop=True)],
        [D.PatchRGBImageDecoder(4, 30)],
    ],
    ids=lambda operations: "-".join(type(operation).__name__ for operation in operations),
)
def test_each_decoder_makes_the_draws_that_it_makes_for_8_bits(tmp_path, operations):
    images = [picture(40 + 9 * number, 100 - 7 * number, number) for number in range(6)]
    paths = write_images(tmp_path / "a.stoker", images), write_deep(tmp_path / "b.stoker", list(map(np.uint16, images)))
    options = {}
    if isinstance(operations[0], D.BucketRGBImageDecoder):
        options["order"] = AspectBucketOrder("image", sizes=[(16, 32), (32, 24)])
    loaders = (Loader(path, 3, seed=0, drop_last=False, pipelines={"image": operations}, **options) for path in paths)
    for shallow, deep in zip(*loaders, strict=True):
        assert deep[0].dtype == np.uint16 and np.abs(deep[0].astype(int) - shallow[0]).max() <= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels_last", [True, False])
def test_normalising_is_compiled_and_the_same_fused_or_not(scenes, dtype, channels_last):
    crop = [D.ResizeRGBImageDecoder((30, 37), letterbox=True, fill=60000), T.RandomHorizontalFlip()]
    finish = [T.ToTensor(), T.ToTorchImage(channels_last), T.NormalizeImage(MEAN, STD, dtype)]
    fused, apart = (
        Loader(scenes, 7, seed=0, pipelines={"image": [*crop, *between, *finish]}) for between in ([], [T.Pad(0)])
    )
    assert "RandomHorizontalFlip + NormalizeImage" in fused.explain()
    found, expected = next(iter(fused))[0], torch.tensor((load(scenes, crop) - MEAN) / STD).permute(0, 3, 1, 2)
    assert torch.equal(found, next(iter(apart))[0]) and found.is_contiguous() != channels_last
    torch.testing.assert_close(found, expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_nans_and_infinities_survive_normalising(tmp_path, dtype):
    image = np.array([[[np.inf], [-np.inf], [np.nan], [5], [0]]], np.float32)
    image.view(np.uint32)[0, 4] = 0x7FFFFFFF  # Rounding this NaN's bits as a number's would give a zero.
    operations = [T.NormalizeImage(1, 2, dtype), T.ToTensor()]
    ((found,),) = Loader(write_deep(tmp_path / "a.stoker", [image]), pipelines={"image": operations})
    np.testing.assert_array_equal(found.float().ravel(), [np.inf, -np.inf, np.nan, 2, np.nan])


def test_values_do_not_depend_on_threads_batch_size_or_ranks(scenes):
    turn = T.RandomApply([T.RandomRotation(40, "bilinear")])
    operations = [D.RandomResizedCropRGBImageDecoder(21), T.RandomHorizontalFlip(), turn, T.NormalizeImage(MEAN, STD)]
    expected = load(scenes, operations, batch_size=7, num_workers=1)
    for batch_size, num_workers in [(1, 2), (3, 4)]:
        found = load(scenes, operations, batch_size=batch_size, num_workers=num_workers, drop_last=False)
        assert np.array_equal(found, expected)
    for rank in range(2):
        found = load(scenes, operations, batch_size=1, distributed=True, rank=rank, world_size=2)
        assert np.array_equal(found[:3], expected[rank::2][:3])


def test_masks_and_boxes_follow_a_deep_image_as_they_do_any_other(tmp_path):
    samples = [scene(50, 60 + number, number) for number in range(4)]
    deep = [(np.dstack([mask] * 5).astype(np.uint16) * 1000, mask, boxes) for _, mask, boxes in samples]
    turn = T.RandomApply([T.RandomRotation((90, 90))])
    operations = [D.RandomCropRGBImageDecoder(32), T.RandomHorizontalFlip(), turn, T.RandomVerticalFlip()]
    expected = load_scenes(write_scenes(tmp_path / "a.stoker", samples), operations)
    found = load_scenes(write_scenes(tmp_path / "b.stoker", deep, dtype="uint16", channels=5), operations)
    assert all(np.array_equal(found[name], expected[name]) for name in ("mask", "boxes", "valid"))
    assert np.array_equal(found["image"][..., 4] // 1000, found["mask"]) and IGNORE not in found["mask"]


def test_a_depth_map_follows_a_photo(tmp_path):
    photos = [picture(40, 50 + 3 * number, number) for number in range(4)]
    fields = {"image": ImageField("raw"), "depth": ImageField(dtype="float32", channels=1)}
    path = write(tmp_path / "a.stoker", fields, [(photo, photo[..., 0] / 4) for photo in photos])
    moves = [D.RandomResizedCropRGBImageDecoder(24), T.RandomHorizontalFlip(), T.RandomRotation(30, "bilinear")]
    pipelines = {
        "image": moves,
        "depth": [D.FollowingImageDecoder(fill=np.nan)],
        "smooth": PipelineSpec("depth", D.FollowingImageDecoder(interpolation="bilinear")),
    }
    ((images, depths, smooth),) = Loader(path, 4, seed=0, pipelines=pipelines)
    assert np.abs(smooth * 4 - images[..., :1]).max() < 2
    assert np.array_equal(np.isnan(depths[..., 0]), ~images.any(axis=3)) and np.isnan(depths).any()
    assert np.array_equal(np.nan_to_num(depths * 4) % 1, np.zeros_like(depths))  # Nothing was blended.


def test_an_array_of_floats_is_resized_as_a_deep_image_is(tmp_path):
    image = bands(30, 40, 0, 2, "float32")
    array = write(tmp_path / "a.stoker", {"image": NDArrayField(np.float32, image.shape)}, [(image,)])
    operations = [T.Resize((20, 21)), T.RandomRotation(20, "bilinear")]
    assert np.array_equal(load(array, operations), load(write_deep(tmp_path / "b.stoker", [image]), operations))


def test_erasing_and_mixing_work_on_them(tmp_path):
    fields = {"image": ImageField(dtype="uint16", channels=13), "label": IntField()}
    path = write(tmp_path / "a.stoker", fields, [(np.full((8, 8, 13), 1000 * n, np.uint16), n) for n in range(2)])
    assert (load(path, [T.Cutout(4, 60000)]) == 60000).mean() == 0.25
    assert (load(path, [T.RandomErasing(1, value=60000)]) == 60000).any()
    with pytest.raises(PipelineError, match="after NormalizeImage"):
        load(path, [T.MixUp(num_classes=2)], batch_size=2)
    assert 0 < load(path, [T.NormalizeImage(0, 1000), T.MixUp(alpha=50, num_classes=2)], batch_size=2).min() < 0.5


def test_a_mixture_of_files_gives_each_ones_values(tmp_path):
    images = [bands(20, 30 + number, number) for number in range(2)]
    paths = [write_deep(tmp_path / f"{number}.stoker", [image]) for number, image in enumerate(images)]
    found = load(Mix(dict.fromkeys(paths, 1)), [D.RandomCropRGBImageDecoder((20, 30))], batch_size=2)
    assert {crop.tobytes() for crop in found} - {images[1][:, 1:].tobytes(), images[1][:, :30].tobytes()} == {
        images[0].tobytes()
    }


def test_a_crop_reads_only_the_tiles_under_it(tmp_path):
    path = write_deep(tmp_path / "a.stoker", [image := bands(160, 160)])
    data = bytearray(path.read_bytes())
    data[10_000] ^= 1  # In the first tiles.
    path.write_bytes(data)
    assert np.array_equal(load(path, [D.CenterCropRGBImageDecoder(32, 0.2)])[0], image[64:96, 64:96])
    with pytest.raises(CorruptDatasetError, match=r"sample 0.*checksum"):
        load(path, [D.SimpleRGBImageDecoder()])


@pytest.mark.parametrize(
    ("step", "message", "cure"),
    [
        (T.ColorJitter(0.2), "8-bit gray or colour.*uint16.*PythonTransform", [T.PythonTransform(lambda x: x // 2)]),
        (T.RandAugment(), "8-bit gray or colour.*Leave it out", []),
        (T.GaussianBlur(3), "8-bit gray or colour.*Leave it out", []),
        (T.NormalizeImage(0.5, 0.2), "scale=65535", [T.NormalizeImage(0.5, 0.2, scale=65535)]),
        (T.NormalizeImage([9] * 3, [9] * 3), "3 and 3 values.*13 channels", [T.NormalizeImage(MEAN, STD)]),
        (T.RandomRotation(5, fill=-1), "-1.*does not fit in uint16", [T.RandomRotation(5, fill=65535)]),
        (T.RandomRotation(5, fill=np.nan), "nan.*does not fit in uint16", [T.Convert("f4"), T.Pad(1, np.nan)]),
        (T.Mosaic(), "interpolation='nearest'", [T.Mosaic(interpolation="nearest")]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_step_that_makes_no_sense_is_refused_with_a_cure(scenes, step, message, cure):
    with pytest.raises(PipelineError, match=f"'image', {type(step).__name__}: .*{message}"):
        load(scenes, [D.CenterCropRGBImageDecoder(16), step])
    assert len(load(scenes, [D.CenterCropRGBImageDecoder(16), *cure])) == 7


def test_a_compose_for_8_bits_is_refused(scenes):
    """Its ToDtype would divide by 255, where torchvision divides uint16 by 65535."""
    steps = v2.Compose([v2.RandomCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    with pytest.raises(PipelineError, match=r"from_torchvision.*8-bit.*uint16.*List the operations"):
        load(scenes, T.from_torchvision(steps))
