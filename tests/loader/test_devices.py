"""The hand-over to a device. The tests marked `cuda` skip without a GPU."""

import gc
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import MEAN, STD, encode, picture, write, write_images

from stoker import Dataset, Loader, PipelineError, PipelineSpec, UsageError
from stoker.fields import ImageField, IntField, NDArrayField, TorchTensorField
from stoker.fields.decoders import OffsetsDecoder, PackedDecoder, PaddedDecoder, RandomResizedCropRGBImageDecoder
from stoker.interop import CudaArrayView, convert_tensor
from stoker.pipeline import AllocationQuery, Operation
from stoker.transforms import ModuleWrapper, NormalizeImage, RandomHorizontalFlip, ToDevice, ToTensor, ToTorchImage

cuda = pytest.mark.cuda
IMAGES = np.random.default_rng(0).integers(0, 256, (250, 96, 128, 3), np.uint8)
#: GPU clock cycles: about ten milliseconds, far longer than making and copying a batch takes.
STALL = 20_000_000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    fields = {"image": ImageField("raw"), "label": IntField()}
    return write(tmp_path_factory.mktemp("devices") / "a.stoker", fields, zip(IMAGES, range(250), strict=True))


def loader_of(path, operations, device="cuda", **options):
    pipelines = {"image": operations, "label": [ToDevice(device)]}
    return Loader(path, **{"batch_size": 16, "order": "random", "seed": 0, "pipelines": pipelines, **options})


def assert_intact(batches, expected=IMAGES):
    images, labels = (torch.cat(parts).cpu().numpy() for parts in zip(*batches, strict=True))
    assert sorted(labels.ravel()) == list(range(len(expected)))
    assert np.array_equal(images, expected[labels.ravel()])


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")])
def test_the_cpu_is_a_device_like_any_other(path, device):
    assert_intact(loader_of(path, [ToDevice(device)], device))


