"""The example of captioned aspect buckets, at a tiny scale."""

import runpy
from pathlib import Path

from support import encode, picture
from support.augmenting import one_torch_thread  # noqa: F401


def test_the_denoiser_learns_from_batches_of_three_sizes(tmp_path):
    for number in range(9):
        (tmp_path / f"{number}.jpg").write_bytes(encode(picture(*[(40, 70), (50, 50), (70, 40)][number % 3], number)))
        (tmp_path / f"{number}.txt").write_text(f"picture number {number}")
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "aspect_buckets.py"))["main"]
    losses, sizes = main(tmp_path, tmp_path, side=32, epochs=4)
    assert sizes == {(24, 40), (32, 32), (40, 24)}
    assert len(losses) == 12 and sum(losses[-3:]) < sum(losses[:3])
