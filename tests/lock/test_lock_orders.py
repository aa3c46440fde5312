"""A seed gives the samples in the same order, and in the same batches, as it did in the release."""

import itertools
import random
import warnings

import numpy as np
import pytest
from lock_records import SEQUENCES, as_text, recorded
from support import write
from torch.utils import data

import stoker.ffcv_compat as ffcv
from stoker import (
    AspectBucketOrder,
    BucketedOrder,
    ClassBalancedOrder,
    Dataset,
    DatasetWriter,
    Loader,
    Mix,
    OrderOption,
    RepeatedOrder,
    TokenRows,
    WeightedOrder,
    merge_datasets,
)
from stoker.fields import ImageField, IntField
from stoker.fields.decoders import BucketRGBImageDecoder

SAMPLES = range(50)
WEIGHTS = [index % 5 for index in SAMPLES]
SUBSET = [*range(47, 5, -2), 9, 9, 2]


class GlobalShuffle:
    """A user's sampler that draws from the global generators, which the loader seeds while it runs."""

    def __len__(self):
        return 30

    def __iter__(self):
        return iter([*np.random.randint(0, 50, 15).tolist(), *(int(50 * random.random()) for _ in range(15))])


#: The loader's arguments for each order. They are functions because a sampler may keep state.
ORDERS = {
    "sequential": lambda: {"order": OrderOption.SEQUENTIAL},
    "random": lambda: {"order": OrderOption.RANDOM},
    "quasi-random": lambda: {"order": OrderOption.QUASI_RANDOM},
    "weighted": lambda: {"order": WeightedOrder(WEIGHTS)},
    "weighted, 31 samples": lambda: {"order": WeightedOrder(WEIGHTS, num_samples=31)},
    "class-balanced": lambda: {"order": ClassBalancedOrder()},
    "repeated": lambda: {"order": RepeatedOrder()},
    "repeated, 41 samples": lambda: {"order": RepeatedOrder(2, num_samples=41)},
    "bucketed": lambda: {"order": BucketedOrder("tokens")},
    "bucketed in small pools": lambda: {"order": BucketedOrder("label", pool=2)},
}
SAMPLERS = {
    "RandomSampler": lambda: {"sampler": data.RandomSampler(SAMPLES)},
    "WeightedRandomSampler": lambda: {"sampler": data.WeightedRandomSampler(WEIGHTS, 31)},
    "SubsetRandomSampler": lambda: {"sampler": data.SubsetRandomSampler(SUBSET)},
    "BatchSampler": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(SAMPLES), 7, False)},
    "a user's sampler": lambda: {"sampler": GlobalShuffle()},
}


def index_loader(path=SEQUENCES, kind=Loader, **options):
    """A loader whose batches end with the samples' indices."""
    defaults = {"seed": 7, "num_workers": 1, "with_indices": True}
    return kind(path, **defaults | ({} if "batch_sampler" in options else {"batch_size": 6}) | options)


def batches_of(loader):
    """One pass, with a bar between the batches."""
    return " | ".join(as_text(batch[-1]) for batch in loader)


def epochs_of(loader):
    """Two epochs in a row, and then one that is chosen."""
    epochs = {f"epoch {epoch}": batches_of(loader) for epoch in (0, 1)}
    loader.set_epoch(1000)
    return epochs | {"epoch 1000": batches_of(loader)}


def ranks_of(arguments, **options):
    loaders = [index_loader(rank=rank, world_size=3, **arguments(), **options) for rank in range(3)]
    return {f"rank {loader.rank}": batches_of(loader) for loader in loaders}


def sequences_of(name):
    arguments = (ORDERS | SAMPLERS)[name]
    result = {"alone": epochs_of(index_loader(**arguments())), "padded ranks": ranks_of(arguments)}
    result["seed 0"] = batches_of(index_loader(seed=0, **arguments()))
    result["a large seed"] = batches_of(index_loader(seed=2**40 + 1, **arguments()))
    if name != "BatchSampler":
        result["ranks with drop_last"] = ranks_of(arguments, drop_last=True)
    result["unpadded ranks"] = ranks_of(arguments, pad=False)
    if name in ORDERS:
        result["indices"] = epochs_of(index_loader(indices=SUBSET, **arguments()))
        result["indices on ranks"] = ranks_of(arguments, indices=SUBSET)
    return result


def distributed_sampler(folder):
    samplers = [data.DistributedSampler(SAMPLES, 3, rank, seed=5) for rank in range(3)]
    return {f"rank {sampler.rank}": epochs_of(index_loader(sampler=sampler)) for sampler in samplers}


def long_sampler(folder):
    """The loader seeds the global generators again while a long epoch runs, so the end of one is recorded."""
    loader = index_loader(sampler=data.RandomSampler(SAMPLES, True, 2500), batch_size=500)
    return [as_text(batch[-1][-12:]) for batch in loader]


