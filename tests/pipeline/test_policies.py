"""RandAugment, TrivialAugmentWide and AutoAugment against torchvision on PIL images."""

import collections
import itertools

import numpy as np
import pytest
from support import load, picture, write, write_images
from support.augmenting import as_pil, assert_close, augment
from torchvision.transforms import v2

from stoker import Loader, PipelineError, UsageError
from stoker.fields import ImageField, MaskField
from stoker.pipeline.transforms.policies import Augmentation
from stoker.transforms import (
    AutoAugment,
    ColorJitter,
    GaussianBlur,
    RandAugment,
    RandomApply,
    RandomErasing,
    RandomHorizontalFlip,
    TrivialAugmentWide,
)

HEIGHT, WIDTH = 30, 37
FILL = (124, 116, 104)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    image = picture(HEIGHT, WIDTH)
    return write_images(tmp_path_factory.mktemp("policies") / "image.stoker", [image]), image


def outcomes(policy, name, level, bins):
    """The equally likely (name, magnitude) pairs of one of torchvision's moves."""
    magnitudes, is_signed = policy._AUGMENTATION_SPACE[name]
    values = magnitudes(bins, HEIGHT, WIDTH)
    magnitude = 0.0 if values is None else float(values[level])
    return [(name, magnitude), (name, -magnitude if is_signed else magnitude)]


def played(policy, image, moves):
    result = as_pil(image)
    for name, magnitude in moves:
        result = policy._apply_image_or_video_transform(result, name, magnitude, policy.interpolation, policy._fill)
    return np.asarray(result).reshape(image.shape)


def assert_drawn_from(found, policy, image, chances):
    """Each image is torchvision's for one of these sequences of moves, and each comes as often as it should."""
    expected = collections.defaultdict(float)
    for moves, chance in chances:
        expected[played(policy, image, moves).tobytes()] += chance * len(found)
    numbers = {pixels: number for number, pixels in enumerate(expected)}
    candidates = np.stack([np.frombuffer(pixels, np.uint8) for pixels in expected]).astype(np.int16)
    counts = np.zeros(len(expected))
    for pixels, count in collections.Counter(drawn.tobytes() for drawn in found).items():
        if pixels not in numbers:
            errors = np.abs(candidates - np.frombuffer(pixels, np.uint8)).mean(axis=1)
            assert errors.min() < 1
            numbers[pixels] = errors.argmin()
        counts[numbers[pixels]] += count
    means = np.array(list(expected.values()))
    assert not counts[means == 0].any()
    chi_square, freedom = ((counts - means)[means > 0] ** 2 / means[means > 0]).sum(), (means > 0).sum() - 1
    assert chi_square < freedom + 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize(("num_ops", "magnitude"), [(1, 9), (1, 30), (2, 9), (0, 9)])
def test_rand_augment_draws_torchvisions_results(stored, num_ops, magnitude):
    path, image = stored
    policy = v2.RandAugment(fill=FILL)
    moves = [move for name in policy._AUGMENTATION_SPACE for move in outcomes(policy, name, magnitude, 31)]
    chances = [(sequence, len(moves) ** -num_ops) for sequence in itertools.product(moves, repeat=num_ops)]
    found = augment(path, [RandAugment(num_ops, magnitude, fill=FILL)], 6000)
    if num_ops:
        assert_drawn_from(found, policy, image, chances)
    else:
        assert (found == image).all()


def test_trivial_augment_draws_torchvisions_results(stored):
    path, image = stored
    policy = v2.TrivialAugmentWide()
    space = itertools.product(policy._AUGMENTATION_SPACE, range(31))
    moves = [move for name, level in space for move in outcomes(policy, name, level, 31)]
    chances = [([move], 1 / len(moves)) for move in moves]
    assert_drawn_from(augment(path, [TrivialAugmentWide()], 8000), policy, image, chances)


@pytest.mark.parametrize("learned", list(v2.AutoAugmentPolicy))
def test_auto_augment_draws_torchvisions_results(stored, learned):
    path, image = stored
    policy = v2.AutoAugment(learned)

    def ways(name, probability, level):
        return [([], 1 - probability), *[([move], probability / 2) for move in outcomes(policy, name, level, 10)]]

    chances = [
        (first + second, first_chance * second_chance / 25)
        for pair in policy._policies
        for (first, first_chance), (second, second_chance) in itertools.product(*[ways(*move) for move in pair])
    ]
    assert_drawn_from(augment(path, [AutoAugment(learned)], 6000), policy, image, chances)


class OneMove(RandAugment):
    def __init__(self, move, **options):
        super().__init__(num_ops=1, **options)
        self.move = move

    def _sequences(self, height, width):
        return [[self.move]]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("interpolation", [v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC])
def test_geometric_moves_take_the_interpolation_and_the_fill(tmp_path, channels, interpolation):
    image = picture(HEIGHT, WIDTH, channels=channels)
    path = write_images(tmp_path / "image.stoker", [image], mode="RGB" if channels == 3 else "L")
    policy = v2.RandAugment(interpolation=interpolation, fill=77)
    for name, magnitude in [("ShearX", 0.23), ("ShearY", 0.11), ("TranslateX", 5.7), ("Rotate", 21.0)]:
        found = load(path, [OneMove(Augmentation(name, magnitude), interpolation=interpolation, fill=77)])
        both = [played(policy, image, [(name, signed)]) for signed in (magnitude, -magnitude)]
        nearer = min(both, key=lambda expected: np.abs(found[0].astype(int) - expected).sum())
        assert_close(found, nearer[None], mean=0.3, what=name)


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        (RandAugment, {"magnitude": 31}, "magnitude.*0 to 30, not 31"),
        (RandAugment, {"num_ops": -1}, "num_ops.*-1"),
        (RandAugment, {"interpolation": "lanczos"}, "interpolation.*lanczos"),
        (TrivialAugmentWide, {"num_magnitude_bins": 1}, "num_magnitude_bins.*not 1"),
        (TrivialAugmentWide, {"fill": 256}, "fill.*256"),
        (AutoAugment, {"policy": "mnist"}, "policy.*mnist"),
    ],
)
def test_a_bad_argument_is_named_with_its_policy(policy, arguments, message):
    with pytest.raises(UsageError, match=f"{policy.__name__}.*{message}"):
        policy(**arguments)


def test_masks_follow_colour_transforms_but_not_a_policy(tmp_path):
    mask = picture(HEIGHT, WIDTH, 1)[..., 0]
    path = write(
        tmp_path / "masks.stoker", {"mask": MaskField(), "image": ImageField()}, [(mask, picture(HEIGHT, WIDTH))]
    )
    colour = [RandomApply([ColorJitter(0.4), RandomHorizontalFlip(1)], p=1), GaussianBlur(3), RandomErasing(1)]
    assert np.array_equal(load(path, colour)[0], mask[:, ::-1])
    with pytest.raises(PipelineError, match="cannot follow 'image' past RandAugment"):
        load(path, [RandAugment()])


def test_a_fill_for_other_channels_is_refused(stored):
    with pytest.raises(PipelineError, match=r"RandAugment.*2 levels.*3 channels"):
        Loader(stored[0], pipelines={"image": [RandAugment(fill=(1, 2))]})
