"""Scenes with masks and boxes, and their way through Stoker and through torchvision."""

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from stoker import Loader, PipelineSpec
from stoker.fields import BoxField, ImageField, MaskField
from stoker.fields.decoders import BoxDecoder, BoxLabelDecoder, BoxValidDecoder, MaskDecoder
from support import picture, write

IGNORE = 255


def scene(height, width, seed, count=3):
    """An image, a mask and boxes. Box `n` has the label `n + 1`, and is painted on the mask."""
    rng, mask, boxes = np.random.default_rng(seed), np.zeros((height, width), np.uint8), []
    for label in range(1, count + 1):
        (top, bottom), (left, right) = (np.sort(rng.choice(side + 1, 2, replace=False)) for side in (height, width))
        mask[top:bottom, left:right] = label
        boxes.append([left, top, right, bottom])
    return picture(height, width, seed), mask, {"boxes": boxes, "labels": list(range(1, count + 1))}


def write_scenes(path, scenes, **image_options):
    return write(path, {"image": ImageField(**image_options), "mask": MaskField(), "boxes": BoxField()}, scenes)


def load_scenes(path, operations, with_boxes=True, mask=None, **options):
    """One epoch, as a dict of arrays."""
    pipelines = {"image": operations, "mask": [mask or MaskDecoder(fill=IGNORE)], "boxes": None}
    if with_boxes:
        pipelines["boxes"] = [BoxDecoder()]
        pipelines["labels"] = PipelineSpec("boxes", BoxLabelDecoder())
        pipelines["valid"] = PipelineSpec("boxes", BoxValidDecoder())
    batches = list(Loader(path, **{"seed": 0, "pipelines": pipelines, "as_dict": True, **options}))
    return {name: np.concatenate([np.asarray(batch[name]) for batch in batches]) for name in batches[0]}


def through_torchvision(transform, image, mask, boxes=None):
    inputs = [Image.fromarray(image), tv_tensors.Mask(torch.from_numpy(mask))]
    if boxes is not None:
        corners = torch.tensor(boxes["boxes"], dtype=torch.float32).reshape(-1, 4)
        inputs.append(tv_tensors.BoundingBoxes(corners, format="xyxy", canvas_size=mask.shape))
    return [np.asarray(output) for output in transform(inputs)]


def assert_boxes_match(got, index, expected):
    is_valid = (expected[:, 2:] - expected[:, :2]).min(axis=1, initial=np.inf) >= 1 - 1e-4
    assert got["valid"][index, : len(expected)].tolist() == is_valid.tolist()
    assert not got["valid"][index, len(expected) :].any()
    assert np.allclose(got["boxes"][index][got["valid"][index]], expected[is_valid], atol=1e-3)
    places = np.arange(1, got["labels"].shape[1] + 1)
    assert np.array_equal(got["labels"][index], np.where(got["valid"][index], places, -1))


def distance(first, second):
    """Kolmogorov and Smirnov's, between two samples."""
    first, second = np.sort(np.round(first, 3)), np.sort(np.round(second, 3))
    points = np.concatenate([first, second])
    shares = [np.searchsorted(sample, points, "right") / len(sample) for sample in (first, second)]
    return np.abs(shares[0] - shares[1]).max()
