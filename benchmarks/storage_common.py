"""What the storage benchmarks share: the `train` workload in a file of any size."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from stoker import DatasetWriter, Loader, transforms
from stoker.dataset_format.write.merging import merge_datasets
from stoker.fields import ImageField, IntField, decoders

from . import REPOSITORY, corpus
from .contenders.ffcv_api import image_pipeline
from .workloads.train import WORKLOAD


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    test_data = os.environ.get("STOKER_TEST_DATA")
    images = Path(test_data, "imagenet") if test_data else None
    work = Path(os.environ.get("STOKER_BENCHMARK_WORK") or REPOSITORY / "build" / "benchmark")
    parser.add_argument("--images", type=Path, default=images, required=not images, help="an ImageFolder")
    parser.add_argument("--work", type=Path, default=work, help="for prepared data; it must be on a real disk")
    return parser


def write_train_file(options: argparse.Namespace, target: Path, least_bytes: int) -> tuple[corpus.Corpus, int]:
    """Write the photos, repeated until the file has the size. Returns them, and the number of samples."""
    found = corpus.find_photos(options.images)
    photos = corpus.prepare(WORKLOAD.images, found, min(len(found), WORKLOAD.images.samples), options.work / "data")
    fields = {"image": ImageField(), "label": IntField()}
    DatasetWriter(target, fields, progress=False).from_indexed_dataset(photos)
    copies = -(-least_bytes // target.stat().st_size)
    merge_datasets([target] * copies, target, progress=False)
    return photos, copies * len(photos)


def train_loader(source: Any, **options: Any) -> Loader:
    pipelines = {"image": image_pipeline(WORKLOAD, decoders, transforms)}
    return Loader(source, WORKLOAD.batch_size, order="quasi_random", seed=0, pipelines=pipelines, **options)
