"""The example of pretraining on rows of tokens."""

import runpy
from pathlib import Path

import pytest
import torch


@pytest.mark.integration
def test_the_model_learns_and_keeps_documents_apart(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gpt.py"))
    model, losses = example["main"](tmp_path / "documents.stoker")
    assert losses[0] > 3 and losses[-1] < 0.5
    tokens = torch.tensor([[1, 2, 0, 7, 8], [30, 31, 0, 7, 8]])
    first, second = model.cpu()(tokens, torch.tensor([[0, 1, 2, 0, 1]] * 2))
    assert torch.allclose(first[3:], second[3:], atol=1e-5) and not torch.allclose(first[2], second[2], atol=1e-5)
    assert first[3:].argmax(1).tolist() == [8, 9]
