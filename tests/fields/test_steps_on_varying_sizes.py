"""The steps after a decoder that chooses a crop or a size for each sample, and the outputs that follow it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sized_scenes import DECODERS, PATCHES, SCENES, SIZES, each_decoder, loader_of, resized, samples, unpadded
from support import MEAN, STD, picture, write_images
from support.geometry import IGNORE, write_scenes

from stoker import Loader, PipelineError, PipelineSpec, UsageError
from stoker import transforms as T
from stoker.fields import decoders as D
from stoker.pipeline import AllocationQuery, Operation


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("sizes") / "scenes.stoker", SCENES, codec="tiled")


def autocontrast(pixels):
    return np.asarray(ImageOps.autocontrast(Image.fromarray(np.ascontiguousarray(pixels))))


STEPS = {
    "fused": ([T.RandomHorizontalFlip(1)], lambda pixels: pixels[:, ::-1]),
    "separate": (
        [T.RandomAutocontrast(1), T.RandomApply([T.RandomHorizontalFlip(1)], 1), T.RandomVerticalFlip(1)],
        lambda pixels: autocontrast(pixels)[::-1, ::-1],
    ),
    "python": ([T.PythonTransform(autocontrast, keeps_geometry=True)], autocontrast),
}


@each_decoder
@pytest.mark.parametrize(("steps", "reference"), STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("channels_last", [True, False])
def test_transforms_see_no_padding_and_leave_it_zero(path, decoder, steps, reference, channels_last):
    finish = [T.ToTensor(), T.ToTorchImage(channels_last), T.NormalizeImage(MEAN, STD), T.ToDevice("cpu")]
    plain = samples(path, [decoder])
    for index, sample in samples(path, [decoder, *steps, *finish]).items():
        expected = np.zeros(plain[index]["image"].shape)
        expected[: sample["size"][0], : sample["size"][1]] = (reference(unpadded(plain[index])) - MEAN) / STD
        assert np.allclose(sample["image"].transpose(1, 2, 0), expected, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("layout", [[], [T.ToTorchImage()]])
def test_padding_is_zero_after_normalising_whole_batches(path, device, layout):
    late = [DECODERS["shortest"], T.ToDevice(device), *layout, T.NormalizeImage(MEAN, STD, torch.float64)]
    early = [DECODERS["shortest"], T.NormalizeImage(MEAN, STD), *layout]
    for first, second in zip(loader_of(path, late), loader_of(path, early), strict=True):
        assert np.allclose(first["image"].cpu(), second["image"], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("mode", "channels_last"), [("RGB", True), ("RGB", False), ("RGBA", True), ("L", True)])
def test_long_rows_are_normalised_whatever_their_alignment(tmp_path, dtype, mode, channels_last):
    images = [picture(20, width, width, len(mode)) for width in (287, 302, 70)]
    mean, std = np.array([120, 20, 70, 200])[: len(mode)], np.array([58, 90, 70, 110])[: len(mode)]
    decoder, layout = D.PaddedRGBImageDecoder(multiple_of=3), T.ToTorchImage(channels_last)
    file = write_images(tmp_path / "wide.stoker", images, codec="tiled", mode=mode)
    loader = Loader(file, 3, pipelines={"image": [decoder, T.NormalizeImage(mean, std, dtype), layout]})
    expected = [np.pad((image - mean) / std, [(0, 1), (0, 303 - image.shape[1]), (0, 0)]) for image in images]
    batch = next(iter(loader))[0].transpose(0, 2, 3, 1)
    assert np.allclose(batch, expected, atol=2e-3 if dtype == np.float16 else 1e-5)


@each_decoder
def test_masks_and_boxes_follow(path, decoder):
    extra = {
        "mask": [D.MaskDecoder(fill=IGNORE, interpolation="nearest-exact")],
        "boxes": [D.BoxDecoder()],
        "geometry": [D.GeometryDecoder(values=("crop_box", "flips"))],
    }
    got = samples(path, [decoder, T.RandomHorizontalFlip(), T.RandomVerticalFlip()], extra)
    for index, sample in got.items():
        assert sample["mask"].shape == sample["image"].shape[:2]
        assert np.array_equal(sample["mask"] != IGNORE, sample["shown"])
        top, left, rows, columns, across, down = sample["geometry"]
        labels = np.unique(SCENES[index][1][max(top - 1, 0) : top + rows + 1, max(left - 1, 0) : left + columns + 1])
        assert set(np.unique(sample["mask"][sample["shown"]])) <= set(labels)
        ys, xs = np.nonzero(sample["mask"] == 3)  # The last box is painted over the others.
        if len(ys):
            assert np.allclose(sample["boxes"][2], [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=0.51)
        if isinstance(decoder, D.PaddedRGBImageDecoder):
            assert np.array_equal(unpadded(sample, "mask"), SCENES[index][1][:: 1 - 2 * down, :: 1 - 2 * across])
    assert sum((sample["mask"] == 3).any() for sample in got.values()) > 3


def test_the_pixel_mask_and_the_geometry_follow_decoders_of_one_size(path):
    operations = [D.ResizeRGBImageDecoder(70, letterbox=True), T.Pad((4, 2)), T.RandomHorizontalFlip(1)]
    sample = samples(path, operations, {"mask": [D.MaskDecoder(fill=IGNORE)], "all": [D.GeometryDecoder()]})[0]
    assert np.array_equal(sample["shown"], sample["mask"] != IGNORE) and sample["shown"].sum() == 30 * 70
    assert sample["all"].tolist() == [60, 140, 0, 0, 60, 140, 74, 78, 1, 0]


@pytest.mark.parametrize("decoder", [*DECODERS.values(), PATCHES], ids=[*DECODERS, "patches"])
def test_values_do_not_depend_on_threads_batch_size_or_ranks(path, decoder):
    operations = [decoder, T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4), T.GaussianBlur(5)]
    extra = {"boxes": [D.BoxDecoder()], "mask": [D.MaskDecoder()]}
    first, threaded = (samples(path, operations, extra, num_workers=count) for count in (1, 3))
    split = {}
    for rank in range(3):
        split |= samples(path, operations, extra, batch_size=2, rank=rank, world_size=3, pad=False)
    assert sorted(first) == sorted(split) == list(range(9))
    for index, sample in first.items():
        for name, value in sample.items():
            assert np.array_equal(value, threaded[index][name])
            is_padded = name in ("image", "mask", "shown") and decoder is not PATCHES
            pair = [unpadded(one, name) if is_padded else one[name] for one in (sample, split[index])]
            assert np.array_equal(*pair)


@pytest.mark.parametrize("layout", [[], [T.ToTorchImage(channels_last=False)]])
def test_erasing_stays_within_each_image(path, layout):
    operations = [DECODERS["padded"], *layout, T.RandomErasing(1, (0.2, 0.2), (1, 1), value=(0, 255, 1))]
    for index, sample in samples(path, operations).items():
        is_erased = (np.moveaxis(sample["image"], 0 if layout else 2, 2) == (0, 255, 1)).all(axis=2)
        assert is_erased.sum() == is_erased[sample["shown"]].sum() == round((0.2 * np.prod(SIZES[index])) ** 0.5) ** 2


def test_an_output_may_start_from_padded_images(path):
    flip = T.RandomHorizontalFlip()
    extra = {"floats": PipelineSpec(flip, transforms=[T.NormalizeImage(MEAN, STD)])}
    for sample in samples(path, [DECODERS["shortest"], flip], extra).values():
        assert np.allclose(sample["floats"], (sample["image"] - MEAN) / STD * sample["shown"][..., None], atol=1e-5)


def test_two_views_have_sizes_of_their_own(path):
    extra = {
        "small": PipelineSpec("image", D.ShortestSideRGBImageDecoder(16, None)),
        "shown": [D.PixelMaskDecoder("small")],
    }
    batch = next(iter(loader_of(path, [D.PaddedRGBImageDecoder()], extra, batch_size=2)))
    assert (batch["image"].shape, batch["small"].shape) == ((2, 131, 140, 3), (2, 41, 37, 3))
    assert batch["shown"].sum(axis=(1, 2)).tolist() == [16 * 37, 41 * 16]


class Heights(Operation):
    """Fills each image with its height."""

    per_sample = takes_any_size = keeps_geometry = True

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, dtype=np.int32), AllocationQuery(previous_state.shape, np.int32)

    def generate_code(self):
        def heights(images, dst):
            dst[:] = images.shape[1]
            return dst

        self.generated = getattr(self, "generated", 0) + 1
        return heights


def test_a_users_operation_sees_each_image_at_its_size_and_is_compiled_once(path):
    operation = Heights()
    for sample in samples(path, [DECODERS["shortest"], operation], batch_size=2).values():
        assert np.array_equal(sample["image"][..., 0], sample["shown"] * sample["size"][0])
    assert operation.generated == 1


@pytest.mark.integration
def test_functions_and_modules_work_on_any_size(path):
    def gray(image):
        return image[:, :, 1].copy()

    doubled = T.ModuleWrapper(torch.nn.Upsample(scale_factor=2))
    batch = next(iter(loader_of(path, [DECODERS["padded"], T.Convert(np.float32), T.ToTorchImage(), doubled])))
    assert batch["image"].shape == (4, 3, 272, 288)
    green = next(iter(loader_of(path, [DECODERS["padded"], T.compiled_transform(gray)])))["image"]
    assert np.array_equal(green, batch["image"][:, 1, ::2, ::2])
    square = T.PythonTransform(lambda image: resized(image, 8, 8))
    assert next(iter(loader_of(path, [DECODERS["padded"], square])))["image"].shape == (4, 8, 8, 3)


def test_steps_that_would_go_wrong_are_refused(path):
    class Unaware(Heights):
        takes_any_size = False

    identity = T.ModuleWrapper(torch.nn.Identity())
    for steps, message in (
        ([Unaware()], "Unaware: .*set its takes_any_size to True"),
        (
            [T.RandomRotation(10)],
            r"RandomRotation: it needs images of one size, but is given uint8 \(<=131, <=200, 3\)",
        ),
        ([identity, T.RandomHorizontalFlip()], "take the padding for a part of the image.*Put it before ModuleWrapper"),
    ):
        with pytest.raises(PipelineError, match=message):
            loader_of(path, [DECODERS["padded"], *steps])
    with pytest.raises(PipelineError, match=r"order=AspectBucketOrder\('image'"):
        loader_of(path, [D.BucketRGBImageDecoder()], order="random")
    with pytest.raises(PipelineError, match=r"NormalizeImage: .*Put it before ModuleWrapper"):
        loader_of(path, [PATCHES, identity, T.NormalizeImage(MEAN, STD)])
    with pytest.raises(PipelineError, match="rotated or sheared"):
        samples(path, [DECODERS["crop"], T.RandomRotation(10)])
    with pytest.raises(PipelineError, match="only images from PatchRGBImageDecoder"):
        samples(path, [DECODERS["crop"]], {"grid": [D.GeometryDecoder(values="grid")]})
    with pytest.raises(UsageError, match="The sizes go in AspectBucketOrder"):
        D.BucketRGBImageDecoder(512)


def test_settings_may_change_between_epochs(path):
    decoder = D.ShortestSideRGBImageDecoder(20, None)
    loader = loader_of(path, [decoder], batch_size=1)
    assert next(iter(loader))["image"].shape == (1, 20, 46, 3)
    decoder.min_size = 120
    assert next(iter(loader))["image"].shape == (1, 120, 280, 3)


def test_explain_stats_and_preview_know_varying_sizes(path):
    loader = loader_of(path, [DECODERS["shortest"], T.RandomHorizontalFlip(), T.NormalizeImage(MEAN, STD)])
    assert "RandomHorizontalFlip + NormalizeImage + Padding (compiled) -> float32 (<=" in loader.explain()
    assert len(list(loader)) == loader.stats().batches == 3
    assert loader.preview().width > 0 and loader_of(path, [DECODERS["bucket"]]).preview().width > 0
