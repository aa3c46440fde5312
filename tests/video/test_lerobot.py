"""LeRobot datasets as a source: generated ones in its layouts, and one that the package itself writes and reads."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import sources as source_support
from support.lerobot import FPS, LENGTHS, TASKS, TOP, WRIST, episode, write_lerobot
from support.video_files import plain_frames

from stoker import FrameWindows, Loader
from stoker.fields import decoders as D

convert = source_support.convert

FIELDS = [TOP, WRIST, "action", "grid", "next.done", "timestamp", "task_index", "episode_index", "task"]


@pytest.mark.parametrize("flags", [[], ["--codec", "tiled"]])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_each_episode_is_a_sample(tmp_path, convert, version, flags):
    root = write_lerobot(tmp_path / "robot", version)
    outcome = convert(root, *flags)
    dataset = outcome.dataset
    assert (list(dataset.fields), outcome.keys) == (FIELDS, ["episode_000000", "episode_000001", "episode_000002"])
    assert "warning" not in outcome.err
    assert "columns that only count the frames: 2" in outcome.out
    assert (dataset.metadata["fps"], dataset.metadata["tasks"]) == (FPS, TASKS)
    assert version == "v2.1" or dataset.metadata["stats"] == {"action": {"mean": [0.5, None, 1]}}
    played = np.concatenate([plain_frames(file)[0] for file in sorted(root.rglob("*.mp4"))])
    for number, frames in enumerate(np.split(played, np.cumsum(LENGTHS)[:-1])):
        sample, expected = dict(zip(FIELDS, dataset[number], strict=True)), episode(number) | {TOP: frames}
        for name in FIELDS[:-2]:
            np.testing.assert_array_equal(np.asarray(sample[name]), expected[name], strict=True)
        assert (sample[TOP].fps, sample[WRIST].fps) == pytest.approx((FPS, FPS))
        assert (sample["episode_index"], sample["task"]) == (number, TASKS[number % 2])


def test_left_over_images_make_it_a_folder_of_images_without_the_flag(tmp_path, convert):
    root = write_lerobot(tmp_path / "robot", "v3.0")
    outcome = convert(source_support.put(root, {"images/top/0.png": source_support.png(0)}))
    assert outcome.keys == ["images/top/0.png"]
    assert "is read as a folder of images. To store its episodes, pass --videos" in outcome.err
    assert list(convert(root, "--videos").dataset.fields) == FIELDS


def test_depth_maps(tmp_path, convert):
    root = write_lerobot(tmp_path / "robot", "v3.0")
    info = json.loads((root / "meta/info.json").read_text())
    for name in (TOP, WRIST):
        info["features"][name]["info"] = {"is_depth_map": True}
    (root / "meta/info.json").write_text(json.dumps(info))
    assert f"not as distances: 1. --column {TOP}=drop" in convert(root).err
    outcome = convert(root, "--column", f"{TOP}=drop")
    np.testing.assert_array_equal(outcome.dataset[0][0], np.float32(episode(0)[WRIST]), strict=True)


def test_flags(tmp_path, convert):
    root = write_lerobot(tmp_path / "robot", "v3.0")
    outcome = convert(root, "--codec", "tiled-jpeg", "--max-resolution", 12, "--column", "grid=drop", "--workers", 2)
    assert [value.shape for value in outcome.dataset[0][:4]] == [(7, 8, 12, 3), (7, 8, 12, 3), (7, 3), (7,)]
    assert convert(root, "--codec", "tiled", "--fps", 5).failed(2, "fewer frames than the actions")
    assert convert(root, "--column", "grid=text").failed(2, "can only drop 'grid'")
    assert convert(root, root).failed(2, "one at a time")
    assert convert(tmp_path, "--videos").failed(1, "holds a LeRobot dataset", "robot/meta")


def changed(name, alter):
    return lambda number, values: values | {name: alter(values[name])} if number == 1 else values


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (changed(TOP, lambda frames: frames[:2]), "has 3 rows, but 2 frames in"),
        (changed("timestamp", lambda times: times * 2), "row 1 has the timestamp 0.2, which does not fit 10 fps"),
        (changed("action", lambda rows: rows[:, :2]), "not every row of 'action' has the shape (3,)"),
        (changed("task_index", lambda rows: rows + 5), "its task_index is 6"),
        (changed("episode_index", lambda rows: rows + 5), "its length is given as 3, but it has 0 rows"),
    ],
)
def test_a_bad_episode_is_named_and_can_be_skipped(tmp_path, convert, change, cause):
    root = write_lerobot(tmp_path / "robot", "v2.1", change)
    assert convert(root).failed(1, "episode_000001", cause, "--skip-bad")
    assert convert(root, "--skip-bad").keys == ["episode_000000", "episode_000002"]


def test_what_is_not_kept_is_reported(tmp_path, convert):
    root = write_lerobot(tmp_path / "robot", "v3.0", changed("task_index", lambda rows: np.array([0, 1, 1])))
    info = json.loads((root / "meta/info.json").read_text())
    del info["features"]["grid"]
    (root / "meta/info.json").write_text(json.dumps(info | {"total_episodes": 4}), "utf-8-sig")
    errors = convert(root).err
    assert "several tasks, of which 'task' is the first: 1, episode_000001" in errors
    assert "does not list, and are not stored: 1, grid" in errors
    assert "counts 4 episodes, but 3 are listed" in errors


def test_a_partial_download(tmp_path, convert):
    root = write_lerobot(tmp_path / "robot", "v3.0")
    (root / f"videos/{TOP}/chunk-000/file-001.mp4").unlink()
    assert convert(root).failed(1, "episode_000002", "file-001.mp4", "--skip-bad")
    (root / "data/chunk-000/file-000.parquet").write_bytes(b"PAR1")
    assert convert(root).failed(1, "file-000.parquet cannot be read as Parquet")
    (root / "meta/info.json").write_text('{"codebase_version": "v3.0"}')
    assert convert(root).failed(1, "info.json is not as LeRobot writes it: it lacks 'fps'")


@pytest.mark.integration
@pytest.mark.skipif(not os.environ.get("STOKER_LEROBOT_PYTHON"), reason="STOKER_LEROBOT_PYTHON is not set")
def test_frames_and_actions_equal_those_that_the_package_gives(tmp_path, convert):
    offsets = {TOP: [-2, -1, 0], "observation.images.side": [0, 3], WRIST: [-1, 0], "observation.state": [-1, 0]}
    offsets |= {"action": list(range(-1, 8)), "next.reward": [0, 1]}
    script = Path(__file__).parent / "with_lerobot.py"
    environment = {"PATH": os.environ["PATH"], "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    command = [os.environ["STOKER_LEROBOT_PYTHON"], "-P", script, tmp_path, json.dumps(offsets)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    expected = np.load(tmp_path / "expected.npz")
    pipelines = {
        name: [D.ClipDecoder(offsets=own, follow=name != TOP) if "images" in name else D.FrameArrayDecoder(own)]
        for name, own in offsets.items()
    }
    pipelines |= {f"{name}_is_pad": [D.FramePaddingDecoder(name)] for name in offsets}
    pipelines |= {name: [D.FrameArrayDecoder([0])] for name in ("timestamp", "task_index")} | {
        "task": [D.TextDecoder()]
    }
    for codec in ("auto", "tiled"):
        outcome, count = convert(tmp_path / "robot", "--codec", codec), len(expected["task"])
        assert len(outcome.dataset) == 3
        with Loader(FrameWindows(outcome.path), count, pipelines=pipelines, as_dict=True, drop_last=False) as loader:
            (batch,) = loader
        assert set(batch) == set(expected)
        assert batch["action_is_pad"].any()
        for name, values in expected.items():
            found = np.asarray(batch[name])
            if codec == "auto" and name in (TOP, "observation.images.side"):
                # The loader turns YUV into RGB with its own rounding. A neighbouring frame is many times further off.
                errors = np.abs(found.astype(int) - values).mean(axis=(2, 3, 4))
                assert errors.max() <= 2
                assert np.abs(found[1:, -1].astype(int) - values[:-1, -1]).mean() > 8
            else:
                np.testing.assert_array_equal(found[:, 0] if found.ndim > values.ndim else found, values, name)
        if codec == "auto":
            played = np.concatenate([np.asarray(sample[0]) for sample in outcome.dataset])
            np.testing.assert_array_equal(played, expected[TOP][:, -1])
