"""How much of the copy to a GPU hides behind a training step: `python -m benchmarks.gpu_overlap`.

The images are generated and stored raw, so that the copy, and not decoding, is what could hold a step up.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from stoker import DatasetWriter, Loader
from stoker.fields import ImageField
from stoker.transforms import NormalizeImage, ToDevice, ToTorchImage

from .machine import describe_machine

Step = Callable[[torch.Tensor], object]
Feed = Callable[[], Iterator[torch.Tensor]]

_SIDE, _STORED_IMAGES, _WARM_UP_STEPS = 224, 2048, 10
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def matrix_products() -> Step:
    """A short step that keeps the whole GPU busy, with few launches."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return lambda images: [images[0].sum(), *(matrix @ matrix for _ in range(3))]


def resnet18_training() -> Step:
    from torchvision.models import resnet18

    model = resnet18().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(images: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(images).logsumexp(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def feeds(path: Path, batch_size: int, steps: int, workers: int) -> dict[str, Feed]:
    """Ways to the same batches: normalised bfloat16, channels last, on the GPU."""
    indices = np.arange(batch_size * (steps + 2 * _WARM_UP_STEPS)) % _STORED_IMAGES

    def from_loader(*operations: object) -> Feed:
        loader = Loader(path, batch_size, workers, order="random", indices=indices, pipelines={"image": operations})
        return lambda: (images for (images,) in loader)

    normalize, layout, device = NormalizeImage(_MEAN, _STD, torch.bfloat16), ToTorchImage(), ToDevice("cuda")
    gain, bias = (torch.tensor(x, device="cuda").float() for x in (1 / np.array(_STD), -np.divide(_MEAN, _STD)))

    def by_hand(pixels: torch.Tensor) -> torch.Tensor:
        out = torch.empty(pixels.shape, device="cuda", dtype=torch.bfloat16)
        return torch.addcmul(bias, pixels.to("cuda", non_blocking=True), gain, out=out).permute(0, 3, 1, 2)

    on_cpu = from_loader(ToDevice("cpu"))
    pinned = next(on_cpu()).pin_memory()
    resident = by_hand(pinned)
    return {
        "no loading: one batch stays on the GPU": lambda: itertools.repeat(resident),
        "ToDevice, then NormalizeImage": from_loader(device, normalize, layout),
        "NormalizeImage, then ToDevice": from_loader(normalize, layout, device),
        "no loading: one pinned batch, copied and normalised in the loop": lambda: map(
            by_hand, itertools.repeat(pinned)
        ),
        "CPU batches, copied and normalised in the loop": lambda: map(by_hand, on_cpu()),
    }


def milliseconds_a_step(feed: Feed, step: Step, steps: int) -> float:
    """The feed runs on past the last step, so that it is as far ahead at the end as at the start."""
    batches, moments = feed(), []
    for count in (_WARM_UP_STEPS, steps):
        for images in itertools.islice(batches, count):
            step(images)
        torch.cuda.synchronize()
        moments.append(time.perf_counter())
    return (moments[1] - moments[0]) * 1000 / steps


def measure(path: Path, batch_size: int, steps: int, rounds: int, workers: int) -> dict[str, dict[str, list[float]]]:
    ways = feeds(path, batch_size, steps, workers)
    work = {"no step": lambda images: None, "matrix products": matrix_products(), "ResNet-18": resnet18_training()}
    times: dict[str, dict[str, list[float]]] = {way: {name: [] for name in work} for way in ways}
    # Rounds are interleaved, so that a change in the GPU's clock touches every way alike.
    for name, _, way in itertools.product(work, range(rounds), ways):
        times[way][name].append(milliseconds_a_step(ways[way], work[name], steps))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--json", type=Path, help="where to save every round's time")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    torch.backends.cudnn.benchmark = True
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "raw.stoker"
        images = (rng.integers(0, 256, (_SIDE, _SIDE, 3), np.uint8) for _ in range(_STORED_IMAGES))
        DatasetWriter(path, {"image": ImageField("raw")}, num_workers=1, progress=False).from_iterable(images)
        times = measure(path, options.batch_size, options.steps, options.rounds, options.workers)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, **describe_machine(options.workers)}
    print(f"{machine}\nMilliseconds a step: median (least to most) of {options.rounds} rounds\n")
    names = list(next(iter(times.values())))
    print(f"| Input | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for way, row in times.items():
        cells = (f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})" for found in row.values())
        print(f"| {way} | {' | '.join(cells)} |")
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "milliseconds": times}, indent=1))


if __name__ == "__main__":
    main()
