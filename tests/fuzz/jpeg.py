"""JPEG headers and entropy data through the indexer, and those with a changed index through the decoder."""

import struct

import numpy as np
from support import encode, picture, write_images

from stoker import CorruptDatasetError, Loader
from stoker.dataset_format.layout import POINTER_OFFSET_BITS, POINTER_TAG
from stoker.fields.decoders import RandomResizedCropRGBImageDecoder
from stoker.fields.image.record import IMAGE_RECORD, INDEXED_JPEG
from stoker.fields.jpeg.indexer import build_index
from stoker.fields.jpeg.markers import HEADER, HEADER_SIZE
from stoker.loader.engine.batch_stage import context_for
from stoker.pipeline.memory import STATE_COLUMNS
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTorchImage

from .mutations import mutate_bytes

LARGEST_SIDE = 600


def sound_jpegs():
    rng, jpegs = np.random.default_rng(0), []
    for number in range(96):
        height, width = rng.integers(5, 60), rng.integers(5, 60 if number % 5 else 280)
        pixels = picture(height, width, number, channels=3 if number % 4 else 1)
        if number % 7 == 0:
            pixels = rng.integers(0, 256, pixels.shape, np.uint8)
        options = {"subsampling": max(number % 4 - 1, 0), "quality": int(rng.choice([10, 75, 100]))}
        jpegs.append(encode(pixels, optimize=number % 3 == 0, restart_marker_blocks=number // 4 % 4, **options))
    for number in range(4):  # Large enough to be decoded at a half or a quarter of their size.
        pixels = picture(520, 530, number, channels=3 if number else 1)
        pixels[:64] = rng.integers(0, 256, pixels[:64].shape, np.uint8)
        jpegs.append(encode(pixels, subsampling=max(number - 1, 0), restart_marker_blocks=number % 2 * 7))
    return [(jpeg, build_index(jpeg).tobytes(), jpeg.index(b"\xff\xda") + 14) for jpeg in jpegs]


class DecoderTarget:
    """Calls the decoder's kernel as a worker does, past the checksums, which is as if they were repaired."""

    def __init__(self, folder):
        self.jpegs, self.decoders = sound_jpegs(), []
        sizes = [encode(picture(side, side)) for side in (1, LARGEST_SIDE)] + [encode(picture(8, 8))]
        for mode, size, least_area, interpolation, rest in (
            ("RGB", (16, 16), 0.01, "bilinear", [NormalizeImage(128, 64)]),
            ("RGB", (5, 37), 0.01, "bicubic", [RandomHorizontalFlip(), ToTorchImage(False)]),
            ("L", (1, 3), 0.01, "nearest", []),
            ("RGB", (16, 16), 0.98, "bilinear", []),
            ("RGB", (70, 3), 0.98, "bilinear", []),
        ):
            path = write_images(folder / f"{len(self.decoders)}.stoker", sizes, codec="jpeg", mode=mode)
            decoder = RandomResizedCropRGBImageDecoder(size, (least_area, 1), (0.1, 10), interpolation=interpolation)
            step = Loader(path, pipelines={"image": [decoder, *rest]})._plan().stages[0].step_table.placed[0].step
            self.decoders.append((step, tuple(np.zeros((1, query.nbytes), np.uint8) for query in step.queries)))

    def run(self, rng):
        jpeg, index, scan_start = rng.choice(self.jpegs)
        jpeg, index = bytearray(jpeg), bytearray(index)
        for part in rng.sample(range(4), rng.choice([1, 1, 2])):
            if part < 2:
                mutate_bytes(jpeg, rng, *((0, scan_start), (scan_start, None))[part], resize=rng.random() < 0.2)
            else:
                mutate_bytes(index, rng, *((0, HEADER_SIZE), (HEADER_SIZE, None))[part - 2], resize=rng.random() < 0.1)
        try:
            self.decode(jpeg, index, rng)
        except CorruptDatasetError:
            return "refused"
        return "decoded"

    def decode(self, jpeg, index, rng):
        step, dst = rng.choice(self.decoders)
        values = [struct.pack("<Q8x", len(value)) + value + bytes(-len(value) % 16) for value in (jpeg, index)]
        sample, state = np.frombuffer(b"".join(values), np.uint8), np.zeros((1, STATE_COLUMNS), np.int64)
        state[0, :2] = sample.ctypes.data, len(sample)
        pointer, orientation = POINTER_TAG << POINTER_OFFSET_BITS, rng.randint(1, 8)
        size = struct.unpack_from("<HH", index + bytes(4))[:: -1 if orientation >= 5 else 1]
        record = (pointer, pointer + len(values[0]), *size, INDEXED_JPEG, step.source.field.channels, 8, orientation)
        context = context_for(step, np.array([rng.getrandbits(64)], np.uint64))
        step.function(np.zeros(1, np.int64), dst, np.array([record], IMAGE_RECORD), state, context)


class IndexerTarget(DecoderTarget):
    """Whatever the indexer accepts, the decoder must decode."""

    def run(self, rng):
        jpeg, _, scan_start = rng.choice(self.jpegs)
        jpeg = bytearray(jpeg)
        mutate_bytes(jpeg, rng, *rng.choice([(0, scan_start), (scan_start, None)]), resize=True)
        index = build_index(bytes(jpeg))
        if index is None:
            return "refused"
        header = index[:HEADER_SIZE].view(HEADER)[0]
        if max(header["height"], header["width"]) <= LARGEST_SIDE:
            self.decode(jpeg, index.tobytes(), rng)
        return "decoded"
