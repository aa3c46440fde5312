"""The decoders that choose a crop or a size for each sample, the steps after them, and what follows them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numba.core import event
from PIL import Image, ImageOps
from support import MEAN, STD, encode, picture, write, write_images
from support.geometry import IGNORE, scene, write_scenes

from stoker import AspectBucketOrder, Loader, PipelineError, PipelineSpec, UsageError
from stoker import transforms as T
from stoker.fields import ImageField
from stoker.fields import decoders as D
from stoker.pipeline import AllocationQuery, Operation

SIZES = [(60, 140), (131, 50), (77, 77), (48, 49), (90, 121), (120, 64), (55, 200), (101, 99), (64, 96)]
SCENES = [scene(*size, seed) for seed, size in enumerate(SIZES)]
IMAGES = [image for image, _, _ in SCENES]
BUCKETS = [(32, 64), (48, 48), (64, 32)]


def lower_right(height, width, index):
    return height // 2 - np.random.randint(8), width // 2 - index, height // 2, width // 2


DECODERS = {
    "crop": D.RandomCropRGBImageDecoder((40, 33)),
    "small crop": D.RandomCropRGBImageDecoder((70, 90), pad_if_needed=True),
    "padded": D.PaddedRGBImageDecoder(multiple_of=8),
    "shortest": D.ShortestSideRGBImageDecoder((40, 56, 72), 110),
    "bucket": D.BucketRGBImageDecoder(random_crop=True),
    "custom": D.CustomCropRGBImageDecoder((24, 40), lower_right),
}
PATCHES = D.PatchRGBImageDecoder(8, 30)
each_decoder = pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("sizes") / "scenes.stoker", SCENES, codec="tiled")


def loader_of(path, operations, extra=None, **options):
    pipelines = {"image": operations, "mask": None, "boxes": None, **(extra or {})}
    is_bucketed = isinstance(operations[0], D.BucketRGBImageDecoder)
    order = AspectBucketOrder(sizes=BUCKETS) if is_bucketed else "sequential"
    given = {"batch_size": 4, "seed": 0, "order": order, "as_dict": True, "with_indices": True, **options}
    return Loader(path, pipelines=pipelines, **given)


def samples(path, operations, extra=None, **options):
    """Each sample's outputs, by its index. Its `size` and its `shown` pixels are always among them."""
    always = {"size": [D.GeometryDecoder("image", values="size")], "shown": [D.PixelMaskDecoder("image")]}
    extra = always | (extra or {})
    return {
        int(index): {name: np.asarray(values[row]) for name, values in batch.items()}
        for batch in loader_of(path, operations, extra, **options)
        for row, index in enumerate(batch["indices"])
    }


def unpadded(sample, name="image"):
    return sample[name][: sample["size"][0], : sample["size"][1]]


def assert_close(got, expected):
    difference = np.abs(got.astype(float) - np.asarray(expected))
    assert difference.max() <= 2 and difference.mean() < 0.3


def resized(pixels, height, width):
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


def test_padded_images_are_the_stored_ones_in_batches_of_their_largest_size(path):
    for batch in loader_of(path, [DECODERS["padded"]]):
        sides = np.max([SIZES[index] for index in batch["indices"]], axis=0)
        expected = np.zeros((len(batch["indices"]), *(sides + -sides % 8), 3), np.uint8)
        for row, index in enumerate(batch["indices"]):
            expected[row, : SIZES[index][0], : SIZES[index][1]] = IMAGES[index]
        assert np.array_equal(batch["image"], expected)


@pytest.mark.filterwarnings("ignore:.*which Pillow decodes")
@pytest.mark.parametrize("stored_as", ["JPEG", "PNG", "raw"])
def test_any_stored_form_can_be_padded(tmp_path, stored_as):
    images = IMAGES if stored_as == "raw" else [encode(image, stored_as) for image in IMAGES]
    file = write_images(tmp_path / "images.stoker", images)
    padded = next(iter(Loader(file, 9, pipelines={"image": [D.PaddedRGBImageDecoder()]})))[0]
    for index, (height, width) in enumerate(SIZES):
        whole = {"image": [D.ResizeRGBImageDecoder((height, width))]}
        assert np.array_equal(
            padded[index, :height, :width], next(iter(Loader(file, indices=[index], pipelines=whole)))[0][0]
        )
        assert not padded[index, height:].any() and not padded[index, :, width:].any()


