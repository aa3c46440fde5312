"""The DeiT and DINO examples, at a tiny scale."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest
from support import encode, picture, write
from support.augmenting import one_torch_thread  # noqa: F401

from stoker.fields import ImageField, IntField


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    samples = [(encode(picture(100, 120, n)), n % 2) for n in range(4)]
    path = write(tmp_path / "a.stoker", {"image": ImageField(), "label": IntField()}, samples, classes=list("abcde"))

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, str(path), "--batch-size", "4", *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_deit_learns_from_soft_labels(run):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run("deit.py", "--epochs", 3, "--size", 32))]
    assert losses[0] == pytest.approx(math.log(5), abs=1e-4)  # The head starts at zero, and each label sums to one.
    assert losses[-1] < losses[0]


def test_dino_trains_on_ten_views(run):
    loss, sizes = re.search(r"loss (\S+) from views of (.*)", run("dino.py", "--epochs", 1, "--sizes", 32, 16)).groups()
    assert 0 < float(loss) < math.inf
    assert sizes == str([32] * 2 + [16] * 8)
