"""Cameras and arrays that follow one clip's frames, and videos as many windows."""

import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from support import write
from support.video import TimedFrames, moving_frames

from stoker import (
    CorruptDatasetError,
    Dataset,
    FrameWindows,
    Join,
    Loader,
    Mix,
    PipelineError,
    PipelineSpec,
    UsageError,
    merge_datasets,
)
from stoker import transforms as T
from stoker.fields import IntField, NDArrayField, VideoField
from stoker.fields import decoders as D

LENGTHS = [9, 1, 14, 4]
TOP = [moving_frames(count, 16, 24, seed) for seed, count in enumerate(LENGTHS)]
WRIST = [moving_frames(count, 8, 8, 10 + seed) for seed, count in enumerate(LENGTHS)]
#: Each row says which episode and frame it belongs to.
ACTIONS = [np.float32([[episode, frame] for frame in range(count)]) for episode, count in enumerate(LENGTHS)]
ROWS = NDArrayField(np.float32, (None, 2))
EVERY_FRAME = [(episode, frame) for episode, count in enumerate(LENGTHS) for frame in range(count)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    fields = {"top": VideoField(), "wrist": VideoField(), "action": ROWS, "episode": IntField()}
    return write(
        tmp_path_factory.mktemp("episodes") / "a.stoker", fields, zip(TOP, WRIST, ACTIONS, range(4), strict=True)
    )


def loader_of(source, pipelines, **options):
    options = {"batch_size": 5, "seed": 0, "num_workers": 2, "drop_last": False, "as_dict": True, **options}
    return Loader(source, pipelines=pipelines, **options)


def joined(batches):
    return {name: np.concatenate([np.asarray(batch[name]) for batch in batches]) for name in batches[0]}


def load(source, pipelines, **options):
    with loader_of(source, pipelines, **options) as loader:
        return joined(list(loader))


def one_frame(**others):
    return {"top": [D.ClipDecoder(num_frames=1)], "wrist": None, "action": [D.FrameArrayDecoder()], **others}


def places(source, pipelines=None, **options):
    """The episode and the first frame of each sample."""
    return [
        tuple(row) for row in load(source, pipelines or one_frame(), **options)["action"][:, 0].astype(int).tolist()
    ]


@pytest.mark.parametrize(
    "sampling", [{"stride": 3}, {"stride": 3, "short": "loop"}, {"evenly": True}, {"num_clips": 2}, {"fps": 12}]
)
def test_cameras_and_arrays_have_the_frames_of_the_clip(path, sampling):
    pipelines = {
        "top": [D.ClipDecoder(follow="wrist")],
        "wrist": [D.ClipDecoder(num_frames=3, **sampling)],
        "action": [D.FrameArrayDecoder(), T.ToTensor()],
        "numbers": [D.FrameNumberDecoder()],
    }
    batch = load(path, pipelines)
    for episode, numbers in enumerate(batch["numbers"]):
        for name, stored in (("top", TOP), ("wrist", WRIST), ("action", ACTIONS)):
            np.testing.assert_array_equal(batch[name][episode], stored[episode][numbers])
    assert batch["numbers"][2].max() > 2


@pytest.mark.parametrize("os_cache", [True, False])
def test_offsets_repeat_the_ends_and_mark_them_as_padding(path, os_cache):
    offsets = {"top": [-2, 0], "wrist": [0, 1, -5], "action": range(-1, 4)}
    pipelines = {f"{name}_is_pad": [D.FramePaddingDecoder(name)] for name in offsets} | {
        "top": [D.ClipDecoder(offsets=offsets["top"])],
        "wrist": [D.ClipDecoder(offsets=np.array(offsets["wrist"]), follow=True)],
        "action": [D.FrameArrayDecoder(offsets["action"])],
        "with_wrist": PipelineSpec("action", D.FrameArrayDecoder(follow="wrist")),
    }
    batch = load(FrameWindows(path), pipelines, os_cache=os_cache)
    assert batch["episode"].ravel().tolist() == [episode for episode, _ in EVERY_FRAME]
    for sample, (episode, frame) in enumerate(EVERY_FRAME):
        for name, stored in (("top", TOP), ("wrist", WRIST), ("action", ACTIONS)):
            wanted = frame + np.array(offsets[name])
            np.testing.assert_array_equal(batch[name][sample], stored[episode].take(wanted, axis=0, mode="clip"))
            assert batch[f"{name}_is_pad"][sample].tolist() == [not 0 <= n < LENGTHS[episode] for n in wanted]
        expected = ACTIONS[episode].take(frame + np.array(offsets["wrist"]), axis=0, mode="clip")
        np.testing.assert_array_equal(batch["with_wrist"][sample], expected)


def test_without_windows_any_frame_can_be_the_start(path):
    pipelines = one_frame(top=[D.ClipDecoder(offsets=[-3, 2])], action=[D.FrameArrayDecoder([0])])
    assert set(places(Dataset(path)[[3] * 60], pipelines, batch_size=60)) == {(3, frame) for frame in range(4)}


def test_a_looped_or_padded_clip_says_where_the_video_ended(path):
    for short in ("pad", "loop"):
        pipelines = one_frame(top=[D.ClipDecoder(num_frames=6, start=0, short=short)], pad=[D.FramePaddingDecoder()])
        assert load(path, pipelines)["pad"].sum(axis=1).tolist() == [0, 5, 0, 2]


@pytest.mark.parametrize(
    ("arguments", "starts"),
    [
        ({"length": 4}, [[0, 4, 8], [0], [0, 4, 8, 12], [0]]),
        ({"length": 4, "drop_last": True}, [[0, 4], [], [0, 4, 8], [0]]),
        ({"length": 8, "step": 2}, [[0, 2], [0], [0, 2, 4, 6], [0]]),
        ({"length": 1, "step": 7}, [[0, 7], [0], [0, 7], [0]]),
        ({"length": 2, "step": 5, "field": "action"}, [[0, 5], [0], [0, 5, 10], [0]]),
    ],
)
def test_the_windows_of_each_video(path, arguments, starts):
    source, expected = FrameWindows(path, **arguments), [(n, start) for n, own in enumerate(starts) for start in own]
    assert places(source, one_frame(top=[D.ClipDecoder(num_frames=1, start=0)])) == expected
    with Dataset(source) as dataset:
        assert dataset.column("episode").tolist() == [episode for episode, _ in expected]
        video, _, actions, _ = dataset[-2]
        first = expected[-2][1]
        np.testing.assert_array_equal(video[video.window], TOP[2][first : first + arguments["length"]])
        np.testing.assert_array_equal(actions, ACTIONS[2])


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"stride": 2}, {(6, 8), (7, 9), (8, 10), (9, 11)}),
        ({"start": "center"}, {(8, 9)}),
        ({"start": 1, "stride": 6}, {(7, 13)}),
        ({"evenly": True, "start": "center"}, {(7, 10)}),
        ({"fps": 10}, {(6, 9), (7, 10), (8, 11)}),
    ],
)
def test_a_clip_is_chosen_within_its_window(path, sampling, expected):
    second_window = Dataset(FrameWindows(Dataset(path)[2:3], 6))[[1] * 40]
    batch = load(second_window, one_frame(top=[D.ClipDecoder(num_frames=2, **sampling)]), batch_size=40)
    assert set(map(tuple, batch["action"][..., 1].astype(int).tolist())) == expected


