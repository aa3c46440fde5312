"""Results that threads share."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class _Entry(Generic[T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: list[T] = field(default_factory=list)
    error: Exception | None = None


class Memo(Generic[T]):
    """Keeps the results that were used last. Threads that want the same one wait for the first to compute it.

    Those that waited also share its error, or each in turn would wait as long for a server that does not answer.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._start_afresh()

    def get(self, key: Hashable, compute: Callable[[], T], keeps: Callable[[T], bool] = lambda _: True) -> T:
        if self._process != os.getpid():  # A lock that was held at the fork would never be released.
            self._start_afresh()
        with self._lock:
            if (entry := self._entries.get(key)) is None or entry.error is not None:
                entry = self._entries[key] = _Entry()
            self._entries.move_to_end(key)
            if len(self._entries) > self._most:
                self._entries.popitem(last=False)
        with entry.lock:
            if entry.error is not None:
                raise entry.error
            if entry.result:
                return entry.result[0]
            try:
                computed = compute()
            except Exception as error:
                entry.error = error
                raise
            if keeps(computed):
                entry.result.append(computed)
            return computed

    def _start_afresh(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry[T]] = OrderedDict()
        self._lock = threading.Lock()
        self._process = os.getpid()
