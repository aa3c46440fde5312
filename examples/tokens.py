"""Train a small language model on token sequences of unequal length: `python examples/tokens.py`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from stoker import BucketedOrder, DatasetWriter, Loader, PipelineSpec
from stoker.fields import NDArrayField
from stoker.fields.decoders import LengthDecoder, PaddedDecoder
from stoker.transforms import Convert, ToDevice

VOCABULARY, PADDING, MAX_LENGTH = 50, 0, 48


def documents(count):
    """Stands in for a tokenised corpus: each document counts upwards from a random token."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        tokens = (rng.integers(VOCABULARY) + np.arange(rng.integers(2, 64))) % (VOCABULARY - 1) + 1
        yield {"tokens": tokens.astype(np.uint16)}


def main(path, epochs=3):
    fields = {"tokens": NDArrayField(np.uint16, (None,))}  # None makes the first axis free.
    DatasetWriter(path, fields, num_workers=1).from_iterable(documents(256))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    pipelines = {
        "tokens": [PaddedDecoder(PADDING, max_length=MAX_LENGTH), Convert(np.int64), ToDevice(device)],
        "lengths": PipelineSpec("tokens", LengthDecoder(MAX_LENGTH), [ToDevice(device)]),
    }
    # Batches of similar lengths need little padding.
    loader = Loader(path, batch_size=32, order=BucketedOrder("tokens"), seed=0, pipelines=pipelines)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    losses = []
    for epoch in range(epochs):
        for tokens, lengths in loader:
            has_next = torch.arange(1, tokens.shape[1], device=device) < lengths[:, None]
            loss = nn.functional.cross_entropy(model(tokens[:, :-1])[has_next], tokens[:, 1:][has_next])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "tokens.stoker")
