"""DETR trains from COCO's JSON, and gets the same loss from Stoker's batches as from its own image processor."""

import json
import os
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


@pytest.fixture
def inputs_of_both(example, real_data, tmp_path):
    """For each batch of two of COCO's photos: the model's inputs from Stoker, and from its processor as it comes."""
    from transformers import AutoImageProcessor

    folder, path = real_data / "coco_json", tmp_path / "coco.stoker"
    annotations = folder / "annotations/instances.json"
    assert write_dataset([annotations, path, "--root", folder / "images", "--codec=tiled", "--workers=1"]) == 0
    document, processor = json.loads(annotations.read_text()), AutoImageProcessor.from_pretrained(MODEL)
    loader = example["make_loader"](path, 800, 1333, flip=0, order="sequential")

    def processed(images):
        photos = [Image.open(folder / "images" / image["file_name"]).convert("RGB") for image in images]
        targets = [
            {"image_id": each["id"], "annotations": [a for a in document["annotations"] if a["image_id"] == each["id"]]}
            for each in images
        ]
        return processor(photos, annotations=targets, return_tensors="pt")

    pairs = zip(document["images"][::2], document["images"][1::2], strict=True)
    return zip(map(example["model_inputs"], loader), map(processed, pairs), strict=True)


def test_the_inputs_are_those_of_the_image_processor(example, inputs_of_both):
    import torch

    for ours, theirs in inputs_of_both:
        assert torch.equal(ours["pixel_mask"], theirs["pixel_mask"].bool())
        for one, other in zip(ours["labels"], theirs["labels"], strict=True):
            assert torch.equal(one["class_labels"], other["class_labels"])
            assert torch.allclose(one["boxes"], other["boxes"], atol=1e-6)
        levels = (ours["pixel_values"] - theirs["pixel_values"]) * torch.tensor(example["STD"])[:, None, None]
        assert levels.abs().mean() < 0.5


@pytest.mark.skipif(not os.environ.get("STOKER_TEST_LOSS"), reason="takes minutes on a CPU; set STOKER_TEST_LOSS=1")
def test_the_loss_is_within_a_percent_of_that_from_the_image_processor(inputs_of_both):
    """Fewer photos would not do: noise of half a level in the processor's own pixels moves a batch's loss by 1%."""
    import torch
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained(MODEL).eval()
    with torch.inference_mode():
        losses = torch.tensor([[model(**inputs).loss for inputs in both] for both in inputs_of_both])
    print(f"Each batch's loss from Stoker and from the processor:\n{losses}")
    ours, theirs = losses.mean(0).tolist()
    assert ours == pytest.approx(theirs, rel=0.01)


def test_the_example_learns(example, tmp_path):
    import torch

    torch.manual_seed(0)
    images = [coco_image(n, file_name=f"{n}.jpg", height=100, width=140) for n in (1, 2)]
    objects = [coco_object(1, bbox=[20, 20, 60, 50]), coco_object(2, iscrowd=1)]
    files = {f"{n}.jpg": encode(picture(100, 140, n)) for n in (1, 2)}
    path = put_coco(tmp_path / "in", coco(objects, images), files=files)
    losses = example["main"](path, path.parent, tmp_path, epochs=3, min_size=64, max_size=96)
    assert len(losses) == 3 and losses[-1] < losses[0]
