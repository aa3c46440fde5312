"""What operations and fields declare about themselves, and what holds for users' subclasses of the built-in ones."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import load, write, write_images
from support.operations import Custom

from stoker import Dataset, Loader, PipelineError, PipelineSpec, fields, transforms
from stoker.fields import BytesField, IntField, NDArrayField, decoders
from stoker.pipeline import AllocationQuery, Compiler, Operation
from stoker.pipeline.builtin import BuiltinOperation
from stoker.transforms import ImageMixup, LabelMixup, NormalizeImage, RandomApply, RandomHorizontalFlip, Squeeze

IMAGES = np.random.default_rng(0).integers(0, 256, (16, 9, 11, 3), np.uint8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("protocol") / "images.stoker", IMAGES)


def test_every_public_operation_declares_its_stream_name():
    public = [getattr(module, name) for module in (transforms, decoders) for name in module.__all__]
    kinds = [kind for kind in public if isinstance(kind, type) and issubclass(kind, BuiltinOperation)]
    assert len(kinds) > 60
    assert [kind.__name__ for kind in kinds if kind._builtin_class is not kind] == []


def test_a_subclass_draws_from_its_own_name_unless_it_gives_another(path):
    class Mirror(RandomHorizontalFlip):
        pass

    class Renamed(RandomHorizontalFlip, stream_name="Mirror"):
        pass

    class Child(Renamed):
        pass

    class Same(RandomHorizontalFlip):
        stream_name = "RandomHorizontalFlip"

    stock, mirror, renamed, child, same = (
        load(path, [kind()]).tobytes() for kind in (RandomHorizontalFlip, Mirror, Renamed, Child, Same)
    )
    assert mirror == renamed and stock == same and len({stock, mirror, child}) == 3


def test_a_subclass_that_passes_on_the_built_in_code_keeps_its_attributes(path):
    class Flip(RandomHorizontalFlip):
        def generate_code(self):
            return super().generate_code()

    class Normalize(NormalizeImage):  # For float64, its function is Python that numba could not compile.
        def generate_code(self):
            return super().generate_code()

    np.testing.assert_array_equal(load(path, [Flip(1), Normalize(0, 2, np.float64)]), IMAGES[:, :, ::-1] / 2)


def test_a_subclass_with_its_own_code_gets_whole_typed_batches_and_zeroed_memory(path):
    class Count(RandomHorizontalFlip):
        def declare_state_and_memory(self, previous_state):
            state, memory = super().declare_state_and_memory(previous_state)
            return replace(state, jit_mode=False), memory

        def generate_code(self):
            return lambda images, dst: dst + np.uint8(len(images) * images.ndim)

    assert np.unique(load(path, [Count()], batch_size=4)).tolist() == [16]


def test_a_subclass_of_a_field_is_stored_as_built_in_unless_it_reads_differently(tmp_path):
    class Doubling(IntField):
        def encode(self, destination, value, malloc):
            super().encode(destination, 2 * value, malloc)

    class Named(NDArrayField):
        def __init__(self):
            super().__init__(np.int16, (2,))

        def decode(self, record, read):
            return dict(zip("xy", super().decode(record, read).tolist(), strict=True))

    file = write(tmp_path / "a.stoker", {"n": Doubling(), "point": Named()}, [(4, [1, 2])])
    assert Dataset(file, custom_fields={"point": Named})[0] == (8, {"x": 1, "y": 2})
    with pytest.raises(ValueError, match="custom type"):
        Dataset(file)[0]


class Backwards(Operation):
    is_decoder = True

    def __init__(self, packed=False, compiled=False):
        self.packed, self.compiled = packed, compiled

    def declare_state_and_memory(self, previous_state):
        shape = () if self.packed else (-1,)
        state = replace(previous_state, shape=shape, dtype=np.uint8, is_packed=self.packed, jit_mode=self.compiled)
        return state, AllocationQuery(shape, np.uint8)

    def measure_batch(self, batch_indices, metadata, storage_state):
        sizes = metadata["size"][batch_indices]
        return sizes.sum() if self.packed else sizes.max()

    def generate_code(self):
        read = self.memory_read

        def pad(indices, dst, metadata, storage_state):
            for i in range(len(indices)):
                data = read(metadata[indices[i]]["ptr"], storage_state)
                for n in range(len(data)):
                    dst[i, n] = data[len(data) - 1 - n]
            return dst

        def pack(indices, dst, metadata, storage_state):
            dst[:] = np.concatenate([read(metadata[index]["ptr"], storage_state)[::-1] for index in indices])
            return dst

        return pack if self.packed else pad


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    rows = [([9, 8, 7],), ([6, 5, 4],), ([1, 2],), ([],), ([3],)]
    return write(tmp_path_factory.mktemp("protocol") / "bytes.stoker", {"data": BytesField()}, rows)


@pytest.mark.parametrize(
    ("decoder", "expected"),
    [
        (Backwards(compiled=True), [[[7, 8, 9], [4, 5, 6]], [[2, 1], [0, 0]], [[3]]]),
        (Backwards(packed=True), [[7, 8, 9, 4, 5, 6], [2, 1], [3]]),
    ],
)
def test_a_users_decoder_sizes_each_batch(sequences, decoder, expected):
    loader = Loader(sequences, 2, pipelines={"data": [decoder]}, drop_last=False)
    for _ in range(2):  # The second epoch reuses buffers, which must be zeroed again.
        assert [batch.tolist() for (batch,) in loader] == expected


@pytest.mark.parametrize("packed", [False, True])
def test_dataset_runs_a_users_variable_length_decoder(tmp_path, packed):
    class Decoder(Backwards):
        def __init__(self):
            super().__init__(packed)

    class Reversed(BytesField):
        decode = fields.Field.decode

        def get_decoder_class(self):
            return Decoder

    file = write(tmp_path / "a.stoker", {"data": Reversed()}, [([1, 2, 3],), ([4],)])
    assert [value.tolist() for (value,) in Dataset(file, custom_fields={"data": Reversed})] == [[3, 2, 1], [4]]


def test_a_free_axis_needs_a_valid_measure(sequences):
    class Unmeasured(Backwards):
        measure_batch = Operation.measure_batch

    class Negative(Backwards):
        def measure_batch(self, *arguments):
            return -1

    with pytest.raises(PipelineError, match=r"Unmeasured: .*Define measure_batch"):
        Loader(sequences, pipelines={"data": [Unmeasured()]})
    with pytest.raises(PipelineError, match=r"Negative.*measure_batch must be at least 0"):
        load(sequences, [Negative()], "data")


@pytest.mark.parametrize("per_sample", [True, False])
def test_an_operation_can_do_without_the_seeding_of_the_global_generators(numbers, per_sample):
    @Compiler.compile
    def draw(batch, dst):
        for i in range(len(batch)):
            dst[i, 0] = np.random.randint(0, 1 << 30)
        return dst

    def repeats(uses_global_random):
        operation = Custom(draw, per_sample)
        operation.uses_global_random = uses_global_random
        first, second = (load(numbers, [decoders.IntDecoder(), operation], "n") for _ in range(2))
        return np.array_equal(first, second)

    assert repeats(True) and not repeats(False)


def test_cached_code_is_loaded_by_the_next_process(numbers, tmp_path):
    script = """
