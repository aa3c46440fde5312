"""Other libraries' transforms on clips, padded batches, patches and targets are right, refused or warned of."""

import numpy as np
import pytest
import torch
from support import write
from torchvision.transforms import v2

from stoker import Loader, PipelineError
from stoker import transforms as T
from stoker.fields import ImageField, MaskField, NDArrayField, VideoField
from stoker.fields import decoders as D

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*same random choices")

RNG = np.random.default_rng(0)
CLIPS = RNG.integers(0, 256, (2, 4, 16, 24, 3), np.uint8)
IMAGES = [RNG.integers(0, 256, (16 + 8 * number, 40 - 8 * number, 3), np.uint8) for number in range(3)]


class Mirror(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.flip = v2.RandomHorizontalFlip(1)

    def forward(self, images):
        return self.flip(images)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write(tmp_path_factory.mktemp("clips") / "v.stoker", {"video": VideoField("tiled")}, [(c,) for c in CLIPS])


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    samples = [(image, image[..., 0]) for image in IMAGES]
    return write(tmp_path_factory.mktemp("scenes") / "s.stoker", {"image": ImageField(), "mask": MaskField()}, samples)


def clips(path, *steps):
    return next(iter(Loader(path, pipelines={"video": [D.ClipDecoder(None, 4, start=0), *steps]})))[0]


def images(path, *steps):
    return next(iter(Loader(path, pipelines={"image": list(steps), "mask": None})))[0]


@pytest.mark.parametrize(
    "step", [T.PythonTransform(torch.nn.Sequential(v2.RandomHorizontalFlip(1))), T.PythonTransform(Mirror()), Mirror()]
)
def test_torchvision_inside_a_module_never_mirrors_the_channels_of_a_clip(videos, step):
    with pytest.raises(PipelineError, match=r"Put ToTorchImage\(time_first=True\) before"):
        clips(videos, T.ToTensor(), step)
    mirrored = clips(videos, T.ToTensor(), T.ToTorchImage(time_first=True), step)
    np.testing.assert_array_equal(mirrored.movedim(2, -1), CLIPS[:, :, :, ::-1])


def test_a_layer_for_volumes_never_pools_the_channels_of_a_clip(videos):
    before, pool = [T.Convert(np.float32), T.ToTensor()], torch.nn.AvgPool3d((1, 2, 2))
    with pytest.raises(PipelineError, match=r"AvgPool3d takes .* Put ToTorchImage\(\) before"):
        clips(videos, *before, pool)
    assert clips(videos, *before, T.ToTorchImage(), pool).shape == (2, 3, 4, 8, 12)


def test_albumentations_gets_frames_and_no_whole_clip(videos, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    flip = T.PythonTransform(pytest.importorskip("albumentations").VerticalFlip(p=1))
    with pytest.raises(PipelineError, match=r"one frame at a time.*Put it before ToTensor"):
        clips(videos, T.ToTensor(), flip)
    np.testing.assert_array_equal(clips(videos, flip, T.ToTensor()), CLIPS[:, :, ::-1])


def test_a_function_never_takes_padding_for_a_part_of_the_image(scenes):
    flip = T.PythonTransform(v2.RandomHorizontalFlip(1))
    with pytest.raises(PipelineError, match=r"take the padding for a part.*Put it before ToTensor"):
        images(scenes, D.PaddedRGBImageDecoder(), T.ToTensor(), T.ToTorchImage(), flip)
    batch = images(scenes, D.PaddedRGBImageDecoder(), flip, T.ToTensor())
    np.testing.assert_array_equal(batch[2, :, :24], IMAGES[2][:, ::-1])


def test_torchvision_is_refused_on_flattened_patches(scenes):
    flip, decoder = v2.RandomHorizontalFlip(1), D.PatchRGBImageDecoder(8, 16)
    for late in [flip], [T.ToTensor(), T.PythonTransform(flip)]:
        with pytest.raises(PipelineError, match=r"flattened patches.*right after the decoder"):
            images(scenes, decoder, *late)
    advised = images(scenes, decoder, T.PythonTransform(flip), v2.ToDtype(torch.float32))
    np.testing.assert_array_equal(advised, images(scenes, decoder, T.RandomHorizontalFlip(1)))


@pytest.mark.parametrize("follow", [True, False])
def test_a_mask_that_draws_its_own_flip_is_warned_of(scenes, follow):
    image = [D.CenterCropRGBImageDecoder((16, 16), 1), T.RandomHorizontalFlip()]
    flip = T.PythonTransform(v2.RandomHorizontalFlip())
    path = write(scenes.with_name(f"{follow}.stoker"), *square_scenes(MaskField()))
    with pytest.warns(UserWarning, match="'mask': its RandomHorizontalFlip draws for this output alone"):
        Loader(path, pipelines={"image": image, "mask": [D.MaskDecoder(follow), flip]})


def test_an_array_beside_an_image_that_torchvision_flips_is_warned_of(tmp_path):
    path = write(tmp_path / "depth.stoker", *square_scenes(NDArrayField(np.uint8, (16, 16))))
    with pytest.warns(UserWarning, match=r"not cropped or flipped with it.*in place of RandomHorizontalFlip"):
        Loader(path, pipelines={"image": [T.PythonTransform(v2.RandomHorizontalFlip())]})
    advised = {"image": [T.RandomHorizontalFlip(1)], "mask": [D.FollowingImageDecoder("image")]}
    image, mask = next(iter(Loader(path, pipelines=advised)))
    np.testing.assert_array_equal(image[..., 0], mask)


def square_scenes(target):
    return {"image": ImageField(), "mask": target}, [(image[:16, :16], image[:16, :16, 0]) for image in IMAGES]
