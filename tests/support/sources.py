"""Sources made on the spot, and `write_dataset` run in this process."""

import io
import tarfile
import zipfile
from typing import NamedTuple

import numpy as np
import pytest

from stoker import Dataset
from stoker.tools.write_dataset import main
from support import encode


def pixels(number, height=6, width=8):
    return np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)


def png(number, height=6, width=8):
    return encode(pixels(number, height, width), "PNG")


def put(folder, files):
    """Write {relative name: bytes}. A name that ends in "/" is a folder."""
    for name, data in files.items():
        path = folder / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.write_bytes(data)
    return folder


def make_tar(path, files, compression=""):
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def make_zip(path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


class Outcome(NamedTuple):
    code: int
    out: str
    err: str
    path: object

    @property
    def dataset(self):
        assert self.code == 0, self.err
        return Dataset(self.path)

    @property
    def keys(self):
        return list(self.dataset.keys)

    def column(self, number):
        return [sample[number] for sample in self.dataset]

    def failed(self, code, *words):
        assert self.code == code, self.err
        assert not self.path.exists()
        message = self.err.strip().splitlines()[-1]
        assert [word for word in words if word not in message] == [], message
        return True


@pytest.fixture
def convert(tmp_path, capsys):
    """`convert(*sources_and_flags)` writes a new file each time."""
    outputs = (tmp_path / f"out{number}.stoker" for number in range(1000))

    def run(*arguments, output=None):
        output = output or next(outputs)
        words = [str(word) for word in arguments]
        at = next((number for number, word in enumerate(words) if word.startswith("--")), len(words))
        code = main([*words[:at], str(output), "--workers", "1", *words[at:]])
        return Outcome(code, *capsys.readouterr(), output)

    return run
