"""The basic examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import encode, picture, write

from stoker.fields import ImageField, IntField

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / name, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def percentages(text, label):
    return [float(number) for number in re.findall(rf"{label} ([\d.]+)%", text)]


def test_the_demos_accuracy_rises():
    accuracies = percentages(run("demo.py"), "accuracy")
    assert accuracies[0] < 50 and accuracies[-1] > 85


@pytest.mark.integration
def test_cifar10_learns_classes_that_differ_in_colour(tmp_path):
    for split, count in (("train", 64), ("test", 8)):
        for label in range(3):
            (folder := tmp_path / split / str(label)).mkdir(parents=True)
            for number in range(count):
                pixels = picture(32, 32, number) // 2 + np.eye(3, dtype=np.uint8)[label] * 120
                Image.fromarray(pixels).save(folder / f"{number}.png")
    assert percentages(run("cifar10.py", tmp_path, "--epochs", 15), "accuracy") == [100]


@pytest.mark.integration
def test_the_imagenet_loop_resizes_progressively(tmp_path):
    samples = [(encode(picture(100, 120, n)), n % 2) for n in range(8)]
    path = write(tmp_path / "a.stoker", {"image": ImageField(), "label": IntField()}, samples, classes=["a", "b"])
    output = run("imagenet.py", path, path, "--epochs", 2, "--batch-size", 4, "--size", 49)
    assert re.findall(r"size (\d+)", output) == ["35", "49"]


def test_the_custom_field_round_trips():
    assert "equal: True" in run("custom_field.py")


def test_the_custom_operation_follows_its_settings():
    assert run("custom_operation.py").splitlines() == ["sigma 5: measured 5", "sigma 20: measured 20"]
