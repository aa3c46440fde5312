"""Samples whose objects each have a box, attributes, keypoints and an instance mask, and loaders of them."""

import numpy as np
from PIL import ExifTags, Image
from torchvision import tv_tensors

from stoker import Loader, PipelineSpec
from stoker.fields import BoxField, ImageField, InstanceMaskField, KeypointField, MaskField
from stoker.fields import decoders as D
from support import encode, picture, write

NAMES, MIRRORED = ["nose", "left_eye", "right_eye"], [0, 2, 1]
ATTRIBUTES = {"iscrowd": "bool", "area": "float32", "id": "int64"}


def objects(height, width, seed, count=3):
    """A sample in which object `n` has the label `n + 1`. It fills its box, and its keypoints lie inside that."""
    rng, masks, boxes = np.random.default_rng(seed), np.zeros((count, height, width), bool), np.zeros((count, 4))
    for mask, box in zip(masks, boxes, strict=True):
        (top, bottom), (left, right) = (np.sort(rng.choice(side + 1, 2, replace=False)) for side in (height, width))
        mask[top:bottom, left:right], box[:] = True, (left, top, right, bottom)
    places = boxes[:, None, :2] + rng.uniform(0.1, 0.9, (count, 3, 2)) * (boxes[:, None, 2:] - boxes[:, None, :2])
    numbers = np.arange(count)
    attributes = {"iscrowd": numbers % 2 == 1, "area": masks.sum(axis=(1, 2)), "id": 2**40 + 100 * seed + numbers}
    return {
        "image": picture(height, width, seed),
        "mask": (masks * (numbers[:, None, None] + 1)).max(axis=0, initial=0),
        "boxes": {"boxes": boxes, "labels": numbers + 1, **attributes},
        "keypoints": np.dstack([places, np.tile([2, 1, 2], (count, 1))]).astype(np.float32),
        "instances": masks,
    }


def painted(height, width, seed, count):
    """A sample whose image is white wherever there is an object, and mid-gray elsewhere."""
    sample = objects(height, width, seed, count)
    sample["image"][:] = np.where(sample["mask"] > 0, 255, 128)[..., None]
    return sample


def turned(pixels):
    """A JPEG that lies on its side, and that its EXIF data turns into `pixels`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode(np.rot90(pixels), exif=exif, quality=100, subsampling=0)


def write_objects(path, samples, **options):
    fields = {
        "image": ImageField(),
        "mask": MaskField(),
        "boxes": BoxField(attributes=ATTRIBUTES),
        "keypoints": KeypointField(NAMES, skeleton=[("nose", "left_eye"), (0, 2)]),
        "instances": InstanceMaskField(),
    }
    return write(path, fields, samples, **options)


def object_loader(path, operations, more=(), **options):
    pipelines = {
        "image": operations,
        "labels": PipelineSpec("boxes", D.BoxLabelDecoder()),
        "valid": PipelineSpec("boxes", D.BoxValidDecoder()),
        "merged": PipelineSpec("instances", D.InstanceMaskDecoder(merged=True)),
        **{name: PipelineSpec("boxes", D.BoxAttributeDecoder(name)) for name in ATTRIBUTES},
        **dict(more),
    }
    return Loader(path, **{"seed": 0, "batch_size": 1, "pipelines": pipelines, "as_dict": True, **options})


def load_objects(path, operations, more=(), **options):
    """One epoch, as a dict of arrays for each sample."""
    return [
        {name: np.array(np.asarray(values[row])) for name, values in batch.items()}
        for batch in object_loader(path, operations, more, **options)
        for row in range(len(batch["image"]))
    ]


def assert_aligned(got, slack):
    """Each valid row's mask fills its box and has its keypoints, and the image shows all masks."""
    for row in np.flatnonzero(got["valid"]):
        box, (rows, columns), points = got["boxes"][row], np.nonzero(got["instances"][row]), got["keypoints"][row]
        if min(box[2:] - box[:2]) > 2 * slack:
            extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(box, extent, atol=slack + 1e-4)
        seen = points[points[:, 2] > 0, :2]
        assert (seen >= box[:2] - 1 - slack).all() and (seen <= box[2:] + slack).all()
        assert got["labels"][row] == got["id"][row] % 2**40 % 100 + 1
    covered = got["instances"].any(axis=0)
    np.testing.assert_array_equal(got["merged"] > 0, covered)
    np.testing.assert_array_equal(got["mask"] > 0, covered)
    rows, columns = np.nonzero(covered)
    assert got["instances"][got["merged"][covered] - 1, rows, columns].all()
    assert ((got["image"][..., 0] > 191) != covered).mean() <= 0.05 * slack


def assert_matches_torchvision(got, sample, steps, is_mirrored, mirrored=MIRRORED):
    """Boxes, keypoints and masks, for the same parameters. What leaves the image at any step stays gone."""
    count, size = len(sample["instances"]), sample["image"].shape[:2]
    boxes = tv_tensors.BoundingBoxes(sample["boxes"]["boxes"], format="xyxy", canvas_size=size)
    points = tv_tensors.KeyPoints(sample["keypoints"][..., :2], canvas_size=size)
    masks, visibility = tv_tensors.Mask(np.uint8(sample["instances"])), sample["keypoints"][..., 2].copy()
    is_valid, is_clear = np.ones(count, bool), np.ones(visibility.shape, bool)
    for step in steps if count else ():
        boxes, points, masks = step(boxes, points, masks)
        is_valid &= (boxes[:, 2:] > boxes[:, :2] + 1e-6).all(dim=1).numpy()
        margins = np.minimum(points.numpy(), points.canvas_size[::-1] - points.numpy()).min(axis=2)
        visibility, is_clear = (
            visibility * (margins >= 0),
            is_clear & ((margins > 0) | (margins < -3) | (visibility == 0)),
        )
    is_valid &= (boxes[:, 2:] >= boxes[:, :2] + 1 - 1e-6).all(dim=1).numpy()
    assert got["valid"].tolist() == [*is_valid, *[False] * (len(got["valid"]) - count)]
    np.testing.assert_allclose(got["boxes"][:count][is_valid], boxes.numpy()[is_valid], atol=1e-3)
    for name in "id", "iscrowd":
        np.testing.assert_array_equal(got[name][:count], sample["boxes"][name] * is_valid)
    expected = np.dstack([points.numpy() * (visibility > 0)[..., None], visibility])
    found = got["keypoints"][:count, mirrored if is_mirrored else slice(None)]
    np.testing.assert_allclose(found[is_clear], expected[is_clear], atol=1e-3)
    assert not got["instances"][count:].any() and not got["keypoints"][count:].any()
    if count:
        assert (got["instances"][:count] != masks.numpy()).mean() < 2e-4  # Ties in a warp may fall either way.
