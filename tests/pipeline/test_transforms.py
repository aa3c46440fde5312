"""The basic transforms, alone and fused into the decoder."""

import numpy as np
import pytest
import torch
from support import MEAN, STD, load, picture, write_images
from support.operations import Custom

from stoker import Loader, PipelineError, StokerError
from stoker.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder, SimpleRGBImageDecoder
from stoker.transforms import Convert, NormalizeImage, RandomHorizontalFlip, Squeeze, ToDevice, ToTensor, ToTorchImage

PIXELS = np.stack([picture(19, 37, seed) for seed in range(6)])
NORMALISED = torch.from_numpy((PIXELS - MEAN) / STD)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("small") / "small.stoker", PIXELS)


def first(path, *operations, **options):
    return next(iter(Loader(path, seed=0, pipelines={"image": list(operations)}, **options)))[0]


def barrier():
    """An operation that does nothing, and that nothing is fused or moved across."""
    return Custom(lambda batch, dst: batch, compiled=False)


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("RGB", 3), ("RGBA", 4)])
@pytest.mark.parametrize("width", [1, 15, 16, 37])
def test_flip_mirrors_rows(tmp_path, mode, channels, width):
    pixels = picture(5, width, channels=channels)
    path = write_images(tmp_path / "one.stoker", [pixels], mode=mode)
    np.testing.assert_array_equal(first(path, RandomHorizontalFlip(1.0))[0], pixels[:, ::-1])
    np.testing.assert_array_equal(first(path, RandomHorizontalFlip(0.0))[0], pixels)


def test_flip_draws_for_each_sample(small):
    images = load(small, [RandomHorizontalFlip(0.25)], indices=[0] * 2000, batch_size=500)
    assert abs((images != PIXELS[0]).any(axis=(1, 2, 3)).mean() - 0.25) < 0.03


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("place", ["array", "tensor", "channels first", "after Python"])
def test_normalize_works_wherever_it_stands(small, dtype, place):
    normalize = NormalizeImage(MEAN, STD, dtype)
    operations = {
        "array": [normalize, ToTensor(), ToTorchImage()],
        "tensor": [ToTensor(), barrier(), normalize, ToTorchImage()],
        "channels first": [ToTensor(), ToTorchImage(), normalize],
        "after Python": [ToTensor(), ToTorchImage(), barrier(), normalize],
    }[place]
    torch.testing.assert_close(first(small, *operations), NORMALISED.permute(0, 3, 1, 2).to(dtype))


def test_normalize_to_float16_gives_float16_and_real_int16_stays_int16(small):
    assert first(small, NormalizeImage(MEAN, STD, np.float16)).dtype == np.float16
    images = first(small, Convert(np.int16), ToTensor(), ToTorchImage())
    assert images.dtype == torch.int16 and torch.equal(images, torch.from_numpy(PIXELS).permute(0, 3, 1, 2).short())


def test_statistics_from_0_to_1_are_refused_until_scale_says_so(small):
    with pytest.raises(PipelineError, match=r"NormalizeImage.*scale=255"):
        first(small, NormalizeImage(MEAN / 255, STD / 255, np.float32))
    images = first(small, NormalizeImage(MEAN / 255, STD / 255, np.float32, scale=255), ToTensor())
    torch.testing.assert_close(images, NORMALISED.float())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NormalizeImage([1, 2], [30, 40]), "2 and 2 values, for images of 3 channels"),
        (lambda: NormalizeImage(MEAN, 0), "std must be above 0"),
        (lambda: NormalizeImage(MEAN, STD, np.int8), "float type"),
        (lambda: RandomHorizontalFlip(2), "flip_prob must be from 0 to 1"),
        (lambda: Convert("number"), "not a dtype"),
        (lambda: Squeeze(0), "0 is the batch"),
        (lambda: ToDevice("graphics"), "not a device"),
        (lambda: RandomResizedCropRGBImageDecoder((0, 5)), "output_size"),
        (lambda: RandomResizedCropRGBImageDecoder(8, scale=(1, 0.5)), "scale"),
    ],
)
def test_wrong_parameters_are_named(small, make, message):
    with pytest.raises(StokerError, match=message):
        first(small, make())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int64])
def test_convert_keeps_values(small, dtype):
    expected = torch.from_numpy(PIXELS).to(dtype)
    torch.testing.assert_close(first(small, ToTensor(), Convert(dtype)), expected, rtol=0, atol=0)
    torch.testing.assert_close(first(small, ToTensor(), barrier(), Convert(dtype)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("before", [[], [barrier()], [Convert(np.float16)], [Convert(np.float32)], [Convert(float)]])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_to_torch_image_gives_the_memory_format(small, memory_format, before):
    images = first(small, *before, ToTensor(), ToTorchImage(channels_last=memory_format == torch.channels_last))
    assert images.is_contiguous(memory_format=memory_format)
    np.testing.assert_array_equal(images.permute(0, 2, 3, 1), PIXELS)


def test_squeeze_keeps_the_batch_axis(numbers):
    for operations in ([Squeeze()], [ToTensor(), Squeeze(1)], [Squeeze(-1)]):
        (batch,) = next(iter(Loader(numbers, 1, pipelines={"n": [IntDecoder(), *operations]})))
        assert tuple(batch.shape) == (1,)


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")])
def test_to_device_on_the_cpu(small, device):
    assert torch.equal(first(small, SimpleRGBImageDecoder(), ToDevice(device)), torch.from_numpy(PIXELS))


@pytest.mark.parametrize("device", ["cuda:0", 0, torch.device("cuda", 0)])
def test_a_gpu_can_be_named_in_three_ways(device):
    assert ToDevice(device).device == torch.device("cuda:0")


@pytest.mark.parametrize("size", [(32, 64), (21, 37)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels_last", [True, False])
def test_fusion_changes_nothing(mixed_images, size, dtype, channels_last):
    decoder = RandomResizedCropRGBImageDecoder(size)
    rest = [RandomHorizontalFlip(), NormalizeImage(MEAN, STD, dtype), ToTensor(), ToTorchImage(channels_last)]
    fused, unfused = first(mixed_images, decoder, *rest), first(mixed_images, decoder, barrier(), *rest)
    assert torch.equal(fused, unfused) and fused.stride() == unfused.stride()
