"""Results that threads share."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Keeps the results that were used last. Threads that want the same one wait for the first to compute it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._start_afresh()

    def get(self, key: Hashable, compute: Callable[[], T], keeps: Callable[[T], bool] = lambda _: True) -> T:
        if self._process != os.getpid():  # A lock that was held at the fork would never be released.
            self._start_afresh()
        with self._lock:
            lock, result = self._entries.setdefault(key, (threading.Lock(), []))
            self._entries.move_to_end(key)
            if len(self._entries) > self._most:
                self._entries.popitem(last=False)
        with lock:
            if result:
                return result[0]
            if keeps(computed := compute()):
                result.append(computed)
            return computed

    def _start_afresh(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[threading.Lock, list[T]]] = OrderedDict()
        self._lock = threading.Lock()
        self._process = os.getpid()
