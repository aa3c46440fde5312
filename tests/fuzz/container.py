"""Whole files, changed and then given right checksums, through `Dataset` and `Loader`."""

import json
import struct
import warnings
import zlib

import numpy as np
from support import encode, picture, write

from stoker import Dataset, Loader, PipelineError, PipelineSpec, StokerError, fields, transforms
from stoker.dataset_format.access.opening import open_file
from stoker.dataset_format.access.stores import LocalStore
from stoker.dataset_format.layout import HEADER, TRAILER, VALUE_HEADER, Trailer, align, row_checksum
from stoker.fields import decoders

from .mutations import mutate_bytes, mutate_json

SAMPLES = 3
SIZES = [(6, 30), (2, 3), (4, 40)]


def sound_files(folder):
    """Small files of few fields, so that a change is seldom hidden by an error in another."""
    pixels, counts = picture(70, 80), range(SAMPLES)
    images = [pixels[:9, :20], encode(pixels, quality=30), encode(pixels // 64 * 64, "PNG")]
    masks = [np.tile(np.arange(width) // 9, (height, 1)) for height, width in SIZES]
    crop = decoders.RandomResizedCropRGBImageDecoder((8, 20))
    raw_images = [pixels[:height, :width] for height, width in SIZES]
    whole, jitter = decoders.PaddedRGBImageDecoder(), transforms.ScaleJitter(16)
    reframing = [whole, transforms.RandomZoomOut(), transforms.RandomIoUCrop(), jitter, transforms.FixedSizeCrop(12)]
    plans = [
        ({"image": fields.ImageField()}, [images], {"image": [crop]}),
        ({"image": fields.ImageField()}, [[pixels[:4, :5]] * SAMPLES], {}),
        (
            {"data": fields.BytesField(), "n": fields.IntField(), "x": fields.FloatField()},
            [[bytes(7 * n) for n in counts], counts, counts],
            {"lengths": PipelineSpec("data", decoders.LengthDecoder())},
        ),
        (
            {"fixed": fields.NDArrayField("f4", (2, 3)), "free": fields.NDArrayField("i2", (None, 2))},
            [[np.ones((2, 3), "f4")] * SAMPLES, [np.ones((3 * n, 2), "i2") for n in counts]],
            {
                "packed": PipelineSpec("free", decoders.PackedDecoder()),
                "window": PipelineSpec("free", decoders.RandomWindowDecoder(4)),
            },
        ),
        ({"text": fields.TextField(), "json": fields.JSONField()}, [["", "é", "text"], [1, [2], {"a": 3}]], {}),
        (
            {"image": fields.ImageField(), "mask": fields.MaskField(), "boxes": fields.BoxField()},
            [raw_images, masks, [[[0, 1, 3, 2]] * n for n in counts]],
            {"image": [crop], "mask": [decoders.MaskDecoder()], "boxes": [decoders.BoxDecoder()]},
        ),
        (
            {
                "image": fields.ImageField(),
                "boxes": fields.BoxField(attributes={"iscrowd": "bool", "area": "float32"}),
                "keypoints": fields.KeypointField(["left", "right"]),
            },
            [
                raw_images,
                [{"boxes": [[0, 1, 3, 2]] * n, "iscrowd": [1] * n, "area": [3] * n} for n in counts],
                [[[1, 1, 2, 2, 1, 1]] * n for n in counts],
            ],
            {
                "image": [*reframing, transforms.RandomHorizontalFlip()],
                "area": PipelineSpec("boxes", decoders.BoxAttributeDecoder("area")),
                "iscrowd": PipelineSpec("boxes", decoders.BoxAttributeDecoder("iscrowd")),
            },
        ),
        (
            {"image": fields.ImageField(), "instances": fields.InstanceMaskField()},
            [raw_images, [[mask == n for n in range(count)] for count, mask in enumerate(masks)]],
            {
                "image": [decoders.PaddedRGBImageDecoder()],
                "merged": PipelineSpec("instances", decoders.InstanceMaskDecoder(merged=True)),
            },
        ),
        (
            {"low": fields.ImageField(), "high": fields.ImageField()},
            [raw_images, [pixels[: 2 * height, : 2 * width] for height, width in SIZES]],
            {"low": [crop], "high": [decoders.FollowingImageDecoder(scale=2)]},
        ),
    ]
    for schema, columns, pipelines in plans:
        path = write(folder / "sound.stoker", schema, list(zip(*columns, strict=True)), classes=["a", "b"])
        list(Loader(path, pipelines=pipelines))
        yield path.read_bytes(), open_file(LocalStore(), str(path))[1], pipelines


def repair_sample(data, row, position):
    offset, size = struct.unpack_from("<QQ", row, 8)
    end, headers_checksum = min(offset + size, len(data)), 0
    while offset + VALUE_HEADER.size <= end:
        start, length = offset + VALUE_HEADER.size, VALUE_HEADER.unpack_from(data, offset)[0]
        checksum = zlib.crc32(data[start : min(start + length, end)], zlib.crc32(data[offset : offset + 12]))
        struct.pack_into("<I", data, offset + 12, checksum)
        headers_checksum, offset = zlib.crc32(data[offset:start], headers_checksum), start + align(length)
    struct.pack_into("<I", row, 4, headers_checksum)
    struct.pack_into("<I", row, 0, row_checksum(row, position))


class ContainerTarget:
    def __init__(self, folder):
        self.path, self.files = folder / "changed.stoker", list(sound_files(folder))

    def run(self, rng):
        sound, outline, pipelines = rng.choice(self.files)
        self.path.unlink(missing_ok=True)
        self.path.write_bytes(self.changed(sound, outline, rng))
        options = {"pipelines": pipelines, "seed": 0, "num_workers": 1, "os_cache": rng.random() < 0.8}
        with warnings.catch_warnings(action="ignore"):
            outcomes = [attempt(lambda: list(Dataset(self.path))), attempt(lambda: list(Loader(self.path, **options)))]
        return "decoded" if all(outcomes) else "refused"

    def changed(self, sound, outline, rng):
        width, start = outline.description.row_type.itemsize, outline.index_offset
        data, text = bytearray(sound[:start]), sound[start + SAMPLES * width : -TRAILER.size]
        rows = [bytearray(sound[start + n * width : start + (n + 1) * width]) for n in range(SAMPLES)]
        offsets = bytearray(struct.pack("<QQ", start, start + SAMPLES * width))
        for part in rng.choices(range(6), [3, 3, 5, 6, 1, 1], k=rng.choice([1, 1, 2])):
            if part == 0:
                mutate_bytes(data, rng, HEADER.size)
            elif part == 1:
                first = rng.choice(sample_offsets(sound, start, width))
                mutate_bytes(data, rng, first, first + 64)
            elif part == 2:
                mutate_bytes(rng.choice(rows), rng, 8)
            elif part == 3:
                document = json.loads(outline.description.to_bytes())
                for _ in range(rng.choice([1, 1, 3])):
                    mutate_json(document, rng)
                text = json.dumps(document).encode()
            elif part == 4:
                mutate_bytes(text := bytearray(text), rng, resize=True)
            else:
                mutate_bytes(offsets, rng)
        for position, row in enumerate(rows):
            repair_sample(data, row, position)
        return b"".join([data, *rows, text, Trailer(*struct.unpack("<QQ", offsets), zlib.crc32(text)).pack()])


def sample_offsets(sound, index_offset, width):
    return [struct.unpack_from("<Q", sound, index_offset + n * width + 8)[0] for n in range(SAMPLES)]


def attempt(read):
    """Whether reading worked. Only Stoker's own errors may stop it, and none that wraps a stray exception."""
    try:
        read()
    except StokerError as error:
        if isinstance(error, PipelineError) and not isinstance(error.__cause__, StokerError | None):
            raise
        return False
    return True
