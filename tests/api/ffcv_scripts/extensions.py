"""Fields, decoders and operations in the styles that FFCV's users write. This knows nothing of Stoker."""

from dataclasses import replace

import numpy as np
import torch
from ffcv.fields import BytesField, NDArrayField
from ffcv.fields.base import ARG_TYPE, Field
from ffcv.fields.basics import BasicDecoder
from ffcv.fields.decoders import BytesDecoder, NDArrayDecoder, SimpleRGBImageDecoder
from ffcv.fields.rgb_image import IMAGE_MODES, ResizedCropRGBImageDecoder
from ffcv.libffcv import imdecode, memcpy
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.compiler import Compiler
from ffcv.pipeline.operation import Operation
from ffcv.pipeline.state import State
from ffcv.transforms import RandomHorizontalFlip


class PointsDecoder(Operation):
    def __init__(self):
        super().__init__()

    def declare_state_and_memory(self, previous_state):
        shape = (int(self.metadata["count"].max()), self.field.columns)
        state = State(jit_mode=True, device=previous_state.device, shape=shape, dtype=np.dtype("<f4"))
        return state, AllocationQuery(shape, np.dtype("<f4"))

    def generate_code(self):
        read, copy, loop = self.memory_read, Compiler.compile(memcpy), Compiler.get_iterator()

        def decode(batch_indices, destination, metadata, storage_state):
            for n in loop(len(batch_indices)):
                record = metadata[batch_indices[n]]
                destination[n] = -1
                copy(read(record["ptr"], storage_state), destination[n])
            return destination

        decode.is_parallel = True
        return decode


class PointsField(Field):
    """Any number of rows."""

    def __init__(self, columns):
        self.columns = columns

    @property
    def metadata_type(self):
        return np.dtype([("count", "<u2"), ("ptr", "<u8")])

    @staticmethod
    def from_binary(binary):
        return PointsField(int(binary[1000:1024].view("<i8")[2]))

    def to_binary(self):
        arguments = np.zeros(1, ARG_TYPE)[0]
        arguments[0][1016] = self.columns
        return arguments

    def encode(self, destination, field, malloc):
        destination["ptr"], memory = malloc(field.nbytes)
        destination["count"], memory[:] = len(field), field.reshape(-1).view("<u1")

    def get_decoder_class(self):
        return PointsDecoder


class WordDecoder(NDArrayDecoder):
    pass


class WordField(NDArrayField):
    """Inherits `from_binary`, which knows nothing of this constructor."""

    def __init__(self, letters):
        super().__init__(np.dtype("uint8"), (letters,))

    def encode(self, destination, field, malloc):
        destination[0], memory = malloc(self.element_size)
        memory[:] = np.frombuffer(field.encode().ljust(len(memory)), np.uint8)

    def get_decoder_class(self):
        return WordDecoder


class _WithoutArguments(Field):
    def to_binary(self):
        return np.zeros(1, ARG_TYPE)[0]


class ShortDecoder(BasicDecoder):
    dtype = np.dtype("<i2")


class ShortField(_WithoutArguments):
    metadata_type = np.dtype("<i2")
    from_binary = staticmethod(lambda binary: ShortField())

    def encode(self, destination, field, malloc):
        destination[0] = field

    def get_decoder_class(self):
        return ShortDecoder


class NameField(_WithoutArguments):
    """Borrows FFCV's decoder of bytes."""

    metadata_type = BytesField().metadata_type
    from_binary = staticmethod(lambda binary: NameField())

    def encode(self, destination, field, malloc):
        BytesField().encode(destination, np.frombuffer(field.encode(), np.uint8), malloc)

    def get_decoder_class(self):
        return BytesDecoder


class PairField(_WithoutArguments):
    """Borrows FFCV's decoder of arrays."""

    metadata_type, dtype, shape = np.dtype("<u8"), np.dtype("<f8"), (2,)
    from_binary = staticmethod(lambda binary: PairField())

    def encode(self, destination, field, malloc):
        destination[0], memory = malloc(16)
        memory.view("<f8")[:] = field.real, field.imag

    def get_decoder_class(self):
        return NDArrayDecoder


class TopLeftDecoder(ResizedCropRGBImageDecoder):
    def __init__(self, side):
        super().__init__((side, side))
        self.scale, self.ratio = (side, side), None

    @property
    def get_crop_generator(self):
        return lambda height, width, scale, ratio: (0, 0, scale[0], scale[1])


class UpsideDownDecoder(SimpleRGBImageDecoder):
    """Reads FFCV's image records itself."""

    def generate_code(self):
        read, decode_jpeg, jpeg = self.memory_read, Compiler.compile(imdecode), IMAGE_MODES["jpg"]

        def decode(batch_indices, destination, metadata, storage_state):
            for n, index in enumerate(batch_indices):
                record = metadata[index]
                data, height, width = read(record["data_ptr"], storage_state), record["height"], record["width"]
                if record["mode"] == jpeg:
                    decode_jpeg(data, destination[n], height, width, height, width, 0, 0, 1, 1, False, False)
                else:
                    destination[n] = data.reshape(height, width, 3)
                destination[n] = destination[n, ::-1].copy()
            return destination[: len(batch_indices)]

        return decode


class NegativeDecoder(SimpleRGBImageDecoder):
    """Wraps the code of FFCV's decoder."""

    def generate_code(self):
        plain = Compiler.compile(super().generate_code())

        def decode(batch_indices, destination, metadata, storage_state):
            images = plain(batch_indices, destination, metadata, storage_state)
            images[:] = 255 - images
            return images

        return decode


class AddIndex(Operation):
    def declare_state_and_memory(self, previous_state):
        shape = previous_state.shape
        return replace(previous_state, dtype=np.dtype("<i4")), AllocationQuery(shape, np.dtype("<i4"))

    def generate_code(self):
        loop = Compiler.get_iterator()

        def add_index(images, dst, indices):
            for n in loop(images.shape[0]):
                dst[n] = images[n] + np.int32(indices[n])
            return dst

        add_index.is_parallel = add_index.with_indices = True
        return add_index


class RandomBlackout(Operation):
    def declare_state_and_memory(self, previous_state):
        return previous_state, None

    def generate_code(self):
        def black_out(images, *_):
            images[np.random.rand(len(images)) < 0.3] = 0
            return images

        return black_out


class AlwaysVerticalFlip(RandomHorizontalFlip):
    def generate_code(self):
        def flip(images, dst):
            dst[:] = images[:, ::-1]
            return dst

        return flip


class HalveTensor(Operation):
    def declare_state_and_memory(self, previous_state):
        query = AllocationQuery(previous_state.shape, torch.float32, previous_state.device)
        return replace(previous_state, dtype=torch.float32), query

    def generate_code(self):
        return lambda batch, dst: torch.div(batch, 2, out=dst[: len(batch)])
