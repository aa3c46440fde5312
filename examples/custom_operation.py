"""An operation of your own: Gaussian noise, compiled into the decoder's chain, with keyed randomness."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from stoker import DatasetWriter, Loader
from stoker.fields import ImageField
from stoker.pipeline import Context, Operation, State


class GaussianNoise(Operation):
    per_sample = True
    with_context = True

    def __init__(self, sigma: float) -> None:
        self.sigma = sigma

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, None]:
        return previous_state, None  # It works in place, so it needs no memory.

    def settings(self) -> dict[str, float]:
        return {"sigma": float(self.sigma)}  # Read before each epoch; a change compiles nothing.

    def generate_code(self) -> Callable:
        def add_noise(images: np.ndarray, dst: None, context: Context) -> np.ndarray:
            for sample in range(len(images)):
                levels = images[sample].ravel()
                for n in range(len(levels)):
                    noisy = levels[n] + context.settings["sigma"] * context.normal(sample, n)
                    levels[n] = min(max(round(noisy), 0), 255)
            return images

        return add_noise


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "gray.stoker"
        DatasetWriter(path, {"image": ImageField()}).from_indexed_dataset(np.full((64, 32, 32, 3), 128, np.uint8))
        noise = GaussianNoise(0)
        loader = Loader(path, 64, seed=0, pipelines={"image": [noise]})
        for sigma in (5, 20):
            noise.sigma = sigma
            (images,) = next(iter(loader))
            print(f"sigma {sigma}: measured {images.std():.0f}")


if __name__ == "__main__":
    main()
