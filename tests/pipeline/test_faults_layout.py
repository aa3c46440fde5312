"""No step guesses which axis is which, and nothing that belongs to an image stays behind without a word."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision.transforms as v1
from support import load, write, write_images
from torchvision.transforms import v2

from stoker import Dataset, Loader, PipelineError, PipelineSpec, UsageError
from stoker import transforms as T
from stoker.fields import BoxField, ImageField, MaskField, NDArrayField
from stoker.fields import decoders as D
from stoker.pipeline import Operation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (8, 12, 16, 3), np.uint8)
BANDS = RNG.integers(0, 4000, (8, 13, 64, 64), np.uint16)


def write_arrays(path, arrays, **options):
    return write(path, {"image": NDArrayField(arrays.dtype, arrays.shape[1:], **options)}, [(a,) for a in arrays])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("layout") / "images.stoker", IMAGES)


@pytest.fixture(scope="module")
def bands(tmp_path_factory):
    return write_arrays(tmp_path_factory.mktemp("layout") / "bands.stoker", BANDS)


@pytest.mark.parametrize("before", [[], [T.ToTensor()]])
@pytest.mark.parametrize("flip", [v2.RandomHorizontalFlip(1), v1.RandomHorizontalFlip(1)])
def test_a_bare_flip_mirrors_and_warns_that_the_batch_shares_its_draw(path, before, flip):
    with pytest.warns(UserWarning, match="same random choices.*PythonTransform"):
        np.testing.assert_array_equal(load(path, [*before, flip]), IMAGES[:, :, ::-1])


def test_the_advice_for_a_shared_draw_gives_each_sample_its_own(path):
    with pytest.warns(UserWarning, match="same random choices"):
        Loader(path, pipelines={"image": [T.ToTorchImage(), v2.RandomHorizontalFlip()]})
    for flip in T.PythonTransform(v2.RandomHorizontalFlip()), T.RandomHorizontalFlip():
        assert 0 < (load(path, [flip]) == IMAGES).all(axis=(1, 2, 3)).sum() < len(IMAGES)


@pytest.mark.parametrize(
    "make",
    [
        lambda: v2.CenterCrop((4, 6)),
        lambda: v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.1, 0.2, 0.3), (1, 2, 3))]),
        lambda: torch.nn.Sequential(v1.Pad(2), v1.Grayscale()),
        lambda: T.ModuleWrapper(v1.Compose([v1.Resize((6, 5))])),
        lambda: T.ModuleWrapper(v2.functional.vertical_flip),
    ],
)
def test_torchvision_gives_the_same_images_before_and_after_to_torch_image(path, make):
    np.testing.assert_array_equal(load(path, [make(), T.ToTorchImage()]), load(path, [T.ToTorchImage(), make()]))


class Cropping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.crop = v2.CenterCrop(4)

    def forward(self, images):
        return self.crop(images)


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (Cropping(), (3, 4, 4)),
        (torch.nn.MaxPool2d(2), (3, 6, 8)),
        (torch.nn.Conv2d(3, 5, 3), (5, 10, 14)),
        (torch.nn.Sequential(torch.nn.ReLU(), v2.CenterCrop(2)), (3, 2, 2)),
    ],
)
def test_a_module_with_an_image_layer_inside_is_refused_with_a_cure_that_works(path, module, shape):
    with pytest.raises(PipelineError, match=r"channels first.*Put ToTorchImage\(\) before the module"):
        Loader(path, pipelines={"image": [T.Convert(np.float32), module]})
    assert load(path, [T.Convert(np.float32), T.ToTorchImage(), module]).shape[1:] == shape


def test_a_module_that_reorders_the_axes_itself_is_left_alone(path):
    module = v2.Compose([v2.Lambda(lambda images: images.permute(0, 3, 1, 2)), v2.CenterCrop((12, 4))])
    np.testing.assert_array_equal(load(path, [module]), IMAGES.transpose(0, 3, 1, 2)[..., 6:10])


def test_torchvision_gets_an_array_that_has_its_channels_first_as_it_is(bands):
    np.testing.assert_array_equal(load(bands, [T.Convert(np.int32), v2.CenterCrop(8)]), BANDS[..., 28:36, 28:36])


@pytest.mark.parametrize("wrap", [T.ModuleWrapper, T.PythonTransform])
def test_frames_whose_channels_come_last_get_a_warning_whose_cure_works(tmp_path, wrap):
    file = write_arrays(tmp_path / "a.stoker", IMAGES[None])
    with pytest.warns(UserWarning, match=r"seems to end in channels.*movedim\(-1, -3\)"):
        Loader(file, pipelines={"image": [wrap(v2.CenterCrop(4))]})
    cured = [T.ModuleWrapper(lambda batch: batch.movedim(-1, -3)), wrap(v2.CenterCrop(4))]
    np.testing.assert_array_equal(load(file, cured)[0], IMAGES[:, 4:8, 6:10].transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (T.RandomHorizontalFlip(1), BANDS[..., ::-1]),
        (T.RandomVerticalFlip(1), BANDS[..., ::-1, :]),
        (T.CenterCrop(8), BANDS[..., 28:36, 28:36]),
        (T.Cutout(64, 0), BANDS * 0),
        (T.NormalizeImage(np.arange(13), 1), BANDS - np.arange(13.0)[:, None, None]),
        (T.PythonTransform(v2.CenterCrop(8)), BANDS[..., 28:36, 28:36]),
    ],
)
def test_bands_are_not_taken_for_rows(bands, operation, expected):
    with pytest.raises(PipelineError, match=r"channels come first.*layout='chw'.*NDArrayDecoder"):
        Loader(bands, pipelines={"image": [operation]})
    np.testing.assert_array_equal(load(bands, [D.NDArrayDecoder(layout="chw"), operation]), expected)


def test_a_field_keeps_its_layout_in_the_file(tmp_path):
    file = write_arrays(tmp_path / "a.stoker", BANDS[:2], layout="chw")
    np.testing.assert_array_equal(load(file, [T.RandomHorizontalFlip(1)]), BANDS[:2, ..., ::-1])
    np.testing.assert_array_equal(Dataset(file)[1][0], BANDS[1])
    with pytest.raises(UsageError, match="three axes"):
        NDArrayField(np.uint8, (4, 4), layout="chw")


def test_steps_that_ignore_the_layout_and_plausible_shapes_need_no_statement(bands, tmp_path):
    np.testing.assert_array_equal(load(bands, [T.NormalizeImage(0, 2), T.ToTensor()]), BANDS / 2)
    last = BANDS[:2].transpose(0, 2, 3, 1)
    file = write_arrays(tmp_path / "a.stoker", last)
    np.testing.assert_array_equal(load(file, [T.RandomHorizontalFlip(1)]), last[:, :, ::-1])


def test_a_shape_that_could_be_either_gets_a_warning_until_the_layout_is_stated(tmp_path):
    cubes = RNG.integers(0, 256, (2, 6, 8, 20), np.uint8)
    file = write_arrays(tmp_path / "a.stoker", cubes)
    with pytest.warns(UserWarning, match="which axis.*layout="):
        np.testing.assert_array_equal(load(file, [T.RandomHorizontalFlip(1)]), cubes[:, :, ::-1])
    stated = [D.NDArrayDecoder(layout="hwc"), T.RandomHorizontalFlip(1)]
    np.testing.assert_array_equal(load(file, stated), cubes[:, :, ::-1])


class Reorder(Operation):
    """Puts the channels first, and keeps `rows` of the rows."""

    def __init__(self, rows, **declared):
        self.rows, self.declared = rows, declared

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=False, shape=(3, self.rows, 16), **self.declared), None

    def generate_code(self):
        return lambda images, dst: images.transpose(0, 3, 1, 2)[:, :, : self.rows]


@pytest.mark.parametrize(
    "make",
    [
        Reorder,
        lambda rows, **layout: T.PythonTransform(lambda image: image.transpose(2, 0, 1)[:, :rows], **layout),
        lambda rows, **layout: T.ModuleWrapper(lambda images: images.permute(0, 3, 1, 2)[:, :, :rows], **layout),
        lambda rows, **layout: T.compiled_transform(**layout)(lambda image: image.transpose(2, 0, 1)[:, :rows]),
    ],
)
def test_a_users_step_that_puts_the_channels_first_is_noticed(path, make):
    flip, expected = T.RandomHorizontalFlip(1), IMAGES.transpose(0, 3, 1, 2)[..., ::-1]
    np.testing.assert_array_equal(load(path, [make(12), flip]), expected)
    with pytest.raises(PipelineError, match="layout='chw'"):
        Loader(path, pipelines={"image": [make(7), flip]})
    np.testing.assert_array_equal(load(path, [make(7, layout="chw"), flip]), expected[:, :, :7])


@pytest.fixture(scope="module", params=["hwc", "chw"])
def scenes(request, tmp_path_factory):
    """Arrays that hold a bright rectangle, with its mask and its box. Gives the path and the decoder to start with."""
    mask = np.zeros((20, 24), np.uint8)
    mask[3:9, 2:12] = 1
    image = np.stack([mask] * 3, axis=2 if request.param == "hwc" else 0).astype(np.float32)
    fields = {"image": NDArrayField(np.float32, image.shape), "mask": MaskField(), "boxes": BoxField()}
    file = write(tmp_path_factory.mktemp("layout") / "scenes.stoker", fields, [(image, mask, [[2, 3, 12, 9]])] * 16)
    return file, lambda: D.NDArrayDecoder() if request.param == "hwc" else D.NDArrayDecoder(layout="chw")


@pytest.mark.parametrize("follow", [True, "image"])
def test_a_mask_and_boxes_follow_an_image_that_is_an_array(scenes, follow):
    file, decoder = scenes
    moves = [T.RandomHorizontalFlip(), T.RandomApply([T.RandomVerticalFlip(1)]), T.RandomCrop((18, 22), padding=1)]
    pipelines = {"image": [decoder(), *moves], "mask": [D.MaskDecoder(follow)], "boxes": [D.BoxDecoder(follow)]}
    images, masks, boxes = next(iter(Loader(file, 16, pipelines=pipelines, seed=0)))
    np.testing.assert_array_equal(images.max(axis=images.shape.index(3)), masks)
    assert len({mask.tobytes() for mask in masks}) > 4
    for mask, (box,) in zip(masks, boxes, strict=True):
        rows, columns = np.nonzero(mask)
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_a_mask_beside_an_array_that_an_unknown_step_may_move_gets_a_warning(scenes):
    file, decoder = scenes
    pipelines = {"image": [decoder(), T.PythonTransform(np.flip)], "boxes": None}
    with pytest.warns(UserWarning, match="'mask': it does not follow 'image'.*follow='image'.*follow=False"):
        Loader(file, pipelines=pipelines)
    with pytest.raises(PipelineError, match="cannot follow 'image' past PythonTransform"):
        Loader(file, pipelines=pipelines | {"mask": [D.MaskDecoder("image")]})
    Loader(file, pipelines=pipelines | {"mask": [D.MaskDecoder(False)]})


@pytest.mark.parametrize("field", [NDArrayField(np.uint8, (12, 16)), ImageField(mode="L")])
def test_labels_of_each_pixel_in_another_field_get_a_warning_whose_cure_works(tmp_path, field):
    samples = [(image, image[..., 0]) for image in IMAGES]
    file = write(tmp_path / "a.stoker", {"image": ImageField(), "target": field}, samples)
    pipelines = {"image": [T.RandomHorizontalFlip()], "view": PipelineSpec("image")}
    with pytest.warns(UserWarning, match="'target': it has the height and width of 'image'.*MaskField"):
        Loader(file, pipelines=pipelines)
    with warnings.catch_warnings(action="error"):
        Loader(file, pipelines={"image": [T.RandomInvert()]})
    file = write(tmp_path / "b.stoker", {"image": ImageField(), "target": MaskField()}, samples)
    images, targets = next(iter(Loader(file, 8, pipelines={"image": [T.RandomHorizontalFlip()]}, seed=0)))
    np.testing.assert_array_equal(images[..., 0], targets)
