"""The entry point of `write_dataset`."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from .console import run_command


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The result is 0, 1 for bad data, 2 for bad usage, or 130 after Ctrl-C."""
    return run_command("write_dataset", ".write.command", argv)


if __name__ == "__main__":
    sys.exit(main())
