"""A clip reads and checks only its own frames, wherever the video is stored."""

import contextlib
import gc
import os

import fsspec
import numpy as np
import pytest
from support import write
from support.servers import R2, serving
from support.storage import FaultyFileSystem
from support.video import clip_loader, load_clips
from support.video_files import encoded_video

from stoker import CorruptDatasetError, Dataset, FrameWindows, Join, Mix
from stoker.dataset_format.files.local_file import LocalFile
from stoker.fields import IntField, NDArrayField, VideoField
from stoker.fields import decoders as D
from stoker.fields.video.record import FRAME_ROW
from stoker.loader.engine.batch import Batch

FRAMES = np.random.default_rng(0).integers(0, 256, (600, 32, 32, 3), np.uint8)
CLIP = np.arange(300, 316, 4)
URL = "faulty://bucket/v.stoker"


def decoder():
    return [D.ClipDecoder(None, 4, stride=4, start=300)]


@pytest.fixture(scope="module", params=["alone", "with an array and keys"])
def long_video(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.stoker"
    fields, samples = {"video": VideoField(), "label": IntField()}, [(FRAMES, 0), (FRAMES[::-1], 1)]
    if request.param != "alone":
        fields["state"], samples = NDArrayField("f4", (2,)), [(*sample, np.ones(2, "f4")) for sample in samples]
    return write(path, fields, samples)


def first_video(path):
    """Where the first video's frames and its rows start in the file, and its rows."""
    video = Dataset(path)[0][0]
    return 64 + 16, 64 + 16 + int(video._record["rows_offset"][0]), video._stored.rows(np.arange(len(video)))


@pytest.fixture(params=["mapped", "read", pytest.param("s3", marks=pytest.mark.integration)])
def opened(request, tmp_path, monkeypatch):
    """A function that turns a file's bytes into a source, its options, and a count of the bytes that have been read."""
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *a: (sizes.append(len(a[1])), read_into(*a))[1])
    with serving(R2) if request.param == "s3" else contextlib.nullcontext() as server:

        def open_bytes(data):
            if server is None:
                (tmp_path / "v.stoker").write_bytes(data)
                return tmp_path / "v.stoker", {"os_cache": request.param == "mapped"}, lambda: sum(sizes)
            server.objects["v.stoker"] = bytes(data)
            options = {"storage_options": server.options, "cache_dir": tmp_path / "cache"}
            return "s3://bucket/v.stoker", options, lambda: sum(reply.size for reply in server.log)

        yield open_bytes


def test_a_clip_needs_nothing_but_its_own_frames(long_video, opened):
    sound, (start, rows_start, rows) = long_video.read_bytes(), first_video(long_video)
    data = bytearray(sound)
    data[start : rows_start + rows.nbytes] = bytes(rows_start + rows.nbytes - start)
    for number in CLIP:
        frame = start + int(rows["offset"][number]), int(rows["size"][number])
        for at, size in (frame, (rows_start + number * FRAME_ROW.itemsize, FRAME_ROW.itemsize)):
            data[at : at + size] = sound[at : at + size]
    source, options, bytes_read = opened(data)
    with clip_loader(source, decoder(), **options) as loader:
        before = bytes_read()
        (batch,) = loader
        assert bytes_read() - before < 1.5 * 2 * rows["size"][CLIP].sum()
    np.testing.assert_array_equal(batch["video"], [FRAMES[CLIP], FRAMES[::-1][CLIP]])


@pytest.mark.parametrize("part", ["in frame 304, a value", "the row of frame 304"])
def test_damage_names_its_sample_and_frame(long_video, opened, part):
    data, (start, rows_start, rows) = bytearray(long_video.read_bytes()), first_video(long_video)
    data[start + int(rows["offset"][304]) + 99 if "value" in part else rows_start + 304 * FRAME_ROW.itemsize + 60] ^= 1
    source, options, _ = opened(data)
    with pytest.raises(CorruptDatasetError, match=f"{part} fails its checksum") as caught:
        load_clips(source, decoder(), **options)
    assert (caught.value.sample, caught.value.field, caught.value.path) == (0, "video", str(source))
    with pytest.warns(RuntimeWarning, match="Skipping a damaged sample"):
        assert load_clips(source, decoder(), skip_damaged=True, **options)["label"].ravel().tolist() == [1, 1]


def test_composed_sources_read_in_ranges_too(long_video, opened, tmp_path):
    source, options, bytes_read = opened(long_video.read_bytes())
    more = write(tmp_path / "more.stoker", {"more": IntField()}, [(5,), (6,)])
    clips = load_clips(Mix([(Join(more, source), 1), (Join(more, long_video), 1)]), decoder(), **options)
    np.testing.assert_array_equal(
        clips["video"], np.stack([FRAMES[CLIP], FRAMES[::-1][CLIP]])[clips["more"].ravel() - 5]
    )
    assert bytes_read() < long_video.stat().st_size / 8


