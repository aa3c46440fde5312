"""LitData or Mosaic Streaming, in a process of the peers' environment.

Both get the rows already cut, which is their best case, and read them shuffled from local files. Each is tried in all
the ways below, with several numbers of workers, and then runs with the fastest.
"""

from __future__ import annotations

import gc
import importlib.metadata
import itertools
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .workload import LENGTH, checksum, cut_rows, tokens_a_second

# Settings are tried on whole epochs of fewer documents, because an abandoned epoch leaves Mosaic's threads running.
_TRIAL_SHARE = 5

#: Ways to read, by name. Each is a function from the DataLoader's options to a loader.
Ways = dict[str, Callable[..., Any]]


def _litdata(folder: Path, documents: int, batch_size: int) -> Ways:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    item_loaders = {"TokensLoader": partial(TokensLoader, LENGTH), "default loader": lambda: None}
    for name, item_loader in item_loaders.items():
        if _needs_writing(folder / name):
            writer = Cache(str(folder / name), chunk_bytes="64MB", item_loader=item_loader())
            for index, row in enumerate(cut_rows(documents)):
                writer[index] = row
            writer.done()
            writer.merge()

    def build(name: str, **options: Any) -> Any:
        dataset = StreamingDataset(str(folder / name), item_loader=item_loaders[name](), shuffle=True)
        return StreamingDataLoader(dataset, batch_size=batch_size, collate_fn=_stack_arrays, **options)

    return {name: partial(build, name) for name in item_loaders}


def _mosaic(folder: Path, documents: int, batch_size: int) -> Ways:
    from streaming import LocalDataset, MDSWriter, StreamingDataset

    if _needs_writing(folder):
        with MDSWriter(out=str(folder), columns={"tokens": "bytes"}) as writer:
            for row in cut_rows(documents):
                writer.write({"tokens": row.tobytes()})
    streamed = partial(StreamingDataset, local=str(folder), batch_size=batch_size, shuffle=True)
    loader = partial(DataLoader, batch_size=batch_size, collate_fn=_join_bytes)
    return {
        "StreamingDataset": lambda **options: loader(streamed(), **options),
        "LocalDataset": partial(loader, LocalDataset(str(folder)), shuffle=True),
    }


def _needs_writing(folder: Path) -> bool:
    """Both write their index last. What an interrupted run left is removed."""
    if (folder / "index.json").exists():
        return False
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return True


# These two are faster than the default, which makes a tensor of each row first.
def _stack_arrays(rows: list[Any]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(rows).reshape(-1, LENGTH))


def _join_bytes(samples: list[dict[str, bytes]]) -> torch.Tensor:
    data = bytearray().join([sample["tokens"] for sample in samples])
    return torch.frombuffer(data, dtype=torch.uint16).view(-1, LENGTH)


def _settings(ways: Ways, cores: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    for (name, build), workers in itertools.product(ways.items(), sorted({0, max(cores - 1, 1), cores, 2 * cores})):
        options = {"persistent_workers": True, "prefetch_factor": 4} if workers else {}
        yield f"{name}, {workers} workers", partial(build, num_workers=workers, **options)


PEERS = {"litdata": _litdata, "mosaicml-streaming": _mosaic}


def _trial(build: Callable[[], Any]) -> float:
    loader = build()
    tokens_a_second(loader)  # The first epoch starts the workers.
    rate = tokens_a_second(loader)
    del loader
    gc.collect()  # This ends the workers before the next ones are forked.
    return rate


def main(name: str, work: str, documents: int, batch_size: int, cores: int) -> None:
    """Print the chosen settings, and then run an epoch for each line of input."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    few, full = (
        dict(_settings(PEERS[name](Path(work, f"{name}-{count}"), count, batch_size), cores))
        for count in (documents // _TRIAL_SHARE, documents)
    )
    trials = {setting: _trial(build) for setting, build in few.items()}
    print(f"{name}, million tokens a second:", {setting: round(rate / 1e6) for setting, rate in trials.items()})
    best = max(trials, key=trials.__getitem__)
    loader = full[best]()
    answer = {"settings": f"{importlib.metadata.version(name)}, {best}", "checksum": checksum(loader)}
    print(json.dumps(answer), file=answers, flush=True)
    for _ in sys.stdin:
        print(tokens_a_second(loader), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
