"""The stored form of videos.

`frozen/v1-video.stoker` was written once by `write_frozen`. Never write it again.
"""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from spec_reader import read_file
from support import write
from support.forging import assemble, row, take_apart
from support.fuzzing import fuzz_counts
from support.video import TimedFrames, load_clips, write_videos
from support.video_files import encoded_video

from stoker import CorruptDatasetError, Dataset, Loader, StokerError
from stoker.dataset_format import layout
from stoker.fields import VideoField
from stoker.fields import decoders as D

FROZEN = Path(__file__).parents[1] / "frozen" / "v1-video.stoker"
FROZEN_SHA256 = "0fc8940c0c1f20af0beb54a01f0476653c58a83a8cb7eacea10e3b24ade43d42"

_TIME, _ROW, _COLUMN = np.indices((8, 18, 24))
FRAMES = np.stack([4 * _ROW + 20 * _TIME, 40 + 5 * _COLUMN + 10 * _TIME, 200 - 15 * _TIME], -1).astype(np.uint8)
STAMPS = [0, 1, 2, 3, 7, 8, 9, 20]
#: For each field, the frames that it was given, their times, and the mean error that its codec may have made.
EXPECTED = {
    "tiled": (FRAMES[:3], np.array([0, 0.1, 0.5]), 0),
    "tiled-jpeg": (FRAMES[:2], np.array([0, 0.1]), 2),
    "h264": (np.rot90(FRAMES, axes=(1, 2)), np.divide(STAMPS, 25), 4),
    "vp9": (FRAMES, np.arange(8) / 25, 4),
}


def write_frozen(path):
    """The H.264 is turned, and has B-frames, a varying rate and open groups of pictures."""
    fields = {"tiled": VideoField("tiled"), "tiled-jpeg": VideoField("tiled-jpeg", fps=10)}
    open_groups = "scenecut=0:b-adapt=0:bframes=2:open-gop=1:qp=10"
    h264 = encoded_video(FRAMES, gop=5, stamps=STAMPS, turn=(90,), params=open_groups)
    vp9 = encoded_video(FRAMES, "vp9", "webm", gop=4, options={"crf": "4"})
    sample = TimedFrames(*EXPECTED["tiled"][:2]), FRAMES[:2], h264, vp9
    return write(path, fields | {"h264": VideoField(), "vp9": VideoField()}, [sample])


@pytest.mark.parametrize("name", EXPECTED)
def test_the_frozen_file_is_read_by_stoker_and_from_the_specification(name):
    assert hashlib.sha256(FROZEN.read_bytes()).hexdigest() == FROZEN_SHA256
    (frames, times, error), by_the_docs = EXPECTED[name], read_file(FROZEN.read_bytes())[1][0][name]
    video = Dataset(FROZEN)[0][list(EXPECTED).index(name)]
    pipelines = {
        **dict.fromkeys(EXPECTED),
        name: [D.ClipDecoder(None, len(frames))],
        "times": [D.FrameTimeDecoder(name)],
    }
    ((clip, clip_times),) = Loader(FROZEN, pipelines=pipelines)
    for found, found_times in (
        (by_the_docs["frames"], by_the_docs["times"]),
        (video[:], video.times),
        (clip[0], clip_times[0]),
    ):
        assert np.abs(found - frames.astype(float)).mean(axis=(1, 2, 3)).max() <= error
        np.testing.assert_allclose(found_times, times)
    assert video.duration == by_the_docs["duration"]


def test_the_writer_still_lays_videos_out_in_the_same_way(tmp_path):
    dataset = Dataset(FROZEN)
    assert write(tmp_path / "copy.stoker", dataset.fields, dataset).read_bytes() == FROZEN.read_bytes()


@pytest.mark.parametrize("count", [0, 1])
def test_a_reader_without_the_feature_bit_refuses_the_file(tmp_path, monkeypatch, count):
    path = write_videos(tmp_path / "v.stoker", [FRAMES] * count)
    monkeypatch.setattr(layout, "KNOWN_FEATURES", layout.KNOWN_FEATURES & ~layout.VIDEOS)
    with pytest.raises(StokerError, match=r"v\.stoker has .*feature flags 0x10"):
        Dataset(path)


@pytest.mark.parametrize("os_cache", [True, False])
def test_a_record_that_promises_larger_frames_is_damage(tmp_path, os_cache):
    """A crop is chosen by the video's record, and would lie outside these frames."""
    data = write_videos(tmp_path / "v.stoker", [FRAMES]).read_bytes()
    sample, index_row, description = take_apart(data)
    records = index_row[24:52] + (900).to_bytes(4, "little") + index_row[56:]
    description["fields"][0]["ranges"]["height"] = [18, 900]
    (tmp_path / "forged.stoker").write_bytes(assemble(sample, row([sample], records), description, data[:64]))
    with pytest.raises(CorruptDatasetError, match="the row of frame 0 does not fit the video's record"):
        load_clips(tmp_path / "forged.stoker", [D.ClipDecoder(D.RandomCropRGBImageDecoder(16))], os_cache=os_cache)


@pytest.mark.integration
def test_a_slice_of_the_fuzzer_finds_nothing():
    counts = fuzz_counts("--module", "video", "--cases", "600")
    assert len(counts) == 4 and min(counts) > 10
