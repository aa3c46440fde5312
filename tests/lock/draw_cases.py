"""The files and pipelines whose random draws `test_lock_draws.py` compares with those of the release.

Each case is one output of a loader. An output's name is part of its random streams, as are the names of the classes
and functions below that stand for a user's own, so renaming any of them changes the draws.
"""

import random
from dataclasses import replace

import numpy as np
import torch
from support import encode, write
from torchvision.transforms import v2

import stoker.ffcv_compat as ffcv
from stoker import PipelineSpec, fields
from stoker import transforms as T
from stoker.fields import decoders as D
from stoker.pipeline import Operation

COUNT, SIDE, CLASSES = 10, 24, 10


def scene(index, side):
    """Colour ramps, which show where a crop was taken, under a fine pattern, which shows blurring and sharpening."""
    rows, columns = np.indices((side, side)) * SIDE // side
    pattern = (rows // 2 + columns // 2) % 2 * 50 + (7 * rows + 3 * columns) % 11
    ramps = [15 + 7 * columns, 15 + 7 * rows, 170 - 3 * (rows + columns) // (1 + index % 3)]
    return (np.roll(np.dstack(ramps), index, axis=2) + pattern[..., None]).astype(np.uint8)


def write_scenes(folder):
    schema = {
        "image": fields.ImageField("raw"),
        "jpeg": fields.ImageField(),
        "mask": fields.MaskField(),
        "boxes": fields.BoxField(),
        "tokens": fields.NDArrayField(np.int32, (None,)),
        "label": fields.IntField(),
    }
    rows, columns = np.indices((SIDE, SIDE))
    mask = (columns // 2 * 12 + rows // 2 * 7).astype(np.uint8)
    boxes = {"boxes": [[1, 1, 6, 7], [17, 2, 23, 8], [8, 9, 15, 16], [2, 17, 7, 23]], "labels": [1, 2, 3, 4]}
    samples = [
        (scene(n, SIDE), encode(scene(n, 96), quality=95), mask, boxes, np.arange(40 + n, dtype=np.int32), n)
        for n in range(COUNT)
    ]
    videos = [([scene(n + frame, SIDE) for frame in range(12)], list("12345")) for n in range(COUNT)]
    write(folder / "videos.stoker", {"video": fields.VideoField(), "captions": fields.JSONField()}, videos)
    return write(folder / "scenes.stoker", schema, samples)


class ContextDraws(Operation):
    """A user's operation that paints each channel with one kind of draw from its `Context`."""

    per_sample = with_context = True

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=True), None

    def generate_code(self):
        def paint(images, dst, context):
            for i in range(len(images)):
                images[i, :, :, 0] = int(255 * context.uniform(i, 0))
                images[i, :, :, 1] = context.integer(i, 1, 0, 256)
                images[i, :, :, 2] = int(128 + 25 * context.normal(i, 2))
            return images

        return paint


class PythonContextDraws(ContextDraws):
    per_sample = False

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=False), None


class GlobalDraws(Operation):
    """A user's operation in FFCV's style, which sees whole batches and draws from `np.random` and `random`."""

    def declare_state_and_memory(self, previous_state):
        return replace(previous_state, jit_mode=True), None

    def generate_code(self):
        def paint(images, dst):
            for i in range(len(images)):
                images[i, :, :, 0] = int(255 * np.random.random())
                images[i, :, :, 1] = int(255 * random.random())
            return images

        return paint


class PerSampleGlobalDraws(GlobalDraws):
    per_sample = True


class UsersFlip(T.RandomHorizontalFlip):
    """A user's subclass draws under its own name."""


class UsersJitter(T.ColorJitter):
    pass


class UsersCropDecoder(D.RandomResizedCropRGBImageDecoder):
    pass


class ExtendedCropDecoder(ffcv.fields.decoders.RandomResizedCropRGBImageDecoder):
    """Replacing a part of FFCV's decoder makes it draw its boxes with `get_random_crop`."""

    @property
    def get_crop_generator(self):
        return ffcv.fields.rgb_image.get_random_crop


class Dim(torch.nn.Module):
    def forward(self, images):
        return (images * torch.rand(())).to(torch.uint8)


def dim_with_rng(image, rng):
    return (image * rng.random(3)).astype(np.uint8)


def paint_channels(image):
    image[:, :, 0] = int(255 * np.random.random())
    image[:, :, 1] = int(255 * random.random())


def on_image(*transforms):
    return PipelineSpec("image", D.SimpleRGBImageDecoder(), list(transforms))


def each_alone(*transforms):
    """A case for each transform, under the name of its class."""
    return {type(transform).__name__: on_image(transform) for transform in transforms}


def geometry_cases():
    return each_alone(
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
        T.RandomCrop(16, padding=2),
        T.RandomTranslate(6),
        T.RandomResizedCrop(size=16),
        T.RandomRotation(90),
        T.RandomAffine(40, (0.2, 0.2), (0.7, 1.3), (-20, 20, -20, 20), "bilinear"),
        T.Cutout(10),
        T.RandomErasing(),
    ) | {
        "two flips": on_image(T.RandomHorizontalFlip(), T.Cutout(10), T.RandomHorizontalFlip()),
        # The last step multiplies by 100, so that the noise itself shows in the summary.
        "erasing with noise": on_image(
            T.NormalizeImage(128, 64), T.RandomErasing(0.8, value="random"), T.NormalizeImage(0, 0.01, scale=1)
        ),
    }


def colour_cases():
    return each_alone(
        T.ColorJitter(0.5, 0.5, 0.5, 0.2),
        T.RandomBrightness(0.6),
        T.RandomContrast(0.9),
        T.RandomSaturation(0.9),
        T.RandomGrayscale(0.5),
        T.RandomInvert(),
        T.RandomSolarize(100),
        T.RandomPosterize(2),
        T.RandomAutocontrast(),
        T.RandomEqualize(),
        T.RandomAdjustSharpness(5),
        T.GaussianBlur(5, (0.1, 1.2)),
    ) | {"fused colours": on_image(T.ColorJitter(0.4, 0.4), T.RandomGrayscale(0.3), T.RandomInvert())}


def policy_cases():
    nested = T.RandomApply([T.RandomChoice([T.RandomInvert(), T.Cutout(12)]), T.RandomVerticalFlip()], 0.7)
    return each_alone(
        T.RandAugment(magnitude=15),
        T.TrivialAugmentWide(),
        T.AutoAugment(),
        T.RandomApply([T.ColorJitter(0.6)]),
        T.RandomChoice([T.RandomInvert(1), T.RandomVerticalFlip(1), T.Cutout(12)], [1, 2, 3]),
    ) | {
        "cifar10 policy": on_image(T.AutoAugment("cifar10")),
        "svhn policy": on_image(T.AutoAugment("svhn")),
        "nested containers": on_image(T.RandomInvert(), nested, T.RandomInvert()),
    }


def decoder_cases():
    crop, fork = D.RandomResizedCropRGBImageDecoder, D.RandomResizedCropRGBImageDecoder(16)
    shared = crop(48, (0.3, 1.0)), [T.RandomHorizontalFlip()]
    return {
        "image": PipelineSpec("image", crop(16)),
        "jpeg": PipelineSpec("jpeg", fork, [T.RandomVerticalFlip()]),
        "fork": PipelineSpec(fork, transforms=[T.RandomVerticalFlip()]),
        "first view": PipelineSpec("jpeg", *shared),
        "second view": PipelineSpec("jpeg", *shared),
        "fused flip": PipelineSpec("jpeg", crop(16), [T.RandomHorizontalFlip(), T.NormalizeImage(0, 1, scale=1)]),
        "window": PipelineSpec("tokens", D.RandomWindowDecoder(2)),
        "aligned window": PipelineSpec("tokens", D.RandomWindowDecoder(2)),
        "independent window": PipelineSpec("tokens", D.RandomWindowDecoder(2, independent=True)),
    }


def following_cases():
    moves = [T.RandomHorizontalFlip(), T.RandomApply([T.RandomRotation(30)]), T.RandomCrop(20, padding=2)]
    return {
        "leader": PipelineSpec("image", D.RandomResizedCropRGBImageDecoder(SIDE, (0.4, 1.0)), moves),
        "mask": PipelineSpec("mask", D.MaskDecoder("leader")),
        "boxes": PipelineSpec("boxes", D.BoxDecoder("leader")),
        "box labels": PipelineSpec("boxes", D.BoxLabelDecoder("leader")),
        "valid boxes": PipelineSpec("boxes", D.BoxValidDecoder("leader")),
    }


def mixing_cases():
    def mix(kind, name):
        return kind(num_classes=CLASSES, labels=f"{name} labels")

    mixers = {
        "MixUp": mix(T.MixUp, "MixUp"),
        "CutMix": mix(T.CutMix, "CutMix"),
        "either": T.RandomChoice([mix(T.MixUp, "either"), mix(T.CutMix, "either")]),
        "sometimes": T.RandomApply([mix(T.MixUp, "sometimes")], 0.7),
    }
    cases = {name: on_image(mixer) for name, mixer in mixers.items()}
    cases |= {f"{name} labels": PipelineSpec("label", D.IntDecoder(), [T.Squeeze()]) for name in mixers}
    for name, same_lambda in {"one share": True, "many shares": False}.items():
        cases[name] = on_image(T.ImageMixup(1.0, same_lambda))
        cases[f"{name} labels"] = PipelineSpec("label", D.IntDecoder(), [T.LabelMixup(1.0, same_lambda)])
    return cases


def user_cases():
    operations = ContextDraws(), PythonContextDraws(), GlobalDraws(), PerSampleGlobalDraws()
    return each_alone(*operations, UsersFlip(), UsersJitter(0.6), T.PythonTransform(dim_with_rng)) | {
        "subclass of a decoder": PipelineSpec("image", UsersCropDecoder(16)),
        "compiled_transform": on_image(T.compiled_transform(paint_channels)),
        "torch on each sample": on_image(T.PythonTransform(Dim())),
        "ModuleWrapper": on_image(T.ToTensor(), T.ModuleWrapper(Dim())),
        "bare module": on_image(T.ToTensor(), Dim()),
    }


def ffcv_cases():
    crop = ffcv.fields.decoders.RandomResizedCropRGBImageDecoder
    return {
        "image": PipelineSpec("image", crop((16, 16)), [ffcv.transforms.RandomHorizontalFlip()]),
        "jpeg": PipelineSpec("jpeg", crop((16, 16))),
        "extended decoder": PipelineSpec("image", ExtendedCropDecoder((16, 16))),
    }


def choose_box(height, width, index):
    return np.random.randint(height - 8), random.randrange(width - 8), 8, 8


def size_cases():
    return {
        "native crop": PipelineSpec("image", D.RandomCropRGBImageDecoder(12)),
        "custom crop": PipelineSpec("image", D.CustomCropRGBImageDecoder(8, choose_box)),
        "shortest side": PipelineSpec("image", D.ShortestSideRGBImageDecoder((12, 16, 20), multiple_of=20)),
        "bucket": PipelineSpec("image", D.BucketRGBImageDecoder(random_crop=True)),
        "scale jitter": on_image(T.ScaleJitter((SIDE, SIDE), (0.4, 2)), T.FixedSizeCrop(16)),
        "zoom-out": on_image(T.RandomZoomOut(), T.Resize((16, 16))),
    }


def detection_cases():
    moves = [T.RandomIoUCrop(), T.Resize((16, 16))]
    return {
        "IoU crop": on_image(*moves),
        "boxes": PipelineSpec("boxes", D.BoxDecoder("IoU crop")),
        "Mosaic": on_image(T.Mosaic()),
    }


def compose_cases():
    compose = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.AugMix(), v2.PILToTensor()])
    decoder, *steps = T.from_torchvision(compose)
    return {"from_torchvision": PipelineSpec("image", decoder, steps)}


def video_cases():
    crop = D.RandomResizedCropRGBImageDecoder(16)
    return {
        "clip": PipelineSpec("video", D.ClipDecoder(crop, 2, stride=3), [T.RandomHorizontalFlip()]),
        "frames": PipelineSpec("video", D.FrameNumberDecoder("clip")),
        "even clip": PipelineSpec("video", D.ClipDecoder(num_frames=3, evenly=True)),
        "even frames": PipelineSpec("video", D.FrameNumberDecoder("even clip")),
        "captions": PipelineSpec("captions", D.RandomCaptionDecoder()),
    }


#: Each group of cases is one loader.
GROUPS = {
    "geometry": geometry_cases,
    "colour": colour_cases,
    "policies": policy_cases,
    "decoders": decoder_cases,
    "following": following_cases,
    "mixing": mixing_cases,
    "users": user_cases,
    "ffcv": ffcv_cases,
    "sizes": size_cases,
    "detection": detection_cases,
    "compose": compose_cases,
    "videos": video_cases,
}
