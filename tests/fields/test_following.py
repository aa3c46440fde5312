"""Keypoints, instance masks, attributes, second images and arrays follow their image."""

from dataclasses import replace

import numpy as np
import pytest
from support import picture, write
from support.targets import MIRRORED, load_objects, objects, write_objects
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker import Loader, PipelineError, PipelineSpec, UsageError
from stoker import transforms as T
from stoker.fields import ImageField, NDArrayField
from stoker.fields import decoders as D
from stoker.pipeline import AllocationQuery, Move, Operation

COUNTS = [3, 0, 18, 1, 2, 3]  # Masks are moved 16 at a time.
SAMPLES = [objects(40, 56, seed, count) for seed, count in enumerate(COUNTS)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_objects(tmp_path_factory.mktemp("following") / "a.stoker", SAMPLES)


def assert_matches_torchvision(got, sample, steps, is_mirrored):
    """Boxes, keypoints and masks, for the same parameters. What leaves the image at any step stays gone."""
    count, size = len(sample["instances"]), sample["mask"].shape
    boxes = tv_tensors.BoundingBoxes(sample["boxes"]["boxes"], format="xyxy", canvas_size=size)
    points = tv_tensors.KeyPoints(sample["keypoints"][..., :2], canvas_size=size)
    masks, visibility = tv_tensors.Mask(np.uint8(sample["instances"])), sample["keypoints"][..., 2].copy()
    is_valid, is_clear = np.ones(count, bool), np.ones((count, 3), bool)
    for step in steps if count else ():
        boxes, points, masks = step(boxes, points, masks)
        is_valid &= (boxes[:, 2:] > boxes[:, :2] + 1e-6).all(dim=1).numpy()
        margins = np.minimum(points.numpy(), points.canvas_size[::-1] - points.numpy()).min(axis=2)
        visibility, is_clear = visibility * (margins >= 0), is_clear & ((margins >= 0) | (margins < -3))
    is_valid &= (boxes[:, 2:] >= boxes[:, :2] + 1 - 1e-6).all(dim=1).numpy()
    assert got["valid"].tolist() == [*is_valid, *[False] * (len(got["valid"]) - count)]
    np.testing.assert_allclose(got["boxes"][:count][is_valid], boxes.numpy()[is_valid], atol=1e-3)
    for name in "id", "iscrowd":
        np.testing.assert_array_equal(got[name][:count], sample["boxes"][name] * is_valid)
    expected = np.dstack([points.numpy() * (visibility > 0)[..., None], visibility])
    found = got["keypoints"][:count, MIRRORED if is_mirrored else slice(None)]
    np.testing.assert_allclose(found[is_clear], expected[is_clear], atol=1e-3)
    assert not got["instances"][count:].any() and not got["keypoints"][count:].any()
    if count:
        assert (got["instances"][:count] != masks.numpy()).mean() < 2e-4  # Ties in a warp may fall either way.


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


def test_targets_match_torchvision_for_the_crop_and_the_flip_that_were_drawn(path):
    steps = [D.RandomResizedCropRGBImageDecoder((32, 48), (0.2, 0.6)), T.RandomHorizontalFlip()]
    pipelines = {"image": steps, "drawn": [D.GeometryDecoder(values=("crop_box", "flips"))]}
    drawn = next(iter(Loader(path, len(SAMPLES), seed=0, pipelines=pipelines, as_dict=True)))["drawn"].tolist()
    assert {row[4] for row in drawn} == {0, 1}
    for got, sample, (*box, is_flipped, _) in zip(load_objects(path, steps), SAMPLES, drawn, strict=True):

        def crop(*values, box=box):
            return [v2.functional.resized_crop(value, *box, size=[32, 48]) for value in values]

        assert_matches_torchvision(got, sample, [crop, v2.RandomHorizontalFlip(is_flipped)], is_flipped)
        sides = got["boxes"][:, 2:] - got["boxes"][:, :2]  # Each object fills its box.
        np.testing.assert_allclose(got["area"], sides.prod(axis=1) * got["valid"], rtol=1e-4)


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
