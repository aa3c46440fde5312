"""Samples whose objects each have a box, attributes, keypoints and an instance mask, and loaders of them."""

import numpy as np
from PIL import ExifTags, Image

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


def object_loader(path, operations, **options):
    pipelines = {
        "image": operations,
        "labels": PipelineSpec("boxes", D.BoxLabelDecoder()),
        "valid": PipelineSpec("boxes", D.BoxValidDecoder()),
        "merged": PipelineSpec("instances", D.InstanceMaskDecoder(merged=True)),
        **{name: PipelineSpec("boxes", D.BoxAttributeDecoder(name)) for name in ATTRIBUTES},
    }
    return Loader(path, **{"seed": 0, "batch_size": 1, "pipelines": pipelines, "as_dict": True, **options})


def load_objects(path, operations, **options):
    """One epoch, as a dict of arrays for each sample."""
    return [
        {name: np.array(np.asarray(values[row])) for name, values in batch.items()}
        for batch in object_loader(path, operations, **options)
        for row in range(len(batch["image"]))
    ]
