"""The documents that all contenders read, and how an epoch is timed and checked. It needs only NumPy."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

LENGTH, SEPARATOR = 2048, 50256
#: The median and the sigma of log-normal lengths in tokens, like those of web pages, of chats and of articles.
SPREADS = {"web": (400, 1.05), "chat": (200, 0.7), "articles": (3000, 1.0)}


def document_lengths(count: int, spread: str = "web") -> Any:
    median, sigma = SPREADS[spread]
    return np.random.default_rng(0).lognormal(np.log(median), sigma, count).astype(np.int64) + 1


def documents(count: int) -> list[Any]:
    ends = document_lengths(count).cumsum()
    return np.split(np.random.default_rng(1).integers(0, SEPARATOR, ends[-1], np.uint16), ends[:-1])


def cut_rows(count: int) -> Any:
    """The documents end to end, each followed by the separator, without the last row if that is short."""
    separator = np.array([SEPARATOR], np.uint16)
    stream = np.concatenate([part for document in documents(count) for part in (document, separator)])
    return stream[: len(stream) // LENGTH * LENGTH].reshape(-1, LENGTH)


def checksum(batches: Iterable[Any]) -> int:
    """A number that depends on which rows are delivered, and not on their order."""
    return sum(zlib.crc32(row) for batch in batches for row in np.asarray(batch))


def tokens_a_second(batches: Iterable[Any]) -> float:
    started = time.perf_counter()
    return sum(int(batch.numel()) for batch in batches) / (time.perf_counter() - started)
