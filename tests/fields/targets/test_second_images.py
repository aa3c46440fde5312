"""Second images and arrays follow their image, at its scale or a larger one."""

import warnings

import numpy as np
import pytest
from support import picture, write
from support.targets import objects

from stoker import Loader, PipelineError, PipelineSpec, UsageError
from stoker import transforms as T
from stoker.fields import BoxField, ImageField, MaskField, NDArrayField
from stoker.fields import decoders as D


def enlarged(pixels, scale):
    return pixels.repeat(scale, 0).repeat(scale, 1)


def write_pairs(path, sizes, scale, **options):
    images = [picture(*size, seed) for seed, size in enumerate(sizes)]
    fields = {"low": ImageField(**options), "high": ImageField(**options)}
    return write(path, fields, [(image, enlarged(image, scale)) for image in images])


def pairs(path, low, high):
    (batch,) = Loader(path, 8, seed=0, pipelines={"low": low, "high": high})
    return batch


WHOLE_PIXELS = [
    T.RandomHorizontalFlip(),
    T.RandomChoice([T.RandomVerticalFlip(1), T.RandomRotation((90, 90)), T.RandomApply([T.RandomTranslate(4)])]),
    T.RandomCrop(12, padding=3, padding_mode="edge"),
]


@pytest.mark.parametrize("codec", ["raw", "tiled"])
@pytest.mark.parametrize(
    "steps",
    [
        [D.RandomCropRGBImageDecoder(16), *WHOLE_PIXELS],
        [D.PaddedRGBImageDecoder(multiple_of=8), T.RandomHorizontalFlip()],
    ],
    ids=["crops", "padded"],
)
def test_a_larger_image_follows_with_its_exact_pixels(tmp_path, steps, codec):
    path = write_pairs(tmp_path / "a.stoker", [(20 + n, 41 - 2 * n) for n in range(8)], 3, codec=codec)
    low, high = pairs(path, steps, [D.FollowingImageDecoder("low", scale=3)])
    np.testing.assert_array_equal(high, low.repeat(3, 1).repeat(3, 2))


@pytest.mark.parametrize(
    "steps",
    [
        [D.RandomCropRGBImageDecoder(16), *WHOLE_PIXELS[:2]],
        [D.PaddedRGBImageDecoder(multiple_of=8), T.RandomZoomOut(), T.RandomHorizontalFlip()],
    ],
    ids=["crops", "padded"],
)
def test_targets_follow_the_larger_image_in_turn(tmp_path, steps):
    fields = {"low": ImageField(), "high": ImageField(), "mask": MaskField(), "boxes": BoxField()}
    samples = [objects(2 * (20 + n), 2 * (30 - n), n, 1) for n in range(8)]
    for sample in samples:
        sample["image"][..., 0] = sample["mask"]
    rows = [(each["image"][::2, ::2], each["image"], each["mask"], each["boxes"]["boxes"]) for each in samples]
    path, pipelines = write(tmp_path / "a.stoker", fields, rows), {"low": steps}
    pipelines["high"] = [D.FollowingImageDecoder(scale=2)]
    with pytest.raises(PipelineError, match=r"'mask' could follow any of 'low', 'high'"):
        Loader(path, 8, pipelines=pipelines)
    pipelines |= {"mask": [D.MaskDecoder("high")], "boxes": [D.BoxDecoder("high")]}
    ((_, high, masks, boxes),) = Loader(path, 8, seed=0, pipelines=pipelines)
    np.testing.assert_array_equal(masks, high[..., 0])
    assert masks.any(axis=(1, 2)).sum() > 4
    for mask, (box,) in zip(masks, boxes, strict=True):
        down, across = np.nonzero(mask)
        extent = [across.min(), down.min(), across.max() + 1, down.max() + 1] if mask.any() else [0] * 4
        np.testing.assert_allclose(box, extent, atol=1e-4)


@pytest.mark.parametrize(
    "decoder", [D.RandomResizedCropRGBImageDecoder(24), D.ResizeRGBImageDecoder(24, letterbox=True)]
)
def test_a_second_image_is_resized_and_warped_as_the_first(tmp_path, decoder):
    steps = [decoder, T.RandomAffine(30, (0.1, 0.1), interpolation="bicubic"), T.RandomResizedCrop(size=20)]
    sizes = [(30 + n, 51 - 2 * n) for n in range(8)]
    np.testing.assert_array_equal(
        *pairs(write_pairs(tmp_path / "a.stoker", sizes, 1), steps, [D.FollowingImageDecoder()])
    )
    low, high = pairs(write_pairs(tmp_path / "b.stoker", sizes, 2), steps, [D.FollowingImageDecoder(scale=2)])
    assert np.abs(high.reshape(8, 20, 2, 20, 2, 3).mean(axis=(2, 4)) - low).mean() < 4


