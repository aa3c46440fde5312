"""Clips go through every image decoder and transform, and each frame comes out as the same image would."""

import inspect

import numpy as np
import pytest
import torch
from support import MEAN, STD, write
from support.video import moving_frames
from torchvision.transforms import v2

from stoker import AspectBucketOrder, Loader, PipelineError, PipelineSpec, UsageError
from stoker import transforms as T
from stoker.fields import BoxField, ImageField, IntField, KeypointField, MaskField, VideoField
from stoker.fields import decoders as D

SIZES = [(40, 56), (32, 24), (24, 64), (40, 56)]
VIDEOS = [moving_frames(2, *size, seed=number) for number, size in enumerate(SIZES)]
TARGETS = {"boxes": BoxField(), "mask": MaskField(), "points": KeypointField(["nose"]), "goal": ImageField("tiled")}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The videos, and then a file of images for each of their two frames. All have the same other fields."""
    folder = tmp_path_factory.mktemp("clips")

    def file_of(name, field, part):
        samples = [
            (video[part], label, [[4, 4, 20, 20]], video[0, ..., 0] // 64, [[9, 9, 2]], video[0, ::-1])
            for label, video in enumerate(VIDEOS)
        ]
        return write(folder / name, {"video": field, "label": IntField(), **TARGETS}, samples, classes=list("abcd"))

    return file_of("v", VideoField(), ...), *(file_of(str(time), ImageField("tiled"), time) for time in range(2))


def batch_of(path, steps, others=(), **options):
    pipelines = {**dict.fromkeys(TARGETS), **dict(others), "video": steps}
    with Loader(path, 4, num_workers=2, seed=1, as_dict=True, pipelines=pipelines, **options) as loader:
        return {name: np.asarray(value) for name, value in next(iter(loader)).items()}


def assert_like_images(files, steps, others=(), time_axis=1, **options):
    clips = batch_of(files[0], [D.ClipDecoder(steps[0], 2), *steps[1:]], others, **options)
    for time in range(2):
        images = batch_of(files[1 + time], steps, others, **options)
        np.testing.assert_equal(clips | {"video": clips["video"].take(time, time_axis)}, images)


def add_noise(image, rng):
    return image ^ rng.integers(0, 8, image.shape, np.uint8)


DECODERS = [
    D.BucketRGBImageDecoder(random_crop=True),
    D.CenterCropRGBImageDecoder(16),
    D.CustomCropRGBImageDecoder(16, lambda height, width, index: (np.random.randint(9), index, 12, 14)),
    D.PaddedRGBImageDecoder(multiple_of=8),
    D.PatchRGBImageDecoder(8, 12),
    D.RandomCropRGBImageDecoder(16),
    D.RandomResizedCropRGBImageDecoder(16, interpolation="random"),
    D.ResizeCenterCropRGBImageDecoder(16, 20),
    D.ResizeRGBImageDecoder(16, letterbox=True),
    D.ShortestSideRGBImageDecoder((12, 16, 20), 40),
]
TRANSFORMS = [
    *(T.AutoAugment(), T.RandAugment(), T.TrivialAugmentWide(), T.ColorJitter(0.4, 0.4, 0.4, 0.1)),
    *(T.RandomBrightness(0.5), T.RandomContrast(0.5), T.RandomSaturation(0.5), T.RandomAdjustSharpness(2)),
    *(T.RandomAutocontrast(), T.RandomEqualize(), T.RandomGrayscale(0.5), T.RandomInvert(), T.RandomPosterize(2)),
    *(T.RandomSolarize(99), T.GaussianBlur(3), T.Cutout(5), T.RandomErasing(1), T.Poison(200, 0.5, [1])),
    *(T.CenterCrop(9), T.Pad(2), T.RandomCrop(9), T.RandomResizedCrop(size=9), T.Resize(9), T.RandomTranslate(3)),
    *(T.RandomAffine(30, (0.2, 0.2)), T.RandomRotation(30), T.RandomHorizontalFlip(), T.RandomVerticalFlip()),
    *(T.RandomApply([T.RandomInvert(1)]), T.RandomChoice([T.Cutout(3), T.RandomRotation(30)])),
    *(T.Convert(np.float32), T.NormalizeImage(MEAN, STD), T.PythonTransform(add_noise)),
    *(T.MixUp(), T.CutMix(alpha=9), T.ImageMixup(1, False), T.RandomChoice([T.MixUp(), T.CutMix()])),
]
REFRAMING = [T.RandomZoomOut(), T.RandomIoUCrop(), T.ScaleJitter(20), T.FixedSizeCrop(16)]


def name_of(operation):
    return type(operation).__name__


def test_no_operation_on_images_is_left_out():
    others = {"LabelMixup", "MixupToOneHot", "ReplaceLabel", "Squeeze", "ToDevice", "ToTensor", "View"}
    others |= {"SimpleRGBImageDecoder", "ModuleWrapper", "Mosaic", "ToTorchImage"}  # These have tests of their own.
    names = {name for name in T.__all__ if inspect.isclass(getattr(T, name))} | {n for n in D.__all__ if "RGB" in n}
    assert names - others == set(map(name_of, DECODERS + TRANSFORMS + REFRAMING))


@pytest.mark.parametrize("decoder", DECODERS, ids=name_of)
def test_every_decoder_with_all_that_follows_it(files, decoder):
    order = AspectBucketOrder("video", sizes=[(12, 16)]) if "Bucket" in name_of(decoder) else "sequential"
    others = {"geometry": [D.GeometryDecoder("video")], "shown": [D.PixelMaskDecoder("video")]}
    others |= {"boxes": [D.BoxDecoder()], "points": [D.KeypointDecoder()], "mask": [D.MaskDecoder()]}
    others |= {"goal": [D.FollowingImageDecoder()]}
    assert_like_images(files, [decoder, T.RandomHorizontalFlip(), T.NormalizeImage(MEAN, STD)], others, order=order)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=name_of)
def test_every_transform(files, transform):
    assert_like_images(files, [D.ResizeRGBImageDecoder((16, 20)), transform])


def test_the_crops_of_detection(files):
    others = {"boxes": [D.BoxDecoder()], "geometry": [D.GeometryDecoder()]}
    assert_like_images(files, [D.PaddedRGBImageDecoder(), *REFRAMING], others)


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_mixing_in_torchs_layouts(files, channels_last, time_first):
    steps = [D.ResizeRGBImageDecoder((16, 20)), T.ToTensor(), T.ToTorchImage(channels_last, time_first=time_first)]
    for mixing in (T.CutMix(alpha=9), T.MixUp(alpha=9)):
        assert_like_images(files, [*steps, mixing], time_axis=1 if time_first else 2)


@pytest.mark.parametrize("first", [v2.RandomResizedCrop(16), v2.RandomPerspective(p=1)], ids=name_of)
def test_from_torchvision(files, first):
    middle = [v2.Resize((16, 16)), v2.ColorJitter(0.4), v2.ElasticTransform(sigma=1), v2.ToImage()]
    steps = T.from_torchvision(v2.Compose([first, *middle, v2.ToDtype(torch.float32, scale=True)]))
    assert_like_images(files, steps, time_axis=2)
    with pytest.raises(PipelineError, match=r"Use ClipDecoder around it: \[ClipDecoder\(steps\[0\]\), \*steps\[1:\]\]"):
        batch_of(files[0], steps)
    with pytest.raises(UsageError, match=r"write \[ClipDecoder\(steps\[0\]\), \*steps\[1:\]\]"):
        D.ClipDecoder(steps)


@pytest.mark.parametrize(
    "layout", [T.ToTensor(), T.ToTorchImage(time_first=True), T.ToTorchImage(False, time_first=True)]
)
def test_after_torchs_steps_a_function_gets_whole_clips(files, layout):
    steps = [D.ClipDecoder(D.ResizeRGBImageDecoder(16), 2), layout]
    backwards = batch_of(files[0], [*steps, T.PythonTransform(lambda clip: clip[[1, 0]])])["video"]
    np.testing.assert_array_equal(backwards, batch_of(files[0], steps)["video"][:, ::-1])


@pytest.mark.parametrize("wrapper", [T.ModuleWrapper, T.PythonTransform])
def test_torchvision_gets_whole_clips_only_in_its_own_layout(files, wrapper):
    clip, gray = D.ClipDecoder(D.ResizeRGBImageDecoder(16), 3), v2.Grayscale(3)
    for layout in (T.ToTensor(), T.ToTorchImage()):
        with pytest.raises(PipelineError, match=r"takes clips as \(T, C, H, W\).*ToTorchImage\(time_first=True\)"):
            batch_of(files[0], [clip, layout, wrapper(gray)])
    whole = batch_of(files[0], [clip, T.ToTorchImage(time_first=True), wrapper(gray)])["video"]
    each = batch_of(files[0], [clip, T.PythonTransform(gray, input="tensor"), T.ToTorchImage(time_first=True)])["video"]
    np.testing.assert_array_equal(whole, each)


@pytest.mark.parametrize(("num_clips", "num_frames"), [(None, 1), (3, 1), (1, 2)])
def test_squeezing_keeps_track_of_the_channels(files, num_clips, num_frames):
    steps = [D.ClipDecoder(D.ResizeRGBImageDecoder(16), num_frames, num_clips=num_clips), T.ToTorchImage()]
    expected = batch_of(files[0], [*steps, T.NormalizeImage(MEAN, STD)])["video"].squeeze()
    found = batch_of(files[0], [*steps, T.Squeeze(), T.NormalizeImage(MEAN, STD)])["video"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_step_that_drops_frames_keeps_the_layout(files):
    steps = [D.ClipDecoder(D.ResizeRGBImageDecoder(16), 6, short="loop"), T.ToTorchImage()]
    halving, normalizing = T.ModuleWrapper(lambda batch: batch[:, :, ::2]), T.NormalizeImage(MEAN, STD)
    expected = batch_of(files[0], [*steps, normalizing])["video"][:, :, ::2]
    np.testing.assert_allclose(batch_of(files[0], [*steps, halving, normalizing])["video"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "layout", [[], [T.NormalizeImage(MEAN, STD), T.ToTorchImage()], [T.ToTorchImage(time_first=True)]]
)
def test_a_preview_has_a_row_of_frames_for_each_clip(files, layout):
    steps = [D.ClipDecoder(D.ResizeRGBImageDecoder(224), 8, short="loop")]
    loader = Loader(files[0], pipelines={**dict.fromkeys(TARGETS), "video": [*steps, *layout]})
    sheet, clip = np.asarray(loader.preview(indices=[1, 2])), batch_of(files[0], steps)["video"][1]
    assert sheet.shape[1] == 8 + 6 * 232 and 2 * 232 < sheet.shape[0] < 3 * 232
    np.testing.assert_array_equal([sheet[8:232, 8 + 232 * n :][:, :224] for n in range(6)], clip[[0, 1, 3, 4, 6, 7]])


def test_a_second_view_has_the_same_frames_and_its_own_transforms(files):
    second = PipelineSpec("video", D.ClipDecoder(D.ResizeRGBImageDecoder(16), follow="video"), [T.RandomInvert(1)])
    batch = batch_of(files[0], [D.ClipDecoder(D.ResizeRGBImageDecoder(16), 1)], {"second": second})
    np.testing.assert_array_equal(batch["second"], 255 - batch["video"])


def test_explain_counts_the_frames(files):
    clip = D.ClipDecoder(D.ResizeRGBImageDecoder(25), 10, num_clips=2)
    text = Loader(files[0], 4, pipelines={**dict.fromkeys(TARGETS), "video": [clip]}).explain()
    assert "per frame (20 a sample), without the GIL" in text
    assert "(25, 25, 3) array, batch buffer of 150" in text
