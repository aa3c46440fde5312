"""The command that fills the compile cache."""

import os
import platform
import re
import subprocess
import sys

import pytest
from support import encode, picture

from stoker.tools.compile_kernels import main

USER = """
import logging, sys, numpy as np
from stoker import Loader, transforms as T
from stoker.fields import decoders as D
from stoker.tools.write_dataset import main as write_dataset

logging.basicConfig()
logging.getLogger("stoker.pipeline.jit").setLevel("DEBUG")
mean, std = [124, 116, 104], [58, 57, 57]
for codec in ("auto", "tiled", "tiled-jpeg", "raw"):
    path = f"{sys.argv[1]}-{codec}.stoker"
    assert write_dataset(["photos", path, "--codec", codec, "--workers", "1"]) == 0
    for steps in (
        [D.RandomResizedCropRGBImageDecoder(48), T.RandomHorizontalFlip(), T.NormalizeImage(mean, std, np.float16)],
        [D.CenterCropRGBImageDecoder(40, 0.9), T.RandomTranslate(2), T.Cutout(5), T.ToTensor(), T.ToTorchImage()],
        [D.RandomResizedCropRGBImageDecoder(48), T.TrivialAugmentWide(), T.NormalizeImage(mean, std), T.RandomErasing(),
         T.RandomChoice([T.MixUp(), T.CutMix()]), T.ToTorchImage()],
        [D.ResizeRGBImageDecoder((30, 20)), T.RandomGrayscale(), T.GaussianBlur(9), T.RandomRotation(5)],
    ):
        assert len(list(Loader(path, 3, order="random", pipelines={"image": steps}))) == 2
"""
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+f16c,+fma,+pclmul,+sse4.1,+ssse3"}


@pytest.mark.parametrize(
    ("description", "words"),
    [("haswell", "the line that --print-cpu prints"), ("mips-linux:r2:+a", "on that platform")],
)
def test_a_wrong_description_is_refused_before_anything_is_compiled(description, words, capsys):
    assert main(["--cpu", description]) == 2
    assert words in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_is_an_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main([]) == 1
    assert "Set STOKER_CACHE_DIR" in capsys.readouterr().err


@pytest.mark.other_cpus
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_afterwards_usual_pipelines_compile_nothing_here_or_on_the_described_cpu(tmp_path):
    def python(*arguments, **variables):
        environment = {**os.environ, "STOKER_CACHE_DIR": str(tmp_path / "cache"), **variables}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    for number in range(6):
        (folder := tmp_path / "photos" / f"class{number % 3}").mkdir(parents=True, exist_ok=True)
        kind = "PNG" if number == 5 else "JPEG"
        (folder / f"{number}.{kind.lower()}").write_bytes(encode(picture(90 + number, 200, number), kind))
    command = ["-m", "stoker.tools.compile_kernels"]
    python(*command, "--cpu", python(*command, "--print-cpu", **AVX2).stdout)
    for name, variables in (("here", {}), ("there", AVX2)):
        assert re.findall(r"Compiling (\w+)", python("-c", USER, name, **variables).stderr) == []
    # A third entry would mean that this early routine is annotated with other types than it is called with.
    assert len(list((tmp_path / "cache").glob("start_resize-*.kernel"))) == 2
