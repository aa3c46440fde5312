"""The keypoint and super-resolution examples, and previews of what follows an image."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import picture, write
from support.annotated import TRIANGLE, coco, coco_image, coco_object, photo, put_coco
from support.augmenting import one_torch_thread  # noqa: F401
from support.targets import NAMES

from stoker import Loader
from stoker import transforms as T
from stoker.fields import ImageField, InstanceMaskField, KeypointField, NDArrayField
from stoker.fields import decoders as D
from stoker.tools.dump_dataset import main as dump_dataset

LEFT, RIGHT = (0, 220, 255), (255, 140, 0)


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"]


@pytest.mark.integration
def test_the_keypoint_example_learns(tmp_path):
    person = {"id": 3, "name": "person", "keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}
    people = [
        coco_object(n, image_id=n, keypoints=[5 + n, 4, 2, 9, 9, 2, 12, 7, 1], segmentation=[TRIANGLE])
        for n in (1, 2, 3)
    ]
    document = coco(people, [coco_image(n) for n in range(1, 5)], categories=[person])
    annotations = put_coco(tmp_path, document, files={"3.png": photo(3), "4.png": photo(4)})
    losses = example("keypoints.py")(annotations, tmp_path, tmp_path, epochs=12)
    assert losses[-1] < losses[0] / 2


@pytest.mark.integration
def test_the_super_resolution_example_learns(tmp_path):
    for number in range(4):
        Image.fromarray(picture(101 + number, 130, number)).save(tmp_path / f"{number}.png")
    losses = example("super_resolution.py")(tmp_path, tmp_path, epochs=12)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("drawer", ["loader", "merged", "flipped", "dump_dataset"])
def test_previews_draw_keypoints_instances_and_depth(tmp_path, drawer):
    masks, depth = np.zeros((1, 32, 32), bool), np.zeros((32, 32), np.float32)
    masks[0, 20:, :], depth[:8] = True, 1000
    fields = {
        "image": ImageField(),
        "keypoints": KeypointField(["left", "right"]),
        "instances": InstanceMaskField(),
        "depth": NDArrayField(np.float32, (32, 32)),
    }
    path = write(tmp_path / "a.stoker", fields, [(np.zeros((32, 32, 3), np.uint8), [[4, 4], [28, 12]], masks, depth)])
    if drawer == "dump_dataset":
        assert dump_dataset([str(path), f"--preview={tmp_path}/a.png"]) == 0
    else:
        pipelines = {
            "image": [D.SimpleRGBImageDecoder(), T.RandomHorizontalFlip(drawer == "flipped")],
            "instances": [D.InstanceMaskDecoder(merged=drawer == "merged")],
            "depth": [D.FollowingImageDecoder()],
        }
        Loader(path, 1, pipelines=pipelines).preview(tmp_path / "a.png")
    sheet = np.asarray(Image.open(tmp_path / "a.png"))
    side = (sheet.shape[1] - 24) // 2

    def colour(x, y, tile=0):
        return tuple(sheet[8 + y * side // 32, 8 + tile * (side + 8) + x * side // 32].tolist())

    assert (colour(3, 12), colour(27, 4)) == (LEFT, RIGHT) if drawer == "flipped" else colour(4, 4) == LEFT
    assert colour(16, 16) == (0, 0, 0) != colour(16, 26)
    assert (colour(16, 4, tile=1), colour(16, 16, tile=1)) == ((255, 255, 255), (0, 0, 0))
