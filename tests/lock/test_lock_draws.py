"""A seed gives each random operation the same draws as it did in the release.

Images are recorded as coarse summaries in pixel levels, and compared with a tolerance. That allows for the rounding
of another processor or of a retuned kernel, while another draw moves the summary much further.
"""

from functools import cache
from importlib import import_module

import numpy as np
import pytest
from draw_cases import COUNT, GROUPS, write_scenes
from lock_records import as_text, recorded

import stoker.ffcv_compat as ffcv
from stoker import AspectBucketOrder, Loader
from stoker import transforms as T
from stoker.fields import decoders as D

#: The loader's samples. The last two are repeats, which must get draws of their own.
INDICES = [*range(COUNT), 0, 0]
RECORDED_EPOCHS, OTHER_EPOCH = (0, 5), 1
#: In pixel levels: a level of rounding, which a later step may double, and the rounding of the record itself.
TOLERANCE = 3
CASES = [(group, name) for group, cases in GROUPS.items() for name in cases()]
#: The released operations that draw nothing.
NOT_RANDOM = """
    BytesDecoder CenterCropRGBImageDecoder FloatDecoder IntDecoder LengthDecoder NDArrayDecoder OffsetsDecoder
    PackedDecoder PaddedDecoder ResizeCenterCropRGBImageDecoder ResizeRGBImageDecoder SimpleRGBImageDecoder TextDecoder
    CenterCrop Convert MixupToOneHot NormalizeImage Pad Poison ReplaceLabel Resize Squeeze ToDevice ToTensor
    ToTorchImage View
    BoxAttributeDecoder FollowingImageDecoder FrameArrayDecoder FramePaddingDecoder FrameTimeDecoder GeometryDecoder
    InstanceMaskDecoder KeypointDecoder MultiHotDecoder PaddedRGBImageDecoder PatchRGBImageDecoder PixelMaskDecoder
"""


def summarise(name, batch):
    """A row of numbers for each sample, scaled so that one tolerance suits every kind of output."""
    values = np.asarray(batch).astype(np.float64)
    if name == "mask":
        values = values[..., None]
    elif name == "from_torchvision":
        values = np.moveaxis(values, 1, -1)
    elif values.ndim == 5:  # The frames of a clip count as more channels.
        values = np.concatenate(values.swapaxes(0, 1), axis=-1)
    if values.ndim < 4:
        # Boxes may be off by a third of a pixel, shares by 0.003, and whole numbers not at all.
        rows = values.reshape(len(values), -1)
        return rows * (1000 if np.asarray(batch).dtype.kind == "f" and name != "boxes" else 10)
    # Each channel's mean in each quarter of the image, and then the mean step between neighbouring pixels.
    count, height, width, channels = values.shape
    quarters = values.reshape(count, 2, height // 2, 2, width // 2, channels).mean(axis=(2, 4))
    roughness = np.abs(np.diff(values, axis=2)).mean(axis=(1, 2, 3))
    return np.column_stack([quarters.reshape(count, -1), roughness])


def run(group, path):
    """For each case of the group and each epoch, the summaries of the samples."""
    cases, kind = GROUPS[group](), ffcv.Loader if group == "ffcv" else Loader
    unused = dict.fromkeys(["image", "jpeg", "mask", "boxes", "tokens", "label"])
    if group == "videos":
        path, unused = path.with_name("videos.stoker"), {"video": None}
    options = {"order": AspectBucketOrder(sizes=[(8, 16)])} if group == "sizes" else {}
    loader = kind(path, 4, num_workers=2, seed=11, indices=INDICES, pipelines=unused | cases, as_dict=True, **options)
    results = {name: {} for name in cases}
    for epoch in (*RECORDED_EPOCHS, OTHER_EPOCH):
        loader.set_epoch(epoch)
        batches = list(loader)
        for name in cases:
            results[name][epoch] = np.concatenate([summarise(name, batch[name]) for batch in batches])
    return results


def observe(folder):
    path = write_scenes(folder)
    return {
        group: {
            name: {f"epoch {epoch}": [as_text(row) for row in epochs[epoch].round()] for epoch in RECORDED_EPOCHS}
            for name, epochs in run(group, path).items()
        }
        for group in GROUPS
    }


def released(group, name, epoch):
    return np.array([row.split() for row in recorded("draws")[group][name][f"epoch {epoch}"]], np.float64)


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    """A function that runs a group's loader the first time that a test asks for it."""
    path = write_scenes(tmp_path_factory.mktemp("draws"))
    return cache(lambda group: run(group, path))


@pytest.mark.parametrize(("group", "name"), CASES)
def test_an_operation_makes_the_released_draws(group, name, results_of):
    results = results_of(group)[name]
    for epoch in RECORDED_EPOCHS:
        np.testing.assert_allclose(results[epoch], released(group, name, epoch), rtol=0, atol=TOLERANCE)
    # A case locks something only if other draws would fail it clearly.
    assert np.abs(results[OTHER_EPOCH] - released(group, name, RECORDED_EPOCHS[0])).max() > 3 * TOLERANCE


def test_every_released_operation_that_draws_has_a_case():
    """An operation that a later release adds needs a case from the moment that its name is recorded."""
    specs = [spec for cases in GROUPS.values() for spec in cases().values()]
    used = {type(operation) for spec in specs for operation in (spec.decoder, *(spec.transforms or ()))}
    names = {name for _, name in CASES}
    uncovered = set()
    for path in recorded("api")["names"]:
        module, _, name = path.rpartition(".")
        if module in (T.__name__, D.__name__):
            thing = getattr(import_module(module), name)
            if not (thing in used if isinstance(thing, type) else name in names):
                uncovered.add(name)
    assert uncovered <= set(NOT_RANDOM.split())
