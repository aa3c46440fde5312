"""Where a message about a pipeline names a cure, following it works."""

import numpy as np
import pytest
import torch
import torchvision.transforms as v1
from support import load, picture, write, write_images
from torchvision.transforms import v2

import stoker.ffcv_compat as ffcv
from stoker import Loader, PipelineError, PipelineSpec, UsageError, fields
from stoker import transforms as T
from stoker.fields import BoxField, ImageField, IntField, MaskField, NDArrayField
from stoker.fields import decoders as D

IMAGES = np.stack([picture(16, 20, n) for n in range(8)])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    kinds = {
        "image": ImageField(),
        "deep": NDArrayField(np.uint16, (18, 18, 3)),
        "bands": NDArrayField(np.uint8, (17, 17, 6)),
        "planes": NDArrayField(np.uint8, (3, 15, 15)),
        "half": NDArrayField(np.float16, (14, 14, 3)),
        "tokens": NDArrayField(np.int32, (None,)),
        "mask": MaskField(),
        "boxes": BoxField(),
        "label": IntField(),
    }
    arrays = [np.full(field.shape, 7, field.dtype) for field in list(kinds.values())[1:5]]
    samples = [(image, *arrays, [n] * n, image[..., 0], [[1, 1, 5, 5]], n) for n, image in enumerate(IMAGES)]
    return write(tmp_path_factory.mktemp("advice") / "a.stoker", kinds, samples)


def epoch(path, pipelines):
    unused = dict.fromkeys(["image", "deep", "bands", "planes", "half", "tokens", "mask", "boxes"])
    return list(Loader(path, 4, seed=0, num_workers=1, pipelines=unused | pipelines))


class Shrinking(torch.nn.Module):
    """Keeps more rows of real batches than of the made-up one of two samples, as a random resize might."""

    def forward(self, images):
        return images[:, : 4 if len(images) == 2 else 6]


def grey(image):
    return image.mean(axis=2)


def by_torchvision(transform):
    return [T.Convert(np.float32), T.PythonTransform(transform)]


CROP, JITTER, NORMALIZE = T.RandomResizedCrop(size=8), T.ColorJitter(0.2), T.NormalizeImage(100, 50)
PLANES = lambda: D.NDArrayDecoder(layout="chw")  # noqa: E731
NOISE, POISON, OTHER_DEVICE = T.RandomErasing(value="random"), T.Poison(1, 1, [0]), T.ToDevice("meta")
RAGGED = T.PythonTransform(np.negative)

#: A field, a pipeline that fails, the advice that its message must give, and the pipeline that follows the advice.
CASES = {
    "function": ("image", [grey], r"wrap it: stoker.transforms.PythonTransform", lambda: [T.PythonTransform(grey)]),
    "compose": ("image", [v1.Compose([v1.Pad(1)])], "PythonTransform", lambda: [T.PythonTransform(v1.Compose([]))]),
    "no list": ("image", v2.Pad(1), r"give \[PythonTransform", lambda: [T.PythonTransform(v2.Pad(1))]),
    "nested": ("image", [[JITTER]], r"one by one", lambda: [*[JITTER]]),
    "class": ("image", [T.ToTensor], r"Give an instance: ToTensor", lambda: [T.ToTensor()]),
    "uint16": (
        "deep",
        [JITTER],
        r"uint16.*array\. Use Convert\(np.float32\), and then torchvision's transform inside PythonTransform",
        lambda: by_torchvision(v2.RandomResizedCrop(8)),
    ),
    "uint16, normalised": ("deep", [NORMALIZE, JITTER], r"array\. Use Convert", lambda: by_torchvision(v2.Resize(8))),
    "six bands": ("bands", [JITTER], r"For arrays: Use Convert", lambda: by_torchvision(v2.RandomResizedCrop(8))),
    "float16": ("half", [CROP], r"Put Convert\(np.float32\) before it", lambda: [T.Convert(np.float32), CROP]),
    "normalised": ("image", [NORMALIZE, T.Cutout(2), JITTER], "before NormalizeImage$", lambda: [JITTER, NORMALIZE]),
    "converted": ("image", [T.Convert(np.int32), JITTER], "before Convert$", lambda: [JITTER, T.Convert(np.int32)]),
    "in a choice": (
        "image",
        [T.PythonTransform(np.sqrt), T.RandomApply([JITTER])],
        "before PythonTransform$",
        lambda: [T.RandomApply([JITTER]), T.PythonTransform(np.sqrt)],
    ),
    "reordered": (
        "image",
        [T.PythonTransform(v1.PILToTensor()), JITTER],
        "channels last.*before PythonTransform$",
        lambda: [JITTER, T.PythonTransform(v1.PILToTensor())],
    ),
    "on a device": ("image", [OTHER_DEVICE, JITTER], "before ToDevice$", lambda: [JITTER, OTHER_DEVICE]),
    "half": ("half", [POISON], r"Put Convert\(np.float32\) before it", lambda: [T.Convert(np.float32), POISON]),
    "noise": ("image", [NOISE], "after NormalizeImage", lambda: [NORMALIZE, NOISE]),
    "fractions": ("image", [T.NormalizeImage(0.5, 0.2)], "scale=255", lambda: [T.NormalizeImage(0.5, 0.2, scale=255)]),
    "large crop": ("image", [T.RandomCrop(24)], "pad_if_needed=True", lambda: [T.RandomCrop(24, pad_if_needed=True)]),
    "no classes": ("image", [T.MixUp()], "Give num_classes", lambda: [T.MixUp(num_classes=8)]),
    "varying module": (
        "image",
        [Shrinking(), NORMALIZE],
        r"ModuleWrapper\(Shrinking\).*If its output size varies, put those operations before it$",
        lambda: [NORMALIZE, Shrinking()],
    ),
    "varying, further back": (
        "image",
        [Shrinking(), T.Squeeze(), NORMALIZE],
        "Squeeze.*a module whose output size varies.*Put the operations that follow before that step$",
        lambda: [NORMALIZE, Shrinking(), T.Squeeze()],
    ),
    "varying, then cut": (
        "image",
        [Shrinking(), T.CutMix(num_classes=8)],
        "Put it before the step whose output size varies",
        lambda: [T.CutMix(num_classes=8), Shrinking()],
    ),
    "varying function": (
        "label",
        [T.PythonTransform(lambda n: np.zeros(1 + n[0]))],
        r"sample \d.*same for every sample: resize or pad last$",
        lambda: [T.PythonTransform(lambda n: np.resize(np.zeros(1 + n[0]), 4))],
    ),
    "gray": (
        "mask",
        [T.CenterCrop(4)],
        r"needs PythonTransform\(np.atleast_3d\) first",
        lambda: [T.PythonTransform(np.atleast_3d), T.CenterCrop(4)],
    ),
    "twice": ("image", [T.ToTorchImage(), T.ToTorchImage()], "Use it once", lambda: [T.ToTorchImage()]),
    "wrong decoder": ("label", [D.BytesDecoder()], "Use IntDecoder", lambda: [D.IntDecoder()]),
    "free axis": ("tokens", [D.NDArrayDecoder()], "Use PaddedDecoder", lambda: [D.PaddedDecoder()]),
    "fixed shape": ("deep", [D.PaddedDecoder()], "Use NDArrayDecoder", lambda: [D.NDArrayDecoder()]),
    "ragged": ("tokens", [RAGGED], "Start with RandomWindowDecoder", lambda: [D.RandomWindowDecoder(3), RAGGED]),
}


