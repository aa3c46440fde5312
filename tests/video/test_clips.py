"""`ClipDecoder`: which frames it takes, and that the image pipeline treats them as one."""

import numpy as np
import pytest
import torch
from support import MEAN, STD, load, write, write_images
from support.video import TimedFrames, clip_loader, load_clips, moving_frames, write_videos

from stoker import Dataset, Join, Loader, Mix, OrderOption, PipelineError, StokerError
from stoker import transforms as T
from stoker.fields import IntField
from stoker.fields import decoders as D
from stoker.pipeline import PipelineSpec

LENGTHS = (40, 5, 23, 1, 31)
VIDEOS = [moving_frames(length, seed=length) for length in LENGTHS]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("videos") / "videos.stoker", VIDEOS, fps=20)


def chosen(source, num_frames, **options):
    """The numbers of the frames that a clip takes, after checking that those are the frames that it has."""
    clips = load_clips(source, [D.ClipDecoder(None, num_frames, **options)])
    for label, clip, numbers in zip(clips["label"].ravel(), clips["video"], clips["numbers"], strict=True):
        np.testing.assert_array_equal(clip, VIDEOS[label][numbers])
    np.testing.assert_allclose(clips["times"], clips["numbers"] / 20)
    return clips["numbers"].tolist()


@pytest.mark.parametrize(
    ("options", "of_40", "of_5"),
    [
        ({"start": 2}, [2, 3, 4, 5], [2, 3, 4, 4]),
        ({"start": 2, "stride": 3, "short": "loop"}, [2, 5, 8, 11], [2, 0, 3, 1]),
        ({"start": "center", "stride": 3}, [15, 18, 21, 24], [0, 3, 4, 4]),
        ({"start": 0, "fps": 8}, [0, 3, 5, 8], [0, 3, 4, 4]),
        ({"start": 0, "fps": 50}, [0, 0, 1, 1], [0, 0, 1, 1]),
        ({"start": "center", "evenly": True}, [5, 15, 25, 35], [0, 1, 3, 4]),
        ({"start": 0, "evenly": True}, [0, 13, 26, 39], [0, 1, 2, 4]),
        ({"start": "center", "num_clips": 1}, [[18, 19, 20, 21]], [[0, 1, 2, 3]]),
        ({"start": "center", "num_clips": 2}, [[0, 1, 2, 3], [36, 37, 38, 39]], [[0, 1, 2, 3], [1, 2, 3, 4]]),
        ({"start": 1, "num_clips": 2}, [[1, 2, 3, 4], [5, 6, 7, 8]], [[1, 2, 3, 4], [4, 4, 4, 4]]),
        (
            {"start": "center", "num_clips": 2, "evenly": True},
            [[2, 12, 22, 32], [7, 17, 27, 37]],
            [[0, 1, 2, 4], [0, 2, 3, 4]],
        ),
    ],
)
def test_the_frames_of_a_clip(videos, options, of_40, of_5):
    numbers = chosen(videos, 4, **options)
    assert numbers[:2] == [of_40, of_5]
    assert not np.any(numbers[3])


def test_random_starts_cover_all_places_where_a_clip_fits(videos):
    repeated = Dataset(videos)[np.zeros(400, int)]
    numbers = np.array(chosen(repeated, 4, stride=10))
    assert set(numbers[:, 0]) == set(range(10))
    assert (np.diff(numbers) == 10).all()
    spread = np.array(chosen(repeated, 4, evenly=True))
    assert [set(column) for column in spread.T] == [set(range(first, first + 10)) for first in (0, 10, 20, 30)]


def test_a_varying_rate_is_sampled_by_its_times(tmp_path):
    times = np.append(np.arange(30) / 30, 1 + np.arange(10) / 5)
    path = write_videos(tmp_path / "v.stoker", [TimedFrames(VIDEOS[0], times + 7)])
    first = load_clips(path, [D.ClipDecoder(None, 4, fps=2.5, start=12)])
    assert first["numbers"].tolist() == [[12, 24, 31, 33]]
    np.testing.assert_allclose(first["times"], [[0.4, 0.8, 1.2, 1.6]])
    clips = load_clips(Dataset(path)[np.zeros(300, int)], [D.ClipDecoder(None, 4, fps=2.5, short="error")])
    assert set(clips["numbers"][:, 0]) == set(range(34))
    np.testing.assert_allclose(clips["times"] - clips["times"][:, :1], [[0, 0.4, 0.8, 1.2]] * 300, atol=0.101)
    looped = load_clips(path, [D.ClipDecoder(None, 3, fps=5, start=38, short="loop")])["numbers"]
    assert looped.tolist() == [[38, 39, 2]]


def test_a_short_video_can_be_an_error(videos):
    with pytest.raises(PipelineError, match=r"'video'.*sample 1: the clip reaches to frame 7, but the video has 5"):
        load_clips(videos, [D.ClipDecoder(None, 8, short="error")])


def test_videos_of_several_sizes_are_padded_and_normalised(tmp_path):
    videos = [moving_frames(4, 24, 40), moving_frames(4, 32, 16)]
    path = write_videos(tmp_path / "v.stoker", videos)
    steps = [T.ToTensor(), T.ToTorchImage(), T.NormalizeImage(MEAN, STD, np.float64)]
    with pytest.raises(PipelineError, match=r"sizes differ.*that decoder goes inside ClipDecoder"):
        Loader(path)
    clips = load_clips(path, [D.ClipDecoder(D.PaddedRGBImageDecoder(), 4), *steps])["video"]
    expected = np.zeros((2, 4, 32, 40, 3))
    expected[0, :, :24], expected[1, :, :, :16] = ((video - MEAN) / STD for video in videos)
    np.testing.assert_allclose(clips, expected.transpose(0, 4, 1, 2, 3), atol=1e-5)


