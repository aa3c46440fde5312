"""Who competes, and in which Python environment."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from . import REPOSITORY

STOKER, STOKER_AUTO = "stoker", "stoker-auto"
MAIN_ENVIRONMENT = "venv"
PYTHON_313_ENVIRONMENT = "venv313"


@dataclass(frozen=True)
class Contender:
    """A loader. `module` names its file in `contenders/`, and `packages` are those whose versions are recorded."""

    name: str
    title: str
    module: str
    environment: str | None
    packages: tuple[str, ...]
    #: The contender whose pipeline it runs, in a workload that has a function for each. By default, its own.
    runs_as: str | None = None

    def python(self, peers: Path) -> Path | None:
        """The interpreter that runs it, or None if its environment has not been set up."""
        if self.environment is not None and (python := environment_python(peers, self.environment)).exists():
            return python
        # Torch comes with Stoker, so there is always one peer.
        return Path(sys.executable) if self.name in (STOKER, STOKER_AUTO, "torch", "torchvision-gpu") else None


_DECODERS = ("pillow", "torchvision", "opencv-python-headless")

CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(STOKER, "Stoker", "stoker_loader", None, ("stoker", "numba", "llvmlite")),
        Contender(STOKER_AUTO, "Stoker, auto", "stoker_auto_loader", None, (), runs_as=STOKER),
        Contender("torch", "torch DataLoader", "torch_loader", MAIN_ENVIRONMENT, _DECODERS),
        Contender("ffcv", "FFCV", "ffcv_loader", MAIN_ENVIRONMENT, ("ffcv", "numba")),
        Contender("dali", "DALI, CPU", "dali_loader", MAIN_ENVIRONMENT, ("nvidia-dali-cuda130",)),
        Contender("turboloader", "TurboLoader", "turbo_loader", MAIN_ENVIRONMENT, ("turboloader",)),
        Contender("spdl", "SPDL", "spdl_loader", MAIN_ENVIRONMENT, ("spdl", *_DECODERS)),
        Contender(
            "dataloader-rs", "dataloader-rs", "rust_loader", PYTHON_313_ENVIRONMENT, ("dataloader-rs", *_DECODERS)
        ),
        Contender("datago", "datago", "datago_loader", MAIN_ENVIRONMENT, ("datago", *_DECODERS)),
        Contender("dali-gpu", "DALI, GPU", "dali_gpu_loader", MAIN_ENVIRONMENT, ("nvidia-dali-cuda130",)),
        Contender("torchvision-gpu", "torchvision, GPU", "torchvision_gpu_loader", MAIN_ENVIRONMENT, ("torchvision",)),
    )
}
PEERS = [name for name in CONTENDERS if name != STOKER]


def default_peers_folder() -> Path:
    return Path(os.environ.get("STOKER_PEERS") or REPOSITORY / "build" / "peers")


def environment_python(peers: Path, environment: str) -> Path:
    return peers / environment / "bin" / "python"