@pytest.mark.parametrize(
    "steps",
    [
        [D.RandomCropRGBImageDecoder(16), *WHOLE_PIXELS],
        [D.SimpleRGBImageDecoder(), T.Resize((60, 80), "nearest"), T.RandomVerticalFlip()],
        [D.ResizeRGBImageDecoder(80, letterbox=True, interpolation="nearest")],
        [D.ShortestSideRGBImageDecoder((30, 60), interpolation="nearest"), T.RandomHorizontalFlip()],
    ],
    ids=["crops", "resize", "letterbox", "varying"],
)
def test_arrays_follow_in_any_dtype_and_layout(tmp_path, steps):
    fields = {
        "image": ImageField(),
        "depth": NDArrayField(np.float32, (60, 80)),
        "bands": NDArrayField(np.uint16, (6, 30, 40), layout="chw"),
    }
    images = [picture(30, 40, seed) for seed in range(8)]
    samples = [
        (i, enlarged(np.float32(i[..., 0] / 8), 2), np.uint16(np.dstack([i, i])).transpose(2, 0, 1)) for i in images
    ]
    pipelines = {"image": steps, "depth": [D.FollowingImageDecoder(scale=2)], "bands": [D.FollowingImageDecoder()]}
    ((image, depth, bands),) = Loader(write(tmp_path / "a.stoker", fields, samples), 8, seed=0, pipelines=pipelines)
    np.testing.assert_array_equal(depth, image[..., 0].repeat(2, 1).repeat(2, 2) / 8)
    np.testing.assert_array_equal(bands, np.tile(image, 2).transpose(0, 3, 1, 2))


def test_sizes_that_do_not_fit_name_the_sample_and_the_cure(tmp_path):
    samples = [(picture(10, 12), picture(20, 24)), (picture(10, 12), picture(21, 24))]
    path = write(tmp_path / "a.stoker", {"low": ImageField(), "high": ImageField()}, samples)
    crop = [D.RandomCropRGBImageDecoder(8)]
    with pytest.raises(PipelineError, match=r"'high'.*sample 0.*\(20, 24\).*needs \(40, 48\)\. Pass scale=2"):
        pairs(path, crop, [D.FollowingImageDecoder(scale=4)])
    with pytest.raises(PipelineError, match=r"sample 1.*\(21, 24\).*needs \(20, 24\).*spare rows"):
        pairs(path, crop, [D.FollowingImageDecoder(scale=2)])
    with pytest.raises(PipelineError, match="let 'high' follow it with scale=2"):
        pairs(path, [D.FollowingImageDecoder()], crop)
    with pytest.raises(UsageError, match="let the larger follow it with scale=4"):
        D.FollowingImageDecoder(scale=0.25)
    with pytest.raises(PipelineError, match=r"past RandAugment.*declare_geometry"):
        pairs(path, [*crop, T.RandAugment()], [D.FollowingImageDecoder(scale=2)])
    fields = {"low": ImageField(), "high": NDArrayField(np.float32, (2, 20, 24))}
    path = write(tmp_path / "b.stoker", fields, [(picture(10, 12), np.zeros((2, 20, 24), np.float32))])
    with pytest.raises(PipelineError, match="Pass layout="):
        pairs(path, crop, [D.FollowingImageDecoder()])
    with pytest.raises(PipelineError, match="Pass scale=2"):
        pairs(path, crop, [D.FollowingImageDecoder(layout="chw")])
    assert pairs(path, crop, [D.FollowingImageDecoder(scale=2, layout="chw")])[1].shape == (1, 2, 16, 16)


def test_a_pair_whose_images_draw_their_own_crops_gets_a_warning_whose_cure_works(tmp_path):
    samples = [(picture(side, 12), picture(2 * side, 24)) for side in (10, 11)]
    path = write(tmp_path / "a.stoker", {"low": ImageField(), "high": ImageField()}, samples)
    crop = [D.RandomCropRGBImageDecoder(8)]
    with pytest.warns(UserWarning, match=r"'high': it seems to be one of a pair.*Decoder\('low', scale=2\)"):
        Loader(path, pipelines={"low": crop, "high": [D.RandomCropRGBImageDecoder(16)]})
    with warnings.catch_warnings(action="error"):
        Loader(path, pipelines={"low": crop, "high": [D.FollowingImageDecoder("low", scale=2)]})
        Loader(path, pipelines={"low": crop, "view": PipelineSpec("low", *crop), "high": None})
