"""Small datasets whose every byte is known, and a remote file system that misbehaves on demand."""

import threading

import numpy as np
from fsspec.implementations.memory import MemoryFileSystem

from stoker import Loader
from stoker.fields import BytesField, IntField
from support import write


def payload(number, size=200):
    rng = np.random.default_rng(number)
    return rng.integers(1, 256, rng.integers(size // 2, size * 3 // 2), np.uint8).tobytes()


def fields():
    return {"data": BytesField(), "number": IntField()}


def write_numbers(path, numbers, size=200, **options):
    return write(path, fields(), [(payload(number, size), number) for number in numbers], **options)


def epoch(loader, size=200):
    """The numbers that one epoch delivers, after checking the bytes of each."""
    seen = []
    for data, numbers in loader:
        for row, number in zip(np.asarray(data), numbers.tolist(), strict=True):
            assert row.tobytes().rstrip(b"\0") == payload(number, size)
            seen.append(number)
    return seen


def open_loader(source, **options):
    return Loader(source, **{"batch_size": 16, "seed": 1, "num_workers": 2, **options})


class FaultyFileSystem(MemoryFileSystem):
    """`fault(request number, start, bytes)` gives the reply to each range request. `write_fault` sees each upload."""

    protocol = "faulty"
    store, pseudo_dirs = {}, [""]
    lock = threading.Lock()

    @classmethod
    def reset(cls):
        cls.store.clear()
        cls.requests, cls.fault, cls.write_fault = [], None, None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://").rpartition("@")[2])

    def cat_file(self, path, start=None, end=None, **options):
        data, kind = super().cat_file(path, start, end, **options), type(self)
        with self.lock:
            kind.requests.append(len(data))
            number = len(kind.requests)
        return kind.fault(number, start, data) if kind.fault else data

    def _open(self, path, mode="rb", **options):
        file, fault = super()._open(path, mode, **options), type(self).write_fault
        if "w" in mode and fault:
            write_through = file.write
            file.write = lambda data: (fault(path, file.tell()), write_through(data))[1]
        return file
