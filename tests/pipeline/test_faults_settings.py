"""Assigning to any argument of any operation between epochs does what giving it to the constructor does."""

import inspect

import numpy as np
import pytest
import torch
from support import picture, write
from support.targets import objects, write_objects
from support.video import moving_frames

from stoker import AspectBucketOrder, Loader, PipelineError, PipelineSpec
from stoker import transforms as T
from stoker.fields import BoxField, ImageField, IntField, JSONField, MaskField, NDArrayField, VideoField
from stoker.fields import decoders as D

P = {"p": (1, 0)}
SIZE, FILL, MODE = (8, (6, 10)), (0, 200), ("nearest", "bilinear")
FOLLOW = {"follow": (True, False)}
WARP = {"degrees": ((30, 30), 50), "interpolation": MODE, "center": (None, (2, 3)), "fill": FILL}
POLICY = {"interpolation": MODE, "fill": FILL}
MIXING = {"alpha": (1, 9), "num_classes": (16, 20), "label_smoothing": (0, 0.1), "labels": ("label", "other")}
FFCV_MIXUP = {"alpha": (1, 9), "same_lambda": (True, False)}
CROP = {"output_size": SIZE, "interpolation": MODE}
BOXES = {**FOLLOW, "min_size": (2, 9)}

#: For each argument of each operation, a first value and another that gives other results.
VALUES = {
    "AutoAugment": {"policy": ("cifar10", "svhn"), **POLICY},
    "CenterCrop": {"size": SIZE},
    "ColorJitter": dict.fromkeys(["brightness", "contrast", "saturation", "hue"], (0.1, 0.4)),
    "Convert": {"target_dtype": (np.float32, torch.int32)},
    "CutMix": MIXING,
    "Cutout": {"crop_size": (4, 6), "fill": (0, (1, 2, 3))},
    "GaussianBlur": {"kernel_size": (3, 7), "sigma": (2, 0.5)},
    "ImageMixup": FFCV_MIXUP,
    "LabelMixup": FFCV_MIXUP,
    "MixUp": MIXING,
    "MixupToOneHot": {"num_classes": (16, 20)},
    "ModuleWrapper": {"module": (torch.nn.Identity(), torch.nn.Flatten())},
    "NormalizeImage": {"mean": (5, (1, 2, 3)), "std": (2, [4]), "type": (np.float32, np.float16), "scale": (1, 2)},
    "Pad": {"padding": (2, (1, 3)), "fill": FILL, "padding_mode": ("constant", "edge")},
    "Poison": {"mask": (200, [9, 8, 7]), "alpha": (0.5, 1), "indices": ([1], {2}), "clamp": ((0, 255), (0, 9))},
    "PythonTransform": {"function": (lambda x: np.array(x)[:2], np.negative), "input": ("array", "tensor")},
    "RandAugment": {"num_ops": (3, 1), "magnitude": (9, 20), "num_magnitude_bins": (31, 12), **POLICY},
    "RandomAdjustSharpness": {"sharpness_factor": (0, 3), **P},
    "RandomAffine": {**WARP, "translate": (None, (0.3, 0.3)), "scale": (None, (2, 3)), "shear": (None, 20)},
    "RandomApply": {"transforms": ([T.RandomInvert(1)], (T.RandomGrayscale(1),)), **P},
    "RandomAutocontrast": P,
    "RandomBrightness": {"magnitude": (0.5, 0.1), **P},
    "RandomChoice": {"transforms": ([T.RandomInvert(1), T.Cutout(3)], [T.Cutout(5)] * 2), "p": (None, [0, 1])},
    "RandomContrast": {"magnitude": (0.5, 0.1), **P},
    "RandomCrop": {"size": SIZE, "padding": (6, None), "fill": FILL, "padding_mode": ("constant", "edge")},
    "RandomEqualize": P,
    "RandomErasing": {**P, "scale": ((0.1, 0.2), (0.3, 0.4)), "ratio": ((1, 1), (2, 2)), "value": FILL},
    "RandomGrayscale": P,
    "RandomHorizontalFlip": P,
    "RandomInvert": P,
    "RandomPosterize": {"bits": (2, 4), **P},
    "RandomResizedCrop": {"scale": ((0.1, 1), (1, 1)), "ratio": ((1, 1), (2, 2)), "size": SIZE, "interpolation": MODE},
    "RandomRotation": WARP,
    "RandomSaturation": {"magnitude": (0.5, 0.1), **P},
    "RandomSolarize": {"threshold": (10, 128), **P},
    "RandomTranslate": {"padding": (3, 1), "fill": FILL},
    "RandomVerticalFlip": P,
    "ReplaceLabel": {"indices": ([1], [2]), "new_label": (7, 8)},
    "Resize": {"size": (12, [8]), "interpolation": MODE, "max_size": (None, 13)},
    "ToDevice": {"device": ("cpu", "meta")},
    "ToTorchImage": {"channels_last": (True, False)},
    "TrivialAugmentWide": {"num_magnitude_bins": (31, 3), **POLICY},
    "View": {"target_dtype": (np.int8, np.uint8)},
    "BoxDecoder": FOLLOW,
    "BoxLabelDecoder": BOXES,
    "BoxValidDecoder": BOXES,
    "BucketRGBImageDecoder": {"random_crop": (True, False), "interpolation": MODE},
    "CenterCropRGBImageDecoder": {**CROP, "ratio": (1, 0.5)},
    "CustomCropRGBImageDecoder": {**CROP, "choose_box": (lambda h, w, n: (0, 0, 5, w), lambda h, w, n: (0, 0, h, 5))},
    "GeometryDecoder": {"follow": ("image", "view"), "values": ("size", ["flips", "crop_box"])},
    "LengthDecoder": {"max_length": (None, 2)},
    "MaskDecoder": {
        **FOLLOW,
        "fill": FILL,
        "dtype": (None, torch.int64),
        "interpolation": ("nearest", "nearest-exact"),
    },
    "MultiHotDecoder": {"num_classes": (16, 20)},
    "OffsetsDecoder": {"max_length": (None, 2)},
    "PackedDecoder": {"max_length": (None, 2)},
    "PaddedDecoder": {"pad_value": FILL, "max_length": (None, 2), "multiple_of": (1, 7), "side": ("right", "left")},
    "PaddedRGBImageDecoder": {"multiple_of": (1, 7)},
    "PatchRGBImageDecoder": {"patch_size": (2, 3), "max_patches": (4, 9), "interpolation": MODE},
    "PixelMaskDecoder": {"follow": ("image", "view")},
    "RandomCaptionDecoder": {"drop_probability": (0, 0.5), "independent": (False, True)},
    "RandomCropRGBImageDecoder": {**CROP, "resize_size": (7, 12), "pad_if_needed": (True, False), "fill": FILL},
    "RandomResizedCropRGBImageDecoder": {**CROP, "scale": ((0.1, 1), (1, 1)), "ratio": ((1, 1), (2, 2))},
    "RandomWindowDecoder": {"length": (4, 2), "pad_value": FILL, "independent": (False, True)},
    "ResizeCenterCropRGBImageDecoder": {**CROP, "resize_size": (10, 14)},
    "ResizeRGBImageDecoder": {**CROP, "letterbox": (True, False), "fill": FILL},
    "ShortestSideRGBImageDecoder": {
        "min_size": (8, [6, 9]),
        "max_size": (None, 9),
        "multiple_of": (1, 7),
        "interpolation": MODE,
    },
}
#: Likewise for the operations that need a file of objects.
FOR_OBJECTS = {
    "BoxAttributeDecoder": {"name": ("area", "id"), **BOXES},
    "FixedSizeCrop": {"size": (30, (6, 10)), "fill": FILL},
    "FollowingImageDecoder": {
        "follow": ("image", "view"),
        "scale": (1, 2),
        "layout": ("hwc", "chw"),
        "interpolation": MODE,
        "fill": FILL,
    },
    "InstanceMaskDecoder": {**FOLLOW, "merged": (False, True), "interpolation": ("nearest", "nearest-exact")},
    "KeypointDecoder": FOLLOW,
    "Mosaic": {**P, "scale": ((0.3, 0.4), (1, 2)), "translate": (0, 0.3), "fill": FILL, "interpolation": MODE},
    "RandomIoUCrop": {
        "min_scale": (0.3, 0.8),
        "max_scale": (1, 0.5),
        "min_aspect_ratio": (0.5, 1.5),
        "max_aspect_ratio": (2, 0.8),
        "sampler_options": (None, [0.1]),
        "trials": (40, 1),
        "boxes": (None, "no"),
    },
    "RandomZoomOut": {"fill": FILL, "side_range": ((1, 2), (3, 3)), **P},
    "ScaleJitter": {"target_size": SIZE, "scale_range": ((1, 2), (0.5, 1)), "interpolation": MODE},
}
#: And for those that need a file of videos.
FOR_CLIPS = {
    "ClipDecoder": {
        "decoder": (None, D.ResizeRGBImageDecoder(6)),
        "num_frames": (4, 2),
        "stride": (None, 2),
        "fps": (None, 10),
        "evenly": (False, True),
        "start": (6, "random"),
        "num_clips": (None, 2),
        "short": ("pad", "loop"),
    },
    "FrameArrayDecoder": {"offsets": ([0, 1], None), "follow": ("video", "view")},
    "FramePaddingDecoder": {"follow": ("video", "view")},
    "FrameNumberDecoder": {"follow": ("video", "view")},
    "FrameTimeDecoder": {"follow": ("video", "view")},
}
VALUES |= FOR_OBJECTS | FOR_CLIPS
#: Arguments that need other values beside them to have an effect, or that cannot be given beside those above.
ALONE = [
    ("RandomHorizontalFlip", "flip_prob", {"flip_prob": (1, 0)}),
    ("RandomRotation", "expand", {"degrees": ((30, 30),), "expand": (False, True)}),
    ("RandomCrop", "pad_if_needed", {"size": (30,), "pad_if_needed": (True, False)}),
    ("ClipDecoder", "offsets", {"offsets": ([-1, 0], range(3))}),
    ("ClipDecoder", "follow", {"follow": (False, "view")}),
    ("ToTorchImage", "time_first", {"time_first": (False, True)}),
    ("NDArrayDecoder", "layout", {"layout": ("hwc", "chw")}),
    ("PythonTransform", "batched", {"function": (lambda x: np.array(x)[::-1],), "batched": (False, True)}),
]
CASES = [(kind, name, values) for kind, values in VALUES.items() for name in values] + ALONE
#: These are documented as ignored, or change only whether a pipeline is accepted, which another test covers.
WITHOUT_RESULTS = {"antialias", "convert_back_int16", "dims", "example", "inplace", "keeps_geometry", "non_blocking"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    fields = {
        "image": ImageField(),
        "mask": MaskField(),
        "boxes": BoxField(),
        "tokens": NDArrayField(np.int32, (None,)),
        "array": NDArrayField(np.uint8, (16, 20, 3)),
        "label": IntField(),
    }
    images = [picture(16, 20, n) for n in range(16)]
    samples = [
        (image, image[..., 0], [[1, 1, 3, 3], [2, 2, 18, 12]], range(n), image[:, ::-1], n)
        for n, image in enumerate(images)
    ]
    folder = tmp_path_factory.mktemp("settings")
    write(folder / "captions.stoker", {"captions": JSONField()}, [(list("abcdef"),)] * 16)
    write_objects(folder / "objects.stoker", [objects(16, 20, n) for n in range(16)])
    fields_of_clips = {"video": VideoField(), "rows": NDArrayField(np.int8, (9,))}
    write(folder / "videos.stoker", fields_of_clips, [(moving_frames(9, 8, 10), range(9))] * 2)
    return write(folder / "a.stoker", fields, samples)


def loader_of_objects(path, operation):
    name, image = type(operation).__name__, [D.ResizeRGBImageDecoder(12), T.Pad(1)]
    if name == "FollowingImageDecoder":
        pipelines = dict.fromkeys(["mask", "boxes", "tokens"]) | {"view": PipelineSpec("image"), "array": [operation]}
    else:
        path, pipelines = path.with_name("objects.stoker"), {}
        if operation.is_decoder:
            pipelines[{"B": "boxes", "I": "instances", "K": "keypoints"}[name[0]]] = [operation]
        else:
            image = [operation]
    return Loader(path, 16, num_workers=1, seed=0, pipelines=pipelines | {"image": image})


def loader_of_clips(path, operation):
    pipelines = {"video": [D.ClipDecoder(None, 4)], "view": PipelineSpec("video", D.ClipDecoder(None, 2))}
    name = type(operation).__name__
    pipelines["rows" if name == "FrameArrayDecoder" else "about" if name.startswith("Frame") else "video"] = [operation]
    return Loader(path.with_name("videos.stoker"), 2, num_workers=1, seed=0, pipelines=pipelines)


def loader_with(path, operation):
    name, pipelines = type(operation).__name__, dict.fromkeys(["image", "mask", "boxes", "tokens", "array"])
    if name in FOR_OBJECTS:
        return loader_of_objects(path, operation)
    if name in FOR_CLIPS or name == "ToTorchImage":
        return loader_of_clips(path, operation)
    if name == "RandomCaptionDecoder":
        return Loader(path.with_name("captions.stoker"), 16, num_workers=1, seed=0, pipelines={"captions": [operation]})
    if name.startswith(("Box", "Mask")):
        pipelines["image"] = [D.ResizeRGBImageDecoder(7), T.Pad(1)]
        pipelines["mask" if name == "MaskDecoder" else "boxes"] = [operation]
    elif name in ("GeometryDecoder", "PixelMaskDecoder"):
        pipelines |= {"image": [D.ResizeRGBImageDecoder(7)], "view": PipelineSpec("image"), "about": [operation]}
    elif name == "NDArrayDecoder":
        pipelines["array"] = [operation, T.RandomHorizontalFlip(1)]
    elif name.endswith("Decoder") and "Image" not in name:
        pipelines["tokens"] = [operation]
    elif "Label" in name or name == "MixupToOneHot":
        pipelines["label"] = [*[T.LabelMixup(1, False)] * (name == "MixupToOneHot"), operation]
    else:
        pipelines["image"] = [operation]
    order = AspectBucketOrder(sizes=[(6, 10)]) if name.startswith("Bucket") else "sequential"
    return Loader(path, 16, num_workers=1, order=order, seed=0, pipelines=pipelines | {"other": PipelineSpec("label")})


def first_batch(make_loader):
    """All that can be seen of the batch, or that the loader was refused."""
    try:
        batch = next(iter(make_loader()))
    except PipelineError:
        return "refused"
    arrays = [np.asarray(value) for value in batch if not getattr(value, "is_meta", False)]
    return [(array.dtype, array.shape, array.strides, array.tobytes()) for array in arrays]


@pytest.mark.parametrize(("kind", "name", "values"), CASES, ids=[f"{kind}.{name}" for kind, name, _ in CASES])
def test_a_setting_takes_effect_from_the_next_epoch(path, kind, name, values):
    make, arguments = getattr(T, kind, None) or getattr(D, kind), {key: pair[0] for key, pair in values.items()}
    loader = loader_with(path, operation := make(**arguments))
    before = first_batch(lambda: loader)
    setattr(operation, name, values[name][1])
    loader.set_epoch(0)
    expected = first_batch(lambda: loader_with(path, make(**arguments | {name: values[name][1]})))
    assert before not in ("refused", expected)
    assert first_batch(lambda: loader) == expected


def test_every_argument_of_every_operation_is_covered():
    covered = {(kind, name) for kind, name, _ in CASES} | {("ModuleWrapper", "layout"), ("PythonTransform", "layout")}
    kinds = [getattr(module, name) for module in (T, D) for name in module.__all__]
    arguments = {
        (kind.__name__, name) for kind in kinds if inspect.isclass(kind) for name in inspect.signature(kind).parameters
    }
    assert {(kind, name) for kind, name in arguments - covered if name not in WITHOUT_RESULTS} == set()


def test_the_settings_that_are_not_keywords_or_change_no_values_take_effect_too(path):
    squeeze = T.Squeeze(1)
    loader = Loader(
        path, 2, pipelines={"image": [D.ResizeRGBImageDecoder(1), squeeze], "mask": None, "boxes": None, "array": None}
    )
    squeeze.dims = (1, 2)
    assert next(iter(loader))[0].shape == (2, 3)
    step = T.PythonTransform(np.negative, keeps_geometry=True)
    loader = Loader(path, pipelines={"image": [step]})
    step.keeps_geometry = False
    with pytest.raises(PipelineError, match="cannot follow"):
        iter(loader)


@pytest.mark.parametrize(
    ("operation", "name", "value"),
    [(T.RandomVerticalFlip(), "p", 50), (T.Pad(1), "padding_mode", "mirror"), (T.NormalizeImage(0, 2), "std", 0)],
)
def test_a_wrong_value_is_refused_as_the_constructor_refuses_it(path, operation, name, value):
    loader = loader_with(path, operation)
    setattr(operation, name, value)
    with pytest.raises(PipelineError, match=f"'image', {type(operation).__name__}.*{name} must be"):
        iter(loader)
