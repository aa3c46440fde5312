import argparse
import faulthandler
import importlib
import os
import random
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

# Before any kernel is defined. numba's own checks do not see spans and vectors, which have their own.
os.environ["STOKER_CHECK_BOUNDS"] = os.environ["NUMBA_BOUNDSCHECK"] = "1"

HANG_SECONDS = 240
MOST_KILOBYTES = 2 << 20  # No input here is above 200 kB, so more means that a size in one was trusted.
RSS_UNIT = 1024 if sys.platform == "darwin" else 1
# On Linux a process starts with the peak of the one that started it, such as a long test run.
MOST_RSS = max(MOST_KILOBYTES * RSS_UNIT, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def chosen_targets(options):
    """The classes of the targets to run, and the share of the cases that each gets."""
    if options.module:
        kinds = importlib.import_module(f".{options.module}", __package__).TARGETS
        return kinds, [getattr(kind, "share", 1) for kind in kinds]
    from .container import ContainerTarget
    from .jpeg import DecoderTarget, IndexerTarget

    rest = (1 - options.container_share) / 2
    return (ContainerTarget, IndexerTarget, DecoderTarget), [options.container_share, rest, rest]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--container-share", type=float, default=0.02, help="these cases are about 30 times slower")
    parser.add_argument("--only", type=int, help="run just the case with this number")
    parser.add_argument("--module", help="run the TARGETS of this module, such as sample_tiles, and no others")
    options = parser.parse_args()
    kinds, shares = chosen_targets(options)
    faulthandler.enable()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        targets = [kind(Path(folder)) for kind in kinds]
        for case in range(options.cases) if options.only is None else [options.only]:
            if case % 256 == 0:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            rng = random.Random(f"{options.seed} {case}")
            (target,) = rng.choices(targets, shares)
            try:
                outcomes[type(target).__name__, target.run(rng)] += 1
                assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss <= MOST_RSS
            except BaseException as error:
                error.add_note(f"To repeat it: python -m fuzz {' '.join(sys.argv[1:])} --only {case}")
                raise
    for (target, outcome), count in sorted(outcomes.items()):
        print(target, outcome, count)


main()
