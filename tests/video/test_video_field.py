"""`VideoField`: what it takes and refuses, and the `Video` that comes back."""

import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import write
from support.video import TimedFrames, load_clips, moving_frames, write_videos
from support.video_files import encoded_video

from stoker import BadSampleError, Dataset, DatasetWriter, UsageError, merge_datasets
from stoker.dataset_format.common.account import ConversionWarning
from stoker.dataset_format.layout import TILES, VIDEOS
from stoker.dataset_format.write import processes, spool
from stoker.fields import VideoField
from stoker.fields import decoders as D

FRAMES = moving_frames(12, 37, 51)


def stored(tmp_path, value, **options):
    return Dataset(write_videos(tmp_path / "v.stoker", [value], **options))[0][0]


def test_a_video_acts_as_an_array_of_frames(tmp_path):
    video = pickle.loads(pickle.dumps(stored(tmp_path, FRAMES, fps=24)))
    assert (len(video), video.shape, video.duration, video.fps) == (12, FRAMES.shape, 0.5, 24)
    assert repr(video) == "<Video: 12 frames of 51x37, 0.50 s>"
    np.testing.assert_allclose(video.times, np.arange(12) / 24)
    for index in (
        3,
        -1,
        slice(None, None, -5),
        slice(0),
        [7, 2, 7],
        np.array([[1], [0]]),
        (2, slice(3), 4),
        ([5, 6], ..., 0),
        (..., 0),
        ([5, 6], [1, 2]),
        (slice(4), [1, 2]),
        np.arange(12) % 5 == 0,
    ):
        np.testing.assert_array_equal(video[index], FRAMES[index], strict=True)
    np.testing.assert_array_equal(np.asarray(video), FRAMES)
    np.testing.assert_array_equal(list(video), FRAMES)
    with pytest.raises(IndexError):
        video[12]


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (torch.from_numpy(FRAMES).permute(0, 3, 1, 2), {"layout": "chw"}, FRAMES),
        ([Image.fromarray(frame) for frame in FRAMES], {}, FRAMES),
        (iter(FRAMES), {"codec": "tiled"}, FRAMES),
        (FRAMES[..., 0], {}, FRAMES[..., :1].repeat(3, -1)),
        (np.zeros((2, 300, 300, 3), np.uint8), {}, np.zeros((2, 300, 300, 3))),
    ],
)
def test_the_forms_of_frames(tmp_path, value, options, expected):
    np.testing.assert_array_equal(stored(tmp_path, value, **options), expected)
    clip = load_clips(tmp_path / "v.stoker", [D.ClipDecoder(None, len(expected))])["video"][0]
    np.testing.assert_array_equal(clip, expected)


def test_tiled_jpeg_with_a_resolution_and_a_rate(tmp_path):
    frames, options = moving_frames(30, 96, 128), {"max_resolution": 64, "fps": 10, "quality": 95}
    video = stored(tmp_path, TimedFrames(frames, np.round(np.arange(30) / 30, 3)), codec="tiled-jpeg", **options)
    assert (video.shape, video.fps) == ((10, 48, 64, 3), pytest.approx(10, abs=0.02))
    expected = np.array([Image.fromarray(frame).resize((64, 48)) for frame in frames[::3]], float)
    clip = load_clips(tmp_path / "v.stoker", [D.ClipDecoder(None, 10)])["video"][0]
    assert np.abs(video[:] - expected).mean() < 4 < np.abs(video[1:] - expected[:-1]).mean()
    assert np.abs(clip - video[:].astype(float)).mean() < 1
    assert int.from_bytes((tmp_path / "v.stoker").read_bytes()[12:16], "little") == VIDEOS | TILES


