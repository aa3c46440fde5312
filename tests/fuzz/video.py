"""Files with a video whose rows, frames or record were changed and then given right checksums."""

import struct
import warnings

from support.forging import assemble, row, take_apart, value
from support.video import TimedFrames, moving_frames, write_videos

from stoker import Dataset, Loader
from stoker.fields import decoders

from .container import attempt, repair_sample
from .mutations import mutate_bytes, mutate_json

ROW_SIZE = 72


def sound_videos():
    """Each video with the codec to store it in."""
    frames = moving_frames(5, 18, 20)
    yield frames, "tiled"
    yield TimedFrames(frames, [0, 0.1, 0.15, 0.9, 1]), "tiled-jpeg"


def pipelines(rng):
    image = rng.choice([None, decoders.RandomResizedCropRGBImageDecoder((8, 20))])
    spacing = rng.choice([{"stride": 2}, {"fps": 4}, {"evenly": True}])
    clip = decoders.ClipDecoder(image, 3, **spacing, short=rng.choice(["pad", "loop"]))
    return {"video": [clip], "times": [decoders.FrameTimeDecoder()]}


class VideoTarget:
    def __init__(self, folder):
        self.path = folder / "video.stoker"
        self.files = [write_videos(self.path, [video], codec=codec).read_bytes() for video, codec in sound_videos()]

    def run(self, rng):
        self.path.unlink(missing_ok=True)
        self.path.write_bytes(changed(rng.choice(self.files), rng))
        options = {"pipelines": pipelines(rng), "seed": 0, "num_workers": 1, "os_cache": rng.random() < 0.8}
        with warnings.catch_warnings(action="ignore"):
            outcomes = [
                attempt(lambda: Dataset(self.path)[0][0][:]),
                attempt(lambda: list(Loader(self.path, **options))),
            ]
        return "decoded" if all(outcomes) else "refused"


def changed(sound, rng):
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
    return assemble(whole, row([whole], bytes(records)), description, sound[:64])


TARGETS = (VideoTarget,)
