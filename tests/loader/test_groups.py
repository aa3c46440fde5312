"""Small batches go through the engine in groups, and nothing but the speed shows it."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from support import MEAN, STD, picture, write
from support.documents import make_documents, write_documents

from stoker import BucketedOrder, CorruptDatasetError, Join, Loader, Mix, PipelineSpec, TokenRows, UsageError
from stoker.fields import ImageField, IntField, TextField, TorchTensorField
from stoker.fields import decoders as D
from stoker.loader.engine import groups
from stoker.loader.engine.batch_maker import PreparedEpoch
from stoker.transforms import MixUp, NormalizeImage, PythonTransform, RandomHorizontalFlip, ToTensor, ToTorchImage

COUNT = 90
DOCUMENTS = make_documents(np.random.default_rng(0).integers(4, 30, COUNT).tolist())


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("groups") / "documents.stoker", DOCUMENTS)


@pytest.fixture(scope="module")
def images(documents):
    fields = {"image": ImageField(codec="raw"), "label": IntField(), "text": TextField()}
    fields["embedding"] = TorchTensorField(torch.bfloat16, (3,))
    samples = [(picture(8, 8, n), n % 5, f"number {n}", torch.full((3,), n).bfloat16()) for n in range(COUNT)]
    return write(documents.with_name("images.stoker"), fields, samples)


@pytest.fixture
def sizes(monkeypatch):
    """The number of batches in each group that is made."""
    found, make = [], PreparedEpoch.make_group
    monkeypatch.setattr(PreparedEpoch, "make_group", lambda *given: found.append(len(given[1])) or make(*given))
    return found


def steps_of(source, **options):
    """All that a loop can see of two epochs, up to any error."""
    steps = []
    with Loader(source, 2, seed=0, with_indices=True, **options) as loader:
        try:
            for batch in itertools.chain.from_iterable(iter(loader) for _ in range(2)):
                values = [own if isinstance(own, list) else (own.dtype, own.tolist()) for own in batch]
                steps.append((values, loader.state_dict(), loader.stats().batches, loader.stats().samples))
        except CorruptDatasetError as error:
            steps.append((str(error), loader.state_dict()))
        return steps, sorted(loader.damaged)


@pytest.mark.parametrize("case", ["images", "rows", "lengths", "mixture", "sampler"])
def test_batches_and_states_are_those_made_singly(images, documents, sizes, case):
    mixed = [D.SimpleRGBImageDecoder(), RandomHorizontalFlip(), MixUp(num_classes=5), NormalizeImage(MEAN, STD)]
    window = PipelineSpec("tokens", D.RandomWindowDecoder(3))
    source, options = {
        "images": (Join(documents, images), {"pipelines": {"image": [*mixed, ToTorchImage(), ToTensor()]}}),
        "rows": (TokenRows(documents, "tokens", 16, offsets=True), {"order": "random", "rank": 1, "world_size": 2}),
        "lengths": (documents, {"order": BucketedOrder("tokens"), "pipelines": {"window": window}}),
        "mixture": (Mix([(Join(images, documents), 2), (Join(documents, images), 1)]), {"order": "quasi_random"}),
        "sampler": (documents, {"batch_sampler": [list(range(n, n + 1 + n % 7)) for n in range(40)]}),
    }[case]
    single = steps_of(source, batches_ahead=3, **options)
    assert not sizes
    assert steps_of(source, **options) == single and max(sizes) > 3


@pytest.mark.parametrize("skip_damaged", [False, True])
def test_damage_is_met_at_its_own_batch(documents, tmp_path, sizes, skip_damaged):
    data = bytearray(documents.read_bytes())
    for number in (61, 67, 88):
        data[data.index(np.array(DOCUMENTS[number], np.int32).tobytes())] ^= 1
    (path := tmp_path / "damaged.stoker").write_bytes(data)
    with warnings.catch_warnings(action="ignore"):
        steps, damaged = steps_of(path, skip_damaged=skip_damaged)
        assert (steps, damaged) == steps_of(path, skip_damaged=skip_damaged, batches_ahead=3) and max(sizes) > 3
    assert (len(steps), damaged) == ((COUNT, [61, 67, 88]) if skip_damaged else (31, []))


def test_tensors_do_not_share_a_storage(images, sizes):
    loader = Loader(images, 2, pipelines={"image": None, "text": None})
    assert {tensor.untyped_storage().nbytes() == tensor.nbytes for batch in loader for tensor in batch} == {True}
    assert max(sizes) > 3


def test_groups_keep_to_their_limits(documents, images, sizes, monkeypatch):
    def largest(source, batch_size=2, **options):
        sizes.clear()
        list(Loader(source, batch_size, **options))
        return max(sizes, default=1)

    assert largest(documents, os_cache=False) == 1
    assert largest(documents, pipelines={"number": [PythonTransform(np.negative)]}) == 1
    assert largest(images, pipelines={"text": [PythonTransform(str.upper)]}) == 1
    monkeypatch.setattr(groups, "_OUTPUT_BYTES", 8 * 8 * 3 * 6)
    only_images = {"label": None, "text": None, "embedding": None}
    assert [largest(images, batch_size, pipelines=only_images) for batch_size in (2, 3, 4)] == [3, 2, 1]


def test_a_first_batch_starts_no_group_and_closing_ends_one_midway(documents, sizes):
    with Loader(documents, 1) as loader:
        batches = iter(loader)
        next(batches)
        assert not sizes
        *_, (number, tokens) = itertools.islice(batches, 20)
    with pytest.raises(UsageError, match="is closed"):
        next(batches)
    assert (number.item(), tokens.tolist()) == (20, [DOCUMENTS[20]])
