"""A run's results as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .measurements import MEASUREMENTS
from .ratios import Outcome, Races, fastest_peer, finished_peers, median_rate, rate_cell, ratio, ratio_cell, table
from .roster import CONTENDERS, STOKER


def render(results: Mapping[str, Any]) -> str:
    return "\n\n".join(_blocks(results)) + "\n"


def _blocks(results: Mapping[str, Any]) -> Iterator[str]:
    machine, races = results["machine"], results["races"]
    yield (
        f"{machine['cores']} cores of {machine['processor']}, {machine['memory_gb']} GB, {machine['system']}; "
        f"{results['photos']:,} photos; {results['date']}. "
        f"Figures are medians of {results['rounds']} interleaved rounds, with the lowest and highest in brackets."
    )
    if races:
        yield from ("### Images per second", _summary(races), _losses(races))
    for name, measured in results["measurements"].items():
        yield f"### {MEASUREMENTS[name].TITLE}"
        yield MEASUREMENTS[name].describe(measured["data"]) if "data" in measured else measured["error"]
    for name, outcomes in races.items():
        workload = results["workloads"][name]
        yield f"### `{name}` in detail"
        yield f"{workload['description']}. {_stored(workload)}Batches of {workload['batch_size']}."
        yield _details(outcomes)
    yield "### Versions"
    rows = [[CONTENDERS[name].title, _listed(versions, " ")] for name, versions in results["versions"].items()]
    yield table(["Loader", "Packages"], rows)


def _summary(races: Races) -> str:
    names = list(next(iter(races.values())))
    rows = []
    for workload, outcomes in races.items():
        rates = [
            f"{median_rate(outcome):,.0f}" if outcome["rates"] else outcome["status"] for outcome in outcomes.values()
        ]
        peer = fastest_peer(outcomes)
        rows.append([f"`{workload}`", *rates, ratio_cell(outcomes[STOKER], outcomes[peer]) if peer else ""])
    return table(["Workload", *(CONTENDERS[name].title for name in names), "Stoker / fastest peer"], rows)


def _losses(races: Races) -> str:
    ratios = {
        f"{CONTENDERS[peer].title} on `{workload}`": spread.median
        for workload, outcomes in races.items()
        for peer, outcome in finished_peers(outcomes).items()
        if (spread := ratio(outcomes[STOKER], outcome))
    }
    if not ratios:
        return "Stoker and a peer finished no workload together."
    losses = [name for name, median in ratios.items() if median < 1]
    return f"Faster than Stoker: {', '.join(losses)}." if losses else "No peer that ran is faster than Stoker."


def _stored(workload: Mapping[str, Any]) -> str:
    if "samples" not in workload:
        return ""
    return f"{workload['samples']:,} samples of {workload['bytes'] / workload['samples'] / 1000:,.0f} kB on average. "


def _details(outcomes: Mapping[str, Outcome]) -> str:
    rows = []
    for name, outcome in outcomes.items():
        against = "" if name == STOKER else ratio_cell(outcomes[STOKER], outcome)
        rows.append([CONTENDERS[name].title, rate_cell(outcome), against, _listed(outcome.get("settings", {}), "=")])
    return table(["Loader", "Images/s", "Stoker / this", "Settings"], rows)


def _listed(values: Mapping[str, Any], joint: str) -> str:
    return ", ".join(f"{name}{joint}{value}" for name, value in values.items())
