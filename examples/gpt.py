"""Pretrain a small GPT on rows of tokens, with attention kept within each document: `python examples/gpt.py`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from stoker import DatasetWriter, Loader, TokenRows
from stoker.fields import NDArrayField
from stoker.transforms import Convert, ToDevice

VOCABULARY, END_OF_TEXT, CONTEXT, WIDTH = 50, 0, 32, 32


def documents(count):
    """Stands in for `tokenizer(text).input_ids` over a corpus: each document counts upwards from a random token."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield ((rng.integers(VOCABULARY) + np.arange(rng.integers(2, 64))) % (VOCABULARY - 1) + 1).tolist()


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 1, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions):
        document = (positions == 0).cumsum(1)
        is_visible = (document[:, :, None] == document[:, None, :]).tril()  # The same document, and not the future.
        return self.head(self.block(self.tokens(tokens) + self.positions(positions), ~is_visible))


def main(path, epochs=2):
    writer = DatasetWriter(path, {"tokens": NDArrayField(np.uint16, (None,))}, num_workers=1)
    writer.from_iterable({"tokens": tokens} for tokens in documents(400))

    # A row has one token more than the context, because the targets are the inputs moved by one.
    rows = TokenRows(path, "tokens", CONTEXT + 1, separator=END_OF_TEXT, positions=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pipelines = {"tokens": [Convert(np.int64), ToDevice(device)], "positions": [ToDevice(device)]}
    loader = Loader(rows, batch_size=16, order="random", seed=0, pipelines=pipelines)

    torch.manual_seed(0)
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    losses = []
    for epoch in range(epochs):
        for tokens, positions in loader:
            # Position 0 marks a document's first token, or padding. Neither follows from the token before it.
            targets = tokens[:, 1:].masked_fill(positions[:, 1:] == 0, -100)
            loss = nn.functional.cross_entropy(model(tokens[:, :-1], positions[:, :-1]).transpose(1, 2), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return model, losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "documents.stoker")
