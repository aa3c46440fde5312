"""Writes datasets into a folder, and checks those that machines of other kinds have left there.

Their files must have the same bytes as this machine's, and load as the same pixels, to within rounding.
`make arm` runs it on the host, on the emulated CPU, and on the host again.
"""

import pickle
import platform
import sys
import warnings
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import encode, load, picture, write_images

from stoker.dataset_format.common.account import ConversionWarning
from stoker.fields.decoders import RandomResizedCropRGBImageDecoder

CODECS = ("auto", "raw", "tiled", "tiled-jpeg")


def make_sources():
    colour, gray = picture(203, 301), picture(77, 50, channels=1)
    jpegs = [encode(colour, quality=90, subsampling=subsampling) for subsampling in (0, 1, 2)]
    return [*jpegs, encode(colour, progressive=True), encode(gray), encode(colour, "PNG"), picture(400, 333, 1)]


def pixels_of(path):
    return np.concatenate([load(path, [RandomResizedCropRGBImageDecoder(side)]).ravel() for side in (40, 224)])


def main(folder):
    own = folder / platform.machine()
    own.mkdir(parents=True, exist_ok=True)
    if not (sources := folder / "sources.pickle").exists():
        sources.write_bytes(pickle.dumps(make_sources()))
    for codec in CODECS:
        path = own / f"{codec}.stoker"
        if not path.exists():
            write_images(path, pickle.loads(sources.read_bytes()), codec=codec)
            np.save(path.with_suffix(".npy"), pixels_of(path))
        for other in sorted(set(folder.glob(f"*/{path.name}")) - {path}):
            assert other.read_bytes() == path.read_bytes(), f"{other} and {path} differ"
            error = np.abs(pixels_of(other).astype(int) - np.load(other.with_suffix(".npy")))
            assert error.max() <= 1, f"{other} loads up to {error.max()} levels away from its pixels there"
            print(f"{other} on {own.name}: the same bytes; {np.mean(error > 0):.4%} of its levels differ by one")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConversionWarning)
    main(Path(sys.argv[1]))