@pytest.mark.parametrize(("field", "wrong", "advice", "cured"), CASES.values(), ids=CASES)
def test_following_the_advice_cures_the_pipeline(path, field, wrong, advice, cured):
    with pytest.raises(PipelineError, match=advice):
        epoch(path, {field: wrong})
    assert len(epoch(path, {field: cured()})) == 2


def test_stored_planes_are_not_told_to_go_before_a_step_that_is_not_there(path):
    with pytest.raises(PipelineError, match=r"channels last.*array\. Use Convert"):
        epoch(path, {"planes": [PLANES(), CROP]})
    assert epoch(path, {"planes": [PLANES(), *by_torchvision(v2.RandomResizedCrop(8))]})[0][0].shape == (4, 3, 8, 8)


def test_steps_that_need_no_fixed_size_follow_a_module_whose_size_varies(path):
    steps = [Shrinking(), T.ModuleWrapper(lambda images: images[..., :1]), T.Squeeze(), T.Convert(np.int32)]
    np.testing.assert_array_equal(epoch(path, {"image": steps})[0][0], IMAGES[:4, :6, :, 0])


def test_the_advice_about_following_works(path):
    step, views = T.PythonTransform(np.negative), {"image": [], "b": PipelineSpec("image")}
    with pytest.raises(PipelineError, match=r"keeps_geometry to True.*follow=False"):
        epoch(path, {"image": [step], "mask": []})
    epoch(path, {"image": [step], "mask": [D.MaskDecoder(follow=False)]})
    step.keeps_geometry = True
    epoch(path, {"image": [step], "mask": []})
    with pytest.raises(PipelineError, match=r"Name one: BoxDecoder\(follow='image'\)"):
        epoch(path, views | {"boxes": []})
    assert len(epoch(path, views | {"boxes": [D.BoxDecoder(follow="image")]})) == 2


def test_a_bare_module_can_say_that_it_keeps_geometry(path):
    module = torch.nn.Identity()
    with pytest.raises(PipelineError, match="keeps_geometry to True"):
        epoch(path, {"image": [module], "mask": []})
    module.keeps_geometry = True
    assert len(epoch(path, {"image": [module], "mask": []})) == 2


def test_the_advice_about_padding_and_thresholds_works(path):
    with pytest.raises(PipelineError, match="Use 'constant'"):
        epoch(path, {"image": [T.Pad(1, padding_mode="edge")], "boxes": []})
    assert epoch(path, {"image": [T.Pad(1, padding_mode="constant")], "boxes": []})[0][1][0].tolist() == [[2, 2, 6, 6]]
    with pytest.raises(UsageError, match="put Pad first"):
        T.RandomRotation(30, expand=True)
    assert epoch(path, {"image": [T.Pad(5), T.RandomRotation(30)]})[0][0].shape == (4, 26, 30, 3)
    with pytest.raises(UsageError, match=r"Give 127\.5"):
        T.RandomSolarize(0.5)
    assert epoch(path, {"image": [T.RandomSolarize(127.5, p=1)]})[0][0].max() <= 127


