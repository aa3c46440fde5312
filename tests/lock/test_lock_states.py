"""A state that the release saved resumes with the same batches, and with the same random draws in them."""

import itertools

import pytest
from lock_records import as_text, recorded
from test_lock_orders import ORDERS, SAMPLERS, SUBSET, index_loader

from stoker.fields.decoders import RandomWindowDecoder

LOADERS = ORDERS | SAMPLERS
LOADERS["random, with indices"] = lambda: {**ORDERS["random"](), "indices": SUBSET}
LOADERS["random, rank 1 of 2"] = lambda: {**ORDERS["random"](), "rank": 1, "world_size": 2}
#: The number of batches of the second epoch that were delivered when the state was saved. None is all of them.
MOMENTS = {"within an epoch": 2, "at an epoch's end": None}


def window_loader(name, **options):
    """It delivers one token from a random place in each sample: 1000 times the sample's index, plus that place."""
    return index_loader(pipelines={"label": None, "tokens": [RandomWindowDecoder(1)]}, **LOADERS[name]() | options)


def resumed(name, state, **options):
    """Two passes of a new loader from the state. The loader has another seed, which the state must replace."""
    loader = window_loader(name, seed=999, **options)
    loader.load_state_dict(state)
    return [" | ".join(as_text(batch[0][:, 0]) for batch in loader) for _ in range(2)]


def observe(folder):
    records = {name: {} for name in LOADERS}
    for name, (moment, steps) in itertools.product(LOADERS, MOMENTS.items()):
        loader = window_loader(name)
        list(loader)
        list(itertools.islice(loader, steps))
        state = loader.state_dict()
        records[name][moment] = {"state": state, "passes": resumed(name, state)}
    return records


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("name", LOADERS)
def test_a_released_state_resumes_with_the_released_batches(name, moment):
    record = recorded("states")[name][moment]
    assert resumed(name, record["state"]) == record["passes"]


@pytest.mark.parametrize("name", ["random", "quasi-random", "weighted", "RandomSampler"])
def test_a_released_state_resumes_with_another_batch_size(name):
    record = recorded("states")[name]["within an epoch"]
    passes = resumed(name, record["state"], batch_size=5)
    assert [text.replace(" |", "") for text in passes] == [text.replace(" |", "") for text in record["passes"]]
