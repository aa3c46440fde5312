"""Put a run's results into the repository: the tables of docs/benchmarks.md, the chart and the JSON."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import REPOSITORY, chart, tables

PAGE = REPOSITORY / "docs" / "benchmarks.md"
RESULTS_FOLDER = REPOSITORY / "benchmarks" / "results"
BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"


def save(results: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    (folder / "chart.svg").write_text(chart.draw(results), "utf-8")


def publish(results: Mapping[str, Any]) -> None:
    picture = "![Images per second, by workload and loader](../benchmarks/results/chart.svg)"
    PAGE.write_text(between_markers(PAGE.read_text("utf-8"), f"{picture}\n\n{tables.render(results)}"), "utf-8")
    save(results, RESULTS_FOLDER)


def between_markers(page: str, content: str) -> str:
    """The page with `content` in place of what stood between its markers."""
    before, _, rest = page.partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"the page needs the line {BEGIN} and, after it, {END}")
    return f"{before}{BEGIN}\n\n{content}\n{END}{after}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path, help="the results.json of a run")
    publish(json.loads(parser.parse_args().results.read_text("utf-8")))


if __name__ == "__main__":
    main()