@pytest.mark.parametrize("name", ["crop", "custom"])
def test_a_crop_shows_the_box_that_its_geometry_names(path, name):
    got = samples(path, [DECODERS[name]], {"box": [D.GeometryDecoder(values=["source_size", "crop_box"])]})
    for index, sample in got.items():
        (height, width), (top, left, rows, columns) = sample["box"][:2], sample["box"][2:]
        assert (height, width) == SIZES[index]
        crop = IMAGES[index][top : top + rows, left : left + columns]
        if name == "crop":
            assert np.array_equal(sample["image"], crop)
        else:
            assert (left, rows, columns) == (width // 2 - index, height // 2, width // 2)
            assert_close(sample["image"], resized(crop, 24, 40))
    assert len({sample["box"][2] - sample["box"][0] // 2 for sample in got.values()}) > 3


def test_a_crop_may_follow_a_resize(path):
    decoder, extra = D.RandomCropRGBImageDecoder(24, resize_size=32), {"at": [D.GeometryDecoder(values="crop_offset")]}
    for index, sample in samples(path, [decoder], extra).items():
        (top, left), whole = (
            sample["at"],
            resized(IMAGES[index], *(32 * side // min(SIZES[index]) for side in SIZES[index])),
        )
        assert_close(sample["image"], whole[top : top + 24, left : left + 24])


def test_random_crops_reach_every_place(tmp_path):
    file = write_images(tmp_path / "one.stoker", [picture(6, 5)])
    pipelines = {"image": [D.RandomCropRGBImageDecoder(4)], "box": [D.GeometryDecoder(values="crop_box")]}
    boxes = next(iter(Loader(file, 600, seed=0, indices=[0] * 600, pipelines=pipelines)))[2]
    places, counts = np.unique(boxes[:, :2], axis=0, return_counts=True)
    assert places.tolist() == [[top, left] for top in range(3) for left in range(2)] and counts.min() > 70


def test_an_image_smaller_than_its_crop_names_the_sample_and_cures_that_work(path):
    with pytest.raises(PipelineError, match=r"sample 3: .*\(48, 49\).*\(50, 50\).*pad_if_needed=True.*indices="):
        samples(path, [D.RandomCropRGBImageDecoder(50)])
    assert len(samples(path, [D.RandomCropRGBImageDecoder(50)], indices=[0, 1, 2, 4])) == 4
    small = samples(path, [D.RandomCropRGBImageDecoder(50, pad_if_needed=True, fill=(9, 8, 7))])[3]
    assert np.array_equal(small["image"][small["shown"]], IMAGES[3].reshape(-1, 3))
    assert (small["image"][~small["shown"]] == (9, 8, 7)).all()


@pytest.mark.parametrize(
    ("choose_box", "message"),
    [
        (lambda height, width, index: (0, 0, height + (index == 5), width), r"sample 5: the box .*\(0, 0, 121, 64\)"),
        (lambda height, width, index: (0, 0, height / 2, width), "sample 1: .*whole numbers"),
        (lambda height, width: (0, 0, height, width), r"cannot compile choose_box\(height, width, index\)"),
    ],
)
def test_a_bad_box_is_refused(path, choose_box, message):
    with pytest.raises(PipelineError, match=message):
        samples(path, [D.CustomCropRGBImageDecoder(8, choose_box)])


def test_a_box_chooser_is_compiled_once_and_a_new_decoder_sees_the_users_new_array(path):
    def choose_box(height, width, index):
        return tops[index], 0, 8, 8

    for tops in np.arange(9), np.arange(9) + 5:
        loader = loader_of(path, [D.CustomCropRGBImageDecoder(8, choose_box)], batch_size=9)
        with event.install_recorder("numba:compile") as compiled:
            images = next(iter(loader))["image"]
        assert not compiled.buffer
        assert np.array_equal(images, [image[top : top + 8, :8] for image, top in zip(IMAGES, tops, strict=True)])


def test_scale_jitter_draws_a_size_for_each_image(path):
    got = samples(path, [D.ShortestSideRGBImageDecoder((40, 56, 72), None)])
    assert {sample["size"].min() for sample in got.values()} == {40, 56, 72}
    for index, sample in got.items():
        assert_close(unpadded(sample), resized(IMAGES[index], *sample["size"]))


@pytest.fixture(scope="module")
def odd_sizes(tmp_path_factory):
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (1, 40), (90, 2), (7, 34), (34, 7), *rng.integers(4, 120, (300, 2)).tolist()]
    images = [(np.zeros((*size, 1), np.uint8),) for size in sizes]
    return write(tmp_path_factory.mktemp("odd") / "odd.stoker", {"image": ImageField(mode="L")}, images), sizes


def sizes_from(file, decoder, values):
    loader = Loader(file, 50, pipelines={"image": [decoder], "size": [D.GeometryDecoder(values=values)]})
    return [tuple(size) for _, sizes in loader for size in sizes.tolist()]


@pytest.mark.integration
def test_sizes_are_those_of_the_processors_of_detr_and_siglip2(odd_sizes):
    rule = pytest.importorskip("transformers.image_transforms").get_size_with_aspect_ratio
    siglip = pytest.importorskip("transformers.models.siglip2.image_processing_siglip2")
    file, sizes = odd_sizes
    for least, most in (20, 33), (80, 133), (20, None):
        got = sizes_from(file, D.ShortestSideRGBImageDecoder(least, most), "size")
        # The processor may round a side to zero, or leave it over the limit.
        assert got == [tuple(np.clip(rule(size, least, most), 1, most)) for size in sizes]
    for side, count in (4, 30), (16, 256), (3, 1):
        expected = [siglip.get_image_size_for_max_num_patches(*size, side, count) for size in sizes]
        assert sizes_from(file, D.PatchRGBImageDecoder(side, count), "size") == expected


@pytest.mark.integration
def test_batches_are_those_of_the_processors_of_detr_and_siglip2(path):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.DetrImageProcessor(size={"shortest_edge": 72, "longest_edge": 110})(
        IMAGES, return_tensors="pt"
    )
    operations = [D.ShortestSideRGBImageDecoder(72, 110), T.NormalizeImage(MEAN, STD), T.ToTorchImage()]
    ours = next(iter(loader_of(path, operations, {"shown": [D.PixelMaskDecoder()]}, batch_size=9)))
    assert np.array_equal(ours["shown"], theirs["pixel_mask"])
    assert_close(ours["image"] * STD.max(), theirs["pixel_values"] * STD.max())
    theirs = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=30)(IMAGES, return_tensors="pt")
    extra = {"shown": [D.PixelMaskDecoder()], "grid": [D.GeometryDecoder(values="grid")]}
    ours = next(iter(loader_of(path, [PATCHES, T.NormalizeImage(127.5, 127.5)], extra, batch_size=9)))
    assert np.array_equal(ours["shown"], theirs["pixel_attention_mask"])
    assert np.array_equal(ours["grid"], theirs["spatial_shapes"])
    assert_close(ours["image"] * 127.5, theirs["pixel_values"] * 127.5)


def test_the_thinnest_images_fit_the_memory_that_is_planned_for_them(odd_sizes):
    file, _ = odd_sizes
    sizes = sizes_from(file, D.ShortestSideRGBImageDecoder(20, 33), "size")
    assert sizes[:5] == [(20, 20), (1, 33), (33, 1), (7, 33), (33, 7)] and np.max(sizes) == 33
    grids = sizes_from(file, D.PatchRGBImageDecoder(2, 12), "grid")
    assert grids[:3] == [(3, 3), (1, 12), (12, 1)] and max(rows * columns for rows, columns in grids) == 12


def test_a_bucket_is_covered_and_cropped_where_sdxls_conditioning_says(path):
    extra = {"sdxl": [D.GeometryDecoder(values=("source_size", "crop_offset", "size", "flips"))]}
    got = samples(path, [DECODERS["bucket"], T.RandomHorizontalFlip()], extra)
    for index, sample in got.items():
        height, width, top, left, rows, columns, is_flipped, _ = sample["sdxl"]
        assert (rows, columns) == min(BUCKETS, key=lambda size: abs(np.log(size[0] / size[1] * width / height)))
        scale = max(rows / height, columns / width)
        whole = resized(IMAGES[index], round(height * scale), round(width * scale))[:, :: -1 if is_flipped else 1]
        assert_close(sample["image"], whole[top : top + rows, left : left + columns])
    assert {sample["sdxl"][6] for sample in got.values()} == {0, 1}
    assert samples(path, [D.BucketRGBImageDecoder()], extra)[6]["sdxl"][2:4].tolist() == [0, 26]


@pytest.mark.parametrize("channels_first", [False, True])
def test_patches_are_cut_after_the_transforms(path, channels_first):
    operations = [
        PATCHES,
        T.RandomHorizontalFlip(1),
        T.RandomInvert(1),
        *[T.ToTorchImage()] * channels_first,
        T.ToDevice("cpu"),
    ]
    for index, sample in samples(path, operations, {"grid": [D.GeometryDecoder(values="grid")]}).items():
        rows, columns = sample["grid"]
        image = 255 - resized(IMAGES[index], 8 * rows, 8 * columns)[:, ::-1].reshape(rows, 8, columns, 8, 3)
        patches = image.transpose((0, 2, 4, 1, 3) if channels_first else (0, 2, 1, 3, 4)).reshape(-1, 192)
        assert sample["shown"].tolist() == [place < len(patches) for place in range(30)]
        assert_close(sample["image"][: len(patches)], patches)
        assert not sample["image"][len(patches) :].any()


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
