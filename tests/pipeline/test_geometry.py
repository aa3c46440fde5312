"""The geometric transforms, with the masks and boxes that follow them, against torchvision's v2 transforms."""

import numpy as np
import pytest
import torch
from support import MEAN, STD, load, picture, write_images
from support.geometry import (
    IGNORE,
    assert_boxes_match,
    distance,
    load_scenes,
    scene,
    through_torchvision,
    write_scenes,
)
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker import Loader, PipelineError, UsageError
from stoker.transforms import (
    CenterCrop,
    NormalizeImage,
    Pad,
    RandomAffine,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRotation,
    RandomTranslate,
    RandomVerticalFlip,
    Resize,
    ToTensor,
    ToTorchImage,
)

pytestmark = pytest.mark.filterwarnings("error::numba.NumbaWarning")

HEIGHT, WIDTH = 45, 62
SCENES = [scene(HEIGHT, WIDTH, seed, count=seed % 4) for seed in range(8)]
OUR_DRAWS, THEIR_DRAWS = 8000, 800
# Samples of these sizes from one distribution lie further apart once in about 4,000 times.
MOST_DISTANCE = 0.078


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("geometry") / "scenes.stoker", SCENES)


def twin(kind, options):
    if "fill" in options or kind in (Pad, RandomCrop, RandomRotation, RandomAffine):
        options = {**options, "fill": {tv_tensors.Mask: IGNORE, "others": options.get("fill", 0)}}
    if "interpolation" in options:  # Older releases take no names.
        options = {**options, "interpolation": v2.InterpolationMode(options["interpolation"])}
    return getattr(v2, kind.__name__)(**options)


FIXED = [
    (RandomVerticalFlip, {"p": 1}),
    (RandomVerticalFlip, {"p": 0}),
    (RandomHorizontalFlip, {"p": 1}),
    (CenterCrop, {"size": (20, 33)}),
    (CenterCrop, {"size": (42, 57)}),
    (Pad, {"padding": 3}),
    (Pad, {"padding": (1, 20), "fill": (9, 99, 199)}),
    (Pad, {"padding": (-4, 2, 4, -7), "fill": 80}),
    *[(Pad, {"padding": (5, 0, 2, 9), "padding_mode": mode}) for mode in ("edge", "reflect", "symmetric")],
    (RandomCrop, {"size": (HEIGHT + 4, WIDTH + 2), "padding": (1, 2), "fill": 7}),
    (Resize, {"size": 30}),
    (Resize, {"size": [100], "max_size": 120, "interpolation": "bicubic"}),
    (Resize, {"size": None, "max_size": 41}),
    (Resize, {"size": (71, 19), "interpolation": v2.InterpolationMode.NEAREST}),
    (RandomResizedCrop, {"size": (32, 40), "scale": (2, 2), "ratio": (1, 1)}),
    (RandomRotation, {"degrees": (23, 23)}),
    (RandomRotation, {"degrees": (-70, -70), "interpolation": "bilinear", "center": (20, 11), "fill": (1, 2, 250)}),
    (RandomRotation, {"degrees": (90, 90), "expand": True}),
    (RandomAffine, {"degrees": (10, 10), "scale": (1.3, 1.3), "shear": (8, 8, -12, -12), "interpolation": "bilinear"}),
    (RandomAffine, {"degrees": (-5, -5), "scale": (0.7, 0.7), "center": (9, 30), "interpolation": "bicubic"}),
]


@pytest.mark.parametrize(("kind", "options"), FIXED, ids=lambda value: getattr(value, "__name__", None))
def test_fixed_parameters_give_what_torchvision_gives(path, kind, options):
    with_boxes, is_warp = "padding_mode" not in options, kind in (RandomRotation, RandomAffine)
    got = load_scenes(path, [kind(**options)], with_boxes)
    for index, (image, mask, boxes) in enumerate(SCENES):
        expected = through_torchvision(twin(kind, options), image, mask, boxes if with_boxes else None)
        assert got["image"][index].shape == expected[0].shape
        error = np.abs(got["image"][index].astype(int) - expected[0]).mean()
        assert error < 0.5 if is_warp or kind in (Resize, RandomResizedCrop) else error == 0
        if not options.get("expand"):  # There, torchvision gives a mask another size than its PIL image.
            assert (got["mask"][index] != expected[1]).mean() <= (0.001 if is_warp else 0)
        if with_boxes:
            assert_boxes_match(got, index, expected[2])


