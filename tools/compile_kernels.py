"""Fill the compile cache ahead of time, as in a Dockerfile: `python -m stoker.tools.compile_kernels`."""

from __future__ import annotations

import argparse
import io
import re
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from ..dataset_format.common.account import ConversionWarning
from ..dataset_format.common.errors import StokerError, UsageError
from .console import Parser, counted, run_command, say


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The result is 0, 1 if the cache could not be filled, 2 for bad usage, or 130 after Ctrl-C."""
    return run_command("compile_kernels", ".compile_kernels", argv)


def build_parser() -> Parser:
    parser = Parser(
        prog="python -m stoker.tools.compile_kernels",
        description="Compile the kernels that write, decode and augment images, so that no later process has to.",
    )
    parser.add_argument("--print-cpu", action="store_true", help="print this machine's description for --cpu, and exit")
    parser.add_argument(
        "--cpu",
        action="append",
        default=[],
        metavar="DESCRIPTION",
        help="also compile for the machine on which --print-cpu printed this; may be repeated",
    )
    return parser


def run(arguments: argparse.Namespace) -> None:
    from ..pipeline.jit.kernels import HAS_HOOKS

    if not HAS_HOOKS:
        raise StokerError("there is no compile cache with this version of numba")
    from ..pipeline.jit import internals, kernel_cache, parallel

    platform, name, features = internals.target_cpu()
    if arguments.print_cpu:
        return say(f"{platform}:{name}:{features}")
    others = [_parse_cpu(description, platform) for description in arguments.cpu]
    folder = kernel_cache.writable_folder()
    if folder is None:
        raise StokerError("the compile cache cannot be written. Set STOKER_CACHE_DIR to a folder that can")
    with tempfile.TemporaryDirectory() as work, warnings.catch_warnings(action="ignore", category=ConversionWarning):
        _use_the_kernels(Path(work))
    jobs = parallel.finished_jobs()
    if any(job.cache.is_missing(job.signature) for job in jobs):
        raise StokerError(f"some kernels could not be stored in {folder}. Is the disk full?")
    say(f"{counted(len(jobs), 'kernel')} for {name} in {folder}")
    for name, features in others:
        parallel.compile_for_cpu(jobs, name, features)
        say(f"{counted(len(jobs), 'kernel')} for {name} in {folder}")


def _parse_cpu(description: str, own_platform: str) -> tuple[str, str]:
    found = re.fullmatch(r"([\w.-]+):([\w.-]+):((?:[+-][\w.-]+,?)*)", description.strip())
    if found is None:
        raise UsageError(f"--cpu must be the line that --print-cpu prints on the other machine, not {description!r}")
    if found[1] != own_platform:
        raise UsageError(f"--cpu describes {found[1]}, but this is {own_platform}. Run the command on that platform")
    return found[2], found[3]


def _use_the_kernels(folder: Path) -> None:
    """Write and load a few images in each way. Sizes and options are data, so other ones need no other kernels."""
    import numpy as np
    from PIL import Image

    from ..dataset_format.write.writer import DatasetWriter
    from ..fields import ImageField, IntField, decoders
    from ..loader.loader import Loader
    from ..pipeline.branching import RandomApply
    from ..pipeline.transforms import (
        affine,
        colour,
        crop,
        erasing,
        flip,
        gaussian_blur,
        mixing,
        normalize,
        policies,
        resize,
        tensors,
    )

    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)  # A tiny JPEG would be stored raw.
    samples: list[tuple[bytes, int]] = []
    for file_format, options in (("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {})):
        Image.fromarray(pixels).save(file := io.BytesIO(), file_format, **options)
        samples.append((file.getvalue(), len(samples) % 2))
    for codec, mix in (("auto", mixing.MixUp), ("tiled", mixing.CutMix)):
        path, fields = folder / f"{codec}.stoker", {"image": ImageField(codec=codec), "label": IntField()}
        DatasetWriter(path, fields, num_workers=1, progress=False).from_iterable(samples)
        steps = [
            decoders.RandomResizedCropRGBImageDecoder(32),
            crop.RandomCrop(32, padding=2),
            flip.RandomHorizontalFlip(),
            resize.Resize(24),
            affine.RandomAffine(10),
            RandomApply([colour.ColorJitter(0.4)]),
            gaussian_blur.GaussianBlur(3),
            policies.RandAugment(),
            erasing.Cutout(4),
            normalize.NormalizeImage(128, 64),
            erasing.RandomErasing(),
            mix(num_classes=2, alpha=100),
            tensors.ToTensor(),
            tensors.ToTorchImage(),
        ]
        with Loader(path, order="random", pipelines={"image": steps}) as loader:
            list(loader)


if __name__ == "__main__":
    sys.exit(main())
