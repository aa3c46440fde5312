"""LitData on `train`, for the object storage benchmark. It runs an epoch for each line of input: local or remote.

Its workers decode with OpenCV and no antialiasing, the fastest of the decoders that torch's DataLoader is tried with.
"""

from __future__ import annotations

import io
import os
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..corpus import Corpus
from ..s3_server import BUCKET
from ..workloads.train import WORKLOAD
from .crop_decoders import crop_decoder, random_box
from .python_batches import Normaliser, _flip

_decode = crop_decoder("opencv")


def main(corpus: str, count: str, folder: str, port: str, workers: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache, downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = "true"  # The loopback server has no TLS.

    photos, local = Corpus(Path(corpus)), Path(folder, "litdata")
    local.mkdir()
    writer = Cache(str(local), chunk_bytes="64MB")
    for index in range(int(count)):
        writer[index] = photos[index % len(photos)]
    writer.done()
    writer.merge()
    print(0, file=answers, flush=True)
    remote = {"cache_dir": f"{folder}/litdata-cache", "storage_options": {"endpoint_url": f"http://127.0.0.1:{port}"}}
    places: dict[str, tuple[str, Any]] = {"local": (str(local), {}), "remote": (f"s3://{BUCKET}/litdata", remote)}
    side, batch_size = WORKLOAD.side, WORKLOAD.batch_size
    normalise, buffer = Normaliser(side), np.empty((batch_size, side, side, 3), np.float32)
    for line in sys.stdin:
        source, options = places[line.strip()]
        dataset, delivered = StreamingDataset(source, shuffle=True, **options), 0
        for images, labels in StreamingDataLoader(
            dataset, batch_size=batch_size, num_workers=int(workers), collate_fn=_collate
        ):
            for pixels, out in zip(images.numpy(), buffer, strict=False):
                normalise(pixels, out)
            delivered += len(labels)
        print(delivered, file=answers, flush=True)


def _collate(samples: list[tuple[bytes, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.empty((len(samples), WORKLOAD.side, WORKLOAD.side, 3), dtype=torch.uint8).share_memory_()
    for (stored, _), out in zip(samples, images.numpy(), strict=True):
        pixels = _decode(bytes(stored), random_box(*Image.open(io.BytesIO(stored)).size), WORKLOAD.side)
        out[:] = _flip(pixels) if random.random() < 0.5 else pixels
    return images, torch.tensor([label for _, label in samples])


if __name__ == "__main__":
    main(*sys.argv[1:])
