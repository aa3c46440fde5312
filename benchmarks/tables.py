"""A run's results as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .measurements import MEASUREMENTS
from .ratios import (
    LEFT_OUT,
    Outcome,
    Races,
    fastest_peer,
    finished_peers,
    median_rate,
    rate_cell,
    ratio,
    ratio_cell,
    table,
)
from .roster import CONTENDERS, STOKER, STOKER_AUTO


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
    names = [
        name
        for name in next(iter(races.values()))
        if any(row[name]["status"] not in LEFT_OUT for row in races.values())
    ]
    own = [name for name in (STOKER, STOKER_AUTO) if name in names]
    rows = []
    for workload, outcomes in races.items():
        rates = [
            f"{median_rate(outcomes[name]):,.0f}" if outcomes[name]["rates"] else outcomes[name]["status"]
            for name in names
        ]
        peer = fastest_peer(outcomes)
        rows.append(
            [f"`{workload}`", *rates, *(ratio_cell(outcomes[name], outcomes[peer]) if peer else "" for name in own)]
        )
    leads = [f"{CONTENDERS[name].title} / fastest peer" for name in own]
    return table(["Workload", *(CONTENDERS[name].title for name in names), *leads], rows)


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
    """Each contender against Stoker. The rates themselves stand once, in the summary."""
    rows, unsupported = [], dict[str, list[str]]()
    for name, outcome in outcomes.items():
        title = CONTENDERS[name].title
        if outcome["status"] in LEFT_OUT:
            unsupported.setdefault(outcome["reason"], []).append(title)
            continue
        against = ratio_cell(outcomes[STOKER], outcome) if outcome["rates"] else rate_cell(outcome)
        size = f"{outcome['bytes'] / 1e6:,.0f}" if "bytes" in outcome else ""
        rows.append([title, against, size, _listed(outcome.get("settings", {}), "=")])
    left_out = "; ".join(f"{' / '.join(titles)} ({reason})" for reason, titles in unsupported.items())
    text = table(["Loader", "Stoker / this", "MB on disk", "Settings"], rows)
    return f"{text}\n\nNo figure: {left_out}." if left_out else text


def _listed(values: Mapping[str, Any], joint: str) -> str:
    return ", ".join(f"{name}{joint}{value}" for name, value in values.items())
