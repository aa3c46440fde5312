"""The example that classifies clips learns what only the order of their frames can tell."""

import runpy
from pathlib import Path

import pytest
from support.augmenting import one_torch_thread  # noqa: F401
from support.sources import put
from support.video import moving_frames
from support.video_files import encoded_video

pytestmark = pytest.mark.integration


def test_it_tells_videos_from_the_same_played_backwards(tmp_path):
    for split, seeds in (("train", range(8)), ("val", range(8, 14))):
        for seed in seeds:
            frames = moving_frames(12, 40, 40, seed)
            files = {f"left/{seed}.mp4": encoded_video(frames), f"right/{seed}.mp4": encoded_video(frames[::-1])}
            put(tmp_path / split, files)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "video_classes.py"))["main"]
    assert main(tmp_path / "train", tmp_path / "val", tmp_path) > 0.9