def test_expand_has_pillows_size_and_pixels(path):
    got = load_scenes(path, [RandomRotation((31, 31), expand=True, fill=IGNORE)])
    for index, (image, mask, _) in enumerate(SCENES):
        for name, given in (("image", image), ("mask", mask)):
            expected = v2.functional.rotate(v2.functional.to_pil_image(given), 31, expand=True, fill=IGNORE)
            assert (got[name][index] != np.asarray(expected)).mean() < 0.002


def test_center_crop_pads_a_smaller_image(path):
    expected = through_torchvision(v2.CenterCrop((50, 31)), *SCENES[3])
    got = load_scenes(path, [CenterCrop((50, 31))])
    assert np.array_equal(got["image"][3], expected[0])
    assert_boxes_match(got, 3, expected[2])


def test_a_chain_of_steps_gives_what_torchvision_gives(path):
    steps = [FIXED[number] for number in (6, 2, 13, 0, 17, 3)]
    got = load_scenes(path, [kind(**options) for kind, options in steps])
    for index, sample in enumerate(SCENES):
        expected = through_torchvision(v2.Compose([twin(*step) for step in steps]), *sample)
        assert np.abs(got["image"][index].astype(int) - expected[0]).mean() < 1
        assert (got["mask"][index] != expected[1]).mean() < 0.003
        assert_boxes_match(got, index, expected[2])


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """One small box, whose fate shows what was drawn."""
    image, mask, _ = scene(24, 32, 0)
    sample = image, mask, {"boxes": [[13, 9, 17, 14]], "labels": [1]}
    return write_scenes(tmp_path_factory.mktemp("probe") / "probe.stoker", [sample]), sample


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (RandomVerticalFlip, {"p": 0.3}),
        (RandomCrop, {"size": (22, 28), "padding": (1, 2, 3, 0)}),
        (RandomCrop, {"size": (27, 30), "pad_if_needed": True}),
        (RandomResizedCrop, {"size": 16, "scale": (0.5, 1)}),
        (RandomRotation, {"degrees": (-10, 40), "center": (3, 2)}),
        (RandomAffine, {"degrees": 30, "center": (5, 5)}),
        (RandomAffine, {"degrees": 0, "translate": (0.1, 0.3)}),
        (RandomAffine, {"degrees": 0, "scale": (0.6, 1.5)}),
        (RandomAffine, {"degrees": 0, "shear": (-5, 20, -25, 0), "center": (5, 5)}),
        (RandomAffine, {"degrees": 20, "translate": (0.1, 0.1), "scale": (0.8, 1.2), "shear": 15}),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_parameters_have_torchvisions_distribution(probe, kind, options):
    path, (_, mask, boxes) = probe
    got = load_scenes(path, [kind(**options)], indices=[0] * OUR_DRAWS, batch_size=500)["boxes"][:, 0]
    box = tv_tensors.BoundingBoxes(torch.tensor(boxes["boxes"]).float(), format="xyxy", canvas_size=mask.shape)
    torch.manual_seed(0)
    transform = twin(kind, options)
    expected = np.concatenate([transform(box) for _ in range(THEIR_DRAWS)])
    expected[(expected[:, 2:] <= expected[:, :2]).any(axis=1)] = 0
    # The corners, the sides, and a mix that would show draws that depend on each other.
    for weights in (*np.eye(4), (-1, 0, 1, 0), (0, -1, 0, 1), (1, -1, 0, 0)):
        assert distance(got @ weights, expected @ weights) < MOST_DISTANCE


