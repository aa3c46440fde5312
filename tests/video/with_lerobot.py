"""Runs in a Python that has `lerobot`: records three episodes in FOLDER/robot, and saves what the package reads back.

Usage: python with_lerobot.py FOLDER OFFSETS_AS_JSON
"""

import json
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from PIL import Image

FPS, LENGTHS = 30, [13, 5, 22]
CAMERAS = {"observation.images.top": "video", "observation.images.side": "video", "observation.images.wrist": "image"}
ARRAYS = {"observation.state": 6, "action": 4, "next.reward": 1}


def record(root):
    features = {
        name: {"dtype": kind, "shape": (64, 96, 3), "names": ["height", "width", "channels"]}
        for name, kind in CAMERAS.items()
    }
    features |= {name: {"dtype": "float32", "shape": (size,), "names": None} for name, size in ARRAYS.items()}
    dataset = LeRobotDataset.create("local/robot", FPS, features, root=root, video_backend="pyav")
    rng = np.random.default_rng(0)
    for number, length in enumerate(LENGTHS):
        coarse = {name: rng.integers(160, size=(4, 16, 1)) + rng.integers(96, size=(4, 16, 3)) for name in CAMERAS}
        scenes = {name: np.asarray(Image.fromarray(np.uint8(each)).resize((256, 64))) for name, each in coarse.items()}
        for frame in range(length):
            values = {name: scene[:, 6 * frame : 6 * frame + 96].copy() for name, scene in scenes.items()}
            values |= {name: rng.normal(size=size).astype(np.float32) for name, size in ARRAYS.items()}
            dataset.add_frame(values | {"task": f"task {number % 2}"})
        dataset.save_episode()
    dataset.finalize()


def read_back(root, offsets):
    deltas = {name: [offset / FPS for offset in own] for name, own in offsets.items()}
    dataset = LeRobotDataset("local/robot", root, delta_timestamps=deltas, video_backend="pyav")
    items = [dataset[index] for index in range(len(dataset))]
    columns = {
        name: np.stack([np.asarray(item[name]) for item in items])
        for name in items[0].keys() - {"index", "frame_index"}
    }
    return columns | {name: np.uint8(np.rint(np.moveaxis(columns[name], 2, 4) * 255)) for name in CAMERAS}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    record(folder / "robot")
    np.savez(folder / "expected.npz", **read_back(folder / "robot", json.loads(sys.argv[2])))