@pytest.mark.parametrize("device", ["cuda", "cuda:0", 0, np.int64(0), torch.device("cuda", 0)])
def test_asking_for_cuda_where_there_is_none_fails_at_construction(path, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(PipelineError, match=r"field 'image', ToDevice: cuda.* was asked for, but .* Use 'cpu'"):
        loader_of(path, [ToDevice(device)])


@pytest.mark.parametrize("device", ["gpu", None, -1, 0.5, True])
def test_what_is_not_a_device_is_refused(device):
    with pytest.raises(UsageError, match="is not a device"):
        ToDevice(device)


@cuda
@pytest.mark.parametrize("device", ["cuda", "cuda:0", 0, torch.device("cuda", 0)])
def test_every_spelling_of_a_gpu_works(path, device):
    batches = list(loader_of(path, [ToTensor(), ToDevice(device)], device))
    assert {part.device for batch in batches for part in batch} == {torch.device("cuda", 0)}
    assert_intact(batches)


@cuda
def test_a_gpu_that_does_not_exist_is_refused(path):
    with pytest.raises(PipelineError, match="numbered 0 to"):
        loader_of(path, [ToDevice(torch.cuda.device_count())])


@cuda
@pytest.mark.parametrize("batches_ahead", [0, 1, 4])
@pytest.mark.parametrize("pause", [0, 0.005], ids=["fast", "slow"])
def test_every_batch_is_whole_on_delivery(path, batches_ahead, pause):
    loader = loader_of(path, [ToDevice("cuda")], batches_ahead=batches_ahead)
    for _ in range(3):
        copies = []
        for images, labels in loader:
            time.sleep(pause)
            copies.append((images.clone(), labels.clone()))
        assert_intact(copies)


def copies_made_late(loader):
    """The GPU reads each batch long after the loop has dropped it."""
    copies = []
    for images, labels in loader:
        torch.cuda._sleep(STALL)
        copies.append((images.clone(), labels.clone()))
    torch.cuda.synchronize()
    return copies


@cuda
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_dropped_batch_is_not_reused_while_the_consumers_stream_needs_it(path, own_stream):
    loader = loader_of(path, [ToDevice("cuda")])
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for _ in range(2):
            assert_intact(copies_made_late(loader))


class OnDevice(Operation):
    """Calls `function(batch, dst)` as Python."""

    def __init__(self, function, wants_dst=False):
        self.function, self.wants_dst = function, wants_dst

    def declare_state_and_memory(self, previous_state):
        query = AllocationQuery(previous_state.shape, previous_state.dtype, previous_state.device)
        return replace(previous_state, jit_mode=False), query if self.wants_dst else None

    def generate_code(self):
        return self.function


def stall(batch, dst):
    torch.cuda._sleep(STALL)
    return batch


@cuda
def test_slow_work_on_the_side_stream_has_ended_on_delivery(path):
    """The stall also delays the copies of later batches, whose pinned memory must stay theirs."""
    invert = OnDevice(lambda batch, dst: dst.add_(255 - batch), wants_dst=True)
    loader = loader_of(path, [ToDevice("cuda"), OnDevice(stall), invert])
    assert_intact([(images.clone(), labels.clone()) for images, labels in loader], 255 - IMAGES)


@cuda
def test_the_copy_reads_pinned_uint8_on_a_side_stream(path):
    seen = set()

    def note(batch, dst):
        seen.add((batch.device.type, batch.dtype, batch.is_pinned(), torch.cuda.current_stream()))
        return batch

    operations = [ToTensor(), OnDevice(note), ToDevice("cuda"), OnDevice(note), NormalizeImage(MEAN, STD)]
    list(loader_of(path, operations))
    assert {entry[:3] for entry in seen} == {("cpu", torch.uint8, True), ("cuda", torch.uint8, False)}
    assert len({entry[3] for entry in seen} - {torch.cuda.default_stream()}) == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@cuda
def test_batches_arrive_whole_while_the_consumers_stream_is_busy(path):
    loader, other_stream = loader_of(path, [ToDevice("cuda"), NormalizeImage(0, 1)]), torch.cuda.Stream()
    # The first epoch loads the kernels, which may wait for the whole device.
    for cycles in (1, 200 * STALL):
        batches = iter(loader)
        torch.cuda._sleep(cycles)
        with torch.cuda.stream(other_stream):
            assert_intact(batches)
    assert not torch.cuda.default_stream().query()
    torch.cuda.synchronize()


@cuda
@pytest.mark.parametrize("dtype", [np.float32, np.float16, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    "order",
    ["device layout normalize", "layout device normalize", "device normalize layout", "normalize layout device"],
)
def test_normalised_images_have_the_type_the_layout_and_the_values(path, dtype, channels_last, order):
    steps = {
        "device": ToDevice("cuda"),
        "layout": ToTorchImage(channels_last),
        "normalize": NormalizeImage(MEAN, STD, dtype),
    }
    wanted = convert_tensor([0], dtype=dtype).dtype
    for images, labels in loader_of(path, [ToTensor(), *map(steps.get, order.split())], indices=range(40)):
        expected = torch.from_numpy((IMAGES[labels.cpu()[:, 0]] - MEAN) / STD).permute(0, 3, 1, 2)
        assert images.is_cuda and images.dtype == wanted
        assert images.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        torch.testing.assert_close(images.cpu().double(), expected, rtol=torch.finfo(wanted).eps, atol=1e-6)


@cuda
def test_a_module_runs_on_the_device(path):
    module = torch.nn.Linear(3, 3, bias=False).cuda().requires_grad_(False)
    module.weight.copy_(2 * torch.eye(3))
    loader = loader_of(path, [ToDevice("cuda"), NormalizeImage(0, 1), ModuleWrapper(module)])
    assert_intact(copies_made_late(loader), IMAGES * np.float32(2))


@cuda
def test_an_operation_sees_what_the_caller_wrote_just_before_the_epoch(path):
    mask = torch.zeros((), dtype=torch.uint8, device="cuda")
    loader = loader_of(path, [ToDevice("cuda"), OnDevice(lambda batch, dst: batch ^ mask)])
    for bits in (1, 2, 3):
        torch.cuda._sleep(20 * STALL)
        mask.fill_(bits)
        assert_intact(loader, IMAGES ^ bits)


@cuda
def test_a_training_pipeline_gives_the_same_pixels_on_the_gpu_as_on_the_cpu(tmp_path):
    photos = [encode(picture(120 + i, 160, i), "PNG" if i % 8 == 0 else "JPEG") for i in range(40)]
    path = write_images(tmp_path / "a.stoker", photos)

    def epoch(device):
        operations = [RandomResizedCropRGBImageDecoder((64, 64)), RandomHorizontalFlip(), ToTensor(), ToDevice(device)]
        return [images.cpu() for images, _ in loader_of(path, [*operations, ToTorchImage()], device)]

    assert torch.equal(torch.cat(epoch("cuda")), torch.cat(epoch("cpu")))


@cuda
def test_two_loaders_share_a_gpu(path):
    pairs = list(zip(*(loader_of(path, [ToDevice("cuda")], seed=seed) for seed in (0, 1)), strict=True))
    for batches in zip(*pairs, strict=True):
        assert_intact(batches)


@cuda
def test_abandoned_epochs_leave_no_device_memory(path):
    gc.collect()
    before = torch.cuda.memory_allocated()
    loader = loader_of(path, [ToDevice("cuda"), NormalizeImage(MEAN, STD)])
    for _ in range(50):
        next(iter(loader))
    assert sum(len(labels) for _, labels in loader) == len(IMAGES)
    del loader
    gc.collect()
    assert torch.cuda.memory_allocated() - before < IMAGES[:16].nbytes


@cuda
def test_an_error_on_the_device_reaches_the_loop_and_the_next_epoch_works(path):
    shapes = iter([(7,)])
    loader = loader_of(path, [ToDevice("cuda"), OnDevice(lambda batch, dst: batch.view(next(shapes, batch.shape)))])
    with pytest.raises(PipelineError, match="OnDevice"):
        list(loader)
    assert_intact(loader)


@cuda
def test_padded_packed_and_empty_batches_reach_the_device(tmp_path):
    sequences = [torch.arange(length).bfloat16() for length in (3, 1, 0, 0, 200, 2)]
    path = write(tmp_path / "a.stoker", {"x": TorchTensorField(torch.bfloat16, (None,))}, sequences)
    decoders = {"x": PaddedDecoder(-1), "packed": PackedDecoder(), "offsets": OffsetsDecoder()}
    pipelines = {name: PipelineSpec("x", decoder, [ToDevice(0)]) for name, decoder in decoders.items()}
    for number, (padded, packed, offsets) in enumerate(Loader(path, 2, pipelines=pipelines)):
        pair = [sequence.cuda() for sequence in sequences[2 * number : 2 * number + 2]]
        assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(pair, batch_first=True, padding_value=-1))
        assert torch.equal(packed, torch.cat(pair))
        assert offsets.tolist() == [0, len(pair[0]), len(packed)]


@cuda
def test_a_cuda_graph_can_be_captured_during_an_epoch(path):
    batches, graph = iter(loader_of(path, [ToDevice("cuda")])), torch.cuda.CUDAGraph()
    static, labels = next(batches)
    kept = [(255 - static, labels)]
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        inverted = 255 - static
    for images, labels in batches:
        static[: len(images)] = images
        graph.replay()
        kept.append((inverted[: len(images)].clone(), labels))
    assert_intact(kept, 255 - IMAGES)


@cuda
def test_values_on_the_device_are_written_and_read_into(tmp_path):
    values = torch.arange(6.0, device="cuda").reshape(2, 3)
    dataset = Dataset(write(tmp_path / "a.stoker", {"x": NDArrayField(np.float32, (3,))}, list(values)))
    assert torch.equal(dataset.read_into("x", 1, torch.empty(3, device="cuda")), values[1])


@cuda
def test_device_memory_is_viewed_without_a_copy():
    owner = convert_tensor(np.arange(6).reshape(2, 3), device=0, dtype="float16")
    viewed = convert_tensor(CudaArrayView(owner.data_ptr(), owner.shape, owner.dtype, owner))
    assert viewed.data_ptr() == convert_tensor(owner.__dlpack__(), device="cuda").data_ptr() == owner.data_ptr()
    del owner
    torch.full((2, 3), -1, dtype=torch.float16, device="cuda")  # This would take the memory if it were free.
    assert convert_tensor(viewed, "np").tolist() == [[0, 1, 2], [3, 4, 5]]
