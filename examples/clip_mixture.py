"""CLIP-style training on a filtered mixture: `python examples/clip_mixture.py WEB.stoker CURATED.stoker`.

Both files have the fields `image` and `caption` (a text, or a JSON list of them). The first also has a `score`, such as
the similarity that another model sees between the two. Halfway through, the run is resumed with other weights.
"""

import sys
import zlib

import numpy as np
import torch
from torch import nn

from stoker import Dataset, Loader, Mix
from stoker.fields.decoders import RandomCaptionDecoder, RandomResizedCropRGBImageDecoder
from stoker.transforms import NormalizeImage, PythonTransform, ToTensor, ToTorchImage

WORDS, CONTEXT, WIDTH, BATCH_SIZE = 4096, 16, 32, 32


def tokenise(caption):
    """A stand-in for a real tokeniser: a number for each word, and zeros after the last."""
    tokens = [1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in caption.lower().split()][:CONTEXT]
    return np.array(tokens + [0] * (CONTEXT - len(tokens)))


def make_loader(web, curated, web_weight, steps):
    web = Dataset(web)
    good = web[np.flatnonzero(web.column("score") > 0.3)]
    mix = Mix({good: web_weight, curated: 1 - web_weight}, num_samples=steps * BATCH_SIZE, source_field="source")
    pipelines = {
        "image": [RandomResizedCropRGBImageDecoder((32, 32)), NormalizeImage(127.5, 127.5), ToTensor(), ToTorchImage()],
        "caption": [RandomCaptionDecoder(), PythonTransform(tokenise), ToTensor()],
        "score": None,  # The curated file has none, so it must be dropped.
    }
    return Loader(mix, BATCH_SIZE, order="quasi_random", seed=0, pipelines=pipelines, as_dict=True)


def main(web, curated, steps=100):
    torch.manual_seed(0)
    images = nn.Sequential(
        nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, WIDTH)
    )
    texts = nn.EmbeddingBag(WORDS, WIDTH, padding_idx=0)
    optimizer = torch.optim.Adam([*images.parameters(), *texts.parameters()], 0.02)
    losses, counts, state = [], [], None
    for web_weight in (0.75, 0.25):
        loader, count = make_loader(web, curated, web_weight, steps), torch.zeros(2, dtype=torch.int64)
        if state is not None:
            loader.load_state_dict(state)  # Each source goes on from where it was.
        for batch in loader:
            seen, read = (nn.functional.normalize(each) for each in (images(batch["image"]), texts(batch["caption"])))
            logits, pairs = 10 * seen @ read.T, torch.arange(len(seen))
            loss = (nn.functional.cross_entropy(logits, pairs) + nn.functional.cross_entropy(logits.T, pairs)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            count += torch.bincount(batch["source"], minlength=2)
        state = loader.state_dict()
        counts.append(count.tolist())
        print(f"loss {losses[-1]:.3f}, after {count[0]} samples from the web and {count[1]} curated ones")
    return losses, counts


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
