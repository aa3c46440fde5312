"""Generated videos, and shortcuts for loading their clips."""

import numpy as np

from stoker import Loader
from stoker.fields import IntField, VideoField
from stoker.fields import decoders as D
from support import picture, write


def moving_frames(count, height=40, width=56, seed=0):
    """Frames that pan across a picture, so that no two are alike."""
    scene = picture(height, width + count, seed)
    return np.stack([scene[:, shift : shift + width] for shift in range(count)])


class TimedFrames:
    """A value for `VideoField` whose frames have the given times, as those of a file with a varying rate do."""

    def __init__(self, frames, times):
        self.frames, self.times = frames, times

    def _store_video(self, writer, field):
        lengths = np.diff(self.times, append=2 * self.times[-1] - self.times[-2])
        field._store_tiles(
            zip(self.times, lengths, (frame.view for frame in self.frames), strict=True), writer, field.fps
        )


def write_videos(path, videos, writer_options=None, **field_options):
    """A file with the fields `video` and `label`, in which each sample's label is its index."""
    fields = {"video": VideoField(**field_options), "label": IntField()}
    return write(path, fields, [(video, index) for index, video in enumerate(videos)], **writer_options or {})


def clip_loader(source, operations, **options):
    """A loader whose batches are dicts, with the frames' `numbers` and `times` beside the file's fields."""
    pipelines = {"video": operations, "numbers": [D.FrameNumberDecoder()], "times": [D.FrameTimeDecoder()]}
    return Loader(
        source, **{"batch_size": 3, "seed": 0, "num_workers": 2, "as_dict": True, **options}, pipelines=pipelines
    )


def load_clips(source, operations, **options):
    """One epoch of `clip_loader`, as one array for each output."""
    with clip_loader(source, operations, **options) as loader:
        batches = list(loader)
    return {name: np.concatenate([np.asarray(batch[name]) for batch in batches]) for name in batches[0]}