def test_random_translate_shifts_by_each_amount_and_fills(probe):
    path, (image, mask, _) = probe
    got = load_scenes(path, [RandomTranslate(2, (1, 2, 3))], indices=[0] * 300)
    shifts = (got["boxes"][:, 0, :2] - (13, 9)).astype(int)
    assert {tuple(shift) for shift in shifts} == {(x, y) for x in range(-2, 3) for y in range(-2, 3)}
    padded = through_torchvision(twin(Pad, {"padding": 2, "fill": (1, 2, 3)}), image, mask)
    for index, (x, y) in enumerate(shifts):
        assert np.array_equal(got["image"][index], padded[0][2 - y : 26 - y, 2 - x : 34 - x])
        assert np.array_equal(got["mask"][index], padded[1][2 - y : 26 - y, 2 - x : 34 - x])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_may_be_wider_than_the_image(tmp_path, mode):
    image = picture(3, 2, channels=1)
    path = write_images(tmp_path / "a.stoker", [image] * 60, mode="L")
    padded = np.pad(image, ((7, 7), (7, 7), (0, 0)), mode)
    assert np.array_equal(load(path, [Pad(7, padding_mode=mode)])[0], padded)
    windows = {padded[y : y + 2, x : x + 2].tobytes() for y in range(16) for x in range(15)}
    assert {crop.tobytes() for crop in load(path, [RandomCrop(2, 7, padding_mode=mode)])} <= windows


def test_whole_pixels_move_in_any_type_and_layout(path):
    finish = [NormalizeImage(MEAN, STD, np.float32), ToTorchImage(channels_last=False), ToTensor()]
    plain = torch.from_numpy(load(path, finish))
    got = load(path, [*finish[:2], Keep(), Pad((2, 1), fill=(-1.5, 0, 2)), RandomVerticalFlip(1), ToTensor()])
    assert np.array_equal(got, v2.functional.pad(plain, [2, 1], fill=[-1.5, 0, 2]).flip(2))


class Keep(RandomVerticalFlip):
    """A subclass with code of its own, which nothing is moved ahead of."""

    keeps_geometry = True

    def generate_code(self):
        self.p = 0
        return super().generate_code()


def test_results_do_not_depend_on_threads_or_batches(path):
    def run(**options):
        operations = [
            RandomCrop(40, 3),
            RandomVerticalFlip(),
            RandomRotation(30, "bilinear"),
            RandomAffine(10, (0.1, 0.1), (0.9, 1.1), 5),
            RandomTranslate(3),
            RandomResizedCrop(size=33),
        ]
        return load_scenes(path, operations, **options)

    first, second, other = run(batch_size=8, num_workers=1), run(batch_size=3, num_workers=4), run(seed=1)
    assert all(np.array_equal(first[name], second[name]) for name in first)
    assert not np.array_equal(first["image"], other["image"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomVerticalFlip(1.5), "RandomVerticalFlip.*1.5"),
        (lambda: RandomCrop(0), "RandomCrop.*size.*0"),
        (lambda: Pad((1, 2, 3)), r"Pad.*\(1, 2, 3\)"),
        (lambda: Pad(1, padding_mode="wrap"), "Pad.*'wrap'"),
        (lambda: Pad(1, fill={"others": 0}), "MaskDecoder"),
        (lambda: Resize(8, "lanczos"), "Resize.*'lanczos'"),
        (lambda: Resize(8, max_size=8), "Resize.*max_size.*8"),
        (lambda: Resize(8, antialias=False), "Resize.*antialias"),
        (lambda: RandomResizedCrop(224), "size=224"),
        (lambda: RandomRotation(-3), "RandomRotation.*-3"),
        (lambda: RandomRotation(3, expand=True), "RandomRotation.*one angle"),
        (lambda: RandomRotation(3, fill="white"), "RandomRotation.*'white'"),
        (lambda: RandomAffine(0, translate=(0, 2)), "RandomAffine.*translate.*2"),
        (lambda: RandomAffine(0, scale=(0, 1)), r"RandomAffine.*scale.*\(0, 1\)"),
        (lambda: RandomAffine(0, shear=90), "RandomAffine.*shear.*90"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        ([RandomCrop(50, 1)], r"RandomCrop.*\(50, 50\).*\(47, 64\).*pad_if_needed"),
        ([Pad(-30)], "Pad.*leaves nothing"),
        ([Pad(1, fill=300)], "Pad.*300"),
        ([RandomRotation(3, fill=256)], "RandomRotation.*256"),
        ([Pad(1, fill=(1, 2))], "Pad.*2 values.*3 channels"),
        ([RandomRotation(1, fill=(1, 2))], "RandomRotation.*3 channels"),
        ([NormalizeImage(MEAN, STD, np.float32), Resize(9)], "Resize.*float32.*before NormalizeImage"),
    ],
)
def test_an_image_that_does_not_suit_is_refused_at_construction(path, operations, message):
    with pytest.raises(PipelineError, match=message):
        Loader(path, pipelines={"image": operations, "mask": None, "boxes": None})