def test_videos_are_copied_converted_and_merged(tmp_path):
    first = write_videos(tmp_path / "a.stoker", [FRAMES], codec="tiled-jpeg", fps=12)
    video = Dataset(first)[0][0]
    assert write_videos(tmp_path / "b.stoker", [video]).read_bytes() == first.read_bytes()
    assert write_videos(tmp_path / "b.stoker", [Dataset(first).encoded("video", 0)]).read_bytes() == first.read_bytes()
    second = write_videos(tmp_path / "b.stoker", [video], codec="tiled", fps=6)
    merge_datasets([first, second], tmp_path / "both.stoker", progress=False)
    clips = load_clips(tmp_path / "both.stoker", [D.ClipDecoder(None, 6, fps=6, start=0)])["video"]
    np.testing.assert_array_equal(clips[1], video[::2])
    assert np.abs(clips[0] - clips[1].astype(float)).mean() < 1


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (FRAMES[0], r"shape \(T, H, W, C\), not \(37, 51, 3\)"),
        (np.zeros(9, np.uint8), r"pass bytes\(array\)"),
        (FRAMES[:0], "has no frames"),
        (FRAMES / 255, r"frame 0: pixels must be uint8, not float64\. Convert them to 0\.\.255\.$"),
        (FRAMES.transpose(0, 3, 1, 2), "pass layout='chw'"),
        ([FRAMES[0], FRAMES[1, :9]], "size changes from 51x37 to 51x9 at frame 1"),
        (FRAMES.transpose(3, 0, 1, 2), r"If they are \(C, T, H, W\), move axis 0 to place 3"),
        ([FRAMES[0], b"text"], "frame 1: it is not an image"),
        (Path(__file__).parent, "video: it is a folder.*give a list of their paths"),
        ({"path": "a.mp4"}, "but got dict"),
        (7, "but got int"),
    ],
)
def test_bad_videos_are_named(tmp_path, value, message):
    with pytest.raises(BadSampleError, match=message) as caught:
        write_videos(tmp_path / "v.stoker", [FRAMES, value])
    assert (caught.value.index, caught.value.field) == (1, "video")


@pytest.mark.parametrize(
    ("variable", "limit"), [("STOKER_MAX_VIDEO_FRAMES", "11"), ("STOKER_MAX_IMAGE_PIXELS", "1000")]
)
def test_limits(tmp_path, monkeypatch, variable, limit):
    monkeypatch.setenv(variable, limit)
    for value in (FRAMES, iter(FRAMES)):
        with pytest.raises(BadSampleError, match=variable):
            stored(tmp_path, value)


def test_image_files_as_frames_and_what_is_lost_of_them(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for path, frame in zip(paths, FRAMES, strict=False):
        Image.fromarray(np.dstack([frame, frame[..., 0]])).save(path)
    with pytest.warns(ConversionWarning, match="the transparency is dropped: 1, sample 0$"):
        np.testing.assert_array_equal(stored(tmp_path, paths), FRAMES[:3])


def test_colours_that_cannot_be_converted_are_refused_when_writing(tmp_path):
    with pytest.raises(BadSampleError, match="cannot convert yuv420p with the colour matrix 14 to RGB"):
        stored(tmp_path, encoded_video(FRAMES[:2, :32, :32], params="colormatrix=ICtCp"))


def test_kept_packets_cannot_be_shrunk():
    with pytest.raises(UsageError, match=r"max_resolution does not apply\. Leave it out, or use codec='tiled-jpeg'"):
        VideoField(max_resolution=100)


class Noise:
    """Videos that do not compress, and that are never in memory as a whole."""

    def __init__(self, *lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        return {"video": (rng.integers(0, 256, (128, 128, 3), np.uint8) for _ in range(self.lengths[index]))}


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 2}, {"num_workers": 2, "shard_size": 1 << 20}])
def test_a_long_video_is_written_in_bounded_memory(tmp_path, monkeypatch, options):
    source, fields = Noise(2, 400, 3, 30), {"video": VideoField()}
    expected = write(tmp_path / "whole.stoker", fields, [source[index] for index in range(4)])
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 1 << 20)
    monkeypatch.setattr(processes, "SLOT_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        DatasetWriter(tmp_path / "v.stoker", fields, progress=False, **options).from_indexed_dataset(source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 << 20 < expected.stat().st_size / 3
    merge_datasets([tmp_path / "v.stoker"], tmp_path / "merged.stoker", progress=False)
    assert (tmp_path / "merged.stoker").read_bytes() == expected.read_bytes()


@pytest.mark.integration
def test_images_and_tiled_videos_load_without_pyav(tmp_path):
    script = """
import sys
sys.modules["av"] = None
import numpy as np, stoker
from stoker.fields import VideoField
writer = stoker.DatasetWriter(sys.argv[1], {"video": VideoField("tiled-jpeg")}, num_workers=1)
writer.from_iterable([np.zeros((2, 9, 9, 3), "u1")])
assert next(iter(stoker.Loader(sys.argv[1])))[0].shape == (1, 16, 9, 9, 3)
assert stoker.Dataset(sys.argv[1])[0][0][:].shape == (2, 9, 9, 3)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "v.stoker"], check=True)
