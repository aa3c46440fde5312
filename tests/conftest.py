import os
import platform
from pathlib import Path

import pytest

CACHE_TESTS = ("test_fingerprint", "test_kernel_cache", "test_parallel_compiling", "test_compile_kernels")


def pytest_addoption(parser):
    parser.addoption(
        "--without-numba-hooks",
        action="store_true",
        help="take away one of numba's internals, as a newer numba might, so that Stoker falls back to plain njit",
    )


def pytest_configure(config):
    if config.getoption("without_numba_hooks"):
        import numba.core.codegen

        del numba.core.codegen.JITCodeLibrary  # numba itself no longer looks up this name once it is imported.
        with pytest.warns(RuntimeWarning, match="cannot use the internals of numba"):
            import stoker.pipeline.jit.kernels  # noqa: F401


def pytest_ignore_collect(collection_path, config):
    """These files test the cache, which the fallback does not have."""
    if config.getoption("without_numba_hooks") and collection_path.stem in CACHE_TESTS:
        return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def pillow_as_on_x86(monkeypatch):
    """On Arm, Pillow blends with a fused multiply-add and so rounds ties otherwise. Stoker rounds alike on all CPUs."""
    if platform.machine() in ("aarch64", "arm64"):
        from support.augmenting import unfused_blend

        monkeypatch.setattr("PIL.Image.blend", unfused_blend)


@pytest.fixture(scope="session")
def real_data():
    """The folder of third-party test data."""
    folder = os.environ.get("STOKER_TEST_DATA")
    if not folder:
        pytest.skip("STOKER_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def photo_paths(real_data):
    return sorted((real_data / "imagenet").glob("*/*"))


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    """A file of 100 samples whose one field, `n`, is the sample's index."""
    from support import write

    from stoker.fields import IntField

    return write(tmp_path_factory.mktemp("numbers") / "numbers.stoker", {"n": IntField()}, [(n,) for n in range(100)])


@pytest.fixture(scope="session")
def mixed_images(tmp_path_factory):
    """A file of 24 images of many sizes, stored in turn as JPEG, PNG and pixels. Labels are indices."""
    from support import encode, picture, write_images

    pictures = [picture(90 + 7 * n, 200 - 5 * n, n) for n in range(24)]
    images = [(encode(pixels, quality=90), encode(pixels, "PNG"), pixels)[n % 3] for n, pixels in enumerate(pictures)]
    return write_images(tmp_path_factory.mktemp("mixed") / "mixed.stoker", images)
