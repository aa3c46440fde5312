"""The example of CLIP-style training on a filtered mixture, at a tiny scale."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import encode, write
from support.augmenting import one_torch_thread  # noqa: F401

from stoker.fields import FloatField, ImageField, JSONField

pytestmark = pytest.mark.integration

COLOURS = list(itertools.product((30, 220), repeat=3))


def pair(number):
    colour = COLOURS[number % 8]
    return encode(np.full((40, 40, 3), colour, np.uint8)), [f"a photo of shade{number % 8}", f"shade{number % 8}"]


def test_images_find_their_captions_once_the_wrong_ones_are_filtered_out(tmp_path):
    fields = {"image": ImageField(), "caption": JSONField()}
    good, wrong = [(*pair(n), 0.9) for n in range(32)], [(pair(n)[0], pair(n // 8)[1], 0.1) for n in range(64)]
    web = write(tmp_path / "web.stoker", {**fields, "score": FloatField()}, good + wrong)
    curated = write(tmp_path / "curated.stoker", fields, map(pair, range(16)))
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "clip_mixture.py"))["main"]
    losses, counts = main(web, curated, steps=20)
    assert counts == [[480, 160], [160, 480]]
    # A batch has each colour about four times, so no loss can be much below log(4) = 1.39.
    assert losses[0] > 3 and max(losses[15:20] + losses[-5:]) < 1.7