def test_neighbouring_frames_take_one_request(long_video, monkeypatch):
    with clip_loader(long_video, [D.ClipDecoder(None, 16, start=300)], os_cache=False, indices=[0]) as loader:
        sizes, read_into = [], LocalFile.read_into
        monkeypatch.setattr(LocalFile, "read_into", lambda *a: (sizes.append(len(a[1])), read_into(*a))[1])
        np.testing.assert_array_equal(next(iter(loader))["video"][0], FRAMES[300:316])
    assert sizes[-2:] == [16 * FRAME_ROW.itemsize, first_video(long_video)[2]["size"][300:316].sum()]


@pytest.mark.parametrize("codec", ["auto", "tiled"])
def test_a_batch_is_freed_without_the_garbage_collector(opened, tmp_path, codec):
    path = write(tmp_path / "a.stoker", {"video": VideoField(codec)}, [(encoded_video(FRAMES[:20]),)])
    source, options, _ = opened(path.read_bytes())
    gc.freeze()  # This hides the objects that there are already.
    gc.disable()
    try:
        load_clips(source, [D.ClipDecoder(None, 2)], **options)
        assert not [thing for thing in gc.get_objects() if type(thing) is Batch]
    finally:
        gc.enable()
        gc.unfreeze()


def test_a_short_video_is_read_with_its_sample(opened, tmp_path):
    path = write(tmp_path / "short.stoker", {"video": VideoField()}, [FRAMES[:3], FRAMES[3:6]])
    source, options, _ = opened(path.read_bytes())
    clips = load_clips(source, [D.ClipDecoder(None, 3)], **options)
    np.testing.assert_array_equal(clips["video"].reshape(6, 32, 32, 3), FRAMES[:6])


def test_a_window_reads_only_its_own_frames(long_video, opened):
    source, options, count = opened(long_video.read_bytes())
    windows = FrameWindows(source, 50)
    with clip_loader(
        windows, [D.ClipDecoder(None, 4, stride=4, start=0)], indices=[6, 18], batch_size=2, **options
    ) as loader:
        before = count()
        (batch,) = loader
    np.testing.assert_array_equal(batch["video"], [FRAMES[CLIP], FRAMES[::-1][CLIP]])
    assert count() - before <= 2 * batch["video"].nbytes


@pytest.fixture
def remote(long_video):
    fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
    FaultyFileSystem.reset()
    FaultyFileSystem().pipe_file(URL, long_video.read_bytes())
    yield FaultyFileSystem
    FaultyFileSystem.reset()


def fetched_for_an_epoch(loader, remote):
    """The bytes of the requests. The clips must be right."""
    remote.requests.clear()
    for batch in loader:
        for clip, label, numbers in zip(batch["video"], batch["label"].ravel(), batch["numbers"], strict=True):
            np.testing.assert_array_equal(clip, FRAMES[:: 1 - 2 * int(label)][numbers])
    return sum(remote.requests)


def test_later_epochs_and_later_runs_read_from_the_disk_cache(long_video, remote, tmp_path):
    size, clips = long_video.stat().st_size, [D.ClipDecoder(None, 600)]
    with clip_loader(URL, [D.ClipDecoder(None, 100)], cache_dir=tmp_path) as loader:
        assert fetched_for_an_epoch(loader, remote) < size / 5
    with clip_loader(URL, clips, cache_dir=tmp_path) as loader:
        fetched = [fetched_for_an_epoch(loader, remote) for _ in range(3)]
    assert sum(fetched) < 2 * size and fetched[-1] < 100
    with clip_loader(URL, clips, cache_dir=tmp_path) as loader:
        assert fetched_for_an_epoch(loader, remote) < 5000  # The index, and what the samples hold besides videos.


def test_damaged_pages_are_fetched_again(remote, tmp_path):
    with clip_loader(URL, [D.ClipDecoder(None, 600)], cache_dir=tmp_path) as loader:
        for _ in range(2):
            fetched_for_an_epoch(loader, remote)
        flipped, cut, *_ = (path for path in tmp_path.glob("*.block") if path.stat().st_size == 1 << 20)
        flipped.write_bytes(bytes(np.frombuffer(flipped.read_bytes(), np.uint8) ^ 1))
        os.truncate(cut, 100)
        fetched = [fetched_for_an_epoch(loader, remote) for _ in range(4)]
    assert fetched[0] > 1 << 20 and fetched[-1] < 100


def test_videos_that_do_not_fit_the_disk_cache_stay_out_of_it(remote, tmp_path):
    with clip_loader(URL, [D.ClipDecoder(None, 600)], cache_dir=tmp_path, cache_size="2MB") as loader:
        assert fetched_for_an_epoch(loader, remote) > 3 << 20
    assert sum(path.stat().st_size for path in tmp_path.glob("*.block")) < 10_000
