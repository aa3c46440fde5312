"""The kernels on CPUs other than this one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from support import encode, picture, write_images

from stoker.pipeline.simd.target import FEATURES, LANES

TESTS = Path(__file__).parents[1]
AVX2 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+pclmul,+popcnt,+sse3,+sse4.1,+sse4.2,+ssse3"

pytestmark = [pytest.mark.other_cpus, pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")]


@pytest.mark.parametrize(("name", "features"), [("haswell", AVX2), ("x86-64", "")])
def test_narrower_x86_builds_are_right(name, features):
    if name == "haswell" and "avx2" in FEATURES and LANES == 8:
        pytest.skip("this CPU's widest vectors are AVX2's, so all other tests run that build")
    topics = ("checksum", "jpeg", "jpeg_reduction", "transforms", "resize", "sample_tiles", "coefficient_tiles")
    files = [next(TESTS.glob(f"*/test_{topic}.py")) for topic in topics]
    environment = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *files], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]


def test_the_kernels_compile_for_aarch64(tmp_path):
    environment = {**os.environ, "STOKER_CACHE_DIR": str(tmp_path)}
    path = write_images(tmp_path / "a.stoker", [encode(picture(99, 99))])
    tiled = write_images(tmp_path / "b.stoker", [encode(picture(99, 99)), picture(99, 99)], codec="tiled")
    done = subprocess.run(
        [sys.executable, TESTS / "cross_compile.py", path, tiled], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert {"fmla", "crc32x", "mrs", "fcvtn", "tbl", "tbx", "sqrdmulh"} <= set(done.stdout.split())
