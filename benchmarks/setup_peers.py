"""Install the loaders that Stoker is compared with, in environments of their own."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .roster import CONTENDERS, MAIN_ENVIRONMENT, default_peers_folder, environment_python


class Installation(NamedTuple):
    """Arguments for successive `pip install` calls, code that proves the result, and what pip cannot supply."""

    steps: list[list[str]]
    proof: str
    needs: str = ""


_COMMON = ["torch==2.14.1", "torchvision==0.29.1", "opencv-python-headless", "tifffile"]
_FFCV_DEPENDENCIES = ["numba", "terminaltables", "assertpy", "psutil", "fastargs", "tqdm"]
_MOSAIC_DEPENDENCIES = ["Brotli", "catalogue", "python-snappy", "transformers", "xxhash<4", "zstd"]

INSTALLATIONS = {
    "torch": Installation([], "import torchvision, cv2"),
    "ffcv": Installation(
        [_FFCV_DEPENDENCIES, ["--no-deps", "ffcv==1.0.2"]],  # Its own list pulls in a second OpenCV.
        "import ffcv",
        "a C++ compiler, pkg-config, OpenCV and TurboJPEG (Debian: g++ pkg-config libopencv-dev libturbojpeg0-dev)",
    ),
    "dali": Installation([["nvidia-dali-cuda130==2.4.0"]], "import nvidia.dali", "Linux"),
    "turboloader": Installation([["turboloader==2.39.0"]], "import turboloader"),
    "spdl": Installation(
        [["spdl==0.8.0"]],
        "import spdl.io.utils; spdl.io.utils.get_ffmpeg_versions()",
        "FFmpeg's libraries (Debian: ffmpeg)",
    ),
    "dataloader-rs": Installation(
        [["dataloader-rs==0.2.0"]], "import dataloader_rs", "python3.13, micromamba, mamba or conda on PATH"
    ),
    "datago": Installation([["datago==2026.10.1"]], "import datago"),
    "litdata": Installation([["litdata==0.2.76"]], "import litdata"),  # In `object_storage` and `tokens`.
    # Only in `tokens`. Its own list would downgrade NumPy for all peers, and adds the clients of four clouds.
    "mosaicml-streaming": Installation(
        [_MOSAIC_DEPENDENCIES, ["--no-deps", "mosaicml-streaming==0.13.0"]], "import streaming"
    ),
    # These three are only in `benchmarks.video.random_access`.
    "torchcodec": Installation(
        [["--no-deps", "torchcodec==1.0.0"]],
        "from torchcodec.decoders import VideoDecoder",
        "FFmpeg's libraries (Debian: ffmpeg; or conda-forge's, named in LD_LIBRARY_PATH)",
    ),
    "decord": Installation([["decord==0.6.0"]], "import decord", "x86-64"),
    "pyav": Installation([["av==18.1.1"]], "import av"),
}


class SetupError(Exception):
    """A step of a peer's installation failed."""


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.setup_peers", description=__doc__)
    parser.add_argument(
        "--peers", nargs="+", choices=list(INSTALLATIONS), default=list(INSTALLATIONS), help="default: all"
    )
    parser.add_argument(
        "--peers-folder", type=Path, default=default_peers_folder(), help="default: $STOKER_PEERS, or build/peers"
    )
    options = parser.parse_args(arguments)
    failures = 0
    for name in options.peers:
        print(f"{name}: ", end="", flush=True)
        try:
            install(name, options.peers_folder.absolute())
        except SetupError as error:
            failures += 1
            needs = INSTALLATIONS[name].needs
            print(f"failed. {error}" + (f"\nIt needs {needs}." if needs else ""))
        else:
            print("ready")
    return 1 if failures else 0


def install(name: str, folder: Path) -> None:
    environment = (name in CONTENDERS and CONTENDERS[name].environment) or MAIN_ENVIRONMENT
    python = environment_python(folder, environment)
    if not python.exists():
        base = sys.executable if environment == MAIN_ENVIRONMENT else _python_313(folder)
        _run(base, "-m", "venv", folder / environment)
    for step in [_COMMON, *INSTALLATIONS[name].steps]:
        _run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *step)
    _run(python, "-c", INSTALLATIONS[name].proof)


def _python_313(folder: Path) -> str | Path:
    prefix = folder / "python3.13"
    for candidate in (shutil.which("python3.13"), shutil.which(prefix / "bin" / "python")):
        # A version manager's shim can be on PATH and still refuse to run.
        if candidate and subprocess.run([candidate, "-V"], capture_output=True).returncode == 0:
            return candidate
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise SetupError("Found no Python 3.13.")
    _run(conda, "create", "--yes", "--prefix", prefix, "--override-channels", "--channel", "conda-forge", "python=3.13")
    return prefix / "bin" / "python"


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        ending = "\n".join(f"    {line}" for line in result.stdout.splitlines()[-12:])
        raise SetupError(f"`{' '.join(map(str, command))}` ended with:\n{ending}")


if __name__ == "__main__":
    sys.exit(main())