#: A field, a value that it refuses, the advice, and the field and the value that follow the advice.
WRITES = [
    (IntField(), 1.5, "use FloatField", fields.FloatField(), 1.5),
    (IntField(), np.ones(2), "Use NDArrayField", NDArrayField(float, 2), np.ones(2)),
    (fields.BytesField(), "é", r"Use TextField, or encode it first", fields.TextField(), "é"),
    (fields.BytesField(), np.ones(2), "Use NDArrayField", NDArrayField(float, 2), np.ones(2)),
    (fields.TextField(), b"a", "or use BytesField", fields.BytesField(), b"a"),
    (NDArrayField("f4", 2), np.ones(2), r"value.astype\(dtype\)", NDArrayField("f4", 2), np.ones(2).astype("f4")),
    (
        NDArrayField("bfloat16", 2),
        np.ones(2),
        r"torch.as_tensor\(value\).to\(torch.bfloat16\)",
        NDArrayField("bfloat16", 2),
        torch.as_tensor(np.ones(2)).to(torch.bfloat16),
    ),
    (NDArrayField("u1", (2, 1)), [[1]], r"use \(None, 1\)", NDArrayField("u1", (None, 1)), [[1]]),
    (NDArrayField("u1", 1), [300], "Change the field's dtype", NDArrayField("u2", 1), [300]),
    (BoxField(normalized=True), [[0, 0, 9, 9]], "Use normalized=False", BoxField(), [[0, 0, 9, 9]]),
    (BoxField(), [[5, 5, 2, 2]], "the right format", BoxField("xywh"), [[5, 5, 2, 2]]),
    (BoxField(), [[0, 0, 1, 1, 7]], "Labels go apart", BoxField(), {"boxes": [[0, 0, 1, 1]], "labels": [7]}),
    (
        fields.TextField(),
        "\ud800",
        r"errors='surrogatepass'.*BytesField",
        fields.BytesField(),
        "\ud800".encode(errors="surrogatepass"),
    ),
]


@pytest.mark.parametrize(("field", "value", "advice", "cured_field", "cured_value"), WRITES)
def test_following_a_fields_advice_stores_the_value(tmp_path, field, value, advice, cured_field, cured_value):
    with pytest.raises(UsageError, match=advice):
        write(tmp_path / "a.stoker", {"value": field}, [(value,)])
    assert len(Loader(write(tmp_path / "a.stoker", {"value": cured_field}, [(cured_value,)]))) == 1


@pytest.mark.parametrize("transform", [grey, v2.Pad(0)])
def test_a_choice_among_callables_advises_the_wrapper(transform):
    with pytest.raises(UsageError, match="PythonTransform"):
        T.RandomApply([transform])
    assert T.RandomApply([T.PythonTransform(transform)]).p == 0.5


@pytest.mark.parametrize(
    "make",
    [T.CenterCrop, T.RandomCrop, lambda size: T.RandomResizedCrop(size=size), D.RandomResizedCropRGBImageDecoder],
)
def test_a_size_may_be_a_list_of_one_number(tmp_path, make):
    file = write_images(tmp_path / "a.stoker", IMAGES)
    np.testing.assert_array_equal(load(file, [make([8])]), load(file, [make(8)]))


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [((224,), {"scale": (0.5, 1)}), ((224,), {}), ((224, (0.5, 1), (1, 1)), {}), (((8, 8), (0.5, 1), (1, 2)), {})],
)
def test_torchvisions_order_of_arguments_gets_the_advice(arguments, keywords):
    with pytest.raises(UsageError, match=r"comes third.*RandomResizedCrop\(size=224, scale=\(0.08, 1.0\)\)"):
        T.RandomResizedCrop(*arguments, **keywords)
    assert T.RandomResizedCrop(size=224, scale=(0.08, 1.0)).size == 224


def test_ffcvs_names_for_orders_and_pages_are_there(path):
    from ffcv.loader.loader import ORDER_MAP, ORDER_TYPE, OrderOption

    assert isinstance(OrderOption.RANDOM, ORDER_TYPE) and ORDER_MAP[OrderOption.RANDOM] is ffcv.traversal_order.Random
    assert ffcv.reader.Reader(path).page_size == 8 << 20


@pytest.mark.parametrize("pipelines", [{}, {"image": [ffcv.fields.decoders.SimpleRGBImageDecoder()]}])
def test_mixed_sizes_raise_ffcvs_type_error(mixed_images, pipelines):
    with pytest.raises(TypeError, match=r"'image'.*sizes differ.*CenterCropRGBImageDecoder") as caught:
        ffcv.Loader(mixed_images, 4, pipelines=pipelines)
    assert isinstance(caught.value, PipelineError)
    assert load(mixed_images, [D.CenterCropRGBImageDecoder(8)]).shape == (24, 8, 8, 3)
