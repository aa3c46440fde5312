"""The decoders that choose a crop or a size for each sample."""

import numpy as np
import pytest
from numba.core import event
from sized_scenes import BUCKETS, DECODERS, IMAGES, PATCHES, SCENES, SIZES, loader_of, resized, samples, unpadded
from support import MEAN, STD, encode, picture, write, write_images
from support.geometry import write_scenes

from stoker import Loader, PipelineError
from stoker import transforms as T
from stoker.fields import ImageField
from stoker.fields import decoders as D


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("sizes") / "scenes.stoker", SCENES, codec="tiled")


def assert_close(got, expected):
    difference = np.abs(got.astype(float) - np.asarray(expected))
    assert difference.max() <= 2 and difference.mean() < 0.3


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
