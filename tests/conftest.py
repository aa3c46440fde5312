import os
from pathlib import Path

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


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
