"""Keypoints, instance masks and attributes follow their image, whatever its decoder."""

import warnings

import numpy as np
import pytest
from support import picture, write
from support.targets import (
    assert_aligned,
    assert_matches_torchvision,
    load_objects,
    objects,
    painted,
    turned,
    write_objects,
)
from torchvision.transforms import v2

from stoker import AspectBucketOrder, Dataset, Loader, PipelineError, PipelineSpec
from stoker import transforms as T
from stoker.fields import ImageField, KeypointField
from stoker.fields import decoders as D
from stoker.tools.write_dataset import main as write_dataset

COUNTS = [3, 0, 18, 1, 2, 3]  # Masks are moved 16 at a time.
SAMPLES = [objects(40, 56, seed, count) for seed, count in enumerate(COUNTS)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_objects(tmp_path_factory.mktemp("following") / "a.stoker", SAMPLES)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_mirrored"),
    [
        ([T.RandomHorizontalFlip(1)], [v2.RandomHorizontalFlip(1)], True),
        ([T.RandomVerticalFlip(1), T.Resize((61, 33))], [v2.RandomVerticalFlip(1), v2.Resize((61, 33))], True),
        (
            [T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)],
            [v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)],
            False,
        ),
        ([T.CenterCrop((20, 30)), T.Pad((5, 9))], [v2.CenterCrop((20, 30)), v2.Pad((5, 9))], False),
        ([T.RandomRotation((25, 25))], [v2.RandomRotation((25, 25))], False),
        (
            [T.RandomAffine((10, 10), scale=(1.3, 1.3), shear=(7, 7))],
            [v2.RandomAffine((10, 10), scale=(1.3, 1.3), shear=(7, 7))],
            False,
        ),
    ],
    ids=["flip", "flip down, resize", "both flips", "crop, pad", "rotate", "affine"],
)
def test_targets_match_torchvision(path, ours, theirs, is_mirrored):
    for got, sample in zip(load_objects(path, [D.SimpleRGBImageDecoder(), *ours]), SAMPLES, strict=True):
        assert_matches_torchvision(got, sample, theirs, is_mirrored)


def assert_crops_match_torchvision(path, samples, size, **options):
    """Draws a resized crop and a flip for each sample, and gives torchvision the same. Returns what was loaded."""
    steps = [D.RandomResizedCropRGBImageDecoder(size, (0.2, 0.6)), T.RandomHorizontalFlip()]
    loaded = load_objects(path, steps, {"drawn": [D.GeometryDecoder(values=("crop_box", "flips"))]})
    assert {got["drawn"][4] for got in loaded} == {0, 1}
    for got, sample in zip(loaded, samples, strict=True):
        *box, is_flipped, _ = got["drawn"].tolist()

        def crop(*values, box=box):
            return [v2.functional.resized_crop(value, *box, size=size) for value in values]

        assert_matches_torchvision(got, sample, [crop, v2.RandomHorizontalFlip(is_flipped)], is_flipped, **options)
    return loaded


def test_targets_match_torchvision_for_the_crop_and_the_flip_that_were_drawn(path):
    for got in assert_crops_match_torchvision(path, SAMPLES, [32, 48]):
        sides = got["boxes"][:, 2:] - got["boxes"][:, :2]  # Each object fills its box.
        np.testing.assert_allclose(got["area"], sides.prod(axis=1) * got["valid"], rtol=1e-4)


def test_the_people_of_coco_match_torchvision(real_data, tmp_path):
    folder, path = real_data / "coco_json", tmp_path / "people.stoker"
    assert not write_dataset([folder / "annotations/person_keypoints.json", path, "--workers=1"])
    dataset = Dataset(path)
    samples = [dict(zip(dataset.fields, values, strict=True)) for values in dataset]
    samples = [sample | {"keypoints": sample["keypoints"]["keypoints"]} for sample in samples]
    mirrored = [0, *(n + 1 if n % 2 else n - 1 for n in range(1, 17))]  # The nose, and then pairs of left and right.
    loaded = assert_crops_match_torchvision(path, samples, [320, 288], mirrored=mirrored)
    assert sum((got["keypoints"][..., 2] > 0).sum() for got in loaded) > 50


def test_a_keypoint_on_an_edge_goes_with_its_pixel(tmp_path):
    fields, points = {"image": ImageField(), "points": KeypointField(5)}, [[x, 5] for x in (0, 2, 9, 10, 12)]
    path = write(tmp_path / "a.stoker", fields, [(picture(12, 12), points)])

    def shown(*steps):
        ((_, found),) = Loader(path, 1, pipelines={"image": [D.SimpleRGBImageDecoder(), *steps]})
        return (found[0, 0, :, 2] > 0).tolist()

    assert shown(T.CenterCrop(8)) == shown(T.RandomHorizontalFlip(1), T.CenterCrop(8)) == [0, 1, 1, 0, 0]
    assert shown(T.RandomRotation((90, 90)), T.RandomVerticalFlip(1), T.Resize(30)) == [1] * 5


