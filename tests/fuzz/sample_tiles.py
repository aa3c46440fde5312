"""Changed sample tiles through the decoder of whole images, and through the kernels of 8-bit and of deep images."""

import struct

import numpy as np
from spec_sample_tiles import read_sample_tiles
from support import picture, write_images

from stoker import CorruptDatasetError, LimitError, Loader
from stoker.fields.decoders import RandomResizedCropRGBImageDecoder
from stoker.fields.image.record import SAMPLE_TILES
from stoker.fields.tiles.sample_decoder import unpack_samples
from stoker.fields.tiles.sample_layout import HEADER_SIZE, tiles_start
from stoker.fields.tiles.sample_packer import pack_samples
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTorchImage

from .decoding import decode_value
from .mutations import mutate_bytes

LARGEST_SIDE = 300


def sound_values(channels, dtype="u1"):
    """Each value with its header: photos, noise and drawings, mostly of a few tiles."""
    rng, values = np.random.default_rng(channels), []
    for number in range(40):
        shape = int(rng.integers(1, 40)), int(rng.integers(1, 70 if number % 5 else 200)), channels
        pixels = picture(*shape[:2], number, channels)
        if number % 4 == 0:
            pixels = rng.integers(0, 256, shape, np.uint8)
        elif number % 4 == 1:
            pixels = pixels // 128 * 200
        samples = (pixels * (1 if dtype == "u1" else 37.3)).astype(dtype)
        values.append((pack_samples(samples).tobytes(), (*shape, samples.itemsize)))
    return values


def changed(value, header, rng):
    """The changed value, and a header for its record: the sound one, or the changed one so that the two agree."""
    value, start = bytearray(value), tiles_start(*header[:2])
    parts = [(0, HEADER_SIZE), (HEADER_SIZE, start), (start, start + 34), (start, None), (len(value) - 70, None)]
    for low, high in rng.sample(parts, rng.choice([1, 1, 2])):
        mutate_bytes(value, rng, max(low, 0), high, resize=rng.random() < 0.15)
    return bytes(value), struct.unpack_from("<4I", value + bytes(HEADER_SIZE)) if rng.random() < 0.8 else header


class SampleArrayTarget:
    """On some of the cases, the reader that is written from the specification must come to the same result."""

    def __init__(self, folder):
        kinds = (1, "u1"), (3, "u1"), (4, "u1"), (5, "u2"), (2, "f4")
        self.values = [value for kind in kinds for value in sound_values(*kind)]

    def run(self, rng):
        value, sound_header = rng.choice(self.values)
        value, header = changed(value, sound_header, rng)
        header = *header[:3], header[3] if header[3] in (1, 2, 4, 8) else sound_header[3]
        try:
            found = header, unpack_samples(np.frombuffer(value, np.uint8), header[:3], f"<u{header[3]}").tobytes()
        except (CorruptDatasetError, LimitError):
            found = None
        if header == sound_header and rng.random() < 0.01:
            assert found == by_the_specification(value, header)
        return "decoded" if found else "refused"


def by_the_specification(value, header):
    try:
        return read_sample_tiles(value) if struct.unpack_from("<4I", value) == header else None
    except (AssertionError, struct.error):
        return None


class SampleCropTarget:
    """Calls the image kernel as a worker does, past the checksums, which is as if they were repaired."""

    pipelines = (
        (3, "u1", (16, 16), 0.01, "bilinear", [NormalizeImage(128, 64)]),
        (3, "u1", (5, 37), 0.98, "bicubic", [RandomHorizontalFlip(), ToTorchImage(False)]),
        (1, "u1", (1, 3), 0.01, "nearest", []),
        (4, "u1", (20, 3), 0.3, "bilinear", []),
    )

    def __init__(self, folder):
        self.decoders = []
        for channels, dtype, size, least_area, interpolation, rest in self.pipelines:
            sizes = [picture(side, side, channels=channels) for side in (1, LARGEST_SIDE)]
            path = write_images(
                folder / f"{channels}{dtype}{size}.stoker", sizes, dtype=np.dtype(dtype), channels=channels
            )
            decoder = RandomResizedCropRGBImageDecoder(size, (least_area, 1), (0.1, 10), interpolation=interpolation)
            step = Loader(path, pipelines={"image": [decoder, *rest]})._plan().stages[0].step_table.placed[0].step
            dst = tuple(np.zeros((1, query.nbytes), np.uint8) for query in step.queries)
            self.decoders.append((step, dst, sound_values(channels, dtype)))

    def run(self, rng):
        step, dst, values = rng.choice(self.decoders)
        value, header = changed(*rng.choice(values), rng)
        field, orientation = step.source.field, rng.randint(1, 8) if rng.random() < 0.1 else 1
        members = (*header[:2], SAMPLE_TILES, field.channels, 8 * field.dtype.itemsize, orientation)
        return decode_value(step, dst, value, members, rng)


class DeepCropTarget(SampleCropTarget):
    pipelines = (
        (13, "u2", (16, 16), 0.01, "bilinear", [RandomHorizontalFlip(), NormalizeImage(range(13), 64)]),
        (9, "u2", (5, 37), 0.98, "nearest", [RandomHorizontalFlip(), NormalizeImage(9, 64, "f2"), ToTorchImage(False)]),
        (1, "f4", (1, 3), 0.01, "bicubic", []),
        (2, "u1", (50, 3), 0.3, "bicubic", [ToTorchImage(False)]),
    )


TARGETS = SampleArrayTarget, SampleCropTarget, DeepCropTarget
