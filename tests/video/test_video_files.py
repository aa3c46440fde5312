"""Video files of every kind give the frames of a plain decode from their start, however they are stored and loaded."""

import io
import pickle
import subprocess
import sys
import warnings

import av
import numpy as np
import pytest
from PIL import Image
from support.video import load_clips, moving_frames, write_videos
from support.video_files import ENCODERS, encoded_video, plain_frames, remuxed

from stoker import BadSampleError, Dataset, Loader, PipelineSpec, StokerError
from stoker.dataset_format.common.account import ConversionWarning
from stoker.fields import decoders as D
from stoker.fields.video.field import VideoSpan
from stoker.fields.video.packets import PacketDecoder, decode_runs

FRAMES, ODD_FRAMES = moving_frames(23, 64, 80), moving_frames(23, 65, 83)
OPEN_GROUPS = {"params": "open-gop=1:scenecut=0:b-adapt=0:bframes=3:min-keyint=8"}
KINDS = {
    "h264": {},
    "hevc": {"codec": "hevc"},
    "vp9": {"codec": "vp9", "container": "webm"},
    "av1": {"codec": "av1"},
    "open h264": OPEN_GROUPS,
    "open hevc": {"codec": "hevc", **OPEN_GROUPS},
    "open mpeg2": {"codec": "mpeg2video", "container": "mpeg", "options": {"bf": "2"}},
    "temporal layers": {"codec": "hevc", "params": "temporal-layers=3:bframes=3"},
    "intra refresh": {"params": "intra-refresh=1:scenecut=0"},
    "interlaced": {"params": "interlaced=1"},
    "varying rate": {"stamps": [n + n * n // 9 for n in range(23)], "container": "matroska"},
    "late start": {"stamps": range(100, 123)},
    "transport stream": {"stamps": range(100, 123), "container": "mpegts"},
    "edit list": {"stamps": range(-11, 12)},
    "fragments": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "sound": {"sound": 2, "container": "matroska"},
    "10 bits": {"codec": "hevc", "pix_fmt": "yuv420p10le"},
    "odd size": {"frames": ODD_FRAMES, "codec": "vp9", "container": "webm"},
    "odd 4:4:4": {"frames": ODD_FRAMES, "pix_fmt": "yuv444p"},
    "gray": {"codec": "ffv1", "container": "matroska", "pix_fmt": "gray"},
    "BT.709": {"tags": {"colorspace": 1}},
    "full range": {"tags": {"colorspace": 1, "color_range": 2}},
    "full range BT.601": {"tags": {"color_range": 2}, "frames": FRAMES[:, :50, :70]},
    "xvid": {"codec": "mpeg4", "container": "avi", "options": {"bf": "2"}},
    "mjpeg": {"codec": "mjpeg", "container": "avi", "pix_fmt": "yuvj422p"},
    "uncompressed": {"codec": "rawvideo", "container": "avi", "pix_fmt": "bgr24"},
    "gif": {"codec": "gif", "container": "gif", "pix_fmt": "rgb8"},
}
ONE_PROCESS = {"num_workers": 1}

pytestmark = pytest.mark.filterwarnings("ignore::stoker.dataset_format.common.account.ConversionWarning")


def stored(path, *videos, **options):
    """The videos as `Dataset` gives them."""
    with Dataset(write_videos(path, videos, ONE_PROCESS, **options)) as dataset:
        return [dataset[index][0] for index in range(len(videos))]


def rgba_frame(level):
    return av.VideoFrame.from_ndarray(np.full((16, 16, 4), level, np.uint8), "rgba")


def levels_apart(frames, expected):
    """The mean distance of each frame."""
    return np.abs(frames.astype(np.float32) - expected).mean((-3, -2, -1))


def random_frames(path, count, frames=1, **options):
    loaded = load_clips(path, [D.ClipDecoder(None, frames, **options)], indices=[0] * count, batch_size=8)
    return loaded["video"], loaded["numbers"]


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_those_of_a_plain_decode(kind, tmp_path):
    data = encoded_video(**{"frames": FRAMES, **KINDS[kind]})
    expected, times = plain_frames(data)
    (tiled,), (kept,) = stored(tmp_path / "tiled", data, codec="tiled"), stored(tmp_path / "kept", data)
    assert len(expected) == (12 if kind == "edit list" else 23)
    for video in (kept, tiled):
        assert np.array_equal(video, expected)
        assert video.times == pytest.approx(times) and video.duration == pytest.approx(times[-1] + 0.04)
    assert all(np.array_equal(kept[number], frame) for number, frame in enumerate(expected))
    clips, numbers = random_frames(tmp_path / "kept", 8, 3, stride=4)
    assert levels_apart(clips, expected[numbers]).max() < 2 < levels_apart(expected[1:], expected[:-1]).min()


@pytest.mark.parametrize("kind", ["h264", "open h264", "open hevc", "open mpeg2", "intra refresh"])
def test_a_frame_starts_at_the_nearest_keyframe_that_gives_it(kind, tmp_path):
    data = encoded_video(FRAMES, **KINDS[kind])
    with av.open(io.BytesIO(data)) as file:
        packets = [(packet.pts, packet.is_keyframe) for packet in file.demux(video=0) if packet.size]
    stamps = sorted(stamp for stamp, _ in packets)
    keyframes = [stamps.index(stamp) for stamp, is_keyframe in packets if is_keyframe]
    (video,) = stored(tmp_path / "kept", data)
    starts = np.unique(video._stored.rows(np.arange(23))["offset"], return_index=True)[1].tolist()
    if kind == "intra refresh":  # The picture is whole only some frames after the flagged one.
        assert len(starts) > 1 and starts[1] > keyframes[1]
        return
    assert starts == keyframes and len(starts) > 2
    second = [number for number, (_, is_keyframe) in enumerate(packets) if is_keyframe][1]
    assert (packets[second + 1][0] < packets[second][0]) == kind.startswith("open")


@pytest.mark.parametrize("kind", ["h264", "open h264", "open hevc"])
def test_a_recording_may_begin_between_keyframes(kind, tmp_path):
    data = encoded_video(FRAMES, **KINDS[kind])
    (video,) = stored(tmp_path / "kept", remuxed(data, "matroska", first=3))
    assert np.array_equal(video, plain_frames(data)[0][8:])


def test_false_keyframes_are_not_believed(tmp_path):
    def flag(number, packet):
        packet.is_keyframe = True

    data = remuxed(encoded_video(FRAMES, "mpeg4", "avi"), "avi", flag)
    (video,) = stored(tmp_path / "kept", data)
    assert all(np.array_equal(video[number], frame) for number, frame in enumerate(plain_frames(data)[0]))


def test_loading_passes_over_the_same_refused_packets_as_writing(tmp_path, monkeypatch):
    """Decoders refuse the frames that lead an open group with various errors."""

    class Refusing:
        def __init__(self, context):
            self.context = context

        def decode(self, packet):
            if not (frames := self.context.decode(packet)):
                raise av.PermissionError(1, "Operation not permitted")
            return frames

    def start(decoder, setup, start=PacketDecoder.__init__):
        start(decoder, setup)
        decoder._context = Refusing(decoder._context)

    monkeypatch.setattr(PacketDecoder, "__init__", start)
    data = encoded_video(FRAMES, **KINDS["open mpeg2"])
    assert np.array_equal(stored(tmp_path / "kept", data)[0], plain_frames(data)[0])


def test_frames_that_nothing_needs_are_not_decoded(tmp_path, monkeypatch):
    (video,), decoded, decode = stored(tmp_path / "kept", encoded_video(FRAMES, gop=30)), [], PacketDecoder.send
    monkeypatch.setattr(PacketDecoder, "send", lambda *call: decoded.extend(frames := decode(*call)) or frames)
    assert len(list(decode_runs(video._stored.runs(np.array([20]))))) == 1 and len(decoded) <= 12


@pytest.mark.parametrize("container", ["avi", "h264"])
def test_reordered_frames_without_timestamps_are_evenly_spaced(container, tmp_path):
    (video,) = stored(tmp_path / "kept", data := encoded_video(FRAMES, container=container))
    assert np.array_equal(video, plain_frames(data)[0]) and video.times == pytest.approx(np.arange(23) / 25)


def test_joined_recordings_go_on_in_time(tmp_path):
    data = encoded_video(FRAMES, container="mpeg", codec="mpeg2video") * 2
    (video,) = stored(tmp_path / "kept", data)
    assert np.array_equal(video, plain_frames(data)[0]) and video.times == pytest.approx(np.arange(46) / 25)


@pytest.mark.parametrize("mirrors", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_turned_upright_and_cropped_as_tiles_are(degrees, mirrors, tmp_path):
    kinds = [
        {"pix_fmt": "yuv422p"},
        {"frames": ODD_FRAMES[:3], "codec": "vp9"},
        {"frames": FRAMES[:3, :50, :70], "tags": {"color_range": 2}},
    ]
    files = [encoded_video(**{"frames": FRAMES[:3], **kind}, turn=(degrees, mirrors)) for kind in kinds]
    for codec in ("auto", "tiled"):
        for video, data in zip(stored(tmp_path / codec, *files, codec=codec), files, strict=True):
            assert np.array_equal(
                video, np.rot90(plain_frames(data)[0], degrees // 90, (1, 2))[:, :, :: 1 - 2 * mirrors]
            )
    crops = [D.ClipDecoder(D.RandomResizedCropRGBImageDecoder((24, 40)), 2)]
    kept, tiled = (load_clips(tmp_path / codec, crops, indices=[0, 1, 2] * 3)["video"] for codec in ("auto", "tiled"))
    assert levels_apart(kept, tiled).max() < 2 and np.abs(kept[1::3].astype(int) - tiled[1::3]).max() <= 1


@pytest.mark.parametrize("depth", [8, 10, 12])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_colours_follow_the_standards(matrix, red, blue, is_full, depth, tmp_path):
    """The frames' planes are computed here and kept without loss, so FFmpeg's own rounding plays no part."""
    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3))
    luma = pixels @ [red, 1 - red - blue, blue]
    planes = np.stack([luma, (pixels[..., 2] - luma) / (2 - 2 * blue), (pixels[..., 0] - luma) / (2 - 2 * red)]) / 255
    unit = 1 << depth - 8
    scales = [(1 << depth) - 1] * 3 if is_full else [219 * unit, 224 * unit, 224 * unit]
    samples = planes * np.reshape(scales, (3, 1, 1)) + np.reshape([16 * (not is_full), 128, 128], (3, 1, 1)) * unit
    pix_fmt, tags = "yuv444p" + f"{depth}le" * (depth > 8), {"colorspace": matrix, "color_range": 1 + is_full}
    frame = av.VideoFrame(64, 32, pix_fmt)
    for plane, own in zip(frame.planes, np.rint(samples).clip(0, 256 * unit - 1), strict=True):
        plane.update(own.astype("<u2" if depth > 8 else "u1"))
    stored(tmp_path / "kept", encoded_video([frame], "ffv1", "matroska", pix_fmt=pix_fmt, tags=tags))
    errors = random_frames(tmp_path / "kept", 1)[0][0, 0] - pixels
    assert np.abs(errors).mean() < 0.7 and np.abs(errors).max() <= 3 and np.abs(errors.mean((0, 1))).max() < 0.1


def test_packets_and_tiles_share_a_file_and_views_share_nothing(tmp_path):
    data = encoded_video(FRAMES)
    expected = plain_frames(data)[0]
    stored(tmp_path / "both", data, expected)
    whole = [D.ClipDecoder(D.ResizeRGBImageDecoder((64, 80)), 3, start=start) for start in (0, 9)]
    views = {"video": whole[:1], "other": PipelineSpec("video", whole[1], []), "label": None}
    with Loader(tmp_path / "both", 2, pipelines=views, num_workers=2) as loader:
        ((first, second),) = loader
    assert levels_apart(first, expected[:3]).max() < 2 and levels_apart(second, expected[9:12]).max() < 2


def test_clips_do_not_depend_on_threads_batches_or_storage(tmp_path):
    stored(tmp_path / "kept", *(encoded_video(FRAMES, codec) for codec in ENCODERS))
    crops = [D.ClipDecoder(D.RandomResizedCropRGBImageDecoder(24), 5, stride=3, short="loop", num_clips=2)]
    one = load_clips(tmp_path / "kept", crops, num_workers=1, batch_size=4)
    other = load_clips(tmp_path / "kept", crops, num_workers=3, batch_size=1, os_cache=False)
    assert np.array_equal(one["video"], other["video"])


def test_paths_and_bytes_give_the_same_file(tmp_path):
    path = tmp_path / "http:%03d é.txt"  # FFmpeg would take each part of this name as an instruction.
    path.write_bytes(data := encoded_video(FRAMES))
    files = [
        write_videos(tmp_path / "kept", [value]).read_bytes() for value in (data, path, str(path), bytearray(data))
    ]
    assert len(set(files)) == 1


@pytest.mark.parametrize("codec", ["tiled", "tiled-jpeg"])
def test_tiles_are_shrunk_and_thinned(codec, tmp_path):
    data = encoded_video(FRAMES, turn=(90,))
    (video,) = stored(tmp_path / "tiles", data, codec=codec, max_resolution=40, fps=5)
    upright = np.rot90(plain_frames(data)[0][::5], 1, (1, 2))
    expected = [np.asarray(Image.fromarray(frame).resize((32, 40), Image.Resampling.BICUBIC)) for frame in upright]
    assert video.shape == (5, 40, 32, 3) and video.times == pytest.approx(np.arange(5) / 5)
    assert levels_apart(video[:], expected).max() < (6 if codec == "tiled-jpeg" else 1.5)


@pytest.mark.parametrize("codec", ["auto", "tiled"])
@pytest.mark.parametrize("kind", ["open h264", "open hevc", "av1", "vp9", "late start", "intra refresh", "xvid"])
def test_a_span_has_its_own_frames(kind, codec, tmp_path):
    data, bounds = encoded_video(FRAMES, **KINDS[kind]), [(0, 3), (7, 12), (9, 10), (17, 23)]
    spans = [pickle.loads(pickle.dumps(VideoSpan(data, start / 25, stop / 25))) for start, stop in bounds]
    expected = plain_frames(data)[0]
    for video, (start, stop) in zip(stored(tmp_path / "spans", *spans, codec=codec), bounds, strict=True):
        assert np.array_equal(video, expected[start:stop]) and video.duration == pytest.approx((stop - start) / 25)


def test_a_span_keeps_only_its_own_groups(tmp_path):
    data = encoded_video(np.tile(FRAMES, (4, 1, 1, 1)))
    whole, span = stored(tmp_path / "spans", data, VideoSpan(data, 2, 2.1))
    assert len(span._data) < len(whole._data) / 6
    with pytest.raises(BadSampleError, match=r"no frames from 9\.000 s to 10\.000 s"):
        stored(tmp_path / "spans", VideoSpan(data, 9, 10))


@pytest.mark.parametrize("codec", ["auto", "tiled"])
@pytest.mark.parametrize("kind", ["h264", "vp9", "fragments", "sound", "transport stream", "xvid", "gif"])
def test_a_cut_video_is_a_bad_sample(kind, codec, tmp_path):
    data, path = encoded_video(FRAMES, **KINDS[kind]), tmp_path / "cut.video"
    for share in (0.31, 0.62, 0.93):
        path.write_bytes(data[: int(len(data) * share) | 1])
        with pytest.raises(BadSampleError, match=r"sample 1, field 'video': .*cut\.video: the video is cut short"):
            stored(tmp_path / "out", data, path, codec=codec)


@pytest.mark.parametrize("codec", ENCODERS)
def test_a_damaged_video_is_a_bad_sample_that_can_be_skipped(codec, tmp_path):
    data = encoded_video(FRAMES, codec)
    with av.open(io.BytesIO(data)) as file:
        keyframe = [packet for packet in file.demux(video=0) if packet.is_keyframe][1]
    start, stop = keyframe.pos + 1, keyframe.pos + keyframe.size
    damaged = data[:start] + b"\xff" * (stop - start) + data[stop:]
    with pytest.raises(
        BadSampleError, match=r"sample 0, field 'video': the video (is damaged|cannot be decoded) after"
    ):
        stored(tmp_path / "out", damaged)
    write_videos(tmp_path / "out", [damaged, data], {**ONE_PROCESS, "skip_bad": True})
    assert len(Dataset(tmp_path / "out")) == 1


def test_what_is_no_video_is_refused(tmp_path):
    (tmp_path / "a.mp4").write_bytes(encoded_video(FRAMES))
    sound = b"RIFF\x2c\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0\x40\x1f\0\0\x40\x1f\0\0\1\0\x08\0data\x08\0\0\0" + bytes(8)
    resized = b"".join(encoded_video(frames, container="h264") for frames in (FRAMES, FRAMES[:, :32]))
    for value, message in [
        (b"", "file is empty"),
        (b"<html>Not found</html>", "not a video file"),
        (f"ffconcat version 1.0\nfile {tmp_path / 'a.mp4'}\n".encode(), "not a video file"),
        (sound, "no video stream"),
        (tmp_path / "missing.mp4", "No such file.*missing.mp4"),
        (io.BytesIO(resized), "expected a path, a file's bytes or frames in order, but got BytesIO"),
        (resized, "size changes from 80x64 to 80x32 at frame 23"),
    ]:
        with pytest.raises(BadSampleError, match=message):
            stored(tmp_path / "out", value)


@pytest.mark.parametrize(("variable", "most"), [("STOKER_MAX_VIDEO_FRAMES", 22), ("STOKER_MAX_IMAGE_PIXELS", 5119)])
def test_limits_hold_for_files(variable, most, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, str(most))
    with pytest.raises(BadSampleError, match=f"{variable}={most + 1}"):
        stored(tmp_path / "out", encoded_video(FRAMES))
    monkeypatch.setenv(variable, str(most + 1))
    stored(tmp_path / "out", encoded_video(FRAMES))


def test_packets_that_need_their_container_are_refused_with_a_cure(tmp_path):
    """AVI keeps changes of the palette beside the packets."""
    palettes = np.random.default_rng(0).integers(0, 256, (3, 256, 4), np.uint8)
    frames = [av.VideoFrame.from_ndarray((FRAMES[0, ..., 0].copy(), palette), "pal8") for palette in palettes]
    data = encoded_video(frames, "rawvideo", "avi", pix_fmt="pal8")
    with pytest.raises(BadSampleError, match=r"packets cannot be kept.* Use codec='tiled'"):
        stored(tmp_path / "out", data)
    assert np.array_equal(stored(tmp_path / "out", data, codec="tiled")[0], plain_frames(data)[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, None),
        ({"sound": 1}, "sound, which is not stored"),
        ({"pix_fmt": "yuv420p10le"}, "more than 8 bits"),
        ({"turn": (20,)}, "at a slant"),
        ({"frames": [rgba_frame(255)], "codec": "png", "container": "mov", "pix_fmt": "rgba"}, None),
        ({"frames": [rgba_frame(255), rgba_frame(9)], "codec": "png", "container": "mov", "pix_fmt": "rgba"}, "transp"),
        ({"frames": [rgba_frame(9)], "codec": "vp9", "container": "webm", "pix_fmt": "yuva420p"}, "transparency"),
    ],
)
def test_what_is_not_kept_is_reported(settings, message, tmp_path):
    with warnings.catch_warnings(record=True, action="always", category=ConversionWarning) as caught:
        stored(tmp_path / "out", encoded_video(**{"frames": FRAMES[:2], **settings}))
    assert [message in str(warning.message) for warning in caught] == [True] * bool(message)


def test_of_two_video_streams_one_is_stored(tmp_path):
    with av.open(file := io.BytesIO(), "w", format="matroska") as out:
        streams = [out.add_stream("ffv1", rate=25, width=16, height=16) for _ in range(2)]
        for stream in streams:
            out.mux([*stream.encode(rgba_frame(255)), *stream.encode()])
    with pytest.warns(ConversionWarning, match="several videos"):
        assert len(stored(tmp_path / "out", file.getvalue())[0]) == 1


def test_only_packets_need_pyav(tmp_path, monkeypatch):
    data = encoded_video(FRAMES)
    (kept,), (tiled,) = stored(tmp_path / "kept", data), stored(tmp_path / "tiled", data, codec="tiled")
    monkeypatch.setitem(sys.modules, "av", None)
    for use in (lambda: kept[0], lambda: random_frames(tmp_path / "kept", 1), lambda: stored(tmp_path / "out", data)):
        with pytest.raises(StokerError, match=r'needs av\. Run: pip install "stoker\[video\]"'):
            use()
    assert np.array_equal(random_frames(tmp_path / "tiled", 1, start=3)[0][0, 0], tiled[3])


@pytest.mark.integration
def test_loading_tiles_does_not_import_pyav(tmp_path):
    stored(tmp_path / "tiled", encoded_video(FRAMES), codec="tiled")
    code = "import sys, stoker; list(stoker.Loader(sys.argv[1], 1)); assert 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "tiled"], check=True)


def assert_random_frames_are_right(source, path, count):
    """Neighbours in real videos can be less than 2 levels apart, so a frame must also be the nearest of them."""
    expected = plain_frames(source)[0]
    (video,), (frames, numbers) = stored(path, source), random_frames(path, count)
    assert len(video) == len(expected)
    for frame, number in zip(frames[:, 0], numbers[:, 0], strict=True):
        assert np.array_equal(video[number], expected[number]) and levels_apart(frame, expected[number]) < 2
        nearby = expected[max(number - 1, 0) : number + 2]
        assert (frame.astype(np.float32) - expected[number]).std() <= min(
            (frame.astype(np.float32) - own).std() for own in nearby
        ) + 0.01


def test_a_real_video(real_data, tmp_path):
    assert_random_frames_are_right(real_data / "video/bunny_with_sound.mp4", tmp_path / "kept", 6)


@pytest.mark.integration
def test_all_real_videos(real_data, tmp_path):
    for path in sorted((real_data / "video").rglob("*.mkv")):
        assert_random_frames_are_right(path, tmp_path / "kept", 4)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("codec", "pix_fmt"), [*((codec, "yuv420p") for codec in ENCODERS), ("hevc", "yuv420p10le"), ("av1", "yuv420p10le")]
)
def test_transcodes_of_a_real_video(codec, pix_fmt, real_data, tmp_path):
    frames = plain_frames(real_data / "video/bunny_with_sound.mp4")[0][:30]
    assert_random_frames_are_right(encoded_video(frames, codec, gop=13, pix_fmt=pix_fmt), tmp_path / "kept", 32)
