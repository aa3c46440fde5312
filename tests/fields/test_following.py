"""Keypoints, instance masks, attributes, second images and arrays follow their image."""

import warnings
from dataclasses import replace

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

from stoker import AspectBucketOrder, Dataset, Loader, PipelineError, PipelineSpec, UsageError
from stoker import transforms as T
from stoker.fields import BoxField, ImageField, KeypointField, MaskField, NDArrayField
from stoker.fields import decoders as D
from stoker.pipeline import AllocationQuery, Follower, Move, Operation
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


def test_a_step_that_is_copied_into_a_followers_pipeline_is_caught(path):
    image = [D.SimpleRGBImageDecoder(), T.RandomHorizontalFlip()]
    with pytest.raises(PipelineError, match="'keypoints': RandomHorizontalFlip moves pixels, but is given coordinates"):
        Loader(path, 2, pipelines={"image": image, "keypoints": [T.RandomHorizontalFlip()]})
    with pytest.warns(UserWarning, match="'instances': it follows its image's RandomHorizontalFlip already"):
        Loader(path, 2, pipelines={"image": image, "instances": [T.RandomHorizontalFlip()]})
    with warnings.catch_warnings(action="error"):
        Loader(path, 2, pipelines={"image": [*image, T.CenterCrop(20)], "instances": [T.CenterCrop(10)]})


class Declaring(Operation):
    """A user's operation, in Python, from a function of one image and the move that describes that."""

    per_sample = with_context = True

    def __init__(self, function, move, size=(40, 40)):
        self.function, self.move, self.size = function, move, size

    def declare_state_and_memory(self, previous_state):
        shape = (*self.size, 3)
        return replace(previous_state, shape=shape, jit_mode=False), AllocationQuery(shape, np.uint8)

    def declare_geometry(self):
        return self.move()

    def generate_code(self):
        return lambda images, dst, context: np.stack(
            [self.function(image, context, n) for n, image in enumerate(images)]
        )


def maybe_transposing(draws, parameters):
    return (0.0, 1.0, 0.0, 1.0, 0.0, 0.0) if draws[2] < parameters[0] else (parameters[1], 0.0, 0.0, 0.0, 1.0, 0.0)


def test_a_users_operations_declare_their_geometry(tmp_path):
    def crop(image, context, n):
        return image[:, -context.integer(n, 1, -16, 1) :][:, :40]

    steps = [
        D.SimpleRGBImageDecoder(),
        Declaring(crop, lambda: Move.shift((40, 40), (0, 1), (-16, 1))),
        Declaring(lambda i, c, n: i[::-1] if c.uniform(n, 0) < 0.5 else i, lambda: Move.flip(0.5, vertical=True)),
        Declaring(
            lambda i, c, n: i.swapaxes(0, 1) if c.uniform(n, 2) < 0.5 else i,
            lambda: Move.matrix((40, 40), maybe_transposing, [0.5, 1]),
        ),
    ]
    samples = [objects(40, 56, seed, 1) for seed in range(12)]
    for sample in samples:
        sample["image"][..., 0] = sample["mask"]
    path = write_objects(tmp_path / "a.stoker", samples)
    for got in load_objects(path, steps):
        np.testing.assert_array_equal(got["mask"], got["image"][..., 0])
        np.testing.assert_array_equal(got["instances"][0], got["mask"])
        if got["mask"].any():
            rows, columns = np.nonzero(got["mask"])
            np.testing.assert_allclose(got["boxes"][0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    pipelines = {"image": steps, "copy": PipelineSpec("image", D.FollowingImageDecoder("image"))}
    (batch,) = Loader(path, 12, pipelines=pipelines, as_dict=True)
    np.testing.assert_array_equal(batch["copy"], batch["image"])


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda: "flip", "returns a Move or None"),
        (lambda: Move.flip(1), r"gives the size \(40, 56\)"),
        (lambda: Move.shift((40, 40), (0, 0), (0, 1)), "low < high"),
        (lambda: Move.matrix((40, 40), lambda draws, parameters: (1.0, 2.0)), "returns six numbers"),
        (lambda: Move.matrix((40, 40), maybe_transposing, [0, 0]), "sample 0.*with an inverse"),
    ],
)
def test_a_wrong_declaration_is_refused(path, move, message):
    with pytest.raises(PipelineError, match=message):
        load_objects(path, [D.SimpleRGBImageDecoder(), Declaring(lambda i, c, n: i[:, :40], move)])


class FirstCorner(Follower):
    """A user's decoder, which gives where the top left corner of the first box went, and the image's two sizes."""

    def __init__(self, is_compiled):
        super().__init__("image")
        self.is_compiled = self.per_sample = is_compiled

    def declare_state_and_memory(self, previous_state):
        state = replace(previous_state, shape=(6,), dtype=np.float64, jit_mode=self.is_compiled)
        return state, AllocationQuery(state.shape, state.dtype)

    def generate_code(self):
        read, replay = self.memory_read, self.replay

        def decode(indices, dst, metadata, storage_state, context):
            for i in range(len(indices)):
                stored = read(metadata[indices[i]]["data_ptr"], storage_state).view(np.float32)
                (a, b, c, d, e, f), stored_size, size = replay(i, storage_state, context)
                dst[i, 0], dst[i, 1] = a * stored[0] + b * stored[1] + c, d * stored[0] + e * stored[1] + f
                dst[i, 2], dst[i, 3] = stored_size
                dst[i, 4], dst[i, 5] = size
            return dst

        return decode


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_a_users_decoder_follows_as_keypoints_do(tmp_path, is_compiled):
    fields = {"image": ImageField(), "boxes": BoxField(), "point": KeypointField(1)}
    path = write(
        tmp_path / "a.stoker", fields, [(picture(30 + n, 40), [[20, 15, 22, 18]], [[20, 15]]) for n in range(8)]
    )
    steps = [D.ShortestSideRGBImageDecoder((48, 64)), T.Resize((40, 50)), T.RandomApply([T.RandomAffine(40, shear=9)])]
    ((_, corners, points),) = Loader(path, 8, seed=0, pipelines={"image": steps, "boxes": [FirstCorner(is_compiled)]})
    np.testing.assert_allclose(corners[:, :2], points[:, 0, 0, :2], atol=1e-4)
    assert corners[:, 2:].tolist() == [[30 + n, 40, 40, 50] for n in range(8)]
    with pytest.raises(PipelineError, match="FirstCorner: it cannot follow 'image' past Mosaic"):
        Loader(path, 8, pipelines={"image": [*steps, T.Mosaic()], "boxes": [FirstCorner(is_compiled)], "point": None})