MIXED = [painted(40 + 3 * n, 70 - 4 * n, n, count) for n, count in enumerate([3, 0, 2, 1, 3, 2, 3, 1])]
BUCKETS = AspectBucketOrder("image", sizes=[(48, 80), (64, 48)])
SECOND_IMAGE = {"copy": PipelineSpec("image", D.FollowingImageDecoder("image"))}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Images of mixed sizes that lie on their sides, with annotations of the upright ones."""
    samples = [sample | {"image": turned(sample["image"])} for sample in MIXED]
    return write_objects(tmp_path_factory.mktemp("photos") / "a.stoker", samples)


def lower_right(height, width, index):
    return index, 10, height - index, width - 10


@pytest.mark.parametrize(
    "decoder",
    [
        D.ResizeRGBImageDecoder((60, 70), letterbox=True),
        D.CenterCropRGBImageDecoder(50),
        D.ResizeCenterCropRGBImageDecoder(50, 56),
        D.RandomResizedCropRGBImageDecoder(50, (0.5, 1)),
        D.RandomCropRGBImageDecoder(50, pad_if_needed=True),
        D.RandomCropRGBImageDecoder(50, resize_size=56),
        D.CustomCropRGBImageDecoder(50, lower_right),
        D.PaddedRGBImageDecoder(multiple_of=16),
        D.ShortestSideRGBImageDecoder((48, 64), 80),
        D.BucketRGBImageDecoder(random_crop=True),
    ],
    ids=lambda decoder: type(decoder).__name__,
)
def test_everything_follows_every_decoder(photos, decoder):
    flips = [T.RandomHorizontalFlip(), T.RandomApply([T.RandomHorizontalFlip(1)])]
    order = {"order": BUCKETS} if isinstance(decoder, D.BucketRGBImageDecoder) else {}
    for steps in flips, [*flips, T.RandomResizedCrop((0.6, 1), size=60), T.RandomRotation((90, 90)), T.Pad(3)]:
        loaded = load_objects(photos, [decoder, *steps], SECOND_IMAGE, batch_size=3, drop_last=False, **order)
        for got in loaded:
            assert_aligned(got, 3)
            np.testing.assert_array_equal(got["copy"], got["image"])
        assert len(loaded) == len(MIXED) and sum(got["valid"].sum() for got in loaded) > 8


@pytest.mark.parametrize(
    "steps",
    [
        [D.RandomResizedCropRGBImageDecoder(32), T.RandomHorizontalFlip(), T.RandomRotation(30)],
        [D.PaddedRGBImageDecoder(), T.RandomZoomOut(), T.RandomIoUCrop(), T.ScaleJitter(40), T.FixedSizeCrop(32)],
    ],
    ids=["crop", "reframed"],
)
def test_values_do_not_depend_on_threads_batches_or_ranks(photos, steps):
    expected = load_objects(photos, steps, SECOND_IMAGE, num_workers=1)
    np.testing.assert_equal(load_objects(photos, steps, SECOND_IMAGE, batch_size=4, num_workers=3), expected)
    for rank in range(2):
        share = load_objects(photos, steps, SECOND_IMAGE, batch_size=2, distributed=True, rank=rank, world_size=2)
        np.testing.assert_equal(share, expected[rank::2])


def test_a_merged_map_holds_the_smallest_object(path):
    for got, sample in zip(load_objects(path, [D.SimpleRGBImageDecoder()]), SAMPLES, strict=True):
        areas = np.where(sample["instances"], sample["boxes"]["area"][:, None, None], np.inf)
        found = np.append(np.inf, sample["boxes"]["area"])[got["merged"]]
        np.testing.assert_array_equal(found, areas.min(axis=0, initial=np.inf))


def test_targets_are_padded_with_their_images(tmp_path):
    samples = [objects(30, 44, 0), objects(36, 20, 1, 2)]
    loaded = load_objects(write_objects(tmp_path / "a.stoker", samples), [D.PaddedRGBImageDecoder()], batch_size=2)
    for got, sample in zip(loaded, samples, strict=True):
        spare = [(0, more) for more in np.subtract((3, 36, 44), sample["instances"].shape)]
        np.testing.assert_array_equal(got["instances"], np.pad(sample["instances"], spare))


def test_a_step_that_is_copied_into_a_followers_pipeline_is_caught(path):
    image = [D.SimpleRGBImageDecoder(), T.RandomHorizontalFlip()]
    with pytest.raises(PipelineError, match="'keypoints': RandomHorizontalFlip moves pixels, but is given coordinates"):
        Loader(path, 2, pipelines={"image": image, "keypoints": [T.RandomHorizontalFlip()]})
    with pytest.warns(UserWarning, match="'instances': it follows its image's RandomHorizontalFlip already"):
        Loader(path, 2, pipelines={"image": image, "instances": [T.RandomHorizontalFlip()]})
    with warnings.catch_warnings(action="error"):
        Loader(path, 2, pipelines={"image": [*image, T.CenterCrop(20)], "instances": [T.CenterCrop(10)]})
