"""MaskField and BoxField: what they store, and how their decoders follow an image."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import MEAN, STD, encode, load, picture, write
from support.geometry import assert_boxes_match, load_scenes, scene, through_torchvision, write_scenes
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker import CorruptDatasetError, Dataset, Loader, PipelineError, PipelineSpec, StokerError
from stoker.fields import BoxField, ImageField, MaskField
from stoker.fields.decoders import (
    BoxDecoder,
    BoxValidDecoder,
    CenterCropRGBImageDecoder,
    MaskDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizeCenterCropRGBImageDecoder,
    ResizeRGBImageDecoder,
)
from stoker.pipeline import Operation
from stoker.transforms import (
    NormalizeImage,
    Pad,
    RandAugment,
    RandomAffine,
    RandomApply,
    RandomChoice,
    RandomCrop,
    RandomGrayscale,
    RandomHorizontalFlip,
    RandomVerticalFlip,
    ToTensor,
    ToTorchImage,
)

SCENES = [scene(60 + 9 * seed, 140 - 11 * seed, seed, count=seed % 4) for seed in range(9)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes") / "scenes.stoker", SCENES)


def test_a_mask_comes_back_exactly_from_any_form(tmp_path):
    labels = SCENES[3][1]
    palette = Image.fromarray(labels).convert("P")
    palette.putpalette([255, 255, 255, 9, 9, 9, 200, 0, 0, 0, 0, 200])
    palette.save(tmp_path / "palette.png")
    gray_as_colour = encode(np.repeat(labels[..., None], 3, 2), "PNG")
    forms = [labels, palette, tmp_path / "palette.png", (tmp_path / "palette.png").read_bytes(), gray_as_colour]
    forms += [labels.tolist(), torch.from_numpy(labels).long()[None], np.asfortranarray(labels)[..., None]]
    path = write(tmp_path / "a.stoker", {"mask": MaskField()}, [(form,) for form in forms])
    assert all(np.array_equal(Dataset(path)[index][0], labels) for index in range(len(forms)))
    assert np.array_equal(load(path, [], "mask"), [labels] * len(forms))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_noise_and_long_runs_are_exact(tmp_path, dtype):
    noise = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, 70_000), dtype, endpoint=True)
    masks = [noise, np.full_like(noise, np.iinfo(dtype).max), noise > 100]
    forms = [encode(noise[..., None], "PNG"), masks[1], Image.fromarray(masks[2])]
    path = write(tmp_path / "a.stoker", {"mask": MaskField(dtype)}, [(form,) for form in forms])
    assert all(np.array_equal(Dataset(path)[index][0], mask) for index, mask in enumerate(masks))
    for wanted in (dtype, np.int32, torch.int64):
        got = load(path, [MaskDecoder(dtype=wanted)], "mask")
        assert np.array_equal(got, masks)
        assert got.dtype == (np.int64 if wanted is torch.int64 else wanted)


def test_a_mask_of_regions_is_small_on_disk(tmp_path):
    path = write(tmp_path / "a.stoker", {"mask": MaskField()}, [(scene(600, 800, 1)[1],)])
    assert path.stat().st_size < 600 * 800 / 20


def test_boxes_are_stored_as_corners_from_any_format(tmp_path):
    corners = [[10, 20, 50, 30]]
    own_format = tv_tensors.BoundingBoxes([[10, 20, 40, 10]], format="xywh", canvas_size=(80, 200))
    fields = {
        "image": ImageField(),
        "a": BoxField(),
        "b": BoxField("xywh"),
        "c": BoxField("cxcywh", normalized=True),
        "d": BoxField(),
    }
    values = (
        picture(40, 100),
        corners,
        {"boxes": np.array([[10, 20, 40, 10]]), "labels": [7]},
        [[0.3, 0.625, 0.4, 0.25]],
    )
    path = write(
        tmp_path / "a.stoker",
        fields,
        [(*values, own_format), (values[0], [], {"boxes": [], "labels": []}, np.zeros((0, 4)), [])],
    )
    stored = Dataset(path)[0][2]
    assert (stored["boxes"].tolist(), stored["labels"].tolist(), stored["canvas_size"]) == (corners, [7], None)
    assert Dataset(path)[1][1]["boxes"].shape == (0, 4)
    _, *same, halved = next(iter(Loader(path)))
    assert all(np.allclose(boxes, [corners, [[0] * 4]], atol=1e-4) for boxes in same)
    assert halved[0].tolist() == [[5, 10, 25, 15]]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (MaskField(), np.array([[256]]), "256.*uint16"),
        (MaskField("uint16"), np.array([[-1]]), "-1"),
        (MaskField(), np.zeros((2, 2), np.float32), "integers.*float32"),
        (MaskField(), Image.fromarray(picture(4, 5)), r"\(4, 5, 3\).*colours"),
        (MaskField(), np.zeros((0, 3), np.uint8), r"\(0, 3\)"),
        (MaskField(), b"not a picture", "not an image"),
        (MaskField(), None, "NoneType"),
        (BoxField(), [[1, 2, 3, 4, 5]], r"\(1, 5\)"),
        (BoxField(), [[1, 2, 3, 4], [1]], "one length"),
        (BoxField(), [[5, 2, 3, 4]], "box 0.*negative size.*xyxy"),
        (BoxField(), [[0, 0, np.nan, 4]], "finite.*nan"),
        (BoxField(normalized=True), [[0, 0, 30, 40]], "fractions.*40"),
        (BoxField(), {"boxes": [[0, 0, 1, 1]], "labels": [1, 2]}, r"1 boxes.*\(2,\)"),
        (BoxField(), {"boxes": [[0, 0, 1, 1]], "labels": [1.5]}, "whole.*1.5"),
        (BoxField(), {"bbox": []}, "'boxes'.*bbox"),
    ],
)
def test_a_bad_value_is_refused_with_its_sample_and_field(tmp_path, field, value, message):
    with pytest.raises(StokerError, match=f"sample 0.*'target'.*{message}"):
        write(tmp_path / "a.stoker", {"target": field}, [(value,)])


@pytest.mark.parametrize(
    ("decoder", "twin"),
    [
        (ResizeRGBImageDecoder((50, 77)), v2.Resize((50, 77))),
        (ResizeRGBImageDecoder(200), v2.Resize((200, 200))),
        (ResizeCenterCropRGBImageDecoder((40, 45), 51), v2.Compose([v2.Resize(51), v2.CenterCrop((40, 45))])),
        (
            CenterCropRGBImageDecoder(48, 1.0),
            lambda inputs: v2.Resize(48)(v2.CenterCrop(min(inputs[0].size))(inputs)),
        ),
    ],
)
def test_masks_and_boxes_follow_a_decoder_and_its_fused_flip(path, decoder, twin):
    got = load_scenes(path, [decoder, RandomHorizontalFlip(1), NormalizeImage(MEAN, STD), ToTensor(), ToTorchImage()])
    for index, sample in enumerate(SCENES):
        if isinstance(decoder, CenterCropRGBImageDecoder) and (sample[1].shape[0] - sample[1].shape[1]) % 2:
            continue  # FFCV rounds an odd margin down, and torchvision to even.
        expected = through_torchvision(v2.Compose([twin, v2.RandomHorizontalFlip(1)]), *sample)
        assert np.array_equal(got["mask"][index], expected[1])
        assert_boxes_match(got, index, expected[2])


def test_nearest_exact_is_torchvisions_too(path):
    got = load_scenes(path, [ResizeRGBImageDecoder((50, 177))], mask=MaskDecoder(interpolation="nearest-exact"))
    for index, (_, mask, _) in enumerate(SCENES):
        expected = v2.functional.resize_image(
            torch.from_numpy(mask)[None], [50, 177], v2.InterpolationMode.NEAREST_EXACT
        )
        assert np.array_equal(got["mask"][index], expected[0])


@pytest.mark.parametrize(
    "decoder",
    [RandomResizedCropRGBImageDecoder((64, 80), (0.3, 1)), ResizeRGBImageDecoder((64, 80), letterbox=True, fill=20)],
)
def test_masks_and_boxes_replay_their_images_draws(tmp_path, decoder):
    """Each image is a picture of its mask, and each mask of its one box. Some need Pillow, and so the interpreter."""
    scenes = [scene(90 + seed, 200 - 9 * seed, seed, count=1) for seed in range(16)]
    shown = [np.repeat(mask[..., None] * 200, 3, 2) for _, mask, _ in scenes]
    images = [encode(pixels, ("JPEG", "PNG")[n % 2], quality=95) for n, pixels in enumerate(shown)]
    path = write_scenes(tmp_path / "a.stoker", [(image, *rest[1:]) for image, rest in zip(images, scenes, strict=True)])
    zoom = RandomAffine(0, (0.2, 0.2), (0.8, 1.2), fill=20)
    operations = [
        decoder,
        RandomHorizontalFlip(),
        RandomChoice([RandomVerticalFlip(1), RandomApply([RandomGrayscale(1), zoom])]),
        RandomCrop(60, 5, fill=20),
    ]
    mask = MaskDecoder(fill=-100, dtype=np.int64, interpolation="nearest-exact")
    got = load_scenes(path, operations, mask=mask, indices=list(range(16)) * 8)
    levels = got["image"][..., 0]
    assert ((levels > 100) != (got["mask"] == 1)).mean(axis=(1, 2)).max() < 0.02
    assert (got["mask"] == -100).any()
    assert (levels[got["mask"] == -100] == 20).all()
    for labels, (box,) in zip(got["mask"], got["boxes"], strict=True):
        rows, columns = np.nonzero(labels == 1)
        if len(rows):
            assert np.abs(box - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() <= 1.2
        else:
            assert (box[2:] - box[:2]).min() < 2.4


def test_a_box_that_left_the_image_does_not_come_back(tmp_path):
    image, mask, _ = scene(40, 40, 0)
    path = write_scenes(tmp_path / "a.stoker", [(image, mask, [[0, 5, 4, 30], [0, 5, 12, 30]])])
    steps = [Pad(-5), Pad(20), RandomAffine((30, 30))]
    assert load_scenes(path, steps)["valid"].tolist() == [[False, True]]
    narrow = {"image": steps[:1], "boxes": [BoxValidDecoder(min_size=8)]}
    assert next(iter(Loader(path, pipelines=narrow)))[2].tolist() == [[False, False]]


def test_each_view_has_its_own_mask(path):
    views = {
        name: PipelineSpec("image", RandomResizedCropRGBImageDecoder(side)) for name, side in (("a", 32), ("b", 20))
    }
    pipelines = {"image": None, "boxes": None, **views}
    with pytest.raises(PipelineError, match="'mask' could follow any of 'a', 'b'"):
        Loader(path, pipelines=pipelines)
    with pytest.raises(PipelineError, match=r"cannot follow 'image'.*'a', 'b'"):
        Loader(path, pipelines={**pipelines, "mask": [MaskDecoder("image")]})
    masks = {"mask": [MaskDecoder("b")], "other": PipelineSpec("mask", MaskDecoder("a"))}
    batch = next(iter(Loader(path, pipelines=pipelines | masks, as_dict=True)))
    assert (batch["mask"].shape, batch["other"].shape) == ((9, 20, 20), (9, 32, 32))


class Unknown(Operation):
    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=False), None

    def generate_code(self):
        return lambda images, dst: images


class OwnFlip(RandomHorizontalFlip):
    def generate_code(self):
        return super().generate_code()


@pytest.mark.parametrize("step", [Unknown(), OwnFlip(), RandomApply([OwnFlip()]), RandAugment(), torch.nn.Identity()])
def test_a_step_that_cannot_be_replayed_is_refused(path, step):
    with pytest.raises(PipelineError, match=r"'mask'.*cannot follow 'image' past (Unk|Own|Mod|RandA).*keeps_geometry"):
        load_scenes(path, [ResizeRGBImageDecoder(16), step])


def test_an_operation_can_say_that_it_keeps_geometry(path):
    harmless = Unknown()
    harmless.keeps_geometry = True
    got, plain = (load_scenes(path, [ResizeRGBImageDecoder(16), *steps]) for steps in ([harmless], []))
    assert np.array_equal(got["mask"], plain["mask"])


@pytest.mark.parametrize(
    ("pipelines", "message"),
    [
        ({"image": None}, "masks' sizes differ"),
        ({"mask": [MaskDecoder(fill=300)]}, "fill.*uint8.*300"),
        ({"image": [ResizeRGBImageDecoder(16), Pad(2, padding_mode="reflect")]}, "boxes cannot follow.*'reflect'"),
        ({"mask": [BoxDecoder()]}, "Use MaskDecoder"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused(path, pipelines, message):
    with pytest.raises(PipelineError, match=message):
        Loader(path, pipelines={"image": [ResizeRGBImageDecoder(16)], **pipelines})


def test_a_mask_of_another_size_than_its_image_is_an_error(tmp_path):
    path = write_scenes(tmp_path / "a.stoker", [SCENES[0], (SCENES[1][0], *SCENES[2][1:])])
    with pytest.raises(PipelineError, match=r"'mask', MaskDecoder.*sample 1.*\(78, 118\).*'image'.*\(69, 129\)"):
        load_scenes(path, [ResizeRGBImageDecoder(16)])


def test_max_resolution_shrinks_a_mask_as_it_does_its_image(tmp_path):
    fields = {"image": ImageField(max_resolution=50), "mask": MaskField(max_resolution=50), "boxes": BoxField()}
    samples = [(image, mask, {**boxes, "canvas_size": mask.shape}) for image, mask, boxes in SCENES]
    small, whole = write(tmp_path / "a.stoker", fields, samples), write_scenes(tmp_path / "b.stoker", SCENES)
    got, expected = (load_scenes(path, [ResizeRGBImageDecoder(20)]) for path in (small, whole))
    assert (got["mask"] != expected["mask"]).mean() < 0.05
    assert np.allclose(got["boxes"], expected["boxes"], atol=1e-4)
    with pytest.raises(StokerError, match=r"sample 1.*'boxes'.*max_resolution.*canvas_size"):
        write(tmp_path / "c.stoker", fields, SCENES)


@pytest.mark.parametrize(
    ("member", "change"),
    [("height", 1), ("height", 10_000), ("width", 1), ("width", -1), ("codec", -1), ("codec", 1), ("count", 1)],
)
def test_a_record_that_does_not_fit_its_data_is_reported(tmp_path, member, change):
    class Lying(BoxField if member == "count" else MaskField):
        def encode(self, destination, value, malloc):
            super().encode(destination, value, malloc)
            destination[member] = int(destination[member][0]) + change

    path = write(tmp_path / "a.stoker", {"target": Lying()}, [(SCENES[3][2 if member == "count" else 1],)])
    with pytest.raises(CorruptDatasetError, match="does not fit"):
        Dataset(path)[0]
    with pytest.raises(CorruptDatasetError, match=r"sample 0.*'target'.*does not fit"):
        load(path, [], "target")
