"""Interleaved rounds. A machine's speed drifts, so only turns of the same round are compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .bench import Bench, say
from .process import ContenderError, ContenderProcess
from .ratios import Outcome, median_rate
from .roster import STOKER
from .workload import Workload


@dataclass(frozen=True)
class Entrant:
    """A contender, and the worker's command that is its turn. `options` are the command's arguments."""

    contender: str
    workers: int | None = None
    variant: int = 0
    command: str = "time_epochs"
    options: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


def race(bench: Bench, workload: Workload, entrants: Mapping[str, Entrant]) -> dict[str, Outcome]:
    """Warm every entrant up, then give each one turn a round. One that fails leaves with its reason."""
    outcomes: dict[str, Outcome] = {name: {"status": "ok", "rates": []} for name in entrants}
    processes: dict[str, ContenderProcess] = {}

    @contextlib.contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            say(f"  {name}: {error}")
            outcomes[name].update(status=error.status, reason=error.reason, rates=[])
            if name in processes:
                processes.pop(name).close()

    with contextlib.ExitStack() as stack:
        for name, entrant in entrants.items():
            with noting_failure(name):
                processes[name], loaded = stack.enter_context(
                    bench.start(
                        entrant.contender,
                        workload,
                        workers=entrant.workers,
                        variant=entrant.variant,
                        environment=entrant.environment,
                    )
                )
                outcomes[name] |= loaded | _warm_up(processes[name], entrant)
        for number in range(bench.rounds):
            # Every other round runs backwards, so that a steady drift favours nobody.
            for name in list(processes)[:: -1 if number % 2 else 1]:
                with noting_failure(name):
                    outcomes[name]["rates"].append(_take_turn(processes[name], entrants[name], bench.turn_seconds))
            say(f"  round {number + 1}: " + ", ".join(f"{n} {outcomes[n]['rates'][-1]:,.0f}" for n in processes))
    return outcomes


def race_contenders(bench: Bench, workload: Workload) -> dict[str, Outcome]:
    """Stoker against the chosen peers."""
    entrants = {STOKER: Entrant(STOKER)}
    tried = {peer: _try_variants(bench, workload, peer) if bench.tune else [] for peer in bench.peers}
    for peer, outcomes in tried.items():
        best = max(range(len(outcomes)), key=lambda variant: median_rate(outcomes[variant]), default=0)
        entrants[peer] = Entrant(peer, variant=best)
    results = race(bench, workload, entrants)
    for peer in filter(tried.get, tried):
        results[peer]["tried"] = tried[peer]
    return results


def _try_variants(bench: Bench, workload: Workload, peer: str) -> list[Outcome]:
    try:
        with bench.start(peer, workload) as (_, loaded):
            count = loaded["variants"]
    except ContenderError:
        return []  # The race itself reports why.
    if count == 1:
        return []
    outcomes = list(race(bench, workload, {f"{peer}#{n}": Entrant(peer, variant=n) for n in range(count)}).values())
    for outcome in outcomes:
        say(f"  {peer} {outcome.get('settings')}: {median_rate(outcome):,.0f}")
    return outcomes


def _warm_up(process: ContenderProcess, entrant: Entrant) -> dict[str, Any]:
    if entrant.command == "time_epochs":
        return process.call("survey")
    return {"warm_up": process.call(entrant.command, **entrant.options)}


def _take_turn(process: ContenderProcess, entrant: Entrant, seconds: float) -> float:
    duration = {"seconds": seconds} if entrant.command == "time_epochs" else {}
    return float(process.call(entrant.command, **entrant.options, **duration)["rate"])
