"""Changed coefficient tiles through the image kernel and the unpacker, and changed coefficients through the packer."""

import struct

import numpy as np
from support.coefficients import generated, write_tiles

from stoker import CorruptDatasetError, LimitError, Loader
from stoker.fields.decoders import RandomResizedCropRGBImageDecoder
from stoker.fields.image.record import COEFFICIENT_TILES
from stoker.fields.tiles.coefficient_packing import pack_coefficients, unpack_coefficients
from stoker.fields.tiles.coefficients import HEADER_SIZE, QUANTISERS_SIZE
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTorchImage

from .decoding import decode_value
from .mutations import mutate_bytes

LARGEST_SIDE = 600
SUBSAMPLINGS = [None, (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (3, 4)]


def sound_coefficients():
    rng, sources = np.random.default_rng(0), []
    for number in range(98):
        size = int(rng.integers(1, 70)), int(rng.integers(5, 70 if number % 5 else 280))
        coarseness = int(rng.choice([1, 8, 200]))
        sources.append(generated(*size, SUBSAMPLINGS[number % 7], number, coarseness, noise=number % 3 == 0))
    return sources


def sound_values():
    # These are large enough to be decoded at a half or a quarter of their size.
    large = [generated(520, 530, subsampling, coarseness=30) for subsampling in SUBSAMPLINGS]
    return [pack_coefficients(source, 1).tobytes() for source in sound_coefficients() + large]


def changed(value, rng):
    value, offsets_start = bytearray(value), HEADER_SIZE + value[8] * QUANTISERS_SIZE
    (tiles_start,) = struct.unpack_from("<I", value, offsets_start)
    (last_tile,) = struct.unpack_from("<I", value, tiles_start - 8)
    parts = [
        (0, 11),
        (HEADER_SIZE, offsets_start),
        (offsets_start, tiles_start),
        (tiles_start, tiles_start + 65),
        (tiles_start, None),
        (last_tile, last_tile + 65),
    ]
    for low, high in rng.sample(parts, rng.choice([1, 1, 2])):
        mutate_bytes(value, rng, low, high, resize=rng.random() < 0.15)
    return bytes(value)


class CoefficientCropTarget:
    """Calls the image kernel as a worker does, past the checksums, which is as if they were repaired."""

    def __init__(self, folder):
        self.values, self.decoders = sound_values(), []
        sizes = [generated(side, side) for side in (1, LARGEST_SIDE)]
        for mode, size, least_area, interpolation, rest in (
            ("RGB", (16, 16), 0.01, "bilinear", [NormalizeImage(128, 64)]),
            ("RGB", (5, 37), 0.01, "bicubic", [RandomHorizontalFlip(), ToTorchImage(False)]),
            ("L", (1, 3), 0.01, "nearest", []),
            ("RGBA", (16, 16), 0.98, "bilinear", []),
            ("RGB", (70, 3), 0.98, "bilinear", []),
        ):
            path = write_tiles(folder / f"coefficients{len(self.decoders)}.stoker", sizes, mode=mode)
            decoder = RandomResizedCropRGBImageDecoder(size, (least_area, 1), (0.1, 10), interpolation=interpolation)
            step = Loader(path, pipelines={"image": [decoder, *rest]})._plan().stages[0].step_table.placed[0].step
            self.decoders.append((step, tuple(np.zeros((1, query.nbytes), np.uint8) for query in step.queries)))

    def run(self, rng):
        (step, dst), sound = rng.choice(self.decoders), rng.choice(self.values)
        value = changed(sound, rng)
        size = struct.unpack_from("<II", value + bytes(8) if rng.random() < 0.8 else sound)
        members = (*size, COEFFICIENT_TILES, step.source.field.channels, 8, rng.randint(1, 8))
        return decode_value(step, dst, value, members, rng)


class CoefficientUnpackerTarget:
    def __init__(self, folder):
        self.values = sound_values()[: -len(SUBSAMPLINGS)]

    def run(self, rng):
        try:
            unpack_coefficients(np.frombuffer(changed(rng.choice(self.values), rng), np.uint8), rng.randint(1, 8))
        except (CorruptDatasetError, LimitError):
            return "refused"
        return "decoded"


class CoefficientPackerTarget:
    """Whatever the packer accepts must come back unchanged."""

    def __init__(self, folder):
        self.sources = sound_coefficients()

    def run(self, rng):
        source, orientation = rng.choice(self.sources), rng.randint(1, 8)
        arrays = [source.quantisers, *source.blocks]
        number = rng.randrange(len(arrays))
        data = bytearray(arrays[number].tobytes())
        mutate_bytes(data, rng)
        arrays[number] = np.frombuffer(data, arrays[number].dtype).reshape(arrays[number].shape)
        value = pack_coefficients(source._replace(quantisers=arrays[0], blocks=tuple(arrays[1:])), orientation)
        if value is None:
            return "refused"
        found = unpack_coefficients(value, orientation)
        assert all(map(np.array_equal, (found.quantisers, *found.blocks), arrays))
        return "decoded"


TARGETS = CoefficientCropTarget, CoefficientUnpackerTarget, CoefficientPackerTarget
