"""DETR trains from COCO's JSON, and gets the same loss from Stoker's batches as from its own image processor."""

import json
import runpy
from pathlib import Path

import pytest
from PIL import Image
from support import encode, picture
from support.annotated import coco, coco_image, coco_object, put_coco

from stoker.tools.write_dataset import main as write_dataset

pytestmark = pytest.mark.integration
MODEL = "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "detr.py"))


def losses_of_both(example, folder, work, count, shortest, longest):
    """For each batch of two of the first `count` photos: the loss from Stoker's inputs, and from the processor's."""
    import torch
    from transformers import AutoImageProcessor, DetrForObjectDetection

    path, annotations = work / "coco.stoker", folder / "annotations/instances.json"
    assert write_dataset([annotations, path, "--root", folder / "images", "--codec=tiled", "--workers=1"]) == 0
    document, model = json.loads(annotations.read_text()), DetrForObjectDetection.from_pretrained(MODEL).eval()
    processor = AutoImageProcessor.from_pretrained(MODEL, size={"shortest_edge": shortest, "longest_edge": longest})
    loader = example["make_loader"](path, shortest, longest, flip=0, order="sequential")
    for start, batch in zip(range(0, count, 2), loader, strict=False):
        images = document["images"][start : start + 2]
        photos = [Image.open(folder / "images" / image["file_name"]).convert("RGB") for image in images]
        targets = [
            {
                "image_id": image["id"],
                "annotations": [a for a in document["annotations"] if a["image_id"] == image["id"]],
            }
            for image in images
        ]
        ours, theirs = example["model_inputs"](batch), processor(photos, annotations=targets, return_tensors="pt")
        assert torch.equal(ours["pixel_mask"], theirs["pixel_mask"].bool())
        for one, other in zip(ours["labels"], theirs["labels"], strict=True):
            assert torch.equal(one["class_labels"], other["class_labels"])
            assert torch.allclose(one["boxes"], other["boxes"], atol=1e-4)
        with torch.no_grad():
            yield model(**ours).loss.item(), model(**theirs).loss.item()


def test_the_loss_is_within_a_percent_of_that_from_the_image_processor(example, real_data, tmp_path):
    ours, theirs = zip(*losses_of_both(example, real_data / "coco_json", tmp_path, 2, 480, 800), strict=True)
    assert sum(ours) == pytest.approx(sum(theirs), rel=0.01)


def test_the_example_learns(example, tmp_path):
    import torch

    torch.manual_seed(0)
    images = [coco_image(n, file_name=f"{n}.jpg", height=100, width=140) for n in (1, 2)]
    objects = [coco_object(1, bbox=[20, 20, 60, 50]), coco_object(2, iscrowd=1)]
    files = {f"{n}.jpg": encode(picture(100, 140, n)) for n in (1, 2)}
    path = put_coco(tmp_path / "in", coco(objects, images), files=files)
    losses = example["main"](path, path.parent, tmp_path, epochs=4, min_size=64, max_size=96)
    assert len(losses) == 4 and losses[-1] < losses[0]