import sys
from numba.core.event import install_recorder
from stoker import Loader
from stoker.pipeline import Operation
from stoker.transforms import compiled_transform

@compiled_transform
def double(number):
    number[0] *= 2

double.cache_code = True

class Add(Operation):
    cache_code = True

    def declare_state_and_memory(self, previous_state):
        return previous_state, None

    def generate_code(self):
        def add(batch, dst):
            batch[0, 0] += 7
            return batch
        return add

with install_recorder("numba:compile") as compiled:
    loader = Loader(sys.argv[1], 1, pipelines={"n": [Add(), double]})
names = {event.data["dispatcher"].__name__ for _, event in compiled.buffer}
print(next(iter(loader))[0].item(), bool(names & {"add", "double"}))
"""
    (tmp_path / "add.py").write_text(script)
    outputs = [subprocess.check_output([sys.executable, tmp_path / "add.py", numbers], text=True) for _ in range(2)]
    assert outputs[0].split()[0] == "14" and outputs[1].split() == ["14", "False"]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_image_mixup_rounds_each_step_as_float32_does(path, dtype):
    pipelines = {"image": [transforms.Convert(dtype), ImageMixup(0.7, False)], "label": [LabelMixup(0.7, False)]}
    images, rows = next(iter(Loader(path, 16, pipelines=pipelines, seed=3)))
    own, other = IMAGES.astype(np.float32), np.roll(IMAGES, 1, 0).astype(np.float32)
    np.testing.assert_array_equal(images, (other + rows[:, 2].reshape(-1, 1, 1, 1) * (own - other)).astype(dtype))


def test_reprs_show_the_current_settings():
    decoder = decoders.CenterCropRGBImageDecoder(8, 0.5)
    decoder.output_size = 16
    spec = PipelineSpec("image", decoder, [RandomApply([transforms.RandomInvert()], 0.25), Squeeze(1)])
    assert repr(spec) == (
        "PipelineSpec(source='image', "
        "decoder=CenterCropRGBImageDecoder(output_size=16, ratio=0.5, interpolation='bilinear'), "
        "transforms=[RandomApply(transforms=[RandomInvert(p=0.5)], p=0.25), Squeeze(1)])"
    )
    assert repr(NDArrayField(np.float32, (None, 2))) == "NDArrayField(dtype=float32, shape=(None, 2), layout=None)"
    assert repr(fields.BoxField("xywh")) == "BoxField(format='xywh', normalized=False, attributes={})"
    assert repr(IntField()) == "IntField()" and repr(Backwards(True)) == "Backwards(packed=True, compiled=False)"
    assert "mask=<uint8 array of shape (9, 11, 3)>" in repr(transforms.Poison(IMAGES[0], 1, [3]))