def ffcv_orders(folder):
    loaders = {order.name: index_loader(kind=ffcv.Loader, order=order) for order in map(OrderOption, (1, 2, 3))}
    return {name: [as_text(loader.first_traversal_order), batches_of(loader)] for name, loader in loaders.items()}


def large_dataset(folder):
    """The quasi-random order moves runs of samples, and takes from more places at once, only in a large dataset."""
    part = write(folder / "part.stoker", {"label": IntField()}, [(n % 10,) for n in range(25_000)])
    result = {}
    for copies, order in itertools.product((1, 8), ("random", "quasi-random")):
        for name, indices in {"all": None, "every third": np.arange(0, 25_000 * copies, 3)}.items():
            loader = index_loader([part] * copies, batch_size=8192, indices=indices, **ORDERS[order]())
            epoch = np.concatenate([batch[-1] for batch in loader])
            result[f"{order}, {name} of {25_000 * copies}"] = as_text([*epoch[:8], *epoch[8 :: len(epoch) // 16]])
    return result


def stand_ins(folder):
    """The samples that `skip_damaged` delivers in place of damaged ones."""
    contents = bytearray(SEQUENCES.read_bytes())
    for index in (3, 9, 10, 21, 33, 34, 47):
        contents[contents.index((1000 * index + np.arange(3)).astype("<i4").tobytes())] ^= 0xFF
    (folder / "damaged.stoker").write_bytes(contents)
    cases = {name: (ORDERS | SAMPLERS)[name]() for name in ("sequential", "random", "repeated", "RandomSampler")}
    cases |= {"indices": {"indices": SUBSET}, "rank 1 of 2": {"rank": 1, "world_size": 2}}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return {
            name: epochs_of(index_loader(folder / "damaged.stoker", skip_damaged=True, **options))
            for name, options in cases.items()
        }


def shuffled_files(folder):
    """The order in which the writer and `merge_datasets` store samples when they shuffle."""
    samples, fields = [(n,) for n in SAMPLES], {"n": IntField()}
    writer = DatasetWriter(folder / "written.stoker", fields, num_workers=1, progress=False)
    writer.from_indexed_dataset(samples, shuffle_indices=True, seed=7)
    source = write(folder / "source.stoker", fields, samples)
    merge_datasets(source, folder / "merged.stoker", shuffle=True, seed=7, progress=False)
    datasets = {name: Dataset(folder / f"{name}.stoker") for name in ("written", "merged")}
    return {name: as_text(dataset[index][0] for index in SAMPLES) for name, dataset in datasets.items()}


def aspect_buckets(folder):
    samples = [(np.zeros((4 + n % 3 * 2, 4 + n % 4, 3), np.uint8),) for n in SAMPLES]
    path = write(folder / "shapes.stoker", {"image": ImageField("raw")}, samples)

    def arguments():
        order = AspectBucketOrder(sizes=[(4, 4), (4, 8), (8, 4)])
        return {"path": path, "order": order, "pipelines": {"image": [BucketRGBImageDecoder()]}}

    return {"alone": epochs_of(index_loader(**arguments())), "padded ranks": ranks_of(arguments)}


def mixtures(folder):
    mix = Mix([(SEQUENCES, 1), (Dataset(SEQUENCES)[10:25], 2)], num_samples=60)
    return {name: epochs_of(index_loader(mix, **ORDERS[name]())) for name in ("sequential", "random", "quasi-random")}


def token_rows(folder):
    """Which documents each row holds, by the thousands of its tokens."""
    kinds = {"end to end": {}, "whole documents": {"whole_documents": True}}
    rows = {name: Dataset(TokenRows(SEQUENCES, "tokens", 32, **options)) for name, options in kinds.items()}
    return {name: [as_text(dict.fromkeys(row // 1000)) for (row,) in dataset] for name, dataset in rows.items()}


SPECIAL_CASES = [distributed_sampler, long_sampler, ffcv_orders, large_dataset, stand_ins, shuffled_files]
SPECIAL_CASES += [aspect_buckets, mixtures, token_rows]


def observe(folder):
    records = {name: sequences_of(name) for name in ORDERS | SAMPLERS}
    return records | {case.__name__: case(folder) for case in SPECIAL_CASES}


@pytest.mark.parametrize("name", ORDERS | SAMPLERS)
def test_an_order_gives_the_released_batches(name):
    assert sequences_of(name) == recorded("orders")[name]


@pytest.mark.parametrize("case", SPECIAL_CASES)
def test_a_special_case_gives_the_released_order(case, tmp_path):
    assert case(tmp_path) == recorded("orders")[case.__name__]
