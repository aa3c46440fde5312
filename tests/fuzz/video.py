"""Files with a video whose rows, frames or record were changed and then given right checksums."""

import struct
import warnings

import numpy as np
from support.forging import assemble, row, take_apart, value
from support.video import TimedFrames, moving_frames, write_videos
from support.video_files import encoded_video

from stoker import Dataset, Loader
from stoker.fields import decoders
from stoker.fields.video.record import VIDEO_RECORD
from stoker.fields.video.video import Video

from .container import attempt, repair_sample
from .mutations import mutate_bytes, mutate_json

ROW_SIZE = 72


def sound_files(path):
    frames, times = moving_frames(5, 18, 20), [0, 0.1, 0.15, 0.9, 1]
    turned = encoded_video(frames, gop=3, stamps=[0, 1, 2, 8, 9], turn=(90,))
    videos = [(frames, "tiled"), (TimedFrames(frames, times), "tiled-jpeg"), (turned, "auto")]
    videos.append((encoded_video(frames, "vp9", "webm", gop=3, pix_fmt="yuv444p"), "auto"))
    return [write_videos(path, [video], codec=codec).read_bytes() for video, codec in videos]


def pipelines(rng):
    crops = decoders.RandomResizedCropRGBImageDecoder((8, 20)), decoders.RandomCropRGBImageDecoder(16)
    image = rng.choice([None, *crops, decoders.PaddedRGBImageDecoder()])
    spacing = rng.choice([{"stride": 2}, {"fps": 4}, {"evenly": True}])
    clip = decoders.ClipDecoder(image, 3, **spacing, short=rng.choice(["pad", "loop"]))
    return {"video": [clip], "times": [decoders.FrameTimeDecoder()]}


class VideoFileTarget:
    """Whole files, through `Dataset` and `Loader`."""

    def __init__(self, folder):
        self.path = folder / "video.stoker"
        self.files = sound_files(self.path)

    def run(self, rng):
        sample, index_row, description, header = changed(rng.choice(self.files), rng)
        self.path.unlink(missing_ok=True)
        self.path.write_bytes(assemble(sample, index_row, description, header))
        options = {"pipelines": pipelines(rng), "seed": 0, "num_workers": 1, "os_cache": rng.random() < 0.8}
        with warnings.catch_warnings(action="ignore"):
            outcomes = [
                attempt(lambda: Dataset(self.path)[0][0][:]),
                attempt(lambda: list(Loader(self.path, **options))),
            ]
        return "decoded" if all(outcomes) else "refused"


class VideoValueTarget(VideoFileTarget):
    """Only a record and its value, which is much faster."""

    share = 3

    def run(self, rng):
        sample, index_row, _, _ = changed(rng.choice(self.files), rng)
        record, data = np.frombuffer(index_row, VIDEO_RECORD, 1, 24)[0], np.frombuffer(sample, np.uint8, offset=16)
        outcomes = [attempt(lambda: Video(record, data).times), attempt(lambda: Video(record, data)[:])]
        return "decoded" if all(outcomes) else "refused"


def changed(sound, rng):
    """The arguments of `assemble`."""
    sample, index_row, description = take_apart(sound)
    records = bytearray(index_row[24:])
    rows_offset, count, seed = struct.unpack_from("<8xQ8xI8xI", records)
    data, table = bytearray(sample[16 : 16 + rows_offset]), sample[16 + rows_offset :]
    rows = [bytearray(table[number * ROW_SIZE :][:ROW_SIZE]) for number in range(count)]
    for part in rng.choices(range(5), [3, 2, 5, 4, 1], k=rng.choice([1, 1, 2])):
        if part == 0:
            mutate_bytes(data, rng)
        elif part == 1:
            first = struct.unpack_from("<Q", table, rng.randrange(count) * ROW_SIZE + 8)[0]
            mutate_bytes(data, rng, first, first + 96)
        elif part == 2:
            mutate_bytes(rng.choice(rows), rng, 8)
        elif part == 3:
            mutate_bytes(records, rng, 0, 43)
        else:
            mutate_json(description["fields"][0].get("ranges") or [0], rng)
    for number, frame_row in enumerate(rows):
        repair_sample(data, frame_row, seed + number)
    whole = value(b"".join([data, *rows]))
    return whole, row([whole], bytes(records)), description, sound[:64]


TARGETS = (VideoFileTarget, VideoValueTarget)