def test_a_rate_that_varies_is_sampled_within_the_window_too(tmp_path):
    times = [0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0, 1.2]
    fields = {"top": VideoField(), "wrist": IntField(), "action": ROWS}
    file = write(tmp_path / "a.stoker", fields, [(TimedFrames(TOP[0], times), 0, ACTIONS[0])])
    batch = load(Dataset(FrameWindows(file, 4))[[0, 1] * 20], one_frame(top=[D.ClipDecoder(num_frames=2, fps=5)]))
    pairs = list(map(tuple, batch["action"][..., 1].astype(int).tolist()))
    assert (set(pairs[::2]), set(pairs[1::2])) == ({(0, 2), (1, 3)}, {(4, 5), (5, 6), (6, 7)})


def test_windows_shuffle_split_and_resume_as_other_samples_do(path):
    source, options = FrameWindows(path, 3), {"order": "random", "batch_size": 2}
    whole = places(source, **options)
    assert len({(episode, frame // 3) for episode, frame in whole}) == len(whole) == 11
    assert whole != sorted(whole)
    assert places(source, order="random", batch_size=7, num_workers=1) == whole
    ranks = [places(source, **options, rank=rank, world_size=2) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1]) == 6
    assert set(ranks[0]) | set(ranks[1]) >= set(whole)
    with loader_of(source, one_frame(), **options) as loader:
        list(islice(loader, 2))
        state = loader.state_dict()
    with loader_of(pickle.loads(pickle.dumps(source)), one_frame(), **options) as loader:
        loader.load_state_dict(state)
        assert list(map(tuple, joined(list(loader))["action"][:, 0].tolist())) == whole[4:]
    with loader_of(FrameWindows(path, 4), one_frame(), **options) as loader, pytest.raises(UsageError):
        loader.load_state_dict(state)


def test_windows_compose(path, tmp_path):
    shards = merge_datasets(path, tmp_path / "shard.stoker", shard_size=path.stat().st_size * 3 // 4, progress=False)
    assert len(shards) > 1
    assert places(FrameWindows(shards)) == EVERY_FRAME
    assert places(Dataset(FrameWindows(path))[::-3]) == EVERY_FRAME[::-3]
    rewards = write(tmp_path / "r.stoker", {"reward": ROWS}, [(-rows,) for rows in ACTIONS])
    batch = load(FrameWindows(Join(path, rewards)), one_frame(reward=[D.FrameArrayDecoder()]))
    np.testing.assert_array_equal(batch["reward"][:, 0], -np.array(EVERY_FRAME))
    scores = write(tmp_path / "s.stoker", {"score": IntField()}, [(frame,) for _, frame in EVERY_FRAME])
    batch = load(Join(scores, FrameWindows(path)), one_frame(), order="random")
    np.testing.assert_array_equal(batch["score"].ravel(), batch["action"][:, 0, 1])
    parts = [FrameWindows(Dataset(path)[:1], 1, 4), Dataset(path)[3:], FrameWindows(Dataset(path)[2:3], 1, 5)]
    mix = Mix([(part, 1) for part in parts], num_samples=18)
    found = places(mix, one_frame(top=[D.ClipDecoder(num_frames=1, start=0)]), order="random")
    assert set(found) == {(0, 0), (0, 4), (0, 8), (3, 0), (2, 0), (2, 5), (2, 10)}


def test_arrays_alone_are_episodes_too(tmp_path):
    fields = {"state": NDArrayField(torch.bfloat16, (None, 2)), "action": ROWS, "fixed": NDArrayField(np.int16, (3,))}
    file = write(tmp_path / "a.stoker", fields, [(torch.tensor(rows).bfloat16(), rows, [4, 5, 6]) for rows in ACTIONS])
    pipelines = {
        "state": [D.FrameArrayDecoder([0, 1]), T.ToTensor(), T.Convert(torch.float32)],
        "action": [D.FrameArrayDecoder(follow=False)],
        "pad": [D.FramePaddingDecoder("state")],
    }
    batch = load(FrameWindows(file), pipelines)
    assert batch["action"][:, 0].tolist() == batch["state"][:, 0].tolist() == list(map(list, EVERY_FRAME))
    assert batch["pad"].sum(axis=0).tolist() == [0, 4]
    pipelines = {"state": None, "action": None, "fixed": [D.FrameArrayDecoder([-1, 0], False), T.Convert(np.float32)]}
    assert load(FrameWindows(file, field="fixed"), pipelines)["fixed"].tolist() == [[4, 4], [4, 5], [5, 6]] * 4


def test_a_function_can_run_on_each_samples_rows(path):
    pipelines = one_frame(action=[D.FrameArrayDecoder(), T.PythonTransform(np.negative, input="array")])
    assert places(FrameWindows(path), pipelines) == [(-episode, -frame) for episode, frame in EVERY_FRAME]


def test_windows_can_be_filtered_by_an_array(path):
    with (
        loader_of(FrameWindows(path), one_frame()) as loader,
        loader.filter("action", lambda rows: rows[0, 1] == 8) as late,
    ):
        assert joined(list(late))["episode"].ravel().tolist() == [0, 2]


def test_followers_of_another_length_are_refused(tmp_path):
    fields = {"top": VideoField(), "wrist": VideoField(), "action": ROWS}
    file = write(tmp_path / "a.stoker", fields, [(TOP[0], WRIST[0][:7], ACTIONS[0][:8])])
    with pytest.raises(PipelineError, match=r"'action'.*sample 0: it has 8 rows, but 'top', which it follows, has 9"):
        load(file, one_frame())
    with pytest.raises(PipelineError, match=r"'wrist'.*sample 0: it has 7 frames, but 'top'"):
        load(file, one_frame(wrist=[D.ClipDecoder(follow="top")], action=None))
    alone = {"top": None, "wrist": [D.ClipDecoder()], "action": None}
    with pytest.raises(PipelineError, match=r"starts at frame 7, but this field has only 7. Name it as the field"):
        load(FrameWindows(file), alone)
    assert len(load(FrameWindows(file, field="wrist"), alone)["wrist"]) == 7


def test_damaged_rows_are_reported(path, tmp_path):
    data = bytearray(path.read_bytes())
    data[data.index(ACTIONS[2].tobytes()) + 9] ^= 1
    (file := tmp_path / "a.stoker").write_bytes(data)
    with pytest.raises(CorruptDatasetError, match=r"'action'.*stored as sample 2"):
        load(FrameWindows(file), one_frame())


@pytest.mark.parametrize(
    ("pipelines", "message"),
    [
        ({"action": [D.FrameArrayDecoder()]}, "could follow any of 'top', 'wrist'. Name one"),
        ({"top": None, "wrist": None, "action": [D.FrameArrayDecoder()]}, "Give one output follow=False"),
        ({"top": [D.ClipDecoder(follow="wrist")], "wrist": [D.ClipDecoder(follow="top")]}, "cannot follow 'wrist'"),
        (one_frame(times=[D.FrameTimeDecoder("action")]), "only a video has times"),
        (one_frame(top=[D.ClipDecoder(offsets=[-20], short="error")]), "reaches to frame -"),
    ],
)
def test_pipelines_that_cannot_work(path, pipelines, message):
    with pytest.raises(PipelineError, match=message):
        load(path, pipelines)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: D.FrameArrayDecoder([-0.1, 0.0]), r"round\(seconds \* fps\)"),
        (lambda path: D.FrameArrayDecoder(16), "list of frames"),
        (lambda path: D.ClipDecoder(offsets=[]), "list of frames"),
        (lambda path: D.ClipDecoder(offsets=[0], stride=2), "stride does not apply"),
        (lambda path: D.ClipDecoder(num_frames=16, follow=True), "give num_frames to that one"),
        (lambda path: FrameWindows(path, 0.5), "length, in frames"),
        (lambda path: Dataset(FrameWindows(path, 15, drop_last=True)), "has 14 frames.*Leave out drop_last"),
        (lambda path: Dataset(FrameWindows(path, field="episode")), "no video or array 'episode'"),
        (lambda path: Dataset(FrameWindows(FrameWindows(path))), "windows already"),
        (lambda path: merge_datasets(FrameWindows(path), path.with_name("b.stoker")), "its whole video"),
    ],
)
def test_wrong_arguments(path, make, message):
    with pytest.raises(UsageError, match=message):
        make(path)
