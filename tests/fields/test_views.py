"""The resizing decoders against torchvision, and several views of one field."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import MEAN, STD, encode, load, picture, write_images
from torchvision.transforms import v2

from stoker import Dataset, Loader, PipelineSpec, StokerError
from stoker.fields.decoders import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizeCenterCropRGBImageDecoder,
    ResizeRGBImageDecoder,
)
from stoker.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage


def assert_close(path, got, transform, over_images=np.max):
    expected = np.array([transform(Image.fromarray(pixels)) for pixels, _ in Dataset(path)], int)
    assert over_images(np.abs(got - expected).mean(axis=(1, 2, 3))) < 1


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", v2.InterpolationMode.BICUBIC])
@pytest.mark.parametrize("size", [(31, 57), (260, 47)])
def test_decoders_resize_as_torchvision_does(mixed_images, size, interpolation):
    resize = v2.Resize(size, v2.InterpolationMode(interpolation))

    def centre(image):
        side = min(image.size)
        return resize(v2.functional.crop(image, (image.height - side) // 2, (image.width - side) // 2, side, side))

    for decoder, twin in [
        (ResizeRGBImageDecoder(size, interpolation=interpolation), resize),
        (CenterCropRGBImageDecoder(size, 1.0, interpolation=interpolation), centre),
        (RandomResizedCropRGBImageDecoder(size, (9, 9), (0.1, 10), interpolation=interpolation), resize),
        (
            ResizeCenterCropRGBImageDecoder(size, 70, interpolation=interpolation),
            v2.Compose([v2.Resize(70, resize.interpolation), v2.CenterCrop(size)]),
        ),
    ]:
        # Where an output lies exactly between two pixels, Pillow's nearest follows its own rounding errors.
        assert_close(
            mixed_images, load(mixed_images, [decoder]), twin, np.mean if interpolation == "nearest" else np.max
        )


def test_the_validation_decoder_takes_turned_photos(tmp_path):
    exifs = [Image.Exif() for _ in range(8)]
    for orientation, exif in enumerate(exifs, 1):
        exif[0x0112] = orientation
    path = write_images(tmp_path / "a.stoker", [encode(picture(101, 190), quality=95, exif=exif) for exif in exifs])
    got = load(path, [ResizeCenterCropRGBImageDecoder(33, 40), RandomHorizontalFlip(1)])
    assert_close(path, got, v2.Compose([v2.Resize(40), v2.CenterCrop(33), v2.RandomHorizontalFlip(1)]))


def letterboxed(image, height, width, fill):
    factor = min(height / image.height, width / image.width)
    size = max(round(image.width * factor), 1), max(round(image.height * factor), 1)
    canvas = Image.new("RGB", (width, height), fill)
    canvas.paste(image.resize(size, Image.Resampling.BILINEAR), ((width - size[0]) // 2, (height - size[1]) // 2))
    return canvas


def test_a_letterbox_keeps_proportions(mixed_images, tmp_path):
    slivers = write_images(tmp_path / "a.stoker", [picture(1, 900), picture(700, 2), picture(3, 3)])
    for path in (mixed_images, slivers):
        got = load(path, [ResizeRGBImageDecoder((48, 61), letterbox=True, fill=(114, 0, 255))])
        assert_close(path, got, lambda image: letterboxed(image, 48, 61, (114, 0, 255)))


@pytest.mark.parametrize(("dtype", "channels_last"), [(np.float32, True), (np.float16, False)])
def test_a_letterboxs_borders_are_flipped_and_normalised_too(mixed_images, dtype, channels_last):
    decoder = ResizeRGBImageDecoder((48, 64), letterbox=True, fill=(114, 0, 255))
    finish = [RandomHorizontalFlip(1), NormalizeImage(MEAN, STD, dtype), ToTorchImage(channels_last)]
    expected = (load(mixed_images, [decoder])[:, :, ::-1] - MEAN) / STD
    assert np.allclose(load(mixed_images, [decoder, *finish]).transpose(0, 2, 3, 1), expected, atol=0.02)


def test_swapped_sizes_are_refused():
    with pytest.raises(StokerError, match=r"resize_size=224 is less than output_size=\(256, 256\)"):
        ResizeCenterCropRGBImageDecoder(256, 224)


def test_views_draw_apart_and_are_the_same_alone_or_together(mixed_images):
    crop = RandomResizedCropRGBImageDecoder((40, 40), (0.4, 1))
    views = {
        "a": PipelineSpec("image", crop, [RandomHorizontalFlip()]),
        "b": PipelineSpec("image", crop, [RandomHorizontalFlip()]),
        "c": PipelineSpec("image", RandomResizedCropRGBImageDecoder((9, 300), (0.05, 0.4), interpolation="bicubic")),
        "d": PipelineSpec("image", ResizeRGBImageDecoder(33, letterbox=True)),
    }

    def loader(names, **options):
        pipelines = {"image": None, **{name: views[name] for name in names}}
        indices = [0, 0, 3, 0, *range(24)]
        return Loader(mixed_images, seed=0, indices=indices, pipelines=pipelines, as_dict=True, **options)

    assert loader("abcd").explain().count("on shared planes") == 4
    assert "shared" not in loader("ac").explain()
    (together,) = loader("abcd", num_workers=1)
    assert (together["a"] != together["b"]).any(axis=(1, 2, 3)).mean() > 0.9  # Tall images may fall back to the centre.
    for name in views:
        alone = np.concatenate([batch[name] for batch in loader(name, batch_size=5, num_workers=3)])
        assert np.array_equal(together[name], alone)


@pytest.mark.integration
def test_a_model_predicts_the_same_from_the_validation_pipeline(photo_paths, tmp_path):
    timm = pytest.importorskip("timm")
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except (OSError, RuntimeError) as error:
        pytest.skip(f"the model's weights are out of reach: {error}")
    # Torchvision's pipelines ignore EXIF.
    path = write_images(tmp_path / "photos.stoker", photo_paths, apply_orientation=False)
    decoder = ResizeCenterCropRGBImageDecoder(224, 256, interpolation="bicubic")
    pipeline = [decoder, NormalizeImage(MEAN, STD), ToTensor(), ToTorchImage()]
    steps = [v2.Resize(256, "bicubic"), v2.CenterCrop(224), v2.PILToTensor(), v2.ToDtype(torch.float32)]
    twin, agreed = v2.Compose([*steps, v2.Normalize(MEAN.tolist(), STD.tolist())]), 0
    with torch.inference_mode():
        for images, indices in Loader(path, 25, pipelines={"image": pipeline}):
            expected = torch.stack([twin(Image.open(photo_paths[index]).convert("RGB")) for index in indices])
            agreed += int((model(images).argmax(1) == model(expected).argmax(1)).sum())
    print(f"the same class for {agreed} of {len(photo_paths)} photos")
    assert agreed >= 0.98 * len(photo_paths)