@pytest.mark.parametrize("num_clips", [None, 2])
@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_layouts_of_torch(videos, channels_last, time_first, num_clips):
    decoder = D.ClipDecoder(D.CenterCropRGBImageDecoder((16, 24)), 4, num_clips=num_clips)
    expected = np.moveaxis((load_clips(videos, [decoder])["video"] - MEAN) / STD, -1, -3 if time_first else -4)
    steps = [T.ToTensor(), T.ToTorchImage(channels_last, time_first=time_first)]
    for barrier in ([], [T.ModuleWrapper(torch.nn.Identity())]):  # After it, normalising sees whole clips.
        batch = next(iter(clip_loader(videos, [decoder, *steps, *barrier, T.NormalizeImage(MEAN, STD)])))["video"]
        np.testing.assert_allclose(batch, expected[:3], atol=1e-5)
        assert batch.is_contiguous() != channels_last


def test_clips_are_the_same_for_any_threads_batches_and_ranks_and_after_a_resume(videos):
    source = Dataset(videos)[np.arange(24) % 5]

    def samples(loader):
        return {
            int(i): clip.tobytes() for batch in loader for i, clip in zip(batch["indices"], batch["video"], strict=True)
        }

    def loader(**options):
        operations = [D.ClipDecoder(D.RandomResizedCropRGBImageDecoder(24), 4, stride=2), T.RandomHorizontalFlip()]
        return clip_loader(source, operations, order=OrderOption.RANDOM, with_indices=True, **options)

    first = loader()
    expected = samples(first)
    assert len(set(expected.values())) == 24
    assert samples(first) != expected
    assert samples(loader(batch_size=8, num_workers=1)) == expected
    assert samples(loader(num_workers=3, rank=0, world_size=2)) | samples(loader(rank=1, world_size=2)) == expected
    stopped, resumed = loader(), loader(num_workers=1)
    batches = iter(stopped)
    begun = samples([next(batches) for _ in range(3)])
    resumed.load_state_dict(stopped.state_dict())
    rest = samples(resumed)
    assert (len(rest), begun | rest) == (15, expected)


def test_videos_in_composed_sources(videos, tmp_path):
    more = write(tmp_path / "more.stoker", {"twice": IntField()}, [(2 * n,) for n in range(5)])
    assert chosen(Join(more, videos), 4) == chosen(videos, 4)
    assert len(chosen(Mix([(videos, 5), (Dataset(videos)[::2], 3)]), 4)) == 8


def test_two_views_and_a_fork(videos):
    flip = T.RandomHorizontalFlip(1.0)
    pipelines = {
        "video": [D.ClipDecoder(None, 2), flip],
        "slow": PipelineSpec("video", D.ClipDecoder(None, 3, stride=8)),
        "copy": PipelineSpec(flip, transforms=[T.ToTensor()]),
        "slow_numbers": [D.FrameNumberDecoder("slow")],
    }
    batch = next(iter(Loader(videos, 1, pipelines=pipelines, as_dict=True)))
    np.testing.assert_array_equal(batch["slow"][0], VIDEOS[0][batch["slow_numbers"][0]])
    np.testing.assert_array_equal(batch["copy"], batch["video"])
    with pytest.raises(PipelineError, match=r"could follow any of 'video', 'slow'.*follow='video'"):
        Loader(videos, 1, pipelines={**pipelines, "times": [D.FrameTimeDecoder()]})


def test_the_default_pipeline_and_changes_between_epochs(videos):
    assert next(iter(Loader(videos, 2)))[0].shape == (2, 16, 40, 56, 3)
    decoder = D.ClipDecoder(D.CenterCropRGBImageDecoder(24), 4)
    loader = clip_loader(videos, [decoder])
    decoder.num_frames, decoder.decoder.output_size = 2, 16
    batch = next(iter(loader))
    assert (batch["video"].shape, batch["numbers"].shape) == ((3, 2, 16, 16, 3), (3, 2))
    assert "CenterCropRGBImageDecoder" in loader.explain()
    assert loader.stats().samples == 3


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        (
            [D.ClipDecoder(), T.ModuleWrapper(torch.nn.Identity()), T.RandomHorizontalFlip()],
            "Put it before ModuleWrapper",
        ),
        ([D.ClipDecoder(), T.Mosaic()], "Mosaic: it works on images, and not on clips"),
        (None, "cannot follow a ClipDecoder: the outputs that it could follow are none"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cure(videos, operations, message):
    with pytest.raises(PipelineError, match=message):
        clip_loader(videos, operations)


def test_other_fields_and_clips(videos, tmp_path):
    with pytest.raises(PipelineError, match=r"the field is VideoField\. Use ClipDecoder"):
        load(videos, [D.CenterCropRGBImageDecoder(8)], "video", batch_size=1)
    images = write_images(tmp_path / "i.stoker", [VIDEOS[0][0]])
    with pytest.raises(PipelineError, match="it decodes VideoField, but the field is ImageField"):
        load(images, [D.ClipDecoder()], batch_size=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decoder": 16}, "must be an image decoder"),
        ({"decoder": D.MaskDecoder()}, "must be an image decoder"),
        ({"stride": 2, "fps": 5}, "only one of them"),
        ({"start": "middle"}, "'random', 'center'"),
        ({"evenly": 8}, "goes in num_frames"),
        ({"start": -1}, "start must be"),
        ({"short": "skip"}, "'pad', 'loop', 'error'"),
        ({"num_frames": 10**6}, "STOKER_MAX_CLIP_FRAMES"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(StokerError, match=message):
        D.ClipDecoder(**options)
