"""IoU crop, zoom-out, large-scale jitter and the mosaic, with everything following."""

from collections import Counter

import numpy as np
import pytest
import torch
from support.geometry import distance
from support.targets import (
    assert_aligned,
    assert_matches_torchvision,
    load_objects,
    object_loader,
    objects,
    painted,
    write_objects,
)
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker import Loader, PipelineError, PipelineSpec
from stoker import transforms as T
from stoker.fields import decoders as D

FILL = 7


SAMPLES = [painted(40 + 3 * n, 70 - 4 * n, n, count) for n, count in enumerate([3, 0, 2, 1, 3, 2, 3, 1])]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_objects(tmp_path_factory.mktemp("detection") / "a.stoker", SAMPLES)


@pytest.mark.parametrize(
    ("steps", "slack"),
    [
        ([T.RandomZoomOut(FILL), T.RandomIoUCrop(), T.RandomHorizontalFlip()], 0),
        ([T.RandomIoUCrop(), T.RandomZoomOut(FILL, p=1)], 0),
        ([T.RandomZoomOut(FILL), T.RandomIoUCrop(), T.RandomHorizontalFlip(), T.Resize((90, 100))], 2),
        ([T.ScaleJitter(64), T.FixedSizeCrop(64, FILL), T.RandomHorizontalFlip()], 2),
        ([T.RandomZoomOut(FILL), T.ScaleJitter(64), T.RandomCrop(20, pad_if_needed=True, fill=FILL)], 4),
        ([T.ScaleJitter(64, (0.5, 1.5))], 2),
    ],
    ids=["ssd unresized", "crop first", "ssd", "large-scale jitter", "all", "jitter"],
)
def test_everything_follows_a_new_frame(path, steps, slack):
    loaded = load_objects(path, [D.PaddedRGBImageDecoder(), *steps], batch_size=4, indices=np.arange(32) % 8)
    for got in loaded:
        assert_aligned(got, slack)
    assert sum(got["valid"].sum() for got in loaded) > 4


def cropping(top, left, height, width):
    return lambda *values: [v2.functional.crop(value, top, left, height, width) for value in values]


def as_iou_crop(drawn):
    def crop(boxes, *others):
        centres, (top, left, height, width) = (boxes[:, :2] + boxes[:, 2:]) / 2, drawn["crop_box"]
        inside = ((centres > torch.tensor([left, top])) & (centres < torch.tensor([left + width, top + height]))).all(1)
        parameters = {"top": top, "left": left, "height": height, "width": width, "is_within_crop_area": inside}
        return [v2.RandomIoUCrop().transform(value, parameters) for value in (boxes, *others)]

    return [crop]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([T.RandomIoUCrop()], as_iou_crop),
        ([T.RandomIoUCrop(), T.Resize((45, 37))], lambda drawn: [*as_iou_crop(drawn), v2.Resize((45, 37))]),
        ([T.RandomZoomOut(p=1)], lambda drawn: [cropping(*drawn["crop_offset"], *drawn["size"])]),
        ([T.ScaleJitter(64)], lambda drawn: [v2.Resize(drawn["size"])]),
        (
            [T.ScaleJitter(64), T.FixedSizeCrop(48)],
            lambda drawn: [v2.Resize(drawn["uncropped"]), cropping(*drawn["crop_offset"], 48, 48)],
        ),
    ],
    ids=["iou", "iou, resize", "zoom-out", "jitter", "large-scale jitter"],
)
def test_targets_match_torchvision_for_the_parameters_that_were_drawn(path, ours, theirs):
    described = {name: [D.GeometryDecoder(values=name)] for name in ("crop_box", "crop_offset", "size")}
    loaded, firsts = (load_objects(path, [D.PaddedRGBImageDecoder(), *steps], described) for steps in (ours, ours[:1]))
    for got, first, sample in zip(loaded, firsts, SAMPLES, strict=True):
        drawn = {name: got[name].tolist() for name in described} | {"uncropped": first["size"].tolist()}
        assert_matches_torchvision(got, sample, theirs(drawn), is_mirrored=False)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([T.RandomZoomOut()], [v2.RandomZoomOut()]),
        ([T.RandomIoUCrop(trials=4)], [v2.RandomIoUCrop(trials=4)]),
        ([T.RandomZoomOut(p=1), T.RandomIoUCrop(trials=5)], [v2.RandomZoomOut(p=1), v2.RandomIoUCrop(trials=5)]),
        (
            [T.ScaleJitter((50, 60)), T.RandomCrop(50, pad_if_needed=True)],
            [v2.ScaleJitter((50, 60)), v2.RandomCrop(50, pad_if_needed=True)],
        ),
    ],
    ids=["zoom-out", "iou", "both", "jitter"],
)
def test_boxes_have_torchvisions_distributions(path, ours, theirs):
    count, sample = 250, SAMPLES[0]
    pipelines = {"image": [D.PaddedRGBImageDecoder(), *ours], "mask": None, "keypoints": None, "instances": None}
    found = np.concatenate(
        [batch[1].numpy().copy() for batch in Loader(path, 50, seed=0, indices=[0] * count, pipelines=pipelines)]
    )
    torch.manual_seed(0)
    boxes = tv_tensors.BoundingBoxes(sample["boxes"]["boxes"], format="xyxy", canvas_size=sample["mask"].shape)
    image = tv_tensors.Image(torch.zeros(1, *sample["mask"].shape, dtype=torch.uint8))
    expected = np.stack([v2.Compose(theirs)(image, boxes)[1].numpy() for _ in range(count)])
    expected *= (expected[..., 2:] > expected[..., :2]).all(axis=2, keepdims=True)
    for row, side in np.ndindex(3, 4):
        assert distance(found[:, row, side], expected[:, row, side]) < 0.17


def test_a_random_apply_decides_once_for_the_steps_in_it(path):
    def sizes(p):
        steps = [T.RandomApply([T.RandomIoUCrop(0.5, 0.5, sampler_options=[0]), T.RandomZoomOut(0, (3, 3), 1)], p)]
        loaded = load_objects(path, [D.PaddedRGBImageDecoder(), *steps], indices=[0] * 200)
        return Counter(got["mask"].shape for got in loaded)

    assert sizes(0).keys() == {(40, 70)} and sizes(1).keys() == {(60, 105)}
    assert sizes(0.75) == {(40, 70): pytest.approx(50, abs=20), (60, 105): pytest.approx(150, abs=20)}


def test_an_unresized_frame_has_the_stored_pixels_and_the_fill(tmp_path):
    sample = objects(30, 40, 0, 1) | {"mask": np.ones((30, 40), np.uint8)}
    path, steps = (
        write_objects(tmp_path / "a.stoker", [sample]),
        [D.PaddedRGBImageDecoder(), T.RandomZoomOut(FILL, p=1)],
    )
    (got,) = load_objects(path, steps)
    np.testing.assert_array_equal(got["image"][got["mask"] > 0], sample["image"].reshape(-1, 3))
    assert set(got["image"][got["mask"] == 0].flat) == {FILL}
    assert "PaddedRGBImageDecoder + RandomZoomOut" in object_loader(path, steps).explain()


LETTERBOX = D.ResizeRGBImageDecoder(96, letterbox=True, fill=FILL)


@pytest.mark.parametrize("batch_size", [1, 3, 8])
@pytest.mark.parametrize(
    "steps",
    [
        [LETTERBOX, T.RandomHorizontalFlip(), T.Mosaic(fill=FILL), T.RandomHorizontalFlip(), T.RandomCrop(80)],
        [D.RandomResizedCropRGBImageDecoder(96), T.Mosaic(0.5), T.RandomApply([T.RandomRotation((90, 90))])],
    ],
    ids=["letterboxed", "cropped"],
)
def test_everything_follows_a_mosaic(path, steps, batch_size):
    loaded = load_objects(path, steps, batch_size=batch_size)
    for index, got in enumerate(loaded):
        assert got["boxes"].shape == (12, 4) and len(got["keypoints"]) == len(got["instances"]) == 12
        assert_aligned(got, 4)
        sources = [set(ids[ids > 0] % 2**40 // 100) for ids in got["id"].reshape(4, 3)]
        assert sources[0] <= {index} and all(len(tile) <= 1 for tile in sources)
        assert batch_size < 4 or sum(map(len, sources)) == len(set().union(*sources))
    assert any(got["valid"][3:].any() for got in loaded)


def test_a_mosaic_leaves_out_the_letterboxes_and_moves_a_second_image_too(path):
    mosaic = T.Mosaic(scale=(4, 4), translate=0, fill=0)
    pipelines = {"image": [LETTERBOX, mosaic], "copy": PipelineSpec("image", D.FollowingImageDecoder("image", fill=0))}
    (batch,) = Loader(path, 8, seed=0, pipelines=pipelines, as_dict=True)
    np.testing.assert_array_equal(batch["copy"], batch["image"])
    assert batch["image"].min() >= 128
    unchanged = load_objects(path, [LETTERBOX, T.Mosaic(0)], batch_size=4)
    for got, expected in zip(unchanged, load_objects(path, [LETTERBOX]), strict=True):
        np.testing.assert_equal({name: value[: len(expected[name])] for name, value in got.items()}, expected)


@pytest.mark.parametrize(
    ("pipelines", "message"),
    [
        ({"image": [LETTERBOX, T.RandomIoUCrop()]}, "RandomIoUCrop: .*right after PaddedRGBImageDecoder"),
        (
            {"image": [D.PaddedRGBImageDecoder(), T.ScaleJitter(64), T.RandomZoomOut()]},
            "RandomZoomOut: .*in this order",
        ),
        ({"image": [D.PaddedRGBImageDecoder(), T.RandomIoUCrop()], "boxes": None}, "Load the boxes too"),
        ({"image": [D.PaddedRGBImageDecoder(), T.RandomZoomOut(1), T.FixedSizeCrop(9, 2)]}, "Give them one"),
        ({"image": [LETTERBOX, T.NormalizeImage(0, 1), T.Mosaic()]}, "Put it before NormalizeImage"),
        ({"image": [LETTERBOX, T.Mosaic(), T.Mosaic()]}, "only one"),
        ({"image": [D.PaddedRGBImageDecoder(), T.Mosaic()]}, "needs images of one size"),
        ({"image": [LETTERBOX, T.Mosaic()], "shown": [D.PixelMaskDecoder()]}, "a mosaic"),
    ],
)
def test_a_step_in_the_wrong_place_names_the_cure(path, pipelines, message):
    with pytest.raises(PipelineError, match=message):
        Loader(path, 2, pipelines=pipelines)
